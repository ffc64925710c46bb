"""Checks of the built-in agents' hyperparameters against each other, the task and the budget.

A `check_` function raises `JaxqlError`. It may run under `jit`, so it reads no float's value.
A `find_unused_` function maps each hyperparameter that has no effect to the reason.
"""

import math
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxql.agents import preprocessing
from jaxql.envs.task import Task
from jaxql.errors import JaxqlError, format_exception_line
from jaxql.xla.jaxpr import get_shapes

if TYPE_CHECKING:
    from jaxql.agents.deep import DeepAgent
    from jaxql.agents.dqn import DQN
    from jaxql.agents.pqn import PQN
    from jaxql.agents.schedules import EpsilonGreedyAgent
    from jaxql.agents.tabular import Tabular

MAX_TABLE_CELLS = 10**9


def check_tabular(agent: Tabular, task: Task) -> None:
    """Check that a table fits `task`, and that its options are compatible."""
    if task.num_states is None:
        raise JaxqlError(
            f"a table needs a Discrete observation space, and {task.name} has continuous or "
            "vector observations; use dqn or pqn"
        )
    if task.num_states * task.num_actions > MAX_TABLE_CELLS:
        raise JaxqlError(
            f"a table for {task.name} would have over {MAX_TABLE_CELLS:,} cells; use dqn or pqn"
        )
    has_traces = agent.trace_decay is not None
    if agent.n_step > 1 and has_traces:
        raise JaxqlError(
            f"n_step ({agent.n_step}) and trace_decay both select a multi-step return; set only one"
        )
    if agent.rule == "double_q" and (agent.n_step > 1 or has_traces):
        name = "trace_decay" if has_traces else "n_step"
        raise JaxqlError(f"rule double_q supports only one-step returns; remove {name}")
    if agent.planning_steps and agent.rule != "q_learning":
        raise JaxqlError(
            f"planning_steps ({agent.planning_steps}) applies Q-learning updates, but rule is "
            f"{agent.rule}; use rule q_learning"
        )


def check_dqn(agent: DQN, is_episodic: bool) -> None:
    """Check that DQN's sizes and extensions are compatible."""
    row_counts = {"batch_size": agent.batch_size, "learning_starts": agent.learning_starts}
    for name, row_count in row_counts.items():
        if row_count > agent.buffer_size:
            raise JaxqlError(
                f"{name} ({row_count:,}) is larger than buffer_size ({agent.buffer_size:,}); "
                "lower it or raise buffer_size"
            )
    if not is_episodic and agent.n_step > agent.rollout_steps:
        raise JaxqlError(
            f"n_step ({agent.n_step}) is larger than rollout_steps ({agent.rollout_steps}), at "
            "which returns are cut; lower it or raise rollout_steps"
        )
    has_scalar_head = agent.head == "scalar"
    if agent.target is not None and (agent.double or agent.munchausen or not has_scalar_head):
        raise JaxqlError(
            "double, munchausen and a distributional head each replace the target; "
            "remove them or the target function"
        )
    if agent.network is not None and (agent.noisy or not has_scalar_head):
        option = "noisy" if agent.noisy else f"head {agent.head}"
        raise JaxqlError(f"{option} requires the built-in network; remove it or network")
    if agent.head == "implicit" and not agent.hidden:
        raise JaxqlError("head implicit needs a hidden layer, but hidden is empty; add a layer")


def check_learning_starts(agent: DQN, steps: int | None) -> None:
    """Check that a budget of `steps` reaches the first gradient step."""
    if steps is None:
        return
    if agent.learning_starts > _count_rounds(agent, steps) * agent.steps_per_round:
        raise JaxqlError(
            f"learning_starts ({agent.learning_starts:,}) exceeds the budget of {steps:,} steps, "
            "so no update would run; lower it or raise steps"
        )


def check_pqn(agent: PQN, is_episodic: bool) -> None:
    """Check that PQN's rollouts have a fixed length, and divide into its minibatches."""
    if is_episodic:
        raise JaxqlError("PQN learns from rollouts of fixed length; give steps, not episodes")
    if agent.recurrent and agent.network is not None:
        raise JaxqlError("recurrent requires the built-in network; remove it or network")
    if agent.recurrent and not agent.hidden:
        raise JaxqlError("recurrent needs a hidden layer, but hidden is empty; add a layer")
    if agent.recurrent:
        name, example_count = "num_envs", agent.num_envs
    else:
        name, example_count = "num_envs times rollout_steps", agent.steps_per_round
    if example_count % agent.minibatches:
        raise JaxqlError(f"minibatches ({agent.minibatches}) must divide {name} ({example_count})")


