"""`StageScorer`: the objective of a search, computed by training or replayed from its directory."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxql.errors import JaxqlError
from jaxql.experiment.config import Experiment
from jaxql.experiment.result import Result
from jaxql.parsing import parse_seeds
from jaxql.storage import searches
from jaxql.storage.searches import Configuration, EnvScores, Stage
from jaxql.tuning.jobs import SearchJobRunner

EVAL_POINTS = 4
# The weight of the mean over all evaluations, against the final return. It breaks ties between
# trials that reach the maximum return, in favour of the faster learner.
LEARNING_SPEED_WEIGHT = 0.2


class _Normalization(NamedTuple):
    """Makes scores comparable across environments. Both fields have shape `[envs, 1, 1]`."""

    offset: np.ndarray
    scale: np.ndarray


def _stack_scores(stage: Stage) -> np.ndarray:
    """Return the scores of `stage` with shape `[envs, trials, seeds]`."""
    return np.stack([env_scores.scores for env_scores in stage.env_scores])


def _fit_normalization(stage: Stage) -> _Normalization:
    """Map the best score of `stage` to 1, and a random policy (or the mean, if lower) to 0."""
    scores = _stack_scores(stage)
    random_returns = [env_scores.random_return for env_scores in stage.env_scores]
    offset = np.fmin(random_returns, np.nanmean(scores, axis=(1, 2)))
    scale = np.nanmax(scores, axis=(1, 2)) - offset
    scale = np.where(scale > 0, scale, np.maximum(abs(offset), 1))
    return _Normalization(offset[:, None, None], scale[:, None, None])


def _compute_run_scores(result: Result, random_return: float) -> np.ndarray:
    """Return the score of each run. A diverged run gets the lowest, at most `random_return`."""
    weight = LEARNING_SPEED_WEIGHT
    scores = (1 - weight) * result.final_returns + weight * result.eval_returns.mean(axis=1)
    return np.where(result.diverged, min(scores.min(), random_return), scores)


def _set_variants(experiment: Experiment, trials: dict[int, Configuration]) -> Experiment:
    """Return `experiment` with a variant for each of `trials`, named by the trial's index."""
    return experiment.replace(named_variants={str(index): x for index, x in trials.items()})


def _select_valid_trials(
    experiment: Experiment, trials: list[Configuration]
) -> dict[int, Configuration]:
    """Return, by index, the trials whose hyperparameters the agent accepts on this environment."""
    valid_trials = dict(enumerate(trials))
    experiment = _set_variants(experiment, valid_trials)
    for index in range(len(trials)):
        try:
            experiment.build_run(index)
        except JaxqlError:
            del valid_trials[index]
    return valid_trials


class StageScorer:
    """Scores the stages of a search in order, and saves each in the search directory `path`.

    A search is determined by its seed and its scores. So an interrupted search resumes by starting
    again, with the saved scores in place of training.
    """

    def __init__(
        self, experiments: list[Experiment], runner: SearchJobRunner, path: Path | None
    ) -> None:
        self._experiments = experiments
        self._runner = runner
        self._path = path
        self._saved_stages = searches.read_stages(path) if path else []
        self._stage_index = 0
        self._normalization: _Normalization | None = None

    def score_stage(self, trials: list[Configuration], seeds: list[int]) -> np.ndarray:
        """Return scores with shape `[trials, seeds]`, which are NaN for an invalid trial.

        With several environments, a score is the mean of their normalized scores.
        """
        if self._stage_index < len(self._saved_stages):
            stage = self._replay_stage(trials)
        else:
            stage = self._train_stage(trials, seeds)
        self._stage_index += 1
        if len(stage.env_scores) == 1:
            return stage.env_scores[0].scores
        if self._normalization is None:  # fixed by the first stage, so that stages are comparable
            self._normalization = _fit_normalization(stage)
        offset, scale = self._normalization
        return ((_stack_scores(stage) - offset) / scale).mean(axis=0)

    def _replay_stage(self, trials: list[Configuration]) -> Stage:
        stage = self._saved_stages[self._stage_index]
        if stage.trials != trials:
            raise JaxqlError(
                f"this version of Optuna proposes different trials from those in {self._path}; "
                "start the search again"
            )
        self._runner.completed_run_count += sum(x.run_count for x in stage.env_scores)
        return stage

    def _train_stage(self, trials: list[Configuration], seeds: list[int]) -> Stage:
        env_indices = range(len(self._experiments))
        stage = Stage(trials, [self._train_on_env(index, trials, seeds) for index in env_indices])
        if self._path:
            searches.add_stage(self._path, stage)
        return stage

    def _train_on_env(
        self, env_index: int, trials: list[Configuration], seeds: list[int]
    ) -> EnvScores:
        experiment = self._experiments[env_index]
        experiment = experiment.replace(seeds=parse_seeds(seeds), eval_points=EVAL_POINTS)
        scores = np.full((len(trials), len(seeds)), np.nan)
        valid_trials = _select_valid_trials(experiment, trials)
        if not valid_trials:
            return EnvScores(scores, random_return=0.0, run_count=0)
        experiment = _set_variants(experiment, valid_trials)
        path = self._path and searches.get_stage_path(self._path, self._stage_index, env_index)
        result = self._runner.train_experiment(experiment, path, label="searching")
        random_return = float(result.random_returns.mean())
        run_scores = _compute_run_scores(result, random_return)
        scores[list(valid_trials)] = run_scores.reshape(len(valid_trials), len(seeds))
        return EnvScores(scores, random_return, run_count=experiment.num_runs)
