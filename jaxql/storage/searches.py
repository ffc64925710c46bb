"""The directory of a hyperparameter search: its configuration, stage scores and summary."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from jaxql.errors import JaxqlError
from jaxql.experiment.config import Experiment
from jaxql.parsing import MAX_SEED, PlainData, parse_int, to_plain_data
from jaxql.storage import config_file, files, locks, manifest, results, schema
from jaxql.storage.studies import create_study


class Range(NamedTuple):
    """A closed interval to search. It contains only integers if its bounds are `int`."""

    low: float
    high: float
    is_log: bool  # whether to sample on a logarithmic scale


class Choices(NamedTuple):
    """A finite set of values to search."""

    values: tuple[PlainData, ...]


type SearchSpace = dict[str, Range | Choices]  # by hyperparameter name
type Configuration = dict[str, PlainData]  # a value for each hyperparameter of a `SearchSpace`


class Search(NamedTuple):
    """All the inputs that determine the result of a search."""

    experiments: list[Experiment]  # one per environment: the preset, on the final seeds
    space: SearchSpace
    budget: int  # the maximum number of runs, summed over environments
    seed: int


class EnvScores(NamedTuple):
    """The scores of one stage on one environment."""

    scores: np.ndarray  # `[trials, seeds]`; NaN for a trial whose configuration is invalid
    random_return: float  # the mean return of a uniformly random policy
    run_count: int


class Stage(NamedTuple):
    """A group of trials that were trained together, on the same seeds."""

    trials: list[Configuration]
    env_scores: list[EnvScores]  # in the order of `Search.experiments`


def _encode_domain(domain: Range | Choices) -> dict[str, object]:
    if isinstance(domain, Choices):
        return {schema.CHOICES_KEY: domain.values}
    return schema.encode_keys(schema.RANGE_KEYS, domain._asdict())


def _decode_domain(name: str, entries: Mapping[str, Any]) -> Range | Choices:
    if schema.CHOICES_KEY in entries:
        return Choices(tuple(to_plain_data(name, value) for value in entries[schema.CHOICES_KEY]))
    return Range(**schema.decode_keys(schema.RANGE_KEYS, entries))


def _encode_search(search: Search) -> dict[str, object]:
    """Return the content of the search file before its first stage."""
    attributes = {
        "format": schema.FORMAT,
        "experiments": [
            manifest.encode_experiment(experiment) for experiment in search.experiments
        ],
        "space": {name: _encode_domain(domain) for name, domain in search.space.items()},
        "budget": search.budget,
        "seed": search.seed,
        "stages": [],
    }
    return schema.encode_keys(schema.SEARCH_KEYS, attributes)


def _encode_env_scores(env_scores: EnvScores) -> dict[str, object]:
    rows = [[None if math.isnan(x) else x for x in row] for row in env_scores.scores.tolist()]
    return schema.encode_keys(schema.STAGE_ENV_KEYS, env_scores._asdict() | {"scores": rows})


def _decode_env_scores(entries: Mapping[str, Any]) -> EnvScores:
    attributes = schema.decode_keys(schema.STAGE_ENV_KEYS, entries)
    return EnvScores(
        scores=np.array(attributes["scores"], float),  # null becomes NaN
        random_return=float(attributes["random_return"]),
        run_count=parse_int("run_count", attributes["run_count"], low=0),
    )


def _encode_stage(stage: Stage) -> dict[str, object]:
    env_scores = [_encode_env_scores(env_scores) for env_scores in stage.env_scores]
    return schema.encode_keys(schema.STAGE_KEYS, {"trials": stage.trials, "env_scores": env_scores})


def _decode_stage(entries: Mapping[str, Any]) -> Stage:
    attributes = schema.decode_keys(schema.STAGE_KEYS, entries)
    return Stage(
        trials=[
            {name: to_plain_data(name, value) for name, value in trial.items()}
            for trial in attributes["trials"]
        ],
        env_scores=[_decode_env_scores(env_entries) for env_entries in attributes["env_scores"]],
    )


@contextlib.contextmanager
def _open_search_file(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the search file's entries by attribute name. A decoding error means it is corrupt."""
    file = path / schema.SEARCH_FILE
    with files.report_corruption(file, "start the search again"):
        yield schema.decode_keys(schema.SEARCH_KEYS, json.loads(file.read_text("utf-8")))


