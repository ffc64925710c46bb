"""What runs record while they train. Every array has one row for each run."""

from typing import NamedTuple

import numpy as np

from jaxql.storage.schema import Arrays


class Log(NamedTuple):
    """Totals over each curve point. Arrays have shape `[runs, points]`."""

    steps: np.ndarray
    episodes: np.ndarray  # that ended
    returns: np.ndarray  # the sum over those episodes
    updates: np.ndarray
    lengths: np.ndarray  # the sum over those episodes

    @property
    def mean_returns(self) -> np.ndarray:
        """NaN for a point in which no episode ended."""
        return divide_or_nan(self.returns, self.episodes)


class History(NamedTuple):
    """The learning curves. Workers, checkpoints, progress reports and results all hold this."""

    log: Log
    metrics: Arrays  # `[runs, points]`: means over each curve point
    eval_steps: np.ndarray  # `[runs, evaluations]`
    eval_returns: np.ndarray  # `[runs, evaluations]`


class Scores(NamedTuple):
    """Measurements of the final policy."""

    final_returns: np.ndarray  # the greedy policy's mean return on new episodes
    diverged: np.ndarray  # whether a parameter or a Q-value is NaN or infinite
    cut_episodes: np.ndarray  # how many of those episodes reached jaxql's default time limit
    random_returns: np.ndarray  # the mean return of a uniformly random policy
    reward_range: np.ndarray  # `[runs, 2]`: the minimum and maximum training reward, including 0


class BatchProgress(NamedTuple):
    """The history of a batch after `rounds_done` rounds."""

    runs: np.ndarray  # their indices in the experiment
    rounds_done: int
    history: History


class BatchResult(NamedTuple):
    """A finished batch."""

    runs: np.ndarray
    history: History
    scores: Scores
    params: Arrays


def divide_or_nan(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Return `total / count`, with NaN where `count` is 0."""
    return np.where(count > 0, total / np.maximum(count, 1), np.nan)
