"""A trace of every update of a tabular run, recorded from the code that trains it."""

from collections.abc import Iterator
from typing import TypedDict

import jax
import numpy as np
from jax import Array

from jaxql.agents.tabular import Tabular, UpdateRecord
from jaxql.errors import JaxqlError
from jaxql.experiment.result import Result
from jaxql.training import KeyStream, TrainFunction, TrainState, derive_key
from jaxql.xla.context import use_context


class TracedUpdate(TypedDict):
    """One transition, and the update of Q(state, action) that followed it."""

    episode: int  # from 1
    state: int
    action: int
    explored: bool  # whether the action was random
    next_state: int
    reward: float
    terminated: bool
    next_value: float  # the maximum Q-value of `next_state`
    target: float
    old: float  # Q(state, action) before the update
    new: float  # Q(state, action) after the update


def _make_record(episode: int, updates: UpdateRecord, time: int) -> TracedUpdate:
    """Return the record of one step. Each array in `updates` has a leading time axis."""
    transitions = updates.transition
    return TracedUpdate(
        episode=episode,
        state=int(transitions.observation[time]),
        action=int(transitions.action[time]),
        explored=bool(np.asarray(updates.explored)[time]),
        next_state=int(transitions.next_observation[time]),
        reward=float(transitions.reward[time]),
        terminated=bool(transitions.terminated[time]),
        next_value=float(updates.next_q[time].max()),
        target=float(updates.target[time]),
        old=float(updates.old_q[time]),
        new=float(updates.new_q[time]),
    )


def trace_updates(result: Result, run: int = 0) -> Iterator[TracedUpdate]:
    """Repeat the training of one run from its seed, and yield each of its updates.

    Args:
        result: from a tabular agent with a budget in episodes.
        run: the index of the run.

    Yields:
        update: a dict of `episode`, `state`, `action`, `explored`, `next_state`, `reward`,
            `terminated`, `next_value`, `target`, and the `old` and `new` Q-value.
    """
    restored_run, _ = result.restore_run(run)
    agent, task, episode_count = restored_run.agent, restored_run.task, result.experiment.episodes
    if not isinstance(agent, Tabular) or episode_count is None:
        raise JaxqlError(
            "result must be from a tabular agent with a budget in episodes, "
            f"not {result.experiment.agent} with {result.experiment.budget}"
        )
    if result.experiment.start is not None:
        raise JaxqlError("result is a warm start, which cannot be repeated from its seed alone")
    train = TrainFunction(agent, task, round_count=episode_count, is_episodic=True)

    @jax.jit
    def record_episode(state: TrainState) -> tuple[TrainState, Array | int, UpdateRecord]:
        """Like `train.step`, but return the episode's length and updates in place of metrics."""
        clock = train.make_clock(state)
        key = derive_key(state.key, KeyStream.TRAIN, clock.round)
        agent_state, tally, updates = agent.play_round(
            task, state.agent_state, key, clock, record=True
        )
        assert updates is not None
        return TrainState(agent_state, state.key, state.round + 1), tally.steps, updates

    with use_context():
        state = jax.jit(train.init)(restored_run.root_key)
    for episode in range(1, episode_count + 1):
        with use_context():  # exit it before yielding, so that the caller does not run in it
            state, step_count, updates = record_episode(state)
        updates = jax.device_get(updates)
        for time in range(int(step_count)):
            yield _make_record(episode, updates, time)
