"""Validating a sweep and named variants."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from jaxql import fields
from jaxql.agents import Agent
from jaxql.errors import JaxqlError
from jaxql.experiment.config import ENV_PREFIX, Settings
from jaxql.parsing import parse_choice

if TYPE_CHECKING:
    from jaxql.envs.factory import EnvFactory

MAX_VARIANTS = 10_000


def check_variant_count(count: int) -> None:
    if count > MAX_VARIANTS:
        raise JaxqlError(f"the sweep has more than {MAX_VARIANTS:,} configurations; split it")


def _parse_override(
    raw_name: str, value: object, agent: Agent, env_factory: EnvFactory
) -> tuple[str, object]:
    """Validate a hyperparameter, or an environment parameter with or without `ENV_PREFIX`."""
    agent_fields, env_names = fields.get_fields(agent), list(env_factory.defaults)
    name = raw_name
    if not ("**" in env_factory.options and str(raw_name).startswith(ENV_PREFIX)):
        valid_names = [*agent_fields, *env_names, *(ENV_PREFIX + x for x in env_names)]
        name = parse_choice("parameter to sweep", raw_name, valid_names)
    if name not in agent_fields:
        ((name, value),) = env_factory.parse_params({name.removeprefix(ENV_PREFIX): value}).items()
        return ENV_PREFIX + name, value
    value = fields.parse_field(agent_fields[name], value, getattr(agent, name))
    if not fields.is_plain_data(value):
        raise JaxqlError(f"{name} cannot be swept over Python objects; train once with each")
    return name, value


def parse_sweep(raw_sweep: Settings, agent: Agent, env_factory: EnvFactory) -> dict[str, list]:
    """Return the validated values of each swept parameter."""
    sweep: dict[str, list] = {}
    for raw_name, raw_values in raw_sweep.items():
        if isinstance(raw_values, str | Mapping) or not isinstance(raw_values, Iterable):
            raise JaxqlError(
                f"the sweep of {raw_name} must be a list of values, not {raw_values!r}"
            )
        name, values = raw_name, []
        for raw_value in raw_values:
            name, value = _parse_override(raw_name, raw_value, agent, env_factory)
            values.append(value)
            check_variant_count(len(values) * math.prod(map(len, sweep.values())))
        if name in sweep:
            raise JaxqlError(f"{name} is swept twice; list all its values once")
        if not values or len(set(values)) < len(values):
            raise JaxqlError(f"the sweep of {name} must list one value or more, each once")
        sweep[name] = values
    return sweep


def parse_variants(
    raw_variants: Settings, agent: Agent, env_factory: EnvFactory
) -> dict[str, Settings]:
    """Return the validated overrides of each named variant."""
    variants = {}
    for name, overrides in raw_variants.items():
        if not isinstance(overrides, Mapping):
            raise JaxqlError(f"the variant {name!r} must map names to values, not {overrides!r}")
        variants[str(name)] = dict(
            _parse_override(raw_name, value, agent, env_factory)
            for raw_name, value in overrides.items()
        )
    return variants
