"""The thread-local context that selects XLA optimizations while a function is traced."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax

type CompilerOptions = dict[str, str | bool | int]


class TraceContext(NamedTuple):
    """The optimizations that apply while tracing. The default is none: plain JAX."""

    platform: str | None = None  # the platform to optimize for, such as "cpu" or "gpu"
    is_small: bool = False  # whether kernel dispatch costs more than the kernels' arithmetic
    cache_token: int = 0  # `jax.jit` reuses a trace only under an equal token


_DISABLED_CPU_PASSES = (
    "while-loop-invariant-code-motion",  # hoists parts of the PRNG into many tiny kernels
    "tree_reduction_rewriter",  # splits each long reduction into several that are not vectorized
    "cpu-parallel-task-assigner",  # each core already runs a separate batch
)
_current_context = jax.make_user_context(TraceContext())
_cache_tokens = itertools.count(1)


def get_context() -> TraceContext:
    """Return this thread's current context."""
    return _current_context.value


def is_optimization_disabled() -> bool:
    """Return whether the environment variable `JAXQL_PLAIN` disables all XLA optimizations."""
    return os.environ.get("JAXQL_PLAIN", "").strip().lower() not in ("", "0", "false", "no", "off")


def create_context(platform: str | None = None, is_small: bool = False) -> TraceContext:
    """Return a new context, in which even `jax.jit` functions with cached traces are retraced.

    Args:
        platform: the platform to optimize for, or None for plain JAX. `JAXQL_PLAIN` forces None.
        is_small: whether kernel dispatch costs more than the kernels' arithmetic.
    """
    if is_optimization_disabled():
        return TraceContext(cache_token=next(_cache_tokens))
    return TraceContext(platform, is_small, next(_cache_tokens))


@contextlib.contextmanager
def use_context(context: TraceContext | None = None) -> Iterator[None]:
    """Enter `context`, or stay in the current one, and compute in float32 in this thread.

    This overrides the user's x64 setting and matmul precision, which defaults to TF32 on a GPU.
    """
    with (
        jax.enable_x64(False),
        jax.default_matmul_precision("highest"),
        _current_context(get_context() if context is None else context),
    ):
        yield


def get_compiler_options(context: TraceContext, skip_optimization: bool = False) -> CompilerOptions:
    """Return the XLA options for a program that was traced in `context`.

    `skip_optimization` disables LLVM's passes, for a program that runs too briefly to repay them.
    """
    if context.platform is None:
        return {}
    if context.platform != "cpu":
        # Autotuning selects kernels by timing them, so two compilations could round differently.
        return {"xla_gpu_autotune_level": 0, "xla_gpu_exclude_nondeterministic_ops": True}
    # Never use level 1, at which LLVM can fail to terminate.
    if skip_optimization:
        optimization_level = 0
    elif context.is_small:
        optimization_level = 2  # compiles 10% faster than level 3, but vectorizes less
    else:
        optimization_level = 3
    options: CompilerOptions = {
        "xla_cpu_multi_thread_eigen": False,
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_enable_concurrency_optimized_scheduler": False,
        "xla_backend_optimization_level": optimization_level,
        "xla_disable_hlo_passes": ",".join(_DISABLED_CPU_PASSES),
    }
    if context.is_small:  # a fused kernel cannot call YNNPACK, XLA's CPU kernel library
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    return options


def targets_cpu() -> bool:
    """Return whether the CPU optimizations apply."""
    return get_context().platform == "cpu"


def targets_fused_cpu() -> bool:
    """Return whether the CPU optimizations apply, including the fusion of loops into one kernel."""
    return targets_cpu() and get_context().is_small


def targets_gpu() -> bool:
    """Return whether the GPU optimizations apply."""
    return get_context().platform not in ("cpu", None)
