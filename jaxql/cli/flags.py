"""Flags that several commands have in common, and their conversion to keyword arguments."""

import argparse
from argparse import ArgumentParser
from collections.abc import Collection
from typing import Any

from jaxql.errors import JaxqlError


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def add_device_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        metavar="{cpu,gpu}",
        help="default: a GPU, if one is available and suits the job",
    )


def add_eval_points_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--eval-points", metavar="N", help="greedy evaluations during training; default: 5"
    )


def add_width_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--width", metavar="N", help="runs per vmap; default: automatic")


def add_output_directory_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", default=True, help="a new directory; default: one under runs/"
    )


def add_assignments_flag(parser: ArgumentParser, flag: str, metavar: str, help: str) -> None:
    """Add a repeatable `flag` whose arguments are for `parse_assignments`."""
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar=metavar, help=help)


def add_env_params_flag(parser: ArgumentParser) -> None:
    add_assignments_flag(
        parser, "--env-params", "NAME=VALUE", help="environment parameters, as in length=1.0"
    )


def add_run_directory_flags(parser: ArgumentParser) -> None:
    """Add the arguments that load a finished run directory."""
    parser.add_argument("run_directory", metavar="DIR", help="a run directory")
    parser.add_argument(
        "--env", metavar="MODULE:FACTORY", help="the custom environment, if the run used one"
    )


def add_policy_flags(parser: ArgumentParser, suffix: str) -> None:
    """Add the arguments that select one trained policy, and an output file with `suffix`."""
    add_run_directory_flags(parser)
    parser.add_argument("--out", metavar="FILE", help=f"default: run-K{suffix} in DIR")
    parser.add_argument(
        "--run", default=0, metavar="K", help="the run's index in runs.csv; default: 0"
    )


def get_policy_output_path(args: argparse.Namespace, suffix: str) -> str:
    """Return the `--out` of `add_policy_flags`, or its default."""
    return args.out or f"{args.run_directory}/run-{args.run}{suffix}"


def add_job_flags(parser: ArgumentParser) -> None:
    """Add the flags that control how a job runs, and do not affect its results."""
    parser.add_argument("--tensorboard", metavar="DIR", help="also write TensorBoard logs to DIR")
    group = parser.add_argument_group("distributed training")
    group.add_argument(
        "--distributed", action="store_true", help="divide the batches among SLURM or MPI processes"
    )
    group.add_argument(
        "--num-processes", metavar="N", help="without SLURM or MPI: the number of processes"
    )
    group.add_argument(
        "--process-id", metavar="K", help="without SLURM or MPI: this process's rank, from 0"
    )


def parse_assignments(flag: str, arguments: list[str]) -> dict[str, str]:
    """Parse the `name=value` arguments of `flag`.

    An argument without `=` extends the previous value, so `hidden=64 64` equals `hidden=64,64`.
    """
    assignments: dict[str, str] = {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if equals:
            if name in assignments:
                raise JaxqlError(f"{flag} assigns {name} twice; remove one assignment")
            assignments[name] = value
        elif assignments:
            previous_name = next(reversed(assignments))
            assignments[previous_name] = f"{assignments[previous_name].rstrip(',')},{argument}"
        else:
            raise JaxqlError(f"{flag} takes name=value, not {argument!r}")
    return assignments


def collect_keywords(args: argparse.Namespace, exclude: Collection[str] = ()) -> dict[str, Any]:
    """Convert `args` to keyword arguments, without `--json`, `exclude` and flags that are unset.

    A single `--env` becomes a string, and `--env-params` becomes a dict.
    """
    keywords = {
        name: value
        for name, value in vars(args).items()
        if value is not None and name != "json" and name not in exclude
    }
    if isinstance(envs := keywords.get("env"), list) and len(envs) == 1:
        keywords["env"] = envs[0]
    if "env_params" in keywords:
        keywords["env_params"] = parse_assignments("--env-params", keywords["env_params"])
    return keywords
