"""`jaxql evaluate`."""

import argparse

import jaxql
from jaxql.cli import flags, output
from jaxql.cli.parser import CommandParser
from jaxql.formatting import format_assignments


def add_arguments(parser: CommandParser) -> None:
    flags.add_run_directory_flags(parser)
    parser.add_argument(
        "--episodes", default=100, metavar="N", help="evaluation episodes per run; default: 100"
    )
    flags.add_env_params_flag(parser)
    flags.add_device_flag(parser)
    flags.add_json_flag(parser)


def run_command(args: argparse.Namespace) -> None:
    keywords = flags.collect_keywords(args, exclude=("run_directory",))
    result = jaxql.rescore(args.run_directory, **keywords)
    experiment, report = result.experiment, jaxql.report(result)
    report.comparisons = []
    episodes = experiment.eval_episodes
    if args.json:
        output.print_json(
            {
                "episodes": episodes,
                "env": experiment.env,
                "env_params": experiment.env_params,
                "groups": report.groups,
                "runs": result.to_records(),
            }
        )
    else:
        env_label = f"{experiment.env} {format_assignments(experiment.env_params)}".strip()
        print(f"Greedy return over {episodes:,} new episodes per run, on {env_label}:\n{report}")
