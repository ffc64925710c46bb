"""The pure trainer under JAX transformations, against the runner and against exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TINY_DQN, Counter, Doors

import jaxql
from jaxql.storage.schema import flatten_with_keys

SETTINGS = {
    "dqn": {name: value for name, value in TINY_DQN.items() if name != "width"},
    "pqn": {"hidden": (8,), "num_envs": 4, "rollout_steps": 8, "minibatches": 2},
    "tabular": {"rollout_steps": 32},
}
ENVS = {"dqn": "CartPole-v1", "pqn": "CartPole-v1", "tabular": "gymnasium:FrozenLake-v1"}
AGENT_NAMES = ["dqn", pytest.param("pqn", marks=pytest.mark.slow), "tabular"]
STEPS = 320


def make_agent_and_task(name):
    return jaxql.make_agent(name, ENVS[name], **SETTINGS[name]), jaxql.make_task(ENVS[name])


def make_keys(*seeds):
    return jax.vmap(jax.random.key)(jnp.array(seeds))


def assert_trees_close(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-3, 1e-4), actual, expected)


@pytest.mark.parametrize("name", AGENT_NAMES)
def test_pure_trainer_matches_runner(name):
    train = jaxql.make_train(*make_agent_and_task(name), steps=STEPS)
    state, metrics = jax.jit(jax.vmap(train))(make_keys(0, 7))
    result = jaxql.train(name, ENVS[name], **SETTINGS[name], seeds=[0, 7], steps=STEPS, width=2)
    assert_trees_close(flatten_with_keys(state.params), result.parameters[0])
    assert_trees_close(metrics["mean_return"], result.curve_returns)
    assert_trees_close(metrics["loss"], result.metrics["loss"])
    np.testing.assert_array_equal(metrics["env_steps"].cumsum(axis=1), result.curve_steps)
    assert (metrics["episode_count"][0] != metrics["episode_count"][1]).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_nested_vmap_over_hyperparameters_matches_separate_steps(name):
    agent, task = make_agent_and_task(name)

    def train_params(learning_rate, key):
        train = jaxql.make_train(agent.replace(learning_rate=learning_rate), task, steps=STEPS)
        state, _ = train(key)
        return state.params, jaxql.evaluate_policy(agent, task, state.params, key, episodes=3)

    legacy_keys = jax.vmap(jax.random.PRNGKey)(jnp.array([3, 4]))
    train_grid = jax.jit(jax.vmap(jax.vmap(train_params, (None, 0)), (0, None)))
    params, returns = train_grid(jnp.array([1e-3, 2e-2]), legacy_keys)
    assert returns.shape == (2, 2, 3) and np.isfinite(returns).all()

    train = jaxql.make_train(agent.replace(learning_rate=2e-2), task, steps=STEPS)
    states, step = jax.jit(jax.vmap(train.init))(make_keys(3, 4)), jax.jit(jax.vmap(train.step))
    for _ in range(STEPS // agent.steps_per_round):
        states, _ = step(states)
    assert_trees_close(jax.tree.map(lambda x: x[1], params), states.params)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_agent_and_task_are_arguments_with_every_float_traced(name):
    def train_params(agent, task, key):
        return jaxql.make_train(agent, task, steps=STEPS)(key)[0].params

    agent, task = make_agent_and_task(name)
    key = jax.random.key(1)
    expected = jax.jit(lambda key: train_params(agent, task, key))(key)
    assert_trees_close(jax.jit(train_params)(agent, task, key), expected)


@pytest.mark.slow
def test_batched_agent_learns_exact_values_for_each_gamma():
    task, gammas = jaxql.make_task("Grid", length=4), np.array([0.5, 0.9])

    def train_table(gamma, key):
        agent = jaxql.make_agent("tabular", gamma=gamma, epsilon=1.0)
        state, _ = jaxql.make_train(agent, task, episodes=300)(key)
        return state.params[0], jaxql.evaluate_policy(agent, task, state.params, key, episodes=2)

    tables, returns = jax.lax.map(lambda x: train_table(*x), (gammas, make_keys(0, 1)))
    for table, gamma in zip(tables, gammas, strict=True):
        expected = jaxql.value_iteration(jaxql.envs.Grid(length=4), gamma)
        np.testing.assert_allclose(table, expected, atol=1e-3)
    assert returns.tolist() == [[8, 8], [8, 8]]


@pytest.mark.slow
def test_traced_env_parameter_matches_concrete_value():
    def take_step(length):
        task, key = jaxql.make_task("CartPole-v1", length=length), jax.random.key(0)
        return task.step(key, task.reset(key), 1, None)[1].next_observation

    actual = jax.jit(jax.vmap(take_step))(jnp.array([0.25, 1.0]))
    np.testing.assert_allclose(actual, [take_step(0.25), take_step(1.0)], rtol=1e-5)
    assert not np.allclose(*actual)
    with pytest.raises(jaxql.JaxqlError, match="not a float parameter"):
        jax.jit(lambda length: jaxql.make_task("Grid", length=length))(4)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Breakout-MinAtar", "Pong-misc"])
def test_make_task_inside_jit_matches_outside(env):
    tasks = [jaxql.make_task(env)]
    jax.make_jaxpr(lambda: tasks.append(jaxql.make_task(env)))()
    assert tasks[0].dynamics.digest == tasks[1].dynamics.digest


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "philox4x32"])
def test_split_keys_of_any_implementation_give_distinct_runs(impl):
    train = jaxql.make_train(jaxql.Tabular(), jaxql.make_task("Grid"), steps=1)
    root_keys = jax.vmap(train.init)(jax.random.split(jax.random.key(0, impl=impl), 50)).key
    assert len(np.unique(jax.random.key_data(root_keys), axis=0)) == 50


@pytest.mark.slow
def test_pure_trainer_is_independent_of_x64_mode():
    train = jaxql.make_train(*make_agent_and_task("dqn"), steps=STEPS)
    expected = jax.jit(train)(jax.random.key(0))[0].params
    with jax.enable_x64(True):
        train = jaxql.make_train(*make_agent_and_task("dqn"), steps=STEPS)
        actual = jax.jit(train)(jax.random.key(0))[0].params
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


class RewardMetric(jaxql.Tabular):
    def step(self, task, state, key, clock):
        state, tally = super().step(task, state, key, clock)
        updates = jnp.where(clock.round == 0, 0, tally.updates)
        return state, tally._replace(updates=updates, metrics={"max_reward": 5.0})


@pytest.mark.slow
def test_agent_metric_keeps_its_name_and_is_nan_without_updates():
    train = jaxql.make_train(RewardMetric(), jaxql.make_task(Doors()), steps=200)
    _, metrics = jax.jit(train)(jax.random.key(0))
    result = jaxql.train(RewardMetric, Doors(), seeds=1, steps=200, width=1)
    assert metrics["max_reward"].tolist() == [1, 1]
    np.testing.assert_array_equal(metrics["agent/max_reward"], [np.nan, 5])
    np.testing.assert_array_equal(result.metrics["max_reward"], [[np.nan, 5]])


class NanReward(Doors):
    def prize(self):
        return jnp.nan


@pytest.mark.slow
def test_error_flags_are_reported():
    agent, key = jaxql.Tabular(), jax.random.key(0)
    for env, is_valid in ((Doors(), True), (NanReward(), False)):
        task = jaxql.make_task(env)
        states, _ = jax.jit(jax.vmap(jaxql.make_train(agent, task, steps=1)))(make_keys(0, 1))
        returns = jaxql.evaluate_policy(agent, task, jnp.zeros((1, 3, 3)), key, episodes=2)
        assert np.isfinite(returns).tolist() == [is_valid] * 2
        if is_valid:
            task.check_errors(states)
    with pytest.raises(jaxql.JaxqlError, match="reward that is NaN"):
        task.check_errors(states)


def test_make_agent_applies_preset_below_subclass_defaults_and_keywords():
    class CustomDQN(jaxql.DQN):
        gamma: float = 0.5
        label: str = "custom"

    task = jaxql.make_task("CartPole-v1", length=0.6)
    agent = jaxql.make_agent(CustomDQN, task, double=True)
    assert (agent.n_step, agent.gamma, agent.double) == (32, 0.5, True)
    assert jaxql.make_agent("dqn", "CartPole-v1", "general") == jaxql.DQN()
    assert jaxql.make_agent("dqn", Counter()) == jaxql.DQN()
    assert jax.jit(lambda agent: agent.gamma * len(agent.label))(agent) == 3
    assert np.float32(0.6) in jax.tree.leaves(task)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda agent, task: jaxql.make_train(agent, task), "as steps= or episodes="),
        (lambda agent, task: jaxql.make_train(agent, task, steps=1, episodes=1), "not both"),
        (lambda agent, task: jaxql.make_train(agent, "Grid", steps=1), "as make_task returns"),
        (lambda agent, task: jaxql.make_train("dqn", task, steps=1), "as make_agent returns"),
        (lambda agent, task: jaxql.make_train(agent, task, steps=1)(0), "must be a JAX PRNG key"),
        (lambda agent, task: jaxql.make_train(agent, task, steps=1)(make_keys(0, 1)), "jax.vmap"),
        (lambda agent, task: jaxql.make_train(jaxql.PQN(), task, episodes=1), "steps"),
        (lambda agent, task: jaxql.make_agent("dqn", gama=0.5), "did you mean gamma"),
        (lambda agent, task: jaxql.make_task("Grid", lenght=3), "did you mean length"),
        (lambda agent, task: jaxql.make_task("gymnasium:CartPole-v1"), "runs in Python"),
        (lambda agent, task: agent.replace(gamma=jnp.array([0.5, 7])), "gamma must be from 0 to 1"),
        (lambda agent, task: jax.jit(lambda n: agent.replace(n_step=n))(2), "n_step is static"),
    ],
)
def test_invalid_argument_error_names_remedy(call, message):
    with pytest.raises(jaxql.JaxqlError, match=message):
        call(jaxql.Tabular(), jaxql.make_task("Grid"))
