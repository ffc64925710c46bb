"""Argument parsing, validation and output of the commands."""

import json
import os
import shlex
import subprocess
import sys

import jax
import matplotlib
import pytest
from helpers import ROOT, TINY_DQN, format_flags

import jaxql

TRAIN_CARTPOLE = "train", "dqn", "--env", "CartPole-v1"
TRAIN_GRID = "train", "tabular", "--env", "Grid", "--seeds", 2, "--width", 2, "--steps", 300


@pytest.mark.slow
def test_cartpole_script_prints_one_json_document():
    flags = *format_flags(TINY_DQN), "--seeds", "100:103", "--steps", "1e3", "--json"
    command = [sys.executable, ROOT / "scripts/train_cartpole.py", *flags]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    document = json.loads(process.stdout)
    seconds = document["seconds"]
    assert (document["env_steps"], document["updates"]) == (1024, 64)
    assert seconds["total"] > seconds["compile"] + seconds["train"]
    assert document["runs"] == jaxql.load(document["folder"]).to_records()
    assert [run["seed"] for run in document["runs"]] == [100, 101, 102]
    assert process.stderr.startswith("dqn on CartPole-v1: 3 seeds x 1,000 steps")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seeds 0", "seeds"),
        ("--seeds 1e12", "seeds"),
        ("--seeds 4294967296:4294967297", "seed"),
        ("--steps 3e9", "steps must be from 1 to 2,000,000,000"),
        ("--steps 5 --episodes 5", "not both"),
        ("--gamma 1.5", "gamma must be from 0 to 1"),
        ("--learning-rate nan", "learning_rate must be a finite"),
        ("--learning-rate -1e-3", "learning_rate must be above 0"),
        ("--learning_rate=-1e-3", "learning_rate must be above 0"),
        ("--hidden 64 0", "hidden"),
        ("--batch-size 100 --buffer-size 10", "buffer_size"),
        ("--buffer-size 1e9 --steps 1e9 --width 1000", "GB"),
        ("--env Cartpol-v1", "did you mean CartPole-v1"),
        ("--preset clasic", "did you mean classic"),
        ("--gama 0.9", "did you mean --gamma"),
        ("--rule sarsa", "'rule'"),
        ("--priority-alpha 0.5", "no effect"),
        ("--sweep gamma=", "one value or more"),
        ("--sweep gamma=0.9,2", "gamma"),
        ("--sweep gamma=0.9 gamma=0.5", "assigns gamma twice"),
        ("--env-params length=0", "length"),
        ("--env-params 0.5", "takes name=value"),
        ("--out /dev/null/run", "cannot write"),
        ("--device tpu", "device"),
        ("--distributed --num-processes 2 --process-id 0", "needs --out"),
        ("--distributed --out run", "unless srun or mpirun"),
        ("--steps 1000 --learning-starts 5000", "learning_starts"),
        ("--eval-points -1", "eval_points must be from 0 to 1,000"),
        ("--head quantile --loss huber", "loss would have no effect"),
        ("--atoms 8", "atoms would have no effect"),
        ("--from nowhere", "does not exist"),
        ("--variant double=true", "begins with a name"),
        ("--variant a --variant a", "given twice"),
        ("--variant a gama=1", "did you mean gamma"),
        ("--env CartPole-v1 Pendulum-v1", "continuous actions"),
        ("--env gymnasium:Pendulum-v1", "continuous actions"),
        ("--env gymnasium:CartPole-v1 --env-params mass=1", "unknown environment parameter"),
    ],
)
def test_train_rejects_invalid_input_in_one_line_without_writing(cli, arguments, message):
    stderr = cli(*TRAIN_CARTPOLE, *arguments.split(), status=2)
    assert message in stderr
    assert stderr.count("\n") == 1
    assert not os.listdir()


def test_train_rejects_missing_gpu(cli):
    if jax.default_backend() == "gpu":
        pytest.skip("this machine has a GPU")
    assert "no GPU" in cli(*TRAIN_CARTPOLE, "--device", "gpu", status=2)


@pytest.mark.parametrize(
    "sweep", [["gamma"], {"gamma": 0.9}, {"gamma": [[0.9]]}, {"gamma": {"a": 1}}]
)
def test_train_rejects_malformed_sweep(sweep):
    with pytest.raises(jaxql.JaxqlError, match="must"):
        jaxql.train("tabular", "Grid", sweep=sweep)


def test_train_converts_flags_to_keywords(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(jaxql, "train", lambda **keywords: calls.append(keywords))
    flags = "--env Catch dqn --double --no-dueling --hidden 8 4 --env-params size=1, 2 --json"
    assert cli("train", *flags.split()) == {"finished": False}
    (keywords,) = calls
    expected = {"agent": "dqn", "env": "Catch", "double": True, "dueling": False, "hidden": "8 4"}
    assert expected.items() <= keywords.items()
    assert keywords["env_params"] == {"size": "1,2"}
    assert not {"json", "gamma", "steps"} & keywords.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    "sweep", ["epsilon_decay=0,1 epsilon_start=0.9,1", "initial_value=-1e-3,-2e-3"]
)
def test_rerun_best_command_trains_held_out_seeds(cli, sweep):
    command = cli(*TRAIN_GRID, "--sweep", *sweep.split(), "--out=-x", "--json")["rerun_best"]
    _, *arguments = shlex.split(command)
    assert [run["seed"] for run in cli(*arguments, "--json")["runs"]] == [1000, 1001]


def test_train_saves_results_when_plotting_fails(cli, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")  # so that matplotlib cannot find LaTeX
    with matplotlib.rc_context({"text.usetex": True}):
        cli(*TRAIN_GRID, "--out", "run")
    assert jaxql.load("run").final_returns.tolist() == [7, 7]
    assert "the results are saved, but curves.png is not" in caplog.text


def test_list_shows_presets_and_unsupported_environments(cli):
    catalog = cli("list", "--json")
    assert catalog["environments"]["CartPole-v1"].keys() == {"dqn", "pqn"}
    assert catalog["environments"]["gymnasium:Taxi-v4"]["tabular"][0] == "tuned"
    assert "Pendulum-v1" in catalog["continuous"]
