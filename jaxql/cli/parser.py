"""`CommandParser`: the argument parser of one command."""

import argparse
import re
from typing import NoReturn

from jaxql.errors import JaxqlError, make_unknown_name_error


def _normalize_flag(argument: str) -> str:
    """Convert `--learning_rate=x` to `--learning-rate=x`, and return other arguments unchanged."""
    if not argument.startswith("--"):
        return argument
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value


class CommandParser(argparse.ArgumentParser):
    """Parses `argv`, the arguments after the command name, and raises `JaxqlError` on errors.

    Values remain strings, so that the library validates them with the same messages as in Python.
    """

    def __init__(self, command: str, description: str, argv: list[str]) -> None:
        sentence = f"{description[0].upper()}{description[1:]}."
        super().__init__(f"jaxql {command}", description=sentence, allow_abbrev=False)
        self.argv = argv

    def error(self, message: str) -> NoReturn:
        raise JaxqlError(f"{message}; see {self.prog} --help")

    def parse_argv(self) -> argparse.Namespace:
        """Parse `argv`. The error for an unknown flag suggests similar ones."""
        args, unknown_arguments = self.parse_known_args(list(map(_normalize_flag, self.argv)))
        for argument in unknown_arguments:
            if argument.startswith("--"):
                valid_flags = re.findall(r"--[a-z][\w-]*", self.format_usage())
                raise make_unknown_name_error("option", argument.partition("=")[0], valid_flags)
        if unknown_arguments:
            self.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
        return args
