"""Significance tests between pairs of groups, corrected for multiple comparisons."""

from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from jaxql.analysis import stats
from jaxql.analysis.groups import Group
from jaxql.analysis.stats import Interval

SIGNIFICANCE_LEVEL = 0.05


class GroupPair(NamedTuple):
    group: Group
    baseline: Group


class Comparison(TypedDict):
    """A group against its baseline, under the keys of `--json` output.

    The optional keys are absent if the two are not comparable.
    """

    name: str
    baseline: str
    n_least: NotRequired[int]  # the smaller of the two numbers of seeds
    difference: NotRequired[float]  # the group's mean score minus the baseline's
    difference_ci: NotRequired[Interval]
    probability_of_improvement: NotRequired[float]
    p: NotRequired[float]
    p_least: NotRequired[float]  # the lowest `p` that these numbers of seeds allow
    p_holm: NotRequired[float]  # `p` after Holm's correction
    verdict: str  # "better", "worse", "inconclusive", or "not compared: " and the reason


def _find_mismatch(pair: GroupPair, unlike: bool) -> str | None:
    """Return the reason why `pair` is not comparable, or None if it is."""
    group, baseline = pair
    differing_keys = {key for key, _ in group.conditions.items() ^ baseline.conditions.items()}
    if baseline.env in group.env_label.unverified:
        if not unlike:
            return "the environment's code could not be verified"
        differing_keys.discard("env")
    if group.agent != baseline.agent:  # each agent has its own default, and the report states both
        differing_keys.discard("budget")
    if "env" in differing_keys or (differing_keys and not unlike):
        return f"different {', '.join(sorted(differing_keys))}"
    return None


def _decide_verdict(pair: GroupPair, difference: float, corrected_p_value: float) -> str:
    leader = pair.group if difference > 0 else pair.baseline
    if corrected_p_value < SIGNIFICANCE_LEVEL and not leader.is_mostly_diverged:
        return "better" if difference > 0 else "worse"
    return "inconclusive"


def _make_comparison(pair: GroupPair, p_value: float, corrected_p_value: float) -> Comparison:
    scores, baseline_scores = pair.group.scores, pair.baseline.scores
    difference = float(scores.mean() - baseline_scores.mean())
    probability = stats.compute_probability_of_improvement(scores, baseline_scores)
    return Comparison(
        name=pair.group.name,
        baseline=pair.baseline.name,
        n_least=min(len(scores), len(baseline_scores)),
        difference=difference,
        difference_ci=stats.compute_difference_interval(scores, baseline_scores),
        probability_of_improvement=probability,
        p=p_value,
        p_least=stats.compute_min_p_value(len(scores), len(baseline_scores)),
        p_holm=corrected_p_value,
        verdict=_decide_verdict(pair, difference, corrected_p_value),
    )


def compare_pairs(pairs: list[GroupPair], unlike: bool) -> list[Comparison]:
    """Return one comparison for each pair.

    With `unlike`, other budgets, parameters and unverified environments are compared too.
    """
    # Holm's correction multiplies a p-value by up to `len(pairs)`, so its resolution must follow.
    permutation_count = max(stats.PERMUTATION_COUNT, 50 * len(pairs))
    mismatches = {pair: _find_mismatch(pair, unlike) for pair in pairs}
    p_values = {
        pair: stats.compute_p_value(pair.group.scores, pair.baseline.scores, permutation_count)
        for pair in pairs
        if mismatches[pair] is None
    }
    corrected = stats.apply_holm_correction(np.array([*p_values.values()]))
    corrected_p_values = dict(zip(p_values, corrected.tolist(), strict=True))
    comparisons = []
    for pair, mismatch in mismatches.items():
        if mismatch is None:
            comparisons.append(_make_comparison(pair, p_values[pair], corrected_p_values[pair]))
        else:
            verdict = f"not compared: {mismatch}"
            comparisons.append(
                Comparison(name=pair.group.name, baseline=pair.baseline.name, verdict=verdict)
            )
    return comparisons
