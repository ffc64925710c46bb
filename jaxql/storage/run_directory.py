"""`RunDirectory`: creating and opening a run directory. See docs/run-directory.md."""

import contextlib
import dataclasses
import itertools
import json
import os
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from jaxql.errors import JaxqlError
from jaxql.experiment.config import Experiment
from jaxql.experiment.fingerprint import Fingerprint, Match
from jaxql.formatting import format_command
from jaxql.parsing import is_import_path
from jaxql.storage import config_file, files, locks, schema
from jaxql.storage.manifest import Manifest, decode_manifest, encode_manifest
from jaxql.storage.schema import Arrays
from jaxql.xla.cache import get_versions

_WORKING_FILE_PATTERNS = (
    schema.BATCH_FILE.format("*"),
    schema.CHECKPOINT_FILE.format("*"),
    files.PARTIAL_FILE.format("*"),
    schema.WARM_START_FILE,
)


def _explain_missing_manifest(path: Path) -> str:
    if (path / schema.STUDY_FILE).is_file():
        return "it has one for each environment, so name one of those"
    if (path / schema.SEARCH_FILE).is_file():
        return "it is a search, whose runs are in winner and preset"
    is_unwritten_member = not path.exists() and (path.parent / schema.STUDY_FILE).is_file()
    if is_unwritten_member or locks.has_only_setup_files(path):
        return "its creation did not finish, so repeat the train command"
    return f"it has no {schema.MANIFEST_FILE}" if path.exists() else "it does not exist"


def _read_manifest(path: Path) -> Manifest:
    manifest_path = path / schema.MANIFEST_FILE
    if not manifest_path.is_file():
        raise JaxqlError(f"{path} is not a run directory: {_explain_missing_manifest(path)}")
    with files.report_corruption(manifest_path, files.RESTORE_REMEDY):
        data = json.loads(manifest_path.read_text(encoding="utf-8"))
        if (file_format := data[schema.MANIFEST_KEYS["format"]]) <= schema.FORMAT:
            return decode_manifest(data)
    raise JaxqlError(
        f"{path} has format {file_format}, and this jaxql reads up to {schema.FORMAT}; upgrade it"
    )


def _merge_fingerprints(stored: Fingerprint | None, new: Fingerprint | None) -> Fingerprint | None:
    """Return the fingerprint of a run that `stored` code started and `new` code continues."""
    if stored and new and stored.compare(new) is not Match.SAME:
        return stored._replace(is_verifiable=False)
    return stored


class RunDirectory:
    """The directory of one experiment, with its manifest as last read."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.manifest = _read_manifest(self.path)

    @classmethod
    def create(
        cls,
        path: Path,
        experiment: Experiment,
        *,
        widths: list[int],
        device: str,
        initial_params: list[Arrays] | None = None,
        may_exist: bool = False,
    ) -> Self:
        """Create a run directory. One that contains anything else is never modified.

        With `may_exist`, a directory of this same job is opened, so that processes can share it.
        """
        manifest = Manifest(
            experiment=experiment,
            widths=widths,
            device=device,
            versions=get_versions(),
            machine=platform.platform(),
        )
        with locks.create_and_lock(path) as is_free:
            if is_free:
                if initial_params:
                    files.write_params(path / schema.WARM_START_FILE, initial_params)
                files.write_text(path / schema.CONFIG_FILE, config_file.format_config(experiment))
                files.write_json(path / schema.MANIFEST_FILE, encode_manifest(manifest))
            elif not (
                may_exist
                and (path / schema.MANIFEST_FILE).exists()
                and cls(path).experiment.is_same_job(experiment)
            ):
                raise locks.make_exists_error(path)
        return cls(path)

    @property
    def experiment(self) -> Experiment:
        return self.manifest.experiment

    @property
    def is_finished(self) -> bool:
        return self.manifest.is_finished

    def read_params(self, file_name: str = schema.PARAMETERS_FILE) -> list[Arrays]:
        variant_count, seed_count = len(self.experiment.variants), len(self.experiment.seeds)
        return files.read_params(self.path / file_name, variant_count, seed_count)

    def read_initial_params(self) -> list[Arrays] | None:
        """Return the parameters that a warm start began with, or None for any other job."""
        return None if self.experiment.start is None else self.read_params(schema.WARM_START_FILE)

    @contextlib.contextmanager
    def lock_manifest(self) -> Iterator[None]:
        """Reread the manifest, and exclude other processes from changing it or the results."""
        with locks.get_lock(self.path, "finish"):
            self.manifest = _read_manifest(self.path)
            yield

    def _write_manifest(self, manifest: Manifest) -> None:
        files.write_json(self.path / schema.MANIFEST_FILE, encode_manifest(manifest))
        self.manifest = dataclasses.replace(manifest, format=schema.FORMAT)

    def record_attempt(self, experiment: Experiment, device: str) -> None:
        """Record another device, other versions or unverified code, before training with them."""
        with self.lock_manifest():
            manifest, stored = self.manifest, self.experiment
            attempt = schema.encode_keys(
                schema.MANIFEST_KEYS, {"device": device, "versions": get_versions()}
            )
            is_original = (manifest.device, manifest.versions) == (device, get_versions())
            if not is_original and attempt not in (resumed := manifest.resumed or []):
                manifest = dataclasses.replace(manifest, resumed=[*resumed, attempt])
            merged = stored.replace(
                agent_fingerprint=_merge_fingerprints(
                    stored.agent_fingerprint, experiment.agent_fingerprint
                ),
                env_fingerprint=_merge_fingerprints(
                    stored.env_fingerprint, experiment.env_fingerprint
                ),
            )
            manifest = dataclasses.replace(manifest, experiment=merged)
            if manifest != self.manifest and not manifest.is_finished:
                self._write_manifest(manifest)

    def mark_finished(self, seconds: dict[str, float]) -> None:
        """Record that the result files are complete, and delete the working files."""
        self._write_manifest(dataclasses.replace(self.manifest, is_finished=True, seconds=seconds))
        for pattern in _WORKING_FILE_PATTERNS:
            for path in self.path.glob(pattern):
                path.unlink(missing_ok=True)

    @property
    def resume_command(self) -> str:
        """The shell command, or the Python call, that finishes this job."""
        experiment = self.experiment
        is_imported = is_import_path(experiment.env)
        if experiment.has_custom_agent or (experiment.has_custom_env and not is_imported):
            return f"jaxql.resume({str(self.path)!r}, agent=..., env=...)"
        path = self.path
        if (path.parent / schema.STUDY_FILE).exists() and not is_imported:
            path = path.parent
        for parent in self.path.parents[:3]:
            if (parent / schema.SEARCH_FILE).exists():
                path = parent
        env_arguments = ["--env", experiment.env] if is_imported else []
        return format_command("jaxql", "resume", path, *env_arguments)


def make_slug(name: str) -> str:
    return "".join(character if character.isalnum() else "-" for character in name)


def reserve_default_path(agent_name: str, env_name: str) -> Path:
    """Create an empty directory under `runs/`, named for the agent, environment and time."""
    stem = f"{make_slug(agent_name)}-{make_slug(env_name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
            break
        except OSError as error:
            if not path.exists():
                raise locks.make_write_error(path, error) from error
    return path
