"""`jaxql tune`."""

import argparse

import jaxql
from jaxql.cli import flags, output
from jaxql.cli.experiment_flags import add_experiment_flags, collect_experiment_keywords
from jaxql.cli.parser import CommandParser


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "--budget", metavar="RUNS", help="the maximum number of runs in the search; default: 512"
    )
    flags.add_assignments_flag(
        parser,
        "--space",
        "NAME=RANGE",
        help="replaces the default search space, as in learning_rate=1e-4:1e-1:log "
        "gamma=0.9:0.999 double=true,false",
    )
    parser.add_argument("--seed", metavar="K", help="the seed of the search; default: 0")
    parser.add_argument(
        "--seeds",
        metavar="N|A:B",
        help="held-out seeds for the winner: a count from 1000, or a range; default: 32",
    )
    flags.add_output_directory_flag(parser)
    flags.add_width_flag(parser)
    add_experiment_flags(parser)


def run_command(args: argparse.Namespace) -> None:
    keywords = collect_experiment_keywords(args, exclude=("space",))
    space = flags.parse_assignments("--space", args.space) or None
    output.print_tuning(jaxql.tune(space=space, progress=True, **keywords), as_json=args.json)
