"""Aggregate metrics over several environments, following Agarwal et al. (2021)."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from jaxql.analysis import stats
from jaxql.analysis.groups import Group
from jaxql.analysis.naming import join_words, make_group_names
from jaxql.analysis.pooling import partition_by_env
from jaxql.analysis.stats import Interval
from jaxql.errors import JaxqlError
from jaxql.formatting import format_assignments
from jaxql.parsing import parse_choice, parse_float

RESAMPLE_COUNT = 2000

# For each environment, the returns that are normalized to 0 and 1.
type Reference = dict[str, tuple[float, float]]
# The same as users give it. A pair may also be the text "low:high" or "low,high".
type ReferenceOverrides = Mapping[str, str | Sequence[float]]
# For each environment, normalized scores of shape `[seeds]`.
type EnvScores = list[np.ndarray]


class Method(NamedTuple):
    """An agent or a variant that ran on every environment."""

    name: str
    groups: list[Group]  # one for each environment
    scores: EnvScores


class Aggregate(TypedDict):
    """A method's metrics, under the keys of `--json` output. Each `_ci` is a 95% interval."""

    name: str
    n: int  # the number of runs
    baseline: NotRequired[str]  # the baseline's own row lacks the optional keys
    iqm: float
    iqm_ci: Interval
    optimality_gap: float
    optimality_gap_ci: Interval
    probability_of_improvement: NotRequired[float]
    probability_of_improvement_ci: NotRequired[Interval]
    budgets: list[str]


def _compute_default_bounds(groups: list[Group]) -> tuple[float, float]:
    """Return the random policy's mean return and the best group's mean score."""
    random_returns = np.concatenate([group.random_returns for group in groups])
    high = max(group.scores.mean() for group in groups)
    low = float(np.nanmean(random_returns)) if np.isfinite(random_returns).any() else np.inf
    if not low < high:  # the random policy is the best, or its return was not measured
        low = min(group.scores.min() for group in groups)
    return float(low), float(high if high > low else low + 1)


def _parse_bounds(env: str, value: str | Sequence[float]) -> tuple[float, float]:
    name = f"the reference of {env}"
    pair = value.replace(":", ",").split(",") if isinstance(value, str) else value
    if np.ndim(pair) != 1 or len(pair) != 2:
        raise JaxqlError(f"{name} must be the two returns that score 0 and 1, not {value!r}")
    low, high = (parse_float(name, bound) for bound in pair)
    if not low < high:
        raise JaxqlError(f"{name} must give the lower return first, not {value!r}")
    return low, high


def make_reference(groups: list[Group], overrides: ReferenceOverrides | None) -> Reference:
    """Return the normalization bounds of each environment: `overrides`, or else the default."""
    groups_by_env = partition_by_env(groups)
    reference = {env: _compute_default_bounds(members) for env, members in groups_by_env.items()}
    for raw_name, value in (overrides or {}).items():
        env = parse_choice("environment in the reference", raw_name, groups_by_env)
        reference[env] = _parse_bounds(env, value)
    return reference


def _get_study_name(group: Group) -> str:
    if not group.run_directories:
        return ""
    return Path(os.path.abspath(group.run_directories[0])).parent.name


def _make_method_names(env_groups: list[Group]) -> list[str]:
    """Name one environment's groups such that names match across environments and presets."""
    has_several_agents = len({group.agent for group in env_groups}) > 1
    names = []
    for group in env_groups:
        name = join_words(group.variant_name, format_assignments(group.swept_values))
        names.append(join_words(group.agent, name) if has_several_agents or not name else name)
    if len(set(names)) == len(names):
        return names
    names = [
        f"{_get_study_name(group)} {name}" for group, name in zip(env_groups, names, strict=True)
    ]
    return names if len(set(names)) == len(names) else make_group_names(env_groups)


def find_methods(groups: list[Group], reference: Reference) -> list[Method]:
    """Return the methods that ran on every environment, with scores normalized by `reference`."""
    methods: dict[str, Method] = {}
    for env, env_groups in partition_by_env(groups).items():
        low, high = reference[env]
        for name, group in zip(_make_method_names(env_groups), env_groups, strict=True):
            method = methods.setdefault(name, Method(name, groups=[], scores=[]))
            method.groups.append(group)
            method.scores.append((group.scores - low) / (high - low))
    return [method for method in methods.values() if len(method.groups) == len(reference)]


