"""The epsilon-greedy policy. It breaks ties at random, and never selects a masked action."""

import itertools

import jax.numpy as jnp
from jax import Array

from jaxql.components.targets import mask_q_values, select_action_values

MAX_UNROLLED_ACTIONS = 8  # an unrolled cumulative sum fuses with the surrounding operations


def sample_epsilon_greedy(
    uniform: Array, q_values: Array, epsilon: Array | float, action_mask: Array | None = None
) -> tuple[Array, Array]:
    """Sample epsilon-greedy actions, from one random number each.

    `uniform < epsilon` decides whether to explore. The position of `uniform` within its side of
    that threshold is again uniformly distributed, and selects among the candidate actions.

    Args:
        uniform: random numbers in [0, 1), `[...]`.
        q_values: `[..., num_actions]`.
        epsilon: the probability of a uniformly random legal action.
        action_mask: True for legal actions, `[..., num_actions]`. None if all are legal.

    Returns:
        action: `[...]`.
        is_exploring: whether the action was sampled from all legal actions, `[...]`.
    """
    is_exploring = uniform < epsilon
    rescaled = jnp.where(is_exploring, uniform, uniform - epsilon)
    rescaled /= jnp.where(is_exploring, epsilon, 1 - epsilon)
    is_best, is_legal = _find_candidates(q_values, action_mask)
    is_candidate = jnp.where(is_exploring[..., None], is_legal, is_best)
    return _sample_true_index(rescaled, is_candidate), is_exploring


def compute_action_probabilities(
    q_values: Array, epsilon: Array | float, action_mask: Array | None = None
) -> Array:
    """Return the probability of each action in `sample_epsilon_greedy`, `[..., num_actions]`."""
    greedy_policy, random_policy = (
        is_candidate / jnp.maximum(is_candidate.sum(axis=-1, keepdims=True), 1)
        for is_candidate in _find_candidates(q_values, action_mask)
    )
    return (1 - epsilon) * greedy_policy + epsilon * random_policy


def is_greedy(q_values: Array, action: Array) -> Array:
    """Whether `action`, `[...]`, has the maximum of `q_values`, `[..., num_actions]`."""
    return select_action_values(q_values, action) >= q_values.max(axis=-1)


def _find_candidates(q_values: Array, action_mask: Array | None) -> tuple[Array, Array]:
    """Return a mask of the greedy actions, and one of the legal actions."""
    q_values = mask_q_values(q_values, action_mask)
    is_legal = jnp.ones(q_values.shape, bool) if action_mask is None else action_mask
    # Unlike `==`, this comparison leaves a candidate if a Q-value is NaN.
    is_best = is_legal & ~(q_values < q_values.max(axis=-1, keepdims=True))
    return is_best, is_legal


def _sample_true_index(uniform: Array, is_candidate: Array) -> Array:
    """Sample uniformly among the True entries on the last axis. Return 0 if there is none."""

    def sample_rank(candidate_count: Array) -> Array:
        return jnp.minimum((uniform * candidate_count).astype(jnp.int32), candidate_count - 1)

    if is_candidate.shape[-1] <= MAX_UNROLLED_ACTIONS:
        counts = list(itertools.accumulate(jnp.unstack(is_candidate.astype(jnp.int32), axis=-1)))
        rank = sample_rank(counts[-1])
        return sum((jnp.int32(count <= rank) for count in counts[:-1]), jnp.zeros_like(rank))
    cumulative_count = jnp.cumsum(is_candidate, axis=-1, dtype=jnp.int32)
    rank = sample_rank(cumulative_count[..., -1])
    return (cumulative_count <= rank[..., None]).sum(axis=-1, dtype=jnp.int32)
