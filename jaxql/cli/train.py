"""`jaxql train`."""

import argparse

import jaxql
from jaxql.cli import flags, output
from jaxql.cli.experiment_flags import add_experiment_flags, collect_experiment_keywords
from jaxql.cli.parser import CommandParser
from jaxql.errors import JaxqlError


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "--seeds", metavar="N|A:B", help="a count from 0, or a half-open range; default: 32"
    )
    flags.add_output_directory_flag(parser)
    parser.add_argument("--config", metavar="FILE", help="load a config.toml; flags override it")
    parser.add_argument(
        "--from", dest="start", metavar="DIR", help="warm-start from a finished run's parameters"
    )
    flags.add_eval_points_flag(parser)
    flags.add_width_flag(parser)
    flags.add_assignments_flag(
        parser,
        "--sweep",
        "NAME=A,B",
        help="train every combination of values, as in gamma=0.9,0.99 env.length=0.5,1",
    )
    parser.add_argument(
        "--variant",
        nargs="+",
        action="append",
        default=[],
        metavar=("LABEL", "NAME=VALUE"),
        help='a named configuration and its overrides, as in "no double" double=false; repeatable',
    )
    add_experiment_flags(parser)
    flags.add_job_flags(parser)


def _parse_sweep(arguments: list[str]) -> dict[str, list[str]]:
    return {
        name: [value for value in text.split(",") if value.strip()]
        for name, text in flags.parse_assignments("--sweep", arguments).items()
    }


def _parse_variants(argument_lists: list[list[str]]) -> dict[str, dict[str, str]]:
    variants = {}
    for name, *overrides in argument_lists:
        if "=" in name:
            raise JaxqlError(f"each --variant begins with a name, not with {name!r}")
        if name in variants:
            raise JaxqlError(f"--variant {name!r} is given twice; give each a unique name")
        variants[name] = flags.parse_assignments("--variant", overrides)
    return variants


def run_command(args: argparse.Namespace) -> None:
    training_output = jaxql.train(
        sweep=_parse_sweep(args.sweep),
        variants=_parse_variants(args.variant),
        progress=True,
        **collect_experiment_keywords(args, exclude=("sweep", "variant")),
    )
    output.record_total_seconds(training_output)
    output.print_training_output(training_output, as_json=args.json)
