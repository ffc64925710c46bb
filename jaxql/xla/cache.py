"""The on-disk compile cache.

Each entry is one file: a SHA-256 checksum, then a serialized executable. An entry is written to a
temporary file and renamed, so concurrent processes need no lock. File system errors are ignored,
because the only consequence is another compilation.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import platform
import sys
import tempfile
from pathlib import Path

import platformdirs

import jaxql

MAX_CACHE_BYTES = 500_000_000
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "gymnax", "gymnasium", "numpy")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_cache_directory: Path | None = None  # None while the cache is disabled


@functools.cache
def get_versions() -> dict[str, str]:
    """Return the versions of jaxql, Python and each of `LIBRARIES`, by name."""
    library_versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return {"jaxql": jaxql.__version__, "python": platform.python_version(), **library_versions}


@functools.cache
def get_toolchain_hash() -> str:
    """Return a hash of jaxql's source and the library versions, which all affect a trace."""
    hasher = hashlib.sha256(repr(get_versions()).encode())
    for source_path in sorted(Path(jaxql.__file__).parent.rglob("*.py")):
        hasher.update(source_path.read_bytes())
    return hasher.hexdigest()[:12]


def _hash_cpu_model() -> str:
    """Return a hash of the CPU's model and features. Code compiled for another CPU can crash."""
    description = platform.machine()
    if sys.platform != "linux":
        description += platform.processor()
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        first_core = cpuinfo_path.read_text().partition("\n\n")[0]
        for line in first_core.splitlines():
            if line.startswith(("model", "flags", "Features")):
                description += line
    return hashlib.sha256(description.encode()).hexdigest()[:12]


def use_compile_cache(folder: str | os.PathLike | None = None) -> None:
    """Cache compiled programs on disk, as the command line does, so that later runs start faster.

    Args:
        folder: the directory in which to create `jaxql/`. The default is `XDG_CACHE_HOME`, or else
            the platform's user cache directory. Nothing is cached if it is not writable.
    """
    global _cache_directory
    root = folder or os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir()
    directory = Path(root, "jaxql", _hash_cpu_model()).expanduser().absolute()
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # private: entries are executed
        _cache_directory = directory


def is_enabled() -> bool:
    """Return whether `use_compile_cache` has set a cache directory."""
    return _cache_directory is not None


def read_entry(key: str) -> bytes | None:
    """Return the payload stored under `key`, or None if the entry is missing or corrupt."""
    if _cache_directory is None:
        return None
    path = _cache_directory / key
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction orders entries by modification time
    checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def write_entry(key: str, payload: bytes) -> None:
    """Store `payload` under `key` atomically, and evict entries beyond `MAX_CACHE_BYTES`."""
    if _cache_directory is None:
        return
    with contextlib.suppress(OSError):
        # Leaving this block deletes the temporary file, unless it has been renamed.
        with tempfile.NamedTemporaryFile(dir=_cache_directory, delete_on_close=False) as file:
            file.write(hashlib.sha256(payload).digest() + payload)
            file.close()
            os.replace(file.name, _cache_directory / key)
        _evict_entries(_cache_directory)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries until at most `MAX_CACHE_BYTES` remain."""
    stats = {}
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process renamed or evicted it
            stats[path] = path.stat()
    total_bytes = 0
    for path in sorted(stats, key=lambda path: stats[path].st_mtime, reverse=True):
        total_bytes += stats[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
