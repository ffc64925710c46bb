"""Each operation equals its plain JAX expression, in every context and under nested `vmap`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxql.xla import layers, ops
from jaxql.xla.context import create_context, use_context
from jaxql.xla.fusion import FUSED_KERNEL_NAME, fits_one_kernel, fuse_after_vmap
from jaxql.xla.jaxpr import TracedFunction

BATCH_SHAPE = (2, 3)
# The arguments of `create_context`. The GPU's forms also run on a CPU.
CONTEXTS = {
    "plain": (None, False),
    "cpu": ("cpu", False),
    "fused": ("cpu", True),
    "gpu": ("gpu", True),
}


def sample_batch(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*BATCH_SHAPE, *shape)).astype(np.float32)


def call_batched(function, *args, context="plain"):
    """Call `function` under one `vmap` for each axis of `BATCH_SHAPE`."""
    with use_context(create_context(*CONTEXTS[context])):
        batched = jax.vmap(jax.vmap(function))
        return jax.jit(batched, compiler_options={"xla_backend_optimization_level": 0})(*args)


def assert_trees_close(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-3, 1e-3), actual, expected)


@pytest.mark.parametrize("context", CONTEXTS)
def test_ops_match_numpy_under_nested_vmap(context):
    def apply_ops(x):
        return {
            "insert_barrier": ops.insert_barrier(x),
            "store_row_major": ops.store_row_major(x.T),
            "store_batch_last": ops.store_batch_last(x.reshape(2, 2, 5, 1)).reshape(x.shape),
            "apply_if": ops.apply_if(x[0, 0] > 0, jnp.negative, x),
            "map_rows": ops.map_rows(jnp.max, x),
        }

    x = sample_batch(4, 5)
    expected = {
        "insert_barrier": x,
        "store_row_major": x.swapaxes(-1, -2),
        "store_batch_last": x,
        "apply_if": np.where(x[..., :1, :1] > 0, -x, x),
        "map_rows": x.max(axis=-1),
    }
    assert_trees_close(call_batched(apply_ops, x, context=context), expected)


@pytest.mark.parametrize("context", ["plain", "fused"])
@pytest.mark.parametrize("is_table_unbatched", [False, True])
def test_set_cell_matches_numpy_under_nested_vmap(context, is_table_unbatched):
    tables, values = sample_batch(4, 5), sample_batch(seed=1)
    if is_table_unbatched:
        tables[:] = tables[0, 0]
    rows = np.random.default_rng(0).integers(0, 4, BATCH_SHAPE, np.int32)
    expected = tables.copy()
    for index in np.ndindex(BATCH_SHAPE):
        expected[*index, rows[index], 2] = values[index]

    def update_table(table, row, value):
        return ops.set_cell(
            jnp.asarray(tables[0, 0]) if is_table_unbatched else table, (row, 2), value
        )

    actual = call_batched(update_table, tables, rows, values, context=context)
    np.testing.assert_array_equal(actual, expected)


def test_set_cell_fits_one_kernel_under_nested_vmap():
    update_table = jax.vmap(jax.vmap(lambda table, row: ops.set_cell(table, (row,), 1.0)))
    with use_context(create_context("cpu", is_small=True)):
        traced = TracedFunction(update_table, sample_batch(4), np.zeros(BATCH_SHAPE, np.int32))
    assert fits_one_kernel(traced)


@pytest.mark.parametrize("depth", [0, 1, 2, 3])
def test_any_across_batch_reduces_over_every_vmap(depth):
    reduce_flags = ops.any_across_batch
    for _ in range(depth):
        reduce_flags = jax.vmap(reduce_flags, out_axes=None)  # raises for a batched result
    reduce_flags, shape = jax.jit(reduce_flags), (2,) * (depth + 1)
    assert not reduce_flags(np.zeros(shape, bool))
    for index in itertools.product(range(2), repeat=depth + 1):
        flags = np.zeros(shape, bool)
        flags[index] = True
        assert reduce_flags(flags)


@pytest.mark.parametrize("context", ["plain", "fused"])
def test_fuse_after_vmap_matches_numpy_under_nested_vmap(context):
    @fuse_after_vmap
    def fill_prefix(value, task, length):
        """Set the first `length` cells of a table to `value`, which the trace captures."""

        def should_continue(carry):
            index, _ = carry
            return ops.any_across_batch(index < length)

        def step(carry):
            index, table = carry
            return index + 1, ops.set_cell(table, (index,), jnp.where(index < length, value, 0))

        _, table = lax.while_loop(should_continue, step, (0, jnp.zeros(6)))
        return table

    values, lengths = sample_batch(), np.array([[0, 2, 1], [5, 3, 4]], np.int32)
    actual = call_batched(lambda x, n: fill_prefix(x, None, n), values, lengths, context=context)
    expected = np.where(np.arange(6) < lengths[..., None], values[..., None], 0)
    np.testing.assert_array_equal(actual, expected)


def test_fuse_after_vmap_fuses_batched_function():
    double_vector = jax.vmap(fuse_after_vmap(lambda agent, task, x: 2 * x), (None, None, 0))
    with use_context(create_context("cpu", is_small=True)):
        traced = TracedFunction(lambda x: double_vector(None, None, x), sample_batch())
    assert FUSED_KERNEL_NAME in str(traced.jaxpr)


@pytest.mark.parametrize("context", ["plain", "cpu"])
def test_matmul_one_hot_matches_numpy_under_nested_vmap(context):
    weight = sample_batch(4, 6)
    indices = np.random.default_rng(0).integers(0, 6, (*BATCH_SHAPE, 5, 2), np.int32)
    expected = weight @ np.eye(6)[indices].sum(axis=-2).swapaxes(-1, -2)
    actual = call_batched(layers.matmul_one_hot, weight, indices, context=context)
    assert_trees_close(actual, expected)


def apply_layer(weight, x):
    return layers.rms_norm(layers.center_columns(layers.matmul(weight, x)), relu=True)


def apply_reference_layer(weight, x):
    y = weight @ x
    y = y - y.mean(axis=0)
    return jnp.maximum(y / jnp.sqrt((y * y).mean(axis=0) + 1e-6), 0)


@pytest.mark.parametrize(
    ("context", "output_count", "input_count", "batch_size"),
    [
        pytest.param("fused", 20, 18, 10, id="flat_norm"),
        pytest.param("gpu", 6, 3, 5, id="gpu_broadcast_matmul"),
        pytest.param("fused", 4, 7, 20, id="broadcast_gradient", marks=pytest.mark.slow),
        pytest.param("fused", 70, 4, 128, id="matmul_mean", marks=pytest.mark.slow),
        pytest.param("cpu", 8, 36, 40, id="unfused", marks=pytest.mark.slow),
    ],
)
def test_layer_matches_autodiff_under_nested_vmap(context, output_count, input_count, batch_size):
    weight = sample_batch(output_count, input_count)
    x = sample_batch(input_count, batch_size, seed=1)
    cotangent = sample_batch(output_count, batch_size, seed=2)

    def compute_output_and_gradients(layer, context):
        def differentiate_layer(weight, x, cotangent):
            output, pullback = jax.vjp(layer, weight, x)
            return output, pullback(cotangent)

        return call_batched(differentiate_layer, weight, x, cotangent, context=context)

    actual = compute_output_and_gradients(apply_layer, context)
    assert_trees_close(actual, compute_output_and_gradients(apply_reference_layer, "plain"))
