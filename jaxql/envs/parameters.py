"""An environment's parameters: its constructor's options, and the fields of its gymnax params."""

import dataclasses
import inspect
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxql.envs.adapters.time_limit import TIME_LIMIT_FIELD
from jaxql.envs.base import gymnax
from jaxql.envs.builtin.coins import CoinsParams, parse_coins
from jaxql.parsing import parse_float, parse_int

REQUIRED = inspect.Parameter.empty  # the default of an option that has none
VAR_KEYWORD = "**"  # the key that marks a constructor with `**kwargs`

_CartPoleParams = gymnax.environments.classic_control.cartpole.EnvParams
_POSITIVE_CARTPOLE_FIELDS = ("masscart", "masspole", "total_mass", "length", "tau")


def get_constructor_options(constructor: Callable) -> dict[str, object]:
    """Return the default of each keyword argument of `constructor`."""
    # Annotations may refer to names that only a type checker imports.
    signature = inspect.signature(constructor, annotation_format=Format.FORWARDREF)
    options: dict[str, object] = {}
    for parameter in signature.parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            options[VAR_KEYWORD] = None
        elif parameter.kind != parameter.VAR_POSITIONAL:
            options[parameter.name] = parameter.default
    return options


def compute_derived_fields(params: object, changed_names: Collection[str]) -> dict[str, object]:
    """Return the new values of the fields of `params` that depend on `changed_names`."""
    derived: dict[str, object] = {}
    if isinstance(params, _CartPoleParams):  # gymnax stores these two, and never recomputes them
        if "masscart" in changed_names or "masspole" in changed_names:
            derived["total_mass"] = params.masscart + params.masspole
        if "masspole" in changed_names or "length" in changed_names:
            derived["polemass_length"] = params.masspole * params.length
    if isinstance(params, CoinsParams):
        derived[TIME_LIMIT_FIELD] = max(params.amount, 1)
    return derived


def apply_overrides(params: object, overrides: Mapping[str, object]) -> object:
    """Validate `overrides`, and return `params` with them and with their derived fields."""
    for name, value in overrides.items():
        if name == TIME_LIMIT_FIELD:
            parse_int(name, value)
        elif name in _POSITIVE_CARTPOLE_FIELDS and isinstance(params, _CartPoleParams):
            parse_float(name, value, positive=True)
        elif name == "coins" and isinstance(params, CoinsParams):
            parse_coins(value)
    return replace_fields(params, overrides)


def replace_fields(params: Any, overrides: Mapping[str, object]) -> object:
    """Return `params` with `overrides`, which may be tracers, and with their derived fields."""
    if overrides:
        params = dataclasses.replace(params, **overrides)
    derived = compute_derived_fields(params, overrides)
    derived = {name: value for name, value in derived.items() if name not in overrides}
    return dataclasses.replace(params, **derived) if derived else params
