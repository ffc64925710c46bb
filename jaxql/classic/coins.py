"""The coin change problem, solved by Q-learning on the `Coins` environment."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxql import api
from jaxql.agents.tabular import q_update
from jaxql.envs.builtin.coins import Coins, CoinsParams, CoinsState
from jaxql.xla.compilation import compile_and_call

IMPOSSIBLE = -1
MIN_TABLE_ROWS = 2**14


class CoinChange(NamedTuple):
    """A solution to the coin change problem."""

    # `IMPOSSIBLE` if no solution exists, or None if an uncertified search found none.
    count: int | None  # type: ignore[assignment]  # shadows `tuple.count`
    coins: list[int]  # in descending order
    certified: bool  # whether the solution is proven optimal
    transitions: int  # the number of environment steps in training


class _SweepCarry(NamedTuple):
    q_table: Array
    has_changed: Array
    sweep_count: Array


def _sweep_until_converged(params: CoinsParams, amount: Array) -> tuple[Array, Array]:
    """Update every pair of a coin and an amount up to `amount`, until the table stops changing.

    With `alpha` and `gamma` at 1 and the amounts in ascending order, the first sweep is exact. The
    second sweep changes nothing, which proves it.

    Returns:
        q_table: shape `[params.amount + 1, len(params.coins)]`.
        sweep_count: the number of sweeps.
    """
    env, action_count = Coins(), len(params.coins)

    def update_pair(pair_index: Array, q_table: Array) -> Array:
        remaining, action = lax.div(pair_index, action_count) + 1, lax.rem(pair_index, action_count)
        state = CoinsState(time=0, remaining=remaining)
        next_remaining, _, reward, terminated, _ = env.step_env(None, state, action, params)
        q_table, _ = q_update(
            q_table,
            state=remaining,
            action=action,
            reward=reward,
            next_state=next_remaining,
            terminated=terminated,
            alpha=1.0,
            gamma=1.0,
            next_mask=env.action_mask(next_remaining, params),
        )
        return q_table

    def run_sweep(carry: _SweepCarry) -> _SweepCarry:
        q_table = lax.fori_loop(0, amount * action_count, update_pair, carry.q_table)
        return _SweepCarry(q_table, (q_table != carry.q_table).any(), carry.sweep_count + 1)

    initial_carry = _SweepCarry(
        q_table=jnp.zeros((params.amount + 1, action_count)),
        has_changed=jnp.array(True),
        sweep_count=jnp.int32(0),
    )
    carry = lax.while_loop(lambda carry: carry.has_changed, run_sweep, initial_carry)
    return carry.q_table, carry.sweep_count


def _roll_out_greedy_policy(
    q_table: np.ndarray, coins: tuple[int, ...], amount: int
) -> list[int] | None:
    """Return the coins that the greedy policy selects, or None if they do not sum to `amount`."""
    action_mask = np.array(coins) <= np.arange(amount + 1)[:, None]
    greedy_actions = np.where(action_mask, q_table[: amount + 1], -np.inf).argmax(axis=1)
    coin_by_remaining = np.array(coins)[greedy_actions].tolist()
    solution, remaining = [], amount
    while remaining >= min(coins):
        coin = coin_by_remaining[remaining]
        solution.append(coin)
        remaining -= coin
    return solution if remaining == 0 else None


def _select_shortest(solutions: Iterable[list[int] | None]) -> list[int] | None:
    return min((x for x in solutions if x is not None), key=len, default=None)


def _solve_with_lookahead(
    q_table: np.ndarray, coins: tuple[int, ...], amount: int
) -> list[int] | None:
    """Return the shortest solution that takes any first coin and then acts greedily, or None."""
    if amount == 0:
        return []
    solutions = []
    for first_coin in coins:
        if first_coin <= amount:
            other_coins = _roll_out_greedy_policy(q_table, coins, amount - first_coin)
            if other_coins is not None:
                solutions.append([first_coin, *other_coins])
    return _select_shortest(solutions)


def fewest_coins(coins: Iterable[int] | str, amount: int) -> CoinChange:
    """Find the fewest coins that sum to `amount`, by exact Q-learning over every smaller amount.

    Args:
        coins: up to 32 denominations, each of which may be used any number of times.
        amount: from 0 to 1,000,000.

    Returns:
        change: a named tuple of `count` (-1 if no solution exists), `coins`, `certified` and
            `transitions`. It is always certified: the last sweep left the Q-table unchanged.
    """
    params = Coins(coins, amount).default_params
    # Rounding up to a power of 2 lets similar amounts use the same compiled program.
    row_count = max(MIN_TABLE_ROWS, 2 ** params.amount.bit_length())

    def learn_q_table(coins: tuple[int, ...], amount: Array) -> tuple[Array, Array]:
        table_params = CoinsParams(coins=coins, amount=row_count - 1, goal_reward=0.0)
        return _sweep_until_converged(table_params, amount)

    q_table, sweep_count = compile_and_call(
        learn_q_table, np.array(params.coins, np.int32), np.int32(params.amount)
    )
    solution = _roll_out_greedy_policy(q_table, params.coins, params.amount)
    return CoinChange(
        count=IMPOSSIBLE if solution is None else len(solution),
        coins=sorted(solution or [], reverse=True),
        certified=True,
        transitions=int(sweep_count) * params.amount * len(params.coins),
    )


def classic_coins(
    coins: Iterable[int] | str,
    amount: int,
    episodes: int | None = None,
    seeds: int | str | Sequence[int] = 1,
) -> tuple[CoinChange, list[int | None]]:
    """Solve the problem of `fewest_coins` by epsilon-greedy Q-learning, with the `classic` preset.

    Args:
        episodes: the training budget of each seed; 80 by default.
        seeds: a count from 0, a range or a list.

    Returns:
        change: the best solution of any seed, as for `fewest_coins`. It is not certified, and its
            `count` is None if no seed found a solution.
        counts: the number of coins in each seed's solution, or None where it found none.
    """
    params = Coins(coins, amount).default_params
    result = api.train(
        "tabular",
        "Coins",
        env_params={"coins": params.coins, "amount": params.amount},
        preset="classic",
        episodes=episodes,
        seeds=seeds,
        eval_points=0,
        device="cpu",
    )
    q_tables = result.parameters[0]["table"][:, 0]  # `[seeds, states, actions]`
    solutions = [_solve_with_lookahead(table, params.coins, params.amount) for table in q_tables]
    best_solution = _select_shortest(solutions)
    change = CoinChange(
        count=None if best_solution is None else len(best_solution),
        coins=sorted(best_solution or [], reverse=True),
        certified=False,
        transitions=int(result.log.steps.sum()),
    )
    return change, [None if solution is None else len(solution) for solution in solutions]
