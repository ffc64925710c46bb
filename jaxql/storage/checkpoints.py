"""The working files of an unfinished job: finished batches, and checkpoints of the others."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxql.experiment.config import Experiment
from jaxql.experiment.history import BatchProgress, BatchResult
from jaxql.storage import files, migrations, records, schema
from jaxql.storage.schema import HEADER_KEYS, Arrays

RETRAIN_REMEDY = "delete it, and resume will train its runs again"


class Checkpoint(NamedTuple):
    """Everything that a batch needs to continue. Arrays have one row for each run."""

    progress: BatchProgress
    agent_state: Arrays  # by file key
    totals: Arrays  # the fields of `MetricTotals`
    host_episodes: Arrays  # what `Dynamics.save_episodes` returned, for the whole batch
    is_partial: bool = False  # format 1 lacks parts of the state, which start as in a new run

    def select_runs(self, runs: np.ndarray) -> Checkpoint:
        """Return the checkpoint of `runs`, a subset of this one's."""
        rows = np.searchsorted(self.progress.runs, runs)
        progress, agent_state, totals = jax.tree.map(
            lambda array: array[rows] if np.ndim(array) else array,
            (self.progress, self.agent_state, self.totals),
        )
        return self._replace(progress=progress, agent_state=agent_state, totals=totals)


def _get_path(directory: Path, file_pattern: str, runs: np.ndarray) -> Path:
    return directory / file_pattern.format(f"{runs[0]:06}-{runs[-1]:06}")


def _decode_runs(arrays: Arrays, experiment: Experiment) -> np.ndarray:
    runs = arrays[HEADER_KEYS["runs"]]
    if runs.ndim != 1 or not len(runs) or runs.min() < 0 or runs.max() >= experiment.num_runs:
        raise ValueError("it contains runs of another experiment")
    return runs


def write_batch(directory: Path, batch: BatchResult) -> None:
    """Save a finished batch, and delete its checkpoint."""
    arrays = {
        **schema.encode_keys(HEADER_KEYS, {"format": np.array(schema.FORMAT), "runs": batch.runs}),
        **records.encode_history(batch.history),
        **records.encode_scores(batch.scores),
        **schema.add_prefix(schema.PARAMS_PREFIX, batch.params),
    }
    files.write_arrays(_get_path(directory, schema.BATCH_FILE, batch.runs), arrays)
    _get_path(directory, schema.CHECKPOINT_FILE, batch.runs).unlink(missing_ok=True)


def read_batches(directory: Path, experiment: Experiment) -> list[BatchResult]:
    batches = []
    for path in sorted(directory.glob(schema.BATCH_FILE.format("*"))):
        arrays = files.read_arrays(path, RETRAIN_REMEDY)
        with files.report_corruption(path, RETRAIN_REMEDY):
            if HEADER_KEYS["format"] not in arrays:
                arrays = migrations.migrate_results(arrays)
            batch = BatchResult(
                runs=_decode_runs(arrays, experiment),
                history=records.decode_history(arrays),
                scores=records.decode_scores(arrays),
                params=schema.select_prefix(schema.PARAMS_PREFIX, arrays),
            )
        batches.append(batch)
    return batches


def write_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    progress = checkpoint.progress
    arrays = {
        **schema.encode_keys(HEADER_KEYS, {"format": schema.FORMAT, **progress._asdict()}),
        **records.encode_history(progress.history, schema.LOG_PREFIX),
        **schema.add_prefix(schema.STATE_PREFIX, checkpoint.agent_state),
        **schema.encode_keys(schema.TOTALS_KEYS, checkpoint.totals),
        **schema.encode_keys(schema.HOST_EPISODE_KEYS, checkpoint.host_episodes),
    }
    files.write_arrays(_get_path(directory, schema.CHECKPOINT_FILE, progress.runs), arrays)


def list_checkpoints(directory: Path) -> list[Path]:
    return sorted(directory.glob(schema.CHECKPOINT_FILE.format("*")))


def read_checkpoint(path: Path, experiment: Experiment) -> Checkpoint:
    arrays = files.read_arrays(path, RETRAIN_REMEDY)
    is_format_1 = HEADER_KEYS["format"] not in arrays
    with files.report_corruption(path, RETRAIN_REMEDY):
        runs = _decode_runs(arrays, experiment)
        if is_format_1:
            run = experiment.build_run(runs[0] // len(experiment.seeds))
            arrays = migrations.migrate_checkpoint(arrays, run)
        history = records.decode_history(arrays, schema.LOG_PREFIX)
        checkpoint = Checkpoint(
            progress=BatchProgress(runs, int(arrays[HEADER_KEYS["rounds_done"]]), history),
            agent_state=schema.select_prefix(schema.STATE_PREFIX, arrays),
            totals={name: arrays[key] for name, key in schema.TOTALS_KEYS.items()},
            host_episodes=schema.decode_keys(schema.HOST_EPISODE_KEYS, arrays),
            is_partial=is_format_1,
        )
    return checkpoint.select_runs(runs)  # format 1 also stored the rows that pad a batch
