"""Specifications of observations and actions that are independent of the environment API.

Spaces are duck-typed, so gymnax's and Gymnasium's both work.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxql.errors import JaxqlError

MAX_ACTIONS = 4096  # combinations of a MultiDiscrete or MultiBinary action
MAX_INTEGER_BOX_SIZE = 64  # elements of an integer Box whose ranges are recorded for Q-tables
MAX_EXACT_INTEGER = 2**24  # in float32


class Masked(NamedTuple):
    """An observation with its legal actions, for a mask that is not a function of it."""

    observation: Any
    mask: Any


class _DiscreteRange(NamedTuple):
    """The first value and the number of values of each element of a discrete space."""

    starts: np.ndarray
    sizes: np.ndarray


def _get_discrete_range(space: Any) -> _DiscreteRange | None:
    if any(base.__name__ == "MultiBinary" for base in type(space).__mro__):
        sizes = np.full(space.shape, 2)
    elif hasattr(space, "nvec"):
        sizes = np.asarray(space.nvec)
    elif hasattr(space, "n"):
        sizes = np.asarray(space.n)
    else:
        return None
    return _DiscreteRange(np.broadcast_to(getattr(space, "start", 0), sizes.shape), sizes)


def _flatten_ints(array: np.ndarray) -> tuple[int, ...]:
    return tuple(np.ravel(array).astype(int).tolist())


@dataclasses.dataclass(frozen=True)
class ActionSpec:
    """Maps action indices, from 0 to `count - 1`, to the elements of a discrete action space."""

    shape: tuple[int, ...]  # of one action of the environment
    starts: tuple[int, ...]  # the first value of each element
    sizes: tuple[int, ...]  # the number of values of each element

    @classmethod
    def from_space(cls, space: object, env_name: str) -> Self:
        discrete_range = _get_discrete_range(space)
        if discrete_range is None:
            kind = "structured" if hasattr(space, "spaces") else "continuous"
            raise JaxqlError(
                f"{env_name} has {kind} actions, but Q-learning maximizes over a finite set; "
                "use a Discrete, MultiDiscrete or MultiBinary action space"
            )
        starts, sizes = discrete_range
        spec = cls(sizes.shape, _flatten_ints(starts), _flatten_ints(sizes))
        if spec.count < 1 or (spec.shape and spec.count > MAX_ACTIONS):
            raise JaxqlError(
                f"{env_name} has {spec.count:,} combinations of actions; "
                f"the limit is {MAX_ACTIONS:,}"
            )
        return spec

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def _digits(self) -> np.ndarray:
        """Shape `[count, elements]`: the elements of each action, counted from 0."""
        return np.indices(self.sizes, np.int32).reshape(len(self.sizes), -1).T

    def to_plain_data(self) -> tuple:
        """Return the values without class or field names, for a digest."""
        return self.shape, self.starts, self.sizes

    def decode(self, index: Any) -> Any:
        """Convert indices of shape `[...]` to the environment's actions, `[..., *shape]`."""
        if not self.shape:
            return index + self.starts[0] if self.starts[0] else index
        actions = (self._digits + np.array(self.starts, np.int32)).reshape(-1, *self.shape)
        return jnp.asarray(actions)[index] if isinstance(index, Array) else actions[index]

    def expand_mask(self, mask: Any) -> Any:
        """Return a boolean mask of shape `[count]`.

        `mask` has either `count` entries, or `sum(sizes)`: one for each value of each element.
        """
        mask = mask.reshape(-1).astype(bool)
        if len(self.sizes) > 1 and len(mask) == sum(self.sizes):
            offsets = np.cumsum((0, *self.sizes[:-1]))
            return mask[self._digits + offsets].all(axis=-1)
        if len(mask) != self.count:
            raise JaxqlError(
                f"a mask needs an entry for each of {self.count} actions, not {len(mask)}"
            )
        return mask


class ArraySpec(NamedTuple):
    """The specification of one array of an observation."""

    shape: tuple[int, ...]
    dtype: str  # the smallest that is known to represent every value
    starts: tuple[int, ...] = ()  # for bounded integers: the first value of each element
    sizes: tuple[int, ...] = ()  # for bounded integers: the number of values of each element
    is_index: bool = False  # whether the integers are categories, and not continuous features

    @classmethod
    def from_example(cls, example: jax.ShapeDtypeStruct | np.ndarray, space: Any) -> Self:
        shape, is_integer = tuple(example.shape), np.dtype(example.dtype).kind in "biu"
        discrete_range = _get_discrete_range(space)
        if is_integer and discrete_range and discrete_range.sizes.size == math.prod(shape):
            starts, sizes = discrete_range
            is_binary_vector = bool(shape) and (sizes == 2).all()  # needs no one-hot encoding
            return cls(
                shape=sizes.shape,
                dtype="int32",
                starts=_flatten_ints(starts),
                sizes=_flatten_ints(sizes),
                is_index=not is_binary_vector,
            )
        dtype = "uint8" if example.dtype in (bool, np.uint8) else "float32"
        if is_integer and hasattr(space, "low") and math.prod(shape) <= MAX_INTEGER_BOX_SIZE:
            low = np.resize(np.asarray(space.low, float), shape)
            high = np.resize(np.asarray(space.high, float), shape)
            if (np.maximum(abs(low), abs(high)) < MAX_EXACT_INTEGER).all():
                return cls(shape, dtype, _flatten_ints(low), _flatten_ints(high - low + 1))
        return cls(shape, dtype)

    def to_digits(self, array: Array) -> Array:
        """Convert `[..., *shape]` to int32 `[..., elements]`, with each element counted from 0."""
        batch_shape = array.shape[: array.ndim - len(self.shape)]
        values = array.reshape(*batch_shape, len(self.sizes)).astype(jnp.int32)
        return values - np.array(self.starts, np.int32) if any(self.starts) else values


