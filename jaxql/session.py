"""A job as the user sees it: its configuration printed, its progress shown, its figures drawn."""

import contextlib
import dataclasses
import importlib
import logging
import shutil
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path

from jaxql.errors import format_exception_line
from jaxql.experiment.config import ENV_PREFIX
from jaxql.experiment.result import Result
from jaxql.formatting import format_assignments, format_count
from jaxql.runner import hardware
from jaxql.runner.display import ProgressBar, is_interactive
from jaxql.runner.job import Job, JobOptions, run_job
from jaxql.runner.plan import Plan
from jaxql.runner.progress import Progress
from jaxql.runner.tensorboard import TensorBoard
from jaxql.storage import schema

logger = logging.getLogger("jaxql")


@dataclasses.dataclass
class Display:
    """The arguments of `train` that control its output."""

    progress: bool | None = None
    on_progress: Callable[[Progress], None] | None = None
    tensorboard: TensorBoard | None = None
    is_study: bool = False  # then each environment has its own TensorBoard series

    @property
    def has_bar(self) -> bool:
        return is_interactive() if self.progress is None else bool(self.progress)


def _print_configuration(plan: Plan) -> None:
    experiment, run = plan.experiment, plan.experiment.build_run(0)
    omitted_names = {*run.agent.get_unused_fields(run.task, experiment.steps), *experiment.sweep}
    values = {
        name: value
        for name, value in experiment.settings.items()
        if name not in omitted_names and value is not None and value is not False
    }
    values |= {ENV_PREFIX + name: value for name, value in experiment.env_params.items()}
    size = f"{format_count(len(experiment.seeds), 'seed')} x {experiment.budget}"
    if len(experiment.variants) > 1:
        size = f"{len(experiment.variants):,} configurations x {size}"
    widths = "/".join(map(str, sorted(set(plan.widths))))
    line_width = shutil.get_terminal_size((100, 0)).columns - 1
    print(
        f"{experiment.agent} on {experiment.env}: {size}; "
        f"{hardware.describe_devices(plan.devices)}, width {widths}",
        textwrap.fill(format_assignments(values), line_width, break_on_hyphens=False),
        sep="\n",
        file=sys.stderr,
        flush=True,
    )


def run_displayed_job(job: Job, options: JobOptions, display: Display) -> Result | None:
    """Call `run_job` with the output that `display` selects, and draw the directory's figures."""
    experiment = job.plan.experiment
    if display.progress:
        _print_configuration(job.plan)
    if not experiment.build_run(0).task.dynamics.is_deterministic:
        logger.warning(
            "warning: %s does not repeat from reset(seed=...), so this run is not reproducible, "
            "and resuming it starts new episodes",
            experiment.env,
        )
    bar, tensorboard = ProgressBar() if display.has_bar else None, display.tensorboard
    if tensorboard and display.is_study:
        tensorboard.group = experiment.env
    options = dataclasses.replace(
        options,
        callbacks=[x for x in (bar, tensorboard, display.on_progress) if x is not None],
        reports_points=tensorboard is not None or display.on_progress is not None,
        preload=_preload_plotting if job.directory else None,
    )
    with bar or contextlib.nullcontext(), tensorboard or contextlib.nullcontext():
        result = run_job(job, options)
    if result and result.path:
        for plot_name, file_name in schema.FIGURE_FILES.items():
            consequence = f"the results are saved, but {file_name} is not"
            call_or_warn(consequence, _draw_figure, plot_name, result, result.path / file_name)
    return result


def _preload_plotting() -> None:
    for module in ("jaxql.analysis.plots", "scipy.special", "matplotlib.backends.backend_agg"):
        call_or_warn(f"{module} did not load", importlib.import_module, module)


def _draw_figure(plot_name: str, result: Result, path: Path) -> None:
    from jaxql.analysis import plots

    getattr(plots, plot_name)(result, out=path)


def call_or_warn(consequence: str, function: Callable, *args: object) -> None:
    """Call `function`, and log a failure as a warning. A plot must never cost a result."""
    try:
        function(*args)
    except Exception as error:
        logger.warning("warning: %s: %s", consequence, format_exception_line(error))
