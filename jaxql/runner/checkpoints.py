"""Converting the `Carry` of a batch to a `Checkpoint`, and back."""

import jax
import numpy as np
from jax import Array

from jaxql.agents.rollout import Actor
from jaxql.envs.task import TaskState
from jaxql.errors import JaxqlError
from jaxql.experiment.history import BatchProgress
from jaxql.runner.metrics import MetricTotals, align_sums
from jaxql.runner.plan import Batch
from jaxql.runner.program import Carry
from jaxql.storage.checkpoints import RETRAIN_REMEDY, Checkpoint
from jaxql.storage.schema import flatten_with_keys
from jaxql.xla.jaxpr import is_prng_key


def _unwrap_key(array: Array) -> Array:
    return jax.random.key_data(array) if is_prng_key(array) else array


def make_checkpoint(batch: Batch, carry: Carry, progress: BatchProgress) -> Checkpoint:
    host_episodes = {}
    if saved_episodes := batch.program.run.task.dynamics.save_episodes():
        host_episodes = dict(zip(("episodes", "actions"), saved_episodes, strict=True))
    agent_state = flatten_with_keys(jax.tree.map(_unwrap_key, carry.agent_state))
    return Checkpoint(
        progress=progress,
        agent_state=batch.fetch_rows(agent_state),
        totals=batch.fetch_rows(carry.totals._asdict()),
        host_episodes=host_episodes,
    )


def _restore_array(key: str, saved: np.ndarray | None, initial: Array) -> Array | np.ndarray:
    template = _unwrap_key(initial)
    if saved is None or saved.shape != template.shape:
        raise JaxqlError(
            f"a checkpoint does not match this run: it has no {key!r} of shape {template.shape}; "
            f"{RETRAIN_REMEDY}"
        )
    saved = saved.astype(template.dtype)
    if is_prng_key(initial):
        return jax.random.wrap_key_data(jax.numpy.asarray(saved), impl=jax.random.key_impl(initial))
    return saved


def _reset_episodes(agent_state: object, initial_state: object) -> object:
    """Return `agent_state` with the episodes of `initial_state`."""

    def is_episode(node: object) -> bool:
        return isinstance(node, Actor | TaskState)

    def select_node(initial: object, restored: object) -> object:
        return initial if is_episode(initial) else restored

    return jax.tree.map(select_node, initial_state, agent_state, is_leaf=is_episode)


def restore_carry(batch: Batch, initial_carry: Carry, checkpoint: Checkpoint) -> Carry:
    """Return `checkpoint` in the structure of `initial_carry`, and replay its host episodes."""
    saved_state, leaves = batch.pad_rows(checkpoint.agent_state), []
    for key, initial in flatten_with_keys(initial_carry.agent_state).items():
        if checkpoint.is_partial and key not in saved_state:
            leaves.append(initial)
        else:
            leaves.append(_restore_array(key, saved_state.get(key), initial))
    agent_state = jax.tree.unflatten(jax.tree.structure(initial_carry.agent_state), leaves)

    saved_metrics = checkpoint.progress.history.metrics
    sums = align_sums(checkpoint.totals, saved_metrics, batch.program.metric_names)
    saved_totals = batch.pad_rows(checkpoint.totals | {"sums": sums})
    totals = MetricTotals._make(
        _restore_array(name, saved_totals[name], initial)
        for name, initial in initial_carry.totals._asdict().items()
    )

    dynamics = batch.program.run.task.dynamics
    if not dynamics.is_deterministic:
        agent_state = _reset_episodes(agent_state, initial_carry.agent_state)
    elif checkpoint.host_episodes:
        dynamics.restore_episodes(**checkpoint.host_episodes)
    return Carry(agent_state, totals)