def get_path_key(entry: object) -> Any:
    """Return the dict key, sequence index or attribute name in one entry of a pytree path."""
    return getattr(entry, "key", getattr(entry, "idx", getattr(entry, "name", None)))


def _get_subspace(space: object, path: tuple) -> object:
    """Return the declared space of the array at `path` in an observation, or None."""
    for entry in path:
        subspaces, key = getattr(space, "spaces", None), get_path_key(entry)
        if isinstance(subspaces, Mapping):
            space = subspaces.get(key)
        elif subspaces and isinstance(key, int) and key < len(subspaces):
            space = subspaces[key]
        else:
            return None
    return space


@dataclasses.dataclass(frozen=True)
class ObservationSpec:
    """The specification of an observation, which is any pytree of arrays."""

    structure: PyTreeDef
    array_specs: tuple[ArraySpec, ...]

    @classmethod
    def from_example(cls, example: object, space: object) -> Self:
        """Take the shapes and dtypes from `example`, since those of `space` are often wrong."""
        leaves, structure = jax.tree.flatten_with_path(example)
        specs = (ArraySpec.from_example(leaf, _get_subspace(space, path)) for path, leaf in leaves)
        return cls(structure, tuple(specs))

    @property
    def example(self) -> Any:
        """An observation as a pytree of `jax.ShapeDtypeStruct`."""
        leaves = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in self.array_specs]
        return self.structure.unflatten(leaves)

    @property
    def count(self) -> int | None:
        """The number of distinct observations if every array is an index, and otherwise None."""
        if all(spec.is_index for spec in self.array_specs):
            return math.prod(size for spec in self.array_specs for size in spec.sizes)
        return None

    def to_plain_data(self) -> tuple:
        """Return the values of `array_specs` without class or field names, for a digest."""
        return tuple(tuple(spec) for spec in self.array_specs)

    def get_bounds(self, space: object) -> list[tuple[Any, Any]]:
        """Return the `(low, high)` that `space` declares for each array, or infinite bounds."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self.example)]
        subspaces = [_get_subspace(space, path) for path in paths]
        return [(getattr(x, "low", -np.inf), getattr(x, "high", np.inf)) for x in subspaces]

    def as_indices(self) -> Self:
        """Return a copy in which every array of bounded integers is an index."""
        specs = tuple(spec._replace(is_index=bool(spec.sizes)) for spec in self.array_specs)
        return dataclasses.replace(self, array_specs=specs)

    def zip_arrays(self, observation: object) -> list[tuple[ArraySpec, Array]]:
        """Pair each array of `observation` with its specification."""
        return list(zip(self.array_specs, self.structure.flatten_up_to(observation), strict=True))

    def cast_to_spec(self, observation: object) -> object:
        """Convert one observation to the specified dtypes and shapes."""
        pairs = self.zip_arrays(observation)
        arrays = [jnp.asarray(x).astype(spec.dtype).reshape(spec.shape) for spec, x in pairs]
        return self.structure.unflatten(arrays)

    def to_features(self, observations: object) -> Any:
        """Convert `observations`, with any batch axes, to float32. Indices become one-hot."""

        def encode_array(spec: ArraySpec, array: Array) -> Array:
            if not spec.is_index:
                return array.astype(jnp.float32)
            digits = jnp.unstack(spec.to_digits(array), axis=-1)
            return jnp.concatenate([*map(jax.nn.one_hot, digits, spec.sizes, strict=True)], axis=-1)

        pairs = self.zip_arrays(observations)
        return self.structure.unflatten([encode_array(spec, array) for spec, array in pairs])

    def to_index(self, observations: object) -> Array:
        """Return the mixed-radix index of each observation, from 0 to `count - 1`."""
        digits: list[Array] = []
        sizes: list[int] = []
        for spec, array in self.zip_arrays(observations):
            digits += jnp.unstack(spec.to_digits(array), axis=-1)
            sizes += spec.sizes
        index = digits[0]
        for digit, size in zip(digits[1:], sizes[1:], strict=True):
            index = index * size + digit
        return index

    def from_index(self, index: Array) -> Any:
        """Invert `to_index`. The shape of `index` becomes the batch shape."""
        arrays: list[Array] = []
        for spec in reversed(self.array_specs):
            elements: list[Array] = []
            for start, size in zip(reversed(spec.starts), reversed(spec.sizes), strict=True):
                elements.insert(0, index % size + start)
                index = index // size
            array = jnp.stack(elements, axis=-1, dtype=spec.dtype)
            arrays.insert(0, array.reshape((*index.shape, *spec.shape)))
        return self.structure.unflatten(arrays)
