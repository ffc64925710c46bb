"""Counting a program's matmul operations, and measuring the hardware's peak rate."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxql.runner.program import Program
from jaxql.xla.context import create_context, get_compiler_options, use_context
from jaxql.xla.jaxpr import count_matmul_flops, iter_equations

TIMING_COUNT = 4  # the first includes compilation


def _sum_matmul_flops(jaxpr: Jaxpr) -> int:
    return sum(count_matmul_flops(equation) * count for equation, count in iter_equations(jaxpr))


def count_run_flops(program: Program, update_count: float) -> float | None:
    """Return the matmul operations of one run, or None if its loops have unknown lengths."""
    if program.experiment.episodes:
        return None
    # The optimizations write some matmuls as sums, and some sums as matmuls.
    jaxpr = program.unoptimized.traced_step.live_jaxpr
    # The only loop of unknown length is DQN's over its updates, whose body counts once in `jaxpr`.
    loops = [x for x, _ in iter_equations(jaxpr) if x.primitive.name == "while"]
    update_flops = sum(_sum_matmul_flops(loop.params["body_jaxpr"]) for loop in loops)
    round_flops = _sum_matmul_flops(jaxpr) - update_flops
    return round_flops * program.round_count + update_flops * update_count


def measure_peak_flops(devices: list[jax.Device]) -> float:
    """Return the FLOP/s of large float32 matmuls, with every worker running at once."""
    size, matmul_count = (512, 40) if devices[0].platform == "cpu" else (4096, 20)
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(64, 64)))  # has finite powers
    matrix = np.kron(np.eye(size // 64), rotation).astype(np.float32) + np.float32(1e-6)
    compute_power = jax.jit(
        lambda base: jax.lax.fori_loop(0, matmul_count, lambda _, power: base @ power, base),
        compiler_options=get_compiler_options(create_context(devices[0].platform)),
    )

    def run_matmuls(base: jax.Array) -> None:
        with use_context():
            compute_power(base).block_until_ready()

    matrices, seconds = [jax.device_put(matrix, device) for device in devices], []
    with ThreadPoolExecutor(len(devices)) as pool:
        for _ in range(TIMING_COUNT):
            start_time = time.perf_counter()
            list(pool.map(run_matmuls, matrices))
            seconds.append(time.perf_counter() - start_time)
    return 2 * size**3 * matmul_count * len(devices) / min(seconds)
