"""Declaring a dataclass field once: its default, its help text and its valid values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import struct

from jaxql.errors import JaxqlError
from jaxql.formatting import format_value
from jaxql.parsing import (
    MAX_COUNT,
    normalize_name,
    parse_bool,
    parse_choice,
    parse_float,
    parse_int,
    parse_ints,
)

MAX_TUPLE_LENGTH = 32


def setting(default: object, help: str, **rules: object) -> Any:
    """Declare a hyperparameter or an environment parameter.

    A float field is a pytree leaf, so it can be traced. Every other field is static.

    Args:
        default: the default value, which also gives the field's type.
        help: the description in `--help` and in the reference.
        **rules: `low`, `high` and `positive` bound a number; `choices` lists the valid strings;
            `none` is the string that sets an optional float to None; `code` allows a Python object.
    """
    is_float = isinstance(default, float) or "none" in rules
    return struct.field(pytree_node=is_float, default=default, metadata={"help": help, **rules})


def is_declared(field: dataclasses.Field) -> bool:
    """Whether `field` was declared with `setting`."""
    return "help" in field.metadata


def parse_field(field: dataclasses.Field, value: object, current_value: object) -> object:
    """Validate `value` for `field`, and convert it to the field's type.

    A field that was not declared with `setting` has the type of its `current_value`.
    """
    name, rules = field.name, field.metadata
    template = field.default if is_declared(field) else current_value
    bounds = {rule: rules[rule] for rule in ("low", "high", "positive") if rule in rules}
    if rules.get("code") and (callable(value) or hasattr(value, "init")):
        return value
    is_optional = "none" in rules or template is None
    if is_optional and normalize_name(value) in ("none", rules.get("none")):
        return None
    if getattr(template, "shape", None) == ():
        template = np.asarray(template).item()
    if "choices" in rules:
        return parse_choice(name, value, rules["choices"])
    if isinstance(template, bool):
        return parse_bool(name, value)
    if isinstance(template, float) or "none" in rules or field.type in (float, "float"):
        return parse_float(name, value, **bounds)
    if isinstance(template, int):
        return parse_int(name, value, **(bounds if is_declared(field) else {"low": -MAX_COUNT}))
    if isinstance(template, tuple):
        numbers = parse_ints(name, value, **bounds)
        if len(numbers) > MAX_TUPLE_LENGTH:
            raise JaxqlError(f"{name} takes at most {MAX_TUPLE_LENGTH} numbers, not {len(numbers)}")
        return numbers
    if isinstance(template, str):
        return str(value)
    raise JaxqlError(f"{name} takes a Python object, not {value!r}")


def get_fields(owner: object) -> dict[str, dataclasses.Field]:
    """Return the fields of a dataclass by name, or an empty dict for any other object."""
    if not dataclasses.is_dataclass(owner):
        return {}
    return {field.name: field for field in dataclasses.fields(owner)}


def parse_fields(owner: object, overrides: Mapping[str, object], kind: str) -> dict[str, Any]:
    """Validate `overrides` for the dataclass `owner`, and spell their names as it does.

    `kind` is the term for a field in error messages, such as "hyperparameter".
    """
    owner_fields = get_fields(owner)
    parsed: dict[str, object] = {}
    for raw_name, value in overrides.items():
        name = parse_choice(kind, raw_name, owner_fields)
        if name in parsed:
            raise JaxqlError(f"the {kind} {name} is given twice, in different spellings")
        parsed[name] = parse_field(owner_fields[name], value, getattr(owner, name, None))
    return parsed


def is_plain_data(value: object) -> bool:
    """Whether `value` can be written to a text file: a scalar, a string or a sequence of those."""
    if isinstance(value, tuple | list):
        return all(map(is_plain_data, value))
    return isinstance(value, bool | int | float | str | None)


def format_default(field: dataclasses.Field) -> str:
    """Return the default of `field` as a user would type it."""
    if field.default is None:
        return field.metadata.get("none", "none")
    return format_value(field.default)
