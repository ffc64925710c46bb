import shlex
from pathlib import Path

import pytest
from helpers import TINY_DQN, assert_results_equal, format_flags

import jaxql

CONFIG = """agent = "tabular"
env = "Grid"  # 복도
seeds = 3
steps = 5e2
width = 2

[settings]
gamma = 0.9
"""


def test_config_repeats_run_and_flags_override_it(cli):
    options = format_flags(TINY_DQN | {"seeds": "7:9", "steps": 640})
    cli("train", "dqn", "--env", "CartPole-v1", *options, "--env-params", "length=1", "--out", "a")
    cli("train", "--config", "a/config.toml", "--out", "b")
    assert_results_equal(jaxql.load("a"), jaxql.load("b"))
    cli("train", "--config", "a", "--gamma", "0.5", "--seeds", "1", "--out", "c")
    changed = jaxql.load("c").experiment
    assert (changed.settings["gamma"], changed.settings["hidden"]) == (0.5, (8,))
    assert (changed.seeds, changed.env_params) == (range(1), {"length": 1.0})


@pytest.mark.slow
def test_sweep_prints_command_that_reruns_best_on_new_seeds(cli):
    Path("c.toml").write_text(CONFIG + "[sweep]\nenv.goal_reward = [5, 50]", encoding="utf-8")
    command = shlex.split(cli("train", "--config", "c.toml", "--json")["rerun_best"])
    runs = cli(*command[1:], "--json")["runs"]
    assert [(run["seed"], run["final_return"]) for run in runs] == [
        (1000, 47),
        (1001, 47),
        (1002, 47),
    ]


@pytest.mark.parametrize(
    "data",
    [CONFIG.encode(), CONFIG.replace("\n", "\r\n").encode("utf-8-sig"), CONFIG.rstrip().encode()],
    ids=["plain", "Notepad", "no last newline"],
)
def test_config_accepts_bom_and_line_endings(cli, data):
    Path("c.toml").write_bytes(data)
    cli("train", "--config", "c.toml", "--out", "run")
    result = jaxql.load("run")
    assert (result.env_steps, result.experiment.settings["gamma"]) == (500, 0.9)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CONFIG.replace("gamma", "gama").encode(), "did you mean gamma"),
        (CONFIG.replace("seeds", "seed").encode(), "did you mean seeds"),
        (CONFIG.replace("[settings]", "").encode(), "belongs under the [settings]"),
        ((CONFIG + "episodes = 3").encode(), "belongs at the top"),
        (CONFIG.replace("0.9", "0,9").encode(), "line 8"),
        (CONFIG.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_invalid_config_error_names_cause(cli, data, message):
    Path("c.toml").write_bytes(data)
    assert message in cli("train", "--config", "c.toml", status=2)
