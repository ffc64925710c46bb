"""A warm start: new runs that begin with the final parameters of a finished result."""

import numpy as np

from jaxql.errors import JaxqlError
from jaxql.experiment.config import ENV_PREFIX, Experiment
from jaxql.experiment.request import Request
from jaxql.experiment.result import Result
from jaxql.formatting import format_value
from jaxql.parsing import normalize_name, parse_int
from jaxql.storage.schema import Arrays

# Setting or sweeping one of these restarts the schedules.
SCHEDULE_FIELDS = {"epsilon_start", "epsilon_decay"}


def complete_request(request: Request, previous_result: Result) -> Request:
    """Return `request`, with the arguments that it omits taken from `previous_result`."""
    previous = previous_result.experiment
    agent = previous.agent_object if previous.has_custom_agent else previous.agent
    settings = previous.settings
    if request.agent is None:
        if agent is None:
            raise JaxqlError(
                f"the previous run's agent, {previous.agent}, has custom Python code; "
                "pass it again as agent="
            )
    elif not isinstance(request.agent, str):
        fixed_names = getattr(request.agent, "warm_start_fields", ())
        settings = {name: value for name, value in settings.items() if name in fixed_names}
    elif normalize_name(request.agent) != normalize_name(previous.agent):
        raise JaxqlError(f"the previous run's agent was {previous.agent}, not {request.agent}")
    saved_request = Request(
        agent,
        previous.env_factory if request.env is None else previous.env,
        seeds=previous.seeds,
        steps=previous.steps,
        episodes=previous.episodes,
        eval_episodes=previous.eval_episodes,
        eval_points=previous.eval_points or None,
        width=previous.width,
        settings=settings,
        env_params=previous.env_params,
        sweep=previous.sweep,
        variants=previous.named_variants,
    )
    return request.fill_from(saved_request)


def link_experiment(
    experiment: Experiment, previous_result: Result, request: Request
) -> Experiment:
    """Return `experiment` as a continuation of `previous_result`.

    `request` holds only what the user gave, without the arguments that were filled in.
    """
    previous = previous_result.experiment
    if request.schedule_offset is not None:
        offset = parse_int("earlier", request.schedule_offset, 0)
    elif SCHEDULE_FIELDS & set(map(normalize_name, (*request.settings, *request.sweep))):
        offset = 0
    else:
        mean_episodes = previous_result.log.episodes.sum(axis=1).mean()
        offset = int(mean_episodes if experiment.episodes else previous_result.env_steps)
        if bool(experiment.episodes) == bool(previous.episodes):  # the same unit
            offset += previous.schedule_offset
    path = previous_result.path
    return experiment.replace(start=str(path.resolve()) if path else "", schedule_offset=offset)


def select_initial_params(experiment: Experiment, previous_result: Result) -> list[Arrays]:
    """Return the initial parameters of each variant, with one row for each seed."""
    previous = previous_result.experiment
    row_by_seed = {seed: row for row, seed in enumerate(previous.seeds)}
    if missing_seeds := set(experiment.seeds) - row_by_seed.keys():
        raise JaxqlError(f"the previous run has no seed {min(missing_seeds)} to start from")
    rows = np.array([row_by_seed[seed] for seed in experiment.seeds])
    previous_axes = list(previous.variants[0])
    variant_by_values = {tuple(x.values()): variant for variant, x in enumerate(previous.variants)}
    initial_params = []
    for variant, swept_values in enumerate(experiment.variants):
        settings, env_params = experiment.resolve_variant(variant)
        values = settings | {ENV_PREFIX + name: x for name, x in env_params.items()} | swept_values
        source = variant_by_values.get(tuple(map(values.get, previous_axes)))
        if source is None and len(previous.variants) > 1:
            raise JaxqlError(
                f"the previous run swept {', '.join(previous_axes)}; "
                "keep that sweep, or choose from its values"
            )
        previous_settings, _ = previous.resolve_variant(source or 0)
        for name in experiment.build_run(variant).agent.warm_start_fields:
            if settings.get(name) != previous_settings.get(name):
                raise JaxqlError(
                    f"{name} must stay {format_value(previous_settings.get(name))} in a warm "
                    "start, because the saved parameters depend on it"
                )
        saved_params = previous_result.parameters[source or 0]
        initial_params.append({key: array[rows] for key, array in saved_params.items()})
    return initial_params
