"""A `Result` as the files of a finished run directory, and back."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxql.errors import JaxqlError
from jaxql.experiment.config import Experiment
from jaxql.experiment.result import Result
from jaxql.formatting import format_value
from jaxql.storage import files, migrations, records, schema
from jaxql.storage.run_directory import RunDirectory
from jaxql.storage.schema import Arrays


def format_csv_cell(value: object) -> object:
    """Return `value` for a CSV file, with text that a spreadsheet would run marked as text."""
    if isinstance(value, tuple | bool):
        value = format_value(value)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value


def format_csv_line(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(map(format_csv_cell, cells))
    return text.getvalue()


def _write_runs_csv(path: Path, result: Result) -> None:
    scores = schema.encode_keys(schema.RUN_COLUMNS, result.scores._asdict())
    rows = zip(result.seeds, result.settings, *(x.tolist() for x in scores.values()), strict=True)
    with files.write_atomically(path, text=True) as file:
        file.write(format_csv_line([*schema.ID_COLUMNS, *result.experiment.variants[0], *scores]))
        for run, (seed, swept_values, *run_scores) in enumerate(rows):
            file.write(format_csv_line([run, seed, *swept_values.values(), *run_scores]))


def _write_points_csv(path: Path, result: Result, columns: Arrays, is_present: np.ndarray) -> None:
    """Write one row for each `[run, point]` that `is_present`, with the run's swept values."""
    table = np.stack(list(columns.values()), axis=-1)
    cell_formats = "".join(",%d" if x.dtype.kind == "i" else ",%.7g" for x in columns.values())
    with files.write_atomically(path, text=True) as file:
        file.write(format_csv_line([*schema.ID_COLUMNS, *columns, *result.experiment.variants[0]]))
        for run, (seed, swept) in enumerate(zip(result.seeds, result.settings, strict=True)):
            rows = table[run, is_present[run]]
            # One format operation for a whole run is several times faster than the csv module.
            text = f"{run},{seed}{cell_formats}\r\n" * len(rows) % tuple(rows.ravel().tolist())
            text = text.replace("nan", "")
            if swept:
                text = text.replace("\r\n", format_csv_line(["", *swept.values()]))
            file.write(text)


def write_result(path: Path, result: Result) -> None:
    """Write the array and CSV files of `result` into the run directory at `path`."""
    arrays = {schema.HEADER_KEYS["seeds"]: result.seeds}
    arrays |= records.encode_scores(result.scores) | records.encode_history(result.history)
    files.write_arrays(path / schema.RESULTS_FILE, arrays)
    files.write_params(path / schema.PARAMETERS_FILE, result.parameters)
    _write_runs_csv(path / schema.RUNS_FILE, result)
    curves = {
        "curve_steps": result.curve_steps,
        "curve_episodes": result.log.episodes.cumsum(axis=1, dtype=np.int64),
        "curve_returns": result.curve_returns,
    }
    columns = schema.encode_keys(schema.CURVE_COLUMNS, curves) | result.metrics
    # The variants of a sweep can have different numbers of curve points.
    _write_points_csv(path / schema.CURVES_FILE, result, columns, result.log.steps > 0)
    if result.eval_steps.size:
        columns = schema.encode_keys(schema.EVALUATION_COLUMNS, result.history._asdict())
        is_present = np.ones(result.eval_steps.shape, bool)
        _write_points_csv(path / schema.EVALUATIONS_FILE, result, columns, is_present)


def read_result(directory: RunDirectory, experiment: Experiment) -> Result:
    """Read a finished run directory. `experiment` is its own, perhaps with code attached."""
    if not directory.is_finished:
        raise JaxqlError(
            f"{directory.path} is unfinished; finish it with: {directory.resume_command}"
        )
    path = directory.path / schema.RESULTS_FILE
    arrays = files.read_arrays(path, files.RESTORE_REMEDY)
    seeds = np.tile(experiment.seeds, len(experiment.variants))
    with files.report_corruption(path, files.RESTORE_REMEDY):
        if directory.manifest.format == 1:
            arrays = migrations.migrate_results(arrays)
        history, scores = records.decode_history(arrays), records.decode_scores(arrays)
        has_every_run = all(array.shape[:1] == seeds.shape for array in arrays.values())
        if not (np.array_equal(arrays[schema.HEADER_KEYS["seeds"]], seeds) and has_every_run):
            raise ValueError(f"it does not match {schema.MANIFEST_FILE}")
    seconds = directory.manifest.seconds or {}
    return Result(experiment, history, scores, directory.read_params(), seconds, directory.path)
