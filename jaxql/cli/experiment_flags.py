"""The flags that define an experiment, for `train`, `tune` and `profile`."""

import argparse
import dataclasses
from collections.abc import Collection
from typing import Any

import jaxql
from jaxql import fields
from jaxql.cli import flags
from jaxql.cli.parser import CommandParser

AGENTS = jaxql.agents.AGENTS


def add_experiment_flags(parser: CommandParser) -> None:
    """Add the agent, the environments, the budget, and a flag for each hyperparameter."""
    parser.add_argument(
        "agent",
        nargs="?",
        metavar="{dqn,pqn,tabular}",
        help="the agent; name it before --help to list its hyperparameters",
    )
    parser.add_argument(
        "--env",
        nargs="+",
        metavar="ID",
        help="a name from `jaxql list`, gymnasium:ID, pgx:ID, jumanji:ID or module:factory",
    )
    parser.add_argument(
        "--preset", metavar="NAME", help="default: tuned if the environment has it, else general"
    )
    parser.add_argument(
        "--steps", metavar="N", help="environment steps per run; default: the preset's"
    )
    parser.add_argument("--episodes", metavar="N", help="episodes per run, instead of --steps")
    parser.add_argument(
        "--eval-episodes", metavar="N", help="episodes in the final evaluation; 32 in most presets"
    )
    flags.add_env_params_flag(parser)
    flags.add_device_flag(parser)
    flags.add_json_flag(parser)
    _add_hyperparameter_flags(parser)


def _add_hyperparameter_flags(parser: CommandParser) -> None:
    """Add a flag for each hyperparameter of any agent. The help lists those of the named agent."""
    named_agent = AGENTS.get(parser.argv[0].lower()) if parser.argv else None
    visible_fields = fields.get_fields(named_agent)
    all_fields: dict[str, dataclasses.Field] = {}
    for agent_class in AGENTS.values():
        all_fields |= fields.get_fields(agent_class)
    group = parser.add_argument_group()
    if named_agent is not None:
        group.title = "hyperparameters"
        group.description = "The defaults are those of the general preset. Other presets differ."
    for name, field in (all_fields | visible_fields).items():
        if field.default is None and "none" not in field.metadata:
            continue  # its value is a Python object
        help_text = argparse.SUPPRESS
        if name in visible_fields:
            help_text = f"{field.metadata['help']} (default: {fields.format_default(field)})"
        _add_field_flag(group, field, help_text)


def _add_field_flag(group: argparse._ArgumentGroup, field: dataclasses.Field, help: str) -> None:
    name = field.name.replace("_", "-")
    if isinstance(field.default, bool):
        group.add_argument(f"--{name}", nargs="?", const=True, metavar="true|false", help=help)
        group.add_argument(
            f"--no-{name}",
            dest=field.name,
            action="store_const",
            const=False,
            help=argparse.SUPPRESS,
        )
    elif isinstance(field.default, tuple):
        group.add_argument(f"--{name}", nargs="+", metavar="N", help=help)
    elif isinstance(field.default, int):
        group.add_argument(f"--{name}", metavar="N", help=help)
    elif choices := field.metadata.get("choices"):
        group.add_argument(f"--{name}", metavar=f"{{{','.join(choices)}}}", help=help)
    else:
        group.add_argument(f"--{name}", metavar="X", help=help)


def collect_experiment_keywords(
    args: argparse.Namespace, exclude: Collection[str] = ()
) -> dict[str, Any]:
    """Like `flags.collect_keywords`, but `agent` and `env` are always present, as None if unset."""
    if args.agent is None and args.env and args.env[-1].lower() in AGENTS:
        args.agent = args.env.pop()  # as in `--env CartPole-v1 dqn`
    keywords = {"agent": None, "env": None} | flags.collect_keywords(args, exclude)
    for agent_class in AGENTS.values():
        for name in fields.get_fields(agent_class):
            if isinstance(values := keywords.get(name), list):  # as in `--hidden 64 64`
                keywords[name] = " ".join(values)
    return keywords
