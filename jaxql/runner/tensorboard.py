"""Logging progress to TensorBoard."""

import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from jaxql.errors import import_optional
from jaxql.runner.progress import Progress
from jaxql.storage.locks import make_write_error

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter

MAX_OPEN_WRITERS = 64  # each has a file and a thread


class TensorBoard:
    """An `on_progress` callback that logs to the directory `folder`. Use it in a `with` block.

    The job's totals go in the directory itself, and each variant's series in a subdirectory.
    """

    def __init__(self, folder: str | os.PathLike) -> None:
        self._tensorboard = import_optional("tensorboardX", "tensorboard")
        self._directory = Path(folder).expanduser().absolute()
        self._writers: dict[Path, SummaryWriter] = {}
        self.group = ""  # a subdirectory for the next series, such as their environment's name

    def _get_writer(self, variant_label: str) -> SummaryWriter:
        names = [re.sub(r"[^\w=.,+-]+|^\.", "_", x)[:200] for x in (self.group, variant_label) if x]
        path = self._directory.joinpath(*names)
        if path not in self._writers:
            if len(self._writers) >= MAX_OPEN_WRITERS:
                self._writers.pop(next(iter(self._writers))).close()
            try:
                self._writers[path] = self._tensorboard.SummaryWriter(
                    str(path), filename_suffix=f".{time.time_ns()}"
                )
            except OSError as error:
                raise make_write_error(path, error) from error
        return self._writers[path]

    def __call__(self, progress: Progress) -> None:
        for name in ("mean_return", "steps_per_second", "runs_done"):
            if np.isfinite(value := getattr(progress, name)):
                self._get_writer("").add_scalar(name, value, progress.env_steps)
        for point in progress.points:
            for name, value in point.values.items():
                if np.isfinite(value):
                    self._get_writer(point.setting).add_scalar(name, value, point.env_steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        while self._writers:
            _, writer = self._writers.popitem()
            writer.close()
