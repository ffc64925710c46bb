"""Ahead-of-time compilation, with an in-memory cache in front of the on-disk one."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.tree_util import PyTreeDef

from jaxql.xla import cache
from jaxql.xla.context import (
    CompilerOptions,
    TraceContext,
    create_context,
    get_compiler_options,
    get_context,
    targets_fused_cpu,
    use_context,
)
from jaxql.xla.digest import compute_digest
from jaxql.xla.fusion import fits_one_kernel, fuse_kernel
from jaxql.xla.jaxpr import TracedFunction

MAX_PROGRAMS_IN_MEMORY = 96

_memory_cache: dict[str, jax.stages.Compiled] = {}  # ordered from least to most recently used
_memory_cache_lock = threading.Lock()
_is_cache_enabled = contextvars.ContextVar("is_cache_enabled", default=True)


class OptimizedCompileError(Exception):
    """XLA rejected a program that was traced with optimizations. Retrace it without them."""


class Compiled:
    """A compiled function of pytrees.

    Attributes:
        executable: from JAX. It takes one flat list of arrays for each argument and returns a
            flat list, so that a cached executable references none of the user's pytree classes.
    """

    def __init__(self, executable: jax.stages.Compiled, output_structure: PyTreeDef) -> None:
        self.executable: Any = executable
        self._output_structure = output_structure

    def __call__(self, *args: object) -> Any:
        with use_context():
            return self._output_structure.unflatten(self.executable(*map(jax.tree.leaves, args)))


@contextlib.contextmanager
def disable_cache() -> Iterator[None]:
    """Compile every program inside this block, even a cached one, in order to time compilation."""
    token = _is_cache_enabled.set(False)
    try:
        yield
    finally:
        _is_cache_enabled.reset(token)


@contextlib.contextmanager
def _wrap_compile_errors(context: TraceContext) -> Iterator[None]:
    """Raise `OptimizedCompileError` for any error that an optimization could have caused."""
    try:
        yield
    except Exception as error:
        if context.platform is None or "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise OptimizedCompileError(str(error)) from error


def _store_in_memory(key: str, program: jax.stages.Compiled) -> None:
    with _memory_cache_lock:
        _memory_cache.pop(key, None)
        _memory_cache[key] = program
        if len(_memory_cache) > MAX_PROGRAMS_IN_MEMORY:
            del _memory_cache[next(iter(_memory_cache))]


def _store_on_disk(key: str, lowered: jax.stages.Lowered, program: jax.stages.Compiled) -> None:
    # Lowering a custom call, such as one to LAPACK, loads its library. A cache hit skips lowering.
    if "custom_call" in lowered.as_text():
        return
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # some executables are not serializable
        serialized, _, _ = serialize_executable.serialize(program)
        cache.write_entry(key, serialized)


def _deserialize_program(
    serialized: bytes, flat_args: tuple[list, ...], output_shapes: object, device: jax.Device
) -> jax.stages.Compiled:
    return serialize_executable.deserialize_and_load(
        serialized,
        in_tree=jax.tree.structure((flat_args, {})),
        out_tree=jax.tree.structure(jax.tree.leaves(output_shapes)),
        backend=device.client,
        execution_devices=[device],
    )


def _describe_target(context: TraceContext, options: CompilerOptions, device: jax.Device) -> tuple:
    """Return everything other than the computation that determines an executable."""
    return (
        (context.platform, context.is_small, options),
        (str(device), device.device_kind),
        (cache.get_toolchain_hash(), os.environ.get("XLA_FLAGS")),
    )


def lower_function(
    function: Callable,
    args: tuple,
    device: jax.Device,
    donate: tuple[int, ...] = (),
    fuse: bool = True,
) -> jax.stages.Lowered:
    """Lower `function` to StableHLO in the current context. See `prepare_compilation`."""
    if fuse:
        function = fuse_kernel(TracedFunction(function, *args))
    sharding = jax.sharding.SingleDeviceSharding(device)
    jitted = jax.jit(
        lambda *args: function(*args),
        in_shardings=sharding,
        out_shardings=sharding,
        donate_argnums=donate,
        keep_unused=True,
    )
    return jitted.lower(*args)


def prepare_compilation(
    function: Callable,
    args: tuple,
    output_shapes: object,
    traced_functions: Sequence[TracedFunction],
    device: jax.Device,
    *,
    name: object,
    donate: tuple[int, ...] = (),
    fuse: bool = True,
    skip_optimization: bool = False,
) -> Callable[[], Compiled]:
    """Lower `function` in the current context, unless its executable is cached.

    The cache key is computed without tracing `function`, so `name`, the shapes of `args` and
    `traced_functions` must together determine what it computes.

    Args:
        function: the function to compile.
        args: its arguments, as pytrees of `ShapeDtypeStruct`.
        output_shapes: a pytree with the structure of its result.
        traced_functions: what it calls. If one has an opaque primitive, no cache is used.
        device: the device to compile for.
        name: plain data that identifies the rest of `function`.
        donate: the indices of the arguments whose buffers it may overwrite.
        fuse: whether to compile it to a single CPU kernel, where that is possible.
        skip_optimization: see `get_compiler_options`.

    Returns:
        A function that compiles or loads the executable on its first call, from any thread.

    Raises:
        OptimizedCompileError: lowering failed with optimizations enabled. The returned function
            raises it if compilation fails.
    """
    context = get_context()
    options = get_compiler_options(context, skip_optimization)
    arg_shapes, arg_structure = jax.tree.flatten(args)
    flat_args = tuple(map(jax.tree.leaves, args))
    key = compute_digest(
        (name, [traced.digest for traced in traced_functions], arg_shapes, donate, fuse),
        _describe_target(context, options, device),
    )
    is_cacheable = not any(traced.opaque_primitives for traced in traced_functions)
    uses_memory_cache = is_cacheable and _is_cache_enabled.get()
    # If the user has enabled JAX's persistent cache, it replaces jaxql's.
    has_jax_cache = bool(jax.config.values["jax_compilation_cache_dir"])
    uses_disk_cache = uses_memory_cache and cache.is_enabled() and not has_jax_cache

    def call_with_flat_args(*flat_args: list) -> list:
        args = jax.tree.unflatten(arg_structure, jax.tree.leaves(flat_args))
        return jax.tree.leaves(function(*args))

    def compile_program(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        with _wrap_compile_errors(context):
            program = lowered.compile(options)
        if uses_disk_cache:
            _store_on_disk(key, lowered, program)
        return program

    def prepare_loader() -> Callable[[], jax.stages.Compiled]:
        if uses_memory_cache and (program := _memory_cache.get(key)):
            return lambda: program
        if uses_disk_cache and (serialized := cache.read_entry(key)):
            return lambda: _deserialize_program(serialized, flat_args, output_shapes, device)
        should_fuse = fuse and targets_fused_cpu() and all(map(fits_one_kernel, traced_functions))
        with _wrap_compile_errors(context):
            lowered = lower_function(call_with_flat_args, flat_args, device, donate, should_fuse)
        return lambda: compile_program(lowered)

    load_program = prepare_loader()

    @functools.cache
    def finish_compilation() -> Compiled:
        program = load_program()
        if is_cacheable:
            _store_in_memory(key, program)
        return Compiled(program, jax.tree.structure(output_shapes))

    return finish_compilation


def compile_and_call(function: Callable, *args: object, optimize: bool = True) -> Any:
    """Return `function(*args)` as NumPy arrays, computed by a cached CPU executable.

    It equals `jax.device_get(jax.jit(function)(*args))`. With `optimize`, the function is compiled
    as a small program, which is fused into one kernel where that is possible.
    """
    with use_context(create_context("cpu" if optimize else None, is_small=True)):
        traced = TracedFunction(function, *args)
        arg_shapes = jax.eval_shape(lambda *args: args, *args)
        device = jax.local_devices(backend="cpu")[0]
        try:
            finish_compilation = prepare_compilation(
                traced,
                arg_shapes,
                output_shapes=traced.output_shapes,
                traced_functions=[traced],
                device=device,
                name="call",
            )
            compiled = finish_compilation()
        except OptimizedCompileError:
            return compile_and_call(function, *args, optimize=False)
    return jax.device_get(compiled(*args))
