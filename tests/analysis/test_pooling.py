import dataclasses
import json
from pathlib import Path

import optax
import pytest
from helpers import ROOT, TINY_DQN, Doors, make_result

import jaxql
from jaxql.experiment.fingerprint import Fingerprint, Match

FORMAT_1_DIRECTORY = ROOT / "tests/fixtures/format-1-objects/finished"
UNVERIFIED_NOTE = (
    "could not be verified (another jaxql or library version, or code that cannot be traced)"
)
UNVERIFIED_VERDICT = "not compared: the environment's code could not be verified"

ORIGINAL = Fingerprint(("original",), toolchain="current")
EDITED = Fingerprint(("edited",), toolchain="current")
OTHER_TOOLCHAIN = Fingerprint(("other",), toolchain="older")
UNTRACEABLE = ORIGINAL._replace(is_verifiable=False)
UNVERIFIED_PAIRS = [
    pytest.param(ORIGINAL, OTHER_TOOLCHAIN, id="other_toolchain"),
    pytest.param(UNTRACEABLE, UNTRACEABLE, id="untraceable"),
    pytest.param(ORIGINAL, None, id="one_missing"),
    pytest.param(None, None, id="both_missing"),
]


def replace_experiment(result, **overrides):
    return dataclasses.replace(result, experiment=result.experiment.replace(**overrides))


def make_custom_env_result(fingerprint, first_seed=0, **hyperparameters):
    result = make_result([1, 2], first_seed=first_seed, env="Custom", **hyperparameters)
    return replace_experiment(result, has_custom_env=True, env_fingerprint=fingerprint)


def make_custom_agent_result(fingerprint, first_seed=0):
    result = make_result([1, 2], first_seed=first_seed)
    return replace_experiment(
        result, agent="Custom", has_custom_agent=True, agent_fingerprint=fingerprint
    )


def make_registered_env_result(fingerprint, first_seed=0):
    result = make_result([1, 2], first_seed=first_seed)
    return replace_experiment(result, env_fingerprint=fingerprint)


def convert_to_sweep(result, **sweep):
    """Reinterpret the two seeds of `result` as two variants with one seed each."""
    return replace_experiment(result, seeds=range(1), sweep=sweep)


def get_seed_counts(report):
    return [group["n"] for group in report.groups]


def count_unverified_notes(report):
    return sum(UNVERIFIED_NOTE in line for line in report.format().splitlines())


for_custom_code = pytest.mark.parametrize(
    "make_custom_result", [make_custom_env_result, make_custom_agent_result]
)


def test_equal_configurations_are_pooled_without_repeated_seeds():
    (group,) = jaxql.report(make_result([1, 2]), make_result([2, 6], first_seed=1)).groups
    assert (group["n"], group["mean"], group["repeated_seeds"]) == (3, 3, 1)


@for_custom_code
@pytest.mark.parametrize(("fingerprint", "seed_counts"), [(ORIGINAL, [4]), (EDITED, [2, 2])])
def test_verified_code_is_pooled_only_if_same(make_custom_result, fingerprint, seed_counts):
    report = jaxql.report(make_custom_result(ORIGINAL), make_custom_result(fingerprint, 2))
    assert get_seed_counts(report) == seed_counts
    assert count_unverified_notes(report) == 0
    assert "unverified_code" not in json.loads(report.format("json"))


@for_custom_code
@pytest.mark.parametrize(("first", "second"), UNVERIFIED_PAIRS)
def test_unverified_code_is_not_pooled(make_custom_result, first, second):
    report = jaxql.report(make_custom_result(first), make_custom_result(second, 2))
    assert get_seed_counts(report) == [2, 2]
    assert count_unverified_notes(report) == 1
    assert json.loads(report.format("json"))["unverified_code"] == ["Custom", "Custom (version 2)"]


@for_custom_code
def test_unverified_result_does_not_separate_verified_ones(make_custom_result):
    fingerprints = OTHER_TOOLCHAIN, ORIGINAL, None, ORIGINAL
    report = jaxql.report([make_custom_result(x, 2 * i) for i, x in enumerate(fingerprints)])
    assert get_seed_counts(report) == [2, 4, 2]
    assert count_unverified_notes(report) == 1


@pytest.mark.parametrize(("first", "second"), UNVERIFIED_PAIRS)
def test_unverified_envs_are_not_compared(first, second):
    results = make_custom_env_result(first, gamma=0.5), make_custom_env_result(second, gamma=0.9)
    (comparison,) = jaxql.report(results).comparisons
    assert comparison["verdict"] == UNVERIFIED_VERDICT
    assert "difference" not in comparison


def test_unverified_agents_are_compared():
    results = make_custom_agent_result(ORIGINAL), make_custom_agent_result(OTHER_TOOLCHAIN)
    assert jaxql.report(results).comparisons[0]["difference"] == 0


@for_custom_code
@pytest.mark.parametrize("fingerprint", [UNTRACEABLE, None])
def test_repeated_source_is_same_code(make_custom_result, fingerprint):
    result = make_custom_result(fingerprint)
    loaded_twice = [
        dataclasses.replace(result, path=path) for path in (Path("a"), Path.cwd() / "a")
    ]
    for results in ([result, result], loaded_twice):
        report = jaxql.report(results)
        assert [(group["n"], group["repeated_seeds"]) for group in report.groups] == [(2, 2)]
        assert count_unverified_notes(report) == 0


