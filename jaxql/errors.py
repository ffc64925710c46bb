"""jaxql's exception types, and helpers that build their one-line messages."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

MAX_SUGGESTIONS = 3
MIN_SUBSTRING_LENGTH = 3  # a shorter name is a substring of too many valid names


class JaxqlError(ValueError):
    """Invalid input. The command line prints the message and exits with status 2."""


class EnvError(JaxqlError):
    """A host environment raised an exception or crashed. The command line exits with status 1.

    `frames` is the formatted traceback of the environment's code. It is also the first note.
    """

    def __init__(self, message: str, frames: str = "") -> None:
        super().__init__(message)
        self.frames = frames
        if frames:
            self.add_note(frames.rstrip())


class Interrupted(KeyboardInterrupt):
    """Training stopped on the signal number `signal`, after checkpointing where possible."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> JaxqlError:
    """Return the error for a `name` that is not in `valid_names`, with the closest matches.

    `kind` is the term for the name in the message, such as "command".
    """
    names_by_key = {valid_name.lower(): valid_name for valid_name in valid_names}
    query = str(name).lower()
    matches = difflib.get_close_matches(query, names_by_key)
    if len(query) >= MIN_SUBSTRING_LENGTH:
        matches += [key for key in names_by_key if query in key and key not in matches]
    if matches:
        suggestions = [names_by_key[key] for key in matches[:MAX_SUGGESTIONS]]
        hint = f"did you mean {' or '.join(suggestions)}?"
    else:
        hint = f"choose from {', '.join(names_by_key.values())}"
    return JaxqlError(f"unknown {kind} {name!r}; {hint}")


def format_exception_line(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise a `JaxqlError` that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise JaxqlError(
            f"the module {error.name} is not installed; "
            f'in jaxql\'s source directory, run: pip install ".[{extra}]"'
        ) from error
