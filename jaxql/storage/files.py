"""Atomic writes, and array files that are read without executing any code."""

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from jaxql.errors import JaxqlError, format_exception_line
from jaxql.storage import schema
from jaxql.storage.schema import Arrays

PARTIAL_FILE = ".{}.partial"
RESTORE_REMEDY = f"restore it from a copy, or repeat the run from its {schema.CONFIG_FILE}"


@contextlib.contextmanager
def write_atomically(path: Path, text: bool = False) -> Iterator[IO]:
    """Open a temporary file, and rename it to `path` once its data is on disk."""
    partial_path = path.with_name(PARTIAL_FILE.format(path.name))
    try:
        with (
            partial_path.open("w", encoding="utf-8", newline="")
            if text
            else partial_path.open("wb")
        ) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        message = error.strerror or format_exception_line(error)
        raise OSError(error.errno, message, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            partial_path.unlink()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path, text=True) as file:
        file.write(text)


def write_json(path: Path, data: object) -> None:
    write_text(path, json.dumps(data, indent=2) + "\n")


def write_arrays(path: Path, arrays: Mapping[str, ArrayLike]) -> None:
    with write_atomically(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def make_corruption_error(path: Path, cause: str, remedy: str) -> JaxqlError:
    return JaxqlError(f"{path} is corrupt ({cause}); {remedy}")


@contextlib.contextmanager
def report_corruption(path: Path, remedy: str) -> Iterator[None]:
    """Report a missing or malformed entry, while decoding the file at `path`, as corruption."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise make_corruption_error(path, format_exception_line(error), remedy) from error


def read_arrays(path: Path, remedy: str) -> Arrays:
    """Read an .npz file. Its checksums reveal corruption, and pickled objects are rejected."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except FileNotFoundError:
        raise JaxqlError(f"{path} is missing; {remedy}") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise make_corruption_error(path, format_exception_line(error), remedy) from error


def write_params(path: Path, params_by_variant: list[Arrays]) -> None:
    """Write each variant's parameters under the variant's index."""
    arrays: Arrays = {}
    for variant, params in enumerate(params_by_variant):
        arrays |= schema.add_prefix(str(variant), params)
    write_arrays(path, arrays)


def read_params(path: Path, variant_count: int, seed_count: int) -> list[Arrays]:
    """Read what `write_params` wrote."""
    params_by_prefix: dict[str, Arrays] = {}
    for key, array in read_arrays(path, RESTORE_REMEDY).items():
        prefix, _, name = key.partition("/")
        if array.shape[:1] == (seed_count,):
            params_by_prefix.setdefault(prefix, {})[name] = array
    prefixes = list(map(str, range(variant_count)))
    if params_by_prefix.keys() != set(prefixes):
        cause = f"it does not match {schema.MANIFEST_FILE}"
        raise make_corruption_error(path, cause, RESTORE_REMEDY)
    return [params_by_prefix[prefix] for prefix in prefixes]
