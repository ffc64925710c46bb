"""Creating, labelling and saving matplotlib figures."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxql.errors import JaxqlError, format_exception_line
from jaxql.parsing import parse_output_path
from jaxql.storage import files

# The Okabe-Ito palette, which is safe for colour-blind readers.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
PANEL_SCALE = 0.7  # the relative size of each panel in a figure with several

type OutputPath = str | os.PathLike | None
type AxesArgument = Axes | Sequence[Axes] | np.ndarray | None


def _create_figure(size: tuple[float, float], use_pyplot: bool, fixed_margins: bool) -> Figure:
    layout: Literal["constrained"] | None = None if fixed_margins else "constrained"
    if use_pyplot:
        from matplotlib import pyplot

        return pyplot.figure(figsize=size, layout=layout)
    return Figure(figsize=size, layout=layout)


def create_panels(
    count: int,
    ax: AxesArgument,
    out: OutputPath,
    size: tuple[float, float] = (6.4, 4.0),
    max_columns: int = 3,
    fixed_margins: bool = False,
) -> list[Axes]:
    """Return `count` styled axes: those in `ax`, or else those of a new figure.

    Args:
        count: the number of panels.
        ax: the caller's axes, if any.
        out: the output file. Without one, pyplot manages the new figure, so that it can be shown.
        size: the width and height of a single panel, in inches.
        max_columns: the number of panels in a row.
        fixed_margins: whether to skip automatic layout, which halves the time to draw.
    """
    if ax is not None:
        axes = list(np.asarray(ax).ravel())
        if len(axes) < count:
            raise JaxqlError(f"ax holds {len(axes)} axes, but this plot needs {count}")
    else:
        column_count = min(count, max_columns)
        row_count = math.ceil(count / column_count)
        width, height = size[0] * column_count, size[1] * row_count
        if count > 1:
            width *= PANEL_SCALE
        if column_count > 1:
            height *= PANEL_SCALE
        figure = _create_figure(
            (width, height), use_pyplot=out is None, fixed_margins=fixed_margins
        )
        if fixed_margins:
            bottom, top = 0.12 / row_count, 1 - 0.24 / row_count
            figure.subplots_adjust(0.07, bottom, right=0.98, top=top, wspace=0.3, hspace=0.35)
        axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return axes[:count]


def get_figure(ax: Axes) -> Figure:
    """Return the top-level figure that contains `ax`."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def add_legend(
    axes: list[Axes], entries: Mapping[str, Artist], title: str = "", max_inside: int = 2
) -> None:
    """Add one legend: inside a single panel for up to `max_inside` entries, or else below."""
    if not entries:
        return
    handles, labels = list(entries.values()), [escape_text(label) for label in entries]
    figure = get_figure(axes[0])
    fits_inside = len(axes) == 1 and len(entries) <= max_inside
    with matplotlib.rc_context({"legend.fontsize": "small", "legend.title_fontsize": "small"}):
        if fits_inside or figure.get_layout_engine() is None:
            axes[0].legend(handles, labels, title=title, framealpha=0.7)
            return
        # An inch holds about 14 characters, and a handle is as wide as about 8.
        max_columns = int(figure.get_figwidth() * 14 / (max(map(len, labels)) + 8))
        column_count = max(1, min(len(labels), max_columns))
        line_count = 1 + math.ceil(len(labels) / column_count)
        figure.set_figheight(figure.get_figheight() + 0.19 * line_count)
        figure.legend(
            handles,
            labels,
            title=title,
            loc="outside lower center",
            ncols=column_count,
            frameon=False,
        )


def escape_text(text: str) -> str:
    """Escape `text` so that matplotlib does not parse it as mathtext."""
    return text.replace("$", r"\$")


def save_figure(axes: list[Axes], path: OutputPath, dpi: int = 150) -> Axes | list[Axes]:
    """Write the figure of `axes` unless `path` is None. Return the only panel, or all of them."""
    if path is not None:
        path = parse_output_path(path)
        with (
            files.write_atomically(path) as file,
            matplotlib.rc_context({"pdf.fonttype": 42}),  # journals reject the default, Type 3
            warnings.catch_warnings(action="ignore", category=UserWarning),  # missing glyphs
            np.errstate(all="ignore"),
        ):
            try:
                file_format = path.suffix.removeprefix(".").lower()
                get_figure(axes[0]).savefig(file, format=file_format, dpi=dpi)
            except (RuntimeError, ValueError, OverflowError) as error:
                raise JaxqlError(
                    f"matplotlib could not draw {path}: {format_exception_line(error)}"
                ) from error
    return axes[0] if len(axes) == 1 else axes
