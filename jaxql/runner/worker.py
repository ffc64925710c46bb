"""`Worker`: the interface through which a job trains and evaluates batches, wherever they run."""

import abc
from typing import NamedTuple

import numpy as np

from jaxql.experiment.history import BatchProgress, BatchResult
from jaxql.storage.checkpoints import Checkpoint


class JobCancelledError(Exception):
    """The job was stopped before this work finished."""


class PolicyScores(NamedTuple):
    """The outcome of evaluating a batch. Each array has shape `[runs]`."""

    mean_returns: np.ndarray
    cut_episodes: np.ndarray
    diverged: np.ndarray


class Worker(abc.ABC):
    """Trains one batch at a time: call `start_batch`, then `advance` until it returns a result."""

    @abc.abstractmethod
    def start_batch(self, batch_index: int, checkpoint: Checkpoint | None) -> float:
        """Initialize or restore a batch, and return the seconds that it spent compiling."""

    @abc.abstractmethod
    def advance(self) -> BatchProgress | BatchResult:
        """Train for a short time. After the last round, evaluate and return the result."""

    @abc.abstractmethod
    def make_checkpoint(self) -> Checkpoint:
        """Return the state after the latest `advance` that returned a `BatchProgress`."""

    @abc.abstractmethod
    def evaluate_batch(self, batch_index: int) -> PolicyScores:
        """Evaluate the plan's initial parameters on episodes that training has not used."""

    def close(self) -> None:
        """Release the worker's resources."""
        return None
