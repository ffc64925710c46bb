"""A job from start to end: train the batches that remain, and merge them into a result."""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple, Self

from jaxql.errors import EnvError
from jaxql.experiment.history import BatchProgress, BatchResult
from jaxql.experiment.result import Result, merge_batches
from jaxql.runner import hardware
from jaxql.runner.cluster import ProcessRank
from jaxql.runner.dispatch import Dispatcher
from jaxql.runner.plan import Batch, Plan
from jaxql.runner.program import Stage
from jaxql.runner.progress import Progress, ProgressTracker
from jaxql.runner.recovery import SavedWork, find_saved_work, mark_finished_runs
from jaxql.runner.signals import stop_on_signals
from jaxql.runner.worker import Worker
from jaxql.storage import checkpoints, locks, results
from jaxql.storage.run_directory import RunDirectory

CHECKPOINT_SECONDS = 30.0


@dataclasses.dataclass
class JobOptions:
    """How a job is run. None of it changes a result."""

    device: str | None = None
    executor: Executor | None = None
    rank: ProcessRank = dataclasses.field(default_factory=ProcessRank)
    callbacks: Sequence[Callable[[Progress], None]] = ()
    reports_points: bool = False  # whether to compute `Progress.points`
    start_time: float = dataclasses.field(default_factory=time.monotonic)
    preload: Callable[[], None] | None = None  # called in a thread, while XLA compiles


class Job(NamedTuple):
    plan: Plan
    directory: RunDirectory | None = None

    @classmethod
    def create(cls, plan: Plan, path: Path | None, may_exist: bool = False) -> Self:
        """Create the run directory at `path`, if any. An existing one imposes its widths."""
        if path is None:
            return cls(plan)
        directory = RunDirectory.create(
            path,
            plan.experiment,
            widths=plan.widths,
            device=hardware.describe_devices(plan.devices),
            initial_params=plan.initial_params,
            may_exist=may_exist,
        )
        if directory.manifest.widths != plan.widths:
            plan = Plan(
                plan.experiment,
                plan.platform,
                saved_widths=directory.manifest.widths,
                initial_params=plan.initial_params,
            )
        return cls(plan, directory)


def run_job(job: Job, options: JobOptions) -> Result | None:
    """Train this process's batches, and return the result of the whole experiment.

    In a distributed job only one process returns the result, and the others return None.

    Raises:
        Interrupted: a signal stopped the job, after its batches were checkpointed.
    """
    (plan, directory), rank = job, options.rank
    batches = plan.batches[rank.process_id :: rank.process_count]
    if directory is None:
        with stop_on_signals("nothing was saved") as stop_event:
            finished_batches, seconds = _train_batches(job, batches, options, stop_event)
        return _make_result(job, finished_batches, seconds, options)

    remedy = f"continue with: {directory.resume_command}"
    with (
        stop_on_signals(remedy) as stop_event,
        locks.lock_rank(directory.path, rank.process_id, rank.process_count),
        _add_error_note(f"what was saved is safe; {remedy}"),
    ):
        directory.record_attempt(plan.experiment, hardware.describe_devices(plan.devices))
        if directory.is_finished:
            is_only_process = rank.process_count == 1
            return results.read_result(directory, plan.experiment) if is_only_process else None
        finished_batches, seconds = _train_batches(job, batches, options, stop_event)
        with directory.lock_manifest():
            if rank.process_count > 1:
                finished_batches = checkpoints.read_batches(directory.path, plan.experiment)
                is_complete = mark_finished_runs(plan.experiment.num_runs, finished_batches).all()
                if directory.is_finished or not is_complete:
                    return None
            return _make_result(job, finished_batches, seconds, options)


def _train_batches(
    job: Job, batches: list[Batch], options: JobOptions, stop_event: threading.Event
) -> tuple[list[BatchResult], dict[str, float]]:
    """Return every finished batch, and the seconds spent on compiling and on training."""
    plan, directory = job
    saved = SavedWork(batches)
    if directory:
        saved = find_saved_work(directory.path, plan.experiment, batches)
    dispatcher = Dispatcher(
        plan, saved.pending_batches, stop_event, options.executor, options.device
    )
    start_time = time.monotonic()
    dispatcher.compile_stages(Stage, options.preload)
    compile_seconds = time.monotonic() - start_time
    worker_compile_seconds: dict[Worker, float] = collections.defaultdict(float)

    def process_batch(worker: Worker, batch: Batch) -> Iterator[BatchProgress | BatchResult]:
        checkpoint = None
        if path := saved.checkpoint_paths.get(batch.index):
            checkpoint = checkpoints.read_checkpoint(path, plan.experiment).select_runs(batch.runs)
        worker_compile_seconds[worker] += worker.start_batch(batch.index, checkpoint)
        del checkpoint  # it can take gigabytes
        yield from _advance_batch(worker, directory, stop_event)

    finished_batches = list(saved.finished_batches)
    tracker = ProgressTracker(plan.experiment, batches, saved, options.reports_points)
    with contextlib.closing(dispatcher.map_batches(process_batch)) as updates:
        for update in updates:
            if isinstance(update, BatchResult):
                finished_batches.append(update)
            progress = tracker.add(update)
            for callback in options.callbacks:
                callback(progress)
    compile_seconds += max(worker_compile_seconds.values(), default=0)
    train_seconds = time.monotonic() - start_time - compile_seconds
    return finished_batches, {"compile": compile_seconds, "train": train_seconds}


def _advance_batch(
    worker: Worker, directory: RunDirectory | None, stop_event: threading.Event
) -> Iterator[BatchProgress | BatchResult]:
    """Advance the worker's batch until it finishes or the job stops, and save it on the way."""
    checkpoint_deadline = time.monotonic() + CHECKPOINT_SECONDS
    while isinstance(update := worker.advance(), BatchProgress):
        yield update
        is_stopping, now = stop_event.is_set(), time.monotonic()
        if directory and (is_stopping or now > checkpoint_deadline):
            checkpoints.write_checkpoint(directory.path, worker.make_checkpoint())
            # A slow checkpoint is written less often, so that writing stays a small fraction.
            write_seconds = time.monotonic() - now
            checkpoint_deadline = time.monotonic() + CHECKPOINT_SECONDS * max(1, write_seconds)
        if is_stopping:
            return
    if directory:
        checkpoints.write_batch(directory.path, update)
    yield update


def _make_result(
    job: Job, batches: list[BatchResult], seconds: dict[str, float], options: JobOptions
) -> Result:
    """Merge `batches`, and write the result to the job's directory if it has one."""
    result = merge_batches(job.plan.experiment, batches)
    if job.directory:
        result.path = job.directory.path
        results.write_result(result.path, result)
    result.seconds = seconds | {"total": time.monotonic() - options.start_time}
    if job.directory:
        job.directory.mark_finished(result.seconds)
    return result


@contextlib.contextmanager
def _add_error_note(note: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EnvError) as error:
        error.add_note(note)
        raise
