"""Experience collection for DQN and PQN: an epsilon-greedy rollout in parallel environments."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxql.agents import preprocessing, rollout
from jaxql.agents.base import Clock, Exploration, Tally
from jaxql.agents.parameters import OBSERVATION_STATISTICS, RETURN_STATISTICS, Params
from jaxql.components.exploration import is_greedy
from jaxql.envs.task import Task, Transition

if TYPE_CHECKING:
    from jaxql.agents.deep import DeepAgent


class CollectorState(NamedTuple):
    """The state of each environment that persists between rounds."""

    actor: rollout.Actor
    memory: Any  # the policy's recurrent state
    running_returns: Array | None  # for `ReturnStatistics.update`


class Trajectory(NamedTuple):
    """The experience of one round. Each array has shape `[time, num_envs, ...]`."""

    transitions: Transition  # with rewards multiplied by any fixed `reward_scale`
    is_cut: Array  # whether multi-step returns end at this step
    memory: Any  # the policy's recurrent state after each observation
    max_q: Array  # the maximum Q-value of each observation, in the network's units


class _StepRecord(NamedTuple):
    transition: Transition
    is_greedy: Array
    memory: Any
    max_q: Array


def flatten_time[Tree](tree: Tree) -> Tree:
    """Reshape each array from `[time, num_envs, ...]` to `[time * num_envs, ...]`."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def init_collector(agent: DeepAgent, task: Task, key: Array) -> CollectorState:
    """Reset `agent.num_envs` environments."""
    return CollectorState(
        actor=rollout.start(task, key, (agent.num_envs,)),
        memory=agent.blank_memory(agent.num_envs),
        running_returns=jnp.zeros((2, agent.num_envs)) if agent.tracks_returns else None,
    )


def collect_trajectory(
    agent: DeepAgent,
    task: Task,
    params: Params,
    collector: CollectorState,
    key: Array,
    clock: Clock,
) -> tuple[Params, CollectorState, Trajectory, Tally]:
    """Implement `DeepAgent.collect`, which documents the arguments and results."""
    epsilon = agent.get_epsilon(clock)

    def step_fn(
        actor: rollout.Actor,
        memory: Array | None,
        randomness: rollout.StepRandomness,
        is_active: Array | bool,
    ) -> tuple[rollout.Actor, Array | None, _StepRecord]:
        with jax.named_scope("acting"):
            noise_key = jax.random.fold_in(randomness.key[0], 1)
            explore = Exploration(epsilon, randomness.uniform[:, 0], noise_key)
            action, q_values, memory = agent.act(task, params, actor.observation, memory, explore)
        actor, transition = rollout.act(task, actor, action, randomness)
        record = _StepRecord(transition, is_greedy(q_values, action), memory, q_values.max(axis=-1))
        return actor, _reset_memory(memory, transition.done), record

    actor, memory, records, tally = rollout.play(
        step_fn, task, collector.actor, collector.memory, key, clock, agent.rollout_steps
    )
    transitions = records.transition
    time = lax.broadcasted_iota(jnp.int32, transitions.done.shape, 0)
    is_valid = time < tally.steps  # in an episodic round, the remaining rows are padding
    is_cut = transitions.done | (time == tally.steps - 1)
    if agent.cut_returns:  # Watkins, 1989: cut the return before a non-greedy action
        is_cut |= ~jnp.roll(records.is_greedy, -1, axis=0)
    max_q = records.max_q / agent.get_output_scale(params)
    if agent.reward_scale is not None:
        transitions = transitions._replace(reward=transitions.reward * agent.reward_scale)

    new_params, running_returns = dict(params), collector.running_returns
    if OBSERVATION_STATISTICS in params:
        new_params[OBSERVATION_STATISTICS] = preprocessing.update_moments(
            task,
            params[OBSERVATION_STATISTICS],
            flatten_time(transitions.observation),
            flatten_time(is_valid),
        )
    if RETURN_STATISTICS in params:
        new_params[RETURN_STATISTICS], running_returns = params[RETURN_STATISTICS].update(
            running_returns, transitions.reward, transitions.discount(agent.gamma), is_valid
        )
    trajectory = Trajectory(transitions, is_cut, records.memory, max_q)
    return new_params, CollectorState(actor, memory, running_returns), trajectory, tally


def _reset_memory(memory: Array | None, done: Array) -> Array | None:
    """Zero the rows of `memory`, `[num_envs, size]`, whose episodes have ended."""
    return None if memory is None else jnp.where(done[:, None], 0, memory)
