import csv
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from helpers import make_result

import jaxql
from jaxql.analysis import aggregate

STUDY_CONFIG = """
agent = "tabular"
env = ["Grid", "Coins"]
seeds = 4
steps = 3000
width = 2

[variants.full]

[variants."=no_future & more"]
gamma = 0
"""


def test_aggregate_matches_independent_computation():
    reference = {"A": (0, 500), "B": (-500, -80), "C": (1, 2)}
    baseline_scores, scores = np.random.default_rng(0).normal([[[0.5]], [[0.7]]], 0.3, (2, 3, 10))
    results = [
        make_result(low + (high - low) * env_scores, env=env, tau=tau)
        for tau, method_scores in enumerate([baseline_scores, scores])
        for env_scores, (env, (low, high)) in zip(method_scores, reference.items(), strict=True)
    ]
    rows = jaxql.report(results, reference=reference).aggregate
    assert [row["name"] for row in rows] == ["tau=0", "tau=1"]
    for row, method_scores in zip(rows, [baseline_scores, scores], strict=True):
        assert row["iqm"] == pytest.approx(scipy.stats.trim_mean(method_scores, 0.25, axis=None))
        assert row["optimality_gap"] == pytest.approx(1 - method_scores.clip(max=1).mean())
    is_improvement = scores[:, :, None] > baseline_scores[:, None, :]
    assert rows[1]["probability_of_improvement"] == pytest.approx(is_improvement.mean())

    ax = jaxql.plots.profiles(results, reference=reference, out="profiles.png")
    thresholds, fractions = ax.lines[1].get_data()
    expected = (scores.reshape(-1, 1) > thresholds).mean(axis=0)
    np.testing.assert_allclose(fractions, expected, atol=1e-9)


def test_iqm_weights_environments_equally():
    four_seeds, two_seeds = np.array([0.0, 1, 2, 9]), np.array([3.0, 5])
    expected = scipy.stats.trim_mean([*four_seeds, *two_seeds, *two_seeds], 0.25)
    assert aggregate.compute_iqm([four_seeds, two_seeds]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("bounds", "message"), [("1", "two returns .* not '1'"), ((2, 1), r"lower .* not \(2, 1\)")]
)
def test_invalid_reference_is_rejected(bounds, message):
    results = [make_result([1, 2], env=env) for env in "AB"]
    with pytest.raises(jaxql.JaxqlError, match=message):
        jaxql.report(results, reference={"A": bounds})


@pytest.mark.slow
@pytest.mark.parametrize("statistic", [aggregate.compute_iqm, aggregate.compute_optimality_gap])
def test_bootstrap_coverage_is_near_95_percent(statistic):
    rng, env_means = np.random.default_rng(0), np.array([[0.3], [0.6], [0.9]])

    def sample_scores(seed_count):
        return list(rng.normal(env_means, 0.2, (3, seed_count)))

    true_value = statistic(sample_scores(200_000))
    lows, highs = np.transpose(
        [aggregate.compute_bootstrap_bounds(statistic, sample_scores(5), 400) for _ in range(150)]
    )
    assert 0.91 <= ((lows < true_value) & (true_value < highs)).mean() < 1


@pytest.mark.slow
def test_study_with_named_variants_resumes_and_aggregates(cli):
    Path("study.toml").write_text(STUDY_CONFIG)
    rank_flags = "--distributed", "--num-processes", 2, "--process-id", 0
    output = cli("train", "--config", "study.toml", "--out", "study", *rank_flags, "--json")
    assert output == {"finished": False}
    assert len(cli("resume", "study", "--json")["runs"]) == 16

    report = cli("report", "study", "--json")
    assert [row["name"] for row in report["aggregate"]] == ["full", "=no_future & more"]
    assert report["reference"]["Coins"][1] == 16
    assert report["aggregate"][0]["iqm_ci"] == [1, 1]
    assert r"=no\_future \& more & 8 &" in cli("report", "study", "--format", "latex")

    *_, last_row = csv.DictReader(Path("study/Grid/evaluations.csv").read_text().splitlines())
    assert last_row["variant"] == "'=no_future & more"
    assert (last_row["seed"], last_row["env_steps"]) == ("3", "3000")
    assert float(last_row["greedy_return"]) == jaxql.load("study")[0].final_returns[-1]
