"""The custom code that trained the run directories in `fixtures/*-custom`. Never change it."""

from typing import NamedTuple

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import optax

import jaxql


class Mine(jaxql.envs.Grid):
    def step_env(self, key, state, action, params):
        observation, state, reward, terminated, info = super().step_env(key, state, action, params)
        return observation, state, 2 * reward, terminated, info


class HostCorridor(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(5), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.time = 0
        return 0, {}

    def step(self, action):
        self.cell, self.time = max(0, self.cell + 2 * int(action) - 1), self.time + 1
        return self.cell, -1.0, self.cell == 4, self.time == 20, {}


class CountingState(NamedTuple):
    params: jax.Array
    position: tuple


class Counting(jaxql.Agent):
    """Adds `increment` to every Q-value at each step."""

    increment: float = 1.0
    steps_per_round = 1

    def init(self, task, key):
        return CountingState(jnp.zeros((task.num_states, task.num_actions)), task.reset(key))

    def step(self, task, state, key, clock):
        position, transition = task.step(key, state.position, 1, task.reset(key))
        tally = jaxql.Tally(steps=1, episodes=transition.done, returns=transition.reward, updates=1)
        return CountingState(state.params + self.increment, position), tally

    def q_values(self, task, params, observations):
        return params[observations]


def make_custom_dqn(activation=nn.tanh, loss=optax.losses.log_cosh):
    return jaxql.DQN(
        network=nn.Sequential([nn.Dense(4), activation, nn.Dense(2)]),
        optimizer=optax.rmsprop,
        loss=loss,
        num_envs=2,
        rollout_steps=8,
        n_step=2,
        batch_size=8,
        buffer_size=64,
        updates_per_round=2,
    )
