"""Warnings about a group's runs, from their recorded returns and metrics."""

import warnings

import numpy as np

from jaxql.analysis import stats
from jaxql.analysis.groups import Group, forward_fill
from jaxql.analysis.tables import format_number


def _check_truncation(group: Group) -> str | None:
    truncated_count = group.summary["cut_episodes"]
    if not truncated_count:
        return None
    episode_count = group.summary["n"] * group.result.experiment.eval_episodes
    return (
        f"{truncated_count:,} of {episode_count:,} evaluation episodes were cut at the default "
        "time limit, so their returns are partial; give the environment a time limit"
    )


def _check_update_count(group: Group) -> str | None:
    update_counts = group.collect_values(lambda result: result.log.updates)
    if "loss" in group.result.metrics and not update_counts.any():
        return "no update was made: the budget ended before learning_starts"
    return None


def _check_against_random_policy(group: Group) -> str | None:
    greedy_returns = group.scores[~group.diverged]
    random_returns = group.random_returns[~group.diverged]
    greedy_mean, random_mean = greedy_returns.mean(), random_returns.mean()
    if not np.isfinite(random_mean):
        return None
    min_difference, _ = stats.compute_difference_interval(greedy_returns, random_returns)
    if greedy_mean <= random_mean or (len(greedy_returns) > 3 and min_difference <= 0):
        return (
            f"the greedy policy ({format_number(greedy_mean)}) is no better than "
            f"random actions ({format_number(random_mean)})"
        )
    return None


def _check_against_training(group: Group) -> str | None:
    """Compare the greedy return with the training return in the last 10% of the curve points."""
    greedy_returns = group.scores[~group.diverged]
    greedy_mean, random_mean = greedy_returns.mean(), group.random_returns[~group.diverged].mean()
    point_count = max(1, group.curves.shape[1] // 10)
    training_mean = np.nanmean(group.curves[~group.diverged, -point_count:])
    scale = abs(training_mean)
    if np.isfinite(random_mean):
        scale = max(abs(training_mean - random_mean), 0.5 * scale)
    _, max_greedy_mean = stats.compute_mean_interval(greedy_returns)
    if max_greedy_mean < training_mean and training_mean - greedy_mean > 0.5 * scale:
        return (
            f"the greedy policy ({format_number(greedy_mean)}) is far worse than the last training "
            f"episodes ({format_number(training_mean)}): it may depend on exploration, or cycle "
            "between states"
        )
    return None


def _check_overestimation(group: Group) -> str | None:
    """Compare the final mean Q-value with the largest return that the observed rewards allow."""
    hyperparameters, _ = group.result.experiment.resolve_variant(group.variant)
    gamma = hyperparameters.get("gamma", 1)
    effective_horizon = 1 / (1 - gamma) if gamma < 1 else np.inf
    reward_ranges = group.collect_values(lambda result: result.scores.reward_range)
    min_rewards, max_rewards = reward_ranges.T.astype(float)
    max_returns = np.where(max_rewards > 0, max_rewards * effective_horizon, max_rewards)
    reward_scales = np.maximum(max_rewards, -min_rewards)
    final_q = forward_fill(group.collect_metric("q"))[:, -1]
    exceeds_bound = final_q > 1.25 * max_returns + reward_scales
    is_overestimated = exceeds_bound & (reward_scales > 0) & ~group.diverged
    if not is_overestimated.any():
        return None
    return (
        f"in {is_overestimated.sum()} of {len(final_q)} seeds, "
        f"Q ({format_number(final_q[is_overestimated].mean())}) exceeds any possible return "
        f"({format_number(max_returns[is_overestimated].mean())}, from the observed rewards): "
        "the values are overestimated"
    )


def diagnose_runs(group: Group) -> list[str]:
    """Return one message for each problem that the runs of `group` show."""
    checks = [_check_truncation]
    if not group.diverged.all():
        checks += [
            _check_update_count,
            _check_against_random_policy,
            _check_against_training,
            _check_overestimation,
        ]
    # NumPy warns about the mean of an all-NaN curve, and about a reward of 0 times infinity.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return [message for check in checks if (message := check(group))]
