"""A one-dimensional corridor with the goal at its right end."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxql import fields
from jaxql.envs.base import Environment, EnvParams, EnvState, spaces
from jaxql.envs.model import Model, enumerate_model


@struct.dataclass
class GridState(EnvState):
    cell: Array


@struct.dataclass
class GridParams(EnvParams):
    length: int = fields.setting(5, "number of cells", low=2, high=1000)
    step_reward: float = fields.setting(-1.0, "reward for a move")
    goal_reward: float = fields.setting(10.0, "reward for the move onto the goal")
    max_steps_in_episode: int = 1000


class Grid(Environment):
    """A row of cells. Episodes start in the first cell, and terminate in the last.

    Action 0 moves left and action 1 moves right. Keyword arguments set the fields of `GridParams`.
    """

    num_actions = 2

    def __init__(self, **params: object) -> None:
        self._params = GridParams(**fields.parse_fields(GridParams(), params, "Grid parameter"))

    @property
    def default_params(self) -> GridParams:
        return self._params

    def reset_env(self, key: Array, params: GridParams) -> tuple[Array, GridState]:
        return jnp.int32(0), GridState(time=0, cell=jnp.int32(0))

    def step_env(self, key: Array, state: GridState, action: Array, params: GridParams) -> tuple:
        cell = jnp.clip(state.cell + 2 * action - 1, 0, params.length - 1)
        is_goal = cell == params.length - 1
        reward = jnp.where(is_goal, params.goal_reward, params.step_reward)
        return cell, GridState(time=state.time + 1, cell=cell), reward, is_goal, {}

    def action_space(self, params: GridParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(2)

    def observation_space(self, params: GridParams) -> spaces.Discrete:
        return spaces.Discrete(params.length)

    def model(self, params: GridParams) -> Model | None:
        return enumerate_model(
            self, params, lambda cell: GridState(0, cell), terminal_state=params.length - 1
        )
