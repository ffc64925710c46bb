"""TD targets, against hand-computed values and Python loops."""

import itertools

import numpy as np
import pytest

from jaxql.components import targets


def make_random_rollout(seed, step_count=12, env_count=6, gamma=0.9):
    rng = np.random.default_rng(seed)
    terminated, truncated = rng.random((2, step_count, env_count)) < 0.15
    reward, next_value = rng.normal(size=(2, step_count, env_count)).astype(np.float32)
    return reward, np.float32(gamma * ~terminated), terminated | truncated, next_value


def test_td_target_matches_hand_computation():
    reward, discount = np.array([1.0, 2.0]), np.array([0.5, 0.0])
    next_q = np.array([[4.0, 8.0], [4.0, 8.0]])
    assert targets.compute_td_target(reward, discount, next_q).tolist() == [5, 2]


def test_td_target_is_finite_at_termination_without_legal_actions():
    next_q = targets.mask_q_values(np.ones(2, np.float32), np.zeros(2, bool))
    assert targets.compute_td_target(np.float32(3), np.float32(0), next_q) == 3


@pytest.mark.parametrize("n_step", [1, 2, 5, 12])
def test_n_step_returns_match_loop(n_step):
    reward, discount, done, _ = make_random_rollout(n_step)
    actual = np.stack(targets.compute_n_step_returns(reward, discount, done, n_step), axis=-1)
    for start, env in np.ndindex(reward.shape):
        reward_sum, discount_product = 0.0, 1.0
        for time in range(start, min(start + n_step, len(reward))):
            reward_sum += discount_product * reward[time, env]
            discount_product *= discount[time, env]
            if done[time, env]:
                break
        assert actual[start, env] == pytest.approx([reward_sum, discount_product, time], abs=1e-5)


@pytest.mark.parametrize("td_lambda", [0, 0.65, 1])
def test_lambda_returns_equal_weighted_mean_of_n_step_returns(td_lambda):
    reward, discount, done, next_value = make_random_rollout(7)
    actual = np.array(targets.compute_lambda_returns(reward, discount, done, next_value, td_lambda))
    for start, env in np.ndindex(reward.shape):
        reward_sum, discount_product, remaining_weight, expected = 0.0, 1.0, 1.0, 0.0
        for time in itertools.count(start):
            reward_sum += discount_product * reward[time, env]
            discount_product *= discount[time, env]
            n_step_return = reward_sum + discount_product * next_value[time, env]
            if done[time, env] or time == len(reward) - 1:
                expected += remaining_weight * n_step_return
                break
            expected += remaining_weight * (1 - td_lambda) * n_step_return
            remaining_weight *= td_lambda
        assert actual[start, env] == pytest.approx(expected, abs=1e-5)
