"""The epsilon-greedy policy, against its exact action probabilities."""

import jax
import numpy as np
import pytest

from jaxql.components.exploration import compute_action_probabilities, sample_epsilon_greedy


@pytest.mark.parametrize("num_actions", [4, 11])
@pytest.mark.parametrize("epsilon", [0.0, 0.3, 1.0])
def test_epsilon_greedy_splits_ties_and_respects_mask(num_actions, epsilon):
    q_values, mask = np.zeros(num_actions, np.float32), np.arange(num_actions) != 0
    q_values[[0, 1, 3]] = 5, 2, 2  # the best action is illegal, and the next two tie
    expected = np.where(mask, epsilon / mask.sum(), 0)
    expected[[1, 3]] += (1 - epsilon) / 2

    uniform = np.linspace(0, 1 - 2**-24, 10_000, dtype=np.float32)
    actions, is_exploring = jax.device_get(
        jax.jit(sample_epsilon_greedy)(uniform, q_values, epsilon, mask)
    )
    assert np.bincount(actions, minlength=num_actions) / 10_000 == pytest.approx(expected, abs=1e-3)
    assert mask[actions].all()
    assert is_exploring.mean() == pytest.approx(epsilon, abs=1e-3)
    probabilities = jax.jit(compute_action_probabilities)(q_values, epsilon, mask)
    assert np.array(probabilities) == pytest.approx(expected)
