"""Resolves the `env` argument (a name, an object, a class or a function) to an `EnvFactory`."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from jaxql import fields
from jaxql.envs.adapters import suites, toy_text
from jaxql.envs.base import gymnax
from jaxql.envs.builtin import gridworld
from jaxql.envs.builtin.coins import Coins
from jaxql.envs.builtin.finite import FiniteMDP
from jaxql.envs.builtin.grid import Grid
from jaxql.envs.factory import EnvFactory
from jaxql.envs.parameters import (
    REQUIRED,
    VAR_KEYWORD,
    compute_derived_fields,
    get_constructor_options,
)
from jaxql.errors import JaxqlError, format_exception_line
from jaxql.parsing import is_import_path, normalize_name, parse_choice, parse_literal

GYMNASIUM_PREFIX = "gymnasium:"
_BUILTIN_CONSTRUCTORS: dict[str, Callable] = {
    "Grid": Grid,
    "Coins": Coins,
    "WindyGridworld": gridworld.make_windy_gridworld,
    "DynaMaze": gridworld.make_dyna_maze,
}
_SUITE_CONSTRUCTORS: dict[str, Callable] = {
    "pgx": suites.make_pgx_env,
    "jumanji": suites.make_jumanji_env,
}
_TOY_TEXT_IDS_BY_STATE_COUNT = {
    16: "FrozenLake-v1",
    48: "CliffWalking-v1",
    64: "FrozenLake8x8-v1",
    500: "Taxi-v4",
}


def list_names() -> list[str]:
    """Return the names of the JAX environments that need no optional dependency."""
    toy_text_names = [GYMNASIUM_PREFIX + env_id for env_id in toy_text.list_ids()]
    return [*_BUILTIN_CONSTRUCTORS, *gymnax.registered_envs, *toy_text_names]


def _parse_name(name: str, valid_names: list[str]) -> str:
    """Return the registered spelling of `name`, which may differ in case or lack its suffix."""
    matches = [x for x in valid_names if normalize_name(x.split("-")[0]) == normalize_name(name)]
    return matches[0] if len(matches) == 1 else parse_choice("environment", name, valid_names)


def _import_object(path: str) -> object:
    """Import `module` or `module:attribute`. The module may be in the working directory."""
    module_name, _, attribute_path = path.partition(":")
    working_directory = os.getcwd()
    sys.path.insert(0, working_directory)
    try:
        module = importlib.import_module(module_name.removesuffix(".py"))
        return functools.reduce(getattr, filter(None, attribute_path.split(".")), module)
    except Exception as error:
        raise JaxqlError(
            f"could not make the environment {path}: {format_exception_line(error)}"
        ) from error
    finally:
        sys.path.remove(working_directory)


def _make_gymnasium_factory(path: str) -> EnvFactory:
    """`path` is `ID`, or `module:ID` for an environment that `module` registers."""
    module_name, _, env_id = path.rpartition(":")
    if module_name:
        _import_object(module_name)
    valid_names = [GYMNASIUM_PREFIX + registered_id for registered_id in gymnasium.registry]
    name = _parse_name(GYMNASIUM_PREFIX + env_id, valid_names)
    spec = gymnasium.spec(name.removeprefix(GYMNASIUM_PREFIX))
    entry_point = spec.entry_point
    if isinstance(entry_point, str):
        with contextlib.suppress(gymnasium.error.DependencyNotInstalled, ImportError):
            entry_point = gymnasium.envs.registration.load_env_creator(entry_point)
    options = get_constructor_options(entry_point) if callable(entry_point) else {}
    options |= spec.kwargs | {"max_episode_steps": None}
    if spec.id in toy_text.list_ids():
        make_mdp = functools.partial(toy_text.from_gymnasium, spec.id)
        return EnvFactory(name, make_mdp, options | {"action_mask": False})
    # A worker process has not run the user's `register`, so it needs the spec and not the id.
    resolved_spec = dataclasses.replace(spec, entry_point=entry_point)
    return EnvFactory(
        name=f"{GYMNASIUM_PREFIX}{module_name}:{spec.id}" if module_name else name,
        constructor=functools.partial(gymnasium.make, resolved_spec, disable_env_checker=True),
        options=options,
        is_custom=not str(spec.entry_point).startswith("gymnasium."),
    )


def find_by_name(name: str) -> EnvFactory:
    """Return the factory of a registered name. Only `gymnasium:module:ID` imports user code."""
    prefix, separator, path = name.partition(":")
    prefix = normalize_name(prefix)
    if separator and prefix == "gymnasium":
        return _make_gymnasium_factory(path)
    if separator and prefix in _SUITE_CONSTRUCTORS:
        make_env = functools.partial(_SUITE_CONSTRUCTORS[prefix], path)
        return EnvFactory(f"{prefix}:{path}", make_env, {VAR_KEYWORD: None})
    name = _parse_name(name, list_names())
    if name in _BUILTIN_CONSTRUCTORS:
        options = get_constructor_options(_BUILTIN_CONSTRUCTORS[name])
        options.pop(VAR_KEYWORD, None)  # it accepts only the fields of the params
        return EnvFactory(name, _BUILTIN_CONSTRUCTORS[name], options)
    factory = EnvFactory(name, functools.partial(gymnax.make, name), {})
    env, _ = factory.make_gymnax_env({})
    factory.options = get_constructor_options(type(env))
    factory.is_custom = not type(env).__module__.startswith("gymnax.")
    return factory


def _guess_registered_name(env: object) -> str:
    if isinstance(env, FiniteMDP):
        return GYMNASIUM_PREFIX + _TOY_TEXT_IDS_BY_STATE_COUNT.get(len(env.tables.start), "")
    if isinstance(env, Grid):
        return "Grid"
    if isinstance(env, Coins):
        return "Coins"
    return str(getattr(env, "name", ""))


def _find_registered_equivalent(factory: EnvFactory) -> tuple[EnvFactory, dict[str, Any]] | None:
    """Return a registered factory and the overrides that give it the digest of `factory`."""
    env, params = factory.make_gymnax_env({})
    name = _guess_registered_name(env)
    if name not in list_names() or name.startswith("MNIST"):  # MNIST would download its data
        return None
    registered = find_by_name(name)
    if fields.get_fields(params).keys() != fields.get_fields(registered.params).keys():
        return None
    values = {field: getattr(params, field) for field in fields.get_fields(params)}
    overrides = {
        field: value
        for field, value in values.items()
        if fields.is_plain_data(value) and value != registered.defaults[field]
    }
    if not isinstance(env, Coins):  # keep the object's derived fields, even if they are stale
        overrides |= {field: values[field] for field in compute_derived_fields(params, overrides)}
    task = factory.make_task({})
    with contextlib.suppress(JaxqlError):
        candidate = registered.make_task(overrides)
        if task.dynamics.digest == candidate.dynamics.digest and task.params == candidate.params:
            return registered, registered.parse_params(overrides)
    return None


def _get_custom_name(env: object) -> str:
    if isinstance(env, str):
        return env
    if isinstance(env, gymnasium.Env):
        return env.spec.id if env.spec else type(env.unwrapped).__name__
    if isinstance(env, tuple) and env:
        env = env[0]
    return getattr(env, "__name__", type(env).__name__)


def _make_custom_factory(env: object, env_params: Mapping[str, object]) -> EnvFactory:
    name = _get_custom_name(env)
    if isinstance(env, str):
        env = _import_object(env)
    if isinstance(env, gymnasium.Env):
        return EnvFactory(name, functools.partial(copy.deepcopy, env), {}, is_custom=True)
    if not callable(env):
        return EnvFactory(name, lambda: env, {}, is_custom=True)
    options = get_constructor_options(env)
    required_options: dict[str, object] = {}
    for option, default in options.items():
        if default is REQUIRED:
            if option not in env_params:
                raise JaxqlError(f"{name} needs {option}; give it as an environment parameter")
            required_options[option] = parse_literal(option, env_params[option])
    return EnvFactory(name, env, options, is_custom=True, required_options=required_options)


def find_env(
    env: object, env_params: Mapping[str, object] | None = None, as_registered: bool = True
) -> tuple[EnvFactory, dict[str, Any]]:
    """Resolve any `env` argument.

    Args:
        env: a registered name, `module:attribute`, an environment, a class or a function.
        env_params: supplies the constructor options that have no default.
        as_registered: whether to replace a gymnax object by an equivalent registered environment.

    Returns:
        factory: the environment's factory.
        overrides: the parameters in which a replaced object differs from the registered defaults.
    """
    if isinstance(env, EnvFactory):
        return env, {}
    is_string = isinstance(env, str)
    if isinstance(env, str) and (
        not is_import_path(env) or env.lower().startswith(GYMNASIUM_PREFIX)
    ):
        return find_by_name(env), {}
    factory = _make_custom_factory(env, env_params or {})
    if as_registered and not is_string and not factory.options and not factory.is_on_host:
        return _find_registered_equivalent(factory) or (factory, {})
    return factory, {}
