"""Running statistics that make learning invariant to the units of observations and rewards."""

from collections.abc import Callable
from typing import NamedTuple, Self

import chex
import jax.numpy as jnp
from jax import Array, lax

# Rewards are scaled up to the tighter of these two limits. Larger values take longer to learn, and
# with smaller ones the action gaps fall below the optimizer's noise.
MAX_SCALED_RETURN = 16.0
MAX_SCALED_REWARD = 2.0
MAX_STANDARDIZED_RANGE = 6  # limits the standardized value of a rarely active feature


class RunningMoments(NamedTuple):
    """The statistics of each feature over all samples so far.

    Each array but `sample_count` broadcasts to the shape of one sample. An axis of size 1 is
    reduced like the batch axis, so the shape `[1, 1, channels]` gives statistics by channel.
    """

    sample_count: Array
    mean: Array
    variance: Array
    minimum: Array
    maximum: Array
    inverse_scale: Array  # 0 for a constant feature

    @classmethod
    def init(cls, shape: tuple[int, ...]) -> Self:
        zeros = jnp.zeros(shape)
        return cls(jnp.zeros(()), zeros, zeros, zeros, zeros, zeros)

    def update(self, samples: Array, is_valid: Array) -> Self:
        """Merge in `samples`, `[batch, ...]`, where `is_valid`, `[batch]` (Chan et al., 1979)."""
        shape = self.mean.shape
        chex.assert_rank([samples, is_valid], [len(shape) + 1, 1])
        axes = tuple(axis for axis, size in enumerate((1, *shape)) if size == 1)
        mask = jnp.broadcast_to(is_valid.reshape(-1, *[1] * len(shape)), samples.shape)

        def reduce_batch(reduction: Callable, values: Array, **options: float) -> Array:
            return reduction(values, axes, where=mask, **options).reshape(shape)

        batch_count = is_valid.sum()
        batch_weight = batch_count / (self.sample_count + batch_count)
        # Summing offsets from one sample preserves the precision of a feature far from zero.
        origin = samples[0][tuple(slice(size) for size in shape)]
        batch_mean = origin + reduce_batch(jnp.mean, samples - origin)
        batch_variance = reduce_batch(jnp.mean, (samples - batch_mean) ** 2)
        mean_shift = batch_mean - self.mean
        variance = (1 - batch_weight) * self.variance + batch_weight * batch_variance
        variance += batch_weight * (1 - batch_weight) * mean_shift * mean_shift

        minimum = jnp.where(self.sample_count > 0, self.minimum, origin)
        maximum = jnp.where(self.sample_count > 0, self.maximum, origin)
        minimum = jnp.minimum(minimum, reduce_batch(jnp.min, samples, initial=jnp.inf))
        maximum = jnp.maximum(maximum, reduce_batch(jnp.max, samples, initial=-jnp.inf))
        scale = jnp.maximum(jnp.sqrt(variance), (maximum - minimum) / MAX_STANDARDIZED_RANGE)
        return type(self)(
            sample_count=self.sample_count + batch_count,
            mean=self.mean + batch_weight * mean_shift,
            variance=variance,
            minimum=minimum,
            maximum=maximum,
            inverse_scale=jnp.where(maximum > minimum, 1 / scale, 0),
        )

    def standardize_features(self, samples: Array) -> Array:
        return (samples - self.mean) * self.inverse_scale


class ReturnStatistics(NamedTuple):
    """The extremes of the discounted reward sum over any segment of an episode so far."""

    min_return: Array
    max_return: Array
    max_abs_reward: Array

    @classmethod
    def init(cls) -> Self:
        return cls(*jnp.zeros(3))

    def update(
        self, running_returns: Array, reward: Array, discount: Array, is_valid: Array
    ) -> tuple[Self, Array]:
        """Merge in a rollout. Return the new statistics and the new `running_returns`.

        Args:
            running_returns: the magnitudes of the most negative and of the most positive sum over
                a segment that ends at the current step, `[2, num_envs]`.
            reward: `[time, num_envs]`.
            discount: `[time, num_envs]`.
            is_valid: False for padding, `[time, num_envs]`.
        """
        chex.assert_rank([running_returns, reward, discount, is_valid], 2)

        def step(sums: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, discount = inputs
            sums = jnp.maximum(sums + jnp.stack([-reward, reward]), 0)
            return discount * sums, sums

        reward, discount = jnp.where(is_valid, reward, 0), jnp.where(is_valid, discount, 1)
        running_returns, sums = lax.scan(step, running_returns, (reward, discount))
        negative_magnitude, positive_magnitude = sums.max(axis=(0, 2))
        statistics = type(self)(
            min_return=jnp.minimum(self.min_return, -negative_magnitude),
            max_return=jnp.maximum(self.max_return, positive_magnitude),
            max_abs_reward=jnp.maximum(self.max_abs_reward, abs(reward).max()),
        )
        return statistics, running_returns

    @property
    def scale(self) -> Array:
        """The factor that converts rewards to the network's units. It is 1 while all are 0."""
        max_abs_return = jnp.maximum(-self.min_return, self.max_return)
        divisor = jnp.maximum(
            max_abs_return / MAX_SCALED_RETURN, self.max_abs_reward / MAX_SCALED_REWARD
        )
        return jnp.where(divisor > 0, 1 / divisor, 1)

    @property
    def support_bounds(self) -> tuple[Array, Array]:
        """The minimum and maximum scaled return, with a margin for returns not yet observed."""
        minimum, maximum = self.min_return * self.scale, self.max_return * self.scale
        margin = jnp.maximum(maximum - minimum, MAX_SCALED_REWARD) / 8
        return minimum - margin, maximum + margin
