"""Validating a `Request`, which gives an `Experiment`."""

import math
from collections.abc import Iterable

from jaxql import fields
from jaxql.agents import AGENTS, Agent
from jaxql.errors import JaxqlError
from jaxql.experiment import presets, sweeps
from jaxql.experiment.builders import find_agent_class, instantiate_preset
from jaxql.experiment.config import ENV_PREFIX, Experiment, ObjectPlaceholder, get_settings
from jaxql.experiment.request import Request
from jaxql.parsing import MAX_EPISODES, MAX_RUNS, parse_int, parse_seeds
from jaxql.training import parse_budget

DEFAULT_SEED_COUNT = 32
DEFAULT_EVAL_POINTS, MAX_EVAL_POINTS = 5, 1000


def resolve_request(request: Request, with_probe: bool = False) -> Experiment:
    """Validate `request`. Its hyperparameters override the saved ones, which override the preset.

    `with_probe` adds probe statistics to the fingerprints, which a saved experiment needs.
    """
    if request.agent is None:
        raise JaxqlError("name an agent (dqn, pqn or tabular), or give a config file")
    if request.env is None:
        raise JaxqlError("name an environment with --env; `jaxql list` shows them")
    base = request.agent if isinstance(request.agent, Agent) else find_agent_class(request.agent)
    if request.preset is not None and isinstance(base, Agent):
        raise JaxqlError(
            f"preset {request.preset!r} needs an agent's name or class; "
            "an agent object already has its hyperparameters"
        )
    steps, episodes = parse_budget(request.steps, request.episodes)
    seeds = parse_seeds(DEFAULT_SEED_COUNT if request.seeds is None else request.seeds)
    eval_episodes = _parse_count("eval_episodes", request.eval_episodes, 1, MAX_EPISODES)
    eval_points = _parse_count("eval_points", request.eval_points, 0, MAX_EVAL_POINTS)
    width = _parse_count("width", request.width, 1, MAX_RUNS)
    saved_settings = {
        name: value
        for name, value in request.saved_settings.items()
        if not isinstance(value, ObjectPlaceholder)
    }
    explicit_settings = fields.parse_fields(base, request.settings, "hyperparameter")
    overrides = fields.parse_fields(base, saved_settings, "hyperparameter") | explicit_settings

    from jaxql.envs import registry  # last, so that the errors above do not wait for gymnax

    first_swept_values = {
        str(name).removeprefix(ENV_PREFIX): values[0]
        for name, values in request.sweep.items()
        if isinstance(values, list | tuple) and values
    }
    env_factory, object_params = registry.find_env(
        request.env, first_swept_values | request.env_params
    )
    env_params = env_factory.parse_params(request.env_params)
    if isinstance(base, Agent):
        agent, preset = base.replace(**overrides), presets.find_preset(type(base), None)
    else:
        env_name = None if env_factory.is_custom else env_factory.name
        agent, preset = instantiate_preset(base, env_name, request.preset, overrides)
    if steps is None and episodes is None:
        steps, episodes = preset.steps, preset.episodes

    settings = get_settings(agent)
    builtin_name = next((name for name, cls in AGENTS.items() if type(agent) is cls), None)
    has_objects = any(isinstance(value, ObjectPlaceholder) for value in settings.values())
    experiment = Experiment(
        agent=builtin_name or type(agent).__qualname__,
        env=env_factory.name,
        settings=settings,
        env_params=object_params | env_params,
        sweep=sweeps.parse_sweep(request.sweep, agent, env_factory),
        named_variants=sweeps.parse_variants(request.variants, agent, env_factory),
        seeds=seeds,
        steps=steps,
        episodes=episodes,
        eval_episodes=eval_episodes or preset.eval_episodes,
        eval_points=DEFAULT_EVAL_POINTS if eval_points is None else eval_points,
        width=width,
        has_custom_agent=builtin_name is None or has_objects,
        has_custom_env=env_factory.is_custom,
        agent_object=agent,
        env_object=env_factory,
    )
    _check_size(experiment)
    explicit_names = [*explicit_settings, *(ENV_PREFIX + name for name in env_params)]
    explicit_names += [name for x in experiment.named_variants.values() for name in x]
    if conflicts := experiment.sweep.keys() & explicit_names:
        raise JaxqlError(f"{min(conflicts)} is both set and swept; omit one")
    _check_effects(experiment, [*explicit_names, *experiment.sweep, *_list_enabled_options(base)])
    return experiment.replace(
        env_fingerprint=experiment.fingerprint_env(with_probe),
        agent_fingerprint=experiment.fingerprint_agent(with_probe),
    )


def _parse_count(name: str, value: object, low: int, high: int) -> int | None:
    return None if value is None else parse_int(name, value, low, high)


def _list_enabled_options(agent: Agent | type[Agent]) -> list[str]:
    """Return the boolean fields that are off by default and on in `agent`."""
    return [
        name
        for name, field in fields.get_fields(agent).items()
        if field.default is False and getattr(agent, name) is True
    ]


def _check_size(experiment: Experiment) -> None:
    sweep_size = math.prod(map(len, experiment.sweep.values()))
    sweeps.check_variant_count(max(1, len(experiment.named_variants)) * sweep_size)
    if experiment.num_runs > MAX_RUNS:
        raise JaxqlError(f"{experiment.num_runs:,} runs is more than {MAX_RUNS:,}; use fewer seeds")


def _check_effects(experiment: Experiment, explicit_names: Iterable[str]) -> None:
    """Reject a budget with no updates, and an explicit hyperparameter that no variant uses."""
    reasons = dict.fromkeys(explicit_names, "")
    for variant in range(len(experiment.variants)):
        run = experiment.build_run(variant)
        run.agent.check_budget(experiment.steps)
        unused_fields = run.agent.get_unused_fields(run.task, experiment.steps)
        reasons = {name: unused_fields[name] for name in reasons if name in unused_fields}
    for name, reason in reasons.items():
        raise JaxqlError(f"{name} would have no effect, because {reason}")
