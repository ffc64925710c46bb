"""Array and control-flow operations that equal plain JAX, and compile to faster code."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxql.xla.context import targets_cpu, targets_gpu

BATCH_LAST_MIN_RANK = 4  # a batch of images: [batch, height, width, channels]


def insert_barrier[T](tree: T) -> T:
    """Return `tree` unchanged, behind an optimization barrier on a CPU.

    XLA then computes it once, instead of recomputing it in each kernel that reads it.
    """
    return lax.optimization_barrier(tree) if targets_cpu() else tree


def store_row_major(x: Array) -> Array:
    """Return `x` unchanged, stored in row-major order on a CPU.

    XLA could otherwise assign it a transposed layout, in which its consumers do not vectorize.
    """
    return insert_barrier(x.ravel()).reshape(x.shape) if targets_cpu() else x


def store_batch_last(x: Array) -> Array:
    """Return `x`, of shape `[batch, ...]`, unchanged. On a CPU, images are stored batch-minor.

    Operations on them then vectorize over the batch, instead of over a few channels.
    """
    if not (targets_cpu() and x.ndim >= BATCH_LAST_MIN_RANK and x.size):
        return x
    rows = insert_barrier(x.reshape(len(x), -1))
    return store_row_major(rows.T).T.reshape(x.shape)


def apply_if[T](condition: Array | bool, function: Callable[[T], T], value: T) -> T:
    """Return `lax.cond(condition, function, lambda x: x, value)` for a scalar `condition`.

    A GPU computes both results and selects one, because a branch synchronizes with the host.
    """
    if condition is True:
        return function(value)
    if targets_gpu():
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), function(value), value)
    return lax.cond(condition, function, lambda unchanged: unchanged, value)


def map_rows[Output](function: Callable[..., Output], rows: object) -> Output:
    """Return `jax.vmap(function)(rows)`.

    A CPU maps sequentially, so that the intermediate values of one row fit in its cache.
    """
    return lax.map(function, rows) if targets_cpu() else jax.vmap(function)(rows)


def broadcast_unbatched(axis_size: int, in_batched: Sequence, args: Sequence) -> list:
    """Return the `args` of a `custom_vmap` rule, each with a leading axis of `axis_size`."""

    def broadcast_leaf(x: Array, is_batched: bool) -> Array:
        return x if is_batched else jnp.broadcast_to(x, (axis_size, *x.shape))

    return jax.tree.map(broadcast_leaf, list(args), list(in_batched))


@jax.custom_batching.custom_vmap
def _update_cell(table: Array, index: tuple[Array, ...], value: Array) -> Array:
    cell = value.reshape((1,) * table.ndim)
    return lax.dynamic_update_slice(table, cell, index, allow_negative_indices=False)


@_update_cell.def_vmap
def _update_cells_in_loop(axis_size: int, in_batched: list, *args: object) -> tuple[Array, bool]:
    tables, indices, values = broadcast_unbatched(axis_size, in_batched, args)

    def update_table(batch_index: Array, tables: Array) -> Array:
        index = (batch_index.astype(jnp.int32), *(x[batch_index] for x in indices))
        return _update_cell(tables, index, values[batch_index])  # an outer vmap adds another loop

    return lax.fori_loop(0, axis_size, update_table, tables), True


def set_cell(table: Array, index: tuple[ArrayLike, ...], value: ArrayLike) -> Array:
    """Return `table.at[index].set(value)`, for one scalar in `range(size)` for each axis.

    Under `vmap` on a CPU it is a loop of in-place updates, which fits a fused kernel. A scatter
    does not.
    """
    if not targets_cpu():
        return table.at[index].set(value)
    return _update_cell(table, tuple(map(jnp.int32, index)), jnp.asarray(value, table.dtype))


@jax.custom_batching.custom_vmap
def any_across_batch(flags: Array) -> Array:
    """Return `flags.any()`, reduced also over every enclosing `vmap`, and so never batched.

    With a batched predicate, `cond` runs both branches and `while_loop` copies its whole carry at
    each iteration. This predicate avoids both costs. The result equals that of `flags.any()` if
    the branch or loop body changes nothing for a run whose `flags` are all False.
    """
    return flags.any()


@any_across_batch.def_vmap
def _reduce_batch_axis(axis_size: int, in_batched: list, flags: Array) -> tuple[Array, bool]:
    return any_across_batch(flags), False  # the recursion reduces over each outer vmap
