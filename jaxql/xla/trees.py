"""Partitioning a pytree into its static part and its traced floats."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxql.xla.jaxpr import is_prng_key


def _is_float_scalar(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return not leaf.ndim and not is_prng_key(leaf) and leaf.dtype.kind == "f"
    return isinstance(leaf, float)


class StaticValue:
    """A hashable compile-time constant. An unhashable `value` is compared by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def _get_key(self) -> tuple:
        try:
            hash(self.value)
        except TypeError:
            return (id(self.value),)
        return type(self.value), self.value

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticValue) and self._get_key() == other._get_key()

    def __repr__(self) -> str:
        return repr(self.value)


class StaticTree(NamedTuple):
    """A pytree without its float scalars. Trees with equal static parts can share a program."""

    structure: PyTreeDef
    leaves: tuple[StaticValue | None, ...]  # None marks a float

    def combine_tree(self, floats: Iterable[ArrayLike]) -> Any:
        """Rebuild the pytree with `floats`, in the order that `partition_tree` returned them."""
        remaining_floats = iter(floats)
        leaves = [next(remaining_floats) if leaf is None else leaf.value for leaf in self.leaves]
        return self.structure.unflatten(leaves)


def partition_tree(tree: object, trace_floats: bool = True) -> tuple[StaticTree, tuple]:
    """Return the static part of `tree`, and its float scalars as float32, to pass as arguments.

    Without `trace_floats`, the floats are static too.
    """
    leaves, structure = jax.tree.flatten(tree)
    static_leaves: list[StaticValue | None] = []
    floats = []
    for leaf in leaves:
        if trace_floats and _is_float_scalar(leaf):
            static_leaves.append(None)
            floats.append(np.float32(leaf))
        else:
            static_leaves.append(StaticValue(leaf))
    return StaticTree(structure, tuple(static_leaves)), tuple(floats)
