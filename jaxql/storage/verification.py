"""Attaching the user's code to a stored experiment, after comparing it with the fingerprints."""

import logging

from jaxql.agents import Agent
from jaxql.errors import JaxqlError
from jaxql.experiment.config import Experiment, Settings, get_settings
from jaxql.experiment.fingerprint import Fingerprint, Match
from jaxql.formatting import format_count
from jaxql.storage import migrations

logger = logging.getLogger("jaxql")


def compare_env(experiment: Experiment, env: object) -> tuple[Experiment, Match]:
    """Return `experiment` on `env`, and how `env` compares with the one that it trained on."""
    from jaxql.envs import registry

    _, first_env_params = experiment.resolve_variant(0)
    env_factory, object_params = registry.find_env(env, first_env_params, as_registered=False)
    attached, stored = experiment.replace(env_object=env_factory), experiment.env_fingerprint
    if not experiment.has_custom_env:
        return _compare_registered_env(attached, object_params)
    if stored is None:
        match = Match.UNVERIFIED
    elif stored.toolchain == migrations.FORMAT_1_TOOLCHAIN:
        match = migrations.compare_env(stored, *env_factory.make_gymnax_env({}))
    else:
        match = stored.compare(attached.fingerprint_env(stored.needs_probe))
    if match is Match.UNVERIFIED:
        stored = _mark_unverified(stored, f"the environment {experiment.env}")
    return attached.replace(env_fingerprint=stored), match


def _compare_registered_env(attached: Experiment, params: Settings) -> tuple[Experiment, Match]:
    """A registered environment is identified by its name, unless its digest shows a change."""
    from jaxql.envs import registry

    env_factory, stored = attached.env_factory, attached.env_fingerprint
    if env_factory.is_custom and not env_factory.is_on_host:  # perhaps a copy of the registered one
        env_factory, params = registry.find_env(env_factory.make_gymnax_env({}))
    has_same_params = params.items() <= attached.env_params.items()
    if env_factory.is_custom or env_factory.name != attached.env or not has_same_params:
        return attached.replace(has_custom_env=attached.env_factory.is_custom), Match.DIFFERENT
    attached = attached.replace(env_object=env_factory)
    is_changed = stored and stored.compare(attached.fingerprint_env()) is Match.DIFFERENT
    return attached, Match.DIFFERENT if is_changed else Match.SAME


def _mark_unverified(fingerprint: Fingerprint | None, subject: str) -> Fingerprint | None:
    logger.warning(
        "note: %s is unverified: jaxql cannot confirm that it is the code that this run used, "
        "because a version has changed or part of the code cannot be fingerprinted. "
        "Reports will not pool this result with others",
        subject,
    )
    return fingerprint and fingerprint._replace(is_verifiable=False)


def _check_settings(experiment: Experiment, agent: Agent) -> None:
    settings = get_settings(agent)
    varied_names = set(experiment.sweep).union(*experiment.named_variants.values())
    for name, stored_value in experiment.settings.items():
        if name in varied_names:
            continue
        # For an older format, the object's default does not count: the stored value replaces it.
        is_migrated = name in migrations.get_migrated_settings(experiment)
        if name not in settings or (settings[name] != stored_value and not is_migrated):
            raise JaxqlError(f"this run's {name} was {stored_value}, not {settings.get(name)}")


def _attach_agent(experiment: Experiment, agent: object) -> Experiment:
    if not isinstance(agent, Agent):
        raise JaxqlError(f"agent must be the jaxql.Agent object of this run, not {agent!r}")
    agent = agent.replace()  # after `jit`, its floats are arrays
    _check_settings(experiment, agent)
    attached, stored = experiment.replace(agent_object=agent), experiment.agent_fingerprint
    class_name = type(agent).__qualname__
    if stored is None and class_name.lower() != experiment.agent.lower():
        raise JaxqlError(f"this run's agent was {experiment.agent}, not {class_name}")
    is_env_missing = experiment.has_custom_env and experiment.env_object is None
    if not experiment.has_custom_agent or is_env_missing:  # then nothing can run the agent
        return attached
    current = stored and attached.fingerprint_agent(stored.needs_probe)
    match = stored.compare(current) if stored and current else Match.UNVERIFIED
    if match is Match.DIFFERENT:
        raise JaxqlError(
            f"the agent {class_name} computes something other than the agent of this run; "
            "pass it with the network and functions that it had in training"
        )
    if match is Match.UNVERIFIED:
        stored = _mark_unverified(stored, f"the agent {class_name}")
    return attached.replace(agent_fingerprint=stored)


def attach_code(experiment: Experiment, agent: object, env: object) -> Experiment:
    """Return `experiment` with the user's `agent` and `env`, either of which may be None.

    Code that cannot be verified is attached with a warning, and its fingerprint is marked.

    Raises:
        JaxqlError: the code is known to differ from the code that the experiment ran.
    """
    if env is not None:
        experiment, match = compare_env(experiment, env)
        if match is Match.DIFFERENT:
            raise JaxqlError(
                f"this environment computes something other than the {experiment.env} of this run; "
                "undo the change, or use evaluate or train --from, which allow one"
            )
    return experiment if agent is None else _attach_agent(experiment, agent)


def assign_envs(experiments: list[Experiment], env: object) -> list[object]:
    """Return the environment to attach to each experiment, or None.

    `env` lists one for every experiment, or one for each that has a custom environment.
    """
    if env is None:
        return [None] * len(experiments)
    envs = env if isinstance(env, list) else [env]
    if len(envs) == len(experiments):
        return envs
    custom_count = sum(experiment.has_custom_env for experiment in experiments)
    if envs and len(envs) != custom_count:
        raise JaxqlError(
            f"env lists {len(envs)}, but this directory used "
            f"{format_count(custom_count, 'custom environment')}; pass each, in order"
        )
    remaining_envs = iter(envs)
    return [next(remaining_envs, None) if x.has_custom_env else None for x in experiments]
