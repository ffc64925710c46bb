"""`Task`, and the resolution of names and objects to tasks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Counter, make_env_task

import jaxql
from jaxql.envs import Grid, registry
from jaxql.envs.base import gymnax
from jaxql.envs.spaces import ActionSpec, ArraySpec
from jaxql.envs.task import TaskState


class CustomStepCounter(Counter):
    """Overrides `step`, as a wrapper does."""

    def step(self, key, state, action, params):
        observation, state, reward, *rest = super().step(key, state, action, params)
        return observation, state, 2 * reward, *rest


def collect_transitions(task, actions):
    def step(state, inputs):
        key, action = inputs
        return task.step(key, state, action, task.reset(key))

    keys = jax.random.split(jax.random.key(0), len(actions))
    return jax.device_get(jax.lax.scan(step, task.reset(keys[0]), (keys, actions))[1])


@pytest.mark.parametrize(("env", "reward"), [(Counter(), 1), (CustomStepCounter(), 2)])
def test_next_observation_precedes_reset(env, reward):
    transitions = collect_transitions(make_env_task(env), np.zeros(5, np.int32))
    assert transitions.observation.ravel().tolist() == [0, 1, 2, 0, 1]
    assert transitions.next_observation.ravel().tolist() == [1, 2, 3, 1, 2]
    assert transitions.truncated.tolist() == [0, 0, 1, 0, 0] and not transitions.terminated.any()
    assert (transitions.reward == reward).all()


@pytest.mark.parametrize(
    "name",
    [
        "Breakout-MinAtar",
        pytest.param("Seaquest-MinAtar", marks=pytest.mark.slow),
        pytest.param("Pong-misc", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_images_are_stored_as_bytes_without_loss(name):
    task = make_env_task(name)
    actions = np.random.default_rng(0).integers(task.num_actions, size=1000, dtype=np.int32)
    (spec,) = task.observation_spec.array_specs
    float_spec = dataclasses.replace(
        task.observation_spec, array_specs=(spec._replace(dtype="float32"),)
    )
    images = collect_transitions(
        task.replace(observation_spec=float_spec), actions
    ).next_observation
    assert spec.dtype == "uint8" and images.any()
    np.testing.assert_array_equal(images.astype(np.uint8), images)


def test_images_with_fractions_stay_float32():
    class FractionalImage(Counter):
        def reset_env(self, key, params):
            return jnp.zeros((2, 2, 1)), super().reset_env(key, params)[1]

        def step_env(self, key, state, action, params):
            return jnp.full((2, 2, 1), 0.5), state, 1.0, False, {}

    transitions = collect_transitions(make_env_task(FractionalImage()), np.zeros(1, np.int32))
    assert (transitions.next_observation == 0.5).all()


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_task_is_argument_of_jit_and_vmap(make_key):
    def get_first_reward(task, key):
        _, transition = task.step(key, task.reset(key), action=1, reset_state=None)
        return transition.reward

    factory, _ = registry.find_env("Grid")
    tasks = [factory.make_task({"step_reward": reward}) for reward in (-2.0, -3.0)]
    assert jax.jit(get_first_reward)(tasks[0], make_key(0)) == -2
    batch = tasks[0].replace(params=tuple(np.stack([task.params for task in tasks], axis=1)))
    rewards = jax.jit(jax.vmap(get_first_reward, (0, None)))(batch, make_key(0))
    assert rewards.tolist() == [-2, -3]


@pytest.mark.parametrize("batch_shape", [(), (3,), (2, 3, 4)])
@pytest.mark.parametrize(
    ("flags", "message"),
    [(1, "discrete space"), (2, "no legal action"), (4, "observation that"), (8, "reward that")],
)
def test_check_errors_finds_flag_in_nested_batch(batch_shape, flags, message):
    task, error_flags = make_env_task("Grid"), np.zeros(batch_shape, np.int32)
    tree = {"params": np.ones(2), "states": [TaskState((), (), 0), TaskState((), (), error_flags)]}
    task.check_errors(tree)
    error_flags.flat[-1] = flags
    with pytest.raises(jaxql.JaxqlError, match=f"^Grid returned .*{message}[^\\n]*$"):
        task.check_errors(tree)


def test_check_errors_accepts_make_train_state():
    class NaNReward(Grid):
        def step_env(self, key, state, action, params):
            observation, state, _, *rest = super().step_env(key, state, action, params)
            return observation, state, jnp.nan, *rest

    task = make_env_task(NaNReward())
    train = jaxql.make_train(jaxql.Tabular(), task, steps=10)
    state, _ = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), 2))
    with pytest.raises(jaxql.JaxqlError, match="reward that is NaN"):
        task.check_errors(state)


def test_check_errors_rejects_tracers():
    task = make_env_task("Grid")
    with pytest.raises(jaxql.JaxqlError, match="traced state"):
        jax.jit(task.check_errors)(TaskState((), (), np.int32(0)))


def test_digest_ignores_spec_class_names(monkeypatch):
    expected = make_env_task("Grid").dynamics.digest
    for spec_class in (ActionSpec, ArraySpec):
        monkeypatch.setattr(spec_class, "__repr__", lambda self: "Renamed()")
    assert make_env_task("Grid").dynamics.digest == expected


class FiveValueStep(Counter):
    def step(self, key, state, action, params):
        return self.step_env(key, state, action, params)


class PythonBranch(Counter):
    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action, params) if action else None


class ChangingShape(Counter):
    def step_env(self, key, state, action, params):
        return jnp.zeros(2), state, 1.0, False, {}


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        ("dqn", FiveValueStep(), "returned 5 values.*before 1.1"),
        ("dqn", PythonBranch(), "step_env failed under jax.jit"),
        ("dqn", ChangingShape(), r"observations of shape \(1,\)"),
        ("dqn", object(), "not a gymnax environment"),
        ("pqn", "Pendulum-v1", "continuous actions"),
        ("tabular", "CartPole-v1", "Discrete observation space"),
    ],
)
def test_unsupported_env_is_rejected(agent, env, message):
    with pytest.raises(jaxql.JaxqlError, match=message):
        jaxql.train(agent, env)


def resolve_env(env):
    factory, overrides = registry.find_env(env)
    return factory.name, factory.is_custom, overrides


def test_objects_resolve_to_registered_names():
    assert resolve_env("cartpole-v1") == resolve_env("CartPole") == ("CartPole-v1", False, {})
    assert resolve_env(gymnax.make("CartPole-v1")) == ("CartPole-v1", False, {})
    assert resolve_env(Grid(length=7)) == ("Grid", False, {"length": 7})
    assert resolve_env(jaxql.envs.from_gymnasium("Taxi-v4"))[0] == "gymnasium:Taxi-v4"
    assert resolve_env(jaxql.envs.from_gymnasium("FrozenLake-v1", is_slippery=False))[1]


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: gymnax.make("CartPole-v1")])
def test_cartpole_derived_parameters_are_recomputed(env):
    factory, _ = registry.find_env(env)
    _, params = factory.make_gymnax_env({"masscart": 2.0, "length": 3.0})
    assert [params.total_mass, params.polemass_length] == pytest.approx([2.1, 0.3])


class SinglePixel(Counter):
    """One pixel of the image is set. The action that equals its channel gives a reward of 1."""

    def reset_env(self, key, params):
        state = super().reset_env(key, params)[1]
        return (jnp.arange(32) == jnp.floor(32 * state.start)).reshape(4, 4, 2), state

    def step_env(self, key, state, action, params):
        image, next_state = self.reset_env(key, params)
        reward = action == jnp.floor(32 * state.start) % 2
        return image, next_state.replace(time=state.time + 1), reward, False, {}


@pytest.mark.slow
def test_pqn_learns_from_images():
    result = jaxql.train(
        "pqn", SinglePixel(10), seeds=1, steps=16_000, hidden=(8,), gamma=0, width=1
    )
    assert result.final_returns[0] == 10  # a random policy scores 5
