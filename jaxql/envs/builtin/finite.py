"""A finite Markov decision process that is defined by tables."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxql.envs.base import Environment, EnvParams, EnvState, overrides_any, spaces
from jaxql.envs.builtin.tables import parse_tables
from jaxql.envs.model import Board, Model
from jaxql.parsing import parse_int
from jaxql.xla.ops import insert_barrier

DEFAULT_TIME_LIMIT = 1000


@struct.dataclass
class FiniteState(EnvState):
    index: Array


@struct.dataclass
class FiniteParams(EnvParams):
    max_steps_in_episode: int = DEFAULT_TIME_LIMIT


class FiniteMDP(Environment):
    """An environment that is defined by transition and reward tables.

    Args:
        transitions: probabilities, as a 3-D array, a list with one matrix for each action, or a
            matrix with one row for each state-action pair. Matrices may be sparse.
        rewards: with shape `[states]` or `[states, actions]`, or in the layout of `transitions`.
        terminal: the terminal states, as indices or as one boolean for each state.
        start: the initial state, or a probability for each state.
        max_steps: the time limit. By default, episodes are truncated at 1,000 steps.
        mask: the legal actions, with shape `[states, actions]`. By default, all are legal.
        layout: "state_first" for `[state, action, next]`, or "action_first" for
            `[action, state, next]`. By default the shape decides, and a tie is "state_first".
        terminal_rewards: "pay" gives a terminal state's own reward on one extra step from it, and
            "ignore" omits it. The default is "pay" for rewards of shape `[states]`.
    """

    def __init__(
        self,
        transitions: object,
        rewards: object,
        terminal: object = (),
        start: object = 0,
        max_steps: int | None = None,
        *,
        mask: object = None,
        layout: str | None = None,
        terminal_rewards: str | None = None,
    ) -> None:
        model = parse_tables(
            transitions,
            rewards,
            terminal=terminal,
            start=start,
            mask=mask,
            layout=layout,
            terminal_rewards=terminal_rewards,
        )
        self._set_model(model, max_steps, board=None)

    @classmethod
    def from_model(
        cls, model: Model, max_steps: int | None = None, board: Board | None = None
    ) -> Self:
        """Return the environment of a `model` that is already valid."""
        env = cls.__new__(cls)
        env._set_model(model, max_steps, board)
        return env

    def _set_model(self, model: Model, max_steps: int | None, board: Board | None) -> None:
        self.tables, self.board = model, board
        self.has_limit = max_steps is not None
        self.max_steps = parse_int("max_steps", max_steps) if self.has_limit else DEFAULT_TIME_LIMIT
        if not model.mask.all() and not hasattr(self, "action_mask"):
            self.action_mask = lambda state, params: jnp.asarray(self.tables.mask)[state]

    @property
    def default_params(self) -> FiniteParams:
        return FiniteParams(self.max_steps)

    @property
    def num_actions(self) -> int:
        return self.tables.mask.shape[1]

    def reset_env(self, key: Array, params: EnvParams) -> tuple[Array, FiniteState]:
        initial_states = np.flatnonzero(self.tables.start).astype(np.int32)
        probabilities = self.tables.start[initial_states]
        uniform = insert_barrier(jax.random.uniform(key))
        if np.ptp(probabilities) == 0:  # a uniform distribution needs no search
            choice = (uniform * len(initial_states)).astype(jnp.int32)
        else:
            choice = jnp.searchsorted(jnp.asarray(probabilities.cumsum()), uniform, side="right")
        index = jnp.asarray(initial_states)[jnp.minimum(choice, len(initial_states) - 1)]
        return index, FiniteState(time=0, index=index)

    def step_env(self, key: Array, state: FiniteState, action: Array, params: EnvParams) -> tuple:
        model = self.tables
        cumulative = jnp.asarray(model.probability.cumsum(axis=-1)[..., :-1])[state.index, action]
        outcome = (cumulative <= jax.random.uniform(key)).sum()
        index, reward, terminated = (
            jnp.asarray(table)[state.index, action, outcome]
            for table in (model.next_state, model.reward, model.terminated)
        )
        return index, FiniteState(time=state.time + 1, index=index), reward, terminated, {}

    def action_space(self, params: EnvParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: EnvParams) -> spaces.Discrete:
        return spaces.Discrete(len(self.tables.start))

    def model(self, params: EnvParams) -> Model | None:
        """Return the tables, or None for a subclass that changes the dynamics or the mask."""
        is_overridden = overrides_any(self, FiniteMDP, "step_env", "reset_env")
        return None if is_overridden or hasattr(type(self), "action_mask") else self.tables
