"""`SearchJobRunner`: trains the experiments of a search. Only this module calls the runner."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from jaxql import session
from jaxql.experiment.config import Experiment
from jaxql.experiment.result import Result
from jaxql.runner import job
from jaxql.runner.display import ProgressBar
from jaxql.runner.plan import Plan
from jaxql.runner.progress import Progress


@dataclasses.dataclass
class SearchJobRunner:
    """Trains one experiment at a time, under one progress bar for the entire search."""

    options: job.JobOptions
    display: session.Display
    total_run_count: int
    completed_run_count: int = 0
    _bar: ProgressBar | None = None

    @contextlib.contextmanager
    def show_progress(self) -> Iterator[None]:
        """Show the progress bar within this context, if `display` has one."""
        self._bar = ProgressBar() if self.display.has_bar else None
        with self._bar or contextlib.nullcontext():
            yield

    def train_experiment(self, experiment: Experiment, path: Path | None, label: str) -> Result:
        """Train `experiment`, or resume or load it if the run directory `path` already has it.

        `label` describes the experiment in the progress bar.
        """

        def update_bar(progress: Progress) -> None:
            if self._bar is not None:
                run_count = self.completed_run_count + progress.fraction * experiment.num_runs
                text = f"{label}, {int(run_count):,} of {self.total_run_count:,} runs"
                self._bar.draw_line(run_count / self.total_run_count, text)

        callbacks = [x for x in (update_bar, self.display.on_progress) if x is not None]
        options = dataclasses.replace(self.options, callbacks=callbacks)
        plan = Plan(experiment, options.device)
        result = job.run_job(job.Job.create(plan, path, may_exist=True), options)
        assert result is not None  # a search is never distributed
        self.completed_run_count += experiment.num_runs
        return result
