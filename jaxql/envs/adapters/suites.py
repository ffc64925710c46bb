"""Wrappers that give pgx and Jumanji environments the gymnax interface."""

import inspect
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxql.envs.base import Environment
from jaxql.envs.spaces import Masked
from jaxql.errors import JaxqlError, import_optional
from jaxql.parsing import parse_choice


class JumanjiState(NamedTuple):
    inner: object  # Jumanji's state
    steps: Array


class _SuiteEnv(Environment):
    """An environment with no params and no declared observation space."""

    default_params = None

    def observation_space(self, params: None) -> None:
        return None


class PgxEnv(_SuiteEnv):
    """A single-player pgx game."""

    def __init__(self, game: Any) -> None:
        if game.num_players != 1:
            raise JaxqlError(
                f"pgx:{game.id} has {game.num_players} players; choose a single-player game"
            )
        self.game = game

    def reset_env(self, key: Array, params: None) -> tuple:
        state = self.game.init(key)
        return Masked(state.observation, state.legal_action_mask), state

    def step_env(self, key: Array, state: object, action: Array, params: None) -> tuple:
        next_state = self.game.step(state, action, key)
        observation = Masked(next_state.observation, next_state.legal_action_mask)
        return observation, next_state, next_state.rewards[0], next_state.terminated, {}

    def is_truncated(self, state: Any, params: None) -> Array:
        return state.truncated

    def action_space(self, params: None) -> gymnasium.Space:
        return gymnasium.spaces.Discrete(self.game.num_actions)


def _extract_mask(observation: Any) -> object:
    """Move the `action_mask` field of a Jumanji observation, if it has one, into a `Masked`."""
    if not hasattr(observation, "action_mask"):
        return observation
    arrays = observation._asdict() if hasattr(observation, "_asdict") else dict(vars(observation))
    mask = jnp.asarray(arrays.pop("action_mask"), bool).reshape(-1)
    return Masked(arrays, mask)


class JumanjiEnv(_SuiteEnv):
    """A single-agent Jumanji environment.

    Jumanji reports its time limit as a termination. Here it is one only if the time is observed.
    """

    def __init__(self, game: Any) -> None:
        if hasattr(game, "num_agents") or game.reward_spec.shape:
            raise JaxqlError(
                f"{type(game).__name__} has several agents; choose a single-agent environment"
            )
        self.game = game
        self._action_sizes = getattr(game.action_spec, "num_values", None)
        self.time_limit = getattr(game, "time_limit", None)
        self.finite_horizon = hasattr(game.observation_spec, "step_count")

    def reset_env(self, key: Array, params: None) -> tuple:
        state, timestep = self.game.reset(jax.random.bits(key, (2,), jnp.uint32))
        return _extract_mask(timestep.observation), JumanjiState(state, jnp.int32(0))

    def step_env(self, key: Array, state: JumanjiState, action: Array, params: None) -> tuple:
        inner, timestep = self.game.step(state.inner, action)
        state = JumanjiState(inner, state.steps + 1)
        observation = _extract_mask(timestep.observation)
        terminated = timestep.last() & ~self.is_truncated(state, params)
        if isinstance(observation, Masked):  # a state with no legal action is terminal
            terminated |= ~observation.mask.any()
        return observation, state, timestep.reward, terminated, {}

    def is_truncated(self, state: JumanjiState, params: None) -> Array:
        return state.steps >= (self.time_limit or 2**31 - 1)

    def action_space(self, params: None) -> gymnasium.Space:
        if self._action_sizes is None:  # continuous actions, which `ActionSpec` rejects
            return gymnasium.spaces.Box(0, 1)
        sizes = np.asarray(self._action_sizes)
        if sizes.ndim:
            return gymnasium.spaces.MultiDiscrete(sizes)
        return gymnasium.spaces.Discrete(int(sizes))


def make_pgx_env(name: str, **options: object) -> PgxEnv:
    """Construct the pgx game `name`. `options` are the arguments of its class."""
    pgx = import_optional("pgx", "suites")
    game = pgx.make(parse_choice("pgx game", name, pgx.available_envs()))
    if unknown_options := options.keys() - inspect.signature(type(game)).parameters.keys():
        raise JaxqlError(f"pgx:{name} has no option {min(unknown_options)}")
    return PgxEnv(type(game)(**options) if options else game)


def make_jumanji_env(name: str, **options: object) -> JumanjiEnv:
    """Construct the Jumanji environment `name`. `options` go to `jumanji.make`."""
    jumanji = import_optional("jumanji", "suites")
    name = parse_choice("Jumanji environment", name, sorted(jumanji.registered_environments()))
    return JumanjiEnv(jumanji.make(name, **options))
