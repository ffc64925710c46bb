"""Jaxpr rewrites for the operations in an environment that XLA does not vectorize on a CPU.

Each replacement is bit-identical to the primitive that it replaces. Each `_match_*` function is a
`RewriteRule`: it returns the replacement if the equation is within its thresholds.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from jaxql.xla.context import targets_cpu, targets_fused_cpu
from jaxql.xla.jaxpr import RewriteRule, TracedFunction, get_avals, is_prng_key
from jaxql.xla.ops import broadcast_unbatched, insert_barrier

# Each group of thresholds guards one rewrite. A size is a number of elements.
ARGMAX_MIN_SIZE = 256

FLAT_SCATTER_MIN_UPDATES = 64

SELECT_SCATTER_MAX_OPERAND_SIZE = 1024
SELECT_SCATTER_MAX_UPDATES = 8

RANK_SORT_MAX_SIZE = 128

# How each scatter primitive combines an old value with its update.
_SCATTER_COMBINERS: dict[str, Callable[[Array, Array], Array]] = {
    "scatter": lambda old, new: new,
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}


def _compute_argmax(x: Array, axes: tuple[int], index_dtype: DTypeLike) -> Array:
    """Return `lax.argmax` by a max and a min, which vectorize. Its paired reduction does not."""
    (axis,) = axes
    # `x != x` is True for NaN, which `argmax` treats as the maximum.
    is_maximum = x if x.dtype == bool else (x == x.max(axis, keepdims=True)) | (x != x)
    indices = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    index = jnp.where(is_maximum, indices, x.shape[axis]).min(axis)
    return jnp.where(index < x.shape[axis], index, 0).astype(index_dtype)


def _match_argmax(equation: JaxprEqn) -> Callable | None:
    (operand,) = get_avals(equation.invars)
    if operand.size >= ARGMAX_MIN_SIZE:
        return functools.partial(_compute_argmax, **equation.params)
    return None


def _scatter_flat(equation: JaxprEqn, operand: Array, indices: Array, updates: Array) -> Array:
    """Return the scatter `equation` of whole rows, computed with one flat index for each row.

    XLA checks the bounds of each index component in scalar code, and each `vmap` adds a component.
    Here the components are combined in vectorized code, again after each `vmap`.
    """
    index_rank = indices.shape[-1]
    indexed_shape, row_shape = operand.shape[:index_rank], operand.shape[index_rank:]
    flat_indices, is_in_bounds = jnp.int32(0), jnp.array(True)
    components = jnp.unstack(indices.astype(jnp.int32), axis=-1)
    for index, axis_size in zip(components, indexed_shape, strict=True):
        flat_indices = flat_indices * axis_size + index
        is_in_bounds = is_in_bounds & (index >= 0) & (index < axis_size)
    flat_operand = operand.reshape(math.prod(indexed_shape), *row_shape)
    params = equation.params | {
        "dimension_numbers": lax.ScatterDimensionNumbers(
            update_window_dims=tuple(range(1, flat_operand.ndim)),
            inserted_window_dims=(0,),
            scatter_dims_to_operand_dims=(0,),
        ),
        "mode": lax.GatherScatterMode.FILL_OR_DROP,
        "indices_are_sorted": False,
        "unique_indices": False,
    }

    def scatter_rows(operand: Array, row_indices: Array, updates: Array) -> Array:
        return equation.primitive.bind(operand, row_indices[:, None], updates, **params)

    batchable_scatter = jax.custom_batching.custom_vmap(scatter_rows)

    @batchable_scatter.def_vmap
    def scatter_batch(axis_size: int, in_batched: list, *args: Array) -> tuple[Array, bool]:
        operands, row_indices, updates = broadcast_unbatched(axis_size, in_batched, args)
        if operands.size > jnp.iinfo(jnp.int32).max:  # a flat index could overflow
            return jax.vmap(scatter_rows)(operands, row_indices, updates), True
        batch_indices = lax.broadcasted_iota(jnp.int32, row_indices.shape, 0)
        indices = jnp.stack([batch_indices, row_indices], axis=-1)
        return _scatter_flat(equation, operands, indices, updates), True

    # The scatter drops each update whose index is -1.
    flat_indices, updates = insert_barrier((jnp.where(is_in_bounds, flat_indices, -1), updates))
    updates = updates.reshape(flat_indices.size, *row_shape)
    flat_indices, updates = insert_barrier((flat_indices.ravel(), updates))
    return batchable_scatter(flat_operand, flat_indices, updates).reshape(operand.shape)


def _scatter_by_select(equation: JaxprEqn, operand: Array, indices: Array, updates: Array) -> Array:
    """Return the scatter `equation`, computed as one `jnp.where` over `operand` for each update.

    That is more arithmetic, but it fits a fused kernel, and a scatter does not.
    """
    dimension_numbers = equation.params["dimension_numbers"]
    combine = _SCATTER_COMBINERS[equation.primitive.name]
    window_axes = dimension_numbers.update_window_dims
    indices = indices.reshape(-1, indices.shape[-1]).astype(jnp.int32)
    updates = jnp.moveaxis(updates, window_axes, range(-len(window_axes), 0))
    updates = updates.reshape(len(indices), *updates.shape[updates.ndim - len(window_axes) :])
    indices, updates = insert_barrier((indices, updates))
    for index, window in zip(indices, updates, strict=True):
        window = jnp.expand_dims(window, dimension_numbers.inserted_window_dims)
        is_updated = jnp.array(True)
        starts = dict(zip(dimension_numbers.scatter_dims_to_operand_dims, index, strict=True))
        for axis, axis_size in enumerate(operand.shape):
            start, window_size = starts.get(axis, 0), window.shape[axis]
            offset = lax.broadcasted_iota(jnp.int32, operand.shape, axis) - start
            is_in_window = (offset >= 0) & (offset < window_size)
            # A window that is partly out of bounds is dropped entirely.
            is_updated &= is_in_window & (start >= 0) & (start <= axis_size - window_size)
            if 1 < window_size < axis_size:  # align the window with the operand
                window = window.take(jnp.arange(axis_size) - start, axis, mode="clip")
        operand = jnp.where(is_updated, combine(operand, window), operand)
    return operand


def _is_row_scatter(equation: JaxprEqn) -> bool:
    """Return whether a scatter is `operand.at[i, j]`, with index arrays for the leading axes."""
    operand, indices, updates = get_avals(equation.invars)
    index_rank = indices.shape[-1]
    row_dimension_numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(indices.ndim - 1, updates.ndim)),
        inserted_window_dims=tuple(range(index_rank)),
        scatter_dims_to_operand_dims=tuple(range(index_rank)),
    )
    return (
        equation.params["dimension_numbers"] == row_dimension_numbers
        and updates.shape == indices.shape[:-1] + operand.shape[index_rank:]
    )


def _can_scatter_by_select(equation: JaxprEqn) -> bool:
    operand, indices, updates = get_avals(equation.invars)
    has_custom_combiner = (  # as from `operand.at[i].apply(function)`
        equation.primitive.name == "scatter" and equation.params["update_jaxpr"] is not None
    )
    return (
        min(operand.size, indices.size, updates.size) > 0
        and not is_prng_key(operand)
        and not equation.params["dimension_numbers"].operand_batching_dims
        and not has_custom_combiner
    )


def _match_scatter(equation: JaxprEqn) -> Callable | None:
    if equation.params["mode"] == lax.GatherScatterMode.CLIP:
        return None  # every replacement drops out-of-bounds updates
    operand, indices, _ = get_avals(equation.invars)
    update_count = math.prod(indices.shape[:-1])
    if update_count >= FLAT_SCATTER_MIN_UPDATES and _is_row_scatter(equation):
        return functools.partial(_scatter_flat, equation)
    if (
        targets_fused_cpu()
        and operand.size <= SELECT_SCATTER_MAX_OPERAND_SIZE
        and update_count <= SELECT_SCATTER_MAX_UPDATES
        and _can_scatter_by_select(equation)
    ):
        return functools.partial(_scatter_by_select, equation)
    return None


def _sort_by_rank(*arrays: Array, axis: int) -> list[Array]:
    """Return `lax.sort(arrays, axis, is_stable=True)`, by counting each element's predecessors.

    That takes quadratic time, but it fits a fused kernel, and a sort does not.
    """
    operands = insert_barrier([jnp.moveaxis(x, axis, -1) for x in arrays])
    keys = operands[0]
    index = jnp.arange(keys.shape[-1])
    left, right = keys[..., :, None], keys[..., None, :]
    # NaN, the only value that differs from itself, sorts last.
    is_less = (left < right) | ((left == left) & (right != right))
    is_greater = (right < left) | ((right == right) & (left != left))
    is_predecessor = is_less | (~is_greater & (index[:, None] < index))
    ranks = insert_barrier(is_predecessor.sum(axis=-2))
    order = insert_barrier(jnp.where(ranks[..., None] == index, index[:, None], 0).sum(axis=-2))
    return [
        jnp.moveaxis(jnp.take_along_axis(x, order, axis=-1, mode="clip"), -1, axis)
        for x in operands
    ]


def _match_sort(equation: JaxprEqn) -> Callable | None:
    keys, *_ = get_avals(equation.invars)
    if (
        targets_fused_cpu()
        and 0 < keys.size <= RANK_SORT_MAX_SIZE
        and equation.params["num_keys"] == 1
        and not jnp.issubdtype(keys.dtype, jnp.complexfloating)
    ):
        return functools.partial(_sort_by_rank, axis=equation.params["dimension"])
    return None


_RULES_BY_PRIMITIVE: dict[str, RewriteRule] = {
    "argmax": _match_argmax,
    "sort": _match_sort,
    **dict.fromkeys(_SCATTER_COMBINERS, _match_scatter),
}


def _match_equation(equation: JaxprEqn) -> Callable | None:
    rule = _RULES_BY_PRIMITIVE.get(equation.primitive.name)
    return rule(equation) if rule else None


def rewrite_for_cpu(traced: TracedFunction) -> TracedFunction:
    """Return a function that equals `traced`, with its slow primitives replaced on a CPU."""
    return traced.rewrite_equations(_match_equation) if targets_cpu() else traced
