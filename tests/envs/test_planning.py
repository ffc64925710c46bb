"""Value iteration and the optimality check, against independent solutions."""

import itertools

import numpy as np
import pytest
from helpers import make_random_mdp

import jaxql
from jaxql.envs import Coins, FiniteMDP, Grid, planning


def test_grid_values_match_manual_solution():
    expected = [[3.122, 4.58], [3.122, 6.2], [4.58, 8], [6.2, 10], [0, 0]]
    np.testing.assert_allclose(jaxql.value_iteration(Grid(), 0.9), expected)


def test_illegal_actions_have_negative_infinite_value():
    q = jaxql.value_iteration(Coins((1, 3), 4), 1.0)
    assert q[1:].tolist() == [[19, -np.inf], [18, -np.inf], [17, 19], [18, 18]]


@pytest.mark.parametrize("seed", range(5))
def test_value_iteration_matches_policy_enumeration(seed):
    transitions, rewards = make_random_mdp(seed)
    env, states = FiniteMDP(transitions, rewards, terminal=[4]), np.arange(4)
    policies = list(itertools.product(range(2), repeat=4))
    values = [
        np.linalg.solve(np.eye(4) - 0.9 * transitions[states, policy, :4], rewards[states, policy])
        for policy in policies
    ]
    optimal_q = jaxql.value_iteration(env, 0.9)
    np.testing.assert_allclose(optimal_q[:4].max(axis=1), np.max(values, axis=0))
    is_optimal = planning.are_policies_optimal(
        env.tables, optimal_q, 0.9, np.c_[policies, [0] * 16]
    )
    assert np.flatnonzero(is_optimal).tolist() == [np.argmax(np.sum(values, axis=1))]


def test_value_iteration_rejects_env_without_model():
    with pytest.raises(jaxql.JaxqlError, match="table of transitions"):
        jaxql.value_iteration("CartPole-v1")


def test_divergent_value_iteration_raises():
    env = FiniteMDP(np.ones((1, 1, 1)), [[1]])
    with pytest.raises(jaxql.JaxqlError, match="did not converge"):
        planning.solve_model(env.tables, 1.0, max_sweeps=100)
