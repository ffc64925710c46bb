"""The sensitivity plot of a search."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxql.formatting import format_value
from jaxql.storage.searches import Choices, Range, SearchSpace
from jaxql.tuning.halving import Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _configure_range_axis(ax: Axes, domain: Range) -> None:
    if domain.is_log:
        ax.set(xscale="log", xlim=(domain.low / 1.2, domain.high * 1.2))
        ticks = np.geomspace(domain.low, domain.high, 3)
        ax.set_xticks(ticks, [f"{tick:.2g}" for tick in ticks])
        ax.minorticks_off()
    else:
        margin = (domain.high - domain.low) / 20
        ax.set_xlim(domain.low - margin, domain.high + margin)


def plot_sensitivity(space: SearchSpace, trials: list[Trial], winner: Trial, path: Path) -> None:
    """Save a figure of each trial's mean score against each hyperparameter of `space`."""
    from jaxql.analysis import figures  # imports matplotlib

    axes = figures.create_panels(len(space), None, path, (5.0, 3.8))
    scores = [trial.mean_score for trial in trials]
    seed_counts = np.array([len(trial.scores) for trial in trials])
    marker_sizes = 8 + 60 * seed_counts / seed_counts.max()
    for ax, (name, domain) in zip(axes, space.items(), strict=True):
        values = [trial.configuration[name] for trial in trials]
        if isinstance(domain, Choices):
            positions = np.array([domain.values.index(value) for value in values])
            labels = [figures.escape_text(format_value(value)) for value in domain.values]
            ax.set_xticks(range(len(labels)), labels)
        else:
            positions = np.array(values)
            _configure_range_axis(ax, domain)
        ax.scatter(positions, scores, s=marker_sizes, c=figures.COLORS[0], alpha=0.5, linewidth=0)
        ax.axvline(float(positions[trials.index(winner)]), color=figures.COLORS[1])
        ax.set_xlabel(figures.escape_text(name))
    figure = axes[0].figure
    figure.supylabel("mean score in the search", fontsize="medium")
    figure.suptitle("marker size: number of seeds; line: winner", fontsize="medium")
    figures.save_figure(axes, path)
