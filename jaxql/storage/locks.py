"""File locks that let processes share a directory. A lock is released when its process ends."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxql.errors import JaxqlError
from jaxql.storage import files, schema

ENTRY_TIMEOUT = 60  # seconds
# What a creation that failed before writing the manifest can leave, beside temporary files.
_SETUP_FILES = {schema.LOCK_DIRECTORY, schema.CONFIG_FILE, schema.WARM_START_FILE}


def get_lock(path: Path, name: str, timeout: float = -1) -> filelock.BaseFileLock:
    """Return the lock called `name` in the directory `path`. It waits for ever by default."""
    return filelock.FileLock(path / schema.LOCK_DIRECTORY / name, timeout=timeout)


def make_exists_error(path: Path) -> JaxqlError:
    return JaxqlError(
        f"{path} already exists, and is never overwritten; choose another, or resume it"
    )


def make_write_error(path: Path, error: OSError) -> JaxqlError:
    return JaxqlError(f"cannot write to {path}: {error.strerror}")


def has_only_setup_files(path: Path) -> bool:
    """Whether jaxql created the directory `path`, and has not yet written its manifest."""
    if not (path / schema.LOCK_DIRECTORY).is_dir():
        return False
    names = set(os.listdir(path)) - _SETUP_FILES
    return all(fnmatch.fnmatch(name, files.PARTIAL_FILE.format("*")) for name in names)


@contextlib.contextmanager
def create_and_lock(path: Path) -> Iterator[bool]:
    """Create the directory `path` and lock it. Yields whether it is free to be initialized."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock_directory = path / schema.LOCK_DIRECTORY
        if os.listdir(path) and not lock_directory.is_dir():
            yield False  # nothing is added to a directory of the user's
            return
        lock_directory.mkdir(exist_ok=True)
        with get_lock(path, "entry", ENTRY_TIMEOUT):
            yield has_only_setup_files(path)
    except FileExistsError:
        raise make_exists_error(path) from None
    except OSError as error:
        raise make_write_error(path, error) from error


@contextlib.contextmanager
def lock_rank(path: Path, rank: int, process_count: int) -> Iterator[None]:
    """Lock one rank of a job. Only other ranks of a job with this `process_count` may enter."""
    with contextlib.ExitStack() as stack:
        try:
            (path / schema.LOCK_DIRECTORY).mkdir(exist_ok=True)
            with get_lock(path, "entry", ENTRY_TIMEOUT):
                for lock_path in (path / schema.LOCK_DIRECTORY).glob("process-*"):
                    if not lock_path.name.endswith(f"-of-{process_count}"):
                        with get_lock(path, lock_path.name, timeout=0):
                            pass  # raises if a job of another size is running
                stack.enter_context(get_lock(path, f"process-{rank}-of-{process_count}", timeout=0))
        except filelock.Timeout:
            raise JaxqlError(f"another process is training in {path}") from None
        except OSError as error:
            raise make_write_error(path, error) from error
        yield
