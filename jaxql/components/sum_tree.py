"""A sum tree, which samples indices in proportion to their priorities in O(log capacity) time.

Each node is recomputed from its children, and never incremented, so rounding errors do not
accumulate.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxql.components.targets import select_action_values

FAN_OUT = 16

type SumTree = tuple[Array, ...]  # its levels, from the leaves up; each [parent_count, FAN_OUT]


def init(capacity: int) -> SumTree:
    """Return a tree of at least `capacity` leaves, all with priority 0."""
    parent_count = math.ceil(capacity / FAN_OUT)
    level = jnp.zeros((parent_count, FAN_OUT), jnp.float32)
    return (level,) if parent_count == 1 else (level, *init(parent_count))


def set_priorities(tree: SumTree, indices: Array, priorities: Array) -> SumTree:
    """Set the leaves `indices`, `[count]`, to `priorities`. Indices out of range are ignored."""
    new_levels = []
    is_out_of_range = indices >= tree[0].size
    for level in tree:
        parents = jnp.where(is_out_of_range, len(level), indices // FAN_OUT)
        new_level = level.at[parents, indices % FAN_OUT].set(priorities, mode="drop")
        new_levels.append(new_level)
        indices, priorities = parents, new_level[parents].sum(axis=-1)
    return tuple(new_levels)


def sample(tree: SumTree, key: Array, count: int) -> tuple[Array, Array]:
    """Return `count` leaf indices and their priorities. A priority of 0 is never sampled."""
    indices = jnp.zeros(count, jnp.int32)
    uniforms = jax.random.uniform(key, (len(tree), count, 1))
    for level, uniform in zip(reversed(tree), uniforms, strict=True):
        children = level[indices]
        # An exclusive cumulative sum, which is faster as a matrix product.
        starts = children @ jnp.tri(FAN_OUT, k=-1, dtype=jnp.float32).T
        point = uniform * (starts + children)[:, -1:]
        # Select the last child with a nonzero priority whose interval starts at or before `point`.
        is_candidate = (starts <= point) & (children > 0)
        child = jnp.where(is_candidate, jnp.arange(FAN_OUT), 0).max(axis=-1)
        indices = indices * FAN_OUT + child
    # Indexing `tree` again here would make XLA copy it before the next write.
    return indices, select_action_values(children, child)
