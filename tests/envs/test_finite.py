"""The built-in finite environments, and the conversion of Gymnasium's toy-text tables."""

import gymnasium
import jax
import numpy as np
import pytest
from helpers import make_env_task, make_random_mdp

import jaxql
from jaxql.envs import Coins, FiniteMDP, Grid, from_gymnasium


def test_grid_model_matches_manual_table():
    env = Grid(length=3, step_reward=-2, goal_reward=7)
    model = env.model(env.default_params)
    assert model.next_state[:2, :, 0].tolist() == [[0, 1], [0, 2]]
    assert model.reward[:2, :, 0].tolist() == [[-2, -2], [-2, 7]]
    assert model.terminated[:2, :, 0].tolist() == [[False, False], [False, True]]


def test_coins_model_matches_manual_table():
    env = Coins("[3, 2, 3]", 4)
    model = env.model(env.default_params)
    assert model.mask.tolist() == [[0, 0], [0, 0], [1, 0], [1, 1], [1, 1]]
    assert model.reward[3:, :, 0].tolist() == [[-6, 19], [-1, -6]]  # 1 is a dead end
    assert model.terminated[3:, :, 0].tolist() == [[True, True], [False, True]]


def test_sampled_transitions_match_tables():
    transitions, rewards = make_random_mdp(3)
    start = [0.1, 0, 0.6, 0.3, 0]
    task = make_env_task(FiniteMDP(transitions, rewards, terminal=[4], start=start))

    def sample_transition(key):
        state = task.reset(jax.random.fold_in(key, 1))
        return task.step(key, state, np.int32(1), state)[1]

    keys = jax.random.split(jax.random.key(0), 40_000)
    step = jax.device_get(jax.jit(jax.vmap(sample_transition))(keys))
    counts = np.bincount(5 * step.observation + step.next_observation, minlength=25).reshape(5, 5)
    np.testing.assert_allclose(counts / 40_000, np.c_[start] * transitions[:, 1], atol=0.007)
    np.testing.assert_allclose(step.reward, rewards[step.observation, 1], atol=1e-6)
    np.testing.assert_array_equal(step.terminated, step.next_observation == 4)


@pytest.mark.parametrize(
    ("name", "time_limit"),
    [
        ("FrozenLake-v1", 100),
        ("FrozenLake8x8-v1", 200),
        ("CliffWalking-v1", 1000),
        ("Taxi-v4", 200),
    ],
)
def test_toy_text_table_contains_gymnasium_transitions(name, time_limit):
    env, reference_env = from_gymnasium(name), gymnasium.make(name)
    assert env.default_params.max_steps_in_episode == time_limit
    model, rng = env.tables, np.random.default_rng(0)
    state, _ = reference_env.reset(seed=0)
    for action in rng.integers(env.num_actions, size=3000).tolist():
        next_state, reward, terminated, truncated, _ = reference_env.step(action)
        assert np.any(
            (model.probability[state, action] > 0)
            & (model.next_state[state, action] == next_state)
            & (model.reward[state, action] == reward)
            & (model.terminated[state, action] == terminated)
        )
        state = next_state
        if terminated or truncated:
            state, _ = reference_env.reset()
            assert model.start[state] > 0


def test_frozen_lake_models_have_equal_values():
    q = jaxql.value_iteration("FrozenLake-misc")
    np.testing.assert_allclose(q, jaxql.value_iteration("gymnasium:FrozenLake-v1"), atol=1e-6)
    assert q[0].max() == pytest.approx(0.542, abs=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"transitions": np.ones((5, 2, 5))}, r"transitions\[0, 0\] must be probabilities"),
        ({"transitions": np.ones((2, 4, 5)) / 5}, r"not \(states, actions, states\)"),
        ({"rewards": np.zeros(4)}, "rewards has shape"),
        ({"rewards": np.full((5, 2), np.nan)}, "not finite"),
        ({"terminal": [5]}, "terminal state must be from 0 to 4"),
        ({"terminal": [0]}, "cannot start in a terminal"),
    ],
)
def test_invalid_tables_are_rejected(overrides, message):
    tables = dict(zip(("transitions", "rewards"), make_random_mdp(0), strict=True))
    with pytest.raises(jaxql.JaxqlError, match=message):
        FiniteMDP(**tables | overrides)
