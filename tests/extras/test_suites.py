"""Environments from the optional dependencies: pgx, Jumanji and Box2D."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TINY_DQN, make_env_task
from PIL import Image

import jaxql
from jaxql.envs import registry

OPTIONS = TINY_DQN | {"seeds": 1, "steps": 640, "width": 1, "eval_episodes": 8, "eval_points": 0}


def test_2048_mask_excludes_illegal_moves():
    task = make_env_task("pgx:2048")

    def step(state, key):
        action = jax.random.categorical(
            key, jnp.where(task.get_mask(state.observation), 0.0, -np.inf)
        )
        return task.step(key, state, action, task.reset(key))

    keys = jax.random.split(jax.random.key(0), 1500)
    transitions = jax.device_get(jax.lax.scan(step, task.reset(keys[0]), keys)[1])
    assert not transitions.observation.mask.all() and 3 < transitions.terminated.sum() < 30
    assert transitions.reward.min() == 0  # an illegal move gives a reward of -1
    assert jaxql.train("dqn", "pgx:2048", **OPTIONS).final_returns[0] > 100


@pytest.mark.parametrize("env", ["pgx:minatar-breakout", "jumanji:Snake-v1"])
def test_suite_env_trains(env):
    result = jaxql.train("dqn", env, **OPTIONS)
    assert result.random_returns[0] > 0 and not result.diverged.any()


@pytest.mark.parametrize(
    ("env", "observes_time"), [("jumanji:Snake-v1", True), ("jumanji:PacMan-v1", False)]
)
def test_jumanji_limit_terminates_only_if_time_is_observed(env, observes_time):
    factory, _ = registry.find_env(env)
    task, key = factory.make_task({"time_limit": 2}), jax.random.key(0)
    state, step, flags = jax.jit(task.reset)(key), jax.jit(task.step), []
    for _ in range(2):
        state, transition = step(key, state, state.observation.mask.argmax(), None)
        flags.append((bool(transition.terminated), bool(transition.truncated)))
    assert flags == [(False, False), (observes_time, True)]


def test_multiplayer_game_is_rejected():
    with pytest.raises(jaxql.JaxqlError, match="has 2 players"):
        jaxql.train("dqn", "pgx:tic_tac_toe")


def test_lunar_lander_trains_and_renders(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    result = jaxql.train("dqn", "gymnasium:LunarLander-v3", **OPTIONS, env_params={"gravity": -11})
    dynamics = make_env_task("gymnasium:LunarLander-v3").dynamics
    assert dynamics.is_deterministic and dynamics.is_verifiable
    assert Image.open(jaxql.watch(result, "lander.gif")).n_frames > 40
