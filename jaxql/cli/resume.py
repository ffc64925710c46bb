"""`jaxql resume`."""

import argparse

import jaxql
from jaxql.cli import flags, output
from jaxql.cli.parser import CommandParser


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("path", metavar="DIR", help="the directory of a run, a study or a search")
    parser.add_argument(
        "--env",
        action="append",
        metavar="MODULE:FACTORY",
        help="the custom environment, if the run used one; repeat it for each in a study",
    )
    flags.add_device_flag(parser)
    flags.add_json_flag(parser)
    flags.add_job_flags(parser)


def run_command(args: argparse.Namespace) -> None:
    has_trained = False

    def record_progress(_: jaxql.Progress) -> None:
        nonlocal has_trained
        has_trained = True

    keywords = flags.collect_keywords(args)
    training_output = jaxql.resume(progress=True, on_progress=record_progress, **keywords)
    if isinstance(training_output, jaxql.Tuning):
        output.print_tuning(training_output, as_json=args.json)
        return
    if has_trained:
        output.record_total_seconds(training_output)
    elif training_output is not None:
        output.print_status(f"{args.path} had no training left to do.")
    output.print_training_output(training_output, as_json=args.json)
