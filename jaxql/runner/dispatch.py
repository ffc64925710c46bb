"""Dispatching batches to workers, each of which is driven by a thread.

Compiled code releases the GIL, so threads keep every core or GPU busy. They need no setup, and
work after JAX has started.
"""

import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from jaxql.runner import hardware, remote
from jaxql.runner.plan import Batch, Plan
from jaxql.runner.program import Stage
from jaxql.runner.trainer import LocalWorker
from jaxql.runner.worker import JobCancelledError, Worker

MAX_EXECUTOR_BATCHES = 256  # in flight at once


class Dispatcher:
    """Runs `batches` of a plan on the kind of worker that the plan and `executor` call for."""

    def __init__(
        self,
        plan: Plan,
        batches: list[Batch],
        stop_event: threading.Event,
        executor: Executor | None = None,
        device: str | None = None,
    ) -> None:
        self._plan, self._batches, self._stop_event = plan, batches, stop_event
        self._executor = executor
        worker_limit = MAX_EXECUTOR_BATCHES if executor else len(plan.devices)
        self._worker_count = min(worker_limit, len(batches))
        is_remote = executor is not None or plan.is_on_host
        self._serialized_plan = remote.serialize_plan(plan, device) if is_remote else None

    def _create_worker(self, worker_index: int) -> Worker:
        if self._serialized_plan is None:
            return LocalWorker(self._plan, self._plan.devices[worker_index])
        if self._executor is None:
            return remote.SubprocessWorker(self._serialized_plan, self._stop_event)
        return remote.ExecutorWorker(self._serialized_plan, self._stop_event, self._executor)

    def compile_stages(
        self, stages: Iterable[Stage], on_lowered: Callable[[], None] | None = None
    ) -> None:
        """Compile for local workers; remote ones compile for themselves.

        Python lowers one program at a time, while XLA compiles on every core. `on_lowered` is
        started in a thread once Python is idle.
        """
        is_local = self._serialized_plan is None
        programs = dict.fromkeys((x.program, x.width) for x in self._batches if is_local)
        pool = ThreadPoolExecutor(max(len(Stage), hardware.count_cores()))
        try:
            pending = {
                pool.submit(program.lower_stage(stage, width, device))
                for program, width in programs
                for stage in stages
                for device in set(self._plan.devices[: self._worker_count])
                if not self._stop_event.is_set()
            }
            if on_lowered:
                threading.Thread(target=on_lowered).start()
            while pending and not self._stop_event.is_set():
                done, pending = concurrent.futures.wait(pending, timeout=remote.POLL_INTERVAL)
                for future in done:
                    future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def map_batches[T](self, process_batch: Callable[[Worker, Batch], Iterator[T]]) -> Generator[T]:
        """Call `process_batch` for each batch, and yield its items in the calling thread.

        Closing the generator, or an error in any worker, sets the stop event.

        Raises:
            JobCancelledError: the stop event was set by a signal.
        """
        # In both queues, None marks the end for one worker.
        pending_batches: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        items: queue.SimpleQueue[T | None] = queue.SimpleQueue()
        for batch in (*self._batches, *[None] * self._worker_count):
            pending_batches.put(batch)

        def drive_worker(worker_index: int) -> None:
            try:
                with contextlib.closing(self._create_worker(worker_index)) as worker:
                    while not self._stop_event.is_set() and (batch := pending_batches.get()):
                        for item in process_batch(worker, batch):
                            items.put(item)
            except JobCancelledError:
                pass
            except BaseException:
                self._stop_event.set()
                raise
            finally:
                items.put(None)

        with ThreadPoolExecutor(max(1, self._worker_count)) as pool:
            futures = [pool.submit(drive_worker, index) for index in range(self._worker_count)]
            try:
                for _ in futures:
                    while (item := items.get()) is not None:
                        yield item
            except BaseException:
                self._stop_event.set()
                raise
        for future in futures:
            future.result()
        if self._stop_event.is_set():
            raise JobCancelledError
