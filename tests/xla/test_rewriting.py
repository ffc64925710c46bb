"""Each jaxpr rewrite is bit-identical to the primitive that it replaces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxql.xla.context import create_context, use_context
from jaxql.xla.fusion import fits_one_kernel
from jaxql.xla.jaxpr import TracedFunction, iter_equations
from jaxql.xla.rewriting import rewrite_for_cpu


def rewrite_function(function, *args, is_small=True):
    """Trace and rewrite `function`, and assert that some rewrite applied."""
    with use_context(create_context("cpu", is_small)):
        original = TracedFunction(function, *args)
        rewritten = rewrite_for_cpu(original)
    assert rewritten.digest != original.digest
    return rewritten


def get_primitive_names(traced):
    return {equation.primitive.name for equation, _ in iter_equations(traced.jaxpr)}


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
def test_argmax_matches_numpy(dtype):
    x = np.random.default_rng(0).integers(0, 3, (40, 9)).astype(dtype)
    x[::4] = 0
    if dtype is np.float32:
        x[5, 3:5], x[6] = np.nan, -np.inf

    def compute_argmax(x):
        return x.argmax(axis=0), x.argmax(axis=1)

    rewritten = rewrite_function(compute_argmax, x, is_small=False)
    assert "argmax" not in get_primitive_names(rewritten)
    assert_trees_equal(rewritten(x), compute_argmax(x))


@pytest.mark.parametrize(
    "is_operand_unbatched", [False, pytest.param(True, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("method", "dtype", "row_shape"),
    [
        ("add", np.int32, (3,)),
        ("add", np.uint8, ()),
        ("add", np.float32, (2, 2)),
        ("max", np.float32, ()),
        ("set", np.int32, (3,)),
    ],
)
def test_flat_scatter_matches_loop_under_nested_vmap(
    method, dtype, row_shape, is_operand_unbatched
):
    """The updates include duplicate indices, out-of-bounds indices and all-zero rows."""
    rng = np.random.default_rng(0)
    batch_shape, height, width, update_count = (2, 3), 5, 4, 70
    operands = rng.integers(0, 3, (*batch_shape, height, width, *row_shape)).astype(dtype)
    if is_operand_unbatched:
        operands[:] = operands[0, 0]
    ys, xs = rng.integers(-7, 7, (2, *batch_shape, update_count), np.int32)
    updates = rng.integers(1, 9, (*batch_shape, update_count, *row_shape)).astype(dtype)
    updates[rng.random(updates.shape) < 0.6] = 0

    expected = operands.copy()
    combine = {"add": np.add, "max": np.maximum, "set": lambda old, new: new}[method]
    for run, env, update_index in np.ndindex(ys.shape):
        y, x, update = (array[run, env, update_index] for array in (ys, xs, updates))
        if -height <= y < height and -width <= x < width:
            expected[run, env, y, x] = combine(expected[run, env, y, x], update)

    def apply_updates(operand, y, x, updates):
        return getattr(jnp.asarray(operand).at[y, x], method)(updates)

    rewritten = rewrite_function(apply_updates, operands[0, 0], ys[0, 0], xs[0, 0], updates[0, 0])
    in_axes = (None if is_operand_unbatched else 0, 0, 0, 0)
    with jax.default_device(jax.devices("cpu")[0]), use_context(create_context("cpu")):
        batched = jax.jit(jax.vmap(jax.vmap(rewritten, in_axes), in_axes))
        actual = batched(operands[0, 0] if is_operand_unbatched else operands, ys, xs, updates)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("method", "dtype", "make_index"),
    [
        ("set", bool, lambda i, j: np.s_[i[0], j[0], 1]),
        ("set", np.float32, lambda i, j: np.s_[:, j[0]]),
        ("set", np.int32, lambda i, j: np.s_[i, j]),
        ("set", np.int32, lambda i, j: np.s_[i[0], 1:3]),
        ("add", np.float32, lambda i, j: np.s_[i, :, j]),
        ("add", np.uint8, lambda i, j: np.s_[2:, j]),
        ("subtract", np.int32, lambda i, j: np.s_[i[:2, None], j]),
        ("multiply", np.float32, lambda i, j: (2,)),
        ("min", np.float32, lambda i, j: np.s_[:, :, i]),
        ("max", np.int32, lambda i, j: (i,)),
    ],
)
def test_scatter_by_select_matches_jax(method, dtype, make_index):
    """The batch of 50 includes duplicate and out-of-bounds indices."""
    rng = np.random.default_rng(0)
    operands = rng.integers(0, 5, (50, 5, 4, 3)).astype(dtype)
    i, j = rng.integers(-6, 6, (2, 50, 3), np.int32)
    update_shape = operands[0][make_index(i[0] % 3, j[0] % 3)].shape
    updates = rng.integers(0, 9, (50, *update_shape)).astype(dtype)

    def apply_updates(operand, i, j, updates):
        return getattr(jnp.asarray(operand).at[make_index(i, j)], method)(updates)

    rewritten = rewrite_function(apply_updates, operands[0], i[0], j[0], updates[0])
    assert fits_one_kernel(rewritten)
    with jax.default_device(jax.devices("cpu")[0]):
        actual = jax.jit(jax.vmap(rewritten))(operands, i, j, updates)
        expected = jax.jit(jax.vmap(apply_updates))(operands, i, j, updates)
    assert (expected != operands).any()
    np.testing.assert_array_equal(actual, expected)


def test_rewrites_apply_inside_loops_and_branches():
    def fill_vector(x):
        x = jax.lax.fori_loop(0, 3, lambda index, x: x.at[index].set(index + 1), x)
        x = jax.lax.while_loop(lambda x: x[3] < 5, lambda x: x.at[3].add(2), x)
        return jax.lax.cond(x[0] > 0, lambda x: x.at[4].set(9), lambda x: x.at[4].set(7), x)

    zeros = np.zeros(5, np.int32)
    rewritten = rewrite_function(fill_vector, zeros)
    assert fits_one_kernel(rewritten)
    assert rewritten(zeros).tolist() == [1, 2, 3, 6, 9]


@pytest.mark.parametrize("dtype", [bool, np.uint32, np.float32])
@pytest.mark.parametrize("axis", [0, 1])
def test_sort_matches_numpy_stable_sort(dtype, axis):
    x = np.random.default_rng(0).integers(0, 4, (12, 9)).astype(dtype)
    if dtype is np.float32:
        x[2, :5] = x[:5, 2] = np.nan, -0.0, np.nan, np.inf, -np.inf
    rewritten = rewrite_function(lambda x: (jnp.sort(x, axis), jnp.argsort(x, axis)), x)
    assert fits_one_kernel(rewritten)
    expected = np.sort(x, axis), np.argsort(x, axis, stable=True)
    assert_trees_equal(jax.jit(rewritten)(x), expected)
