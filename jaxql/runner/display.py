"""A progress bar on standard error."""

import sys
import time
from typing import TYPE_CHECKING, Self

import numpy as np

from jaxql.runner.progress import Progress

if TYPE_CHECKING:  # only a terminal needs it
    import rich.progress

REDRAW_SECONDS = 0.1
PIPE_LINE_SECONDS = 5


def is_interactive() -> bool:
    """Whether standard error is a terminal or a notebook, where a line can be redrawn."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def _create_rich_bar() -> rich.progress.Progress:
    import rich.console
    import rich.progress

    return rich.progress.Progress(
        rich.progress.BarColumn(24),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=rich.console.Console(stderr=True, force_jupyter=False, force_terminal=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )


class ProgressBar:
    """A context manager that draws a bar or, in a pipe, prints a line every few seconds."""

    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None
        self._last_draw_time: float | None = None

    def __call__(self, progress: Progress) -> None:
        minutes, seconds = divmod(round(progress.seconds_left), 60)
        mean_return = "-" if np.isnan(progress.mean_return) else f"{progress.mean_return:.4g}"
        rate = f"{progress.steps_per_second:,.0f} steps/s"
        self.draw_line(
            progress.fraction, f"{minutes}:{seconds:02} left  {rate}  return {mean_return}"
        )

    def draw_line(self, fraction: float, text: str) -> None:
        line, now = f"{fraction:4.0%}  {text}", time.monotonic()
        if self._last_draw_time is None:  # the first report is too early for a rate
            self._last_draw_time = now
        interval = REDRAW_SECONDS if is_interactive() else PIPE_LINE_SECONDS
        if now - self._last_draw_time < interval and fraction < 1:
            return
        self._last_draw_time = now
        if not is_interactive():
            print(line, file=sys.stderr, flush=True)
            return
        if self._bar is None:
            self._bar = _create_rich_bar()
            self._task_id = self._bar.add_task("", total=1)
            self._bar.start()
        self._bar.update(self._task_id, completed=fraction, description=line, refresh=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = self._last_draw_time = None
