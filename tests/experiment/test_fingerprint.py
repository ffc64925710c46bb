"""Code is identified by what it computes, never by its name."""

import json
import types
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from fixture_code import Mine, make_custom_dqn
from gymnax.environments.classic_control import cartpole
from helpers import TINY_DQN, Doors, train_tabular, train_until_interrupted

import jaxql
from jaxql.envs import Grid
from jaxql.experiment.fingerprint import Fingerprint, Match

PRIZE = 1.0


def scale_rewards(step, factor):
    def scaled_step(*args):
        observation, state, reward, *rest = step(*args)
        return observation, state, factor * reward, *rest

    return scaled_step


@pytest.mark.slow
def test_modified_env_is_not_replaced_by_registered_env(monkeypatch):
    class CartPole(cartpole.CartPole):
        step_env = scale_rewards(cartpole.CartPole.step_env, -1)

    assert jaxql.train("dqn", CartPole(), **TINY_DQN, seeds=1, steps=1).final_returns[0] < 0
    grid = Grid()
    grid.step_env = scale_rewards(grid.step_env, 100)
    assert train_tabular(grid).final_returns.tolist() == [700, 700]
    baseline = train_tabular("Grid")
    monkeypatch.setattr(Grid, "step_env", scale_rewards(Grid.step_env, 2))
    assert [group["mean"] for group in jaxql.report(baseline, train_tabular("Grid")).groups] == [
        7,
        14,
    ]


@pytest.mark.slow
def test_edit_between_calls_takes_effect(monkeypatch):
    config, closed_over = types.SimpleNamespace(prize=1.0), [np.ones(1)]

    class Custom(Doors):
        bonus = 1.0

        def prize(self):
            return config.prize * PRIZE * self.bonus * jax.numpy.asarray(closed_over[0])[0]

        def step(self, *args):  # gymnax's is jitted, and cached on the object
            return super().step(*args)

    env = Custom()
    first = train_tabular(env)
    config.prize, Custom.bonus, closed_over[0] = 2.0, 3.0, np.full(1, 5.0)
    monkeypatch.setitem(globals(), "PRIZE", 7.0)
    assert train_tabular(env).final_returns.tolist() == [2100, 2100]
    assert jaxql.evaluate(first, 8).tolist() == first.final_returns.tolist() == [10, 10]


def make_doors(prize, name="Custom"):
    return type(name, (Doors,), {"prize": lambda self: prize})()


@pytest.mark.slow
def test_report_pools_only_identical_code():
    runs = [
        (make_doors(1.0), [0, 1]),
        (make_doors(2.0), [0, 1]),
        (make_doors(1.0, "Renamed"), [2, 3]),
    ]
    report = jaxql.report([train_tabular(env, seeds=seeds) for env, seeds in runs])
    assert [(group["n"], group["mean"]) for group in report.groups] == [(4, 10), (2, 20)]
    assert report.comparisons[0]["verdict"] == "not compared: different env"


def simulate_upgrade(directory, keys=("env_code", "agent_code")):
    file = Path(directory, "run.json")
    data = json.loads(file.read_text())
    for fingerprint in filter(None, (data["experiment"][name] for name in keys)):
        fingerprint.update(toolchain="older", digests=["other"])
    file.write_text(json.dumps(data))


@pytest.mark.parametrize("upgrade", [False, True])
@pytest.mark.slow
def test_resume_rejects_changed_env(upgrade):
    job = {"seeds": 2, "steps": 300_000, "gamma": 0.5, "width": 2, "out": "run"}
    train_until_interrupted("tabular", make_doors(1.0), **job)
    if upgrade:
        simulate_upgrade("run")
    with pytest.raises(jaxql.JaxqlError, match="computes something other"):
        jaxql.resume("run", env=make_doors(100.0))
    assert jaxql.resume("run", env=make_doors(1.0, "Renamed")).final_returns.tolist() == [10, 10]


@pytest.mark.slow
def test_evaluate_warns_about_changed_env(caplog):
    train_tabular(make_doors(1.0), out="run")
    assert jaxql.evaluate("run", 8, env=make_doors(2.0)).tolist() == [20, 20]
    assert "has changed" in caplog.text


@pytest.mark.slow
def test_load_rejects_changed_network():
    def make_agent(activation):
        sizes = {k: v for k, v in TINY_DQN.items() if k not in ("preset", "width", "hidden")}
        return jaxql.DQN(network=nn.Sequential([nn.Dense(4), activation, nn.Dense(2)]), **sizes)

    trained = jaxql.train(make_agent(nn.tanh), "Grid", seeds=1, steps=64, width=1, out="run")
    for _ in ("as saved", "after an upgrade"):
        with pytest.raises(jaxql.JaxqlError, match="computes something other"):
            jaxql.load("run", agent=make_agent(nn.relu))
        loaded = jaxql.load("run", agent=make_agent(lambda x: jax.numpy.tanh(x)))
        np.testing.assert_array_equal(loaded.q_values(1), trained.q_values(1))
        simulate_upgrade("run")


@pytest.mark.slow
def test_env_attribute_may_be_prng_key():
    env = Doors()
    env.key = jax.random.key(3)
    env.prize = lambda: jax.random.randint(env.key, (), 2, 3)
    assert train_tabular(env).final_returns.tolist() == [20, 20]


def test_optimality_accepts_tabular_subclass():
    class Custom(jaxql.Tabular):
        pass

    assert (
        jaxql.optimality(jaxql.train(Custom(), "Grid", seeds=2, steps=3000, width=2))[
            "share_optimal"
        ]
        == 1
    )


@pytest.mark.slow
def test_changed_loss_is_rejected_or_never_pooled(caplog):
    job = {"steps": 16_000, "width": 1, "eval_points": 0}
    for seed, path in enumerate(["first", "second"]):
        train_until_interrupted(make_custom_dqn(), Mine(), seeds=[seed], out=path, **job)
    changed_agent = make_custom_dqn(loss=optax.losses.huber_loss)
    with pytest.raises(jaxql.JaxqlError, match="computes something other"):
        jaxql.resume("second", agent=changed_agent, env=Mine())
    jaxql.resume("first", agent=make_custom_dqn(), env=Mine())
    assert "unverified" not in caplog.text
    for path in ("first", "second"):
        simulate_upgrade(path, keys=["agent_code"])
    jaxql.resume("second", agent=changed_agent, env=Mine())
    assert "the agent DQN is unverified" in caplog.text
    assert [group["n"] for group in jaxql.report("first", "second").groups] == [1, 1]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (Fingerprint(("a",), "old"), Match.SAME),
        (Fingerprint(("a",), "new", is_verifiable=False), Match.UNVERIFIED),
        (Fingerprint(("b",), "new", ((1.0, 0.1),)), Match.DIFFERENT),
        (Fingerprint(("b",), "new", library_versions=(("scipy", "1"),)), Match.DIFFERENT),
        (Fingerprint(("b",), "new", library_versions=(("pygame", "2"),)), Match.UNVERIFIED),
        (Fingerprint(("b",), "old"), Match.UNVERIFIED),
        (Fingerprint(("b",), "old", ((1.15, 0.1),)), Match.UNVERIFIED),
        (Fingerprint(("b",), "old", ((1.25, 0.1),)), Match.DIFFERENT),
    ],
)
def test_only_equal_digests_verify_code(other, expected):
    fingerprint = Fingerprint(("a",), "new", ((1.0, 0.1),), library_versions=(("pygame", "1"),))
    assert fingerprint.compare(other) is other.compare(fingerprint) is expected
