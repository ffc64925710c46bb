"""Estimating a program's memory, and choosing a batch width that fits."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
from jax import Device

from jaxql.errors import JaxqlError
from jaxql.runner import hardware
from jaxql.runner.program import Program, count_bytes
from jaxql.xla.jaxpr import count_matmul_flops, iter_equations

# A checkpoint passes through the host, and must fit any other card that resumes the job.
MAX_CHECKPOINT_BYTES = 4 * 10**9
# On a CPU, the parameters of a batch should stay in one core's cache.
MAX_TABLE_WIDTH, TABLE_BATCH_BYTES = 32, 2**20
SMALL_NETWORK_WIDTH, SMALL_NETWORK_BYTES = 4, 2**14
HOST_TABLE_WIDTH = 4  # a table has one environment, so several runs share each host callback


class BatchSize(NamedTuple):
    width: int
    worker_count: int  # how many such batches fit in memory at once


def estimate_device_bytes(program: Program) -> int:
    """Estimate one run's memory: its state, every matmul result, and the largest other temporary.

    The matmul results are the activations and gradients. XLA fuses most other results away.
    """
    state_shapes = {leaf.shape for leaf in jax.tree.leaves(program.state_shapes) if leaf.shape}
    equations = [equation for equation, _ in iter_equations(program.traced_step.jaxpr)]
    results = [var.aval for x in equations for var in x.outvars if hasattr(var.aval, "dtype")]
    matmul_sizes = [count_bytes(x.outvars[0].aval) for x in equations if count_matmul_flops(x)]
    other_sizes = {count_bytes(x) for x in results if x.shape not in state_shapes}
    largest_temporary = max(other_sizes.difference(matmul_sizes))
    return count_bytes(program.carry_shapes) + sum(matmul_sizes) + largest_temporary


def get_available_host_memory(run_counts: Mapping[Program, int]) -> int:
    """Return the host memory less the results, which exist twice while batches are merged."""
    result_bytes = 2 * sum(
        run_count * count_bytes((program.state_shapes.params, program.carry_shapes.totals))
        for program, run_count in run_counts.items()
    )
    host_bytes = hardware.get_host_memory()
    if result_bytes > host_bytes:
        raise JaxqlError(
            f"the results need about {result_bytes / 1e9:,.1f} GB, and {host_bytes / 1e9:,.1f} GB "
            "of memory is available; use fewer seeds or a smaller model"
        )
    return host_bytes - result_bytes


def _get_preferred_cpu_width(program: Program) -> int:
    param_bytes = count_bytes(program.state_shapes.params)
    if program.run.task.dynamics.is_on_host:
        return HOST_TABLE_WIDTH if program.run.agent.is_tabular else 1
    if not program.has_matmuls:
        return max(1, min(MAX_TABLE_WIDTH, TABLE_BATCH_BYTES // param_bytes))
    return SMALL_NETWORK_WIDTH if param_bytes <= SMALL_NETWORK_BYTES else 1


def _check_memory(run_bytes: int, width: int, available_bytes: int) -> None:
    for subject, run_count in (("one run", 1), (f"a batch of {width:,} runs", width)):
        if run_count * run_bytes > available_bytes:
            raise JaxqlError(
                f"{subject} needs about {run_count * run_bytes / 1e9:,.1f} GB, and "
                f"{available_bytes / 1e9:,.1f} GB of memory is available; "
                "use a smaller width, buffer, batch or network"
            )


def choose_batch_size(
    program: Program,
    run_count: int,
    devices: list[Device],
    host_bytes: int,
    saved_width: int | None,
) -> BatchSize:
    """Choose a width by a fixed rule, never by a timing, because rounding can depend on it.

    Args:
        run_count: the runs of `program` that this process trains.
        devices: the device of each worker.
        host_bytes: the host memory that is available for batches.
        saved_width: the width with which the job began, if it is being resumed.
    """
    is_cpu, requested_width = devices[0].platform == "cpu", program.experiment.width
    run_bytes, checkpoint_bytes = estimate_device_bytes(program), count_bytes(program.carry_shapes)
    if is_cpu:
        run_bytes, available_bytes = run_bytes + checkpoint_bytes, host_bytes
    else:
        available_bytes = hardware.get_device_memory(devices[0])
    _check_memory(run_bytes, requested_width or 1, available_bytes)
    max_width = available_bytes // run_bytes
    if saved_width:  # a divisor, so that every narrower batch lies inside one checkpoint
        width = max(x for x in range(1, min(saved_width, max_width) + 1) if saved_width % x == 0)
    elif requested_width:
        width = requested_width
    elif is_cpu:
        width = max(1, min(_get_preferred_cpu_width(program), max_width // len(devices)))
    else:
        checkpoint_limit = min(MAX_CHECKPOINT_BYTES, host_bytes // len(devices) // 2)
        width_limit = max(1, min(max_width, checkpoint_limit // checkpoint_bytes))
        batches_per_device = math.ceil(run_count / len(devices) / width_limit)
        width = math.ceil(run_count / len(devices) / batches_per_device)
    return BatchSize(width, max_width // width if is_cpu else len(devices))
