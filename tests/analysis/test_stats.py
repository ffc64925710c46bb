import numpy as np
import pytest
import scipy.stats

from jaxql.analysis import stats

SCORES = np.random.default_rng(0).poisson(5, 30).astype(float)
BASELINE = np.random.default_rng(1).poisson(4, 20).astype(float)


@pytest.mark.parametrize("seed_count", [1, 3, 4, 7, 32])
def test_iqm_matches_scipy(seed_count):
    scores = np.random.default_rng(seed_count).normal(size=seed_count)
    assert stats.compute_iqm(scores) == pytest.approx(scipy.stats.trim_mean(scores, 0.25))


def test_mean_interval_matches_scipy():
    low, high = scipy.stats.ttest_1samp(SCORES, 0).confidence_interval()
    assert stats.compute_mean_interval(SCORES) == pytest.approx((low, high))
    band = stats.compute_mean_band(np.column_stack([SCORES, -SCORES]))
    np.testing.assert_allclose(band, [[low, -high], [high, -low]])


def test_difference_matches_welch_test():
    welch = scipy.stats.ttest_ind(SCORES, BASELINE, equal_var=False)
    interval = stats.compute_difference_interval(SCORES, BASELINE)
    assert interval == pytest.approx(welch.confidence_interval())
    assert welch.pvalue <= stats.compute_p_value(SCORES, BASELINE) + 1e-12 < welch.pvalue + 0.02


def test_probability_of_improvement_matches_mann_whitney():
    expected = scipy.stats.mannwhitneyu(SCORES, BASELINE).statistic / (SCORES.size * BASELINE.size)
    assert stats.compute_probability_of_improvement(SCORES, BASELINE) == pytest.approx(expected)


@pytest.mark.parametrize("success_count", [0, 7, 32])
def test_proportion_interval_matches_scipy(success_count):
    expected = scipy.stats.binomtest(success_count, 32).proportion_ci()
    assert stats.compute_proportion_interval(success_count, 32) == pytest.approx(expected)


def test_p_value_is_bounded_by_permutation_count():
    assert stats.compute_p_value(np.full(3, 1.0), np.full(3, 2.0)) == pytest.approx(2 / 20)


def test_holm_correction_matches_worked_example():
    corrected = stats.apply_holm_correction(np.array([0.04, 0.01, 0.03, 0.9]))
    assert corrected == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize("seed_count", [2, 4, 5, 6, 7, 8, 12, 32])
@pytest.mark.parametrize("compute", [stats.compute_mean_interval, stats.compute_iqm_interval])
def test_interval_coverage_is_near_95_percent(compute, seed_count):
    samples = np.random.default_rng(0).normal(size=(1500, seed_count))
    lows, highs = np.transpose([compute(sample) for sample in samples])
    assert 0.91 < ((lows < 0) & (highs > 0)).mean() < 0.975


@pytest.mark.parametrize(
    ("noisy_count", "baseline_count"), [(4, 32), pytest.param(32, 256, marks=pytest.mark.slow)]
)
def test_false_positive_rate_holds_with_unequal_variances(noisy_count, baseline_count):
    rng = np.random.default_rng(0)
    p_values = [
        stats.compute_p_value(
            10 * rng.normal(size=noisy_count), rng.normal(size=baseline_count), permutation_count=99
        )
        for _ in range(600)
    ]
    assert 0.01 < (np.array(p_values) < 0.05).mean() <= 0.07
