"""Workers that run a `LocalWorker` in another process: a subprocess, or any of an executor's."""

import concurrent.futures
import os
import pickle
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import NamedTuple

from jaxql.errors import EnvError, JaxqlError, format_exception_line
from jaxql.experiment.fingerprint import Match
from jaxql.experiment.history import BatchProgress, BatchResult
from jaxql.runner import pickling
from jaxql.runner.plan import Plan
from jaxql.runner.signals import STOP_SIGNALS
from jaxql.runner.trainer import LocalWorker
from jaxql.runner.worker import JobCancelledError, PolicyScores, Worker
from jaxql.storage.checkpoints import Checkpoint

SLICE_SECONDS = 10.0  # of training in one task of an executor
POLL_INTERVAL = 0.1  # seconds
SUBPROCESS_SHUTDOWN_TIMEOUT = 10.0  # seconds in which a subprocess may finish its chunk
_SUBPROCESS_VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # or loky would replace a process that grows
}
_thread_state = threading.local()  # the worker of the latest job that this thread served


class SerializedPlan(NamedTuple):
    job_id: str
    data: bytes


def serialize_plan(plan: Plan, device: str | None) -> SerializedPlan:
    """Return what another process needs to rebuild `plan`."""
    try:
        data = pickling.serialize_object(
            (plan.experiment, device, plan.widths, plan.initial_params)
        )
    except Exception as error:
        raise JaxqlError(
            "the environment or agent cannot be sent to another process "
            f"({format_exception_line(error)}); pass a class or a function that makes it"
        ) from error
    return SerializedPlan(uuid.uuid4().hex, data)


def _deserialize_plan(serialized_plan: SerializedPlan) -> Plan:
    experiment, device, widths, initial_params = pickle.loads(serialized_plan.data)
    expected = experiment.env_fingerprint
    if expected and expected.compare(experiment.fingerprint_env(False)) is Match.DIFFERENT:
        raise JaxqlError(
            f"{experiment.env} computes something else in a worker process, which imports its "
            "modules again; pass values as env_params instead of patching a module, and restart "
            "Python after editing one"
        )
    plan = Plan(experiment, device, saved_widths=widths, initial_params=initial_params)
    if plan.widths != widths:
        raise JaxqlError(f"a worker has too little memory for width {max(widths)}; lower width")
    return plan


def _call_with_worker[T](
    serialized_plan: SerializedPlan, function: Callable[..., T], *args: object
) -> T:
    """In the other process: call `function(worker, *args)` with this thread's worker."""
    if getattr(_thread_state, "job_id", None) != serialized_plan.job_id:
        plan = _deserialize_plan(serialized_plan)
        _thread_state.worker = LocalWorker(plan, plan.devices[0])
        _thread_state.job_id = serialized_plan.job_id
    return function(_thread_state.worker, *args)


def _train_slice(
    worker: LocalWorker, batch_index: int, checkpoint: Checkpoint | None, seconds: float
) -> Checkpoint | BatchResult:
    worker.start_batch(batch_index, checkpoint)
    update = worker.advance(seconds)
    return update if isinstance(update, BatchResult) else worker.make_checkpoint()


def _init_subprocess(parent_pid: int, working_directory: str) -> None:
    """Leave signals to the parent, which saves a checkpoint first, and exit when it does."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    sys.path.insert(0, working_directory)  # where `module:factory` is imported from
    os.dup2(2, 1)  # keep what an environment prints out of the command's standard output

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(2 * POLL_INTERVAL)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _wait_for_result[T](future: Future[T], stop_event: threading.Event, timeout: float) -> T:
    """Return the result of `future`.

    Raises:
        JobCancelledError: `future` is still pending `timeout` seconds after `stop_event` is set.
    """
    while timeout > 0:
        if concurrent.futures.wait([future], timeout=POLL_INTERVAL).done:
            return future.result()
        if stop_event.is_set():
            timeout -= POLL_INTERVAL
    future.cancel()
    raise JobCancelledError


class SubprocessWorker(Worker):
    """For a host environment, which holds the GIL. The subprocess keeps the batch between calls."""

    def __init__(self, serialized_plan: SerializedPlan, stop_event: threading.Event) -> None:
        import loky

        self._serialized_plan, self._stop_event = serialized_plan, stop_event
        self._pool = loky.ProcessPoolExecutor(
            max_workers=1,
            initializer=_init_subprocess,
            initargs=(os.getpid(), os.getcwd()),
            env=_SUBPROCESS_VARIABLES,
        )

    def _call_method[T](self, method: Callable[..., T], *args: object) -> T:
        try:
            future = self._pool.submit(_call_with_worker, self._serialized_plan, method, *args)
            return _wait_for_result(future, self._stop_event, SUBPROCESS_SHUTDOWN_TIMEOUT)
        except concurrent.futures.BrokenExecutor as error:
            _, _, details = str(error).partition("exit codes of the workers are")
            exit_codes = details.partition("\n")[0].rstrip()
            raise EnvError(
                f"a worker process died while it ran the environment{exit_codes}"
            ) from error

    def start_batch(self, batch_index: int, checkpoint: Checkpoint | None) -> float:
        start_time = time.monotonic()
        self._call_method(LocalWorker.start_batch, batch_index, checkpoint)
        return time.monotonic() - start_time  # including the start of the subprocess

    def advance(self) -> BatchProgress | BatchResult:
        return self._call_method(LocalWorker.advance)

    def make_checkpoint(self) -> Checkpoint:
        return self._call_method(LocalWorker.make_checkpoint)

    def evaluate_batch(self, batch_index: int) -> PolicyScores:
        return self._call_method(LocalWorker.evaluate_batch, batch_index)

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


class ExecutorWorker(Worker):
    """An executor may send any task to any process, so each task carries a checkpoint."""

    def __init__(
        self, serialized_plan: SerializedPlan, stop_event: threading.Event, executor: Executor
    ) -> None:
        self._serialized_plan, self._stop_event = serialized_plan, stop_event
        self._executor = executor

    def _run_task[T](self, function: Callable[..., T], *args: object) -> T:
        future = self._executor.submit(_call_with_worker, self._serialized_plan, function, *args)
        return _wait_for_result(future, self._stop_event, POLL_INTERVAL)

    def start_batch(self, batch_index: int, checkpoint: Checkpoint | None) -> float:
        self._batch_index, self._checkpoint = batch_index, checkpoint
        return 0.0  # compilation is part of a slice

    def advance(self) -> BatchProgress | BatchResult:
        try:
            update = self._run_task(
                _train_slice, self._batch_index, self._checkpoint, SLICE_SECONDS
            )
        except JobCancelledError:
            if self._checkpoint is None:
                raise
            return self._checkpoint.progress  # so that the job saves the last complete slice
        if isinstance(update, BatchResult):
            return update
        self._checkpoint = update
        return update.progress

    def make_checkpoint(self) -> Checkpoint:
        assert self._checkpoint is not None
        return self._checkpoint

    def evaluate_batch(self, batch_index: int) -> PolicyScores:
        return self._run_task(LocalWorker.evaluate_batch, batch_index)
