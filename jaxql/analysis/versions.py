"""Labels that tell versions of an environment's or an agent's code apart, by their fingerprints.

Custom code fails closed: two results with the same configuration get one label only if their
fingerprints are verified to be the same. Registered environments are identified by name, unless
their fingerprints prove a difference. All variants of one result have one label.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxql.experiment.fingerprint import Fingerprint, Match
from jaxql.experiment.result import Result


class CodeLabel(NamedTuple):
    text: str  # the code's name, with a version number if other code has the same name
    unverified: frozenset[str] = frozenset()  # the labels of code that may or may not be the same


class _Code(NamedTuple):
    """The environment or the agent of one result."""

    name: str
    is_custom: bool
    origins: set[Hashable]  # code with a common run directory or Python object is the same
    # A digest also depends on the configuration, so only those with equal keys are comparable.
    fingerprints: dict[Hashable, Fingerprint | None]


@dataclasses.dataclass(eq=False)
class _Version:
    name: str
    is_custom: bool
    label: str
    members: list[_Code] = dataclasses.field(default_factory=list)
    unverified_labels: set[str] = dataclasses.field(default_factory=set)


def _compare_fingerprints(first: Fingerprint | None, second: Fingerprint | None) -> Match:
    if first is None or second is None:
        return Match.UNVERIFIED
    return first.compare(second)


def _compare_with_version(code: _Code, version: _Version) -> Match | None:
    """Return the worst match with a member of `version`, or None if nothing is comparable."""
    matches = set()
    for member in version.members:
        if member.origins & code.origins and member.fingerprints == code.fingerprints:
            return Match.SAME
        for key in code.fingerprints.keys() & member.fingerprints.keys():
            matches.add(_compare_fingerprints(code.fingerprints[key], member.fingerprints[key]))
    worst_first = (Match.DIFFERENT, Match.UNVERIFIED, Match.SAME)
    return next((match for match in worst_first if match in matches), None)


def _find_version(code: _Code, matches: dict[_Version, Match | None]) -> _Version | None:
    """Return a version with the same fingerprint, or else one that the name suffices to select."""
    for version, match in matches.items():
        if match is Match.SAME:
            return version
    for version, match in matches.items():
        # A match of None means that no configuration is in common, so no runs will be pooled.
        is_name_sufficient = match is None or (match is Match.UNVERIFIED and not code.is_custom)
        if is_name_sufficient and (version.name, version.is_custom) == (code.name, code.is_custom):
            return version
    return None


def _assign_version(code: _Code, versions: list[_Version]) -> _Version:
    """Add `code` to its version, which is appended to `versions` if it is new."""
    matches = {version: _compare_with_version(code, version) for version in versions}
    version = _find_version(code, matches)
    if version is None:
        number = 1 + [other.name for other in versions].count(code.name)
        label = code.name if number == 1 else f"{code.name} (version {number})"
        version = _Version(code.name, code.is_custom, label)
        versions.append(version)
    version.members.append(code)
    for other, match in matches.items():
        if code.is_custom and match is Match.UNVERIFIED:
            version.unverified_labels.add(other.label)
            other.unverified_labels.add(version.label)
    return version


def _label_code(codes: Sequence[_Code]) -> list[CodeLabel]:
    versions: list[_Version] = []
    assigned = [_assign_version(code, versions) for code in codes]
    return [CodeLabel(version.label, frozenset(version.unverified_labels)) for version in assigned]


def _get_origin(result: Result) -> Hashable:
    return result.path.resolve() if result.path else id(result)


def _select_variant(fingerprint: Fingerprint | None, variant: int) -> Fingerprint | None:
    return None if fingerprint is None else fingerprint.select_variant(variant)


def _describe_env(result: Result) -> _Code:
    experiment = result.experiment
    registered_name = None if experiment.has_custom_env else experiment.env
    fingerprints: dict[Hashable, Fingerprint | None] = {}
    for variant in range(len(experiment.variants)):
        _, env_params = experiment.resolve_variant(variant)
        key = registered_name, frozenset(env_params.items())
        fingerprints[key] = _select_variant(experiment.env_fingerprint, variant)
    # `rescore` keeps a result's path, but drops its fingerprint if the environment was changed.
    is_replaced = experiment.env_fingerprint is None and experiment.env_object is not None
    origins = {id(result) if is_replaced else _get_origin(result)}
    if experiment.env_object is not None and not is_replaced:  # as in the results of one search
        origins.add(id(experiment.env_object))
    return _Code(experiment.env, experiment.has_custom_env, origins, fingerprints)


def _describe_custom_agent(result: Result, env_label: CodeLabel) -> _Code:
    experiment = result.experiment
    fingerprints: dict[Hashable, Fingerprint | None] = {}
    for variant in range(len(experiment.variants)):
        hyperparameters, env_params = experiment.resolve_variant(variant)
        key = env_label.text, frozenset(hyperparameters.items()), frozenset(env_params.items())
        fingerprints[key] = _select_variant(experiment.agent_fingerprint, variant)
    origins = {_get_origin(result)}
    return _Code(experiment.agent, is_custom=True, origins=origins, fingerprints=fingerprints)


def label_envs(results: Sequence[Result]) -> list[CodeLabel]:
    """Return the label of each result's environment."""
    return _label_code([_describe_env(result) for result in results])


def label_agents(results: Sequence[Result], env_labels: Sequence[CodeLabel]) -> list[CodeLabel]:
    """Return the label of each result's agent. That of a built-in agent is its name."""
    custom_agents = {
        index: _describe_custom_agent(result, env_labels[index])
        for index, result in enumerate(results)
        if result.experiment.has_custom_agent
    }
    custom_labels = dict(zip(custom_agents, _label_code([*custom_agents.values()]), strict=True))
    return [
        custom_labels.get(index, CodeLabel(result.experiment.agent))
        for index, result in enumerate(results)
    ]
