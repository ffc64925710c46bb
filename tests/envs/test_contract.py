"""gymnax environments as users write them: each is adapted correctly, or rejected with a cause."""

import dataclasses
import subprocess
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from helpers import TINY_DQN, Counter, Doors, DoorState, make_env_task, train_tabular

import jaxql
from jaxql.envs import registry
from jaxql.envs.base import Environment, EnvParams, spaces


def collect_transitions(task, step_count, action=None):
    """Return `step_count` transitions with the constant `action`, or with random actions."""

    def step(state, key):
        random_action = jax.random.randint(key, (), 0, task.num_actions)
        return task.step(key, state, random_action if action is None else action, task.reset(key))

    keys = jax.random.split(jax.random.key(0, impl="philox4x32"), step_count)
    _, transitions = jax.jit(lambda: jax.lax.scan(step, task.reset(keys[0]), keys))()
    return jax.device_get(transitions)


class FiniteHorizonCounter(Counter):
    finite_horizon = True


@pytest.mark.parametrize(
    "env",
    [
        "DiscountingChain",
        pytest.param("BernoulliBandit", marks=pytest.mark.slow),
        pytest.param("GaussianBandit", marks=pytest.mark.slow),
        pytest.param("MetaMaze", marks=pytest.mark.slow),
        FiniteHorizonCounter(),
    ],
)
def test_finite_horizon_limit_terminates(env):
    transitions = collect_transitions(make_env_task(env), 401)
    assert transitions.truncated.any() and transitions.terminated[transitions.truncated].all()


@struct.dataclass
class InheritedLimitParams(EnvParams):
    prize: float = 1.0


class Corridor(Environment):
    """Six cells in a row. Entering the last gives a reward of 1 and terminates the episode."""

    default_params = InheritedLimitParams()

    def make_state(self, time, cell):
        return DoorState(time, cell)

    def reset_env(self, key, params):
        return jnp.int32(0), self.make_state(0, 0)

    def step_env(self, key, state, action, params):
        cell = jnp.maximum(state.door + 2 * action - 1, 0)
        next_state = self.make_state(getattr(state, "time", 0) + 1, cell)
        return cell, next_state, jnp.where(cell == 5, 1.0, 0.0), cell == 5, {}

    def action_space(self, params):
        return gymnasium.spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Discrete(6)


class CustomTruncationCorridor(Corridor):
    def is_truncated(self, state, params):
        return state.time >= 50


@struct.dataclass
class StateWithoutTime:
    door: int


class CorridorWithoutTime(Corridor):
    default_params = None

    def make_state(self, time, cell):
        return StateWithoutTime(cell)


@pytest.mark.parametrize("env_class", [Corridor, CustomTruncationCorridor, CorridorWithoutTime])
def test_undeclared_limit_does_not_truncate(env_class):
    transitions = collect_transitions(make_env_task(env_class()), 10, action=1)
    assert transitions.terminated.tolist() == [0, 0, 0, 0, 1] * 2
    assert not transitions.truncated.any()


@pytest.mark.slow
@pytest.mark.parametrize("env_class", [Corridor, CustomTruncationCorridor, CorridorWithoutTime])
def test_undeclared_limit_trains(env_class):
    assert train_tabular(env_class()).final_returns.tolist() == [1, 1]


def test_custom_is_truncated_is_applied():
    transitions = collect_transitions(make_env_task(CustomTruncationCorridor()), 100, action=0)
    assert np.flatnonzero(transitions.truncated).tolist() == [49, 99]


def test_inherited_limit_is_rejected_without_termination():
    env = Doors()
    env.default_params = InheritedLimitParams()
    with pytest.raises(jaxql.JaxqlError, match="inherits gymnax's max_steps_in_episode of 1"):
        make_env_task(env)
    task = registry.find_env(env)[0].make_task({"max_steps_in_episode": 1})
    assert collect_transitions(task, 2).truncated.tolist() == [True, True]


class ConstantTimeCounter(Counter):
    def step_env(self, key, state, action, params):
        return jnp.zeros(1), state, 1.0, False, {}


def test_limit_applies_when_state_does_not_count_steps():
    transitions = collect_transitions(make_env_task(ConstantTimeCounter(3)), 7)
    assert transitions.truncated.tolist() == [0, 0, 1, 0, 0, 1, 0]


class ConstantReward(Doors):
    def step_env(self, key, state, action, params):
        return jnp.int32(0), state.replace(time=state.time + 1), 0.1, False, {}


@pytest.mark.slow
def test_long_episode_return_has_no_rounding_drift():
    result = train_tabular(
        ConstantReward(),
        env_params={"max_steps_in_episode": 10**6},
        seeds=1,
        width=1,
        steps=10**6,
        eval_points=0,
        eval_episodes=1,
    )
    assert result.final_returns[0] == pytest.approx(100_000, abs=0.1)
    assert result.log.returns.sum() == pytest.approx(100_000, abs=0.1)


