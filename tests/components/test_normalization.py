"""Running statistics, against NumPy and hand-computed values."""

import jax
import numpy as np

from jaxql.components.normalization import ReturnStatistics, RunningMoments

update_moments = jax.jit(RunningMoments.update)


def test_moments_match_numpy_for_offset_constant_and_rare_features():
    offset_feature = 1e4 + np.random.default_rng(0).normal(size=900)
    samples = np.c_[offset_feature, np.full(900, 0.1), np.arange(900) == 5].astype(np.float32)
    padding, is_valid = np.full((7, 3), 1e9), np.arange(307) < 300
    moments = RunningMoments.init((3,))
    for batch in np.split(samples, 3):
        moments = update_moments(moments, np.r_[batch, padding], is_valid)
    np.testing.assert_allclose(moments.mean, samples.mean(0, float), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, samples.var(0, float), rtol=1e-3, atol=1e-12)
    standardized = np.array(moments.standardize_features(samples))
    assert 0.8 < standardized[:, 0].std() <= 1.001
    assert not standardized[:, 1].any()
    assert abs(standardized).max() <= 6


def test_image_moments_are_per_channel():
    images = np.random.default_rng(0).random((6, 4, 5, 2), np.float32) * [1, 255]
    moments = update_moments(RunningMoments.init((1, 1, 2)), images, np.ones(6, bool))
    np.testing.assert_allclose(moments.variance.ravel(), images.var(axis=(0, 1, 2)), rtol=1e-4)


def test_return_statistics_match_hand_computation():
    statistics, running_returns = jax.jit(ReturnStatistics.update)(
        ReturnStatistics.init(),
        running_returns=np.zeros((2, 1), np.float32),
        reward=np.c_[[-1.0, -2, 8, 4, 100]],
        discount=np.c_[[0.5, 0.5, 0.5, 0, 0.5]],
        is_valid=np.c_[[True, True, True, True, False]],
    )
    assert statistics == ReturnStatistics(min_return=-2.5, max_return=8, max_abs_reward=8)
    assert statistics.scale == 2 / 8
    assert not running_returns.any()


def test_support_has_margin_on_both_sides():
    statistics = ReturnStatistics(*np.float32([-8, 32, 1]))  # the scale is 0.5
    assert [float(bound) for bound in statistics.support_bounds] == [-4 - 2.5, 16 + 2.5]
