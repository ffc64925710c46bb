"""`report`: group summaries, comparisons with a baseline, and an aggregate over environments."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxql.analysis import aggregate, rows, tables
from jaxql.analysis.aggregate import Aggregate, Method, Reference, ReferenceOverrides
from jaxql.analysis.groups import Group, GroupSummary
from jaxql.analysis.pairwise import SIGNIFICANCE_LEVEL, Comparison, GroupPair, compare_pairs
from jaxql.analysis.pooling import partition_by_env, pool_runs
from jaxql.errors import JaxqlError, make_unknown_name_error
from jaxql.formatting import format_json
from jaxql.parsing import normalize_name, parse_choice
from jaxql.storage.sources import ResultSource

STYLES = ("text", "markdown", "latex", "csv", "json")


@dataclasses.dataclass(repr=False)
class Report:
    """What `report` returns. `jaxql report --json` prints the fields that are not None."""

    groups: list[GroupSummary]
    comparisons: list[Comparison]
    reference: Reference | None = None  # this and `aggregate` need several environments
    aggregate: list[Aggregate] | None = None
    # The custom environments and agents whose runs are not pooled because their code is unverified.
    unverified_code: list[str] | None = None

    def format(self, style: str = "text") -> str:
        """Return the report as `text`, `markdown`, `latex`, `csv` or `json`."""
        style = parse_choice("format", style, STYLES)
        if style == "json":
            document = {name: value for name, value in vars(self).items() if value is not None}
            return format_json(document, indent=2)
        if style == "csv":
            return tables.render_csv(self._make_csv_rows())
        sections = [tables.render(table, style) for table in self._generate_tables()]
        sections += [tables.escape_markup(note, style) for note in self._generate_notes()]
        return "\n\n".join(sections)

    def _make_csv_rows(self) -> list[Mapping[str, object]]:
        comparisons = {comparison["name"]: comparison for comparison in self.comparisons}
        group_rows = [{**group, **comparisons.get(group["name"], {})} for group in self.groups]
        return [*group_rows, *({"env": "all", **row} for row in self.aggregate or ())]

    def _generate_tables(self) -> Iterator[list[dict[str, str]]]:
        yield [rows.format_summary_row(group) for group in self.groups]
        for baseline in dict.fromkeys(comparison["baseline"] for comparison in self.comparisons):
            yield [
                rows.format_comparison_row(comparison)
                for comparison in self.comparisons
                if comparison["baseline"] == baseline
            ]
        if self.aggregate:
            yield [rows.format_aggregate_row(row) for row in self.aggregate]

    def _generate_notes(self) -> Iterator[str]:
        if self.aggregate and self.reference:
            bounds = "; ".join(
                f"{env} {tables.format_number(low)} and {tables.format_number(high)}"
                for env, (low, high) in self.reference.items()
            )
            yield f"Normalized scores of 0 and 1 correspond to these returns: {bounds}."
        elif self.reference:
            yield "No configuration ran on every environment, so there is no aggregate."
        if self.unverified_code:
            yield (
                f"The code of {rows.format_list(self.unverified_code, max_count=6)} could not be "
                "verified (another jaxql or library version, or code that cannot be traced), so "
                "their runs are not pooled."
            )
        names_by_budget: dict[str, list[str]] = {}
        for group in self.groups:
            names_by_budget.setdefault(group["budget"], []).append(group["name"])
        if len(names_by_budget) > 1:
            budgets = "; ".join(
                f"{budget} for {rows.format_list(names, max_count=3)}"
                for budget, names in names_by_budget.items()
            )
            yield f"The budgets differ: {budgets}."
        if self._is_underpowered():
            yield "With so few seeds, even the largest difference can be inconclusive."
        if truncated_count := sum(group["cut_episodes"] for group in self.groups):
            yield (
                f"{truncated_count:,} evaluation episodes were cut at the default time limit, so "
                "their returns are partial."
            )
        if repeated_count := sum(group["repeated_seeds"] for group in self.groups):
            yield f"{repeated_count:,} runs repeat a seed of their group, and are excluded."

    def _is_underpowered(self) -> bool:
        """Return whether an inconclusive comparison has too few seeds to be significant."""
        tests = [comparison for comparison in self.comparisons if "p" in comparison]
        return any(
            test["verdict"] == "inconclusive" and test["p_least"] * len(tests) >= SIGNIFICANCE_LEVEL
            for test in tests
        )

    def __repr__(self) -> str:
        return self.format()

    def _repr_markdown_(self) -> str:
        return self.format("markdown")


def _find_baseline(groups: list[Group], methods: list[Method], baseline: str | None) -> Group:
    """Return the group that `baseline` selects by its name, its method or its run directory."""
    if baseline is None:
        return groups[0]
    candidates = {method.name: method.groups[0] for method in methods}
    candidates |= {group.name: group for group in groups}
    for name, group in candidates.items():
        paths = [Path(directory).resolve() for directory in group.run_directories]
        if normalize_name(baseline) == normalize_name(name) or Path(baseline).resolve() in paths:
            return group
    raise make_unknown_name_error("baseline", baseline, candidates)


def _pair_groups(groups: list[Group], methods: list[Method], baseline: Group) -> list[GroupPair]:
    """Pair each group with its environment's baseline: that of the same method, or the first."""
    baselines = next((method.groups for method in methods if baseline in method.groups), [baseline])
    pairs = []
    for env_groups in partition_by_env(groups).values():
        if len(env_groups) == 1:
            env_baseline = baseline  # so that the verdict states why the group is not compared
        else:
            env_baseline = next(
                (group for group in baselines if group in env_groups), env_groups[0]
            )
        pairs += [
            GroupPair(group, env_baseline) for group in env_groups if group is not env_baseline
        ]
    return pairs


def _list_unverified_code(groups: list[Group]) -> list[str]:
    labels = (label for group in groups for label in (group.env_label, group.agent_label))
    return list(dict.fromkeys(label.text for label in labels if label.unverified))


def report(
    *sources: ResultSource,
    baseline: str | None = None,
    unlike: bool = False,
    reference: ReferenceOverrides | None = None,
) -> Report:
    """Summarize each group of runs, and compare it with a baseline.

    Runs with equal configurations are pooled into one group. Those of a custom environment or agent
    are pooled only if their code is verified to be the same.

    Args:
        sources: results, run directories, studies, or lists of them.
        baseline: a group's name or run directory. By default, each environment's first group.
        unlike: whether to compare groups with different budgets or environment parameters.
        reference: for any environment, the two returns that score 0 and 1 in the aggregate.
    """
    groups = pool_runs(sources)
    full_reference, methods = None, []
    if len(partition_by_env(groups)) > 1:
        full_reference = aggregate.make_reference(groups, reference)
        methods = aggregate.find_methods(groups, full_reference)
    elif reference:
        raise JaxqlError(
            f"reference needs several environments, but all runs are on {groups[0].env}; omit it"
        )
    baseline_group = _find_baseline(groups, methods, baseline)
    return Report(
        groups=[group.summary for group in groups],
        comparisons=compare_pairs(_pair_groups(groups, methods, baseline_group), unlike),
        reference=full_reference,
        aggregate=aggregate.aggregate_methods(methods, baseline_group) if full_reference else None,
        unverified_code=_list_unverified_code(groups) or None,
    )
