"""`Group`: the runs of one configuration, which differ only in their seeds, and its summary."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import numpy as np

from jaxql.analysis import stats
from jaxql.analysis.stats import Interval
from jaxql.analysis.versions import CodeLabel
from jaxql.experiment.config import ENV_PREFIX, VARIANT_KEY
from jaxql.experiment.result import Result
from jaxql.formatting import format_assignments


class GroupSummary(TypedDict):
    """A group's statistics, under the keys of `--json` output. Each `_ci` is a 95% interval."""

    name: str
    folders: list[str]  # the run directories
    env: str
    budget: str
    settings: dict[str, object]  # the variant's name and swept values
    n: int  # the number of seeds
    mean: float
    mean_ci: Interval
    iqm: float
    iqm_ci: Interval
    all_equal: bool
    solved: int | None  # this and the next three are None if the task has no threshold
    share_solved: float | None
    solved_ci: Interval | None
    solved_at: float | None  # the threshold
    worst_seed: int
    worst: float
    diverged: int
    diverged_seeds: list[int]
    cut_episodes: int  # evaluation episodes that reached jaxql's default time limit
    auc: float | None  # None if a run completed no training episode
    repeated_seeds: int


class _Member(NamedTuple):
    result: Result
    rows: np.ndarray  # the indices of the result's runs that belong to the group


