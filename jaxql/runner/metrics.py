"""Accumulating the metrics of `train.step` into curve points, on the device."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxql.experiment.history import Log, divide_or_nan
from jaxql.storage.schema import COUNT_COLUMNS, Arrays
from jaxql.training import AGENT_PREFIX, COMMON_METRICS, Metrics

EPISODE_LENGTH = "episode_length"


def select_agent_metrics[T](metrics: dict[str, T]) -> dict[str, T]:
    """Return the metrics that the agent itself reports, sorted by name."""
    names = {key.removeprefix(AGENT_PREFIX): key for key in metrics if key not in COMMON_METRICS}
    return {name: metrics[names[name]] for name in sorted(names)}


class MetricTotals(NamedTuple):
    """Totals for each run and curve point. Packed arrays need fewer kernels than separate ones."""

    counts: Array  # `[runs, points, len(COUNT_COLUMNS)]`
    sums: Array  # `[runs, points, 1 + metrics]`: returns, then each agent metric times its weight
    reward_range: Array  # `[runs, 2]`

    @classmethod
    def create(cls, run_count: int, point_count: int, metric_count: int) -> Self:
        return cls(
            counts=jnp.zeros((run_count, point_count, len(COUNT_COLUMNS)), jnp.int32),
            sums=jnp.zeros((run_count, point_count, 1 + metric_count), jnp.float32),
            reward_range=jnp.zeros((run_count, 2), jnp.float32),
        )

    def add(self, metrics: Metrics, point: Array) -> Self:
        """Add one round's `metrics`, each of shape `[runs]`, to the curve point `point`."""
        values = list(select_agent_metrics(metrics).values())
        weight = metrics["update_count"]
        if values:  # without updates, they are NaN unless the agent never counts its updates
            weight = jnp.where(weight > 0, weight, ~jnp.isnan(values[0]))
        columns = metrics | {"metric_weight": weight}
        weighted_values = [jnp.where(weight > 0, value * weight, 0) for value in values]
        return type(self)(
            counts=_add_at_point(self.counts, [columns[name] for name in COUNT_COLUMNS], point),
            sums=_add_at_point(self.sums, [metrics["return_sum"], *weighted_values], point),
            reward_range=jnp.stack([metrics["min_reward"], metrics["max_reward"]], axis=-1),
        )


def _add_at_point(totals: Array, columns: list[Array], point: Array) -> Array:
    """`totals.at[:, point].add(...)`, without a scatter, which a fused kernel cannot contain."""
    row = lax.dynamic_index_in_dim(totals, point, 1, keepdims=False, allow_negative_indices=False)
    row += jnp.stack(columns, axis=-1)
    return lax.dynamic_update_index_in_dim(totals, row, point, 1, allow_negative_indices=False)


def compute_curves(totals: MetricTotals, metric_names: list[str]) -> tuple[Log, Arrays]:
    """Return the log, and the mean of each metric at each curve point."""
    counts = dict(zip(COUNT_COLUMNS, np.unstack(np.asarray(totals.counts), axis=-1), strict=True))
    return_sums, *metric_sums = np.unstack(np.asarray(totals.sums), axis=-1)
    log = Log(
        steps=counts["env_steps"],
        episodes=counts["episode_count"],
        returns=return_sums,
        updates=counts["update_count"],
        lengths=counts["length_sum"],
    )
    means = {EPISODE_LENGTH: divide_or_nan(log.lengths, log.episodes)}
    for name, weighted_sum in zip(metric_names, metric_sums, strict=True):
        means[name] = divide_or_nan(weighted_sum, counts["metric_weight"])
    return log, {name: mean.astype(np.float32) for name, mean in means.items()}


def align_sums(totals: Arrays, saved_metrics: Arrays, metric_names: list[str]) -> np.ndarray:
    """Return the saved sums with the columns of `metric_names`, which a release may change.

    A metric that was not saved is NaN at the curve points that already have a weight.
    """
    return_sums, *metric_sums = np.unstack(totals["sums"], axis=-1)
    saved_names = sorted(saved_metrics)
    if len(saved_names) > len(metric_sums):
        saved_names.remove(EPISODE_LENGTH)  # computed from the counts
    sums_by_name = dict(zip(saved_names, metric_sums, strict=True))
    has_weight = totals["counts"][..., COUNT_COLUMNS.index("metric_weight")] > 0
    missing_sums = np.where(has_weight, np.nan, 0)
    columns = [return_sums, *(sums_by_name.get(name, missing_sums) for name in metric_names)]
    return np.stack(columns, axis=-1, dtype=np.float32)
