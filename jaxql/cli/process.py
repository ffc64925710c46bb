"""Process-wide state. Only the command line changes it; the library never does."""

import gc
import io
import logging
import os
import re
import sys
import time
from typing import NoReturn

import jaxql
from jaxql.parsing import normalize_name

START_TIME = time.monotonic()  # before JAX is imported, so that total times include the imports
_IMPORT_PATH_PATTERN = re.compile(r":[^\W\d]")  # matches `module:factory`, but not `100:164`


def configure_process() -> None:
    """Configure streams, logging and JAX. Call it before JAX is imported.

    The user's JAX environment variables take precedence, except for `JAX_ENABLE_X64`.
    """
    gc.set_threshold(100_000)  # importing and tracing allocate many objects, but few cycles
    # A stream is None if the process started with its file descriptor closed.
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it logs about its font cache
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.ERROR)  # jaxql prints the device
    os.environ["JAX_ENABLE_X64"] = "0"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jaxql.use_compile_cache()


def restrict_jax_platforms(device: str | None) -> None:
    """If `device` is the CPU, prevent JAX from initializing CUDA and allocating GPU memory."""
    if normalize_name(device) == "cpu":
        import jax

        jax.config.update("jax_platforms", "cpu")


def exit_process(status: int, argv: list[str]) -> NoReturn:
    """Flush the standard streams, and exit with `status`."""
    if not any(_IMPORT_PATH_PATTERN.search(argument) for argument in argv):
        # Skip the final garbage collection, which takes a tenth of a short command's time. That is
        # only safe without user code, whose objects may have finalizers.
        gc.freeze()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # otherwise Python's own flush at exit would fail too, and change `status`
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)
