import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_DQN
from tensorboardX.proto.event_pb2 import Event

import jaxql
from jaxql.runner import display, trainer

SWEEP = {"learning_rate": [1e-3, 1e-2]}


def test_callback_receives_each_point_once_and_totals(monkeypatch):
    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0.001)
    calls = []
    options = TINY_DQN | {"seeds": 3, "steps": 3200, "sweep": SWEEP, "on_progress": calls.append}
    result = jaxql.train("dqn", "CartPole-v1", **options)
    points = [x for call in calls for x in call.points if x.setting == "learning_rate=0.01"]
    losses = [(x.env_steps, x.values["loss"]) for x in points if "loss" in x.values]
    np.testing.assert_allclose(
        losses, np.c_[result.curve_steps[3], result.metrics["loss"][3:].mean(0)], 1e-5
    )
    scores = [(x.env_steps, x.values["eval_return"]) for x in points if "eval_return" in x.values]
    np.testing.assert_allclose(scores, np.c_[result.eval_steps[3], result.eval_returns[3:].mean(0)])
    last = calls[-1]
    assert (last.fraction, last.runs_done, last.env_steps) == (1, 6, 6 * 3200)
    assert last.metrics["q"] == pytest.approx(result.metrics["q"][:, -1].mean())
    assert last.metrics["eval_return"] == pytest.approx(result.final_returns.mean())


@pytest.mark.parametrize("interactive", [True, False])
def test_bar_redraws_in_terminal_and_prints_lines_in_pipe(monkeypatch, capsys, interactive):
    monkeypatch.setattr(display, "is_interactive", lambda: interactive)
    monkeypatch.setenv("TERM", "xterm")
    with display.ProgressBar() as bar:
        bar(jaxql.Progress(1.0, 2, 2, 100, 1234.0, 0.0, 499.5))
    line, output = "100%  0:00 left  1,234 steps/s  return 499.5", capsys.readouterr().err
    assert line in output and "\r" in output if interactive else output == f"{line}\n"


def read_scalars(directory, tag):
    """Read an event file by its documented framing: a length, a checksum, the data, a checksum."""
    data, points = b"".join(x.read_bytes() for x in sorted(Path(directory).glob("events*"))), []
    while data:
        (size,) = struct.unpack("Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        points += [(event.step, x.simple_value) for x in event.summary.value if x.tag == tag]
    return np.array(points)


def test_tensorboard_logs_series_for_each_variant(cli):
    options = "--seeds", 2, "--steps", 500, "--width", 2, "--sweep", "gamma=0.5,0.9", "--out", "run"
    cli("train", "tabular", "--env", "Grid", *options, "--tensorboard", "logs")
    result = jaxql.load("run")
    for tag, table in {"return": result.curve_returns, "q": result.metrics["q"]}.items():
        expected = np.c_[result.curve_steps[2], table[2:].mean(axis=0)]
        np.testing.assert_allclose(read_scalars("logs/gamma=0.9", tag), expected, 1e-5)
    assert read_scalars("logs", "mean_return")[-1] == pytest.approx(
        [2000, result.curve_returns[:, -1].mean()]
    )
