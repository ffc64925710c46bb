"""Plots of statistics over seeds.

Each function takes results or run directories, draws on `ax` or on a new figure, writes that to
`out` if it is given, and returns the axes. With several panels, it returns a list of axes.
"""

import collections
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxql.analysis import aggregate, figures, stats
from jaxql.analysis.aggregate import ReferenceOverrides
from jaxql.analysis.figures import COLORS, AxesArgument, OutputPath, escape_text
from jaxql.analysis.groups import Group, forward_fill
from jaxql.analysis.naming import find_varying_keys, make_group_names, rank_groups
from jaxql.analysis.pooling import partition_by_env, pool_runs
from jaxql.analysis.run_plots import distribution as distribution
from jaxql.analysis.run_plots import draw_corridor as draw_corridor
from jaxql.analysis.run_plots import draw_scaling as draw_scaling
from jaxql.analysis.run_plots import values_on_map as values_on_map
from jaxql.errors import JaxqlError
from jaxql.formatting import format_assignments, format_value
from jaxql.parsing import parse_choice
from jaxql.storage.sources import ResultSource

MAX_POINTS = 200
MAX_SEED_LINES = 200
MAX_SCORE_ROWS = 30
PROFILE_RESAMPLE_COUNT = 500
# The titles of the built-in metrics, in the order of their panels.
METRIC_TITLES = {
    "q": "Q",
    "episode_length": "episode length",
    "loss": "loss",
    "td_error": "|TD error|",
    "grad_norm": "gradient norm",
}
LOG_SCALE_METRICS = ("loss", "td_error", "grad_norm")

type LegendEntries = dict[str, Artist]


class _Selection(NamedTuple):
    """The groups of one environment that a panel shows."""

    groups_by_name: dict[str, Group]
    title: str


class _Series(NamedTuple):
    x: np.ndarray  # `[points]`
    y: np.ndarray  # `[runs, points]`


def _select_groups(env_groups: list[Group], max_count: int) -> _Selection:
    """Select all groups in their order or, if there are more than `max_count`, the best."""
    names = dict(zip(env_groups, make_group_names(env_groups), strict=True))
    title = escape_text(env_groups[0].env)
    if len(env_groups) > max_count:
        title += f": the best {max_count} of {len(env_groups)} configurations"
        env_groups = rank_groups(env_groups)[:max_count]
    return _Selection({names[group]: group for group in env_groups}, title)


def _make_palette() -> dict[str, str]:
    """Return a dict that assigns the next colour to each new name, for use across panels."""
    return collections.defaultdict(itertools.cycle(COLORS).__next__)


def _downsample_series(series: _Series) -> _Series:
    """Average over at most `MAX_POINTS` bins, and drop the runs that have non-finite values."""
    point_count = len(series.x)
    bin_starts = np.arange(0, point_count, math.ceil(point_count / MAX_POINTS))
    bin_sizes = np.diff(bin_starts, append=point_count)
    x, y = (np.add.reduceat(values, bin_starts, axis=-1) / bin_sizes for values in series)
    return _Series(x, y[np.isfinite(y).all(axis=1)])


