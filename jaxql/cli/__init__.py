"""The command line. Each command is a module with `add_arguments` and `run_command`."""

import contextlib
import importlib
import signal
import sys
from typing import NoReturn

import jaxql
from jaxql.cli import process
from jaxql.cli.parser import CommandParser
from jaxql.errors import (
    EnvError,
    Interrupted,
    JaxqlError,
    format_exception_line,
    make_unknown_name_error,
)

COMMANDS = {
    "train": "train many seeds of dqn, pqn or tabular, and save the results",
    "resume": "finish an interrupted run, study or search",
    "tune": "search for hyperparameters, and evaluate the winner on held-out seeds",
    "report": "summarize, compare and plot run directories",
    "evaluate": "evaluate trained policies on new episodes",
    "watch": "render a trained policy as a GIF",
    "export": "export a trained policy to ONNX",
    "profile": "measure throughput, memory and the time in each part of training",
    "grid": "run tabular Q-learning on a corridor, and show its Q-table and updates",
    "coins": "solve the coin change problem by Q-learning",
    "list": "list the environments and their presets",
}

EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_SIGNAL_BASE = 128  # plus the signal number
EXIT_BROKEN_PIPE = 141  # that of SIGPIPE, which `signal` does not define on Windows


def _print_help() -> None:
    print("usage: jaxql COMMAND [options]\n\nMany-seed Q-learning in JAX.\n")
    for name, description in COMMANDS.items():
        print(f"  {name:<9} {description}")
    print("\nEach command has its own --help. Example: jaxql train dqn --env CartPole-v1")


def _dispatch_command(argv: list[str]) -> None:
    name, *command_argv = argv or ["--help"]
    if name == "--version":
        print(f"jaxql {jaxql.__version__}")
    elif name in ("-h", "--help"):
        _print_help()
    elif name not in COMMANDS:
        raise make_unknown_name_error("command", name, COMMANDS)
    else:
        command = importlib.import_module(f"jaxql.cli.{name}")
        parser = CommandParser(name, COMMANDS[name], command_argv)
        command.add_arguments(parser)
        args = parser.parse_argv()
        process.restrict_jax_platforms(getattr(args, "device", None))
        command.run_command(args)


def _print_error(message: str, *notes: str) -> None:
    line = " ".join("; ".join([message, *notes]).splitlines())
    with contextlib.suppress(OSError):  # the terminal may have been closed
        print(f"jaxql: {line}", file=sys.stderr)


def main(argv: list[str]) -> int:
    """Run the command `argv` in this process, and return its exit status."""
    try:
        _dispatch_command(argv)
        sys.stdout.flush()
        return 0
    except EnvError as error:
        print(error.frames, end="", file=sys.stderr)
        notes = [note for note in getattr(error, "__notes__", ()) if note != error.frames.rstrip()]
        _print_error(str(error), *notes)
        return EXIT_FAILURE
    except JaxqlError as error:
        _print_error(str(error))
        return EXIT_INVALID_INPUT
    except Interrupted as error:
        _print_error(str(error))
        return EXIT_SIGNAL_BASE + error.signal
    except KeyboardInterrupt:
        _print_error("interrupted")
        return EXIT_SIGNAL_BASE + signal.SIGINT
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        return EXIT_BROKEN_PIPE
    except OSError as error:
        message = format_exception_line(error)
        if error.filename:
            message = f"{error.filename}: {error.strerror}"
        _print_error(message, *getattr(error, "__notes__", ()))
        return EXIT_FAILURE
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        _print_error("out of memory; try a smaller --width")
        return EXIT_FAILURE


def run(argv: list[str] | None = None) -> NoReturn:
    """The entry point of a process: configure it, run a command and exit."""
    process.configure_process()
    argv = sys.argv[1:] if argv is None else argv
    process.exit_process(main(argv), argv)
