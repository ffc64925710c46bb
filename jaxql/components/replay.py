"""A circular replay buffer, with uniform or prioritized sampling (Schaul et al., 2016)."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxql.components import sum_tree

PRIORITY_EPSILON = 1e-6  # keeps the priority of a transition with no TD error above 0
OUT_OF_RANGE_INDEX = 2**30  # exceeds every capacity, so a write there is dropped


class Batch(NamedTuple):
    """Transitions, with a leading batch axis. `reward` and `discount` may span n steps."""

    observation: chex.ArrayTree
    action: Array
    reward: Array
    discount: Array  # gamma, or 0 after a termination
    next_observation: chex.ArrayTree


class ReplayBuffer(NamedTuple):
    """Each row is a complete transition, so no sample spans a reset or the write index."""

    observation_pairs: chex.ArrayTree  # each [capacity, 2, ...]: observation, next observation
    scalar_fields: Array  # [capacity, 3]: action, reward, discount
    write_index: Array
    size: Array
    priority_tree: sum_tree.SumTree | None  # None for uniform sampling
    max_priority: Array | None


class ReplaySample(NamedTuple):
    batch: Batch
    indices: Array  # the rows of the buffer, [batch]
    weights: Array | float  # for importance sampling, [batch], with a maximum of 1


def init(capacity: int, example: chex.ArrayTree, prioritized: bool = False) -> ReplayBuffer:
    """Return an empty buffer for observations with the shapes and dtypes of `example`."""
    return ReplayBuffer(
        observation_pairs=jax.tree.map(
            lambda x: jnp.zeros((capacity, 2, *x.shape), x.dtype), example
        ),
        scalar_fields=jnp.zeros((capacity, 3), jnp.float32),
        write_index=jnp.int32(0),
        size=jnp.int32(0),
        priority_tree=sum_tree.init(capacity) if prioritized else None,
        max_priority=jnp.float32(1) if prioritized else None,
    )


def add(buffer: ReplayBuffer, batch: Batch, count: Array | int) -> ReplayBuffer:
    """Overwrite the oldest rows with the first `count` of `batch`, at the maximum priority."""
    chex.assert_rank([batch.action, batch.reward, batch.discount], 1)
    capacity, rows = len(buffer.scalar_fields), jnp.arange(len(batch.action))
    is_written = (rows < count) & (rows >= count - capacity)
    indices = jnp.where(
        is_written, (buffer.write_index + rows) % capacity, OUT_OF_RANGE_INDEX + rows
    )

    def write_rows(storage: Array, *columns: Array) -> Array:
        new_rows = jnp.stack(columns, axis=1, dtype=storage.dtype)
        return storage.at[indices].set(new_rows, mode="drop", unique_indices=True)

    priority_tree = buffer.priority_tree
    if priority_tree is not None and buffer.max_priority is not None:
        priority_tree = sum_tree.set_priorities(priority_tree, indices, buffer.max_priority)
    return buffer._replace(
        observation_pairs=jax.tree.map(
            write_rows, buffer.observation_pairs, batch.observation, batch.next_observation
        ),
        scalar_fields=write_rows(buffer.scalar_fields, batch.action, batch.reward, batch.discount),
        write_index=(buffer.write_index + count) % capacity,
        size=jnp.minimum(buffer.size + count, capacity),
        priority_tree=priority_tree,
    )


def sample(
    buffer: ReplayBuffer, key: Array, batch_size: int, beta: Array | float = 1.0
) -> ReplaySample:
    """Sample with replacement. `beta` is the exponent of the importance sampling weights."""
    weights: Array | float = 1.0
    if buffer.priority_tree is None:
        bits = jax.random.bits(key, (batch_size,), jnp.uint32)
        indices = (bits % buffer.size.astype(jnp.uint32)).astype(jnp.int32)
    else:
        indices, priorities = sum_tree.sample(buffer.priority_tree, key, batch_size)
        weights = (priorities.min() / priorities) ** beta
    pairs = jax.tree.map(lambda x: x[indices], buffer.observation_pairs)
    action, reward, discount = jnp.unstack(buffer.scalar_fields[indices], axis=1)
    batch = Batch(
        observation=jax.tree.map(lambda x: x[:, 0], pairs),
        action=action.astype(jnp.int32),
        reward=reward,
        discount=discount,
        next_observation=jax.tree.map(lambda x: x[:, 1], pairs),
    )
    return ReplaySample(batch, indices, weights)


def update_priorities(
    buffer: ReplayBuffer, indices: Array, td_errors: Array, alpha: Array | float
) -> ReplayBuffer:
    """Set the priorities at `indices` to `abs(td_errors) ** alpha`, unless sampling is uniform."""
    if buffer.priority_tree is None or buffer.max_priority is None:
        return buffer
    priorities = (jnp.abs(td_errors) + PRIORITY_EPSILON) ** alpha
    return buffer._replace(
        priority_tree=sum_tree.set_priorities(buffer.priority_tree, indices, priorities),
        max_priority=jnp.maximum(buffer.max_priority, priorities.max()),
    )
