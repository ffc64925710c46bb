"""The replay buffer and its sum tree."""

import jax
import numpy as np
import pytest

from jaxql.components import replay, sum_tree

add, sample = jax.jit(replay.add), jax.jit(replay.sample, static_argnums=2)
update_priorities = jax.jit(replay.update_priorities)
EXAMPLE_OBSERVATION = np.zeros(2, np.float32)


def make_numbered_batch(first_id, row_count):
    """Return transitions whose action is their id, and whose other fields derive from it."""
    ids = np.arange(first_id, first_id + row_count, dtype=np.float32)
    return replay.Batch(
        observation=np.c_[ids, -ids],
        action=ids.astype(np.int32),
        reward=ids + 0.5,
        discount=ids / 1024,
        next_observation=np.c_[ids + 1, -ids],
    )


@pytest.mark.parametrize("prioritized", [False, True])
def test_buffer_keeps_newest_transitions_intact_after_wraparound(prioritized):
    capacity, total_count = 19, 0
    buffer = replay.init(capacity, EXAMPLE_OBSERVATION, prioritized)
    for count in (1, 7, 0, 9, 13, 25, 4):  # the rows after `count` are padding
        buffer = add(buffer, make_numbered_batch(total_count + 1, 25), count)
        total_count += count
        batch = sample(buffer, jax.random.key(total_count), 1000).batch
        oldest_id = max(1, total_count - capacity + 1)
        assert set(batch.action.tolist()) == set(range(oldest_id, total_count + 1))
        for actual, expected in zip(batch, make_numbered_batch(0, 100), strict=True):
            np.testing.assert_array_equal(actual, expected[batch.action])


def test_sampling_frequencies_and_weights_follow_priorities():
    buffer = replay.init(300, EXAMPLE_OBSERVATION, prioritized=True)
    buffer = add(buffer, make_numbered_batch(0, 280), 280)
    td_errors = np.random.default_rng(0).normal(size=280).astype(np.float32) * 3
    buffer = update_priorities(buffer, np.arange(280), td_errors, 0.6)
    probabilities = abs(td_errors) ** 0.6 / (abs(td_errors) ** 0.6).sum()

    _, indices, weights = jax.device_get(sample(buffer, jax.random.key(1), 200_000, 0.5))
    counts, expected_counts = np.bincount(indices), 200_000 * probabilities
    chi_squared = ((counts - expected_counts) ** 2 / expected_counts).sum()
    assert chi_squared < 360  # its mean is 279, and its standard deviation 24
    expected_weights = (probabilities[indices] / probabilities[indices].min()) ** -0.5
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-3)

    priorities = add(buffer, make_numbered_batch(280, 1), 1).priority_tree[0].ravel()
    assert priorities[280] == pytest.approx(abs(td_errors).max() ** 0.6, rel=1e-5)


def test_sum_tree_accumulates_no_rounding_error():
    rng, tree = np.random.default_rng(0), sum_tree.init(5000)
    set_priorities = jax.jit(sum_tree.set_priorities)
    for _ in range(200):
        priorities = np.float32(10 ** rng.uniform(-6, 8, 100))
        tree = set_priorities(tree, rng.integers(100, size=100), priorities)
    tree = set_priorities(tree, np.arange(100), np.float32(np.where(np.arange(100) == 42, 1e-6, 0)))
    assert tree[-1].sum() == np.float32(1e-6)
    indices, _ = jax.jit(sum_tree.sample, static_argnums=2)(tree, jax.random.key(0), 500)
    assert set(indices.tolist()) == {42}
