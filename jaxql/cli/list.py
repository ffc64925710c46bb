"""`jaxql list`."""

import argparse

import jaxql
from jaxql.cli import flags, output
from jaxql.cli.parser import CommandParser

NOTES = """
The table shows the default presets. --preset also accepts general for any agent; rainbow,
reference and classic for dqn; recurrent for pqn; and classic for tabular on Grid and Coins.
--env also accepts any other gymnasium:ID, pgx:ID or jumanji:ID, and a custom module:factory."""


def add_arguments(parser: CommandParser) -> None:
    flags.add_json_flag(parser)


def run_command(args: argparse.Namespace) -> None:
    catalog = jaxql.environments()
    if args.json:
        output.print_json(catalog)
        return
    rows = []
    for env, presets_by_agent in catalog["environments"].items():
        row = {"environment": env} | dict.fromkeys(jaxql.agents.AGENTS, "-")
        rows.append(row | {agent: presets[0] for agent, presets in presets_by_agent.items()})
    print(jaxql.tables.render(rows))
    print(NOTES)
    print(f"{', '.join(catalog['downloads'])} downloads its data.")
    print(f"Unsupported, because their actions are continuous: {', '.join(catalog['continuous'])}.")
