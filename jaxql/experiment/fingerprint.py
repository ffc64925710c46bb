"""Fingerprints, which identify the user's code without storing it.

Equal digests prove that two programs compute the same function. Unequal digests prove a difference
only under one toolchain, since a trace also depends on jaxql and the libraries. Across toolchains,
probe statistics can show a difference but never equality, so the code is otherwise unverified.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxql.agents import rollout
from jaxql.agents.base import Clock
from jaxql.components.exploration import sample_epsilon_greedy
from jaxql.envs.task import Task, TaskState
from jaxql.experiment.run import Run
from jaxql.training import TrainFunction, make_root_key
from jaxql.xla import cache
from jaxql.xla.compilation import compile_and_call
from jaxql.xla.context import create_context, is_optimization_disabled, use_context
from jaxql.xla.digest import compute_digest
from jaxql.xla.jaxpr import TracedFunction, get_shapes
from jaxql.xla.trees import StaticTree, partition_tree

PROBE_STEPS, PROBE_ENVS = 64, 32
PROBE_Q_VALUES = 16
HOST_CALLBACK = "buffer_callback"  # the primitive through which a host environment is stepped

type ProbeStatistics = tuple[tuple[float, float], ...]  # pairs of a value and its tolerance


class Match(enum.Enum):
    """The result of comparing two fingerprints."""

    SAME = enum.auto()
    DIFFERENT = enum.auto()
    UNVERIFIED = enum.auto()


class Fingerprint(NamedTuple):
    digests: tuple[str, ...]  # one for each variant
    toolchain: str  # under which the digests were computed
    probe_statistics: ProbeStatistics = ()  # of the first variant
    is_verifiable: bool = True  # False if part of the code, such as a callback, is in no digest
    library_versions: tuple[tuple[str, str], ...] = ()  # other packages that the digests cover

    def select_variant(self, variant: int) -> Fingerprint:
        """Return the fingerprint of one variant. Format 1 has a single digest for all of them."""
        return self._replace(
            digests=self.digests[variant : variant + 1] or self.digests,
            probe_statistics=self.probe_statistics if variant == 0 else (),
        )

    @property
    def needs_probe(self) -> bool:
        """Whether a comparison with current code may need probe statistics."""
        return self.toolchain != get_toolchain() or bool(self.library_versions)

    def compare(self, other: Fingerprint) -> Match:
        if list(dict.fromkeys(self.digests)) == list(dict.fromkeys(other.digests)):
            return Match.SAME if self.is_verifiable and other.is_verifiable else Match.UNVERIFIED
        versions = dict(self.library_versions)
        is_upgraded = any(versions.get(name, x) != x for name, x in other.library_versions)
        if self.toolchain == other.toolchain and not is_upgraded:
            return Match.DIFFERENT
        if not (self.probe_statistics and other.probe_statistics):
            return Match.UNVERIFIED
        pairs = zip(self.probe_statistics, other.probe_statistics, strict=False)
        is_consistent = len(self.probe_statistics) == len(other.probe_statistics) and all(
            abs(a - b) <= a_tolerance + b_tolerance for (a, a_tolerance), (b, b_tolerance) in pairs
        )
        return Match.UNVERIFIED if is_consistent else Match.DIFFERENT


def get_toolchain() -> str:
    """Return an identifier of everything except the user's code that determines a trace."""
    return cache.get_toolchain_hash() + ("-plain" if is_optimization_disabled() else "")


def _make_probe_statistics(values: np.ndarray, tolerances: np.ndarray) -> ProbeStatistics:
    pairs = np.nan_to_num(np.stack([values, tolerances + 1e-4 * abs(values)], axis=-1))
    return tuple((float(f"{value:.7g}"), float(f"{tolerance:.3g}")) for value, tolerance in pairs)


