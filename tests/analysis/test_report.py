import csv
import dataclasses
import json

import numpy as np
import pytest
from helpers import make_result

import jaxql
from jaxql.analysis.naming import rank_groups
from jaxql.analysis.pooling import pool_runs


def replace_experiment(result, **overrides):
    return dataclasses.replace(result, experiment=result.experiment.replace(**overrides))


def get_verdicts(*results, **options):
    return [comparison["verdict"] for comparison in jaxql.report(*results, **options).comparisons]


def test_report_shows_failures_that_iqm_trims():
    report = jaxql.report(make_result([500] * 24 + [20] * 7 + [9]))
    (group,) = report.groups
    assert (group["iqm"], group["solved"], group["worst_seed"]) == (500, 24, 31)
    assert group["auc"] == pytest.approx(0.625 * group["mean"])
    assert "24/32" in report.format()
    assert "9 (31)" in report.format()


def test_diverged_run_gets_worst_score():
    (group,) = jaxql.report(make_result([500, 500, 100], diverged=[0])).groups
    assert (group["solved"], group["worst_seed"], group["mean"]) == (1, 0, pytest.approx(700 / 3))


@pytest.mark.parametrize("diverged_count", [32, 29])
def test_mostly_diverged_group_is_never_better(diverged_count):
    stable = make_result([-200] * 31 + [-201], learning_rate=1)
    scores = [-200] * diverged_count + [9] * (32 - diverged_count)
    unstable = make_result(scores, diverged=range(diverged_count), learning_rate=2)
    assert get_verdicts(stable, unstable) != ["better"]
    assert get_verdicts(unstable, stable) != ["worse"]
    assert rank_groups(pool_runs([unstable, stable]))[0].name == "learning_rate=1"
    high_variance = make_result(np.linspace(-900, -200, 32), learning_rate=1)
    assert jaxql.report(high_variance, unstable).groups[1]["worst"] == -900


@pytest.mark.parametrize("scores", [[500], [500] * 8])
def test_zero_variance_is_inconclusive(scores):
    report = jaxql.report(make_result(scores), make_result(scores, gamma=0.5))
    assert json.loads(report.format("json"))["groups"][0]["iqm_ci"] == [500, 500]
    assert report.comparisons[0]["verdict"] == "inconclusive"
    assert "nan" not in report.format()


def test_equal_scores_have_solved_interval_only():
    result = make_result([500] * 32)
    report, summary_text = jaxql.report(result), str(jaxql.summary(result))
    assert report.groups[0]["solved_ci"] == pytest.approx((0.025 ** (1 / 32), 1))
    assert "all 32 seeds scored 500.0" in summary_text
    assert "89.1% to 100%" in summary_text
    assert "500.0, 500.0" not in summary_text + report.format()


@pytest.mark.parametrize(
    ("env_params", "solved_count"), [({"x_threshold": 1e9}, None), ({"length": 0.5}, 1)]
)
def test_solved_threshold_needs_default_env_params(env_params, solved_count):
    result = replace_experiment(make_result([500]), env_params=env_params)
    assert jaxql.report(result).groups[0]["solved"] == solved_count


def test_verdicts_follow_mean_differences():
    noise = np.random.default_rng(0).normal(size=(4, 32))
    shifts = 0, 2, -2, 0.01
    results = [make_result(x + shift, tau=shift) for x, shift in zip(noise, shifts, strict=True)]
    comparisons = jaxql.report(results).comparisons
    assert [row["verdict"] for row in comparisons] == ["better", "worse", "inconclusive"]
    assert comparisons[0]["difference"] == pytest.approx(2 + noise[1].mean() - noise[0].mean())
    assert get_verdicts(results, baseline="tau=2") == ["worse"] * 3


@pytest.mark.parametrize(
    ("baseline_count", "seed_count", "verdict"),
    [(3, 3, "inconclusive"), (2, 4, "inconclusive"), (4, 4, "better"), (3, 6, "better")],
)
def test_report_notes_too_few_seeds(baseline_count, seed_count, verdict):
    baseline = make_result(1e-3 * np.arange(baseline_count), gamma=0.1)
    report = jaxql.report(baseline, make_result(100 + 1e-3 * np.arange(seed_count), gamma=0.2))
    (comparison,) = report.comparisons
    assert comparison["p"] == pytest.approx(comparison["p_least"])
    assert comparison["verdict"] == verdict
    assert ("so few seeds" in str(report)) == (verdict == "inconclusive")


def test_different_budgets_need_unlike():
    results = make_result([1, 2]), make_result([3, 4], steps=9)
    assert get_verdicts(*results) == ["not compared: different budget"]
    assert jaxql.report(*results, unlike=True).comparisons[0]["difference"] == 2


def test_different_agents_are_compared_across_budgets():
    pqn_result = replace_experiment(make_result([5, 6, 7], steps=900), agent="pqn")
    report = jaxql.report(make_result([1, 2, 3]), pqn_result)
    assert report.comparisons[0]["difference"] == 4
    assert "900 steps for agent=pqn" in report.format()


def test_different_envs_are_never_compared():
    results = [make_result([1, 2], env=env) for env in ("CartPole-v1", "Acrobot-v1")]
    assert get_verdicts(results, unlike=True) == ["not compared: different env"]


def test_formats_escape_user_text():
    report = jaxql.report([make_result([1, 2], **{"=cmd": text}) for text in ("a|<b>", "$x^$")])
    first_row, _ = csv.DictReader(report.format("csv").splitlines())
    assert first_row["name"] == "'=cmd=a|<b>"
    assert r"a\|\<b\>" in report.format("markdown")
    assert r"=cmd=\$x\textasciicircum{}\$ & 2 &" in report.format("latex")


def test_mean_of_largest_float32_returns_is_finite():
    report = jaxql.report(make_result(np.float32([3e38, -3e38, 3e38])))
    assert json.loads(report.format("json"))["groups"][0]["mean"] == pytest.approx(1e38)
