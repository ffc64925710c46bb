"""Evaluating trained policies again, on episodes that neither training nor its report has used."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxql.experiment.config import Experiment
from jaxql.experiment.result import Result
from jaxql.runner.dispatch import Dispatcher
from jaxql.runner.plan import Batch, Plan
from jaxql.runner.program import Stage
from jaxql.runner.signals import stop_on_signals
from jaxql.runner.worker import PolicyScores, Worker


def _evaluate_batch(worker: Worker, batch: Batch) -> Iterator[tuple[np.ndarray, PolicyScores]]:
    yield batch.runs, worker.evaluate_batch(batch.index)


def rescore_result(result: Result, experiment: Experiment, device: str | None) -> Result:
    """Return `result` with the final returns that its policies get in `experiment`."""
    plan = Plan(
        experiment.replace(width=None, start=None), device, initial_params=result.parameters
    )
    scores = result.scores._replace(
        final_returns=result.final_returns.copy(),
        cut_episodes=result.cut_episodes.copy(),
        diverged=result.diverged.copy(),
    )
    with stop_on_signals("nothing was changed") as stop_event:
        dispatcher = Dispatcher(plan, plan.batches, stop_event, device=device)
        dispatcher.compile_stages([Stage.EVALUATE])
        for runs, batch_scores in dispatcher.map_batches(_evaluate_batch):
            scores.final_returns[runs] = batch_scores.mean_returns
            scores.cut_episodes[runs] = batch_scores.cut_episodes
            scores.diverged[runs] |= batch_scores.diverged
    return dataclasses.replace(result, experiment=experiment, scores=scores)
