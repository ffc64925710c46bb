"""The hyperparameters and linear schedules that all built-in agents have in common."""

import jax.numpy as jnp
from jax import Array

from jaxql.agents.base import Agent, Clock
from jaxql.fields import setting

WARMUP_FRACTION = 0.2  # of the budget, in a warm start

# The help texts of fields that a subclass declares again with another default.
LEARNING_RATE_HELP = "initial learning rate"
EPSILON_HELP = "final probability of a random action"
EPSILON_DECAY_HELP = (
    "duration of epsilon's linear decay: a fraction of the budget if at most 1, else a number of "
    "steps (or episodes)"
)


class EpsilonGreedyAgent(Agent):
    """An agent whose exploration rate and learning rate decay linearly."""

    gamma: float = setting(0.99, "discount factor", low=0, high=1)
    learning_rate: float = setting(3e-3, LEARNING_RATE_HELP, positive=True)
    learning_rate_decay: float = setting(
        1.0,
        "fraction by which the learning rate decays linearly over the budget; 0 keeps it constant",
        low=0,
        high=1,
    )
    epsilon: float = setting(0.15, EPSILON_HELP, low=0, high=1)
    epsilon_start: float = setting(1.0, "initial probability of a random action", low=0, high=1)
    epsilon_decay: float = setting(0.4, EPSILON_DECAY_HELP, low=0)
    rollout_steps: int = setting(32, "steps of each environment per round", high=100_000)

    def get_epsilon(self, clock: Clock) -> Array:
        """Return the probability of a random action in the current round."""
        return clock.anneal(self.epsilon_start, self.epsilon, self.epsilon_decay)

    def get_learning_rate(self, clock: Clock) -> Array:
        """Return the learning rate of the current round."""
        learning_rate = self.learning_rate * clock.anneal(1.0, 1 - self.learning_rate_decay)
        if clock.first is None:
            return learning_rate
        # A warm start has an empty replay buffer and a new optimizer state. At the full learning
        # rate, the first updates would destroy the loaded policy.
        progress = (clock.round - clock.first + 1) / (clock.rounds - clock.first)
        return learning_rate * jnp.minimum(progress / WARMUP_FRACTION, 1) ** 2
