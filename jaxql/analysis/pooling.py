"""Pooling the runs of several results into groups with equal configurations and code."""

from collections.abc import Hashable, Iterable

from jaxql.analysis.groups import Group
from jaxql.analysis.naming import make_group_names
from jaxql.analysis.versions import label_agents, label_envs
from jaxql.storage.sources import ResultSource, load_results


def pool_runs(sources: Iterable[ResultSource]) -> list[Group]:
    """Return one named group for each distinct configuration, in order of first appearance."""
    results = load_results(sources)
    env_labels = label_envs(results)
    agent_labels = label_agents(results, env_labels)
    groups_by_key: dict[Hashable, Group] = {}
    for result, env_label, agent_label in zip(results, env_labels, agent_labels, strict=True):
        for variant in range(len(result.experiment.variants)):
            group = Group(result, variant, env_label=env_label, agent_label=agent_label)
            configuration = frozenset(group.configuration.items())
            key = configuration, group.variant_name, result.experiment.has_custom_agent
            groups_by_key.setdefault(key, group).add_runs(result, variant)
    groups = list(groups_by_key.values())

    worst_returns: dict[str, float] = {}
    for group in groups:
        previous_worst = worst_returns.get(group.task, float("inf"))
        worst_returns[group.task] = min(previous_worst, group.final_returns.min())
    for group, name in zip(groups, make_group_names(groups), strict=True):
        group.name, group.worst_task_return = name, worst_returns[group.task]
    return groups


def partition_by_env(groups: list[Group]) -> dict[str, list[Group]]:
    """Return the groups of each environment, by its label."""
    groups_by_env: dict[str, list[Group]] = {}
    for group in groups:
        groups_by_env.setdefault(group.env, []).append(group)
    return groups_by_env
