"""`Experiment`: the validated configuration of a job."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from jaxql import fields
from jaxql.agents import AGENTS, Agent
from jaxql.errors import JaxqlError
from jaxql.experiment import fingerprint, presets
from jaxql.experiment.fingerprint import Fingerprint, Match
from jaxql.experiment.run import Run
from jaxql.parsing import is_import_path, parse_choice, to_plain_data
from jaxql.training import prepare_run
from jaxql.xla.context import create_context, use_context

if TYPE_CHECKING:  # reading a run directory must not import gymnax
    from jaxql.envs.factory import EnvFactory

ENV_PREFIX = "env."  # marks an environment parameter among hyperparameters, as in a sweep
VARIANT_KEY = "variant"  # the axis of named variants

# Values of hyperparameters or of environment parameters, by name.
type Settings = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ObjectPlaceholder:
    """Replaces a hyperparameter that is a Python object. All placeholders compare equal."""

    name: str = dataclasses.field(compare=False)

    def __str__(self) -> str:
        return self.name


def get_settings(agent: Agent) -> Settings:
    """Return the hyperparameters of `agent` as plain data, with placeholders for objects."""
    settings: Settings = {}
    for name in fields.get_fields(agent):
        value = getattr(agent, name)
        if fields.is_plain_data(value):
            settings[name] = to_plain_data(name, value)
        else:
            type_name = type(value).__qualname__
            settings[name] = ObjectPlaceholder(getattr(value, "__qualname__", type_name))
    return settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """One run for each variant and seed, numbered by variant first.

    A variant is one point of the sweep, combined with one of the named variants if there are any.
    """

    agent: str
    env: str
    settings: Settings
    env_params: Settings = dataclasses.field(default_factory=dict)
    sweep: dict[str, list] = dataclasses.field(default_factory=dict)
    named_variants: dict[str, Settings] = dataclasses.field(default_factory=dict)
    seeds: Sequence[int]
    steps: int | None = None
    episodes: int | None = None
    eval_episodes: int = 32
    eval_points: int = 0
    width: int | None = None
    start: str | None = None  # in a warm start: the previous run directory, or "" if it is unsaved
    schedule_offset: int = 0  # the steps (or episodes) of that run, which the schedules count
    has_custom_agent: bool = False  # a class or a hyperparameter is the user's code
    has_custom_env: bool = False
    agent_fingerprint: Fingerprint | None = None
    env_fingerprint: Fingerprint | None = None
    # Code is never stored, so opening a run directory cannot execute any.
    agent_object: Agent | None = dataclasses.field(default=None, compare=False, repr=False)
    env_object: EnvFactory | None = dataclasses.field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, object]:
        """Pickle the fields without the cached properties, which hold traced code."""
        return {name: getattr(self, name) for name in fields.get_fields(self)}

    def replace(self, **overrides: Any) -> Self:
        return dataclasses.replace(self, **overrides)

    @functools.cached_property
    def variants(self) -> list[Settings]:
        """The swept values and the name of each variant. With neither, there is one empty dict."""
        axes = {VARIANT_KEY: list(self.named_variants)} if self.named_variants else {}
        axes |= self.sweep
        return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]

    @property
    def num_runs(self) -> int:
        return len(self.variants) * len(self.seeds)

    @property
    def budget(self) -> str:
        return f"{self.episodes:,} episodes" if self.episodes else f"{self.steps:,} steps"

    def get_overrides(self, variant: int) -> Settings:
        """Return what one variant changes, with `ENV_PREFIX` on environment parameters."""
        swept_values = dict(self.variants[variant])
        if not self.named_variants:
            return swept_values
        return self.named_variants[swept_values.pop(VARIANT_KEY)] | swept_values

    def resolve_variant(self, variant: int) -> tuple[Settings, Settings]:
        """Return the hyperparameters and the changed environment parameters, of one variant."""
        settings, env_params = dict(self.settings), dict(self.env_params)
        for name, value in self.get_overrides(variant).items():
            if name.startswith(ENV_PREFIX):
                env_params[name.removeprefix(ENV_PREFIX)] = value
            else:
                settings[name] = value
        return settings, env_params

    def get_solved_threshold(self, variant: int) -> float | None:
        """Return the return that counts as solved, or None unless the task is a standard one."""
        threshold = None if self.has_custom_env else presets.SOLVED_THRESHOLDS.get(self.env)
        _, env_params = self.resolve_variant(variant)
        if threshold is None or not env_params:
            return threshold
        defaults = self.env_factory.defaults
        is_standard = all(defaults.get(name) == value for name, value in env_params.items())
        return threshold if is_standard else None

    @functools.cached_property
    def env_factory(self) -> EnvFactory:
        from jaxql.envs import registry

        if self.env_object is not None:
            return self.env_object
        if self.has_custom_env or is_import_path(self.env):
            raise JaxqlError(
                f"this run used the custom environment {self.env!r}; pass it again with "
                "--env module:factory, or as env= in Python"
            )
        return registry.find_by_name(self.env)

    @functools.cached_property
    def _run_cache(self) -> dict[int, Run]:
        return {}

    def build_run(self, variant: int) -> Run:
        """Return the agent and the task of one variant, validated against each other."""
        if variant not in self._run_cache:
            settings, env_params = self.resolve_variant(variant)
            agent = self._build_agent(settings)
            with use_context(create_context()):
                task = self.env_factory.make_task(env_params)
                self._run_cache[variant] = Run(*prepare_run(agent, task, self.steps))
        return self._run_cache[variant]

    def _build_agent(self, settings: Settings) -> Agent:
        if self.has_custom_agent and self.agent_object is None:
            raise JaxqlError(
                f"this run's agent, {self.agent}, has custom Python code; pass it again as agent="
            )
        agent = self.agent_object or AGENTS[parse_choice("agent", self.agent, AGENTS)]()
        overrides = {
            name: value
            for name, value in settings.items()
            if not isinstance(value, ObjectPlaceholder)
            and value != getattr(agent, name, dataclasses.MISSING)
        }
        if not overrides:
            return agent
        return agent.replace(**fields.parse_fields(agent, overrides, "hyperparameter"))

    def fingerprint_env(self, with_probe: bool = True) -> Fingerprint:
        env_params = [self.resolve_variant(variant)[1] for variant in range(len(self.variants))]
        tasks = list(map(self.env_factory.make_task, env_params))
        return fingerprint.fingerprint_env(tasks, with_probe and self.has_custom_env)

    def fingerprint_agent(self, with_probe: bool = True) -> Fingerprint | None:
        """Return None for a built-in agent, which its name and hyperparameters identify."""
        if not self.has_custom_agent:
            return None
        runs = list(map(self.build_run, range(len(self.variants))))
        return fingerprint.fingerprint_agent(runs, self.episodes is not None, with_probe)

    def is_same_job(self, other: Experiment) -> bool:
        """Whether `other` has this configuration, and no code that is known to differ."""
        pairs = (
            (self.agent_fingerprint, other.agent_fingerprint),
            (self.env_fingerprint, other.env_fingerprint),
        )
        if any(a and b and a.compare(b) is Match.DIFFERENT for a, b in pairs):
            return False
        return self == other.replace(
            agent_fingerprint=self.agent_fingerprint, env_fingerprint=self.env_fingerprint
        )
