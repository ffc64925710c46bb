"""The interaction loop of one round: a fixed number of steps, or one episode.

An agent creates an `Actor` with `start`, and passes `play` a step function that calls `act`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxql.agents.base import Clock, Tally
from jaxql.components.summation import kahan_add
from jaxql.envs.task import DEFAULT_HORIZON, Task, TaskState, Transition
from jaxql.xla import ops
from jaxql.xla.context import targets_cpu


class Actor(NamedTuple):
    """An array of environments, which may have shape `()`, with the statistics of each."""

    task_state: TaskState
    # The current episode.
    episode_return: Array
    compensation: Array  # of the Kahan sum in `episode_return`
    episode_length: Array
    # The episodes that ended in this round.
    episode_count: Array
    return_sum: Array
    length_sum: Array
    # The whole run.
    min_reward: Array
    max_reward: Array

    @property
    def observation(self) -> Any:
        return self.task_state.observation

    @property
    def shape(self) -> tuple[int, ...]:
        return self.episode_return.shape


class StepRandomness(NamedTuple):
    """All the randomness of one step. Sampling it in bulk, outside the loop, is much faster.

    An episode that ends continues from `reset_state` or `reset_key`. If both are None, it is over.
    """

    uniform: Array  # for the agent: random numbers in [0, 1), [*actor.shape, uniform_count]
    key: Array  # for the environment, [*actor.shape]
    reset_state: TaskState | None  # computed in advance
    reset_key: Array | None = None  # for a reset that is computed only if an episode ends


# (actor, carry, randomness, is_active) -> (actor, carry, output). Under `vmap`, a run whose episode
# has ended keeps stepping with `is_active` False, and must then leave its carry unchanged.
type StepFunction[Carry, Output] = Callable[
    [Actor, Carry, StepRandomness, Array | bool], tuple[Actor, Carry, Output]
]


def start(task: Task, key: Array, shape: tuple[int, ...] = ()) -> Actor:
    """Reset an array of environments with this `shape`."""
    float_zeros, int_zeros = jnp.zeros(shape), jnp.zeros(shape, jnp.int32)
    return Actor(
        task_state=_vmap_axes(task.reset, len(shape))(jax.random.split(key, shape)),
        episode_return=float_zeros,
        compensation=float_zeros,
        episode_length=int_zeros,
        episode_count=int_zeros,
        return_sum=float_zeros,
        length_sum=int_zeros,
        min_reward=float_zeros,
        max_reward=float_zeros,
    )


def act(
    task: Task, actor: Actor, action: Array, randomness: StepRandomness
) -> tuple[Actor, Transition]:
    """Step each environment with `action`, `[*actor.shape]`, and update its statistics."""
    task_state, transition = _vmap_axes(task.step, action.ndim)(
        randomness.key, actor.task_state, ops.insert_barrier(action), randomness.reset_state
    )
    reward, done = transition.reward, transition.done
    if randomness.reset_key is not None:
        reset_if_done = _vmap_axes(functools.partial(_reset_if_done, task), action.ndim)
        reset_envs = functools.partial(reset_if_done, randomness.reset_key, done)
        task_state = ops.apply_if(ops.any_across_batch(done), reset_envs, task_state)

    episode_return, compensation = kahan_add(actor.episode_return, actor.compensation, reward)
    episode_length = actor.episode_length + 1
    next_actor = Actor(
        task_state=task_state,
        episode_return=jnp.where(done, 0, episode_return),
        compensation=jnp.where(done, 0, compensation),
        episode_length=jnp.where(done, 0, episode_length),
        episode_count=actor.episode_count + done.astype(jnp.int32),
        return_sum=actor.return_sum + jnp.where(done, episode_return, 0),
        length_sum=actor.length_sum + jnp.where(done, episode_length, 0),
        min_reward=jnp.where(reward < actor.min_reward, reward, actor.min_reward),
        max_reward=jnp.where(reward > actor.max_reward, reward, actor.max_reward),
    )
    return next_actor, transition


def play[Carry, Output](
    step_fn: StepFunction[Carry, Output],
    task: Task,
    actor: Actor,
    carry: Carry,
    key: Array,
    clock: Clock,
    step_count: int,
    uniform_count: int = 1,
) -> tuple[Actor, Carry, Output, Tally]:
    """Call `step_fn` at each step of one round.

    Args:
        step_fn: selects actions and calls `act`; see `StepFunction`.
        task: the task that `actor` runs.
        actor: from `start` or the previous round.
        carry: a pytree that `step_fn` passes from step to step.
        key: the source of every `StepRandomness`.
        clock: if it is episodic, one environment runs one new episode.
        step_count: the number of steps of each environment, unless the clock is episodic.
        uniform_count: the random numbers that `step_fn` needs per environment and step.

    Returns:
        actor: the environments after the round.
        carry: the final carry.
        outputs: the outputs of `step_fn`, stacked on a leading time axis. If the clock is
            episodic, only the first `tally.steps` are valid.
        tally: the round's steps, episodes and returns.
    """
    if clock.episodic:
        return _play_episode(step_fn, task, actor, carry, key, uniform_count)

    def step(
        state: tuple[Actor, Carry], randomness: StepRandomness
    ) -> tuple[tuple[Actor, Carry], Output]:
        actor, carry, output = step_fn(*state, randomness, True)
        return (actor, carry), output

    actor = actor._replace(
        episode_count=jnp.zeros_like(actor.episode_count),
        return_sum=jnp.zeros_like(actor.return_sum),
        length_sum=jnp.zeros_like(actor.length_sum),
    )
    shape = (step_count, *actor.shape)
    randomness = _sample_randomness(task, key, shape, uniform_count, auto_reset=True)
    (actor, carry), outputs = lax.scan(step, (actor, carry), randomness)
    tally = Tally(
        steps=math.prod(shape),
        episodes=actor.episode_count.sum(),
        returns=actor.return_sum.sum(),
        lengths=actor.length_sum.sum(),
        rewards=(actor.min_reward.min(), actor.max_reward.max()),
    )
    return actor, carry, outputs, tally


class _EpisodeState[Carry, Output](NamedTuple):
    time: Array  # the loop's iterations, which continue until every run in the batch is done
    actor: Actor
    carry: Carry
    outputs: Output
    length: Array  # the steps of this run's episode


def _play_episode[Carry, Output](
    step_fn: StepFunction[Carry, Output],
    task: Task,
    run_actor: Actor,
    carry: Carry,
    key: Array,
    uniform_count: int,
) -> tuple[Actor, Carry, Output, Tally]:
    """Run one episode in a new environment. `run_actor` only accumulates the run's statistics."""
    shape = (1,) * len(run_actor.shape)

    def call_step_fn(
        time: Array, actor: Actor, carry: Carry, is_active: Array
    ) -> tuple[Actor, Carry, Output]:
        step_key = jax.random.fold_in(key, time + 1)
        randomness = _sample_randomness(task, step_key, shape, uniform_count, auto_reset=False)
        return step_fn(actor, carry, randomness, is_active)

    def step(state: _EpisodeState[Carry, Output]) -> _EpisodeState[Carry, Output]:
        is_active = state.actor.episode_count.sum() == 0
        actor, carry, output = call_step_fn(state.time, state.actor, state.carry, is_active)
        return _EpisodeState(
            time=state.time + 1,
            actor=jax.tree.map(functools.partial(jnp.where, is_active), actor, state.actor),
            carry=carry,
            outputs=jax.tree.map(lambda rows, x: rows.at[state.time].set(x), state.outputs, output),
            length=state.length + is_active.astype(jnp.int32),
        )

    def should_continue(state: _EpisodeState[Carry, Output]) -> Array:
        return (state.time < horizon) & ops.any_across_batch(state.actor.episode_count == 0)

    actor, zero = start(task, jax.random.fold_in(key, 0), shape), jnp.int32(0)
    _, _, output_shapes = jax.eval_shape(call_step_fn, zero, actor, carry, jnp.bool_(True))
    # With no outputs to store, a longer limit costs no memory.
    horizon = task.horizon if jax.tree.leaves(output_shapes) else max(task.horizon, DEFAULT_HORIZON)
    outputs = jax.tree.map(lambda x: jnp.zeros((horizon, *x.shape), x.dtype), output_shapes)
    initial_state = _EpisodeState(time=zero, actor=actor, carry=carry, outputs=outputs, length=zero)
    final_state = lax.while_loop(should_continue, step, initial_state)

    actor = final_state.actor
    error_flags = run_actor.task_state.error_flags | actor.task_state.error_flags
    run_actor = run_actor._replace(
        task_state=run_actor.task_state._replace(error_flags=error_flags),
        min_reward=jnp.minimum(run_actor.min_reward, actor.min_reward),
        max_reward=jnp.maximum(run_actor.max_reward, actor.max_reward),
    )
    tally = Tally(
        steps=final_state.length,
        episodes=1,
        # The return is still in `episode_return` if the episode reached the horizon.
        returns=(actor.return_sum + actor.episode_return).sum(),
        lengths=final_state.length,
        rewards=(run_actor.min_reward.min(), run_actor.max_reward.max()),
    )
    return run_actor, final_state.carry, final_state.outputs, tally


