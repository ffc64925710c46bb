"""`tune` and `resume`: validate a search, run it, and train its winner on held-out seeds."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from jaxql import fields, session
from jaxql.agents import Agent
from jaxql.errors import JaxqlError, import_optional
from jaxql.experiment.config import Experiment
from jaxql.experiment.request import Request, parse_table
from jaxql.experiment.resolve import resolve_request
from jaxql.experiment.result import Result
from jaxql.parsing import MAX_SEED, PlainData, parse_int, parse_seeds
from jaxql.runner.job import JobOptions
from jaxql.storage import schema, searches, verification
from jaxql.storage.run_directory import reserve_default_path
from jaxql.storage.searches import Configuration, Search, SearchSpace
from jaxql.tuning.halving import MIN_BUDGET, SEARCH_SEED_LIMIT, Trial, run_successive_halving
from jaxql.tuning.jobs import SearchJobRunner
from jaxql.tuning.outcome import Tuning
from jaxql.tuning.scoring import StageScorer
from jaxql.tuning.sensitivity import plot_sensitivity
from jaxql.tuning.space import (
    describe_boundary_values,
    get_default_space,
    make_boundary_configurations,
    parse_space,
)

MAX_BUDGET = 20_000  # runs


def tune(
    agent: str | Agent,
    env: object,
    *,
    budget: int = 512,
    space: Mapping[str, object] | None = None,
    seed: int = 0,
    seeds: int | str | Sequence[int] = 32,
    steps: int | None = None,
    episodes: int | None = None,
    preset: str | None = None,
    env_params: Mapping[str, object] | None = None,
    eval_episodes: int | None = None,
    out: str | os.PathLike | bool | None = None,
    device: str | None = None,
    width: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    **settings: object,
) -> Tuning:
    """Search for hyperparameters, then train the winner and the preset on held-out seeds.

    Arguments that are not listed here are those of `train`.

    Args:
        env: as for `train`. With a list, one configuration is tuned for all the environments.
        budget: the maximum number of runs in the search, summed over environments.
        space: maps each hyperparameter to a range, as "low:high", "low:high:log" or the equivalent
            tuple, or to a list of choices. By default, the agent's built-in search space.
        seed: the seed of the search, which is deterministic given it.
        seeds: the held-out seeds: a count starting at 1000, a range or a list.
        out: the directory to save into. To continue an interrupted search, pass the same
            arguments again, or pass the directory to `resume`.
        **settings: hyperparameters to fix, which are then not tuned.
    """
    import_optional("optuna", "tune")  # fail before anything is written
    request = Request(
        agent=agent,
        env=env,
        preset=preset,
        seeds=_parse_held_out_seeds(seeds),
        steps=steps,
        episodes=episodes,
        eval_episodes=eval_episodes,
        width=width,
        settings=settings,
        env_params=parse_table("env_params", env_params),
    )
    env_requests = request.split_by_env()
    budget = parse_int("budget", budget, low=MIN_BUDGET * len(env_requests), high=MAX_BUDGET)
    experiments = [resolve_request(env_request, bool(out)) for env_request in env_requests]
    search = Search(
        experiments=experiments,
        space=_resolve_space(space, request, experiments[0]),
        budget=budget,
        seed=parse_int("seed", seed, low=0, high=MAX_SEED),
    )
    path = None
    if out is not None and out is not False:
        path = reserve_default_path("tune", experiments[0].env) if out is True else Path(out)
        path = path.expanduser()
        searches.create_search(path, search)
    options = JobOptions(device=device, executor=executor)
    return _run_search(search, path, options, session.Display(progress=progress))


def resume(
    path: Path, agent: Agent | None, env: object, options: JobOptions, display: session.Display
) -> Tuning:
    """Finish the search in `path`. `agent` and `env` are needed only if they are custom."""
    if display.tensorboard or options.rank.process_count > 1:
        raise JaxqlError(f"{path} is a search, which supports neither tensorboard nor distributed")
    search = searches.read_search(path)
    envs = verification.assign_envs(search.experiments, env)
    experiments = [
        verification.attach_code(experiment, agent, experiment_env)
        for experiment, experiment_env in zip(search.experiments, envs, strict=True)
    ]
    for experiment in experiments:
        # Raise now if custom code is missing. Later, every trial would be saved as invalid.
        experiment.build_run(0)
    return _run_search(search._replace(experiments=experiments), path, options, display)


def _parse_held_out_seeds(value: int | str | Sequence[int]) -> Sequence[int]:
    """Parse like `parse_seeds`, except that a count starts above the seeds of the search."""
    seeds = parse_seeds(value)
    is_count = np.ndim(value) == 0 and ":" not in str(value)
    return range(SEARCH_SEED_LIMIT, SEARCH_SEED_LIMIT + len(seeds)) if is_count else seeds


def _resolve_space(raw_space: object, request: Request, experiment: Experiment) -> SearchSpace:
    """Parse `raw_space`, or the default if it is None, and validate it against `experiment`."""
    run = experiment.build_run(0)
    fixed_names = fields.parse_fields(run.agent, request.settings, "hyperparameter").keys()
    if raw_space is None:
        unused_names = run.agent.get_unused_fields(run.task, experiment.steps)
        raw_space = get_default_space(run.agent, excluded_names=[*fixed_names, *unused_names])
    space = parse_space(raw_space, run.agent)
    if conflicts := space.keys() & fixed_names:
        raise JaxqlError(f"{min(conflicts)} is both set and tuned; remove one of the two")
    # Resolving these as variants rejects a hyperparameter that is invalid or has no effect.
    variants = {str(index): x for index, x in enumerate(make_boundary_configurations(space))}
    resolve_request(dataclasses.replace(request, env=experiment.env_factory, variants=variants))
    return space


def _run_search(
    search: Search, path: Path | None, options: JobOptions, display: session.Display
) -> Tuning:
    presets = search.experiments
    held_out_run_count = 2 * sum(preset.num_runs for preset in presets)  # winner and preset
    runner = SearchJobRunner(options, display, total_run_count=search.budget + held_out_run_count)
    lock = searches.lock_search(path) if path else contextlib.nullcontext()
    with lock, runner.show_progress():
        winner, trials = run_successive_halving(
            StageScorer(presets, runner, path).score_stage,
            search.space,
            initial_values=presets[0].settings,
            budget=search.budget // len(presets),
            seed=search.seed,
            held_out_seeds=presets[0].seeds,
        )
        search_run_count = runner.completed_run_count
        runner.completed_run_count = search.budget  # so that the progress bar ends at 100%
        winners = [_apply_configuration(preset, winner.configuration) for preset in presets]
        agent = presets[0].build_run(0).agent
        tuning = Tuning(
            best=winner.configuration,
            winners=_train_held_out(runner, winners, path, schema.WINNER_DIRECTORY),
            presets=_train_held_out(runner, presets, path, schema.PRESET_DIRECTORY),
            trials=_make_trial_records(trials, winner),
            runs_trained=search_run_count,
            notes=describe_boundary_values(search.space, winner.configuration, agent),
            path=path,
        )
        if path:
            searches.write_winner_config(path, winners)
            searches.write_trials(path, tuning.trials)
            session.call_or_warn(
                f"{schema.SENSITIVITY_FILE} is not saved",
                lambda: plot_sensitivity(
                    search.space, trials, winner, path / schema.SENSITIVITY_FILE
                ),
            )
    return tuning


def _apply_configuration(experiment: Experiment, configuration: Configuration) -> Experiment:
    experiment = experiment.replace(settings=experiment.settings | configuration)
    return experiment.replace(agent_fingerprint=experiment.fingerprint_agent())


def _train_held_out(
    runner: SearchJobRunner, experiments: list[Experiment], path: Path | None, name: str
) -> list[Result]:
    """Train one experiment per environment, in the subdirectory `name` of the search directory."""
    envs = [experiment.env for experiment in experiments]
    run_paths = searches.create_final_paths(path, name, envs) if path else [None for _ in envs]
    return [
        runner.train_experiment(experiment, run_path, label=f"training the {name}")
        for experiment, run_path in zip(experiments, run_paths, strict=True)
    ]


def _make_trial_records(trials: list[Trial], winner: Trial) -> list[dict[str, PlainData]]:
    return [
        {
            "trial": index,
            **trial.configuration,
            "seeds": len(trial.scores),
            "score": trial.mean_score,
            "winner": trial is winner,
        }
        for index, trial in enumerate(trials)
    ]
