"""Comparing learned Q-values with the optimal ones, where the environment's model is known."""

from typing import TypedDict

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxql.errors import JaxqlError
from jaxql.experiment.policy import Policy
from jaxql.experiment.result import Result
from jaxql.parsing import parse_int
from jaxql.storage.schema import unflatten_params
from jaxql.xla.compilation import compile_and_call

MAX_TABLE_SIZE = 1_000_000  # states times actions
MAX_BACKUP_COUNT = 400_000_000  # model entries times sweeps, which takes a few seconds


class Optimality(TypedDict):
    """What `optimality` returns. Arrays have shape `[seeds]`."""

    optimal: np.ndarray
    error: np.ndarray
    share_optimal: float
    median_error: float


def _compute_q_tables(result: Result, variant: int, state_count: int) -> np.ndarray:
    """Return the learned Q-values of one variant, with shape `[seeds, states, actions]`."""
    run, template = result.restore_run(result.get_variant_rows(variant).start)
    seed_count = len(result.experiment.seeds)
    stacked_params = unflatten_params(template, result.parameters[variant], (seed_count,))

    def compute_q_table(params: chex.ArrayTree) -> jax.Array:
        observations = run.task.observation_spec.from_index(jnp.arange(state_count))
        return Policy(run, params).choose_batch(params, observations, None, None).q

    return compile_and_call(
        lambda params: jax.lax.map(compute_q_table, params), stacked_params, optimize=False
    )


def optimality(result: Result, variant: int = 0) -> Optimality | None:
    """Compare the learned Q-values of one configuration with the optimal Q-values.

    Args:
        result: from `train` or `load`.
        variant: the index of the configuration in a sweep.

    Returns:
        optimal: for each seed, whether the exact value of its greedy policy is optimal.
        error: for each seed, the largest absolute error in Q over the reachable states.
        share_optimal: the mean of `optimal`.
        median_error: the median of `error`.

    These are the keys of a dict. It is None if the model is unknown or too slow to solve, or if the
    agent is recurrent or has no `gamma`.
    """
    from jaxql.envs import planning

    experiment = result.experiment
    variant = parse_int("variant", variant, 0, len(experiment.variants) - 1)
    run = experiment.build_run(variant)
    gamma = getattr(run.agent, "gamma", None)
    if gamma is None or getattr(run.agent, "recurrent", False):
        return None
    if not run.task.num_states or run.task.num_states * run.task.num_actions > MAX_TABLE_SIZE:
        return None
    _, env_params = experiment.resolve_variant(variant)
    model = experiment.env_factory.make_model(env_params)
    if model is None:
        return None
    max_sweeps = min(planning.MAX_SWEEPS, MAX_BACKUP_COUNT // model.probability.size)
    try:
        optimal_q = planning.solve_model(model, gamma, max_sweeps)
    except JaxqlError:
        return None

    q_tables = _compute_q_tables(result, variant, state_count=len(optimal_q))
    diverged = result.diverged[result.get_variant_rows(variant)]
    is_reachable = planning.find_reachable_states(model, model.mask)[:, None] & model.mask
    with np.errstate(invalid="ignore"):
        errors = abs(q_tables[:, is_reachable] - optimal_q[is_reachable]).max(axis=1, initial=0)
    errors = np.where(diverged, np.inf, errors)
    greedy_policies = q_tables.argmax(axis=-1)
    is_optimal = planning.are_policies_optimal(model, optimal_q, gamma, greedy_policies) & ~diverged
    return Optimality(
        optimal=is_optimal,
        error=errors,
        share_optimal=float(is_optimal.mean()),
        median_error=float(np.median(errors)),
    )
