"""Composite observation and action spaces."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Doors, train_tabular

import jaxql
from jaxql.envs.spaces import ActionSpec, ObservationSpec


def test_discrete_observations_have_unique_indices():
    space = spaces.Tuple(
        (spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(2))
    )
    example = np.int64(0), np.zeros(2, int), np.zeros(2, np.int8)
    spec = ObservationSpec.from_example(example, space).as_indices()
    rows = np.array(list(itertools.product((-1, 0, 1), range(2), range(4), range(2), range(2))))
    observations = rows[:, 0], rows[:, 1:3], rows[:, 3:]
    assert spec.count == 96
    assert spec.to_index(observations).tolist() == list(range(96))
    jax.tree.map(np.testing.assert_array_equal, spec.from_index(jnp.arange(96)), observations)


def test_multi_discrete_actions_are_decoded_and_masked():
    spec = ActionSpec.from_space(spaces.MultiDiscrete([2, 3], start=[0, 5]), "test")
    assert spec.decode(np.arange(6)).tolist() == [[a, b] for a in (0, 1) for b in (5, 6, 7)]
    assert spec.expand_mask(np.array([0, 1, 1, 0, 1])).tolist() == [0, 0, 0, 1, 0, 1]


def test_oversized_action_space_is_rejected():
    with pytest.raises(jaxql.JaxqlError, match="8,192 combinations of actions; the limit is 4,096"):
        ActionSpec.from_space(spaces.MultiBinary(13), "test")


class MixedObservationDoors(Doors):
    """Three bits, observed as an index, a vector and an image. Each correct bit gives 1."""

    def reset_env(self, key, params):
        door = jax.random.randint(key, (3,), 0, 2)
        image = jnp.zeros((20, 20, 1), jnp.uint8).at[3, 5, 0].set(jnp.uint8(255 * door[2]))
        observation = {"index": door[0] + 7, "arrays": (1e4 + door[1] * jnp.ones(2), image)}
        return observation, super().reset_env(key, params)[1].replace(door=door)

    def step_env(self, key, state, action, params):
        observation, next_state = self.reset_env(key, params)
        return (
            observation,
            next_state.replace(time=state.time + 1),
            (action == state.door).sum(),
            False,
            {},
        )

    def action_space(self, params):
        return spaces.MultiBinary(3)

    def observation_space(self, params):
        boxes = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(0, 255, (20, 20, 1), np.uint8)
        return spaces.Dict(index=spaces.Discrete(2, start=7), arrays=spaces.Tuple(boxes))


@pytest.mark.slow
def test_network_learns_from_mixed_observation():
    hyperparameters = {
        "hidden": (16,),
        "filters": 2,
        "batch_size": 32,
        "gamma": 0,
        "buffer_size": 4096,
    }
    result = jaxql.train(
        "dqn", MixedObservationDoors(), seeds=1, steps=10_000, width=1, **hyperparameters
    )
    assert result.final_returns[0] == 30
    observation = {"arrays": [[1e4 + 1] * 2, np.zeros((20, 20, 1))], "index": 8}
    assert result.policy()(observation).tolist() == [1, 1, 0]


class OffsetSpaceDoors(Doors):
    def reset_env(self, key, params):
        door, state = super().reset_env(key, params)
        return (door + 1, jnp.array([4, 5])), state

    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action + 5, params)

    def action_space(self, params):
        return spaces.Discrete(3, start=-5)

    def observation_space(self, params):
        return spaces.Tuple((spaces.Discrete(3, start=1), spaces.Box(4, 5, (2,), int)))


@pytest.mark.slow
def test_table_learns_on_spaces_with_offsets():
    result = train_tabular(OffsetSpaceDoors())
    assert result.final_returns.tolist() == [10, 10]
    assert [result.policy()((door, [4, 5])) for door in (1, 2, 3)] == [-5, -4, -3]