def _compute_run_weights(env_scores: EnvScores) -> np.ndarray:
    """Return weights that give each environment the same total, whatever its number of seeds."""
    return np.concatenate(
        [np.full(len(scores), 1 / len(scores) / len(env_scores)) for scores in env_scores]
    )


def compute_iqm(env_scores: EnvScores) -> float:
    """Return the interquartile mean of all runs, with the environments weighted equally."""
    all_scores = np.concatenate(env_scores)
    if len({len(scores) for scores in env_scores}) == 1:
        return stats.compute_iqm(all_scores)
    order = all_scores.argsort()
    cumulative_weights = _compute_run_weights(env_scores)[order].cumsum()
    interquartile_weights = np.diff(cumulative_weights.clip(0.25, 0.75), prepend=0.25)
    return float(2 * (interquartile_weights * all_scores[order]).sum())


def compute_optimality_gap(env_scores: EnvScores) -> float:
    """Return the mean shortfall from a score of 1, with the environments weighted equally."""
    return float(np.maximum(1 - np.concatenate(env_scores), 0) @ _compute_run_weights(env_scores))


def compute_profile(env_scores: EnvScores, thresholds: np.ndarray) -> np.ndarray:
    """Return the performance profile: the fraction of runs above each of `thresholds`."""
    fractions = [
        1 - np.searchsorted(np.sort(scores), thresholds, "right") / len(scores)
        for scores in env_scores
    ]
    return np.mean(fractions, axis=0)


def compute_bootstrap_bounds(
    statistic: Callable[[EnvScores], float | np.ndarray],
    env_scores: EnvScores,
    resample_count: int = RESAMPLE_COUNT,
) -> np.ndarray:
    """Return `[2, ...]`: a 95% interval of `statistic`, by a bootstrap stratified by environment.

    Percentile intervals are too narrow for few seeds, so each resample draws one seed fewer (Rao
    and Wu, 1988), and the percentiles are expanded by Student's t (Hesterberg, 2015).
    """
    from scipy.special import ndtr, stdtrit

    rng = np.random.default_rng(0)
    sorted_scores = [np.sort(scores) for scores in env_scores]
    estimates = [
        statistic([rng.choice(scores, max(len(scores) - 1, 1)) for scores in sorted_scores])
        for _ in range(resample_count)
    ]
    degrees_of_freedom = max(sum(len(scores) - 1 for scores in env_scores), 1)
    tail_probability = ndtr(stdtrit(degrees_of_freedom, 0.025))
    return np.quantile(np.array(estimates), [tail_probability, 1 - tail_probability], axis=0)


def _estimate_with_interval(
    statistic: Callable[[EnvScores], float], env_scores: EnvScores
) -> tuple[float, Interval]:
    low, high = compute_bootstrap_bounds(statistic, env_scores).tolist()
    return statistic(env_scores), (low, high)


def _estimate_improvement(method: Method, baseline: Method) -> tuple[float, Interval]:
    """Estimate the probability of improvement, averaged over the environments."""
    env_count = len(method.scores)

    def compute_mean_probability(strata: EnvScores) -> float:
        pairs = zip(strata[:env_count], strata[env_count:], strict=True)
        return float(np.mean([stats.compute_probability_of_improvement(*pair) for pair in pairs]))

    return _estimate_with_interval(compute_mean_probability, method.scores + baseline.scores)


def _aggregate_method(method: Method, baseline: Method) -> Aggregate:
    run_count = sum(len(scores) for scores in method.scores)
    iqm, iqm_interval = _estimate_with_interval(compute_iqm, method.scores)
    gap, gap_interval = _estimate_with_interval(compute_optimality_gap, method.scores)
    row = Aggregate(
        name=method.name,
        n=run_count,
        iqm=iqm,
        iqm_ci=iqm_interval,
        optimality_gap=gap,
        optimality_gap_ci=gap_interval,
        budgets=list(dict.fromkeys(group.result.experiment.budget for group in method.groups)),
    )
    if method is not baseline:
        probability, interval = _estimate_improvement(method, baseline)
        row["baseline"] = baseline.name
        row["probability_of_improvement"] = probability
        row["probability_of_improvement_ci"] = interval
    return row


def aggregate_methods(methods: list[Method], baseline_group: Group) -> list[Aggregate]:
    """Return each method's metrics. The baseline is the one with `baseline_group`, or the first."""
    if not methods:
        return []
    baseline = next((method for method in methods if baseline_group in method.groups), methods[0])
    return [_aggregate_method(method, baseline) for method in methods]