def _format_budget_axis(ax: Axes, label: str, max_ticks: int) -> None:
    ax.set_xlabel(label)
    ax.xaxis.set_major_locator(MaxNLocator(max_ticks, integer=True, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_curves(
    ax: Axes,
    groups_by_name: dict[str, Group],
    palette: dict[str, str],
    *,
    is_episodic: bool,
    each_seed: bool,
) -> LegendEntries:
    legend_entries: LegendEntries = {}
    extremes: list[float] = []
    for name, group in groups_by_name.items():
        color, point_count = palette[name], group.curves.shape[1]
        x = np.arange(1, point_count + 1) if is_episodic else group.curve_steps.mean(axis=0)
        x, y = _downsample_series(_Series(x, group.curves))
        if len(y) == 0:  # no run completed an episode
            continue
        if each_seed:
            lines = [np.column_stack([x, curve]) for curve in y[:MAX_SEED_LINES]]
            ax.add_collection(LineCollection(lines, colors=color, linewidths=0.4, alpha=0.25))
        (mean_line,) = ax.plot(x, y.mean(axis=0), "o" if len(x) == 1 else "-", color=color)
        ax.fill_between(x, *stats.compute_mean_band(y), color=color, alpha=0.2, linewidth=0)
        counts = f"n={len(y)}"
        if diverged_count := group.diverged.sum():
            counts += f", {diverged_count} diverged"
        legend_entries[f"{name} ({counts})"] = mean_line
        extremes += [y.min(), y.max()]
    if not extremes:
        ax.text(0.5, 0.5, "no training episode ended", ha="center", transform=ax.transAxes)
    elif margin := np.ptp(extremes) / 10:  # with few seeds, a band can be far wider than the data
        bottom, top = ax.get_ylim()
        ax.set_ylim(max(bottom, min(extremes) - margin), min(top, max(extremes) + margin))
    return legend_entries


def curves(
    *sources: ResultSource, each_seed: bool = False, out: OutputPath = None, ax: AxesArgument = None
) -> Axes | list[Axes]:
    """Plot the mean training return over the budget, with its 95% interval as a band.

    Args:
        sources: results, run directories, studies, or lists of them.
        each_seed: whether to also draw the curve of each seed.
        out: a PNG, PDF or SVG file to write.
        ax: the axes to draw on, one for each environment.
    """
    groups_by_env = partition_by_env(pool_runs(sources))
    axes = figures.create_panels(len(groups_by_env), ax, out)
    palette = _make_palette()
    legend_entries: LegendEntries = {}
    for panel, env_groups in zip(axes, groups_by_env.values(), strict=True):
        groups_by_name, title = _select_groups(env_groups, len(COLORS))
        if len(env_groups) == 1 and len(axes) > 1:  # the panel's title names the environment
            groups_by_name = {env_groups[0].agent: env_groups[0]}
        is_episodic = all(group.result.experiment.episodes for group in env_groups)
        legend_entries |= _draw_curves(
            panel, groups_by_name, palette, is_episodic=is_episodic, each_seed=each_seed
        )
        panel.set(title=title, ylabel="training return")
        unit = "episodes" if is_episodic else "environment steps"
        _format_budget_axis(panel, unit, max_ticks=7 if len(axes) == 1 else 4)
    figures.add_legend(axes, legend_entries, title="mean over seeds, with its 95% interval")
    return figures.save_figure(axes, out)


def _get_evaluation_series(group: Group) -> _Series:
    steps = group.collect_evaluations(lambda result: result.eval_steps)
    return _Series(
        steps.mean(axis=0), group.collect_evaluations(lambda result: result.eval_returns)
    )


def _draw_percentiles(
    ax: Axes,
    series_by_name: dict[str, _Series],
    title: str,
    *,
    line_style: str = "-",
    allow_log_scale: bool = False,
) -> LegendEntries:
    """Draw the median of each series, with a band from the 10th to the 90th percentile."""
    legend_entries: LegendEntries = {}
    extremes: list[float] = []
    for (name, series), color in zip(series_by_name.items(), COLORS, strict=False):
        if len(series.x) == 0:  # there were no evaluations during training
            continue
        x, y = _downsample_series(_Series(series.x, forward_fill(series.y)))
        if len(y) == 0:  # no run of this group recorded the metric
            continue
        low, median, high = np.percentile(y, [10, 50, 90], axis=0)
        (legend_entries[name],) = ax.plot(x, median, line_style, color=color, markersize=3)
        ax.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
        extremes += [low.min(), high.max()]
    if allow_log_scale and extremes and 0 < min(extremes) < max(extremes) / 100:
        ax.set_yscale("log")
        # The default labels are mathtext, which takes longer to render than the rest of the figure.
        ax.yaxis.set_major_formatter("{x:g}")
        ax.minorticks_off()
    else:
        ax.yaxis.set_major_locator(MaxNLocator(4))
    ax.set_title(escape_text(title), fontsize="medium", y=1)
    _format_budget_axis(ax, label="", max_ticks=4)
    return legend_entries


def diagnostics(
    *sources: ResultSource, out: OutputPath = None, ax: AxesArgument = None
) -> Axes | list[Axes]:
    """Plot the greedy return and each recorded metric: the median and the middle 80% of seeds.

    Args:
        sources: results or run directories, all on one environment.
        out: a PNG, PDF or SVG file to write.
        ax: the axes to draw on: one for the greedy return, and one for each metric.
    """
    groups = pool_runs(sources)
    if len(env_names := list(partition_by_env(groups))) > 1:
        raise JaxqlError(
            f"the diagnostics plot takes one environment, not {', '.join(env_names)}; "
            "give only the run directories of one"
        )
    groups_by_name, title = _select_groups(groups, len(COLORS))
    recorded_metrics = dict.fromkeys(name for group in groups for name in group.metric_names)
    metrics = [name for name in METRIC_TITLES | recorded_metrics if name in recorded_metrics]
    has_legend = len(groups_by_name) > 1
    axes = figures.create_panels(
        1 + len(metrics), ax, out, size=(5.0, 3.6), fixed_margins=not has_legend
    )
    evaluation_panel, *metric_panels = axes
    evaluations = {name: _get_evaluation_series(group) for name, group in groups_by_name.items()}
    legend_entries = _draw_percentiles(
        evaluation_panel, evaluations, "greedy return", line_style="o-"
    )
    for panel, metric in zip(metric_panels, metrics, strict=True):
        series_by_name = {
            name: _Series(group.curve_steps.mean(axis=0), group.collect_metric(metric))
            for name, group in groups_by_name.items()
        }
        legend_entries |= _draw_percentiles(
            panel,
            series_by_name,
            METRIC_TITLES.get(metric, metric),
            allow_log_scale=metric in LOG_SCALE_METRICS,
        )
    title += ": median and middle 80% of seeds, by environment steps"
    evaluation_panel.figure.suptitle(title, fontsize="medium")
    if has_legend:
        figures.add_legend(axes, legend_entries)
    return figures.save_figure(axes, out, dpi=100)


def scores(
    *sources: ResultSource, out: OutputPath = None, ax: AxesArgument = None
) -> Axes | list[Axes]:
    """Plot the final return of every seed, with each group's mean and its 95% interval.

    Args:
        sources: results, run directories, studies, or lists of them.
        out: a PNG, PDF or SVG file to write.
        ax: the axes to draw on, one for each environment.
    """
    groups_by_env = partition_by_env(pool_runs(sources))
    row_count = min(MAX_SCORE_ROWS, max(map(len, groups_by_env.values())))
    size = 6.4 if len(groups_by_env) == 1 else 9, 1.6 + 0.4 * row_count
    axes = figures.create_panels(len(groups_by_env), ax, out, size, max_columns=1)
    jitter_rng = np.random.default_rng(0)
    for panel, env_groups in zip(axes, groups_by_env.values(), strict=True):
        groups_by_name, title = _select_groups(env_groups, MAX_SCORE_ROWS)
        for row, group in enumerate(groups_by_name.values()):
            x, diverged = group.scores, group.diverged
            y = row + jitter_rng.uniform(-0.25, 0.25, len(x))
            panel.scatter(x[~diverged], y[~diverged], s=10, c=COLORS[0], alpha=0.4, linewidth=0)
            panel.scatter(x[diverged], y[diverged], s=20, c=COLORS[1], marker="x")
            panel.plot(group.summary["mean_ci"], [row, row], color="black")
            panel.plot(group.summary["mean"], row, "|", color="black", markersize=14)
        labels = [escape_text(name) for name in groups_by_name]
        panel.set_yticks(range(len(labels)), labels, fontsize="small")
        panel.set(title=title, ylim=(len(labels) - 0.4, -0.6))
    axes[-1].set_xlabel("final return\ndots: seeds; crosses: diverged; bar: mean and 95% interval")
    return figures.save_figure(axes, out)


def _split_into_lines(groups: list[Group], over: str | None) -> tuple[str, dict[str, list[Group]]]:
    """Return the key on the x-axis, and the groups of each combination of the rest, best first."""
    varying_keys = [
        key
        for key in find_varying_keys(groups)
        if all(key in group.configuration for group in groups)
    ]
    if not varying_keys:
        raise JaxqlError(
            f"no hyperparameter varies between the runs on {groups[0].env}; "
            "a sensitivity plot needs a sweep"
        )
    swept_keys = [key for key in groups[0].swept_values if key in varying_keys]
    default_key = (swept_keys or varying_keys)[0]
    x_key = parse_choice("varied hyperparameter", over or default_key, varying_keys)
    lines: dict[str, list[Group]] = {}
    for group in rank_groups(groups):
        other_values = {key: group.configuration[key] for key in varying_keys if key != x_key}
        lines.setdefault(format_assignments(other_values), []).append(group)
    return x_key, lines


def _draw_sensitivity(
    ax: Axes,
    x_key: str,
    x_values: list[object],
    lines: dict[str, list[Group]],
    palette: dict[str, str],
) -> LegendEntries:
    is_numeric = all(type(value) in (int, float) for value in x_values)
    positions = np.array(x_values if is_numeric else range(len(x_values)), float)
    is_log = is_numeric and positions.min() > 0 and positions.max() >= 8 * positions.min()
    min_spacing = np.diff(np.sort(np.log(positions) if is_log else positions)).min()
    legend_entries: LegendEntries = {}
    for index, (label, groups) in enumerate(lines.items()):
        x = positions[[x_values.index(group.configuration[x_key]) for group in groups]]
        summaries = [groups[group_index].summary for group_index in x.argsort()]
        means = [summary["mean"] for summary in summaries]
        lows, highs = np.transpose([summary["mean_ci"] for summary in summaries])
        # Each line has its own horizontal offset, so that error bars do not overlap.
        offset = 0.4 * min_spacing * (index - (len(lines) - 1) / 2) / max(len(lines), 4)
        x = np.sort(x) * np.exp(offset) if is_log else np.sort(x) + offset
        color = palette[label]
        (legend_entries[label],) = ax.plot(x, means, "o-", color=color, markersize=4, linewidth=1)
        ax.vlines(x, lows, highs, color=color, linewidth=1)
    ax.set(xlabel=escape_text(x_key), xscale="log" if is_log else "linear")
    if not is_numeric or len(x_values) <= 8:
        ax.set_xticks(positions, [escape_text(format_value(value)) for value in x_values])
        ax.minorticks_off()
    return legend_entries


def sensitivity(
    *sources: ResultSource, over: str | None = None, out: OutputPath = None, ax: AxesArgument = None
) -> Axes | list[Axes]:
    """Plot the mean final return against one hyperparameter.

    Each combination of the other hyperparameters that vary has its own line.

    Args:
        sources: results, run directories, studies, or lists of them.
        over: the hyperparameter on the x-axis. By default, the first that was swept.
        out: a PNG, PDF or SVG file to write.
        ax: the axes to draw on, one for each environment.
    """
    groups_by_env = partition_by_env(pool_runs(sources))
    axes = figures.create_panels(len(groups_by_env), ax, out)
    palette, legend_title = _make_palette(), ""
    legend_entries: LegendEntries = {}
    for panel, (env, env_groups) in zip(axes, groups_by_env.items(), strict=True):
        x_key, lines = _split_into_lines(env_groups, over)
        if len(lines) > len(COLORS):
            legend_title = f"the best {len(COLORS)} of {len(lines)}"
            lines = dict(itertools.islice(lines.items(), len(COLORS)))
        x_values = list(dict.fromkeys(group.configuration[x_key] for group in env_groups))
        legend_entries |= _draw_sensitivity(panel, x_key, x_values, lines, palette)
        panel.set(title=escape_text(env), ylabel="final return (mean, 95%)")
    if len(legend_entries) > 1:
        figures.add_legend(axes, legend_entries, legend_title)
    return figures.save_figure(axes, out)


def profiles(
    *sources: ResultSource,
    reference: ReferenceOverrides | None = None,
    out: OutputPath = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot performance profiles: the fraction of all runs above each normalized score.

    Args:
        sources: results, run directories, studies, or lists of them.
        reference: for any environment, the two returns that score 0 and 1.
        out: a PNG, PDF or SVG file to write.
        ax: the axes to draw on.
    """
    groups = pool_runs(sources)
    methods = aggregate.find_methods(groups, aggregate.make_reference(groups, reference))
    if not methods:
        raise JaxqlError(
            "a performance profile needs a configuration that ran on every environment"
        )
    if len(methods) > len(COLORS):
        methods.sort(key=lambda method: aggregate.compute_iqm(method.scores), reverse=True)
        methods = methods[: len(COLORS)]
    all_scores = np.concatenate([np.concatenate(method.scores) for method in methods])
    min_score, max_score = np.clip(all_scores.min(), -0.5, 0), max(all_scores.max(), 1)
    thresholds = np.linspace(min_score, max_score + 0.02, 150)
    compute_profile = functools.partial(aggregate.compute_profile, thresholds=thresholds)
    (ax,) = figures.create_panels(1, ax, out)
    legend_entries: LegendEntries = {}
    for method, color in zip(methods, COLORS, strict=False):
        low, high = aggregate.compute_bootstrap_bounds(
            compute_profile, method.scores, PROFILE_RESAMPLE_COUNT
        )
        (line,) = ax.plot(thresholds, compute_profile(method.scores), color=color)
        ax.fill_between(thresholds, low, high, color=color, alpha=0.2, linewidth=0)
        legend_entries[method.name] = line
    ax.set(xlabel="normalized score", ylabel="fraction of runs above the score")
    figures.add_legend([ax], legend_entries, title="with 95% intervals")
    figures.save_figure([ax], out)
    return ax
