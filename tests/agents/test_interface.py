"""Agents as pytrees of hyperparameters, their validation, and custom agents."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import make_clock, make_cycle_mdp, make_env_task

import jaxql
from jaxql import fields
from jaxql.envs import Coins
from jaxql.training import make_root_key
from jaxql.xla.jaxpr import TracedFunction

SIZES = {"hidden": (8,), "num_envs": 8, "rollout_steps": 8, "learning_rate": 0.01}
DQN_SIZES = SIZES | {"batch_size": 32, "updates_per_round": 4, "buffer_size": 2048, "n_step": 1}
DQN_OPTIONS = {"double": True, "dueling": True, "prioritized": True, "munchausen": True}
# With these options, every float hyperparameter has an effect.
AGENTS_WITH_ALL_FLOATS = {
    "dqn": jaxql.DQN(**DQN_SIZES, **DQN_OPTIONS, tau=0.5, loss="huber", reward_scale=0.1),
    "pqn": jaxql.PQN(**SIZES, minibatches=2, td_lambda=0.5, norm="layer"),
    "tabular": jaxql.Tabular(trace_decay=0.5),
}


@pytest.mark.parametrize("agent_class", [jaxql.DQN, jaxql.PQN, jaxql.Tabular])
def test_agent_is_valid_jit_argument(agent_class):
    traced_agents = []

    @jax.jit
    def get_gamma(agent):
        traced_agents.append(agent)
        return agent.gamma

    assert get_gamma(agent_class()) == pytest.approx(0.99)
    assert get_gamma(agent_class(gamma=0.5)) == 0.5
    assert len(traced_agents) == 1  # a float is traced, so its value needs no new compilation
    get_gamma(agent_class(rollout_steps=7))
    assert traced_agents[1].rollout_steps == 7


@pytest.mark.parametrize(("name", "value"), [("gamma", 7), ("head", "nope")])
def test_constructor_rejects_invalid_hyperparameter(name, value):
    with pytest.raises(jaxql.JaxqlError, match=f"{name}.*{value}"):
        jaxql.DQN(**{name: value})


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (jaxql.DQN(head="quantile", target=max), "each replace the target"),
        (jaxql.DQN(head="implicit", hidden=()), "needs a hidden layer"),
        (jaxql.DQN(n_step=9, rollout_steps=8), r"n_step \(9\) is larger than rollout_steps \(8\)"),
        (jaxql.DQN(learning_starts=5000), r"learning_starts \(5,000\) exceeds the budget"),
        (jaxql.DQN(network=nn.Dense(2), noisy=True), "noisy requires the built-in network"),
        (jaxql.DQN(network=nn.Dense(3)), r"\(batch, 2\) values, but returned shape \(2, 3\)"),
        (jaxql.PQN(minibatches=7), r"minibatches \(7\) must divide"),
        (jaxql.PQN(recurrent=True, hidden=()), "needs a hidden layer"),
        (jaxql.Tabular(n_step=2, trace_decay=0.5), "set only one"),
        (jaxql.Tabular(rule="double_q", n_step=2), "remove n_step"),
        (jaxql.Tabular(rule="sarsa", planning_steps=2), "use rule q_learning"),
    ],
)
def test_incompatible_hyperparameters_are_rejected(agent, message):
    with pytest.raises(jaxql.JaxqlError, match=message):
        jaxql.make_train(agent, make_env_task("Grid"), steps=1000)


def test_unused_hyperparameter_is_rejected():
    with pytest.raises(jaxql.JaxqlError, match="scales returns to its support"):
        jaxql.train("dqn", "Grid", head="categorical", reward_scale=1)


def make_different_value(field, value):
    if field.name == "learning_starts":
        return 1000  # more than one round
    if "choices" in field.metadata:
        return next(choice for choice in field.metadata["choices"] if choice != value)
    if isinstance(value, bool):
        return not value
    return (3,) if isinstance(value, tuple) else max(1, value * 2)


@pytest.mark.parametrize(
    "agent",
    [
        pytest.param(jaxql.DQN(hidden=(4,)), id="dqn", marks=pytest.mark.slow),
        pytest.param(jaxql.PQN(hidden=(4,)), id="pqn", marks=pytest.mark.slow),
        pytest.param(jaxql.Tabular(), id="tabular"),
    ],
)
def test_static_fields_change_traced_program(agent):
    envs_by_field = {
        "downsample": "Pong-misc",
        "filters": "Breakout-MinAtar",
        "normalize_observations": "MountainCar-v0",
        "rescale_inputs": "MountainCar-v0",
    }
    get_task = functools.cache(make_env_task)

    @functools.cache
    def compute_program_digest(agent, env):
        task = get_task(env)

        def run_round():
            key = make_root_key(0)
            return agent.step(task, agent.init(task, key), key, make_clock())

        return TracedFunction(run_round).digest

    skipped_names = set()
    if isinstance(agent, jaxql.PQN):  # DQN's case covers the code that both share
        skipped_names = set(fields.get_fields(jaxql.DQN)) - {"loss"}
    for name, field in fields.get_fields(agent).items():
        if isinstance(field.default, float | None) or name in skipped_names:
            continue
        env = envs_by_field.get(name, "Grid")
        baseline = agent.replace(head="quantile") if name == "atoms" else agent
        variant = baseline.replace(**{name: make_different_value(field, getattr(agent, name))})
        assert compute_program_digest(variant, env) != compute_program_digest(baseline, env), name


@pytest.mark.parametrize("name", AGENTS_WITH_ALL_FLOATS)
def test_make_train_traces_with_every_float_abstract(name):
    task = make_env_task("Grid")

    def train(agent, key):
        _, metrics = jaxql.make_train(agent, task, steps=agent.steps_per_round * 3)(key)
        return metrics

    metrics = jax.eval_shape(train, AGENTS_WITH_ALL_FLOATS[name], make_root_key(0))
    assert metrics["loss"].shape == (3,)
    assert ("grad_norm" in metrics) == (name != "tabular")


@pytest.mark.parametrize(
    "agent_name",
    [
        pytest.param("dqn", marks=pytest.mark.slow),
        pytest.param("pqn", marks=pytest.mark.slow),
        "tabular",
    ],
)
@pytest.mark.slow
def test_traced_float_fields_change_result_under_nested_vmap(agent_name):
    agent = AGENTS_WITH_ALL_FLOATS[agent_name].replace(epsilon=0.1, epsilon_decay=0.9)
    task = make_env_task(Coins((2, 3), 7, goal_reward=2))
    names = [name for name in fields.get_fields(agent) if isinstance(getattr(agent, name), float)]
    variants = [agent, *(agent.replace(**{name: 0.0123}) for name in names)]

    def train_variant(agent, seeds):
        train = jaxql.make_train(agent, task, steps=640)
        states, _ = jax.vmap(train)(jax.vmap(make_root_key)(seeds))
        return states.params

    stacked_agents = jax.tree.map(lambda *values: np.float32(values), *variants)
    train_variants = jax.jit(jax.vmap(train_variant, in_axes=(0, None)))
    leaves = jax.tree.leaves(jax.device_get(train_variants(stacked_agents, np.uint32([0, 1]))))
    assert all(np.isfinite(leaf).all() for leaf in leaves)
    for index, name in enumerate(names, start=1):
        assert any((leaf[index] != leaf[0]).any() for leaf in leaves), name


def test_warm_start_ramps_up_learning_rate():
    agent = jaxql.DQN(learning_rate=1.0, learning_rate_decay=0.0)
    clocks = [make_clock(index, 200).replace(first=100) for index in (100, 109, 119, 150)]
    actual = [agent.get_learning_rate(clock) for clock in clocks]
    assert actual == pytest.approx([0.0025, 0.25, 1, 1])


class ConstantState(NamedTuple):
    params: jax.Array
    task_state: tuple


class ConstantAgent(jaxql.Agent):
    """Takes action 0 once per round, and predicts `value` for every action."""

    value: float = 0
    size: int = 5
    steps_per_round = 1

    def init(self, task, key):
        return ConstantState(jnp.zeros(self.size), task.reset(key))

    def step(self, task, state, key, clock):
        task_state, transition = task.step(key, state.task_state, jnp.int32(0), task.reset(key))
        tally = jaxql.Tally(1, transition.done, transition.reward, metrics={"round": clock.round})
        return state._replace(task_state=task_state), tally

    def q_values(self, task, params, observations):
        return jnp.full((len(observations), task.num_actions), self.value)


@pytest.mark.slow
def test_custom_agent_sweeps_static_field_and_records_custom_metric():
    result = jaxql.train(
        ConstantAgent(), make_cycle_mdp(), seeds=1, steps=200, width=1, sweep={"size": [2, 3]}
    )
    assert [params["table"].shape for params in result.parameters] == [(1, 2), (1, 3)]
    assert result.metrics["round"][0, :2].tolist() == [0.5, 2.5]


def test_episode_budget_rejects_agent_that_ignores_episodic_clock():
    with pytest.raises(jaxql.JaxqlError, match=r"clock\.episodic"):
        jaxql.train(ConstantAgent(), make_cycle_mdp(), seeds=1, episodes=20, width=1)
