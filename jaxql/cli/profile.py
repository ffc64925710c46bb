"""`jaxql profile`."""

import argparse
from collections.abc import Mapping
from typing import Any

import jaxql
from jaxql import tables
from jaxql.cli import flags, output
from jaxql.cli.experiment_flags import add_experiment_flags, collect_experiment_keywords
from jaxql.cli.parser import CommandParser
from jaxql.errors import JaxqlError
from jaxql.formatting import format_count
from jaxql.parsing import parse_output_path


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "--seeds", nargs="+", default=["1", "32"], metavar="N", help="seed counts; default: 1 32"
    )
    parser.add_argument(
        "--widths", "--width", nargs="+", metavar="N", help="runs per vmap; default: as for train"
    )
    parser.add_argument("--repeats", default=3, metavar="N", help="timings per row; default: 3")
    parser.add_argument(
        "--plot", metavar="FILE", help="plot throughput against seed count (.png, .pdf or .svg)"
    )
    parser.add_argument("--trace", metavar="DIR", help="save a Perfetto trace of the last row")
    flags.add_eval_points_flag(parser)
    add_experiment_flags(parser)


def _format_throughput_row(row: Mapping[str, Any]) -> dict[str, str]:
    def format_rate(key: str) -> str:
        """Format a median rate, with half its range as a percentage of it."""
        low, high = row[f"{key}_range"]
        return f"{row[key]:,.0f} ({(high - low) / 2 / max(row[key], 1e-9):.0%})"

    flops = row["flops_per_second"]
    return {
        "seeds": f"{row['seeds']:,}",
        "width": f"{row['width']:,}",
        "compile s": f"{row['compile_seconds']:.1f}",
        "steps/s (+/-)": format_rate("env_steps_per_second"),
        "updates/s (+/-)": format_rate("updates_per_second"),
        "peak MB": f"{row['peak_memory_bytes'] / 1e6:,.0f}",
        "GFLOP/s": f"{flops / 1e9:,.1f}" if flops else "-",
        "utilization": f"{row['share_of_ceiling']:.0%}" if flops else "-",
    }


def _print_profile(profile: Mapping[str, Any]) -> None:
    rows, peak_gflops = profile["rows"], profile["ceiling_flops_per_second"] / 1e9
    print(f"{profile['device']}; {profile['budget']} per run; peak {peak_gflops:,.0f} GFLOP/s\n")
    print(tables.render([_format_throughput_row(row) for row in rows]), end="\n\n")
    time_fractions_by_width = {row["width"]: row["time_shares"] for row in rows}
    time_rows = [
        {"width": str(width)} | {scope: f"{fraction:.0%}" for scope, fraction in fractions.items()}
        for width, fractions in time_fractions_by_width.items()
    ]
    print(tables.render(time_rows), profile["method"], sep="\n")


def run_command(args: argparse.Namespace) -> None:
    keywords = collect_experiment_keywords(args, exclude=("plot", "seeds", "widths"))
    if keywords["agent"] is None or not isinstance(keywords["env"], str):
        raise JaxqlError("name an agent and one environment, as in: profile dqn --env CartPole-v1")
    if args.plot:
        parse_output_path(args.plot)
    profile = jaxql.profile(
        seeds=" ".join(args.seeds),
        widths=" ".join(args.widths) if args.widths else None,
        on_row=lambda row: output.print_status(f"measured {format_count(row['seeds'], 'seed')}"),
        **keywords,
    )
    if args.plot:
        jaxql.plots.draw_scaling(profile["rows"], args.plot)
    if args.json:
        output.print_json(profile)
        return
    _print_profile(profile)
    if args.trace:
        print(f"Open perfetto_trace.json.gz, under {args.trace}, at ui.perfetto.dev.")
