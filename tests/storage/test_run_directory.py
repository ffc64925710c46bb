import csv
import errno
import itertools
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_DQN, assert_results_equal, format_flags, train_until_interrupted

import jaxql
from jaxql import session
from jaxql.runner import hardware
from jaxql.storage import files, locks
from jaxql.storage.run_directory import RunDirectory

JOB = {**TINY_DQN, "seeds": 5, "steps": 3200}
KILL_COUNT = int(os.environ.get("JAXQL_TEST_KILLS", "2"))


def train_dqn(**options):
    return jaxql.train("dqn", "CartPole-v1", **JOB | options)


@pytest.fixture
def unfinished_path(monkeypatch):
    """A run directory with a finished batch and a checkpoint, as Ctrl-C leaves it."""
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "count_cores", lambda: 1)  # so that the batches run in sequence
        job = JOB | {"steps": 32_000, "out": "my run"}
        error = train_until_interrupted("dqn", "CartPole-v1", **job, fraction=0.5)
    assert "jaxql resume 'my run'" in str(error) and list(Path("my run").glob("checkpoint-*"))
    return Path("my run")


def test_saved_run_opens_with_jaxql_and_with_numpy():
    result = train_dqn(out="실험 1/run")
    directory, loaded = Path("실험 1/run"), jaxql.load("실험 1/run")
    assert_results_equal(loaded, result)
    np.testing.assert_array_equal(loaded.q_values(np.ones(4), 3), result.q_values(np.ones(4), 3))
    np.testing.assert_array_equal(np.load(directory / "results.npz")["seeds"], range(5))
    rows = list(csv.DictReader((directory / "runs.csv").read_text().splitlines()))
    assert [float(row["final_return"]) for row in rows] == result.final_returns.tolist()
    curves = np.genfromtxt(directory / "curves.csv", delimiter=",", names=True)
    np.testing.assert_allclose(curves["mean_return"], result.curve_returns.ravel(), rtol=1e-6)
    assert (directory / "curves.png").stat().st_size > 10_000
    with pytest.raises(jaxql.JaxqlError, match="never overwritten"):
        train_dqn(out=directory)


def test_resumed_run_equals_uninterrupted_run(unfinished_path, cli):
    for command in ("report", "evaluate", "watch"):
        assert "is unfinished" in cli(command, unfinished_path, status=2)
    assert cli("resume", unfinished_path, "--json")["env_steps"] == 32_000
    assert_results_equal(jaxql.load(unfinished_path), train_dqn(steps=32_000))
    assert not list(unfinished_path.glob("*-0*.npz"))


@pytest.mark.parametrize("pattern", ["checkpoint-*", "batch-*"])
@pytest.mark.slow
def test_corrupt_working_file_is_reported_and_can_be_deleted(unfinished_path, pattern):
    file = min(unfinished_path.glob(pattern))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(jaxql.JaxqlError, match=f"{file.name} is corrupt.*delete it"):
        jaxql.resume(unfinished_path)
    file.unlink()
    assert_results_equal(jaxql.resume(unfinished_path), train_dqn(steps=32_000))


@pytest.mark.slow
def test_full_disk_leaves_saved_files_unchanged(unfinished_path, monkeypatch, cli):
    def raise_disk_full(*args, **arrays):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected_bytes = {file: file.read_bytes() for file in unfinished_path.glob("*.npz")}
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", raise_disk_full)
        assert re.search("No space.*jaxql resume", cli("resume", unfinished_path, status=1))
    assert {file: file.read_bytes() for file in unfinished_path.glob("*.npz")} == expected_bytes
    assert_results_equal(jaxql.resume(unfinished_path), train_dqn(steps=32_000))


