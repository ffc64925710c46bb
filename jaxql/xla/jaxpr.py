"""`TracedFunction`, a function captured as a jaxpr, and helpers that inspect and rewrite jaxprs."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxql.xla.context import use_context
from jaxql.xla.digest import JaxprDigest, digest_jaxpr

# Maps an equation to a function of its operands that replaces it, or to None to keep it.
type RewriteRule = Callable[[JaxprEqn], Callable | None]

# The parameters that hold the bodies of calls, loops and branches.
_BODY_PARAMS = ("jaxpr", "call_jaxpr", "branches", "body_jaxpr", "cond_jaxpr")


def is_prng_key(value: object) -> bool:
    """Return whether `value` has the dtype of `jax.random.key`. A raw uint32 key does not."""
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def get_shapes(tree: object, *batch_shape: int) -> Any:
    """Return `tree` with a `ShapeDtypeStruct` for each array, with `batch_shape` prepended."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*batch_shape, *x.shape), x.dtype), tree)


def get_avals(atoms: Sequence[Var | Literal]) -> list[ShapedArray]:
    """Return the shape and dtype of each of an equation's array operands or outputs."""
    return [cast(ShapedArray, atom.aval) for atom in atoms]


def iter_equations(jaxpr: Jaxpr, repeat_count: int = 1) -> Iterator[tuple[Any, int]]:
    """Yield each equation, nested ones included, with the product of its enclosing scan lengths."""
    for equation in jaxpr.eqns:
        yield equation, repeat_count
        for body in jaxprs_in_params(equation.params):
            yield from iter_equations(body, repeat_count * equation.params.get("length", 1))


def count_matmul_flops(equation: JaxprEqn) -> int:
    """Return the floating-point operations of a `dot_general` equation, and 0 for any other."""
    if equation.primitive.name != "dot_general":
        return 0
    (contracting_axes, _), _ = equation.params["dimension_numbers"]
    (lhs, _), (output,) = get_avals(equation.invars), get_avals(equation.outvars)
    return 2 * output.size * math.prod(lhs.shape[axis] for axis in contracting_axes)


def _rewrite_jaxpr(jaxpr: Jaxpr, rule: RewriteRule) -> Jaxpr:
    if not any(rule(equation) for equation, _ in iter_equations(jaxpr)):
        return jaxpr  # JAX lowers a shared jaxpr only once if it keeps its identity

    def rewrite_equation(equation: JaxprEqn) -> JaxprEqn:
        if replacement := rule(equation):
            operand_shapes = get_shapes(get_avals(equation.invars))
            (call,) = jax.make_jaxpr(jax.jit(replacement))(*operand_shapes).eqns
            return call.replace(invars=equation.invars, outvars=equation.outvars)
        bodies = {name: equation.params[name] for name in _BODY_PARAMS if name in equation.params}
        bodies = jax.tree.map(lambda body: _rewrite_jaxpr(body, rule), bodies)
        return equation.replace(params=equation.params | bodies)

    return jaxpr.replace(eqns=[rewrite_equation(equation) for equation in jaxpr.eqns])


class TracedFunction:
    """`function`, traced for the shapes of `args`. Later changes to it have no effect.

    Attributes:
        jaxpr: the trace, with its constants.
        output_shapes: the pytree of the result, with a `ShapeDtypeStruct` for each array.
    """

    def __init__(self, function: Callable, *args: object) -> None:
        # The new lambda prevents JAX from reusing an earlier trace of `function`.
        trace = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)
        with use_context():
            self.jaxpr, output_shapes = trace(*args)
        self.output_shapes = get_shapes(output_shapes)

    def __call__(self, *args: object) -> Any:
        outputs = jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.output_shapes), outputs)

    def rewrite_equations(self, rule: RewriteRule) -> TracedFunction:
        """Return a copy in which each equation that `rule` matches is replaced, at any depth."""
        rewritten = object.__new__(TracedFunction)
        rewritten.jaxpr, rewritten.output_shapes = (
            _rewrite_jaxpr(self.jaxpr, rule),
            self.output_shapes,
        )
        return rewritten

    @functools.cached_property
    def live_jaxpr(self) -> Jaxpr:
        """The jaxpr after dead code elimination."""
        live_jaxpr, _ = dce_jaxpr(self.jaxpr, used_outputs=True)
        return live_jaxpr

    @functools.cached_property
    def _jaxpr_digest(self) -> JaxprDigest:
        return digest_jaxpr(self.jaxpr)

    @property
    def digest(self) -> str:
        """A hash of the jaxpr. It identifies the computation if `opaque_primitives` is empty."""
        return self._jaxpr_digest.digest

    @property
    def opaque_primitives(self) -> frozenset[str]:
        """The names of the primitives whose computation `digest` does not cover."""
        return self._jaxpr_digest.opaque_primitives
