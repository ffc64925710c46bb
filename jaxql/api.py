"""Jobs from Python: `train`, `resume`, `load` and `evaluate`. The command line calls these."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from jaxql import session
from jaxql.agents import Agent
from jaxql.errors import JaxqlError
from jaxql.experiment import warm_start
from jaxql.experiment.config import ENV_PREFIX, Experiment
from jaxql.experiment.fingerprint import Match
from jaxql.experiment.request import Request, parse_table
from jaxql.experiment.resolve import resolve_request
from jaxql.experiment.result import Result
from jaxql.parsing import MAX_EPISODES, parse_int
from jaxql.runner import cluster, evaluation
from jaxql.runner.job import Job, JobOptions
from jaxql.runner.plan import Plan
from jaxql.runner.progress import Progress
from jaxql.runner.tensorboard import TensorBoard
from jaxql.storage import config_file, results, searches, studies, verification
from jaxql.storage.run_directory import RunDirectory, reserve_default_path
from jaxql.storage.sources import load_single_result

if TYPE_CHECKING:
    from jaxql.tuning.outcome import Tuning

type AgentArgument = str | Agent | type[Agent] | None
type PathArgument = str | os.PathLike
# A list for several environments. In a distributed job, None for all processes but one.
type JobOutput = Result | Sequence[Result | None] | None


@overload
def train(  # type: ignore[overload-overlap]
    agent: AgentArgument, env: list, *, distributed: Literal[False] = False, **options: Any
) -> list[Result]: ...
@overload
def train(
    agent: AgentArgument = None,
    env: object = None,
    *,
    distributed: Literal[False] = False,
    **options: Any,
) -> Result: ...
@overload
def train(
    agent: AgentArgument = None, env: object = None, *, distributed: bool, **options: Any
) -> JobOutput: ...
def train(
    agent: AgentArgument = None,
    env: object = None,
    *,
    seeds: int | str | Sequence[int] | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    preset: str | None = None,
    sweep: Mapping[str, object] | None = None,
    variants: Mapping[str, Mapping[str, object]] | None = None,
    env_params: Mapping[str, object] | None = None,
    eval_episodes: int | None = None,
    eval_points: int | None = None,
    config: PathArgument | None = None,
    start: Result | PathArgument | None = None,
    out: PathArgument | bool | None = None,
    device: str | None = None,
    width: int | None = None,
    executor: Executor | None = None,
    distributed: bool = False,
    num_processes: int | None = None,
    process_id: int | None = None,
    progress: bool | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    tensorboard: PathArgument | None = None,
    **settings: object,
) -> JobOutput:
    """Train many seeds of an agent. Returns a `Result`, or one for each of a list of environments.

    Args:
        agent: "dqn", "pqn", "tabular" or a subclass, on the environment's preset; or an agent
            object, with its own hyperparameters.
        env: a name, an environment, a class or function that makes one, or a list of those.
        seeds: a count from 0, a range or a list; 32 by default.
        steps: the budget of each run, rounded up to whole rounds. Or give `episodes`.
        preset: the name of a preset other than the environment's default.
        sweep: lists of values by hyperparameter, or by "env.NAME". Every combination is trained.
        variants: changes to the hyperparameters, by a name of your choice. Each is trained.
        env_params: environment parameters to change.
        eval_episodes: the greedy episodes in each final return; 32 in most presets.
        eval_points: greedy evaluations during training, the final one included; 5 by default.
        config: a config file, or a run directory, that supplies the arguments not given here.
        start: a finished result or run directory for a warm start from its final parameters.
        out: a new directory to save into, or True for one under `runs/`. By default, none.
        device: "cpu" or "gpu"; by default a GPU, if there is one and it suits the job.
        width: the runs in one `vmap`; by default chosen by a fixed rule.
        executor: a `concurrent.futures.Executor` to send the batches to.
        distributed: share `out` with the other processes of a SLURM or MPI job, or with those of
            `num_processes` and `process_id`. All but the last to finish return None.
        progress: whether to print the configuration and a bar; by default, a bar if interactive.
        on_progress: called with a `Progress` between chunks, in the calling thread.
        tensorboard: a directory to log to.
        **settings: hyperparameters to change, such as `learning_rate=1e-3`.

    Raises:
        JaxqlError: for invalid input, before anything is trained or written.
    """
    rank = cluster.get_process_rank(distributed, num_processes, process_id)
    options = JobOptions(device, executor, rank)
    if distributed and out in (None, True, False):
        raise JaxqlError("--distributed needs --out, a directory that every process can reach")
    display = _make_display(progress, on_progress, tensorboard)
    explicit_request = Request(
        agent,
        env,
        preset=preset,
        seeds=seeds,
        steps=steps,
        episodes=episodes,
        eval_episodes=eval_episodes,
        eval_points=eval_points,
        width=width,
        settings=settings,
        env_params=parse_table("env_params", env_params),
        sweep=parse_table("sweep", sweep),
        variants=parse_table("variants", variants),
    )
    request, previous_result = _complete_request(explicit_request, config, start)
    display.is_study, plans = isinstance(request.env, list), []
    for env_request in request.split_by_env():
        experiment, params = resolve_request(env_request, with_probe=out not in (None, False)), None
        if previous_result is not None:
            params = warm_start.select_initial_params(experiment, previous_result)
            experiment = warm_start.link_experiment(experiment, previous_result, explicit_request)
        plan = Plan(experiment, device, process_count=rank.process_count, initial_params=params)
        plans.append(plan)
    jobs = _create_jobs(plans, out, display.is_study, distributed)
    outputs = [session.run_displayed_job(job, options, display) for job in jobs]
    return outputs if display.is_study else outputs[0]


def _make_display(
    progress: bool | None,
    on_progress: Callable[[Progress], None] | None,
    tensorboard: PathArgument | None,
) -> session.Display:
    logger = None if tensorboard is None else TensorBoard(tensorboard)
    return session.Display(progress, on_progress, logger)


def _complete_request(
    explicit_request: Request, config: PathArgument | None, start: Result | PathArgument | None
) -> tuple[Request, Result | None]:
    """Fill in the request from `config` and `start`. Also returns the result to warm-start from."""
    request, saved_start = explicit_request, None
    if config is not None:
        has_env = explicit_request.env is not None
        saved_request, saved_start = config_file.read_config(Path(config).expanduser(), has_env)
        request = explicit_request.fill_from(saved_request)
    if start is not None:
        previous_result = load_single_result(start)
        return warm_start.complete_request(request, previous_result), previous_result
    # Repeating a warm start repeats its schedule too.
    explicit_request.schedule_offset = request.schedule_offset
    return request, None if saved_start is None else load_single_result(saved_start)


def _create_jobs(
    plans: list[Plan], out: PathArgument | bool | None, is_study: bool, is_distributed: bool
) -> list[Job]:
    if out is None or out is False:
        return list(map(Job, plans))
    env_names = [plan.experiment.env for plan in plans]
    if out is True:
        out = reserve_default_path(plans[0].experiment.agent, "study" if is_study else env_names[0])
    path = Path(out).expanduser()
    if not is_study:
        return [Job.create(plans[0], path, may_exist=is_distributed)]
    run_paths = studies.create_study(path, env_names, may_exist=is_distributed)
    return [Job.create(x, y, may_exist=True) for x, y in zip(plans, run_paths, strict=True)]


def resume(
    path: PathArgument,
    *,
    agent: Agent | None = None,
    env: object = None,
    device: str | None = None,
    executor: Executor | None = None,
    distributed: bool = False,
    num_processes: int | None = None,
    process_id: int | None = None,
    progress: bool | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    tensorboard: PathArgument | None = None,
) -> JobOutput | Tuning:
    """Finish an interrupted run, study or search. Pass any custom `agent` or `env` again."""
    rank = cluster.get_process_rank(distributed, num_processes, process_id)
    options = JobOptions(device, executor, rank)
    display = _make_display(progress, on_progress, tensorboard)
    if searches.is_search(path):
        from jaxql.tuning import search

        return search.resume(Path(path).expanduser(), agent, env, options, display)
    display.is_study = studies.is_study(path)
    outputs = []
    for directory, directory_env in _open_with_envs(path, env):
        if directory_env is None and not (
            directory.is_finished or directory.experiment.has_custom_env
        ):
            directory_env = directory.experiment.env  # verify it too, as it may have been patched
        experiment = verification.attach_code(directory.experiment, agent, directory_env)
        outputs.append(_finish_job(directory, experiment, options, display))
    return outputs if display.is_study else outputs[0]


def _finish_job(
    directory: RunDirectory, experiment: Experiment, options: JobOptions, display: session.Display
) -> Result | None:
    if directory.is_finished:
        return results.read_result(directory, experiment)
    plan = Plan(
        experiment,
        options.device,
        saved_widths=directory.manifest.widths,
        initial_params=directory.read_initial_params(),
    )
    return session.run_displayed_job(Job(plan, directory), options, display)


def load(
    path: PathArgument, *, agent: Agent | None = None, env: object = None
) -> Result | list[Result]:
    """Open a finished run directory, or those of a study. No code that it names is imported.

    To use the policies of a run with a custom `agent` or `env`, pass those again.
    """
    outputs = [
        results.read_result(x, verification.attach_code(x.experiment, agent, directory_env))
        for x, directory_env in _open_with_envs(path, env)
    ]
    return outputs if studies.is_study(path) else outputs[0]


def _open_with_envs(path: PathArgument, env: object) -> list[tuple[RunDirectory, object]]:
    """Return each run directory at `path`, with the element of `env` that belongs to it."""
    directories = studies.open_run_directories(path)
    envs = verification.assign_envs([directory.experiment for directory in directories], env)
    return list(zip(directories, envs, strict=True))


def rescore(
    result: Result | PathArgument,
    episodes: int = 100,
    *,
    env: object = None,
    env_params: Mapping[str, object] | None = None,
    device: str | None = None,
) -> Result:
    """Return the same runs, with final returns from new episodes. See `evaluate`."""
    result = load_single_result(result)
    episodes = parse_int("episodes", episodes, 1, MAX_EPISODES)
    experiment = result.experiment.replace(eval_episodes=episodes)
    if env is not None:
        experiment, match = verification.compare_env(experiment, env)
        if match is Match.DIFFERENT:
            session.logger.warning(
                "note: this environment has changed from the one that the run trained on"
            )
            env_name = f"{experiment.env_factory.name} (changed)"
            experiment = experiment.replace(env=env_name, has_custom_env=True, env_fingerprint=None)
    if overrides := experiment.env_factory.parse_params(parse_table("env_params", env_params)):
        varied_names = set(experiment.sweep).union(*experiment.named_variants.values())
        for name in overrides:
            if ENV_PREFIX + name in varied_names:
                raise JaxqlError(
                    f"this run swept {name}, so each policy is evaluated on its own value"
                )
        env_params = experiment.env_params | overrides
        experiment = experiment.replace(env_params=env_params, env_fingerprint=None)
    return evaluation.rescore_result(result, experiment, device)


def evaluate(
    result: Result | PathArgument,
    episodes: int = 100,
    *,
    env: object = None,
    env_params: Mapping[str, object] | None = None,
    device: str | None = None,
) -> np.ndarray:
    """Return each run's mean greedy return over new episodes, perhaps in a changed environment."""
    return rescore(result, episodes, env=env, env_params=env_params, device=device).final_returns
