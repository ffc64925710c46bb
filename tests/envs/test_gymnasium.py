"""Gymnasium environments, which run on the host and in worker processes."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import jax
import numpy as np
import psutil
import pytest
from helpers import TINY_DQN, assert_results_equal, make_env_task
from PIL import Image

import jaxql
from jaxql.envs import registry
from jaxql.errors import EnvError, Interrupted
from jaxql.runner import remote

SOURCE = '''
import os
import gymnasium
import numpy as np
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numbers import Real

class Guess(gymnasium.Env):
    """The action that equals the observation gives `prize`. The next action is illegal."""

    observation_space = action_space = gymnasium.spaces.Discrete(3, start=1)
    prize: Real

    def __init__(self, prize: Real = 1.0, fault=None, render_mode=None):
        self.prize, self.fault, self.steps = prize, fault, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=None if self.fault == "seed" else seed)
        self.time, self.target = 0, self.np_random.integers(1, 4)
        return self.target, {}

    def action_masks(self):
        return np.arange(3) != self.target % 3

    def step(self, action):
        assert self.action_masks()[action - 1], "an illegal action"
        reward = self.prize if action == self.target else 0.0
        self.time, self.steps = self.time + 1, self.steps + 1
        if self.steps > 1500 and self.fault in ("raise", "exit", "nan"):
            faults = {"raise": lambda: 1 // 0, "exit": lambda: os._exit(9), "nan": lambda: np.nan}
            reward = faults[self.fault]()
        self.target = self.np_random.integers(1, 4)
        return self.target, reward, False, self.time == 7, {}

    def render(self):
        return np.full((40, 90, 3), 80 * self.target, np.uint8)
'''
TRAIN_OPTIONS = {"seeds": 1, "steps": 3000, "gamma": 0.5}


def load_env_class(source=SOURCE):
    """Define the class without source code, and in no module that a worker could import."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Guess"]


@pytest.fixture
def thread_executor():
    """An executor that saves the start-up time of a worker process."""
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.mark.slow
def test_class_without_source_trains_evaluates_and_renders():
    result = jaxql.train("tabular", load_env_class(), **TRAIN_OPTIONS, sweep={"prize": [1, 2]})
    assert result.final_returns.tolist() == jaxql.evaluate(result, 4).tolist() == [7, 14]
    assert result.q_values(1, mask=[1, 0, 1]).tolist() == pytest.approx([2, -np.inf, 1], abs=0.1)
    assert Image.open(jaxql.watch(result, "guess.gif")).n_frames == 8
    assert all("resource_tracker" in str(x.cmdline()) for x in psutil.Process().children())


@pytest.mark.slow
def test_worker_survives_memory_growth():
    source = SOURCE.replace(
        "        if self.steps > 1500",
        "        if self.steps == 300:\n"
        "            self.large_array = np.ones(50_000_000)\n"
        "            __import__('time').sleep(1.1)\n"  # loky checks the memory once a second
        "        if self.steps > 1500",
    )
    result = jaxql.train("tabular", load_env_class(source), **TRAIN_OPTIONS)
    assert result.final_returns[0] == 7
    assert result.seconds["compile"] > 0  # a replacement worker would have lost this


@pytest.mark.slow
def test_resume_is_bit_identical_without_pickle(thread_executor, monkeypatch):
    def send_interrupt(progress):
        if progress.fraction > 0.1:
            signal.raise_signal(signal.SIGINT)

    # A width of 3 adds one row of padding.
    options = TINY_DQN | {"seeds": 2, "steps": 2000, "width": 3, "executor": thread_executor}
    expected = jaxql.train("dqn", "gymnasium:CartPole-v1", **options)
    monkeypatch.setattr(remote, "SLICE_SECONDS", 0)
    with pytest.raises(Interrupted):
        jaxql.train(
            "dqn", "gymnasium:CartPole-v1", **options, out="run", on_progress=send_interrupt
        )
    checkpoint = dict(np.load(min(Path("run").glob("checkpoint-*")), allow_pickle=False))
    _, _, lengths = checkpoint["host/episodes"].T
    assert lengths.sum() == len(checkpoint["host/actions"]) > 0
    assert_results_equal(jaxql.resume("run"), expected)


def test_restored_episodes_continue_identically():
    task, other_task = (make_env_task("gymnasium:CartPole-v1") for _ in range(2))
    key, step = jax.random.key(0), jax.jit(task.step)
    state = task.reset(key)
    for action in (0, 1, 1):
        state, _ = step(key, state, action, None)
    other_task.dynamics.restore_episodes(*task.dynamics.save_episodes())
    _, actual = jax.jit(other_task.step)(key, state, 0, None)
    _, expected = step(key, state, 0, None)
    assert expected.next_observation.any()
    np.testing.assert_array_equal(actual.next_observation, expected.next_observation)


