import itertools

import numpy as np
import pytest
from helpers import ROOT, train_tabular

import jaxql
from jaxql.envs import FiniteMDP, Grid, planning

STATE_COUNT = 4  # of the random MDPs, which also have a terminal state with this index
POLICIES = np.array(list(itertools.product(range(2), repeat=STATE_COUNT)))


def make_constant_policies(action_count, state_count):
    """Return `[actions, states]`, where row k takes action k in every state."""
    return np.repeat(np.arange(action_count)[:, None], state_count, axis=1)


def test_policy_that_never_terminates_is_not_optimal():
    """In the gambler's problem, a stake of 0 has the optimal Q-value but a return of 0."""
    transitions, rewards = np.zeros((2, 5, 3, 5))
    for capital, action in np.ndindex(5, 3):
        stake = min(action, capital, 4 - capital)
        transitions[capital, action, capital + stake] += 0.4
        transitions[capital, action, capital - stake] += 0.6
    rewards[:, :, 4] = 1
    model = FiniteMDP(transitions, rewards, terminal=[0, 4], start=2).tables
    optimal_q = planning.solve_model(model, 1)
    assert optimal_q[2, [0, 2]] == pytest.approx([0.4, 0.4])
    is_optimal = planning.are_policies_optimal(model, optimal_q, 1, make_constant_policies(3, 5))
    assert is_optimal.tolist() == [False, False, True]


def test_optimality_tolerance_scales_with_rewards():
    env = Grid(step_reward=-1e-15, goal_reward=1e-14)
    model = env.model(env.default_params)
    optimal_q = planning.solve_model(model, 0.9)
    is_optimal = planning.are_policies_optimal(model, optimal_q, 0.9, make_constant_policies(2, 5))
    assert is_optimal.tolist() == [False, True]


def sample_mdp(rng):
    """Return transitions and rewards, with one or two equally likely successors for each action."""
    shape = STATE_COUNT + 1, 2
    first, second = rng.integers(STATE_COUNT + 1, size=(2, *shape))
    second = np.where(rng.random(shape) < 0.6, first, second)
    one_hot = np.eye(STATE_COUNT + 1)
    rewards = rng.choice([-2, 0, 0, 0, 1], size=shape)
    rewards[STATE_COUNT] = 0
    return (one_hot[first] + one_hot[second]) / 2, rewards


def evaluate_all_policies(transitions, rewards, gamma):
    """Return each policy's values, summed over 2**40 steps, and the states it reaches from 0."""
    states = np.arange(STATE_COUNT)
    chains = transitions[states, POLICIES, :STATE_COUNT]
    discounted_chains, values = gamma * chains, rewards[states, POLICIES, None]
    for _ in range(40):
        values = values + discounted_chains @ values
        discounted_chains = discounted_chains @ discounted_chains
    is_reachable = np.linalg.matrix_power(np.eye(STATE_COUNT) + chains, STATE_COUNT)[:, 0] > 0
    return values.squeeze(axis=-1), is_reachable


@pytest.mark.parametrize("gamma", [0.5, 1])
def test_optimality_matches_exhaustive_policy_evaluation(gamma):
    rng, verdicts = np.random.default_rng(0), []
    policies_with_terminal_state = np.pad(POLICIES, [(0, 0), (0, 1)])
    for _ in range(120):
        transitions, rewards = sample_mdp(rng)
        model = FiniteMDP(transitions, rewards, terminal=[STATE_COUNT]).tables
        try:
            optimal_q = planning.solve_model(model, gamma, 3000)
        except jaxql.JaxqlError:  # which is correct only if some policy's rewards never end
            absolute_returns, _ = evaluate_all_policies(transitions, abs(rewards), gamma=1)
            assert absolute_returns.max() > 1e6
            continue
        values, is_reachable = evaluate_all_policies(transitions, rewards, gamma)
        best_values = values.max(axis=0)
        np.testing.assert_allclose(optimal_q[:STATE_COUNT].max(axis=1), best_values, atol=1e-6)
        expected = ((values > best_values - 1e-6) | ~is_reachable).all(axis=1)
        actual = planning.are_policies_optimal(
            model, optimal_q, gamma, policies_with_terminal_state
        )
        assert actual.tolist() == expected.tolist()
        verdicts += actual.tolist()
    assert verdicts.count(True) > 200
    assert verdicts.count(False) > 400


def test_optimality_error_matches_value_iteration():
    result = jaxql.load(ROOT / "tests/fixtures/format-1/tabular")
    optimal_q = jaxql.value_iteration("Grid", gamma=result.settings[0]["gamma"])
    states = np.arange(len(optimal_q) - 1)  # all but the goal
    expected = [abs(result.q_values(states, run) - optimal_q[states]).max() for run in (0, 1)]
    assert jaxql.optimality(result)["error"] == pytest.approx(expected)


@pytest.mark.slow
def test_optimality_ignores_model_if_step_is_overridden():
    class SwappedActions(FiniteMDP):
        def step_env(self, key, state, action, params):
            return super().step_env(key, state, 1 - action, params)

    result = train_tabular(SwappedActions(np.ones((1, 2, 1)), [[0, 1]], max_steps=2))
    assert jaxql.optimality(result) is None
