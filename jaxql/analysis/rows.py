"""Formatting summaries, comparisons and aggregates as the rows of printed tables."""

import math
from collections.abc import Sequence

from jaxql.analysis.aggregate import Aggregate
from jaxql.analysis.groups import GroupSummary
from jaxql.analysis.pairwise import Comparison
from jaxql.analysis.stats import Interval
from jaxql.analysis.tables import format_number


def format_list(items: Sequence[object], max_count: int) -> str:
    """Join the first `max_count` items with commas, and end with `...` if there are more."""
    text = ", ".join(map(str, items[:max_count]))
    return f"{text}, ..." if len(items) > max_count else text


def format_percent_interval(interval: Interval) -> str:
    """Round outwards, so that a lower bound of 99.96% is not printed as 100%."""
    low, high = interval
    return f"{math.floor(low * 1000) / 10:g}% to {math.ceil(high * 1000) / 10:g}%"


def _format_estimate(
    value: float, interval: Interval, fallback: str = "no variance", digits: int = 4
) -> str:
    """Return `value [low, high]`, or `value [fallback]` if `interval` has zero width."""
    low, high = interval
    bounds = f"{format_number(low, digits)}, {format_number(high, digits)}"
    return f"{format_number(value, digits)} [{bounds if low < high else fallback}]"


def _format_group_estimate(summary: GroupSummary, value: float, interval: Interval) -> str:
    if summary["n"] == 1:
        return f"{format_number(value)} [one seed]"
    if summary["all_equal"]:
        return f"{format_number(value)} [all equal]"
    return _format_estimate(value, interval, fallback="middle half equal")


def format_mean(summary: GroupSummary) -> str:
    """Return the mean with its interval, or with the reason why it has none."""
    return _format_group_estimate(summary, summary["mean"], summary["mean_ci"])


def format_iqm(summary: GroupSummary) -> str:
    """Return the interquartile mean with its interval, or with the reason why it has none."""
    return _format_group_estimate(summary, summary["iqm"], summary["iqm_ci"])


def format_summary_row(summary: GroupSummary) -> dict[str, str]:
    solved = "-"
    if interval := summary["solved_ci"]:
        solved = f"{summary['solved']}/{summary['n']} [{format_percent_interval(interval)}]"
    return {
        "group": summary["name"],
        "n": f"{summary['n']:,}",
        "mean [95%]": format_mean(summary),
        "IQM [95%]": format_iqm(summary),
        "solved [95%]": solved,
        "worst (seed)": f"{format_number(summary['worst'])} ({summary['worst_seed']})",
        "diverged": str(summary["diverged"]),
        "AUC": format_number(summary["auc"]),
    }


def format_comparison_row(comparison: Comparison) -> dict[str, str]:
    difference = probability = p_value = "-"
    if "difference" in comparison:
        if comparison["n_least"] == 1:
            difference = f"{format_number(comparison['difference'])} [one seed]"
        else:
            difference = _format_estimate(comparison["difference"], comparison["difference_ci"])
        probability = f"{comparison['probability_of_improvement']:.2f}"
        p_value = f"{comparison['p_holm']:.2g}"
    return {
        f"against {comparison['baseline']}": comparison["name"],
        "difference [95%]": difference,
        "P(better)": probability,
        "p (Holm)": p_value,
        "verdict": comparison["verdict"],
    }


def format_aggregate_row(aggregate: Aggregate) -> dict[str, str]:
    probability = "baseline"
    if "probability_of_improvement" in aggregate:
        interval = aggregate["probability_of_improvement_ci"]
        probability = _format_estimate(aggregate["probability_of_improvement"], interval, digits=3)
    gap = _format_estimate(aggregate["optimality_gap"], aggregate["optimality_gap_ci"], digits=3)
    return {
        "all environments": aggregate["name"],
        "runs": f"{aggregate['n']:,}",
        "IQM [95%]": _format_estimate(aggregate["iqm"], aggregate["iqm_ci"], digits=3),
        "optimality gap [95%]": gap,
        "P(better) [95%]": probability,
    }