def test_unseeded_env_is_not_deterministic():
    factory, _ = registry.find_env(load_env_class())
    assert factory.make_task({}).dynamics.is_deterministic
    assert not factory.make_task({"fault": "seed"}).dynamics.is_deterministic


@pytest.mark.slow
def test_unseeded_env_trains_with_warning(thread_executor, caplog, monkeypatch):
    monkeypatch.setattr(remote, "SLICE_SECONDS", 0)  # every chunk resumes from a checkpoint
    options = TRAIN_OPTIONS | {"env_params": {"fault": "seed"}, "executor": thread_executor}
    result = jaxql.train("tabular", load_env_class(), **options)
    assert result.final_returns[0] == 7 and "does not repeat" in caplog.text


def test_synchronize_raises_env_exception():
    task, key = make_env_task(load_env_class()), jax.random.key(0)
    state = task.reset(key)
    illegal_action = state.observation.mask.argmin()
    state, transition = jax.jit(task.step)(key, state, illegal_action, None)
    assert transition.terminated
    with pytest.raises(EnvError, match="Guess raised AssertionError: an illegal action"):
        task.dynamics.synchronize(state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("raise", 1, "ZeroDivisionError"),
        ("nan", 2, "reward that is NaN"),
        ("exit", 1, "worker process died"),
    ],
)
def test_env_failure_reports_cause(cli, fault, status, cause):
    Path("guessing.py").write_text(SOURCE)
    arguments = f"--env guessing:Guess --env-params fault={fault} --seeds 1 --out run".split()
    stderr = cli("train", "tabular", *arguments, status=status)
    assert cause in stderr.splitlines()[-1] and Path("run/run.json").exists()
    has_user_traceback = "1 // 0" in stderr and "guessing.py" in stderr
    assert has_user_traceback == (fault == "raise")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_workers_need_no_main_guard_and_exit_with_parent():
    Path("script.py").write_text(
        f"{SOURCE}\nimport jaxql\n"
        "jaxql.train('tabular', Guess, seeds=1, steps=10**9, "
        "on_progress=lambda _: print(flush=True))"
    )
    parent = subprocess.Popen(
        [sys.executable, "script.py"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        assert parent.stdout.readline() == b"\n"
        workers = psutil.Process(parent.pid).children(recursive=True)
    finally:
        parent.kill()
        parent.wait()
    assert workers
    deadline = time.monotonic() + 30
    while any(map(is_alive, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_host_steps_match_gymnasium():
    task, env = make_env_task("gymnasium:Blackjack-v1"), gymnasium.make("Blackjack-v1")
    reset, step = jax.jit(task.reset), jax.jit(task.step)
    assert task.num_states == 32 * 11 * 2
    for key in jax.random.split(jax.random.key(0), 20):
        state, terminated = reset(key), False
        observation, _ = env.reset(seed=task.dynamics.pool.episodes[int(state.state)].seed)
        while not terminated:
            assert state.observation == observation
            action = 1 if observation[0] < 17 else 0
            state, transition = step(key, state, action, None)
            observation, reward, terminated, *_ = env.step(action)
            assert (transition.reward, transition.terminated) == (reward, terminated)
    assert not task.dynamics.pool.episodes


@pytest.mark.parametrize(("finite_horizon", "expected_discount"), [(False, 0.5), (True, 0)])
def test_finite_horizon_sets_discount_at_limit(finite_horizon, expected_discount):
    task = make_env_task(load_env_class(f"{SOURCE}    finite_horizon = {finite_horizon}"))
    key, step = jax.random.key(0), jax.jit(task.step)
    state = jax.jit(task.reset)(key)
    for _ in range(7):
        state, transition = step(key, state, state.observation.mask.argmax(), None)
    assert transition.truncated and transition.discount(0.5) == expected_discount


def test_toy_text_is_compiled_with_action_mask():
    factory, _ = registry.find_env("gymnasium:Taxi-v4")
    expected = gymnasium.make("Taxi-v4").unwrapped.action_mask(328)
    assert factory.make_model({"action_mask": "true"}).mask[328].tolist() == expected.tolist()
    assert not factory.is_on_host


@pytest.mark.slow
def test_toy_text_options_change_task():
    options = {"seeds": 2, "width": 2, "steps": 50_000, "env_params": {"is_slippery": "false"}}
    result = jaxql.train("tabular", "gymnasium:FrozenLake-v1", **options)
    assert result.final_returns.tolist() == [1, 1]
    assert jaxql.report(result).groups[0]["solved"] is None
