"""Run directories that released versions wrote. They stand for those that users have."""

import json
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from fixture_code import Counting, HostCorridor, Mine, make_custom_dqn
from helpers import ROOT, Doors, assert_results_equal

import jaxql
from jaxql.envs import Grid


def copy_fixture(name):
    return Path(shutil.copytree(ROOT / "tests/fixtures" / name, "old"))


@pytest.fixture
def format_1_path():
    return copy_fixture("format-1")


def test_format_1_opens(format_1_path, cli):
    result = jaxql.load(format_1_path / "tabular")
    assert result.settings[2] == {"gamma": 0.9} and result.final_returns.tolist() == [7] * 4
    assert result.q_values(3, run=2)[1] == pytest.approx(9.990234)
    assert result.episode_returns.shape == (4, 10)
    saved, expected = (
        jaxql.load(format_1_path / "dqn"),
        json.loads((format_1_path / "q.json").read_text()),
    )
    np.testing.assert_allclose(saved.q_values([0.1, 0.2, 0.03, 0.4], run=1), expected, rtol=1e-4)
    assert [g["n"] for g in cli("report", format_1_path / "dqn", "--json")["groups"]] == [5]


@pytest.mark.slow
def test_format_1_resumes(format_1_path):
    saved_returns = np.load(format_1_path / "unfinished/batch-000000.npz")["final_returns"]
    checkpoint = dict(np.load(min((format_1_path / "unfinished").glob("checkpoint-*"))))
    result, point_count = (
        jaxql.resume(format_1_path / "unfinished"),
        checkpoint["rounds_done"] // 10,
    )
    assert result.env_steps == 32_000 and point_count > 0
    np.testing.assert_array_equal(result.final_returns[:2], saved_returns)
    saved_values = checkpoint["log/returns"].T[:, :point_count]
    np.testing.assert_array_equal(
        result.log.returns[checkpoint["runs"], :point_count], saved_values
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("run.json", lambda data: data.replace(b'"format": 1', b'"format": 99'), "format 99"),
        ("run.json", lambda data: data[:50], "run.json is corrupt"),
        ("results.npz", lambda data: data[:200] + b"xx" + data[202:], "results.npz is corrupt"),
        ("parameters.npz", None, "parameters.npz is missing"),
    ],
)
def test_corrupt_file_is_reported(format_1_path, name, change, message):
    file = format_1_path / "dqn" / name
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    with pytest.raises(jaxql.JaxqlError, match=message):
        jaxql.load(file.parent)


def test_opening_directory_executes_no_code(format_1_path, cli):
    Path("theirs.py").write_text("open('ran', 'w').close()")
    for name in ("run.json", "config.toml"):
        file = format_1_path / "dqn" / name
        file.write_text(file.read_text().replace("CartPole-v1", "theirs:make"))
    cli("evaluate", format_1_path / "dqn", status=2)
    assert "if you trust it" in cli("train", "--config", format_1_path / "dqn", status=2)
    np.savez(format_1_path / "dqn/results.npz", seeds=np.array([print], object))
    assert "corrupt" in cli("report", format_1_path / "dqn", status=2)
    assert not Path("ran").exists()


def test_format_2_opens_and_resumes():
    directory = copy_fixture("format-2")
    saved, expected = (
        jaxql.load(directory / "finished"),
        json.loads((directory / "q.json").read_text()),
    )
    np.testing.assert_allclose(saved.q_values([0.1, 0.2, 0.03, 0.4], run=1), expected, rtol=1e-4)
    assert saved.eval_steps[0, -1] == 640 and np.isfinite(saved.metrics["loss"]).all()
    checkpoint = np.load(min((directory / "unfinished").glob("checkpoint-*")))
    result, point_count = jaxql.resume(directory / "unfinished"), checkpoint["rounds_done"] // 10
    assert result.env_steps == 32_000 and point_count > 0
    saved_values = checkpoint["metrics/loss"][:, :point_count]
    np.testing.assert_array_equal(
        result.metrics["loss"][checkpoint["runs"], :point_count], saved_values
    )


@pytest.mark.slow
def test_format_1_opens_and_resumes_with_custom_objects():
    directory = copy_fixture("format-1-objects")
    expected = json.loads((directory / "q.json").read_text())
    network = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(3)])
    agent = jaxql.DQN(network=network, buffer_size=256, prioritized=True)
    actual = jaxql.load("old/finished", agent=agent, env=Doors()).q_values([0, 1, 2])
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    with pytest.raises(jaxql.JaxqlError, match="computes something other"):
        jaxql.load("old/finished", agent=agent, env=Grid())
    assert jaxql.resume("old/unfinished", env=Doors()).final_returns.tolist() == [5, 5, 10, 10]


def test_format_1_opens_with_subclass_of_builtin_env(caplog):
    path = copy_fixture("format-1-custom/grid-subclass")
    result = jaxql.load(path, env=Mine(length=6))
    assert result.policy()(np.arange(5)).tolist() == [1] * 5 and "unverified" in caplog.text
    with pytest.raises(jaxql.JaxqlError, match="computes something other"):
        jaxql.load(path, env=Mine(length=7))


@pytest.mark.parametrize("file_format", [1, 2])
def test_custom_agent_resumes_from_its_checkpoint(file_format):
    path = copy_fixture(f"format-{file_format}-custom/custom-agent")
    (checkpoint_path,) = path.glob("checkpoint-*")
    arrays = dict(np.load(checkpoint_path))
    arrays["state/params"] += 7  # proves that the run is not trained again from its start
    np.savez(checkpoint_path, **arrays)
    result = jaxql.resume(path, agent=Counting(increment=0.5), env=Mine())
    assert result.env_steps == 2000 and result.log.episodes.sum(axis=1).tolist() == [500, 500]
    np.testing.assert_array_equal(result.parameters[0]["table"], 0.5 * 2000 + 7)


@pytest.mark.slow
def test_format_2_custom_network_resumes():
    path = copy_fixture("format-2-custom/custom-network")
    with pytest.raises(jaxql.JaxqlError, match="computes something other"):
        jaxql.resume(path, agent=make_custom_dqn(activation=nn.relu), env=Mine())
    actual = jaxql.resume(path, agent=make_custom_dqn(), env=Mine())
    expected = jaxql.train(make_custom_dqn(), Mine(), seeds=2, width=2, steps=6400)
    assert actual.final_returns.tolist() == expected.final_returns.tolist() == [14, 14]
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, atol=0.05),
        actual.q_values(np.arange(4)),
        expected.q_values(np.arange(4)),
    )


@pytest.mark.slow
def test_format_2_host_table_resumes_without_grad_norm():
    path = copy_fixture("format-2-custom/host-table")
    expected = jaxql.train(config=path, env=HostCorridor)
    actual = jaxql.resume(path, env=HostCorridor)
    assert_results_equal(actual, expected)
    assert actual.metrics.keys() == {"episode_length", "loss", "q", "td_error"}
    for name, values in expected.metrics.items():
        np.testing.assert_allclose(actual.metrics[name], values, rtol=1e-4, atol=1e-9)
