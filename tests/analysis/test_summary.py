import dataclasses
from pathlib import Path

import numpy as np
import pytest
from helpers import make_result

import jaxql


def replace_scores(result, **columns):
    return dataclasses.replace(result, scores=result.scores._replace(**columns))


@pytest.fixture
def result():
    """Four runs without problems. Rewards of at most 10 with gamma 0.9 bound Q by 100."""
    result = make_result([100, 101, 102, 103], gamma=0.9)
    result.metrics["q"] = np.full((4, 4), 99.0)
    return replace_scores(result, reward_range=np.tile([0, 10], (4, 1)))


def test_summary_of_successful_runs_has_no_warnings(result):
    assert jaxql.summary(result).list_warnings() == []


def test_summary_warns_if_greedy_policy_is_worse_than_training(result):
    result = replace_scores(result, final_returns=result.final_returns / 5)
    (warning,) = jaxql.summary(result).list_warnings()
    assert "(20.3) is far worse than the last training episodes (101.5)" in warning


def test_summary_warns_if_greedy_policy_matches_random_policy(result):
    result = replace_scores(result, random_returns=result.final_returns - 0.1)
    (warning,) = jaxql.summary(result).list_warnings(with_env_name=True)
    assert warning == (
        "warning: CartPole-v1: the greedy policy (101.5) is no better than random actions (101.4)"
    )


def test_summary_warns_about_overestimation(result):
    result.metrics["q"][1] = 400
    expected = "in 1 of 4 seeds, Q (400.0) exceeds any possible return (100.0"
    assert expected in str(jaxql.summary(result))


def test_summary_of_sweep_reruns_best_configuration():
    result = make_result([1, 2, 7, 8])
    experiment = result.experiment.replace(seeds=range(2), sweep={"gamma": [0.5, 0.9]})
    summary = jaxql.summary(dataclasses.replace(result, experiment=experiment, path=Path("run")))
    command = "jaxql train --config run/config.toml --gamma 0.9 --seeds 1000:1002"
    assert summary.to_dict()["rerun_best"] == command
    assert command in str(summary)