@for_custom_code
def test_overwritten_run_directory_is_not_same_code(make_custom_result):
    results = make_custom_result(ORIGINAL), make_custom_result(EDITED, 2)
    report = jaxql.report([dataclasses.replace(result, path=Path("run")) for result in results])
    assert get_seed_counts(report) == [2, 2]


@for_custom_code
@pytest.mark.parametrize("fingerprint", [UNTRACEABLE, None])
def test_variants_of_one_result_are_same_code(make_custom_result, fingerprint):
    report = jaxql.report(convert_to_sweep(make_custom_result(fingerprint), gamma=[0.5, 0.9]))
    assert [group["name"] for group in report.groups] == ["gamma=0.5", "gamma=0.9"]
    assert report.comparisons[0]["difference"] == 1
    assert count_unverified_notes(report) == 0


def test_variants_share_version_when_only_one_overlaps_other_result():
    single = replace_experiment(make_custom_env_result(ORIGINAL), env_params={"size": 2})
    sweep = convert_to_sweep(make_custom_env_result(OTHER_TOOLCHAIN), **{"env.size": [1, 2]})
    envs = [group["env"] for group in jaxql.report(single, sweep).groups]
    assert envs == ["Custom", "Custom (version 2)", "Custom (version 2)"]


@pytest.mark.parametrize(("first", "second"), [(ORIGINAL, ORIGINAL), *UNVERIFIED_PAIRS])
def test_registered_env_is_pooled_by_name(first, second):
    report = jaxql.report(make_registered_env_result(first), make_registered_env_result(second, 2))
    assert get_seed_counts(report) == [4]
    assert count_unverified_notes(report) == 0


def test_registered_env_is_separated_if_different():
    fingerprints = None, ORIGINAL, EDITED
    report = jaxql.report(
        [make_registered_env_result(x, 2 * i) for i, x in enumerate(fingerprints)]
    )
    assert get_seed_counts(report) == [4, 2]
    assert report.comparisons[0]["verdict"] == "not compared: different env"
    assert count_unverified_notes(report) == 0


def test_custom_env_differs_from_registered_env_of_same_name():
    custom = replace_experiment(make_custom_env_result(ORIGINAL), env="CartPole-v1")
    report = jaxql.report(make_result([1, 2]), custom)
    assert report.comparisons[0]["verdict"] == "not compared: different env"


def test_format_1_directory_is_pooled_only_with_itself():
    assert get_seed_counts(jaxql.report(FORMAT_1_DIRECTORY, FORMAT_1_DIRECTORY)) == [1]
    copy = FORMAT_1_DIRECTORY.copy(Path("copy"))
    report = jaxql.report(FORMAT_1_DIRECTORY, copy)
    assert get_seed_counts(report) == [1, 1]
    assert report.comparisons[0]["verdict"] == UNVERIFIED_VERDICT
    assert count_unverified_notes(report) == 1


@pytest.mark.slow
def test_rescoring_on_other_envs_is_not_pooled():
    def make_env(prize):
        return type("Custom", (Doors,), {"prize": lambda self: prize})()

    jaxql.train("tabular", make_env(1.0), seeds=1, steps=3000, gamma=0.5, out="run")
    results = [jaxql.rescore("run", 8, env=make_env(prize)) for prize in (2.0, 3.0)]
    assert [group["mean"] for group in jaxql.report(results).groups] == [20, 30]


def compute_max_target(reward, discount, next_q):
    return reward + discount * next_q.max(axis=-1)


def compute_mean_target(reward, discount, next_q):
    return reward + discount * next_q.mean(axis=-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "original", "edited"),
    [
        ("loss", optax.losses.log_cosh, optax.losses.l2_loss),
        ("target", compute_max_target, compute_mean_target),
        ("optimizer", optax.rmsprop, optax.sgd),
    ],
)
def test_changed_function_under_other_toolchain_is_not_pooled(field, original, edited):
    def train(function, seed):
        sizes = {name: x for name, x in TINY_DQN.items() if name not in ("preset", "width")}
        agent = jaxql.DQN(**sizes | {"n_step": 1, field: function})
        return jaxql.train(agent, "Grid", seeds=[seed], steps=64, width=1, out=f"run-{seed}")

    old_result, new_result = train(original, seed=0), train(edited, seed=1)
    old_fingerprint = old_result.experiment.agent_fingerprint._replace(toolchain="older")
    # The probe evaluates only the network, so it cannot detect a change to these functions.
    assert old_fingerprint.compare(new_result.experiment.agent_fingerprint) is Match.UNVERIFIED
    old_result = replace_experiment(old_result, agent_fingerprint=old_fingerprint)
    report = jaxql.report(old_result, new_result)
    assert get_seed_counts(report) == [1, 1]
    assert count_unverified_notes(report) == 1


def test_unverified_envs_are_compared_with_unlike_or_a_shared_object():
    untraceable = ORIGINAL._replace(is_verifiable=False)
    results = [make_custom_env_result(untraceable, first_seed) for first_seed in (0, 2)]
    assert jaxql.report(results).comparisons[0]["verdict"] == UNVERIFIED_VERDICT
    assert jaxql.report(results, unlike=True).comparisons[0]["difference"] == 0
    env_object = object()
    results = [
        replace_experiment(result, env_object=env_object, settings={"gamma": gamma})
        for result, gamma in zip(results, (0.5, 0.9), strict=True)
    ]
    assert jaxql.report(results).comparisons[0]["difference"] == 0
