"""Statistics over seeds. Resampling is seeded, so a report always prints the same numbers.

`scores` and `baseline` have shape `[seeds]` unless stated otherwise. Intervals are 95% confidence
intervals. SciPy is imported lazily, because `scipy.stats` loads as slowly as a default run trains.
"""

import math
from typing import NamedTuple

import numpy as np

PERMUTATION_COUNT = 4000
# From this sample size on, the permutation test agrees with Welch's test and is skipped.
LARGE_SAMPLE_SIZE = 2000

type Interval = tuple[float, float]


class _Estimate(NamedTuple):
    value: float
    standard_error: float
    degrees_of_freedom: float


def _compute_t_interval(estimate: _Estimate) -> Interval:
    from scipy.special import stdtrit

    half_width = 0.0
    if estimate.standard_error:
        half_width = stdtrit(estimate.degrees_of_freedom, 0.975) * estimate.standard_error
    return float(estimate.value - half_width), float(estimate.value + half_width)


def _compute_variance_of_mean(scores: np.ndarray) -> np.ndarray:
    """Reduce the last axis. Subtracting the first score gives exactly 0 for equal scores."""
    return (scores - scores[..., :1]).var(axis=-1) / max(scores.shape[-1] - 1, 1)


def compute_mean_interval(scores: np.ndarray) -> Interval:
    """Return Student's t interval for the mean."""
    standard_error = float(_compute_variance_of_mean(scores) ** 0.5)
    return _compute_t_interval(_Estimate(scores.mean(), standard_error, len(scores) - 1))


def compute_mean_band(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of Student's t interval for `curves[seeds, points]`."""
    from scipy.special import stdtrit

    critical_value = stdtrit(max(len(curves) - 1, 1), 0.975)
    half_widths = critical_value * _compute_variance_of_mean(curves.T) ** 0.5
    means = curves.mean(axis=0)
    return means - half_widths, means + half_widths


def compute_iqm(scores: np.ndarray) -> float:
    """Return the interquartile mean: the mean of the middle 50% (Agarwal et al., 2021)."""
    trim_count = len(scores) // 4
    return float(np.sort(scores)[trim_count : len(scores) - trim_count].mean())


def compute_iqm_interval(scores: np.ndarray) -> Interval:
    """Return Yuen's interval for the interquartile mean, from the winsorized variance."""
    count, trim_count = len(scores), len(scores) // 4
    inner_count = count - 2 * trim_count
    sorted_scores = np.sort(scores)
    winsorized = sorted_scores.clip(sorted_scores[trim_count], sorted_scores[-trim_count - 1])
    sum_of_squares = _compute_variance_of_mean(winsorized) * count * (count - 1)
    standard_error = float((sum_of_squares / max(inner_count * (inner_count - 1), 1)) ** 0.5)
    return _compute_t_interval(_Estimate(compute_iqm(scores), standard_error, inner_count - 1))


def compute_proportion_interval(success_count: int, trial_count: int) -> Interval:
    """Return the exact Clopper-Pearson interval for a binomial proportion."""
    from scipy.special import betaincinv

    failure_count = trial_count - success_count
    low = betaincinv(success_count, failure_count + 1, 0.025) if success_count else 0
    high = betaincinv(success_count + 1, failure_count, 0.975) if failure_count else 1
    return float(low), float(high)


def _estimate_difference(scores: np.ndarray, baseline: np.ndarray) -> _Estimate:
    """Estimate the difference of the means, with Welch-Satterthwaite degrees of freedom."""
    variances = np.array([_compute_variance_of_mean(scores), _compute_variance_of_mean(baseline)])
    counts = np.array([len(scores), len(baseline)])
    total_variance = variances.sum()
    degrees_of_freedom = 1.0
    if total_variance:
        fractions = variances / total_variance
        degrees_of_freedom = 1 / (fractions**2 / np.maximum(counts - 1, 1)).sum()
    return _Estimate(scores.mean() - baseline.mean(), total_variance**0.5, degrees_of_freedom)


def compute_difference_interval(scores: np.ndarray, baseline: np.ndarray) -> Interval:
    """Return Welch's interval for the mean of `scores` minus the mean of `baseline`."""
    return _compute_t_interval(_estimate_difference(scores, baseline))


def compute_p_value(
    scores: np.ndarray, baseline: np.ndarray, permutation_count: int = PERMUTATION_COUNT
) -> float:
    """Test for equal means: the larger two-sided p-value of Welch's test and a permutation test.

    Welch's test is valid for unequal variances and few seeds. The permutation test, which uses
    Welch's t statistic, is valid for skewed scores.
    """
    from scipy import special, stats

    difference, standard_error, degrees_of_freedom = _estimate_difference(scores, baseline)
    min_count = min(len(scores), len(baseline))
    if min_count < 2 or (difference == 0 and standard_error == 0):
        return 1.0
    welch_p_value = 0.0
    if standard_error:
        welch_p_value = 2 * special.stdtr(degrees_of_freedom, -abs(difference) / standard_error)
    if min_count >= LARGE_SAMPLE_SIZE:
        return float(welch_p_value)
    epsilon = 1e-12 * np.ptp(np.concatenate([scores, baseline]))

    def compute_absolute_t(first: np.ndarray, second: np.ndarray, axis: int) -> np.ndarray:
        variance = _compute_variance_of_mean(first) + _compute_variance_of_mean(second)
        return abs(first.mean(axis) - second.mean(axis)) / (variance**0.5 + epsilon)

    permutation_test = stats.permutation_test(
        (np.sort(scores), np.sort(baseline)),
        compute_absolute_t,
        n_resamples=permutation_count,
        batch=max(1, 10**6 // (len(scores) + len(baseline))),
        alternative="greater",
        rng=0,
    )
    return float(max(welch_p_value, permutation_test.pvalue))


def compute_min_p_value(count: int, baseline_count: int) -> float:
    """Return the lowest p-value that `compute_p_value` can give for these sample sizes."""
    if min(count, baseline_count) < 2:
        return 1.0
    partition_count = math.comb(min(count, 50) + min(baseline_count, 50), min(count, 50))
    # With equal sizes, swapping the samples gives a second, equally extreme partition.
    extreme_count = 2 if count == baseline_count else 1
    return extreme_count / partition_count


def compute_probability_of_improvement(scores: np.ndarray, baseline: np.ndarray) -> float:
    """Return P(a random score > a random baseline score), where a tie counts 0.5."""
    sorted_baseline = np.sort(baseline)
    below_counts = np.searchsorted(sorted_baseline, scores, "left")
    below_or_equal_counts = np.searchsorted(sorted_baseline, scores, "right")
    return float((below_counts + below_or_equal_counts).mean() / 2 / len(baseline))


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` corrected for multiple comparisons (Holm, 1979)."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)
