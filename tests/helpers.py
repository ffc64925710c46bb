"""Small environments with known answers, and hyperparameters that compile and train quickly."""

import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxql
from jaxql.agents.base import Clock
from jaxql.envs import FiniteMDP, registry
from jaxql.envs.base import Environment, EnvParams, EnvState, spaces
from jaxql.errors import Interrupted
from jaxql.experiment.config import Experiment
from jaxql.experiment.history import History, Log, Scores
from jaxql.experiment.request import Request
from jaxql.experiment.resolve import resolve_request
from jaxql.experiment.result import Result
from jaxql.runner import trainer
from jaxql.runner.plan import Plan

ROOT = Path(__file__).parent.parent
# Tests that share these hyperparameters also share one compiled program.
TINY_DQN = {"hidden": (8,), "num_envs": 4, "rollout_steps": 8, "batch_size": 8, "buffer_size": 256}
TINY_DQN |= {"updates_per_round": 2, "n_step": 2, "preset": "general", "width": 2}


def format_flags(settings):
    text = {k: "x".join(map(str, v)) if isinstance(v, tuple) else v for k, v in settings.items()}
    return [word for name, value in text.items() for word in (f"--{name}", str(value))]


def spawn_cli(*args, **options):
    """Start the command line in a subprocess."""
    command = [sys.executable, "-m", "jaxql", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes, **options)


def wait_for_success(process):
    out, err = process.communicate(timeout=200)
    assert process.returncode == 0, err
    return out, err


def train_until_interrupted(*args, fraction=0.0, **options):
    """Train one round at a time, and send SIGINT once the progress exceeds `fraction`."""

    def send_interrupt(progress):
        if progress.fraction > fraction:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted) as interruption:
        patch.setattr(trainer, "CHUNK_SECONDS", 0)
        jaxql.train(*args, **options, on_progress=send_interrupt)
    return interruption.value


def make_env_task(env):
    env_factory, env_params = registry.find_env(env)
    return env_factory.make_task(env_params)


def make_plan(agent, env, device=None, **request):
    return Plan(resolve_request(Request(agent, env, **request)), device)


def make_clock(round=0, rounds=100, unit=1, episodic=False):
    return Clock(jnp.int32(round), jnp.int32(rounds), unit, episodic)


def assert_results_equal(a, b, rows=slice(None), other_rows=slice(None)):
    """Assert that the returns, curves and parameters of the selected runs are bit-identical."""
    np.testing.assert_array_equal(a.final_returns[rows], b.final_returns[other_rows])
    for x, y in zip(a.log, b.log, strict=True):
        np.testing.assert_array_equal(x[rows], y[other_rows])
    for name in a.parameters[0]:
        x, y = (np.concatenate([saved[name] for saved in r.parameters]) for r in (a, b))
        np.testing.assert_array_equal(x[rows], y[other_rows])


@struct.dataclass
class CounterState(EnvState):
    start: jax.Array


class Counter(Environment):
    """Observes the time, gives a reward of 1 per step, and is truncated after `limit` steps."""

    num_actions = 2

    def __init__(self, limit=3):
        self.limit = limit

    @property
    def default_params(self):
        return EnvParams(max_steps_in_episode=self.limit)

    def reset_env(self, key, params):
        return jnp.zeros(1), CounterState(time=0, start=jax.random.uniform(key))

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return jnp.full(1, state.time, jnp.float32), state, 1.0, False, {}

    def action_space(self, params=None):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, self.limit, (1,), jnp.float32)


def make_cycle_mdp():
    """A cycle of three states, truncated after two steps. Entering state 0 is rewarded.

    Truncation occurs in state 2 or 0, so bootstrapping from the reset state gives other values.
    """
    transitions = np.repeat(np.roll(np.eye(3), 1, axis=1)[:, None], 2, axis=1)
    return FiniteMDP(transitions, [[0, 0], [0, 0], [1, 1]], start=[0.5, 0.5, 0], max_steps=2)


def make_random_mdp(seed, states=5, actions=2):
    """Tables for a `FiniteMDP` whose last state is terminal."""
    rng = np.random.default_rng(seed)
    transitions, rewards = (
        rng.dirichlet(np.ones(states), (states, actions)),
        rng.normal(size=(states, actions)),
    )
    rewards[-1] = 0
    return transitions, rewards


def make_result(scores, first_seed=0, diverged=(), env="CartPole-v1", steps=400, **settings):
    """Return a result whose final returns are `scores`, without training."""
    run_count = len(scores)
    seeds = range(first_seed, first_seed + run_count)
    experiment = Experiment(agent="dqn", env=env, settings=settings, seeds=seeds, steps=steps)
    ones, no_evaluations = np.ones((run_count, 4), np.int32), np.zeros((run_count, 0))
    returns = np.outer(scores, [0.25, 0.5, 0.75, 1])
    log = Log(steps=100 * ones, episodes=ones, returns=returns, updates=ones, lengths=100 * ones)
    final_scores = Scores(
        final_returns=np.array(scores, float),
        diverged=np.isin(range(run_count), diverged),
        cut_episodes=np.zeros(run_count),
        random_returns=np.zeros(run_count),
        reward_range=np.zeros((run_count, 2)),
    )
    history = History(log, {}, no_evaluations, no_evaluations)
    return Result(experiment, history, final_scores, parameters=[{}], seconds={})


@struct.dataclass
class DoorState(EnvState):
    door: jax.Array


class Doors(Environment):
    """A sign shows which of three doors gives the reward `prize()`, in each of ten steps."""

    default_params = EnvParams(max_steps_in_episode=10)

    def prize(self):
        return 1.0

    def reset_env(self, key, params):
        door = jax.random.randint(key, (), 0, 3)
        return door, DoorState(time=0, door=door)

    def step_env(self, key, state, action, params):
        sign, next_state = self.reset_env(key, params)
        reward = self.prize() * (action == state.door)
        return sign, next_state.replace(time=state.time + 1), reward, False, {}

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return spaces.Discrete(3)


def train_tabular(env, **options):
    """Train a Q-table for long enough to solve a small task."""
    return jaxql.train(
        "tabular", env, **{"seeds": 2, "steps": 3000, "gamma": 0.5, "width": 2} | options
    )
