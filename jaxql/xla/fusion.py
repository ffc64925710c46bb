"""Compilation of a traced function, loops included, to a single CPU kernel.

XLA's CPU runtime dispatches each operation as a separate kernel. For a Q-table or a small network,
dispatch costs more than the arithmetic, and compiling the many kernels dominates start-up.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from jaxql.xla.context import targets_fused_cpu
from jaxql.xla.jaxpr import TracedFunction, get_avals, get_shapes, iter_equations

# Inside a fused kernel, XLA tiles a matmul only within these limits. Others run 25 times slower.
TILED_MATMUL_MAX_SHORT_SIDE = 32  # the smaller dimension of the output
TILED_MATMUL_MAX_LONG_SIDE = 128  # the larger dimension of the output, and the contraction
UNTILED_MATMUL_MAX_MULTIPLIES = 2**13  # up to here, fusion still outweighs the slow matmul

FUSED_KERNEL_NAME = "run_fused_kernel"  # of the call in a jaxpr and in HLO

# What XLA's single-kernel emitter compiles well. It rejects scatters, sorts and callbacks.
_FUSIBLE_PRIMITIVES = frozenset(
    """abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp concatenate cond convert_element_type copy cos cosh cumsum
    custom_jvp_call custom_vjp_call custom_vmap_call div dot_general dynamic_slice
    dynamic_update_slice eq erf erf_inv erfc exp exp2 expm1 floor gather ge gt integer_pow iota
    is_finite jit le le_to lgamma log log1p log2 logistic lt lt_to max min mul ne neg nextafter not
    one_minus_square optimization_barrier or pad pow random_bits random_fold_in random_gamma
    random_seed random_split random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum rem reshape rev round rsqrt scan select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square squeeze stack
    stop_gradient sub tan tanh tile transpose unstack while xor""".split()  # noqa: SIM905
)

# What XLA emits as LLVM function calls.
_INTRINSIC_PRIMITIVES = frozenset(
    "acosh asinh atanh cosh erf erf_inv erfc expm1 lgamma log1p rsqrt sinh tanh".split()  # noqa: SIM905
)


def _is_slow_matmul(equation: JaxprEqn) -> bool:
    """Return whether `equation` is a matmul that is faster outside a fused kernel."""
    if equation.primitive.name != "dot_general":
        return False
    lhs_shape, rhs_shape = (operand.shape for operand in get_avals(equation.invars))
    (contracting_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    contraction_size = math.prod(lhs_shape[axis] for axis in contracting_axes)
    batch_size = math.prod(lhs_shape[axis] for axis in batch_axes)
    short_side, long_side = sorted(
        math.prod(shape) // max(1, contraction_size * batch_size)
        for shape in (lhs_shape, rhs_shape)
    )
    if short_side <= 1:  # a matrix-vector product is always tiled
        return False
    if (
        short_side <= TILED_MATMUL_MAX_SHORT_SIDE
        and max(long_side, contraction_size) <= TILED_MATMUL_MAX_LONG_SIDE
    ):
        return False
    return short_side * long_side * contraction_size > UNTILED_MATMUL_MAX_MULTIPLIES


def fits_one_kernel(traced: TracedFunction) -> bool:
    """Return whether XLA can compile all the live equations of `traced` to one fast kernel."""
    return all(
        equation.primitive.name in _FUSIBLE_PRIMITIVES
        and not _is_slow_matmul(equation)
        and equation.params.get("name") != FUSED_KERNEL_NAME  # fused kernels cannot be nested
        for equation, _ in iter_equations(traced.live_jaxpr)
    )


def _isolate_intrinsic(equation: JaxprEqn) -> Callable[[Array], Array] | None:
    """Return the same operation behind an optimization barrier, if it is an LLVM function call.

    For a loop-invariant call, such as that of a random scalar that is added to a vector, LLVM's
    compile time is exponential in the depth of the expression that computes the argument.
    """
    if equation.primitive.name not in _INTRINSIC_PRIMITIVES:
        return None
    return lambda x: equation.primitive.bind(lax.optimization_barrier(x), **equation.params)


def fuse_kernel(traced: TracedFunction) -> Callable:
    """Return a function that equals `traced`, and compiles to one kernel if it fits one.

    It is faster because loops run as machine code, with no dispatch for each operation.
    """
    if not (targets_fused_cpu() and fits_one_kernel(traced)):
        return traced
    traced = traced.rewrite_equations(_isolate_intrinsic)

    # XLA aborts the process if a fused kernel does not read one of its arguments. So the kernel
    # returns them all, and a barrier prevents XLA from moving constant arguments into it.
    @jax.jit
    def run_fused_kernel(*args: object) -> tuple[object, tuple]:
        return traced(*args), lax.optimization_barrier(args)

    def call_fused_kernel(*args: object) -> object:
        results = run_fused_kernel(*lax.optimization_barrier(args))
        results = set_xla_metadata(results, xla_cpu_small_call=True, inlineable=False)
        outputs, _ = lax.optimization_barrier(results)
        return outputs

    return call_fused_kernel


def fuse_after_vmap(method: Callable) -> Callable:
    """Decorate `method(agent, task, *arrays)` so that its batched form is passed to `fuse_kernel`.

    The result equals `method`. Fusing after `vmap` gives one kernel for the whole batch of runs,
    and lets `fits_one_kernel` check the batched shapes.
    """

    @functools.wraps(method)
    def wrapper(agent: object, task: object, *args: object) -> Any:
        if not targets_fused_cpu():
            return method(agent, task, *args)
        trace = jax.make_jaxpr(functools.partial(method, agent, task), return_shape=True)
        jaxpr, output_shapes = trace(*args)

        # `custom_vmap` cannot close over batched values, so the constants become arguments.
        def evaluate_jaxpr(constants: list[Array], inputs: list[Array]) -> list[Array]:
            return jax.core.eval_jaxpr(jaxpr, constants, *inputs)

        outputs = _fuse_when_batched(evaluate_jaxpr)(list(jaxpr.consts), jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return wrapper


def _fuse_when_batched(function: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """Return `function` with a batching rule that applies `vmap` and then `fuse_kernel`."""
    batchable = jax.custom_batching.custom_vmap(function)

    @batchable.def_vmap
    def fuse_batch(axis_size: int, in_batched: list, *args: object) -> tuple[list, list[bool]]:
        in_axes = tuple(jax.tree.map(lambda is_batched: 0 if is_batched else None, in_batched))
        traced = TracedFunction(jax.vmap(function, in_axes), *get_shapes(args))
        outputs = fuse_kernel(traced)(*args)
        return outputs, [True] * len(outputs)

    return batchable
