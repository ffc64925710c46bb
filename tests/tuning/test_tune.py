"""`tune` from end to end: validation, the search directory and resuming."""

import csv
import json
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import Doors

import jaxql
from jaxql.errors import Interrupted
from jaxql.storage import searches
from jaxql.storage.searches import Choices, Range


def interrupt_before_saving_stage(monkeypatch, stage_index):
    """Simulate a SIGKILL after the stage `stage_index` has trained, but before it is saved."""
    add_stage = searches.add_stage

    def add_stage_or_interrupt(path, stage):
        if len(searches.read_stages(path)) == stage_index:
            raise Interrupted("killed", signal.SIGKILL)
        add_stage(path, stage)

    monkeypatch.setattr(searches, "add_stage", add_stage_or_interrupt)


@pytest.mark.parametrize(
    "envs", [["Grid"], pytest.param(["Grid", "Coins"], marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_search_is_reproducible_and_resumable(cli, monkeypatch, envs):
    budget = 16 * len(envs)
    command = ["tune", "tabular", "--env", *envs, "--budget", budget, "--steps", 300]
    command += ["--seeds", 2, "--width", 2, "--gamma", 0.9]
    command += ["--space", "learning_rate=1e-3:1:log", "initial_value=-50,0"]
    expected = cli(*command, "--out", "complete", "--json")
    assert expected["best"]["initial_value"] == 0
    assert 14 * len(envs) <= expected["runs_trained"] <= budget
    assert [run["seed"] for run in expected["runs"]] == [1000, 1001] * len(envs)
    trials_csv = Path("complete/trials.csv").read_text()
    seed_counts = [int(row["seeds"]) for row in csv.DictReader(trials_csv.splitlines())]
    assert len(envs) * sum(seed_counts) == expected["runs_trained"]
    assert Path("complete/sensitivity.png").exists()

    retrained = cli("train", "--config", "complete/config.toml", "--json")
    # `train` includes "env" in each run only if there are several.
    assert [{"env": envs[0]} | run for run in retrained["runs"]] == expected["runs"]

    with monkeypatch.context() as patch:
        interrupt_before_saving_stage(patch, stage_index=1)
        cli(*command, "--out", "interrupted", status=137)
    assert cli("resume", "interrupted", "--json")["runs"] == expected["runs"]
    assert Path("interrupted/trials.csv").read_text() == trials_csv


@pytest.mark.slow
def test_resume_search_requires_custom_env(monkeypatch):
    options = {"budget": 8, "seeds": 2, "steps": 3000, "width": 2, "space": {"gamma": "0.1:0.5"}}
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        interrupt_before_saving_stage(patch, stage_index=0)
        jaxql.tune("tabular", Doors(), **options, out="run")
    with pytest.raises(jaxql.JaxqlError, match="pass it again"):
        jaxql.resume("run")
    with pytest.raises(jaxql.JaxqlError, match="supports neither tensorboard"):
        jaxql.resume("run", env=Doors(), tensorboard="logs")
    assert jaxql.resume("run", env=Doors()).result.final_returns.tolist() == [10, 10]


@pytest.mark.slow
def test_resume_search_accepts_custom_agent_after_upgrade():
    class CustomTabular(jaxql.Tabular):
        pass

    options = {"budget": 8, "seeds": 2, "steps": 300, "width": 2, "space": {"gamma": "0.1:0.5"}}
    expected = jaxql.tune(CustomTabular(), "Grid", **options, out="run")
    manifest_path = Path("run/winner/run.json")
    manifest = json.loads(manifest_path.read_text())
    manifest["experiment"]["agent_code"]["toolchain"] = "older version"
    manifest_path.write_text(json.dumps(manifest))
    actual = jaxql.resume("run", agent=CustomTabular())
    assert actual.trials == expected.trials
    assert actual.result.to_records() == expected.result.to_records()


def test_search_file_keeps_format_2_keys():
    space = {"gamma": {"low": 0.5, "high": 1.0, "log": False}, "hidden": {"choices": [[8], [8, 8]]}}
    stage_entries = {
        "trials": [{"gamma": 0.5, "hidden": [8]}, {"gamma": 0.75, "hidden": [8, 8]}],
        "envs": [{"scores": [[1.5, 2.0], [None, None]], "random": -1.0, "runs": 2}],
    }
    document = {"format": 2, "experiments": [], "space": space, "budget": 8, "seed": 3}
    document["stages"] = [stage_entries]
    Path("search.json").write_text(json.dumps(document))

    search, (stage,) = searches.read_search(Path()), searches.read_stages(Path())
    assert search.space == {"gamma": Range(0.5, 1.0, False), "hidden": Choices(((8,), (8, 8)))}
    assert stage.trials[1] == {"gamma": 0.75, "hidden": (8, 8)}
    np.testing.assert_array_equal(stage.env_scores[0].scores, [[1.5, 2], [np.nan, np.nan]])

    searches.create_search(Path("copy"), search)
    searches.add_stage(Path("copy"), stage)
    assert json.loads(Path("copy/search.json").read_text()) == document


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--space gamma=0.9", "must be low:high"),
        ("--space gamma=1:0.5", "the lower first"),
        ("--space gamma=0.5:2", "gamma must be from 0 to 1"),
        ("--space epsilon=0:1:log", "above 0"),
        ("--space priority_alpha=0:1", "no effect"),
        ("--space gamma=0:1 --gamma 1", "both set and tuned"),
        ("--budget 3", "budget must be from 8"),
    ],
)
def test_tune_rejects_invalid_input_without_writing(cli, arguments, message):
    assert message in cli("tune", "dqn", "--env", "Grid", *arguments.split(), status=2)
    assert not Path("runs").exists()
