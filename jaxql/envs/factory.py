"""`EnvFactory`, which constructs an environment for any values of its parameters."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import jax

from jaxql import fields
from jaxql.envs.adapters import syntax
from jaxql.envs.adapters.gymnasium import make_host_task
from jaxql.envs.adapters.gymnax import GymnaxAdapter, GymnaxDynamics
from jaxql.envs.adapters.time_limit import TIME_LIMIT_FIELD
from jaxql.envs.model import Model, find_model
from jaxql.envs.parameters import VAR_KEYWORD, apply_overrides, replace_fields
from jaxql.envs.task import Task
from jaxql.errors import JaxqlError, format_exception_line, make_unknown_name_error
from jaxql.parsing import normalize_name, parse_literal
from jaxql.xla.context import use_context


class _GymnaxInstance(NamedTuple):
    adapter: GymnaxAdapter
    params: object


type _Instance = Task | _GymnaxInstance  # a host environment has no params, so it is a `Task`


@dataclasses.dataclass(eq=False)
class EnvFactory:
    """Constructs an environment, and caches one instance for each set of constructor options.

    The `overrides` of each method set constructor options and fields of the gymnax params alike.

    Attributes:
        name: the environment's name in messages and run directories.
        constructor: returns a Gymnasium environment, a gymnax one, or a gymnax `(env, params)`.
        options: the default of each option, as `get_constructor_options` returns them.
        is_custom: whether `name` is insufficient to construct the environment again.
        required_options: the values of the options that have no default.
    """

    name: str
    constructor: Callable[..., Any]
    options: dict[str, object]
    is_custom: bool = False
    required_options: dict[str, object] = dataclasses.field(default_factory=dict)
    _instances: dict[tuple[str, ...], _Instance] = dataclasses.field(default_factory=dict)

    def __getstate__(self) -> tuple[dict[str, object], syntax.Sources]:
        """Include source code, since a worker process cannot read a notebook's cells."""
        return vars(self) | {"_instances": {}}, syntax.export_sources()

    def __setstate__(self, state: tuple[dict[str, object], syntax.Sources]) -> None:
        attributes, sources = state
        vars(self).update(attributes)
        syntax.import_sources(sources)

    @property
    def is_on_host(self) -> bool:
        return isinstance(self._get_instance({}), Task)

    @property
    def params(self) -> object:
        """The default gymnax params, or None for a host environment."""
        instance = self._get_instance({})
        return None if isinstance(instance, Task) else instance.params

    @property
    def defaults(self) -> dict[str, object]:
        """The default of every named parameter."""
        options = {name: value for name, value in self.options.items() if name != VAR_KEYWORD}
        params = self.params
        return options | {name: getattr(params, name) for name in fields.get_fields(params)}

    def parse_params(self, overrides: Mapping[str, object]) -> dict[str, Any]:
        """Validate `overrides`, convert their values, and spell their names as declared."""
        parsed: dict[str, object] = {}
        defaults = self.defaults
        for raw_name, value in overrides.items():
            matches = [x for x in defaults if normalize_name(x) == normalize_name(raw_name)]
            if not matches and VAR_KEYWORD not in self.options:
                raise make_unknown_name_error("environment parameter", raw_name, defaults)
            name = matches[0] if matches else str(raw_name).replace("-", "_")
            if name in fields.get_fields(self.params):
                parsed |= fields.parse_fields(self.params, {name: value}, "environment parameter")
            else:
                parsed[name] = parse_literal(name, value, defaults.get(name))
        return parsed

    def make_task(self, overrides: Mapping[str, object]) -> Task:
        instance = self._resolve_instance(overrides)
        if isinstance(instance, Task):
            return instance
        has_explicit_limit = TIME_LIMIT_FIELD in overrides
        return instance.adapter.make_task(instance.params, has_explicit_limit)

    def apply_traced_params(self, task: Task, overrides: Mapping[str, jax.Array]) -> Task:
        """Return `task`, a JAX environment from `make_task`, with tracers as float parameters."""
        assert isinstance(task.dynamics, GymnaxDynamics)
        static_params = task.dynamics.static_params
        marked_params = static_params.combine_tree([math.nan] * len(task.params))
        for name in overrides:
            if getattr(marked_params, name, None) is not math.nan:
                raise JaxqlError(f"{name} is traced, but is not a float parameter of {self.name}")
        params = replace_fields(static_params.combine_tree(task.params), overrides)
        leaves = zip(jax.tree.leaves(params), static_params.leaves, strict=True)
        floats = tuple(jax.numpy.float32(leaf) for leaf, constant in leaves if constant is None)
        return task.replace(params=floats)

    def make_gymnax_env(self, overrides: Mapping[str, object]) -> tuple[Any, Any]:
        """Return the gymnax `(env, params)`, or `(None, None)` for a host environment."""
        instance = self._resolve_instance(overrides)
        if isinstance(instance, Task):
            return None, None
        return instance.adapter.env, instance.params

    def make_render_env(self, overrides: Mapping[str, object]) -> gymnasium.Env:
        """Return a new Gymnasium environment, with `render_mode="rgb_array"` if it accepts that."""
        options = self.required_options | self.parse_params(overrides)
        if "render_mode" in self.options or VAR_KEYWORD in self.options:
            options["render_mode"] = "rgb_array"
        return self._call_constructor(options)

    def make_model(self, overrides: Mapping[str, object]) -> Model | None:
        """Return the transition tables, or None if the environment has none."""
        env, params = self.make_gymnax_env(overrides)
        return None if env is None else find_model(env, params)

    def _resolve_instance(self, overrides: Mapping[str, object]) -> _Instance:
        options = self.parse_params(overrides)
        field_names = [name for name in options if name in fields.get_fields(self.params)]
        field_values = {name: options.pop(name) for name in field_names}
        instance = self._get_instance(options)
        if isinstance(instance, Task):
            return instance
        return instance._replace(params=apply_overrides(instance.params, field_values))

    def _get_instance(self, options: dict[str, object]) -> _Instance:
        options = self.required_options | options
        cache_key = tuple(sorted(map(repr, options.items())))
        if cache_key not in self._instances:
            self._instances[cache_key] = self._create_instance(options)
        return self._instances[cache_key]

    def _create_instance(self, options: dict[str, object]) -> _Instance:
        env = self._call_constructor(options)
        if isinstance(env, gymnasium.Env):
            env.close()
            arguments = {  # passing a default does not change the digest
                name: value
                for name, value in options.items()
                if name not in self.options or repr(value) != repr(self.options[name])
            }
            make_env = functools.partial(self._call_constructor, options)
            return make_host_task(make_env, arguments, self.name)
        if isinstance(env, tuple) and len(env) == 2:
            env, params = env
            return _GymnaxInstance(GymnaxAdapter(env, self.name), params)
        if hasattr(env, "default_params"):
            with use_context():
                return _GymnaxInstance(GymnaxAdapter(env, self.name), env.default_params)
        raise JaxqlError(f"{env!r} is not a gymnax environment or a Gymnasium one")

    def _call_constructor(self, options: dict[str, object]) -> Any:
        try:
            with use_context():
                return self.constructor(**options)
        except JaxqlError:
            raise
        except Exception as error:
            cause = format_exception_line(error).split(", you can")[0]  # drops Gymnasium's remedy
            if "Box2D" in str(error):
                cause += '; install SWIG, then: pip install ".[box2d]"'
            raise JaxqlError(f"could not make {self.name}: {cause}") from error