@pytest.mark.slow
def test_lock_rejects_second_job(unfinished_path):
    with (
        locks.lock_rank(unfinished_path, 0, 1),
        pytest.raises(jaxql.JaxqlError, match="another process"),
    ):
        jaxql.resume(unfinished_path)


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env", "job"),
    [
        ("dqn", "CartPole-v1", JOB | {"steps": 100_000 * KILL_COUNT}),
        ("tabular", "gymnasium:Taxi-v4", {"seeds": 96, "steps": 100_000 * KILL_COUNT}),
    ],
)
def test_resume_after_sigkill_is_bit_identical(agent, env, job):
    setup_code = (
        "from jaxql.runner import job, trainer; job.CHECKPOINT_SECONDS "
        "= 0; trainer.CHUNK_SECONDS = 0.02"
    )
    command = [sys.executable, "-c", f"{setup_code}; from jaxql.cli import run; run()"]
    expected = jaxql.train(agent, env, **job)
    arguments, rng = (
        ["train", agent, "--env", env, *format_flags(job), "--out", "run"],
        random.Random(0),
    )
    for _ in range(KILL_COUNT):
        previous_mtime = os.stat("run").st_mtime_ns if os.path.exists("run") else 0
        process = subprocess.Popen([*command, *arguments], stderr=subprocess.DEVNULL)

        def has_saved(previous_mtime=previous_mtime):
            return any(Path("run").glob("*.npz")) and os.stat("run").st_mtime_ns > previous_mtime

        wait_until(has_saved, process)
        time.sleep(rng.uniform(0, 0.3) * expected.seconds["train"] / KILL_COUNT)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        arguments = ["resume", "run"]
    assert not RunDirectory("run").is_finished
    assert_results_equal(jaxql.resume("run"), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop_cause", "status"), [("SIGTERM", 143), ("SIGHUP", 129), ("closed", 141)]
)
def test_signal_or_closed_pipe_saves_checkpoint(stop_cause, status):
    setup_code = "from jaxql.runner import display; display.PIPE_LINE_SECONDS = 0"
    setup_code += (
        "; import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # even under nohup
    )
    command = [
        sys.executable,
        "-c",
        f"{setup_code}; from jaxql.cli import run; run()",
        "train",
        "dqn",
    ]
    command += ["--env", "CartPole-v1", *format_flags(JOB | {"steps": 10**9}), "--out=-x"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    next(line for line in process.stderr if "left" in line)
    if stop_cause == "closed":
        process.stderr.close()
    else:
        process.send_signal(getattr(signal, stop_cause))
        assert process.stderr.read().endswith("jaxql resume ./-x\n")
    assert (process.wait(60), process.stdout.read()) == (status, "")
    assert np.load(min(Path("-x").glob("checkpoint-*")))["rounds_done"] > 0


@pytest.mark.parametrize("env", ["Grid", ["Grid", "Coins"]], ids=["run", "study"])
@pytest.mark.parametrize("failing_write", range(4))
@pytest.mark.slow
def test_train_continues_after_failed_creation(monkeypatch, env, failing_write):
    job = {"seeds": 2, "steps": 500, "width": 2, "eval_points": 0, "out": "run"}
    write_text, write_count = files.write_text, itertools.count()
    write_total = 5 if isinstance(env, list) else 2

    def write_or_fail(path, text):
        if next(write_count) == write_total - 1 - failing_write % write_total:
            raise OSError(errno.EFBIG, "File too large")
        write_text(path, text)

    monkeypatch.setattr(session, "_draw_figure", lambda *args: None)
    monkeypatch.setattr(files, "write_text", write_or_fail)
    with pytest.raises(jaxql.JaxqlError, match=r"cannot write to .*File too large"):
        jaxql.train("tabular", env, **job)
    with pytest.raises(jaxql.JaxqlError, match="repeat the train command"):
        jaxql.resume("run")
    jaxql.train("tabular", env, **job)
    assert np.ravel(jaxql.load("run"))[0].final_returns.tolist() == [7, 7]
    with pytest.raises(jaxql.JaxqlError, match="never overwritten"):
        jaxql.train("tabular", env, **job)


def test_directory_with_only_user_config_is_not_overwritten():
    Path("run").mkdir()
    Path("run/config.toml").write_text("agent = 'tabular'")
    with pytest.raises(jaxql.JaxqlError, match="never overwritten"):
        jaxql.train(config="run", env="Grid", out="run")
    assert os.listdir("run") == ["config.toml"]
