"""The tabular update rules, against hand-computed values, a NumPy loop and known results."""

import jax
import numpy as np
import pytest
from helpers import make_clock, make_cycle_mdp, make_env_task, make_random_mdp

import jaxql
from jaxql.agents.tabular import RULES
from jaxql.envs import Coins, FiniteMDP
from jaxql.training import make_root_key


def test_q_update_matches_hand_computation():
    q, target = jaxql.q_update(np.zeros((5, 2)), 3, 1, 10.0, 4, True, alpha=0.1, gamma=0.9)
    assert (target, q[3, 1], np.count_nonzero(q)) == (10, 1, 1)
    q, target = jaxql.q_update(q, 2, 1, -1.0, 3, False, alpha=0.5, gamma=0.9)
    assert [target, q[2, 1]] == pytest.approx([-0.1, -0.05], abs=1e-6)


def test_q_update_matches_hand_computed_episode():
    q = np.c_[np.zeros(5), [3.21, 5.63, 7.84, 9.98, 99]]  # the terminal state's 99 is never read
    targets = []
    for state, reward in enumerate([-1.0, -1.0, -1.0, 10.0]):
        q, target = jaxql.q_update(q, state, 1, reward, state + 1, state == 3, alpha=0.5, gamma=0.9)
        targets.append(target)
    np.testing.assert_allclose(targets, [4.06, 6.05, 7.98, 10], atol=0.01)
    np.testing.assert_allclose(q[:4, 1], [3.63, 5.84, 7.91, 9.99], atol=0.01)


def test_q_update_excludes_masked_action_from_target():
    q, next_mask = np.array([[0.0, 0.0], [-3.0, 0.0]]), np.array([True, False])
    _, target = jaxql.q_update(q, 0, 0, -1.0, 1, False, alpha=1.0, gamma=1.0, next_mask=next_mask)
    assert target == -4


@pytest.mark.parametrize("rule", RULES)
def test_round_matches_numpy_loop(rule):
    task = make_env_task(FiniteMDP(*make_random_mdp(0), terminal=[4], max_steps=4))
    agent = jaxql.Tabular(rule=rule, gamma=0.8, epsilon=0.4, initial_value=1.0, rollout_steps=300)

    @jax.jit
    def play_round(key):
        return agent.play_round(task, agent.init(task, key), key, make_clock(), record=True)

    final_state, tally, records = jax.device_get(play_round(make_root_key(0)))
    transitions = records.transition
    assert transitions.terminated.any()
    assert (transitions.truncated & ~transitions.terminated).any()

    q = np.ones(final_state.params.shape)
    for time, transition in enumerate(zip(*transitions, strict=True)):
        state, action, reward, next_state, terminated, truncated = transition
        table = records.table[time]
        next_q = q[table, next_state]
        if terminated:
            next_values = [0]
        elif rule == "q_learning":
            next_values = [next_q.max()]
        elif rule == "expected_sarsa":
            next_values = [0.6 * next_q.max() + 0.4 * next_q.mean()]
        elif rule == "double_q":
            next_values = q[1 - table, next_state, next_q == next_q.max()]
        elif truncated or time == 299:  # SARSA's next action is never taken, so it is unknown
            next_values = next_q
        else:
            next_values = [next_q[transitions.action[time + 1]]]
        valid_targets = reward + 0.8 * np.array(next_values)
        target = valid_targets[abs(valid_targets - records.target[time]).argmin()]
        q[table, state, action] += 0.5 * (target - q[table, state, action])
        assert q[table, state, action] == pytest.approx(records.new_q[time], abs=1e-5), time
    np.testing.assert_allclose(final_state.params, q, atol=1e-5)
    assert len(set(records.table)) == len(q)
    assert tally.episodes == transitions.done.sum()


def test_double_q_target_breaks_ties_randomly():
    agent, task = jaxql.Tabular(rule="double_q", gamma=1.0), make_env_task("Grid")
    q = np.zeros((2, 5, 2), np.float32)
    q[1, 1] = 10, 20

    @jax.jit
    def compute_target(q, uniform):
        key = make_root_key(0)
        _, transition = task.step(key, task.reset(key), 1, None)
        carry = agent.init(task, key).carry._replace(q=q)
        _, record = agent.learn(task, carry, transition, 0.5, 0.1, uniform)
        return record.target

    assert [compute_target(q, np.array([tie, 0.9])) for tie in (0.2, 0.8)] == [9, 19]


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_truncation_bootstraps_from_final_observation(rule):
    agent = jaxql.Tabular(rule=rule, gamma=0.5, epsilon=1.0)
    train = jaxql.make_train(agent, make_env_task(make_cycle_mdp()), steps=5000)
    state, _ = jax.jit(train)(make_root_key(0))
    q = np.mean(np.array(state.params), axis=0)
    np.testing.assert_allclose(q[:, 0], [2 / 7, 4 / 7, 8 / 7], atol=1e-4)


@pytest.mark.slow
def test_action_mask_applies_to_policy_and_targets():
    result = jaxql.train("tabular", Coins((1, 25), 21), seeds=2, steps=6000, gamma=1.0)
    assert result.final_returns.tolist() == [-1, -1]
    assert result.q_values(21).tolist() == [pytest.approx(-1, abs=1e-3), -np.inf]
    assert np.nanmin(result.curve_returns) == -1  # the illegal coin would give a reward of -22


def test_metrics_match_hand_computation_and_exclude_grad_norm():
    env = FiniteMDP(np.ones((1, 1, 1)), [[4]], max_steps=2)
    result = jaxql.train("tabular", env, seeds=1, steps=2, rollout_steps=2, gamma=0, width=1)
    assert "grad_norm" not in result.metrics
    actual = {name: values[0, 0] for name, values in result.metrics.items()}
    assert actual == {"episode_length": 2, "loss": (16 + 4) / 2, "td_error": 3, "q": 1}


@pytest.mark.slow
def test_cliff_walking_reproduces_textbook_comparison():
    """Sutton and Barto, example 6.6: Q-learning is optimal, but SARSA's online return is higher."""
    settings = {"epsilon": 0.1, "learning_rate": 0.5, "learning_rate_decay": 0, "gamma": 1}
    sweep = {"rule": ["q_learning", "sarsa"]}
    result = jaxql.train(
        "tabular", "gymnasium:CliffWalking-v1", seeds=32, episodes=500, sweep=sweep, **settings
    )
    assert (result.final_returns[:32] == -13).all()
    assert (result.final_returns[32:] < -13).all()
    q_learning_return, sarsa_return = result.episode_returns[:, -200:].reshape(2, -1).mean(axis=1)
    assert -55 < q_learning_return < -45
    assert -32 < sarsa_return < -22


@pytest.mark.slow
@pytest.mark.parametrize("env", ["gymnasium:Taxi-v4", "gymnasium:CliffWalking-v1", "Grid", "Coins"])
def test_preset_finds_optimal_policy(env):
    optimality = jaxql.optimality(jaxql.train("tabular", env, seeds=range(1000, 1032)))
    assert optimality["share_optimal"] == 1


@pytest.mark.slow
def test_undertrained_table_is_not_optimal():
    optimality = jaxql.optimality(jaxql.train("tabular", "gymnasium:Taxi-v4", seeds=32, steps=2000))
    assert optimality["share_optimal"] == 0
    assert optimality["median_error"] > 5


@pytest.mark.slow
def test_frozen_lake_preset_reaches_gymnasium_threshold():
    result = jaxql.train("tabular", "gymnasium:FrozenLake-v1", seeds=range(1000, 1032))
    assert (result.final_returns >= 0.7).mean() >= 0.95
