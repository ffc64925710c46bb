"""`jaxql watch`."""

import argparse

import jaxql
from jaxql.cli import flags
from jaxql.cli.parser import CommandParser

SUFFIX = ".gif"


def add_arguments(parser: CommandParser) -> None:
    flags.add_policy_flags(parser, SUFFIX)


def run_command(args: argparse.Namespace) -> None:
    result = jaxql.load(args.run_directory, env=args.env)
    path = jaxql.watch(result, out=flags.get_policy_output_path(args, SUFFIX), run=args.run)
    print(f"wrote {path}")
