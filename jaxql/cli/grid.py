"""`jaxql grid`."""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np

import jaxql
from jaxql import tables
from jaxql.cli import flags, output
from jaxql.cli.parser import CommandParser
from jaxql.parsing import parse_output_path

ACTION_NAMES = ("left", "right")
ENV_PARAM_NAMES = ("length", "step_reward", "goal_reward")


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument("--trace", action="store_true", help="print every update of the first seed")
    parser.add_argument(
        "--plot", metavar="FILE", help="plot the Q-values and the policy (.png, .pdf or .svg)"
    )
    parser.add_argument("--episodes", metavar="N", help="training episodes; default: 10")
    parser.add_argument(
        "--seeds", default=1, metavar="N|A:B", help="a count from 0, or a range; default: 1"
    )
    parser.add_argument(
        "--learning-rate", "--alpha", metavar="X", help="learning rate; default: 0.5"
    )
    parser.add_argument("--gamma", metavar="X", help="discount factor; default: 0.9")
    parser.add_argument(
        "--epsilon", metavar="X", help="probability of a random action; default: 0.2"
    )
    parser.add_argument("--length", metavar="N", help="number of cells; default: 5")
    parser.add_argument("--step-reward", metavar="X", help="reward per step; default: -1")
    parser.add_argument(
        "--goal-reward", metavar="X", help="reward of the step that reaches the goal; default: 10"
    )
    parser.add_argument("--preset", default="classic", choices=["classic"], help=argparse.SUPPRESS)
    flags.add_json_flag(parser)


def _print_update(update: Mapping[str, Any], alpha: float, gamma: float) -> None:
    """Print one record of `jaxql.trace_updates`, with its arithmetic."""
    state, action = update["state"], ACTION_NAMES[update["action"]]
    selection = "explored" if update["explored"] else "greedy"
    reward, target = f"{update['reward']:g}", f"{update['target']:g}"
    old_value, new_value = f"{update['old']:g}", f"{update['new']:g}"
    bootstrap_term = "" if update["terminated"] else f" + {gamma:g} * {update['next_value']:g}"
    td_error = f"{target} - ({old_value})" if update["old"] < 0 else f"{target} - {old_value}"
    print(
        f"episode {update['episode']}: state {state}, {action} ({selection}) "
        f"-> state {update['next_state']}, reward {reward}\n"
        f"  target = {reward}{bootstrap_term} = {target}\n"
        f"  Q({state},{action}) = {old_value} + {alpha:g} * ({td_error}) = {new_value}"
    )


def _format_q_tables(q_tables: np.ndarray, optimal_q_table: np.ndarray) -> str:
    """Tabulate the first of `q_tables` (`[seeds, states, actions]`), the optimum and the mean."""
    tables_by_prefix = {"": q_tables[0], "optimal ": optimal_q_table}
    if len(q_tables) > 1:
        tables_by_prefix["mean "] = q_tables.mean(axis=0)
    rows = [{"state": str(state)} for state in range(len(optimal_q_table))]
    for prefix, q_table in tables_by_prefix.items():
        for (state, action), value in np.ndenumerate(q_table):
            rows[state][prefix + ACTION_NAMES[action]] = f"{value:.6f}"
    return tables.render(rows)


def run_command(args: argparse.Namespace) -> None:
    if args.plot:
        parse_output_path(args.plot)
    keywords = flags.collect_keywords(args, exclude=("trace", "plot"))
    env_params = {name: keywords.pop(name) for name in ENV_PARAM_NAMES if name in keywords}
    result = jaxql.train(
        "tabular",
        "Grid",
        env_params=env_params,
        eval_points=0,
        device="cpu",
        progress=False,
        **keywords,
    )
    experiment = result.experiment
    alpha, gamma = experiment.settings["learning_rate"], experiment.settings["gamma"]
    q_tables = result.parameters[0]["table"][:, 0]  # `[seeds, states, actions]`
    q_table = q_tables[0]
    optimal_q_table = jaxql.value_iteration(jaxql.envs.Grid(**experiment.env_params), gamma)
    policy = [ACTION_NAMES[action] for action in q_table[:-1].argmax(axis=1)]  # without the goal
    if args.plot:
        jaxql.plots.draw_corridor(q_table, optimal_q_table, args.plot)
    updates = jaxql.trace_updates(result) if args.trace else ()
    if args.json:
        output.print_json(
            {
                "q": q_table.tolist(),
                "optimal_q": optimal_q_table.tolist(),
                "policy": policy,
                "mean_q": q_tables.mean(axis=0).tolist(),
                "trace": list(updates),
            }
        )
        return
    for update in updates:
        _print_update(update, alpha, gamma)
    print(f"Q after {experiment.budget}, seed {result.seeds[0]}:")
    print(_format_q_tables(q_tables, optimal_q_table))
    print(f"Greedy policy: {' '.join(policy)}")
