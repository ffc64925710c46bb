"""Loading results from any mix of `Result` objects, run directories and studies."""

import os
from collections.abc import Iterable, Sequence

from jaxql.errors import JaxqlError
from jaxql.experiment.result import Result
from jaxql.storage.results import read_result
from jaxql.storage.studies import open_run_directories

type ResultSource = Result | str | os.PathLike | Sequence[ResultSource]


def load_results(sources: Iterable[ResultSource]) -> list[Result]:
    """Return a flat list of results. A source may also be a list of sources."""
    results: list[Result] = []
    for source in sources:
        if isinstance(source, Result):
            results.append(source)
        elif isinstance(source, list | tuple):
            results += load_results(source)
        elif isinstance(source, str | os.PathLike):
            results += [read_result(x, x.experiment) for x in open_run_directories(source)]
        else:
            raise JaxqlError(f"a {type(source).__name__} is neither a result nor a run directory")
    if not results:
        raise JaxqlError("give at least one result or run directory")
    return results


def load_single_result(source: ResultSource) -> Result:
    result, *other_results = load_results([source])
    if other_results:
        raise JaxqlError("this takes one run directory; in a study, name one of those inside it")
    return result