def _sample_randomness(
    task: Task, key: Array, shape: tuple[int, ...], uniform_count: int, *, auto_reset: bool
) -> StepRandomness:
    """Sample the randomness of an array of steps with this `shape`."""
    with jax.named_scope("acting"):
        uniform = jax.random.uniform(jax.random.fold_in(key, 0), (*shape, uniform_count))
    with jax.named_scope("environment"):
        step_keys = jax.random.split(jax.random.fold_in(key, 1), shape)
        if not auto_reset:
            return StepRandomness(uniform, step_keys, reset_state=None)
        if task.dynamics.auto_resets:  # an empty state tells the environment to reset itself
            return StepRandomness(uniform, step_keys, reset_state=TaskState((), (), ()))
        reset_keys = jax.random.split(jax.random.fold_in(key, 2), shape)
        if targets_cpu():  # where a branch is cheaper than a reset at every step
            return StepRandomness(uniform, step_keys, reset_state=None, reset_key=reset_keys)
        reset_states = _vmap_axes(task.reset, len(shape))(reset_keys)
        return StepRandomness(uniform, step_keys, reset_state=reset_states)


def _reset_if_done(task: Task, key: Array, done: Array, task_state: TaskState) -> TaskState:
    reset_state = task.reset(key)._replace(error_flags=task_state.error_flags)
    return jax.tree.map(functools.partial(jnp.where, done), reset_state, task_state)


def _vmap_axes(function: Callable, axis_count: int) -> Callable:
    """Map `function` over the first `axis_count` axes of its arguments."""
    for _ in range(axis_count):
        function = jax.vmap(function)
    return function
