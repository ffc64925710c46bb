"""Learning curves for callbacks: means over the seeds of each variant, as training reaches them."""

import collections
import math
from typing import NamedTuple

import numpy as np

from jaxql.experiment.config import Experiment
from jaxql.experiment.history import BatchProgress, History, divide_or_nan
from jaxql.formatting import format_assignments
from jaxql.runner.plan import Batch
from jaxql.storage.schema import Arrays

MAX_POINTS = 200  # in the series of one variant


class Point(NamedTuple):
    """Means over the seeds of one variant, at one point of training."""

    setting: str  # the variant's swept values; empty without a sweep
    env_steps: int  # of one run
    values: dict[str, float]  # "return" and the metrics, or "eval_return"


def _get_curve_values(history: History, index: int) -> tuple[np.ndarray, Arrays]:
    log, metrics = history.log, {name: x[:, index] for name, x in history.metrics.items()}
    returns = divide_or_nan(log.returns[:, index], log.episodes[:, index])
    return log.steps[:, : index + 1].sum(axis=1), {"return": returns, **metrics}


def _get_evaluation_values(history: History, index: int) -> tuple[np.ndarray, Arrays]:
    return history.eval_steps[:, index], {"eval_return": history.eval_returns[:, index]}


class SeriesTracker:
    """Reports each point of a variant once, when all its seeds have passed that point."""

    def __init__(self, experiment: Experiment, batches: list[Batch]) -> None:
        self._experiment = experiment
        self._batch_counts = collections.Counter(
            variant for batch in batches for variant in self._list_variants(batch)
        )
        self._progress: dict[int, dict[int, BatchProgress]] = {}  # by variant and batch index
        self._reported_points: dict[int, int] = collections.defaultdict(int)
        self._reported_evaluations: dict[int, int] = collections.defaultdict(int)

    def _list_variants(self, batch: Batch) -> list[int]:
        return np.unique(batch.runs // len(self._experiment.seeds)).tolist()

    def add(self, batch: Batch, progress: BatchProgress) -> list[Point]:
        """Return the points that `progress` completes."""
        points = []
        for variant in self._list_variants(batch):
            self._progress.setdefault(variant, {})[batch.index] = progress
            if len(self._progress[variant]) == self._batch_counts[variant]:
                points += self._take_new_points(variant, batch)
        return points

    def _take_new_points(self, variant: int, batch: Batch) -> list[Point]:
        batch_progress, program = list(self._progress[variant].values()), batch.program
        rounds_done = min(progress.rounds_done for progress in batch_progress)
        rounds_per_point = math.ceil(program.round_count / program.point_count)
        point_count = rounds_done // rounds_per_point
        if rounds_done == program.round_count:
            point_count = math.ceil(rounds_done / rounds_per_point)  # the last may be shorter
            del self._progress[variant]
        evaluation_count = min(x.history.eval_returns.shape[1] for x in batch_progress)
        stride = math.ceil(program.point_count / MAX_POINTS)
        samples = [
            [_get_curve_values(progress.history, index) for progress in batch_progress]
            for index in range(self._reported_points[variant], point_count)
            if (index + 1) % stride == 0
        ]
        samples += [
            [_get_evaluation_values(progress.history, index) for progress in batch_progress]
            for index in range(self._reported_evaluations[variant], evaluation_count)
        ]
        self._reported_points[variant] = point_count
        self._reported_evaluations[variant] = evaluation_count
        runs = np.concatenate([progress.runs for progress in batch_progress])
        is_in_variant = runs // len(self._experiment.seeds) == variant
        label = format_assignments(self._experiment.variants[variant])
        return [_make_point(label, batch_values, is_in_variant) for batch_values in samples]


def _make_point(
    label: str, batch_values: list[tuple[np.ndarray, Arrays]], is_selected: np.ndarray
) -> Point:
    """Average the steps and values of the selected runs, without NaN."""
    step_arrays, value_dicts = zip(*batch_values, strict=True)
    means = {}
    for name in value_dicts[0]:
        if all(name in values for values in value_dicts):
            column = np.concatenate([values[name] for values in value_dicts])[is_selected]
            if not np.isnan(column).all():
                means[name] = float(np.nanmean(column, dtype=float))
    return Point(label, int(np.concatenate(step_arrays)[is_selected].mean()), means)
