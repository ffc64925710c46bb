"""A study: a directory with one run directory for each environment."""

import json
import os
from pathlib import Path

from jaxql.storage import files, locks, schema
from jaxql.storage.run_directory import RunDirectory, make_slug


def create_study(path: Path, env_names: list[str], may_exist: bool) -> list[Path]:
    """Create a study, and return the paths at which its run directories are to be created.

    An existing study of the same environments is accepted if it `may_exist`, or if its creation
    did not finish: training starts only after every run directory exists.
    """
    names = list(map(make_slug, env_names))
    if len({name.lower() for name in names}) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    run_paths = [path / name for name in names]
    with locks.create_and_lock(path) as is_free:
        is_complete = all((x / schema.MANIFEST_FILE).exists() for x in run_paths)
        if is_free:
            attributes = {"format": schema.FORMAT, "directory_names": names}
            data = schema.encode_keys(schema.STUDY_KEYS, attributes)
            files.write_json(path / schema.STUDY_FILE, data)
        elif _read_run_paths(path) != run_paths or (is_complete and not may_exist):
            raise locks.make_exists_error(path)
    return run_paths


def is_study(path: str | os.PathLike) -> bool:
    return (Path(path).expanduser() / schema.STUDY_FILE).is_file()


def _read_run_paths(path: Path) -> list[Path] | None:
    if not is_study(path):
        return None
    study_path = path / schema.STUDY_FILE
    with files.report_corruption(study_path, "name the run directories inside it instead"):
        names = json.loads(study_path.read_text("utf-8"))[schema.STUDY_KEYS["directory_names"]]
        return [path / make_slug(name) for name in names]


def open_run_directories(path: str | os.PathLike) -> list[RunDirectory]:
    """Open each run directory of a study, or `path` itself if it is not a study."""
    path = Path(path).expanduser()
    return list(map(RunDirectory, _read_run_paths(path) or [path]))
