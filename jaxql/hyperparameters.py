"""`Hyperparameters`: a validated, frozen dataclass that is a valid argument of `jit` and `vmap`."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np

from jaxql import fields
from jaxql.errors import JaxqlError
from jaxql.xla.trees import StaticValue

# The text of `float`, `jax.Array` or `np.ndarray`, each with an optional `| None`.
_TRACED_ANNOTATION = re.compile(r"(<class ')?(\w+\.)*(float|Array|ndarray)('>)?( \| None)?")


def _is_traced(field: dataclasses.Field) -> bool:
    if "pytree_node" in field.metadata:
        return field.metadata["pytree_node"]
    return isinstance(field.default, float) or bool(_TRACED_ANNOTATION.fullmatch(str(field.type)))


@functools.cache
def _partition_fields(cls: type) -> tuple[list[str], list[str]]:
    """Return the names of the traced fields of `cls`, and those of its static fields."""
    traced_names = [field.name for field in dataclasses.fields(cls) if _is_traced(field)]
    return traced_names, [name for name in fields.get_fields(cls) if name not in traced_names]


def _flatten_fields(cls: type, instance: object) -> tuple[list[tuple], tuple[StaticValue, ...]]:
    traced_names, static_names = _partition_fields(cls)
    children = [(jax.tree_util.GetAttrKey(name), getattr(instance, name)) for name in traced_names]
    return children, tuple(StaticValue(getattr(instance, name)) for name in static_names)


def _unflatten_fields(cls: type, static_values: tuple[StaticValue, ...], leaves: Iterable) -> Any:
    """Skip validation, because JAX also unflattens with placeholders and axis indices."""
    traced_names, static_names = _partition_fields(cls)
    instance: object = object.__new__(cls)
    vars(instance).update(zip(traced_names, leaves, strict=True))
    vars(instance).update(zip(static_names, (x.value for x in static_values), strict=True))
    return instance


def _validate_field(field: dataclasses.Field, value: object) -> object:
    """Return `value` with the type of `field`. Tracers and batches of floats are left unchanged."""
    if not fields.is_declared(field):
        return float(value) if _is_traced(field) and type(value) is int else value
    if value is field.default:
        return value
    if isinstance(value, jax.core.Tracer):
        if not _is_traced(field):
            raise JaxqlError(f"{field.name} is static; only float hyperparameters can be traced")
        return value
    if _is_traced(field) and isinstance(value, np.ndarray | jax.Array) and value.ndim:
        for element in np.unique(value):
            fields.parse_field(field, element, field.default)
        return value
    return fields.parse_field(field, value, field.default)


@dataclass_transform(frozen_default=True)
class Hyperparameters:
    """Base class that makes each subclass a frozen dataclass and a pytree.

    Float and array fields are the leaves, and all others are static. The constructor validates each
    concrete value of a field that is declared with `fields.setting`.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True)(cls)
        unflatten_fields = functools.partial(_unflatten_fields, cls)
        flatten_fields = functools.partial(_flatten_fields, cls)
        jax.tree_util.register_pytree_with_keys(cls, flatten_fields, unflatten_fields)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.init:
                vars(self)[field.name] = _validate_field(field, getattr(self, field.name))

    def replace(self, **overrides: Any) -> Self:
        """Return a copy with these fields changed. A float field also accepts a tracer."""
        return dataclasses.replace(self, **overrides)