def check_custom_network(agent: DeepAgent, task: Task) -> None:
    """Check that `agent.network`, if it is set, maps observations to one value per action."""
    if agent.network is None:
        return
    if agent.dueling:
        raise JaxqlError("dueling requires the built-in network; implement it in network instead")
    batch_size = 2
    features = jax.eval_shape(task.get_features, get_shapes(task.example, batch_size))
    try:
        outputs, variables = jax.eval_shape(
            agent.network.init_with_output, jax.random.key(0), features
        )
    except Exception as error:
        raise JaxqlError(
            f"network failed on a batch of observations: {format_exception_line(error)}"
        ) from error
    output_shape = getattr(outputs, "shape", None)
    if output_shape != (batch_size, task.num_actions):
        actual = f"a {type(outputs).__name__}" if output_shape is None else f"shape {output_shape}"
        raise JaxqlError(
            f"network must map a batch of observations to (batch, {task.num_actions}) values, "
            f"but returned {actual} for a batch of {batch_size}"
        )
    if set(variables) != {"params"}:
        raise JaxqlError(
            f"network must have params and no other variable collection, not {sorted(variables)}"
        )


def find_unused_schedule_fields(agent: EpsilonGreedyAgent, steps: int | None) -> dict[str, str]:
    """Return the unused fields among those of every built-in agent."""
    unused: dict[str, str] = {}
    if agent.epsilon_decay == 0:
        unused["epsilon_start"] = "epsilon_decay is 0"
    if steps is None:
        unused |= dict.fromkeys(("rollout_steps", "num_envs"), "a round is one episode")
    return unused


def find_unused_deep_fields(agent: DeepAgent, task: Task, steps: int | None) -> dict[str, str]:
    """Return the unused fields among those of `DeepAgent`, including the inherited ones."""
    unused = find_unused_schedule_fields(agent, steps)
    if task.num_states is not None:
        scaling_fields = "rescale_inputs", "normalize_observations"
        unused |= dict.fromkeys(scaling_fields, "the observations are indices")
    elif agent.rescale_inputs and not _has_bounded_feature(task):
        unused["rescale_inputs"] = "the observation space declares no finite bounds"
    specs = task.observation_spec.array_specs
    if all(preprocessing.find_channel_axis(spec, downsample=True) is None for spec in specs):
        unused |= dict.fromkeys(("filters", "downsample"), "the observations are not images")
    if agent.network is not None:
        unused |= dict.fromkeys(("hidden", "filters", "norm", "initializer"), "network is set")
    if agent.optimizer is not None and not callable(agent.optimizer):
        unused |= dict.fromkeys(("learning_rate", "learning_rate_decay"), "optimizer is set")
    return unused


def find_unused_dqn_fields(agent: DQN, steps: int | None) -> dict[str, str]:
    """Return the fields that DQN's own options leave unused."""
    unused: dict[str, str] = {}
    if not agent.prioritized:
        unused |= dict.fromkeys(("priority_alpha", "priority_beta"), "prioritized is off")
    if not agent.munchausen:
        unused |= dict.fromkeys(("munchausen_alpha", "munchausen_tau"), "munchausen is off")
    if agent.n_step == 1:
        unused["cut_returns"] = "n_step is 1"
    if agent.head == "scalar":
        unused["atoms"] = "the head is scalar"
    else:
        unused["loss"] = f"the {agent.head} head defines the loss"
    if agent.head == "categorical":
        unused["reward_scale"] = "the categorical head scales returns to its support"
    if steps is not None:
        round_count = _count_rounds(agent, steps)
        if agent.target_period > round_count > 1:
            unused["target_period"] = f"the budget has only {round_count:,} rounds"
    return unused


def _count_rounds(agent: DQN, steps: int) -> int:
    return math.ceil(steps / agent.steps_per_round)


def _has_bounded_feature(task: Task) -> bool:
    return any(
        preprocessing.is_bounded(np.asarray(low, np.float32), np.asarray(high, np.float32)).any()
        for low, high in task.get_bounds()
    )
