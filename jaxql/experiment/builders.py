"""`make_task` and `make_agent`: the arguments of `make_train`, from names and keywords."""

from collections.abc import Mapping

import jax

from jaxql import fields
from jaxql.agents import AGENTS, Agent
from jaxql.envs.task import Task
from jaxql.errors import JaxqlError
from jaxql.experiment import presets
from jaxql.experiment.presets import Preset
from jaxql.parsing import parse_choice
from jaxql.xla.context import create_context, use_context


def make_task(env: object, /, **env_params: object) -> Task:
    """Return a JAX environment as a `Task`, for `make_train` and `evaluate_policy`.

    Args:
        env: a name, an environment, or a class or function that makes one, as for `train`.
        **env_params: environment parameters to change, such as `length=0.6`. Floats may be traced.

    Returns:
        task: a pytree whose leaves are the environment's float parameters.
    """
    from jaxql.envs import registry

    traced_params = {k: x for k, x in env_params.items() if isinstance(x, jax.core.Tracer)}
    env_params = {name: x for name, x in env_params.items() if name not in traced_params}
    # Under the caller's `jit`, the environment's constructor must still create concrete arrays.
    with jax.core.eval_context(), use_context(create_context()):
        env_factory, object_params = registry.find_env(env, env_params)
        task = env_factory.make_task(object_params | env_factory.parse_params(env_params))
    if task.dynamics.is_on_host:
        raise JaxqlError(
            f"{task.name} runs in Python, so it cannot be part of a pure function; "
            "use jaxql.train, or port it to gymnax's interface"
        )
    return env_factory.apply_traced_params(task, traced_params) if traced_params else task


def make_agent(
    agent: str | type[Agent], env: object = None, preset: str | None = None, **settings: object
) -> Agent:
    """Return an agent with the hyperparameters of a preset.

    Args:
        agent: "dqn", "pqn", "tabular" or a subclass. A default that the subclass declares
            takes precedence over the preset.
        env: the environment or task whose presets apply. Without one, only the general ones do.
        preset: a preset's name; by default `tuned` where there is one, and otherwise `general`.
        **settings: hyperparameters to change. Floats may be traced.
    """
    agent_class = find_agent_class(agent)
    names = fields.get_fields(agent_class)
    overrides = {parse_choice("hyperparameter", name, names): x for name, x in settings.items()}
    return instantiate_preset(agent_class, _get_registered_name(env), preset, overrides)[0]


def _get_registered_name(env: object) -> str | None:
    if env is None:
        return None
    if isinstance(env, Task):
        return env.name
    from jaxql.envs import registry

    with jax.core.eval_context():
        env_factory, _ = registry.find_env(env)
    return None if env_factory.is_custom else env_factory.name


def find_agent_class(agent: object) -> type[Agent]:
    """Return the class for an agent's name, or `agent` itself if it is such a class."""
    if isinstance(agent, str):
        return AGENTS[parse_choice("agent", agent, AGENTS)]
    if isinstance(agent, type) and issubclass(agent, Agent):
        return agent
    if isinstance(agent, Agent):
        raise JaxqlError("agent is already an object; change it with agent.replace(name=value)")
    raise JaxqlError(f"agent must be dqn, pqn, tabular or a jaxql.Agent, not {agent!r}")


def instantiate_preset(
    agent_class: type[Agent],
    env_name: str | None,
    preset_name: str | None,
    overrides: Mapping[str, object],
) -> tuple[Agent, Preset]:
    """Return an agent with `overrides` applied to a preset, and that preset."""
    if preset_name is None and overrides.get("recurrent"):
        preset_name = "recurrent"
    preset = presets.find_preset(agent_class, env_name, preset_name)
    custom_classes = [cls for cls in agent_class.__mro__ if not cls.__module__.startswith("jaxql.")]
    redeclared_names = {name for cls in custom_classes for name in vars(cls)}
    settings = {name: x for name, x in preset.settings.items() if name not in redeclared_names}
    try:
        return agent_class(**settings | dict(overrides)), preset
    except TypeError as error:  # a field without a default
        raise JaxqlError(f"cannot construct {agent_class.__qualname__}: {error}") from error
