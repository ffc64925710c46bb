"""Search spaces: their defaults, parsing and boundary values."""

import math
from collections.abc import Iterable, Mapping

from jaxql import fields
from jaxql.agents import DQN, PQN, Agent, Tabular
from jaxql.errors import JaxqlError
from jaxql.formatting import format_value
from jaxql.parsing import normalize_name, parse_choice
from jaxql.storage.searches import Choices, Configuration, Range, SearchSpace

# Mostly floats: they share one compiled program, whereas each static value compiles separately.
_DEEP_SPACE = {
    "learning_rate": "3e-4:3e-2:log",
    "gamma": "0.95:0.999",
    "epsilon": "0.01:0.3:log",
    "epsilon_decay": "0.05:0.8",
}
MAX_DEFAULT_N_STEP = 16
DEFAULT_SPACES: dict[type[Agent], dict[str, str]] = {
    DQN: _DEEP_SPACE
    | {"tau": "0.2:1", "n_step": f"5,{MAX_DEFAULT_N_STEP}", "cut_returns": "true,false"},
    PQN: _DEEP_SPACE | {"td_lambda": "0.3:0.99"},
    Tabular: {
        "learning_rate": "0.01:1:log",
        "learning_rate_decay": "0:1",
        "gamma": "0.9:0.999",
        "epsilon": "0.01:0.8:log",
    },
}
BOUNDARY_FRACTION = 0.05  # a value within this fraction of a range's width from a bound is at it


def get_default_space(agent: Agent, excluded_names: Iterable[str]) -> dict[str, str]:
    """Return the default search space of `agent`, unparsed and without `excluded_names`."""
    excluded_names = set(excluded_names)
    if isinstance(agent, DQN) and agent.rollout_steps < MAX_DEFAULT_N_STEP:
        excluded_names.add("n_step")  # an n-step return must fit in one rollout
    for agent_class, space in DEFAULT_SPACES.items():
        if isinstance(agent, agent_class):
            return {name: text for name, text in space.items() if name not in excluded_names}
    raise JaxqlError(f"{type(agent).__qualname__} has no default search space; pass one as space=")


def parse_space(raw_space: object, agent: Agent) -> SearchSpace:
    """Validate a search space against the hyperparameters of `agent`.

    Args:
        raw_space: maps each hyperparameter to a range, as "low:high", "low:high:log" or the
            equivalent tuple, or to choices, as "a,b" or a list.
        agent: the agent to tune.
    """
    if not isinstance(raw_space, Mapping) or not raw_space:
        raise JaxqlError(
            f"space must map at least one hyperparameter to a range or choices, not {raw_space!r}"
        )
    space: SearchSpace = {}
    for raw_name, raw_domain in raw_space.items():
        name = parse_choice("hyperparameter to tune", raw_name, fields.get_fields(agent))
        space[name] = _parse_domain(name, raw_domain, agent)
    return space


def _parse_domain(name: str, raw_domain: object, agent: Agent) -> Range | Choices:
    is_range, items = isinstance(raw_domain, tuple), raw_domain
    if isinstance(raw_domain, str):
        is_range = ":" in raw_domain
        items = raw_domain.split(":" if is_range else ",")
    if not isinstance(items, list | tuple) or len(items) < 2:
        raise JaxqlError(
            f"the space of {name} must be low:high, low:high:log, or choices as a,b, "
            f"not {raw_domain!r}"
        )
    is_log = is_range and normalize_name(items[-1]) == "log"
    if is_log:
        items = items[:-1]
    values = [fields.parse_fields(agent, {name: item}, "hyperparameter")[name] for item in items]
    if not all(map(fields.is_plain_data, values)) or len(set(values)) < len(values):
        raise JaxqlError(
            f"the space of {name} must list distinct numbers or strings, not {raw_domain!r}"
        )
    if not is_range:
        return Choices(tuple(values))
    is_numeric = all(type(value) in (int, float) for value in values)
    if len(values) != 2 or not is_numeric or values != sorted(values):
        raise JaxqlError(
            f"the range of {name} must be two numbers, the lower first, not {raw_domain!r}"
        )
    low, high = values
    if is_log and low <= 0:
        raise JaxqlError(f"a log range of {name} must start above 0, not at {low}")
    return Range(low, high, is_log)


def make_boundary_configurations(space: SearchSpace) -> list[Configuration]:
    """Return the fewest configurations that together contain every bound and every choice."""
    values_by_name = {
        name: domain.values if isinstance(domain, Choices) else (domain.low, domain.high)
        for name, domain in space.items()
    }
    return [
        {name: values[index % len(values)] for name, values in values_by_name.items()}
        for index in range(max(map(len, values_by_name.values())))
    ]


def _compute_relative_position(domain: Range, value: float) -> float:
    """Return the position of `value` on the scale of `domain`: 0 at `low`, and 1 at `high`."""
    if domain.is_log:
        return math.log(value / domain.low) / math.log(domain.high / domain.low)
    return (value - domain.low) / (domain.high - domain.low)


def describe_boundary_values(
    space: SearchSpace, configuration: Configuration, agent: Agent
) -> list[str]:
    """Return a note for each value near a bound of its range, if `agent` allows a wider range."""
    notes = []
    for name, domain in space.items():
        value = configuration[name]
        if not (isinstance(domain, Range) and isinstance(value, int | float)):
            continue
        position = _compute_relative_position(domain, value)
        limits = fields.get_fields(agent)[name].metadata
        if position <= BOUNDARY_FRACTION and limits.get("low") != domain.low:
            side = "lower"
        elif position >= 1 - BOUNDARY_FRACTION and limits.get("high") != domain.high:
            side = "upper"
        else:
            continue
        notes.append(
            f"{name}={format_value(value)} is near the {side} bound of its range; "
            "a wider range may score higher"
        )
    return notes