def _probe_env(task: Task) -> np.ndarray:
    """Return `[PROBE_ENVS, statistics]`: means of the outputs under a random policy."""

    def step(
        actor: rollout.Actor, memory: None, randomness: rollout.StepRandomness, is_active: object
    ) -> tuple[rollout.Actor, None, Array]:
        q, mask = jnp.zeros((PROBE_ENVS, task.num_actions)), task.get_mask(actor.observation)
        action, _ = sample_epsilon_greedy(randomness.uniform[:, 0], q, 1.0, mask)
        actor, transition = rollout.act(task, actor, action, randomness)
        arrays = transition.reward, transition.terminated, transition.next_observation
        means = [x.reshape(PROBE_ENVS, -1).mean(1, float) for x in jax.tree.leaves(arrays)]
        return actor, None, jnp.stack(means, axis=1)

    def run_random_policy(seed: Array) -> tuple[TaskState, Array]:
        key, clock = make_root_key(seed), Clock(seed, seed, unit=1, episodic=False)
        actor = rollout.start(task, key, (PROBE_ENVS,))
        actor, _, means, _ = rollout.play(step, task, actor, None, key, clock, PROBE_STEPS)
        return actor.task_state._replace(observation=(), state=()), means.mean(axis=0)

    task_state, samples = compile_and_call(run_random_policy, np.uint32(0))
    task.check_errors(task_state)
    return samples


def fingerprint_env(tasks: Sequence[Task], with_probe: bool) -> Fingerprint:
    """Fingerprint the environment of each variant. The probe costs one more compilation."""
    digests = tuple(compute_digest(x.dynamics.digest, *map(float, x.params)) for x in tasks)
    statistics: ProbeStatistics = ()
    if with_probe:
        host_samples = tasks[0].dynamics.probe_samples
        samples = np.asarray(_probe_env(tasks[0]) if host_samples is None else host_samples, float)
        # Three standard errors allow for a later library that draws other random numbers.
        tolerances = 3 * samples.std(axis=0) / len(samples) ** 0.5
        statistics = _make_probe_statistics(samples.mean(axis=0), tolerances)
    is_verifiable = all(task.dynamics.is_verifiable for task in tasks)
    return Fingerprint(
        digests, get_toolchain(), statistics, is_verifiable, tasks[0].dynamics.library_versions
    )


def _make_probe_array(template: jax.ShapeDtypeStruct) -> Array:
    values = jnp.sin(1.0 + jnp.arange(math.prod(template.shape)))
    return values.reshape(template.shape).astype(template.dtype)


def _probe_q_values(run: Run, params: object) -> Array:
    observations = jax.tree.map(_make_probe_array, get_shapes(run.task.example, 2))
    return run.agent.act(run.task, params, observations, run.agent.blank_memory(2)).q


def _trace_agent(static_run: StaticTree, floats: tuple, is_episodic: bool) -> TracedFunction:
    """Trace initialization, one training round and the greedy policy."""

    def train_and_act(floats: tuple, round_count: Array, round_index: Array) -> object:
        run = static_run.combine_tree(floats)
        train = TrainFunction(run.agent, run.task, round_count, is_episodic)
        state, metrics = train.step(train.init(run.root_key)._replace(round=round_index))
        return state, metrics, _probe_q_values(run, state.params)

    with use_context(create_context()):
        return TracedFunction(train_and_act, floats, np.int32(1), np.int32(0))


def fingerprint_agent(runs: Sequence[Run], is_episodic: bool, with_probe: bool) -> Fingerprint:
    """Fingerprint the agent of each variant, as it runs on that variant's task."""
    traces: dict[StaticTree, TracedFunction] = {}
    digests = []
    for run in runs:
        static_run, floats = partition_tree(run)
        if static_run not in traces:
            traces[static_run] = _trace_agent(static_run, floats, is_episodic)
        digests.append(traces[static_run].digest)
    opaque_primitives = set().union(*(trace.opaque_primitives for trace in traces.values()))
    if runs[0].task.dynamics.is_on_host:
        opaque_primitives.discard(HOST_CALLBACK)
    statistics: ProbeStatistics = ()
    if with_probe:
        param_shapes = runs[0].get_param_shapes()
        q = compile_and_call(
            lambda: _probe_q_values(runs[0], jax.tree.map(_make_probe_array, param_shapes)),
            optimize=False,
        )
        q = np.nan_to_num(q.ravel()[:PROBE_Q_VALUES].astype(float))
        statistics = _make_probe_statistics(q, np.full(len(q), 1e-4 * abs(q).max()))
    return Fingerprint(tuple(digests), get_toolchain(), statistics, not opaque_primitives)