def is_search(path: str | os.PathLike) -> bool:
    """Whether `path` is a search directory."""
    return (Path(path).expanduser() / schema.SEARCH_FILE).is_file()


def _is_same_search(stored: Search, search: Search) -> bool:
    return (
        stored._replace(experiments=[]) == search._replace(experiments=[])
        and len(stored.experiments) == len(search.experiments)
        and all(map(Experiment.is_same_job, stored.experiments, search.experiments, strict=True))
    )


def create_search(path: Path, search: Search) -> None:
    """Create the search directory `path`. If it already contains `search`, leave it unchanged."""
    with locks.create_and_lock(path) as is_free:
        if is_free:
            files.write_json(path / schema.SEARCH_FILE, _encode_search(search))
        elif not (is_search(path) and _is_same_search(read_search(path), search)):
            raise locks.make_exists_error(path)


def read_search(path: Path) -> Search:
    """Return the search in `path`. Its experiments have no custom agent or environment attached."""
    with _open_search_file(path) as attributes:
        return Search(
            experiments=[
                manifest.decode_experiment(entries) for entries in attributes["experiments"]
            ],
            space={name: _decode_domain(name, x) for name, x in attributes["space"].items()},
            budget=parse_int("budget", attributes["budget"]),
            seed=parse_int("seed", attributes["seed"], low=0, high=MAX_SEED),
        )


@contextlib.contextmanager
def lock_search(path: Path) -> Iterator[None]:
    """Hold the exclusive lock of the search directory `path`, or fail at once."""
    try:
        with locks.get_lock(path, "search", timeout=0):
            yield
    except filelock.Timeout:
        raise JaxqlError(f"another process is searching in {path}; wait for it to exit") from None


def read_stages(path: Path) -> list[Stage]:
    """Return the completed stages, in order."""
    with _open_search_file(path) as attributes:
        return [_decode_stage(entries) for entries in attributes["stages"]]


def add_stage(path: Path, stage: Stage) -> None:
    """Append a completed `stage` to the search file, and delete its run directories."""
    with _open_search_file(path) as attributes:
        attributes["stages"].append(_encode_stage(stage))
    files.write_json(path / schema.SEARCH_FILE, schema.encode_keys(schema.SEARCH_KEYS, attributes))
    shutil.rmtree(path / schema.STAGE_DIRECTORY, ignore_errors=True)


def get_stage_path(path: Path, stage_index: int, env_index: int) -> Path:
    """Return the temporary run directory of one stage on one environment."""
    return path / schema.STAGE_DIRECTORY / f"{stage_index}-{env_index}"


def create_final_paths(path: Path, name: str, envs: list[str]) -> list[Path]:
    """Return a run directory for each of `envs` in `path / name`, a study if there are several."""
    return [path / name] if len(envs) == 1 else create_study(path / name, envs, may_exist=True)


def write_winner_config(path: Path, winners: Sequence[Experiment]) -> None:
    """Write a config file of what `winners`, one per environment, have in common."""
    first = winners[0]
    common_settings = {
        name: value
        for name, value in first.settings.items()
        if all(winner.settings[name] == value for winner in winners)
    }
    experiment = first.replace(settings=common_settings)
    if any(winner.budget != first.budget for winner in winners):
        experiment = experiment.replace(steps=None, episodes=None)
    envs = [winner.env for winner in winners] if len(winners) > 1 else None
    files.write_text(path / schema.CONFIG_FILE, config_file.format_config(experiment, envs))


def write_trials(path: Path, records: Sequence[Mapping[str, object]]) -> None:
    """Write a CSV file with one row for each of `records`, which all have the same keys."""
    rows: list[Iterable[object]] = [records[0].keys(), *(record.values() for record in records)]
    files.write_text(path / schema.TRIALS_FILE, "".join(map(results.format_csv_line, rows)))
