"""`Model`: the transition tables of a finite environment, for planning."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxql.envs.base import Environment, gymnax, overrides_any
from jaxql.xla.compilation import compile_and_call


class TransitionEntry(NamedTuple):
    """One possible outcome of a state-action pair, in the order of Gymnasium's `P` tables."""

    probability: float
    next_state: int
    reward: float
    terminated: bool


class Model(NamedTuple):
    """A finite MDP. Pairs with fewer outcomes than others are padded with zero probabilities."""

    probability: np.ndarray  # [states, actions, outcomes]
    next_state: np.ndarray  # [states, actions, outcomes]
    reward: np.ndarray  # [states, actions, outcomes]
    terminated: np.ndarray  # [states, actions, outcomes]
    start: np.ndarray  # [states]: the initial state distribution
    mask: np.ndarray  # [states, actions]: True where the action is legal


class Board(NamedTuple):
    """The map of an environment whose states are cells in row-major order, for rendering."""

    rows: tuple[str, ...]
    moves: str = "^>v<"  # the direction of each action
    wind: tuple[int, ...] = ()  # the upward displacement in each column


def build_model(entries: Sequence[Sequence[Sequence[TransitionEntry]]], start: np.ndarray) -> Model:
    """Build a model from `entries[state][action]`, a list of outcomes. Every action is legal."""
    state_count, action_count = len(entries), len(entries[0])
    max_outcomes = max(len(outcomes) for row in entries for outcomes in row)
    table = np.zeros((state_count, action_count, max_outcomes, len(TransitionEntry._fields)))
    for state, row in enumerate(entries):
        for action, outcomes in enumerate(row):
            table[state, action, : len(outcomes)] = outcomes
    probability, next_state, reward, terminated = np.moveaxis(table, -1, 0)
    return Model(
        probability=probability,
        next_state=next_state.astype(np.int32),
        reward=reward,
        terminated=terminated > 0,
        start=start,
        mask=np.ones((state_count, action_count), bool),
    )


def enumerate_model(
    env: Any, params: object, make_state: Callable[[Array], object], terminal_state: int
) -> Model | None:
    """Build the model of a deterministic gymnax environment by taking each action in each state.

    `make_state` converts a state index to the environment's state. The result is None for a
    subclass that uses its key or another state class.
    """
    states = np.arange(env.observation_space(params).n, dtype=np.int32)
    actions = np.arange(env.action_space(params).n, dtype=np.int32)

    def step_pair(state: Array, action: Array) -> tuple:
        next_state, _, reward, terminated, _ = env.step_env(None, make_state(state), action, params)
        is_legal = env.action_mask(state, params)[action] if hasattr(env, "action_mask") else True
        initial_state, _ = env.reset_env(None, params)
        return next_state, reward, terminated, is_legal, initial_state == state

    step_all_pairs = jax.vmap(jax.vmap(step_pair, (None, 0)), (0, None))
    try:
        tables = compile_and_call(step_all_pairs, states, actions)
    except TypeError, AttributeError:
        return None
    next_state, reward, terminated, mask, is_initial = map(np.array, tables)
    reward[terminal_state], terminated[terminal_state] = 0, True
    return Model(
        probability=np.ones((*mask.shape, 1)),
        next_state=next_state[..., None],
        reward=reward.astype(float)[..., None],
        terminated=terminated[..., None],
        start=is_initial[:, 0].astype(float),
        mask=mask,
    )


def iter_slip_directions(
    action: int, forward_probability: float, side_probability: float
) -> Iterator[tuple[int, float]]:
    """Yield the direction `action` and its two perpendiculars, each with its probability."""
    yield action, forward_probability
    yield (action - 1) % 4, side_probability
    yield (action + 1) % 4, side_probability


def _build_frozen_lake_model(env: Any) -> Model:
    start_tile, hole_tile, goal_tile = 0, 2, 3  # 1 is frozen
    moves = (0, -1), (1, 0), (0, 1), (-1, 0)
    tiles = np.asarray(env.desc)
    goal_reward, hole_reward, step_reward = np.asarray(env.reward_schedule)
    terminal_rewards = {hole_tile: hole_reward, goal_tile: goal_reward}
    success_rate = env.success_rate if env.is_slippery else 1.0

    def list_outcomes(state: int, action: int) -> list[TransitionEntry]:
        if tiles.flat[state] in terminal_rewards:
            return [TransitionEntry(1.0, state, 0.0, terminated=True)]
        outcomes = []
        side_probability = (1 - success_rate) / 2
        for direction, probability in iter_slip_directions(action, success_rate, side_probability):
            cell = np.add(divmod(state, env.ncol), moves[direction])
            next_state = int(np.ravel_multi_index(tuple(cell), tiles.shape, mode="clip"))
            tile = int(tiles.flat[next_state])
            reward, terminated = terminal_rewards.get(tile, step_reward), tile in terminal_rewards
            outcomes.append(TransitionEntry(probability, next_state, reward, terminated))
        return outcomes

    entries = [[list_outcomes(state, action) for action in range(4)] for state in range(tiles.size)]
    return build_model(entries, (tiles.ravel() == start_tile).astype(float))


def find_model(env: Any, params: object) -> Model | None:
    """Return the model of a gymnax environment, or None unless it is known to match the code."""
    if overrides_any(env, Environment, "step", "reset") or getattr(env, "finite_horizon", False):
        return None
    if hasattr(type(env), "model"):
        return env.model(params)
    if not overrides_any(env, gymnax.environments.FrozenLake, "step_env", "reset_env"):
        return _build_frozen_lake_model(env)
    return None
