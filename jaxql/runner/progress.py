"""The progress of a job, summed over its workers."""

import collections
import dataclasses
import time

import numpy as np

from jaxql.experiment.config import Experiment
from jaxql.experiment.history import BatchProgress, BatchResult
from jaxql.runner.plan import Batch
from jaxql.runner.recovery import SavedWork
from jaxql.runner.series import Point, SeriesTracker


@dataclasses.dataclass(frozen=True)
class Progress:
    """What `on_progress` receives between chunks of training."""

    fraction: float  # of all the work, from 0 to 1
    runs_done: int
    runs: int
    env_steps: int  # over all runs
    steps_per_second: float
    seconds_left: float
    mean_return: float  # each started run's latest training return, averaged; NaN at first
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # and "eval_return"
    points: list[Point] = dataclasses.field(default_factory=list)  # that every seed has just passed


def _get_latest_values(curves: np.ndarray) -> np.ndarray:
    """Return the last value other than NaN in each row of `curves` that has one."""
    curves = curves[~np.isnan(curves).all(axis=1)]
    if not curves.size:
        return np.zeros(0)
    steps_from_end = np.isnan(curves[:, ::-1]).argmin(axis=1)
    return curves[np.arange(len(curves)), -1 - steps_from_end]


class _Totals:
    """Sums over batches. Adding a batch replaces its previous contribution in constant time."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = collections.defaultdict(float)
        self._contributions: dict[int, dict[str, float]] = {}

    def update(self, batch_index: int, values: dict[str, float], is_final: bool) -> None:
        previous_values = self._contributions.pop(batch_index, {})
        for name, value in values.items():
            self.sums[name] += value - previous_values.get(name, 0)
        if not is_final:
            self._contributions[batch_index] = values


class ProgressTracker:
    """Turns the updates of batches into `Progress`. Saved work does not count towards the rates."""

    def __init__(
        self, experiment: Experiment, batches: list[Batch], saved: SavedWork, reports_points: bool
    ) -> None:
        self._run_count = sum(len(batch.runs) for batch in batches)
        self._batch_by_first_run = {int(batch.runs[0]): batch for batch in batches}
        self._series = SeriesTracker(experiment, batches) if reports_points else None
        self._work, self._value_sums, self._value_counts = _Totals(), _Totals(), _Totals()
        pending_indices = {batch.index for batch in saved.pending_batches}
        for result in saved.finished_batches:
            batch = self._batch_by_first_run.get(int(result.runs[0]))
            if batch and batch.index not in pending_indices and len(batch.runs) == len(result.runs):
                self._record_update(result)
        # Those results may have another width, so count the finished runs directly.
        finished_count = self._run_count - sum(len(x.runs) for x in saved.pending_batches)
        self._work.sums.update(runs=finished_count, finished_runs=finished_count)
        for progress in saved.progress.values():
            self._record_update(progress)
        self._start_time, self._saved_work = time.monotonic(), self._work.sums.copy()

    def _record_update(self, update: BatchProgress | BatchResult) -> list[Point]:
        batch, history = self._batch_by_first_run[int(update.runs[0])], update.history
        round_count, is_final = batch.program.round_count, isinstance(update, BatchResult)
        rounds_done = update.rounds_done if isinstance(update, BatchProgress) else round_count
        work = {
            "runs": len(batch.runs) * rounds_done / round_count,
            "finished_runs": len(batch.runs) if is_final else 0,
            "steps": int(history.log.steps.sum(dtype=np.int64)),
        }
        self._work.update(batch.index, work, is_final)
        curves = {"return": history.log.mean_returns, "eval_return": history.eval_returns}
        latest = {name: _get_latest_values(x) for name, x in (curves | history.metrics).items()}
        with np.errstate(invalid="ignore"):  # a diverged run can have infinite metrics
            sums = {name: float(values.sum(dtype=float)) for name, values in latest.items()}
        self._value_sums.update(batch.index, sums, is_final)
        self._value_counts.update(batch.index, {k: len(x) for k, x in latest.items()}, is_final)
        if self._series is None:
            return []
        return self._series.add(batch, BatchProgress(batch.runs, rounds_done, history))

    def add(self, update: BatchProgress | BatchResult) -> Progress:
        points, work = self._record_update(update), self._work.sums
        seconds = max(time.monotonic() - self._start_time, 1e-6)
        runs_per_second = (work["runs"] - self._saved_work["runs"]) / seconds
        means = {
            name: self._value_sums.sums[name] / count
            for name, count in self._value_counts.sums.items()
            if count
        }
        is_finished = work["finished_runs"] == self._run_count
        return Progress(
            fraction=1.0 if is_finished else work["runs"] / self._run_count,
            runs_done=int(work["finished_runs"]),
            runs=self._run_count,
            env_steps=int(work["steps"]),
            steps_per_second=(work["steps"] - self._saved_work["steps"]) / seconds,
            seconds_left=max(0.0, self._run_count - work["runs"]) / max(runs_per_second, 1e-9),
            mean_return=means.pop("return", float("nan")),
            metrics=means,
            points=points,
        )
