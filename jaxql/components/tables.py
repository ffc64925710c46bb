"""The data structures of n-step and Dyna-Q learning (Sutton and Barto, chapters 7 and 8)."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxql.xla.ops import set_cell


class NStepBuffer(NamedTuple):
    """The last n steps, oldest first. Each array has shape `[n_step]`."""

    state: Array
    action: Array
    reward: Array  # the discounted sum of the rewards since that step
    discount: Array  # the product of the discounts since that step
    is_pending: Array  # whether the step's Q-value has yet to be updated

    @classmethod
    def init(cls, n_step: int) -> Self:
        indices, zeros = jnp.zeros(n_step, jnp.int32), jnp.zeros(n_step)
        return cls(indices, indices, zeros, zeros, is_pending=jnp.zeros(n_step, bool))

    def append_step(self, state: Array, action: Array, reward: Array, gamma: Array | float) -> Self:
        """Drop the oldest step, append a new one, and add its `reward` to every step's sum."""
        discount = _shift_in(self.discount, 1.0)
        return type(self)(
            state=_shift_in(self.state, state),
            action=_shift_in(self.action, action),
            reward=_shift_in(self.reward, 0.0) + discount * reward,
            discount=discount * gamma,
            is_pending=_shift_in(self.is_pending, True),
        )

    def pop_ready(self, is_cut: Array) -> tuple[Array, Self]:
        """Return a mask of the steps to update now, and the buffer in which they are not pending.

        Those are the oldest step, which has n rewards, or all pending steps if `is_cut`.
        """
        is_oldest = jnp.arange(len(self.is_pending)) == 0
        is_ready = self.is_pending & (is_cut | is_oldest)
        return is_ready, self._replace(is_pending=self.is_pending & ~is_ready)


def _shift_in(array: Array, value: Array | float) -> Array:
    return jnp.append(array[1:], value)


class ModelTransition(NamedTuple):
    """One step between two rows of a Q-table."""

    state: Array
    action: Array
    reward: Array
    next_state: Array
    terminated: Array
    next_mask: Array | None


class DynaModel(NamedTuple):
    """The latest outcome of each state-action pair. Tables are `[num_states, num_actions]`."""

    reward: Array
    next_state: Array  # -1 until the pair is visited
    terminated: Array
    action_masks: Array | None  # each state's legal actions; None if the task has no mask
    visited_pairs: Array  # flat indices into the tables, of which `visited_count` are valid
    visited_count: Array

    @classmethod
    def init(cls, num_states: int, num_actions: int, has_mask: bool) -> Self:
        shape = num_states, num_actions
        return cls(
            reward=jnp.zeros(shape),
            next_state=jnp.full(shape, -1, jnp.int32),
            terminated=jnp.zeros(shape, bool),
            action_masks=jnp.zeros(shape, bool) if has_mask else None,
            visited_pairs=jnp.zeros(num_states * num_actions + 1, jnp.int32),
            visited_count=jnp.int32(0),
        )

    def record_transition(self, transition: ModelTransition, is_active: Array | bool) -> Self:
        """Store the outcome of `transition`, if `is_active`."""
        pair = transition.state, transition.action

        def write_cell(table: Array, value: Array) -> Array:
            return set_cell(table, pair, jnp.where(is_active, value, table[pair]))

        action_masks = self.action_masks
        if action_masks is not None and transition.next_mask is not None:
            row = transition.next_state
            next_mask = jnp.where(is_active, transition.next_mask, action_masks[row])
            action_masks = action_masks.at[row].set(next_mask)
        # The pair is always written after the valid entries, and counted only if it is new.
        flat_index = transition.state * self.reward.shape[1] + transition.action
        is_new = is_active & (self.next_state[pair] < 0)
        return type(self)(
            reward=write_cell(self.reward, transition.reward),
            next_state=write_cell(self.next_state, transition.next_state),
            terminated=write_cell(self.terminated, transition.terminated),
            action_masks=action_masks,
            visited_pairs=set_cell(self.visited_pairs, (self.visited_count,), flat_index),
            visited_count=self.visited_count + is_new.astype(jnp.int32),
        )

    def sample_transition(self, uniform: Array) -> ModelTransition:
        """Return the transition of a visited pair, selected by a random number in [0, 1)."""
        count = self.visited_count
        index = jnp.minimum((uniform * count).astype(jnp.int32), count - 1)
        state, action = jnp.divmod(self.visited_pairs[index], self.reward.shape[1])
        next_state = self.next_state[state, action]
        return ModelTransition(
            state=state,
            action=action,
            reward=self.reward[state, action],
            next_state=next_state,
            terminated=self.terminated[state, action],
            next_mask=None if self.action_masks is None else self.action_masks[next_state],
        )