@dataclasses.dataclass(eq=False)
class Group:
    """The runs of one configuration, from one or more results. Arrays have one row for each run.

    `pooling.pool_runs` adds the runs, and then sets `name` and `worst_task_return`.
    """

    result: Result  # the first result that has this configuration
    variant: int  # the configuration's index in `result`
    env_label: CodeLabel
    agent_label: CodeLabel
    name: str = ""
    worst_task_return: float = np.inf  # over all groups with the same `task`
    run_directories: list[str] = dataclasses.field(default_factory=list)
    repeated_seed_count: int = 0  # runs that are excluded because the group had their seed
    _members: list[_Member] = dataclasses.field(default_factory=list)
    _seed_set: set[int] = dataclasses.field(default_factory=set)

    def add_runs(self, result: Result, variant: int) -> None:
        """Add the runs of one variant of `result`, except those with a seed that the group has."""
        seeds = result.experiment.seeds
        new_indices = np.flatnonzero([seed not in self._seed_set for seed in seeds])
        self._members.append(_Member(result, result.get_variant_rows(variant).start + new_indices))
        self._seed_set.update(seeds)
        self.repeated_seed_count += len(seeds) - len(new_indices)
        if result.path and str(result.path) not in self.run_directories:
            self.run_directories.append(str(result.path))

    @property
    def env(self) -> str:
        return self.env_label.text

    @property
    def agent(self) -> str:
        return self.agent_label.text

    @property
    def variant_name(self) -> str | None:
        """The name of the variant, if the experiment has named variants."""
        experiment = self.result.experiment
        return experiment.variants[self.variant][VARIANT_KEY] if experiment.named_variants else None

    @property
    def swept_values(self) -> dict[str, object]:
        experiment = self.result.experiment
        return {name: experiment.variants[self.variant][name] for name in experiment.sweep}

    @functools.cached_property
    def task(self) -> str:
        """The environment and its parameters, as text."""
        _, env_params = self.result.experiment.resolve_variant(self.variant)
        return f"{self.env} {format_assignments(dict(sorted(env_params.items())))}".strip()

    @functools.cached_property
    def conditions(self) -> dict[str, object]:
        """The environment, its parameters and the budget, which a fair comparison holds equal."""
        _, env_params = self.result.experiment.resolve_variant(self.variant)
        prefixed_params = {ENV_PREFIX + name: value for name, value in env_params.items()}
        return {"env": self.env, **prefixed_params, "budget": self.result.experiment.budget}

    @functools.cached_property
    def configuration(self) -> dict[str, object]:
        """The agent, its hyperparameters, the conditions and the source of a warm start."""
        experiment = self.result.experiment
        hyperparameters, _ = experiment.resolve_variant(self.variant)
        configuration = {"agent": self.agent, **hyperparameters, **self.conditions}
        configuration["eval_episodes"] = experiment.eval_episodes
        if experiment.start is not None:  # it is "" for a warm start from a result in memory
            configuration["from"] = experiment.start or id(self.result)
        return configuration

    def _select_rows(self, get_array: Callable[[Result], np.ndarray]) -> list[np.ndarray]:
        return [get_array(member.result)[member.rows] for member in self._members]

    def collect_values(self, get_array: Callable[[Result], np.ndarray]) -> np.ndarray:
        """Return the group's rows of the array that `get_array` reads from each result."""
        return np.concatenate(self._select_rows(get_array))

    def collect_curves(self, get_array: Callable[[Result], np.ndarray]) -> np.ndarray:
        """Return `[runs, curve_points]`, without the points that only other variants have."""
        steps = self.result.log.steps[self.result.get_variant_rows(self.variant)]
        point_count = steps.any(axis=0).sum()
        return np.concatenate([rows[:, :point_count] for rows in self._select_rows(get_array)])

    def collect_evaluations(self, get_array: Callable[[Result], np.ndarray]) -> np.ndarray:
        """Return `[runs, eval_points]`, from the results with the first one's `eval_points`."""
        arrays = self._select_rows(get_array)
        return np.concatenate([rows for rows in arrays if rows.shape[1] == arrays[0].shape[1]])

    @property
    def metric_names(self) -> list[str]:
        """The metrics that any of the group's results recorded."""
        names = (name for member in self._members for name in member.result.metrics)
        return list(dict.fromkeys(names))

    def collect_metric(self, name: str) -> np.ndarray:
        """Return `[runs, curve_points]`, with NaN for the runs that did not record this metric."""
        return self.collect_curves(
            lambda result: result.metrics.get(name, np.full(result.curve_steps.shape, np.nan))
        )

    @functools.cached_property
    def diverged(self) -> np.ndarray:
        return self.collect_values(lambda result: result.diverged)

    @functools.cached_property
    def final_returns(self) -> np.ndarray:
        return self.collect_values(lambda result: result.final_returns)

    @functools.cached_property
    def random_returns(self) -> np.ndarray:
        return self.collect_values(lambda result: result.random_returns)

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """The final returns, with `worst_task_return` for each diverged run."""
        return np.where(self.diverged, self.worst_task_return, self.final_returns)

    @property
    def is_mostly_diverged(self) -> bool:
        """Whether half or more of the runs diverged. Such a group is never called better."""
        return bool(self.diverged.mean() >= 0.5)

    @functools.cached_property
    def curve_steps(self) -> np.ndarray:
        return self.collect_curves(lambda result: result.curve_steps)

    @functools.cached_property
    def curves(self) -> np.ndarray:
        """The training returns, forward-filled at the curve points where no episode ended."""
        return forward_fill(self.collect_curves(lambda result: result.curve_returns))

    def _compute_auc(self) -> float | None:
        """Return the mean area under the training curves, divided by the budget."""
        is_episodic = self.result.experiment.episodes is not None
        weights = None if is_episodic else np.diff(self.curve_steps[0], prepend=0)
        areas = np.average(self.curves, axis=1, weights=weights)
        worst_area = np.fmin(np.fmin.reduce(areas), self.worst_task_return)
        areas = np.where(self.diverged, worst_area, areas)
        return float(areas.mean()) if np.isfinite(areas).all() else None

    @functools.cached_property
    def summary(self) -> GroupSummary:
        experiment, scores, diverged = self.result.experiment, self.scores, self.diverged
        seeds = self.collect_values(lambda result: result.seeds)
        threshold = experiment.get_solved_threshold(self.variant)
        solved_count = solved_fraction = solved_interval = None
        if threshold is not None:
            solved_count = int(((scores >= threshold) & ~diverged).sum())
            solved_fraction = solved_count / len(scores)
            solved_interval = stats.compute_proportion_interval(solved_count, len(scores))
        worst_index = np.lexsort((~diverged, scores))[0]  # a diverged run is first among ties
        return GroupSummary(
            name=self.name,
            folders=self.run_directories,
            env=self.env,
            budget=experiment.budget,
            settings=experiment.variants[self.variant],
            n=len(scores),
            mean=float(scores.mean()),
            mean_ci=stats.compute_mean_interval(scores),
            iqm=stats.compute_iqm(scores),
            iqm_ci=stats.compute_iqm_interval(scores),
            all_equal=bool(np.ptp(scores) == 0),
            solved=solved_count,
            share_solved=solved_fraction,
            solved_ci=solved_interval,
            solved_at=threshold,
            worst_seed=int(seeds[worst_index]),
            worst=float(scores[worst_index]),
            diverged=int(diverged.sum()),
            diverged_seeds=seeds[diverged].tolist(),
            cut_episodes=int(self.collect_values(lambda result: result.cut_episodes).sum()),
            auc=self._compute_auc(),
            repeated_seeds=self.repeated_seed_count,
        )


def forward_fill(curves: np.ndarray) -> np.ndarray:
    """Replace each non-finite value in `curves[runs, points]` by its row's previous finite value.

    Leading non-finite values get the row's first finite value.
    """
    is_finite = np.isfinite(curves)
    indices = np.where(is_finite, np.arange(curves.shape[1]), is_finite.argmax(axis=1)[:, None])
    return np.take_along_axis(curves, np.maximum.accumulate(indices, axis=1), axis=1).astype(float)
