"""`Result`: the final returns, learning curves, metrics and policies of an experiment."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxql.errors import JaxqlError
from jaxql.experiment.config import Experiment, Settings
from jaxql.experiment.history import BatchResult, History, Log, Scores
from jaxql.experiment.policy import Policy
from jaxql.experiment.run import Run
from jaxql.parsing import parse_int
from jaxql.storage.schema import Arrays, unflatten_params


@dataclasses.dataclass(repr=False, eq=False)
class Result:
    """Arrays have one row for each run, ordered by variant and then by seed."""

    experiment: Experiment
    history: History
    scores: Scores
    parameters: list[Arrays]  # for each variant, arrays with one row for each seed
    seconds: dict[str, float]
    path: Path | None = None

    def __getstate__(self) -> dict[str, object]:
        """Pickle the fields without the cached properties, which hold compiled code."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def seeds(self) -> np.ndarray:
        return np.tile(self.experiment.seeds, len(self.experiment.variants))

    @property
    def settings(self) -> list[Settings]:
        """The swept values of each run."""
        return [variant for variant in self.experiment.variants for _ in self.experiment.seeds]

    @property
    def final_returns(self) -> np.ndarray:
        return self.scores.final_returns

    @property
    def diverged(self) -> np.ndarray:
        return self.scores.diverged

    @property
    def cut_episodes(self) -> np.ndarray:
        return self.scores.cut_episodes

    @property
    def random_returns(self) -> np.ndarray:
        return self.scores.random_returns

    @property
    def log(self) -> Log:
        return self.history.log

    @property
    def metrics(self) -> Arrays:
        return self.history.metrics

    @property
    def eval_steps(self) -> np.ndarray:
        return self.history.eval_steps

    @property
    def eval_returns(self) -> np.ndarray:
        return self.history.eval_returns

    @property
    def env_steps(self) -> float:
        """The mean number of training steps in a run."""
        return float(self.log.steps.sum(axis=1, dtype=np.int64).mean())

    @property
    def updates(self) -> float:
        """The mean number of updates in a run."""
        return float(self.log.updates.sum(axis=1, dtype=np.int64).mean())

    @functools.cached_property
    def curve_steps(self) -> np.ndarray:
        """`[runs, points]`: the step count at the end of each curve point."""
        return self.log.steps.cumsum(axis=1, dtype=np.int64)

    @functools.cached_property
    def curve_returns(self) -> np.ndarray:
        """`[runs, points]`: the mean return of the training episodes that ended; NaN for none."""
        return self.log.mean_returns

    @property
    def episode_returns(self) -> np.ndarray:
        """`[runs, episodes]`: the return of each training episode."""
        if self.experiment.episodes is None:
            raise JaxqlError("episode_returns needs a budget in episodes; see curve_returns")
        return self.curve_returns

    def to_records(self) -> list[dict[str, Any]]:
        """Return one dict of plain data for each run."""
        columns = {
            "settings": self.settings,
            "seed": self.seeds.tolist(),
            "final_return": self.final_returns.tolist(),
            "diverged": self.diverged.tolist(),
            "cut_episodes": self.cut_episodes.tolist(),
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def locate_run(self, run: int) -> tuple[int, int]:
        """Return the variant of a run, and the index of its seed. A negative `run` counts back."""
        run_count = self.experiment.num_runs
        run = parse_int("run", run, -run_count, run_count - 1)
        return divmod(run % run_count, len(self.experiment.seeds))

    def get_variant_rows(self, variant: int) -> slice:
        seed_count = len(self.experiment.seeds)
        return slice(variant * seed_count, (variant + 1) * seed_count)

    @functools.cached_property
    def _get_param_shapes(self) -> Callable[[int], object]:
        experiment = self.experiment
        return functools.cache(lambda variant: experiment.build_run(variant).get_param_shapes())

    def restore_run(self, run: int = 0) -> tuple[Run, Any]:
        """Return the agent, task and seed of a run, and its final parameters as a pytree."""
        variant, row = self.locate_run(run)
        arrays = {key: array[row] for key, array in self.parameters[variant].items()}
        restored_run = self.experiment.build_run(variant)._replace(seed=self.experiment.seeds[row])
        return restored_run, unflatten_params(self._get_param_shapes(variant), arrays)

    @functools.cached_property
    def _policy_by_variant(self) -> dict[int, Policy]:
        return {}

    def policy(self, run: int = 0) -> Policy:
        """Return the final greedy policy: a function from observations to actions."""
        variant, _ = self.locate_run(run)
        restored_run, params = self.restore_run(run)
        shared_policy = self._policy_by_variant.setdefault(variant, Policy(restored_run, params))
        return shared_policy.with_params(restored_run, params)

    def q_values(self, observation: object, run: int = 0, mask: object = None) -> np.ndarray:
        """Return `[..., num_actions]` Q-values, with -inf for illegal actions."""
        return self.policy(run).q_values(observation, mask)

    def distribution(self, observation: object, run: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the atoms and probabilities of a distributional head: `[..., actions, atoms]`."""
        return self.policy(run).distribution(observation)

    def __repr__(self) -> str:
        experiment = self.experiment
        return (
            f"<Result: {experiment.agent} on {experiment.env}, {experiment.num_runs} runs, "
            f"mean final return {self.final_returns.mean():.4g}, {self.diverged.sum()} diverged>"
        )


def _merge_rows(run_count: int, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Merge pairs of run indices and rows. Float rows that no pair covers are NaN."""
    dtype = np.result_type(*(rows for _, rows in parts))
    shape = run_count, *max(rows.shape[1:] for _, rows in parts)
    merged = np.full(shape, np.nan if dtype.kind == "f" else 0, dtype)
    for runs, rows in parts:
        merged[runs] = rows
    return merged


def _merge_histories(run_count: int, batches: Sequence[BatchResult]) -> History:
    def merge_arrays(*arrays: np.ndarray) -> np.ndarray:
        return _merge_rows(run_count, [(x.runs, y) for x, y in zip(batches, arrays, strict=True)])

    history = jax.tree.map(merge_arrays, *(x.history._replace(metrics={}) for x in batches))
    is_used = history.log.steps.any(axis=0)  # a short budget has fewer rounds than curve points
    metrics = {}
    for name in dict.fromkeys(name for x in batches for name in x.history.metrics):
        parts = [(x.runs, x.history.metrics[name]) for x in batches if name in x.history.metrics]
        metrics[name] = _merge_rows(run_count, parts)[:, is_used]
    return history._replace(log=Log(*(x[:, is_used] for x in history.log)), metrics=metrics)


def _merge_params(experiment: Experiment, batches: Sequence[BatchResult]) -> list[Arrays]:
    seed_count = len(experiment.seeds)
    parameters: list[Arrays] = [{} for _ in experiment.variants]
    for batch in batches:
        variants, rows = np.divmod(batch.runs, seed_count)
        for variant in np.unique(variants):
            is_in_variant, params = variants == variant, parameters[variant]
            for key, array in batch.params.items():
                if key not in params:
                    params[key] = np.empty((seed_count, *array.shape[1:]), array.dtype)
                params[key][rows[is_in_variant]] = array[is_in_variant]
    return parameters


def merge_batches(experiment: Experiment, batches: Sequence[BatchResult]) -> Result:
    """Return the result of `experiment` from batches that together cover every run."""
    run_count = experiment.num_runs
    scores = Scores._make(
        _merge_rows(run_count, [(x.runs, getattr(x.scores, name)) for x in batches])
        for name in Scores._fields
    )
    history = _merge_histories(run_count, batches)
    return Result(experiment, history, scores, _merge_params(experiment, batches), seconds={})
