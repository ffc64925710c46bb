"""Printing that several commands have in common."""

import sys
import time
from collections.abc import Sequence

import jaxql
from jaxql.cli import process
from jaxql.formatting import format_json


def print_json(document: object) -> None:
    print(format_json(document))


def print_status(message: str) -> None:
    """Print `message` to standard error, so that standard output contains only the result."""
    print(message, file=sys.stderr, flush=True)


def print_tuning(tuning: jaxql.Tuning, as_json: bool) -> None:
    print(format_json(tuning.to_dict()) if as_json else tuning)


def record_total_seconds(output: object) -> None:
    """If `output` is a single result, set its total time to this process's, with imports."""
    if isinstance(output, jaxql.Result):
        output.seconds["total"] = time.monotonic() - process.START_TIME


def print_training_output(
    output: jaxql.Result | Sequence[jaxql.Result | None] | None, as_json: bool
) -> None:
    """Print what `jaxql.train` returned: one result, or one per environment of a study.

    A result is None while other processes of a distributed job are still training.
    """
    if isinstance(output, jaxql.Result):
        summary = jaxql.summary(output)
        print(format_json(summary.to_dict()) if as_json else summary)
    elif output is not None and all(result is not None for result in output):
        _print_study([result for result in output if result is not None], as_json)
    elif as_json:
        print_json({"finished": False})
    else:
        print("This process has finished its batches. The last one to finish writes the results.")


def _print_study(results: list[jaxql.Result], as_json: bool) -> None:
    summaries = [jaxql.summary(result) for result in results]
    report = jaxql.report(results)
    assert results[0].path is not None  # the command line always saves
    study_directory = str(results[0].path.parent)
    if as_json:
        documents = [summary.to_dict() for summary in summaries]
        runs = [
            run | {"env": document["env"]} for document in documents for run in document["runs"]
        ]
        header = {"folder": study_directory, "finished": True}
        print_json({**header, **vars(report), "results": documents, "runs": runs})
    else:
        warnings = [
            line for summary in summaries for line in summary.list_warnings(with_env_name=True)
        ]
        print(report, *warnings, f"saved:   {study_directory}", sep="\n")
