"""The coin change problem: pay an amount with the fewest coins."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxql import fields
from jaxql.envs.base import Environment, EnvParams, EnvState, spaces
from jaxql.envs.model import Model, enumerate_model
from jaxql.errors import JaxqlError
from jaxql.parsing import parse_ints

MAX_AMOUNT = 1_000_000
MAX_COINS = 32


@struct.dataclass
class CoinsState(EnvState):
    remaining: Array


@struct.dataclass
class CoinsParams(EnvParams):
    coins: tuple[int, ...] = fields.setting((1, 2, 5), "the coin denominations", high=2**31 - 1)
    amount: int = fields.setting(13, "the amount to pay", low=0, high=MAX_AMOUNT)
    goal_reward: float = fields.setting(20.0, "extra reward for reaching zero")
    max_steps_in_episode: int = MAX_AMOUNT  # never truncates an episode


def parse_coins(coins: object) -> tuple[int, ...]:
    """Return the distinct denominations in `coins`, a sequence or text, in ascending order."""
    denominations = tuple(sorted(set(parse_ints("a coin", coins, high=2**31 - 1))))
    if not 1 <= len(denominations) <= MAX_COINS:
        raise JaxqlError(f"give from 1 to {MAX_COINS} different coins, not {len(denominations)}")
    return denominations


class Coins(Environment):
    """The state is the remaining amount. An action subtracts one coin, for a reward of -1.

    Coins above the remaining amount are masked. A state with no legal coin is terminal, with a
    penalty that exceeds the cost of any solution. Keyword arguments set fields of `CoinsParams`.
    """

    def __init__(self, coins: object = (1, 2, 5), amount: int = 13, **params: object) -> None:
        params = {"coins": parse_coins(coins), "amount": amount, **params}
        self._params = CoinsParams(**fields.parse_fields(CoinsParams(), params, "Coins parameter"))

    @property
    def default_params(self) -> CoinsParams:
        return self._params

    @property
    def num_actions(self) -> int:
        return len(self._params.coins)

    def action_mask(self, remaining: Array, params: CoinsParams) -> Array:
        return jnp.asarray(params.coins) <= remaining

    def reset_env(self, key: Array, params: CoinsParams) -> tuple[Array, CoinsState]:
        return jnp.int32(params.amount), CoinsState(time=0, remaining=jnp.int32(params.amount))

    def step_env(
        self, key: Array | None, state: CoinsState, action: Array, params: CoinsParams
    ) -> tuple:
        coin = jnp.asarray(params.coins)[action]
        is_legal = coin <= state.remaining
        remaining = jnp.where(is_legal, state.remaining - coin, state.remaining)
        is_solved = remaining == 0
        is_dead_end = ~is_solved & ~(is_legal & self.action_mask(remaining, params).any())
        reward = (
            jnp.where(is_legal, -1.0, 0.0)
            + jnp.where(is_solved, params.goal_reward, 0.0)
            - jnp.where(is_dead_end, params.amount + 1.0, 0.0)
        )
        next_state = CoinsState(time=state.time + 1, remaining=remaining)
        return remaining, next_state, reward, is_solved | is_dead_end, {}

    def action_space(self, params: CoinsParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(len((params or self._params).coins))

    def observation_space(self, params: CoinsParams) -> spaces.Discrete:
        return spaces.Discrete(params.amount + 1)

    def model(self, params: CoinsParams) -> Model | None:
        return enumerate_model(
            self, params, lambda remaining: CoinsState(0, remaining), terminal_state=0
        )
