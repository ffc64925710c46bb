"""Behaviour that DQN and PQN have in common."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    TINY_DQN,
    Counter,
    Doors,
    assert_results_equal,
    make_clock,
    make_cycle_mdp,
    make_env_task,
)

import jaxql
from jaxql.envs import Coins, Grid
from jaxql.training import KeyStream, derive_key, make_root_key

SHARED = {"hidden": (32,), "num_envs": 8, "rollout_steps": 8, "learning_rate": 0.01, "epsilon": 1.0}
DQN = jaxql.DQN(**SHARED, batch_size=32, updates_per_round=4, buffer_size=2048, n_step=1)
PQN = jaxql.PQN(**SHARED, minibatches=2, td_lambda=0.0)  # longer returns follow the random policy
EXTENDED_DQN = DQN.replace(double=True, dueling=True, prioritized=True, tau=0.5, loss="huber")
MASKED_ENV = Coins((2, 3), 7, goal_reward=2)


def learn_q_values(agent, env, states):
    result = jaxql.train(agent, env, seeds=1, steps=30_000, width=1)
    return result.q_values(np.array(states))


@pytest.mark.parametrize(
    ("agent", "env", "states"),
    [
        pytest.param(DQN, Grid(), [0, 1, 2, 3], id="dqn", marks=pytest.mark.slow),
        pytest.param(
            EXTENDED_DQN,
            MASKED_ENV,
            [2, 3, 4, 5, 7],
            id="extended_dqn_masked",
            marks=pytest.mark.slow,
        ),
        pytest.param(PQN.replace(norm="layer"), MASKED_ENV, [2, 3, 4, 5, 7], id="pqn_masked"),
    ],
)
@pytest.mark.slow
def test_q_values_converge_to_value_iteration(agent, env, states):
    actual = learn_q_values(agent.replace(gamma=0.9), env, states)
    np.testing.assert_allclose(actual, jaxql.value_iteration(env, 0.9)[states], atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent", [DQN.replace(n_step=3), PQN.replace(td_lambda=0.65)], ids=["dqn", "pqn"]
)
def test_truncation_bootstraps_from_final_observation(agent):
    actual = learn_q_values(agent.replace(gamma=0.5), make_cycle_mdp(), [0, 1, 2])
    np.testing.assert_allclose(actual, np.c_[[2, 4, 8], [2, 4, 8]] / 7, atol=0.01)


@pytest.mark.slow
def test_seeds_differ_in_weights_initial_states_and_actions():
    agent = jaxql.DQN(hidden=(8,), num_envs=4, rollout_steps=8, buffer_size=256)
    task = make_env_task("CartPole-v1")

    def collect_first_round(seed):
        root_key = make_root_key(seed)
        state = agent.init(task, derive_key(root_key, KeyStream.INIT))
        key = derive_key(root_key, KeyStream.TRAIN, 0)
        _, _, trajectory, _ = agent.collect(task, state.params, state.collector, key, make_clock())
        observation = state.collector.actor.observation
        return state.params["dense0_weight"], observation, trajectory.transitions.action

    for values in jax.jit(jax.vmap(collect_first_round))(np.arange(8, dtype=np.uint32)):
        assert len(np.unique(np.array(values), axis=0)) == 8


def record_batch_targets(agent_class, **settings):
    """Return the targets of each gradient step in one round."""
    batch_targets = []

    def loss(prediction, target):
        jax.debug.callback(lambda target: batch_targets.append(tuple(target.tolist())), target)
        return (prediction - target) ** 2

    agent = agent_class(hidden=(), num_envs=4, loss=loss, **settings)
    task = make_env_task("CartPole-v1")
    run_round = jax.jit(lambda key: agent.step(task, agent.init(task, key), key, make_clock()))
    jax.block_until_ready(run_round(make_root_key(0)))
    jax.effects_barrier()
    return batch_targets


@pytest.mark.slow
def test_dqn_samples_new_batch_for_each_update():
    assert len(set(record_batch_targets(jaxql.DQN, updates_per_round=5))) == 5


@pytest.mark.slow
def test_pqn_minibatches_cover_rollout_once_per_epoch():
    batch_targets = record_batch_targets(jaxql.PQN, epochs=3, minibatches=4)
    assert len(set(batch_targets)) == 12
    assert np.size(batch_targets) == 3 * 128
    _, counts = np.unique(batch_targets, return_counts=True)
    assert set(counts % 3) == {0}


class ScaledDoors(Doors):
    """`Doors` with a reward of `reward_unit`, and the door's index plus `offset` as a feature."""

    def __init__(self, reward_unit=1.0, offset=0.0):
        self.reward_unit, self.offset = reward_unit, offset

    def prize(self):
        return self.reward_unit

    def reset_env(self, key, params):
        door, state = super().reset_env(key, params)
        return jnp.array([door + self.offset, 5.0]), state


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "unit"), [("dqn", 1e-6), ("pqn", 1e6)])
def test_learning_is_invariant_to_reward_and_observation_units(agent, unit):
    env = ScaledDoors(reward_unit=unit, offset=10_000)
    result = jaxql.train(agent, env, seeds=1, steps=60_000, hidden=(32,), gamma=0.5, width=1)
    assert result.final_returns[0] == pytest.approx(10 * unit)
    q_values = result.q_values([[10_000 + door, 5] for door in range(3)])
    np.testing.assert_allclose(q_values / unit, 1 + np.eye(3), atol=0.08)
    assert 1.8 < result.metrics["q"][0, -1] / unit < 2
    assert result.metrics["td_error"][0, -1] < 0.05 * unit


@pytest.mark.slow
def test_evaluation_frequency_does_not_change_results():
    unevaluated, evaluated = (
        jaxql.train("dqn", "CartPole-v1", **TINY_DQN, seeds=2, steps=3200, eval_points=count)
        for count in (0, 20)
    )
    assert_results_equal(unevaluated, evaluated)
    assert unevaluated.eval_returns.shape == (2, 0)
    assert evaluated.eval_steps[0].tolist() == list(range(160, 3201, 160))
    np.testing.assert_array_equal(evaluated.eval_returns[:, -1], evaluated.final_returns)


@pytest.mark.slow
def test_single_evaluation_episode_works_at_odd_width():
    settings = TINY_DQN | {"width": 3}
    result = jaxql.train("dqn", Counter(4), **settings, seeds=3, steps=1, eval_episodes=1)
    assert result.final_returns.tolist() == [4] * 3
