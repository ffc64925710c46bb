"""Finding what earlier attempts at a job have saved."""

import dataclasses
from pathlib import Path

import numpy as np

from jaxql.errors import JaxqlError
from jaxql.experiment.config import Experiment
from jaxql.experiment.history import BatchProgress, BatchResult
from jaxql.runner.plan import Batch
from jaxql.storage import checkpoints


@dataclasses.dataclass
class SavedWork:
    """The dicts are by batch index, and describe the latest checkpoint of each pending batch."""

    pending_batches: list[Batch]
    finished_batches: list[BatchResult] = dataclasses.field(default_factory=list)
    checkpoint_paths: dict[int, Path] = dataclasses.field(default_factory=dict)
    progress: dict[int, BatchProgress] = dataclasses.field(default_factory=dict)


def mark_finished_runs(run_count: int, finished_batches: list[BatchResult]) -> np.ndarray:
    """Return whether each run is in one of `finished_batches`."""
    is_finished = np.zeros(run_count, bool)
    for batch in finished_batches:
        is_finished[batch.runs] = True
    return is_finished


def find_saved_work(directory: Path, experiment: Experiment, batches: list[Batch]) -> SavedWork:
    """Read every working file, so that corruption is reported before any training."""
    finished_batches = checkpoints.read_batches(directory, experiment)
    is_finished = mark_finished_runs(experiment.num_runs, finished_batches)
    saved = SavedWork([x for x in batches if not is_finished[x.runs].all()], finished_batches)
    for path in checkpoints.list_checkpoints(directory):
        try:
            checkpoint = checkpoints.read_checkpoint(path, experiment)._replace(agent_state={})
        except JaxqlError:
            if path.exists():
                raise
            continue  # another process has just finished that batch
        for batch in saved.pending_batches:
            latest = saved.progress.get(batch.index)
            latest_round = latest.rounds_done if latest else 0
            is_newer = latest_round < checkpoint.progress.rounds_done < batch.program.round_count
            if is_newer and np.isin(batch.runs, checkpoint.progress.runs).all():
                saved.checkpoint_paths[batch.index] = path
                saved.progress[batch.index] = checkpoint.select_runs(batch.runs).progress
    return saved
