"""Digests of arrays and jaxprs, which identify a computation across processes.

A jaxpr's digest fails closed. It covers only primitives that JAX defines, and parameter types on an
allowlist. Any other primitive is reported as opaque, and its program must never be cached.
"""

import enum
import functools
import hashlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var

# Reported in place of a primitive's name for a captured value that is not a concrete array.
OPAQUE_CONSTANT = "constant"

# Primitives with one of these in their name call code that is outside the jaxpr.
_EXTERNAL_CALL_MARKERS = ("callback", "debug", "ffi_call")

# The parameters that cannot change a primitive's result. JAX requires a custom derivative or
# batching rule to agree with its function, and a rule that was applied is part of the jaxpr.
_IGNORED_PARAMS = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "custom_vmap_call": {"rule", "in_tree", "out_tree"},
    "jit": {"name"},
    "name": {"name"},
    "reduce": {"computation"},  # the parameter `jaxpr` is its trace
    "remat2": {"policy"},
}

_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype)

# JAX's private types are matched by name, so that one that moves becomes opaque.
_TYPES_WITH_EXACT_REPR = {
    "jax._src.mesh.Mesh",
    "jax._src.named_sharding.UnspecifiedValue",
    "jaxlib._jax.Device",
}
_PRNG_IMPL_TYPE = "jax._src.random.prng.PRNGImpl"
_FLAT_TREE_MODULE = "jax._src.flattree"


def _is_key_dtype(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def compute_digest(*parts: object) -> str:
    """Return a 64-bit hexadecimal hash of `parts`.

    An array contributes its bytes, shape and dtype. Anything else contributes its `repr`, in which
    nested arrays are printed in full.
    """
    hasher = hashlib.sha256()
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        for part in parts:
            if isinstance(part, np.ndarray | jax.Array):
                array = np.asarray(jax.random.key_data(part) if _is_key_dtype(part.dtype) else part)
                hasher.update(array.tobytes())
                part = array.shape, array.dtype.name
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:16]


class JaxprDigest(NamedTuple):
    """A jaxpr's digest, and what it fails to cover."""

    digest: str
    opaque_primitives: frozenset[str]


def digest_jaxpr(jaxpr: Jaxpr) -> JaxprDigest:
    """Hash `jaxpr` and its constants, independently of variable names and memory addresses."""
    hasher = _JaxprHasher()
    digest = hasher.hash_jaxpr(jaxpr)
    return JaxprDigest(digest, frozenset(hasher.opaque_primitives))


@functools.lru_cache(maxsize=1)
def _collect_jax_primitives(module_count: int) -> frozenset[Primitive]:
    """Return the primitives that JAX defines. `module_count` invalidates the cache on an import."""
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jax._src")]
    values = (value for module in modules for value in list(vars(module).values()))
    return frozenset(value for value in values if issubclass(type(value), Primitive))


@functools.cache
def _is_opaque_primitive(primitive: Primitive) -> bool:
    """Return whether `primitive` runs code that its name and parameters do not determine."""
    is_external_call = any(marker in primitive.name for marker in _EXTERNAL_CALL_MARKERS)
    return is_external_call or primitive not in _collect_jax_primitives(len(sys.modules))


@functools.cache
def _format_dtype(dtype: object) -> str:
    return str(dtype)  # cached, because NumPy formats a dtype slowly


def _describe_type(atom: Var | Literal) -> tuple[tuple[int, ...] | None, str]:
    """Return the shape and dtype of a variable or literal. A token has neither."""
    return getattr(atom.aval, "shape", None), _format_dtype(getattr(atom.aval, "dtype", None))


def _is_hashable_array(value: object) -> bool:
    """Return whether `value` is an array that its bytes, shape and dtype determine."""
    if isinstance(value, jax.core.Tracer) or not isinstance(value, np.ndarray | jax.Array):
        return False
    if _is_key_dtype(value.dtype):
        return isinstance(jax.random.key_impl(value), str)  # only JAX's own generators are strings
    return not value.dtype.hasobject


