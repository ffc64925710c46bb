"""The names and the order in which groups are displayed."""

import math

from jaxql.analysis.groups import Group
from jaxql.formatting import format_assignments

MAX_ASSIGNMENTS = 3  # in a name, unless the sweep has more axes


def join_words(*words: str | None) -> str:
    """Join the non-empty `words` with spaces."""
    return " ".join(word for word in words if word)


def find_varying_keys(groups: list[Group]) -> list[str]:
    """Return the configuration keys whose value is not the same in all `groups`."""
    keys = dict.fromkeys(key for group in groups for key in group.configuration)
    return [key for key in keys if len({group.configuration.get(key) for group in groups}) > 1]


def _make_name(group: Group, varying_keys: list[str], use_directory: bool) -> str:
    configuration, swept_text = group.configuration, format_assignments(group.swept_values)
    if group.variant_name is not None:
        prefixes = [str(configuration[key]) for key in ("agent", "env") if key in varying_keys]
        return join_words(*prefixes, group.variant_name, swept_text)
    if 0 < len(varying_keys) <= max(MAX_ASSIGNMENTS, len(group.swept_values)):
        return format_assignments({key: configuration.get(key, "default") for key in varying_keys})
    if use_directory and group.result.path:
        return join_words(group.result.path.resolve().name, swept_text)
    return join_words(f"{group.agent} on {group.env}", swept_text)


def make_group_names(groups: list[Group]) -> list[str]:
    """Return a unique name for each group.

    In order of preference, it is made from the variant's name, the few values that vary, the agent
    and the environment, or the run directory if those two do not identify the result.
    """
    varying_keys = find_varying_keys(groups)
    pair_count = len({(group.agent, group.env) for group in groups})
    result_count = len({id(group.result) for group in groups})
    use_directory = pair_count != result_count
    names = [_make_name(group, varying_keys, use_directory) for group in groups]
    if len(set(names)) == len(names):
        return names
    return [f"{name} ({number})" for number, name in enumerate(names, start=1)]


def rank_groups(groups: list[Group]) -> list[Group]:
    """Sort best first: by mean score, which unlike the IQM reflects failures, and then by AUC.

    A group in which half or more of the runs diverged ranks last, whatever the other runs scored.
    """

    def get_sort_key(group: Group) -> tuple[bool, float, float, float]:
        summary = group.summary
        diverged_fraction = summary["diverged"] / summary["n"]
        auc = -math.inf if summary["auc"] is None else summary["auc"]
        return not group.is_mostly_diverged, summary["mean"], -diverged_fraction, auc

    return sorted(groups, key=get_sort_key, reverse=True)
