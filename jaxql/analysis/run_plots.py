"""Plots of a single run or profiler measurement. `jaxql.plots` exports them."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from jaxql.analysis import figures
from jaxql.analysis.figures import COLORS, OutputPath, escape_text
from jaxql.errors import JaxqlError
from jaxql.experiment.result import Result
from jaxql.storage.sources import ResultSource, load_single_result

if TYPE_CHECKING:  # importing it would load gymnax
    from jaxql.envs.model import Board

ARROWS = {"^": "↑", ">": "→", "v": "↓", "<": "←"}
MAX_TICKS = 20
MAX_LABELLED_CELLS = 2500


def draw_corridor(
    q: np.ndarray, exact: np.ndarray, out: OutputPath = None, ax: Axes | None = None
) -> Axes:
    """Plot learned Q-values for `Grid` as bars, with the greedy actions as arrows.

    Args:
        q: the learned Q-values, with shape `[cells, 2]`. The last cell, the goal, is not drawn.
        exact: the optimal Q-values, with the same shape.
        out: a PNG, PDF or SVG file to write.
        ax: the axes to draw on.
    """
    (ax,) = figures.create_panels(1, ax, out)
    cells = np.arange(len(q) - 1)
    legend_entries: dict[str, Artist] = {}
    for action, (name, color) in enumerate([("left", COLORS[1]), ("right", COLORS[0])]):
        x = cells + 0.36 * (action - 0.5)
        bars = ax.bar(x, q[cells, action], width=0.34, color=color)
        legend_entries[f"learned, {name}"] = bars[0]
        optimal_lines = ax.hlines(exact[cells, action], x - 0.17, x + 0.17, colors="black")
    legend_entries["optimal"] = optimal_lines
    ticks = cells[:: math.ceil(len(cells) / MAX_TICKS)]
    ax.set_xticks(ticks, [f"{cell}\n{'←→'[q[cell].argmax()]}" for cell in ticks])
    ax.set(title="Grid", xlabel="cell, and its greedy action", ylabel="Q")
    figures.add_legend([ax], legend_entries, max_inside=3)
    figures.save_figure([ax], out)
    return ax


def get_board(result: Result, run: int) -> Board | None:
    """Return the map of one run's environment, or None if it has none."""
    variant, _ = result.locate_run(run)
    _, env_params = result.experiment.resolve_variant(variant)
    env, _ = result.experiment.env_factory.make_gymnax_env(env_params)
    return getattr(env, "board", None)


def values_on_map(
    source: ResultSource, run: int = 0, out: OutputPath = None, ax: Axes | None = None
) -> Axes:
    """Plot each cell's value and greedy action, for a `GridWorld`, FrozenLake or CliffWalking.

    Args:
        source: a result or a run directory.
        run: the index of the run.
        out: a PNG, PDF or SVG file to write.
        ax: the axes to draw on.
    """
    result = load_single_result(source)
    board = get_board(result, run)
    if board is None:
        raise JaxqlError(
            f"{result.experiment.env} has no map; use a GridWorld, FrozenLake or CliffWalking"
        )
    cells = np.array([list(row) for row in board.rows])
    row_count, column_count = cells.shape
    q = result.q_values(np.arange(cells.size), run).reshape(row_count, column_count, -1)
    is_open = np.isin(cells, ("S", "."))
    height = min(7, 1.1 + 5.4 * row_count / column_count)
    (ax,) = figures.create_panels(1, ax, out, size=(6.4, height))
    gray_levels = np.select([cells == "#", cells == "G"], [0.25, 1], default=0.75)
    ax.imshow(gray_levels, cmap="gray", vmin=0, vmax=1)
    image = ax.imshow(np.where(is_open, q.max(axis=-1), np.nan), cmap="viridis")
    is_dark = is_open & (np.asarray(image.norm(q.max(axis=-1))) < 0.6)
    if cells.size <= MAX_LABELLED_CELLS:
        font_size = min(13, 200 / max(cells.shape))
        for (row, column), symbol in np.ndenumerate(cells):
            label, color, cell_q = symbol.strip(".#"), "black", q[row, column]
            if is_open[row, column] and np.ptp(cell_q) > 0:
                label += ARROWS[board.moves[cell_q.argmax()]]
            if is_dark[row, column]:
                color = "white"
            ax.text(column, row, label, ha="center", va="center", color=color, size=font_size)
    ax.grid(False)
    ax.set(title=escape_text(result.experiment.env), xticks=[], yticks=[])
    if any(board.wind):
        ax.set_xticks(range(column_count), [str(strength) for strength in board.wind])
        ax.set_xlabel("wind")
    ax.figure.colorbar(image, ax=ax, label="value", shrink=0.8)
    figures.save_figure([ax], out)
    return ax


def distribution(
    source: ResultSource,
    observation: object,
    run: int = 0,
    out: OutputPath = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the learned cumulative distribution of the return, for each of the first 8 actions.

    Args:
        source: a result or a run directory, of DQN with a distributional head.
        observation: one observation, without a batch axis.
        run: the index of the run.
        out: a PNG, PDF or SVG file to write.
        ax: the axes to draw on.
    """
    atoms, probabilities = load_single_result(source).distribution(observation, run)
    if atoms.ndim != 2:
        raise JaxqlError(f"observation has batch shape {atoms.shape[:-2]}; give one observation")
    (ax,) = figures.create_panels(1, ax, out)
    legend_entries = {}
    for action, color in zip(range(len(atoms)), COLORS, strict=False):
        order = atoms[action].argsort()
        returns, masses = atoms[action, order], probabilities[action, order]
        x, y = np.r_[returns[0], returns], np.r_[0, masses.cumsum()]
        (line,) = ax.step(x, y, where="post", color=color)
        legend_entries[f"action {action}, mean {returns @ masses:.4g}"] = line
    ax.set(xlabel="discounted return", ylabel="cumulative probability")
    figures.add_legend([ax], legend_entries)
    figures.save_figure([ax], out)
    return ax


def draw_scaling(
    rows: Sequence[Mapping[str, Any]], out: OutputPath = None, ax: Axes | None = None
) -> Axes:
    """Plot throughput against the number of seeds, from the `rows` that `jaxql.profile` returns."""
    (ax,) = figures.create_panels(1, ax, out)
    legend_entries = {}
    for index, width in enumerate(dict.fromkeys(row["width_asked"] for row in rows)):
        color = COLORS[index % len(COLORS)]
        width_rows = [row for row in rows if row["width_asked"] == width]
        width_rows.sort(key=lambda row: row["seeds"])
        seed_counts = [row["seeds"] for row in width_rows]
        medians = [row["env_steps_per_second"] for row in width_rows]
        minima, maxima = np.transpose([row["env_steps_per_second_range"] for row in width_rows])
        (line,) = ax.plot(seed_counts, medians, "o-", color=color)
        ax.vlines(seed_counts, minima, maxima, color=color)
        legend_entries[f"width {width}" if width else "default width"] = line
    ax.set(xscale="log", yscale="log", xlabel="seeds", ylabel="environment steps per second")
    ticks = sorted({row["seeds"] for row in rows})
    ax.set_xticks(ticks, [str(tick) for tick in ticks])
    ax.set_xticks([], minor=True)
    figures.add_legend([ax], legend_entries, title="median, and range over repeats")
    figures.save_figure([ax], out)
    return ax