def _describe_prng_impl(impl: Sequence) -> list[object] | None:
    """Return the fields of a `PRNGImpl`, or None if one is a function from outside JAX."""
    functions = [field for field in impl if callable(field)]
    if not all(getattr(function, "__module__", "").startswith("jax.") for function in functions):
        return None
    return [field.__name__ if callable(field) else field for field in impl]


class _JaxprHasher:
    """Hashes nested jaxprs, and records each primitive that it cannot describe exactly."""

    def __init__(self) -> None:
        self.opaque_primitives: set[str] = set()
        self._digests: dict[Jaxpr, str] = {}  # equations often share one nested jaxpr

    def hash_jaxpr(self, jaxpr: Jaxpr) -> str:
        if jaxpr in self._digests:
            return self._digests[jaxpr]
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        variable_ids = {variable: index for index, variable in enumerate(inputs)}

        def describe_operand(atom: Var | Literal) -> object:
            if isinstance(atom, Literal):
                return _describe_type(atom), compute_digest(np.asarray(atom.val))
            return variable_ids[atom]

        parts: list[object] = [
            [self._describe_value(constant, OPAQUE_CONSTANT) for constant in jaxpr.consts],
            [_describe_type(variable) for variable in inputs],
        ]
        for equation in jaxpr.eqns:
            operands = [describe_operand(atom) for atom in equation.invars]
            output_types = [_describe_type(variable) for variable in equation.outvars]
            parts.append((self._describe_operation(equation), operands, output_types))
            for variable in equation.outvars:
                variable_ids[variable] = len(variable_ids)
        parts.append([describe_operand(atom) for atom in jaxpr.outvars])
        self._digests[jaxpr] = compute_digest(parts)
        return self._digests[jaxpr]

    def _describe_operation(self, equation: JaxprEqn) -> tuple[str, dict[str, object]]:
        """Return the name of the equation's primitive, and its parameters as plain data."""
        primitive_name = equation.primitive.name
        if _is_opaque_primitive(equation.primitive):
            self.opaque_primitives.add(primitive_name)
        params = {
            name: self._describe_value(value, primitive_name)
            for name, value in sorted(equation.params.items())
            if name not in _IGNORED_PARAMS.get(primitive_name, ())
        }
        if any(_describe_type(atom)[1] == "key<fry>" for atom in equation.invars):
            # This JAX option changes Threefry's output, and is not among the parameters.
            params["threefry_partitionable"] = equation.ctx.threefry_partitionable
        return primitive_name, params

    def _describe_value(self, value: Any, primitive_name: str) -> object:
        """Return `value` as plain data. If that is impossible, record its primitive as opaque."""
        if isinstance(value, enum.Enum):
            return type(value).__name__, value.name
        if isinstance(value, np.integer):  # JAX uses these and Python integers interchangeably
            return repr(int(value))
        if isinstance(value, _PLAIN_TYPES):
            return repr(value)
        if isinstance(value, Jaxpr):
            return self.hash_jaxpr(value)
        type_name = f"{type(value).__module__}.{type(value).__qualname__}"
        if isinstance(value, tuple | list):
            if type_name == _PRNG_IMPL_TYPE and (fields := _describe_prng_impl(value)):
                return fields
            return [self._describe_value(item, primitive_name) for item in value]
        if isinstance(value, dict):
            return {"items": self._describe_value(list(value.items()), primitive_name)}
        if _is_hashable_array(value):
            return compute_digest(value)
        if isinstance(value, Primitive) and not _is_opaque_primitive(value):
            return value.name
        if type_name in _TYPES_WITH_EXACT_REPR:
            return repr(value)
        if primitive_name == "scan" and type(value).__module__ == _FLAT_TREE_MODULE:
            # It divides the operands into constants, carry and inputs, or likewise the results.
            return [len(group) for group in value.unpack()]
        self.opaque_primitives.add(primitive_name)
        return type(value).__name__  # its `repr` could contain a memory address
