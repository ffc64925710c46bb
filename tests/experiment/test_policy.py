"""Using a result: its policy, evaluation in another environment, and warm starts."""

import jax
import numpy as np
import pytest
from helpers import ROOT, TINY_DQN, assert_results_equal, train_tabular

import jaxql

FORMAT_1 = ROOT / "tests/fixtures/format-1"


def test_policy_accepts_batches_and_jax_transformations():
    result = jaxql.load(FORMAT_1 / "dqn")
    policy, observations = result.policy(3), np.random.default_rng(0).normal(size=(2, 8, 4))
    expected = [[result.q_values(x, 3).argmax() for x in row] for row in observations]
    assert len(np.unique(expected)) == 2 and type(policy(observations[0, 0])) is int
    for function in (policy, jax.jit(policy), jax.vmap(jax.vmap(policy))):
        assert function(observations).tolist() == expected
    assert policy(observations[0], mask=[[0, 1]] * 8).tolist() == [1] * 8
    with pytest.raises(jaxql.JaxqlError, match=r"shape \(4,\), not \(8, 3\)"):
        policy(observations[0, :, :3])


def test_evaluate_accepts_other_env_params(cli):
    train_tabular("Grid", out="run")
    report = cli("evaluate", "run", "--env-params", "goal_reward=50", "--json")
    assert (report["groups"][0]["mean"], report["env_params"]) == (47, {"goal_reward": 50})
    assert "has shape (2, 1, 5, 2), but the agent expects (2, 1, 9, 2)" in cli(
        "evaluate", "run", "--env-params", "length=9", status=2
    )


def test_warm_start_uses_parameters_of_same_seed(cli):
    old = jaxql.load(FORMAT_1 / "tabular")
    options = "--learning-rate", 1e-9, "--gamma", 0.9, "--seeds", "1:2", "--out", "new"
    cli("train", "--from", FORMAT_1 / "tabular", "--env-params", "goal_reward=20", *options)
    new = jaxql.load("new")
    np.testing.assert_allclose(
        new.parameters[0]["table"], old.parameters[1]["table"][1:], atol=1e-6
    )
    assert new.final_returns.tolist() == [17]
    assert_results_equal(jaxql.train(config="new"), new)


@pytest.mark.slow
def test_short_warm_start_keeps_solved_policy():
    solved = jaxql.train("dqn", "CartPole-v1", seeds=range(1000, 1004))
    continued = jaxql.train(start=solved, steps=5000)
    assert (
        continued.eval_returns >= 475
    ).all() and continued.log.episodes.sum() < 64  # random: 900
    assert (continued.parameters[0]["dense0_weight"] != solved.parameters[0]["dense0_weight"]).any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hidden": (9,)}, "but the agent expects"),
        ({"reward_scale": 1}, "reward_scale must stay 0.1"),
        ({"seeds": [7]}, "no seed 7"),
        ({"agent": "pqn"}, "agent was dqn"),
    ],
)
def test_warm_start_rejects_incompatible_change(overrides, message):
    with pytest.raises(jaxql.JaxqlError, match=message):
        jaxql.train(start=FORMAT_1 / "dqn", **overrides)


@pytest.mark.slow
def test_format_1_config_repeats_its_training():
    old, new = jaxql.load(FORMAT_1 / "dqn"), jaxql.train(config=FORMAT_1 / "dqn")
    for name, saved in old.parameters[0].items():
        np.testing.assert_allclose(new.parameters[0][name], saved, atol=1e-4)
    assert new.parameters[0].keys() == old.parameters[0].keys()
    assert (
        jaxql.train("dqn", "CartPole-v1", **TINY_DQN, seeds=1, steps=1).parameters[0].keys()
        > old.parameters[0].keys()
    )
