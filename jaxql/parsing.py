"""Parsing and validation of user input, from the command line, config files or Python.

Each `parse_*` function accepts either text or a Python value, and raises `JaxqlError` if it is
invalid. Its `name` argument identifies the input in that error's message. Bounds are inclusive.
"""

import ast
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from pathlib import Path
from typing import SupportsFloat, cast

from jaxql.errors import JaxqlError, make_unknown_name_error

MAX_COUNT = 2_000_000_000  # compiled counters are int32
MAX_FLOAT = 3e38  # near the largest float32
MIN_POSITIVE_FLOAT = 1e-37  # near the smallest normal float32
MAX_SEED = 2**32 - 1
MAX_RUNS = 1_000_000
MAX_EPISODES = 1_000_000

_TRUE_STRINGS = ("true", "yes", "on", "1")
_FALSE_STRINGS = ("false", "no", "off", "0")
_CONSTANTS = {"true": True, "false": False, "none": None}
_SUITE_PREFIXES = ("gymnasium", "pgx", "jumanji")

# A value that can be written to a JSON or TOML file.
type PlainData = bool | int | float | str | tuple[PlainData, ...] | None


def _parse_finite_number(name: str, value: object) -> float:
    if isinstance(value, bool):
        raise JaxqlError(f"{name} must be a number, not {value!r}")
    try:
        number = float(cast(SupportsFloat, value))
    except TypeError, ValueError, OverflowError:
        raise JaxqlError(f"{name} must be a number, not {value!r}") from None
    if not math.isfinite(number):
        raise JaxqlError(f"{name} must be a finite number, not {value}")
    return number


def parse_int(name: str, value: object, low: float = 1, high: float = MAX_COUNT) -> int:
    """Parse an integer from `low` to `high`. Forms such as `1e5` and `100_000` are valid."""
    number = _parse_finite_number(name, value)
    if not number.is_integer():
        raise JaxqlError(f"{name} must be an integer, not {value}")
    if not low <= number <= high:
        raise JaxqlError(f"{name} must be from {low:,} to {high:,}, not {value}")
    return int(number)


def parse_float(
    name: str,
    value: object,
    low: float = -MAX_FLOAT,
    high: float = MAX_FLOAT,
    positive: bool = False,
) -> float:
    """Parse a finite number from `low` to `high`. With `positive`, it must exceed 0 in float32."""
    number = _parse_finite_number(name, value)
    if positive:
        if number <= 0:
            raise JaxqlError(f"{name} must be above 0, not {value}")
        low = MIN_POSITIVE_FLOAT
    if not low <= number <= high:
        raise JaxqlError(f"{name} must be from {low:g} to {high:g}, not {value}")
    return number


def parse_bool(name: str, value: object) -> bool:
    """Parse true or false, yes or no, on or off, or 1 or 0, in any letter case."""
    text = str(value).strip().lower()
    if text not in _TRUE_STRINGS + _FALSE_STRINGS:
        raise JaxqlError(f"{name} must be true or false, not {value!r}")
    return text in _TRUE_STRINGS


def normalize_name(name: object) -> str:
    """Return `name` in lowercase with underscores: `Learning-Rate` becomes `learning_rate`."""
    return str(name).strip().lower().replace("-", "_")


def parse_choice(name: str, value: object, choices: Iterable[str]) -> str:
    """Return the element of `choices` that equals `value` after `normalize_name`."""
    choices_by_key = {normalize_name(choice): choice for choice in choices}
    key = normalize_name(value)
    if key not in choices_by_key:
        raise make_unknown_name_error(name, value, choices_by_key.values())
    return choices_by_key[key]


def parse_ints(
    name: str, value: object, low: float = 1, high: float = MAX_COUNT
) -> tuple[int, ...]:
    """Parse integers from an iterable, a scalar, or text such as `1 2`, `[1, 2]` or `64x64`."""
    if isinstance(value, str):
        value = re.findall(r"[^\s,x\[\]()]+", value)
    items = value if isinstance(value, Iterable) else [value]
    return tuple(parse_int(name, item, low, high) for item in items)


def _parse_seed_range(text: str) -> range:
    start, _, stop = text.partition(":")
    return range(
        parse_int("the start of the seed range", start or 0, low=0, high=MAX_SEED),
        parse_int("the end of the seed range", stop, low=0, high=MAX_SEED + 1),
    )


def parse_seeds(value: object) -> Sequence[int]:
    """Parse seeds from a count (32), a half-open range ("100:164") or a collection.

    The result is a `range` if the seeds are consecutive, and otherwise a tuple.
    """
    if isinstance(value, str) and ":" in value:
        value = _parse_seed_range(value)
    if isinstance(value, str | numbers.Number) or not isinstance(value, Sized):
        return range(parse_int("seeds (a count, or a range such as 100:164)", value, high=MAX_RUNS))
    if isinstance(value, range):
        value = value[: MAX_RUNS + 1]  # `len` overflows on a very long range
    if len(value) > MAX_RUNS:
        raise JaxqlError(
            f"seeds has more than {MAX_RUNS:,} elements; split them among several jobs"
        )
    seeds = parse_ints("a seed", value, low=0, high=MAX_SEED)
    if not seeds:
        raise JaxqlError("seeds is empty; note that a range such as 100:164 excludes its end")
    if len(set(seeds)) < len(seeds):
        [(duplicate, _)] = Counter(seeds).most_common(1)
        raise JaxqlError(f"seeds contains {duplicate} more than once; list each seed once")
    consecutive_seeds = range(seeds[0], seeds[0] + len(seeds))
    return consecutive_seeds if seeds == tuple(consecutive_seeds) else seeds


def parse_literal(name: str, value: object, template: object = None) -> PlainData:
    """Parse a value that has no declared type.

    Text that is a valid literal becomes a number, a tuple, a boolean or None. `template` is an
    example of the expected type, such as a default: if it is a string then text stays text, and if
    it is a sequence then `64x64` is a shape.
    """
    if not isinstance(value, str) or isinstance(template, str):
        return to_plain_data(name, value)
    if isinstance(template, tuple | list) and re.fullmatch(r"[1-9]\d*(x\d+)+", value):
        return parse_ints(name, value, low=0)
    if (key := normalize_name(value)) in _CONSTANTS:
        return _CONSTANTS[key]
    try:
        literal = ast.literal_eval(value.strip())
    except ValueError, SyntaxError, MemoryError, RecursionError:
        return value
    return to_plain_data(name, literal)


def to_plain_data(name: str, value: object) -> PlainData:
    """Convert `value` to `PlainData`, with tuples in place of lists and arrays."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(to_plain_data(name, item) for item in value)
    if not isinstance(value, bool | int | float | str | None):
        raise JaxqlError(
            f"{name} must be numbers or text, not {type(value).__name__}; "
            "to use other objects, pass a factory as env"
        )
    return value


def is_import_path(env: str) -> bool:
    """Whether the name `env` contains a module to import, so that resolving it runs user code."""
    prefix, colon, suffix = env.partition(":")
    if not colon:
        return False
    return ":" in suffix or normalize_name(prefix) not in _SUITE_PREFIXES


def parse_output_path(
    path: str | os.PathLike, formats: tuple[str, ...] = (".png", ".pdf", ".svg")
) -> Path:
    """Validate that `path` has one of the suffixes `formats`, and that its directory exists."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in formats:
        raise JaxqlError(f"{path} must end in {' or '.join(formats)}")
    if not path.parent.is_dir():
        raise JaxqlError(f"cannot write {path}: the directory {path.parent} does not exist")
    return path
