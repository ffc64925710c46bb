"""The code for GPUs and clusters, as far as a CPU can test it."""

import json
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from helpers import (
    TINY_DQN,
    assert_results_equal,
    format_flags,
    make_plan,
    spawn_cli,
    wait_for_success,
)

import jaxql
from jaxql.runner import cluster, hardware, remote
from jaxql.runner.program import Program, Stage, count_bytes
from jaxql.xla.context import use_context

JOB = {**TINY_DQN, "seeds": 6, "steps": 3200, "device": "cpu"}
COMMAND = "train", "dqn", "--env", "CartPole-v1", *format_flags(JOB), "--out", "run", "--json"


@pytest.mark.slow
def test_multiple_devices_match_single_device():
    code = """
import sys, threading
from jaxql.cli import main
from jaxql.runner.trainer import LocalWorker
start_batch, devices, barrier = LocalWorker.start_batch, set(), threading.Barrier(2, timeout=60)
def start_and_record(worker, batch_index, checkpoint):
    seconds = start_batch(worker, batch_index, checkpoint)
    devices.update(worker.carry.totals.sums.devices())
    if batch_index < 2:
        barrier.wait()
    return seconds
LocalWorker.start_batch = start_and_record
sys.exit(main(sys.argv[1:]) or len(devices) != 2)
"""
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
    process = subprocess.run([sys.executable, "-c", code, *COMMAND], env=env, capture_output=True)
    assert process.returncode == 0, process.stderr
    assert_results_equal(jaxql.load("run"), jaxql.train("dqn", "CartPole-v1", **JOB))


@pytest.mark.slow
def test_ranks_complete_one_directory():
    ranks = ({**os.environ, "SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": "2"} for rank in "01")
    processes = [spawn_cli(*COMMAND, "--distributed", env=env) for env in ranks]
    finished = [json.loads(wait_for_success(process)[0])["finished"] for process in processes]
    assert sorted(finished) == [False, True]
    assert_results_equal(jaxql.load("run"), jaxql.train("dqn", "CartPole-v1", **JOB))


@pytest.mark.slow
def test_resume_completes_batches_of_missing_rank():
    rank_options = {"distributed": True, "num_processes": 2, "process_id": 1, "out": "run"}
    assert jaxql.train("dqn", "CartPole-v1", **JOB, **rank_options) is None
    with pytest.raises(jaxql.JaxqlError, match="never overwritten"):
        jaxql.train("dqn", "CartPole-v1", **JOB, **rank_options, gamma=0.5)
    assert_results_equal(jaxql.resume("run"), jaxql.train("dqn", "CartPole-v1", **JOB))


def test_mpi_rank_takes_precedence_over_slurm(monkeypatch):
    variables = {
        "SLURM_PROCID": 0,
        "SLURM_STEP_NUM_TASKS": 2,
        "OMPI_COMM_WORLD_RANK": 5,
        "OMPI_COMM_WORLD_SIZE": 8,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert cluster.get_process_rank(True) == (5, 8)


def test_sbatch_without_srun_is_rejected(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with pytest.raises(jaxql.JaxqlError, match="unless srun or mpirun"):
        jaxql.train("dqn", "CartPole-v1", distributed=True, out="run")


def test_executor_result_is_independent_of_slice_length(monkeypatch):
    monkeypatch.setattr(remote, "SLICE_SECONDS", 0)
    with ThreadPoolExecutor(2) as pool:
        sliced = jaxql.train("dqn", "CartPole-v1", **JOB, executor=pool)
    assert_results_equal(sliced, jaxql.train("dqn", "CartPole-v1", **JOB))


@pytest.fixture
def two_gpus(monkeypatch):
    list_devices = hardware.list_worker_devices
    gpus = [
        types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 6 * 10**10})
    ] * 2
    monkeypatch.setattr(
        hardware, "list_worker_devices", lambda name: list_devices(name) if name == "cpu" else gpus
    )
    monkeypatch.setattr(hardware, "get_host_memory", lambda: 10**11)
    return gpus


@pytest.mark.slow
def test_gpu_width_is_limited_by_memory_and_checkpoint_size(two_gpus):
    assert make_plan("dqn", "CartPole-v1", seeds=1000, preset="general").widths == [500]
    job = {"seeds": 1024, "settings": {"buffer_size": 400_000}}
    large = make_plan("dqn", "Acrobot-v1", **job).batches[0]
    assert 2e9 < large.width * count_bytes(large.program.carry_shapes) <= 4e9
    two_gpus[0].memory_stats = lambda: None
    assert 100 < make_plan("dqn", "Acrobot-v1", **job).widths[0] < 171


def test_tables_use_gpu_only_for_many_runs_or_without_cpu(two_gpus, monkeypatch):
    monkeypatch.setattr(hardware, "count_cores", lambda: 2)
    assert [make_plan("tabular", "Grid", seeds=n).platform for n in (32, 2000)] == ["cpu", "gpu"]
    monkeypatch.setattr(hardware, "is_cpu_enabled", lambda: False)
    assert make_plan("tabular", "Grid", seeds=32).platform == "gpu"


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job/step",
            {
                "job/cpu.max": "100000 100000",
                "job/step/cpu.max": "max 100000",
                "job/memory.max": "1000",
            },
        ),
        (
            "4:cpu,cpuacct:/job\n3:memory:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "1000",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_are_read(tmp_path, monkeypatch, line, files):
    for name, text in (files | {"cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    assert (hardware.count_cores(), hardware.get_host_memory()) == (1, 800)


def test_slurm_memory_limit_is_read(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "10")
    assert hardware.get_host_memory() == 8 * 2**20


@pytest.mark.parametrize(
    ("agent", "env"), [("dqn", "CartPole-v1"), ("pqn", "Breakout-MinAtar"), ("tabular", "Grid")]
)
@pytest.mark.slow
def test_programs_lower_for_cuda(agent, env):
    experiment = make_plan(agent, env, seeds=1).experiment
    program = Program(experiment.build_run(0), experiment, "gpu")
    for stage in Stage:
        spec = program.get_stage_spec(stage, 64)
        with use_context(program.context):
            text = (
                jax.jit(spec.function)
                .trace(*spec.args)
                .lower(lowering_platforms=("cuda",))
                .as_text()
            )
        assert "callback" not in text and "stablehlo.case" not in text and "small_call" not in text
