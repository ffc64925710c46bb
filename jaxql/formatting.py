"""Formatting values for messages, commands and JSON output."""

import json
import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path


def format_value(value: object) -> str:
    """Return `value` as text that `jaxql.parsing` reads back, such as `true` or `64x64`."""
    if isinstance(value, tuple | list):
        is_shape = value and all(type(item) is int for item in value)
        return "x".join(map(str, value)) if is_shape else repr(list(value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which is plural unless `count` is 1."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_assignments(values: Mapping[str, object]) -> str:
    """Return `values` as `name=value name=value`."""
    return " ".join(f"{name}={format_value(value)}" for name, value in values.items())


def _format_argument(argument: object) -> str:
    if isinstance(argument, Path) and str(argument).startswith("-"):
        return f"./{argument}"  # otherwise it would be parsed as a flag
    return str(argument)


def format_command(*arguments: object) -> str:
    """Return a command line, quoted for this platform's shell."""
    argv = [_format_argument(argument) for argument in arguments]
    return subprocess.list2cmdline(argv) if os.name == "nt" else shlex.join(argv)


def format_json(document: object, indent: int | None = None) -> str:
    """Return `document` as strict JSON, in which NaN and infinities are null."""
    finite_document = json.loads(json.dumps(document, default=str), parse_constant=lambda _: None)
    return json.dumps(finite_document, indent=indent)
