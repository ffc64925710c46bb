"""The interface of an agent, and the types of its arguments and results."""

from typing import Any, ClassVar, NamedTuple, Self

import chex
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxql.components.exploration import sample_epsilon_greedy
from jaxql.components.targets import mask_q_values
from jaxql.envs.task import Task
from jaxql.hyperparameters import Hyperparameters


class Clock(struct.PyTreeNode):
    """The progress of training, from which agents compute their schedules.

    A round is one call of `Agent.step`: a rollout of fixed length, or one episode, and its updates.
    All runs in a batch have the same clock, so a branch on it stays a branch under `vmap`.

    Attributes:
        round: the index of the current round.
        rounds: the number of rounds in the budget.
        unit: the environment steps in a round, or 1 if `episodic`.
        episodic: whether a round is one episode.
        first: in a warm start, the previous run's rounds, which `round` and `rounds` include.
    """

    round: Array
    rounds: Array
    unit: int = struct.field(pytree_node=False)
    episodic: bool = struct.field(pytree_node=False)
    first: Array | None = None

    def anneal(self, start: Array | float, end: Array | float, over: Array | float = 1.0) -> Array:
        """Interpolate linearly from `start` to `end`, and then stay at `end`.

        The duration `over` is a fraction of the budget if it is at most 1. Otherwise it is a
        number of steps or, if `episodic`, of episodes.
        """
        duration = jnp.where(over <= 1, over * self.rounds, over / self.unit)
        return jnp.where(self.round < duration, start + (end - start) * self.round / duration, end)


class Tally(NamedTuple):
    """The statistics of one round. Each value is a scalar.

    Attributes:
        steps: the number of environment steps.
        episodes: the number of episodes that ended.
        returns: the sum of those episodes' returns, undiscounted and unscaled.
        updates: the number of parameter updates.
        metrics: the mean of each training metric over those updates.
        lengths: the sum of those episodes' lengths. None stands for `steps`.
        rewards: the minimum and maximum reward since the run began.
    """

    steps: Array | int
    episodes: Array | int
    returns: Array | float
    updates: Array | int = 0
    metrics: dict[str, Array] | None = None
    lengths: Array | int | None = None
    rewards: tuple[Array, Array] | None = None


class Exploration(NamedTuple):
    """The exploration rate and the randomness for one batch of actions in training."""

    epsilon: Array | float
    uniform: Array  # random numbers in [0, 1), [batch]
    key: Array | None = None  # for a noisy network


class Choice(NamedTuple):
    """The output of a policy for a batch of observations."""

    action: Array  # [batch]
    q: Array  # [batch, num_actions], with the float32 minimum for illegal actions
    memory: Any  # the policy's recurrent state after these observations


class Agent(Hyperparameters):
    """A learning algorithm for one run, as pure functions that can be jitted and vmapped.

    A subclass defines `steps_per_round`, `init`, `step` and `q_values`. Its state is any pytree of
    arrays with an attribute `params`, which `q_values` reads and a run directory stores. `memory`
    is the recurrent state of its policy, and None if it has none.

    Float fields are traced, so a sweep over them compiles once. All other fields are static.
    """

    # Whether a step touches only a few parameters. The runner then prefers the CPU.
    is_tabular: ClassVar[bool] = False
    # Hyperparameters that determine how `params` is interpreted, so a warm start must keep them.
    warm_start_fields: ClassVar[tuple[str, ...]] = ()

    @property
    def steps_per_round(self) -> int:
        """The environment steps in one call of `step`, if the budget counts steps."""
        raise NotImplementedError

    def init(self, task: Task, key: Array) -> Any:
        """Return the initial state."""
        raise NotImplementedError

    def step(self, task: Task, state: Any, key: Array, clock: Clock) -> tuple[Any, Tally]:
        """Run one round: collect experience and learn from it. Return the new state and a tally."""
        raise NotImplementedError

    def q_values(self, task: Task, params: Any, observations: chex.ArrayTree) -> Array:
        """Return the Q-values, `[batch, num_actions]`, in the units of the task's rewards."""
        raise NotImplementedError

    def blank_memory(self, count: int) -> Any:
        """Return the recurrent state at the start of `count` episodes."""
        return None

    def observe(
        self,
        task: Task,
        params: Any,
        observations: chex.ArrayTree,
        memory: Any,
        key: Array | None = None,
    ) -> tuple[Array, Any]:
        """Return the Q-values, `[batch, num_actions]`, and the next recurrent state.

        `key` is for noise in the network. It is None outside training.
        """
        return self.q_values(task, params, observations), memory

    def act(
        self,
        task: Task,
        params: Any,
        observations: chex.ArrayTree,
        memory: Any = None,
        explore: Exploration | None = None,
    ) -> Choice:
        """Select actions. Training, evaluation and export all use this policy.

        Args:
            task: the task, which supplies the action mask.
            params: `state.params`.
            observations: arrays with a leading batch axis.
            memory: the recurrent state, from `blank_memory` or the previous `Choice`.
            explore: makes the policy epsilon-greedy. With None it is greedy.
        """
        noise_key = None if explore is None else explore.key
        q_values, memory = self.observe(task, params, observations, memory, noise_key)
        action_mask = task.get_mask(observations)
        masked_q = mask_q_values(q_values, action_mask)
        if explore is None:
            action = masked_q.argmax(axis=-1).astype(jnp.int32)
        else:
            action, _ = sample_epsilon_greedy(
                explore.uniform, q_values, explore.epsilon, action_mask
            )
        return Choice(action, masked_q, memory)

    def warm_start(self, state: Any, params: Any) -> Any:
        """Return the initial `state` with the `params` of a previous run."""
        if hasattr(state, "_replace"):  # a NamedTuple
            return state._replace(params=params)
        return state.replace(params=params)

    @property
    def is_distributional(self) -> bool:
        """Whether the agent has a `distribution` method that gives the distribution of returns."""
        return False

    def adapt_task(self, task: Task) -> Task:
        """Return `task` with the observation encoding that this agent reads."""
        return task

    def fit_budget(self, steps: int) -> Self:
        """Return this agent without any buffer capacity that `steps` steps could never fill."""
        return self

    def get_fusion_limit(self, task: Task) -> int:
        """Return the largest `params`, in bytes, at which a fused CPU kernel is the faster one."""
        return 2**15

    def check_task(self, task: Task, is_episodic: bool) -> None:
        """Raise `JaxqlError` if the hyperparameters conflict with each other or with `task`."""

    def check_budget(self, steps: int | None) -> None:
        """Raise `JaxqlError` if a new run would learn nothing. `steps` is None for episodes."""

    def get_unused_fields(self, task: Task, steps: int | None) -> dict[str, str]:
        """Map each field that has no effect to the reason. `steps` is None for episodes."""
        return {}
