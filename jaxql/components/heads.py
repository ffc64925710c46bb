"""Value heads, which interpret a network's outputs for one action as a distribution of returns.

Every head has the same two methods:
    distribution(outputs): maps `[..., size]` to a `Distribution`, whose mean is the Q-value.
    loss(outputs, target): maps `[..., size]` and a target `Distribution` to a loss, `[...]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

type ElementwiseLoss = Callable[[Array, Array], Array]  # of a prediction and a target

LOSSES: dict[str, Callable] = {
    "squared": optax.losses.squared_error,
    "huber": optax.losses.huber_loss,
}
QUANTILE_HUBER_DELTA = 0.02  # with a large delta, the loss would fit expectiles and not quantiles


class Distribution(NamedTuple):
    """A discrete distribution of returns. Both arrays broadcast to `[..., num_atoms]`."""

    atoms: Array
    probabilities: Array

    @property
    def mean(self) -> Array:
        return (self.atoms * self.probabilities).sum(axis=-1)

    def average_over_actions(self, policy: Array) -> Distribution:
        """Reduce `[..., num_actions, num_atoms]` with the weights `policy`, `[..., num_actions]`.

        All actions share either their atoms or their probabilities, so both can be averaged.
        """
        weights = policy[..., None]
        return Distribution(*(jnp.where(weights > 0, weights * x, 0).sum(axis=-2) for x in self))


def make_point_mass(value: Array) -> Distribution:
    """Return the distribution whose only atom is `value`."""
    return Distribution(value[..., None], jnp.ones(1))


class ScalarHead(NamedTuple):
    """The single output is the Q-value."""

    elementwise_loss: str | ElementwiseLoss = "squared"  # a key of `LOSSES`, or a function

    @property
    def size(self) -> int:
        return 1

    def distribution(self, outputs: Array) -> Distribution:
        return Distribution(outputs, jnp.ones_like(outputs))

    def loss(self, outputs: Array, target: Distribution) -> Array:
        loss = self.elementwise_loss
        loss_fn = LOSSES[loss] if isinstance(loss, str) else loss
        return loss_fn(outputs[..., 0], target.mean)


class CategoricalHead(NamedTuple):
    """C51 (Bellemare et al., 2017): the outputs are the logits of evenly spaced atoms."""

    size: int
    min_return: Array | float
    max_return: Array | float

    @property
    def support(self) -> Array:
        return self.min_return + (self.max_return - self.min_return) * jnp.linspace(0, 1, self.size)

    def distribution(self, outputs: Array) -> Distribution:
        return Distribution(jnp.broadcast_to(self.support, outputs.shape), jax.nn.softmax(outputs))

    def loss(self, outputs: Array, target: Distribution) -> Array:
        """Return the cross-entropy with `target`, projected onto the support."""
        last_index = self.size - 1
        index = (target.atoms - self.min_return) / (self.max_return - self.min_return) * last_index
        # Each target atom divides its probability between the two nearest atoms of the support.
        distance = abs(index.clip(0, last_index)[..., None] - jnp.arange(self.size))
        projected = (jax.nn.relu(1 - distance) * target.probabilities[..., None]).sum(axis=-2)
        return optax.losses.softmax_cross_entropy(outputs, projected)


class QuantileHead(NamedTuple):
    """The outputs are the quantiles of the return at `fractions`, `[size]`.

    The fractions are evenly spaced in QR-DQN (Dabney et al., 2018a), and random in IQN (2018b).
    """

    fractions: Array

    @property
    def size(self) -> int:
        return self.fractions.shape[-1]

    def distribution(self, outputs: Array) -> Distribution:
        return Distribution(outputs, jnp.full_like(outputs, 1 / self.size))

    def loss(self, outputs: Array, target: Distribution) -> Array:
        """Return the quantile Huber loss over all pairs of a target atom and an output."""
        error = target.atoms[..., :, None] - outputs[..., None, :]
        huber = optax.losses.huber_loss(error, delta=QUANTILE_HUBER_DELTA) / QUANTILE_HUBER_DELTA
        asymmetry = abs(self.fractions - (error < 0).astype(error.dtype))
        pairwise_loss = asymmetry * huber * target.probabilities[..., None]
        return pairwise_loss.sum(axis=-2).mean(axis=-1)


type Head = ScalarHead | CategoricalHead | QuantileHead


def make_quantile_fractions(size: int, key: Array | None = None) -> Array:
    """Return a fraction in each of `size` equal bins of [0, 1]: its midpoint, or a random one."""
    offset = 0.5 if key is None else jax.random.uniform(key, (size,))
    return (jnp.arange(size) + offset) / size
