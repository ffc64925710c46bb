"""Temporal-difference targets.

`discount` is gamma, or 0 after a termination. It is not 0 after a truncation, because the next
observation still has a value.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxql.xla.ops import insert_barrier


def mask_q_values(q_values: Array, action_mask: Array | None) -> Array:
    """Set `q_values` to the dtype's minimum where `action_mask` is False.

    Both have shape `[..., num_actions]`. The fill value is finite because a terminal transition
    multiplies it by a discount of 0, and `0 * -inf` is NaN.
    """
    if action_mask is None:
        return q_values
    return jnp.where(action_mask, q_values, jnp.finfo(q_values.dtype).min)


def select_action_values(q_values: Array, action: Array) -> Array:
    """Index `q_values`, `[..., num_actions]`, by `action`, `[...]`.

    This is a masked sum because the gradient of indexing needs a scatter, which is slower.
    """
    is_selected = action[..., None] == jnp.arange(q_values.shape[-1])
    return jnp.where(is_selected, q_values, 0).sum(axis=-1)


def compute_td_target(reward: Array, discount: Array, next_q: Array) -> Array:
    """Return the one-step Q-learning target (Watkins, 1989).

    Args:
        reward: `[...]`.
        discount: `[...]`.
        next_q: the Q-values of the next observation, `[..., num_actions]`.
    """
    chex.assert_equal_shape([reward, discount])
    chex.assert_rank(next_q, reward.ndim + 1)
    return reward + discount * next_q.max(axis=-1)


class NStepReturns(NamedTuple):
    """For each step, the sums over a window of up to n steps that starts there."""

    reward: Array  # the discounted sum of the rewards
    discount: Array  # the product of the discounts
    last_time: Array  # the window's last step, whose next observation the target bootstraps from


def compute_n_step_returns(
    reward: Array, discount: Array, is_cut: Array, n_step: int
) -> NStepReturns:
    """Accumulate up to `n_step` rewards from each step. Each result has shape `[time, ...]`.

    Args:
        reward: `[time, ...]`.
        discount: `[time, ...]`.
        is_cut: `[time, ...]`. No window extends past such a step, or past the final step.
        n_step: the maximum length of a window.
    """
    chex.assert_equal_shape([reward, discount, is_cut])
    step_count = len(reward)
    time = lax.broadcasted_iota(jnp.int32, reward.shape, 0)
    is_cut = is_cut | (time == step_count - 1)
    padding = [(0, n_step - 1)] + [(0, 0)] * (reward.ndim - 1)
    padded = insert_barrier([jnp.pad(x, padding) for x in (reward, discount, is_cut)])

    reward_sum, discount_product, last_time, is_open = reward, discount, time, ~is_cut
    for offset in range(1, n_step):
        reward, discount, is_cut = (x[offset : offset + step_count] for x in padded)
        reward_sum = jnp.where(is_open, reward_sum + discount_product * reward, reward_sum)
        discount_product = jnp.where(is_open, discount_product * discount, discount_product)
        last_time = last_time + is_open.astype(jnp.int32)
        is_open = is_open & ~is_cut
    return insert_barrier(NStepReturns(reward_sum, discount_product, last_time))


def compute_lambda_returns(
    reward: Array, discount: Array, is_cut: Array, next_value: Array, td_lambda: Array | float
) -> Array:
    """Return the Q(lambda) targets (Peng and Williams, 1996), with shape `[time, ...]`.

    Args:
        reward: `[time, ...]`.
        discount: `[time, ...]`.
        is_cut: `[time, ...]`. Such a step, like the final one, bootstraps fully from `next_value`.
        next_value: the maximum Q-value of each next observation, before any reset, `[time, ...]`.
        td_lambda: the weight of the next step's return against `next_value`.
    """
    chex.assert_equal_shape([reward, discount, is_cut, next_value])

    def step_backward(next_return: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, discount, is_cut, next_value = inputs
        mixed_value = next_value + td_lambda * (next_return - next_value)
        lambda_return = reward + discount * jnp.where(is_cut, next_value, mixed_value)
        return lambda_return, lambda_return

    inputs = reward, discount, is_cut, next_value
    _, lambda_returns = lax.scan(step_backward, next_value[-1], inputs, reverse=True)
    return lambda_returns


def compute_softmax_policy(q_values: Array, temperature: Array | float) -> tuple[Array, Array]:
    """Return the policy of Munchausen DQN (Vieillard et al., 2020), and its scaled logarithm.

    Args:
        q_values: `[..., num_actions]`.
        temperature: the softmax temperature, in the units of `q_values`.

    Returns:
        policy: `softmax(q_values / temperature)`, `[..., num_actions]`.
        scaled_log_policy: `temperature * log(policy)`, which is finite for masked actions too.
    """
    advantage = jnp.maximum(q_values - q_values.max(axis=-1, keepdims=True), -100 * temperature)
    log_policy = jax.nn.log_softmax(advantage / temperature)
    return jnp.exp(log_policy), temperature * log_policy
