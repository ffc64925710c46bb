"""`jaxql report`."""

import argparse

import jaxql
from jaxql.cli import flags, output
from jaxql.cli.parser import CommandParser
from jaxql.errors import JaxqlError
from jaxql.parsing import parse_output_path

PLOT_HELP = {
    "curves": "learning curves with 95%% confidence bands",
    "scores": "the final return of every seed",
    "sensitivity": "final return against a swept hyperparameter",
    "diagnostics": "greedy return, Q-values, loss and the other metrics",
    "profiles": "performance profiles over all environments",
    "map": "the first run's state values and policy, on the map of a gridworld",
}


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "directories",
        nargs="+",
        metavar="DIR",
        help="run directories or studies; runs with the same configuration are pooled",
    )
    parser.add_argument(
        "--baseline", metavar="NAME", help="a group's name or directory; default: the first group"
    )
    parser.add_argument(
        "--unlike",
        action="store_true",
        help="also compare groups whose environment parameters or budgets differ",
    )
    flags.add_assignments_flag(
        parser, "--reference", "ENV=A:B", help="the returns that are normalized to 0 and 1"
    )
    parser.add_argument(
        "--format", default="text", metavar="{text,markdown,latex,csv,json}", help="default: text"
    )
    flags.add_json_flag(parser)
    group = parser.add_argument_group("plots (.png, .pdf or .svg)")
    for name, help_text in PLOT_HELP.items():
        group.add_argument(f"--{name}", metavar="FILE", help=help_text)
    group.add_argument(
        "--each-seed", action="store_true", help="with --curves: also plot each seed's curve"
    )
    group.add_argument(
        "--over",
        metavar="NAME",
        help="with --sensitivity: the hyperparameter on the x-axis; default: the first",
    )


def _check_flags(args: argparse.Namespace) -> None:
    if args.each_seed and not args.curves:
        raise JaxqlError("--each-seed requires --curves")
    if args.over and not args.sensitivity:
        raise JaxqlError(f"--over {args.over} requires --sensitivity")
    if args.json and args.format not in ("text", "json"):
        raise JaxqlError(f"--json conflicts with --format {args.format}; remove one of them")


def run_command(args: argparse.Namespace) -> None:
    _check_flags(args)
    plot_paths = {name: parse_output_path(x) for name in PLOT_HELP if (x := getattr(args, name))}
    results = [jaxql.load(directory) for directory in args.directories]
    reference = flags.parse_assignments("--reference", args.reference)
    report = jaxql.report(results, baseline=args.baseline, unlike=args.unlike, reference=reference)
    text = report.format("json" if args.json else args.format)  # validates --format before plotting
    plot_keywords = {
        "curves": {"each_seed": args.each_seed},
        "sensitivity": {"over": args.over},
        "profiles": {"reference": reference},
    }
    for name, path in plot_paths.items():
        plot_fn = getattr(jaxql.plots, "values_on_map" if name == "map" else name)
        plot_fn(results, out=path, **plot_keywords.get(name, {}))
        output.print_status(f"wrote {path}")
    print(text)