@pytest.mark.parametrize(
    ("env", "max_return"),
    [
        pytest.param((ConstantReward(), None), 1000, marks=pytest.mark.slow),
        ("gymnasium:CliffWalking-v1", -1000),
    ],
)
@pytest.mark.slow
def test_default_limit_truncations_are_reported(env, max_return):
    result = train_tabular(
        env, steps=1, eval_episodes=3, epsilon=0, learning_rate=1e-9, initial_value=-100
    )
    assert result.final_returns[0] <= max_return + 0.01
    assert result.cut_episodes.tolist() == [3, 3]
    assert "6 of 6 evaluation episodes were" in str(jaxql.summary(result))


@pytest.mark.slow
def test_declared_limit_truncations_are_not_reported():
    assert not train_tabular(Doors()).cut_episodes.any()


class OneBasedDoors(Doors):
    def reset_env(self, key, params):
        observation, state = super().reset_env(key, params)
        return observation + 1, state


class EmptyMaskDoors(Doors):
    def action_mask(self, observation, params):
        return jnp.full(3, observation != 2)


class NaNRewardDoors(Doors):
    """Returns NaN at step 900, which the probe before training does not reach."""

    default_params = EnvParams(max_steps_in_episode=1000)

    def step_env(self, key, state, action, params):
        observation, state, reward, *rest = super().step_env(key, state, action, params)
        return observation, state, jnp.where(state.time == 900, jnp.nan, reward), *rest


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (OneBasedDoors(), "outside its discrete space"),
        pytest.param(EmptyMaskDoors(), "no legal action", marks=pytest.mark.slow),
        pytest.param(NaNRewardDoors(), "reward that is NaN", marks=pytest.mark.slow),
    ],
)
def test_contract_violation_stops_training(env, message):
    with pytest.raises(jaxql.JaxqlError, match=message):
        train_tabular(env)


class PromotedStateCounter(Counter):
    def reset_env(self, key, params):
        return jnp.zeros(1, int), DoorState(time=0, door=False)

    def step_env(self, key, state, action, params):
        state = DoorState(state.time + 1, state.door + 2)
        return jnp.full(1, state.door / 4), state, state.door, False, {}


def test_reset_dtypes_are_promoted_to_step_dtypes():
    transitions = collect_transitions(make_env_task(PromotedStateCounter(3)), 4)
    assert transitions.reward.tolist() == [2, 4, 6, 2]
    assert transitions.next_observation.ravel().tolist() == [0.5, 1, 1.5, 0.5]


def sample_gamma_plus_binomial(key):
    return jax.random.gamma(key, 3.0) + jax.random.binomial(jax.random.fold_in(key, 1), 4, 0.5)


@pytest.mark.parametrize(
    ("sample_reward", "expected_mean"),
    [
        (lambda key: jax.random.poisson(key, 20.0), 20),
        pytest.param(sample_gamma_plus_binomial, 5, marks=pytest.mark.slow),
        (lambda key: key[0] % 2, 0.5),  # indexes a raw key
    ],
)
def test_env_receives_key_type_that_it_accepts(sample_reward, expected_mean):
    class RandomReward(Counter):
        def step_env(self, key, state, action, params):
            return jnp.zeros(1), state.replace(time=state.time + 1), sample_reward(key), False, {}

    rewards = collect_transitions(make_env_task(RandomReward()), 2000).reward
    assert rewards.mean() == pytest.approx(expected_mean, rel=0.06)


@dataclasses.dataclass(frozen=True)
class PlainParams:
    size: int = 3
    rate: float = 0.5
    max_steps_in_episode: int = 2


class StaticParamsCounter(Counter):
    default_params = PlainParams()

    def step_env(self, key, state, action, params):
        reward = jnp.ones(params.size).sum() * (2 if params.rate > 0.6 else 1)
        return jnp.zeros(1), state.replace(time=state.time + 1), reward, False, {}


def test_params_work_as_shapes_and_python_conditions():
    factory, _ = registry.find_env(StaticParamsCounter())
    task = factory.make_task({"size": 4, "rate": 0.7})
    assert collect_transitions(task, 1).reward.tolist() == [8]


def test_constructor_options_are_parameters():
    assert registry.find_env("DeepSea")[0].make_task({"size": "5"}).example.shape == (5, 5)
    assert registry.find_env(Counter)[0].make_task({"limit": 7}).horizon == 7


def test_rescale_inputs_rejects_unbounded_space():
    class UnboundedCounter(Counter):
        def observation_space(self, params):
            return spaces.Box(-np.inf, np.inf, (1,))

    with pytest.raises(jaxql.JaxqlError, match="finite bounds"):
        jaxql.train("dqn", UnboundedCounter(), **TINY_DQN, rescale_inputs=True)


@pytest.mark.slow
def test_gymnax_plotting_imports_are_lazy():
    code = """
import sys
from jaxql.envs import registry
from jaxql.envs.base import gymnax
assert not {"seaborn", "matplotlib.pyplot"} & sys.modules.keys()
import jax
env, params = gymnax.make("Catch-bsuite")
figure, _ = env.render(env.reset_env(jax.random.key(0), params)[1], params)
assert figure is sys.modules["matplotlib.pyplot"].gcf()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
