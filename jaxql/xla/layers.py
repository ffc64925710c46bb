"""Matrix products and normalization for network layers, in the forms that compile best.

Activations have shape `[features, batch]`, so that operations vectorize over the batch. Each public
function equals its plain JAX expression up to rounding, as does its gradient.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxql.xla.context import targets_cpu, targets_fused_cpu, targets_gpu
from jaxql.xla.ops import insert_barrier, store_row_major

RMS_NORM_EPSILON = 1e-6

# Each threshold guards one branch, which is explained where it is used.
GPU_BROADCAST_MATMUL_MAX_MULTIPLIES = 2**14
BROADCAST_GRADIENT_MAX_OUTPUTS = 4
TRANSPOSED_INPUT_GRADIENT_MAX_INPUTS = 32
MATMUL_MEAN_ABOVE_SIZE = 2**12
FLAT_RMS_NORM_MAX_BATCH = 16


def _copy_transposed(x: Array) -> Array:
    """Return `x.T` as a row-major copy, because CPU matmul kernels are slow on transposed views."""
    return store_row_major(x.T)


def _compute_weight_gradient(x: Array, cotangent: Array) -> Array:
    """Return `cotangent @ x.T`, in the fastest form on a CPU for these shapes."""
    input_count, output_count = len(x), len(cotangent)
    if targets_fused_cpu() and output_count <= BROADCAST_GRADIENT_MAX_OUTPUTS:
        # A reduction along contiguous rows needs no transpose.
        return (insert_barrier(cotangent)[:, None] * insert_barrier(x)).sum(axis=-1)
    if targets_fused_cpu() and input_count <= TRANSPOSED_INPUT_GRADIENT_MAX_INPUTS:
        # Copying a small `x` costs less than the slow kernel for a transposed operand.
        return cotangent @ _copy_transposed(x)
    return jnp.einsum("ob,ib->oi", cotangent, x)


def _matmul_forward(weight: Array, x: Array) -> tuple[Array, tuple[Array, Array]]:
    return weight @ x, (weight, x)


def _matmul_backward(residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    weight, x = residuals
    return _compute_weight_gradient(x, cotangent), _copy_transposed(weight) @ cotangent


_matmul_with_vjp = jax.custom_vjp(lambda weight, x: weight @ x)
_matmul_with_vjp.defvjp(_matmul_forward, _matmul_backward)


def matmul(weight: Array, x: Array) -> Array:
    """Return `weight @ x`, of shape `[outputs, batch]`.

    On a CPU, its gradient avoids the slow kernels for transposed operands. On a GPU, a small
    product is fused with adjacent operations, because it costs less than a kernel launch.

    Args:
        weight: shape `[outputs, inputs]`.
        x: shape `[inputs, batch]`.
    """
    if targets_cpu():
        return _matmul_with_vjp(weight, x)
    if targets_gpu() and weight.size * x.shape[1] <= GPU_BROADCAST_MATMUL_MAX_MULTIPLIES:
        return (weight[:, :, None] * x).sum(axis=1)
    return weight @ x


def matmul_one_hot(weight: Array, indices: Array) -> Array:
    """Return `weight @ jax.nn.one_hot(indices, inputs).sum(axis=1).T`, of shape `[outputs, batch]`.

    It is faster because it gathers columns of `weight` instead of multiplying by zeros.

    Args:
        weight: shape `[outputs, inputs]`.
        indices: shape `[batch, categorical_features]`, with values in `range(inputs)`.
    """
    output = jnp.take(weight, indices.T, axis=1, mode="clip").sum(axis=1)
    return insert_barrier(store_row_major(insert_barrier(output)))


def _compute_column_means(x: Array) -> Array:
    """Return `x.mean(axis=0)`."""
    if targets_fused_cpu() and x.size > MATMUL_MEAN_ABOVE_SIZE:
        # Without YNNPACK, XLA vectorizes a large reduction over rows only as a matmul.
        return insert_barrier(jnp.full(len(x), 1 / len(x))) @ x
    return x.mean(axis=0)


def center_columns(x: Array) -> Array:
    """Return `x - x.mean(axis=0)`, for `x` of shape `[features, batch]`.

    On a CPU, barriers prevent XLA from recomputing `x` for the mean and for each consumer.
    """
    x = insert_barrier(x)
    return insert_barrier(x - _compute_column_means(x))


def _insert_barrier_if_fused(x: Array) -> Array:
    return insert_barrier(x) if targets_fused_cpu() else x


def _compute_inverse_rms(x: Array, shape: tuple[int, ...]) -> Array:
    """Return the inverse root mean square of each column of `x.reshape(shape)`."""
    squares = _insert_barrier_if_fused(x * x).reshape(shape)
    return lax.rsqrt(_insert_barrier_if_fused(_compute_column_means(squares)) + RMS_NORM_EPSILON)


def _rms_norm_forward(relu: bool, x: Array) -> tuple[Array, tuple[Array, Array]]:
    if targets_fused_cpu() and x.shape[1] <= FLAT_RMS_NORM_MAX_BATCH:
        # In a fused kernel, LLVM unrolls short rows into scalar code. One flat row vectorizes.
        flat_x = insert_barrier(insert_barrier(x).ravel())
        scale = _compute_inverse_rms(flat_x, x.shape)
        output = flat_x * insert_barrier(jnp.concatenate([insert_barrier(scale)] * len(x)))
    else:
        scale = _compute_inverse_rms(x, x.shape)
        output = x * scale
    if relu:
        output = jax.nn.relu(output)
    return _insert_barrier_if_fused(output).reshape(x.shape), (x, scale)


def _rms_norm_backward(
    relu: bool, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array]:
    x, scale = residuals
    activations = jnp.maximum(x, 0) if relu else x
    # The output does not depend on a column's norm, so the component along `x` is projected out.
    projection = _compute_column_means(insert_barrier(cotangent * activations)) * scale * scale
    if relu:
        cotangent = jnp.where(x > 0, cotangent, 0)
    return ((cotangent - x * projection) * scale,)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rms_norm_with_vjp(relu: bool, x: Array) -> Array:
    output, _ = _rms_norm_forward(relu, x)
    return output


_rms_norm_with_vjp.defvjp(_rms_norm_forward, _rms_norm_backward)


def rms_norm(x: Array, relu: bool = False) -> Array:
    """Return `x * lax.rsqrt((x * x).mean(axis=0) + 1e-6)`, followed by a ReLU if `relu` is set.

    `x` has shape `[features, batch]`. On a CPU, the gradient is a closed form that needs only `x`
    and the scale, and so has fewer kernels than that of automatic differentiation.
    """
    if targets_cpu():
        return _rms_norm_with_vjp(relu, x)
    output, _ = _rms_norm_forward(relu, x)
    return output
