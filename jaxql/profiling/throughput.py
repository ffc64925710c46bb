"""`profile`: the speed of the program that `train` runs, across seed counts and widths."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from jaxql.agents import Agent
from jaxql.errors import JaxqlError
from jaxql.experiment.request import Request, parse_table
from jaxql.experiment.resolve import resolve_request
from jaxql.parsing import MAX_RUNS, parse_int, parse_ints
from jaxql.profiling import arithmetic, breakdown
from jaxql.runner import hardware
from jaxql.runner.job import Job, JobOptions, run_job
from jaxql.runner.plan import Plan
from jaxql.xla import cache
from jaxql.xla.compilation import disable_cache

MEMORY_SAMPLE_SECONDS = 0.02

type Row = dict[str, Any]


@contextlib.contextmanager
def _sample_memory(device: jax.Device) -> Iterator[list[int]]:
    """Yield a growing list of the process's resident bytes, or of the bytes in use on a GPU."""
    samples: list[int] = []
    process, stop_event = psutil.Process(), threading.Event()

    def record_samples() -> None:
        while not (samples and stop_event.wait(MEMORY_SAMPLE_SECONDS)):
            if device.platform == "cpu":
                samples.append(process.memory_info().rss)
            else:
                samples.append((device.memory_stats() or {}).get("bytes_in_use", 0))

    thread = threading.Thread(target=record_samples)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()


def _measure_plan(plan: Plan, repeats: int, peak_flops: float) -> Row:
    timings = []
    with _sample_memory(plan.devices[0]) as memory_samples:
        for _ in range(repeats):
            result = run_job(Job(plan), JobOptions())
            assert result is not None
            timings.append(result.seconds)
    assert result is not None
    batch, run_count = plan.batches[0], plan.experiment.num_runs
    runs_per_second = run_count / np.array([timing["train"] for timing in timings])
    row: Row = {
        "seeds": run_count,
        "width": batch.width,
        "width_asked": plan.experiment.width,
        "compile_seconds": timings[0]["compile"],
    }
    for name, count in (("env_steps", result.env_steps), ("updates", result.updates)):
        rates = runs_per_second * count
        row[name] = count
        row[f"{name}_per_second"] = float(np.median(rates))
        row[f"{name}_per_second_range"] = [float(rates.min()), float(rates.max())]
    run_flops = arithmetic.count_run_flops(batch.program, result.updates)
    flops_per_second = run_flops * float(np.median(runs_per_second)) if run_flops else None
    return row | {
        "peak_memory_bytes": max(memory_samples),
        "flops_per_second": flops_per_second,
        "share_of_ceiling": flops_per_second and flops_per_second / peak_flops,
    }


def profile(
    agent: str | Agent,
    env: object,
    *,
    seeds: int | str | Sequence[int] = (1, 32),
    widths: int | str | Sequence[int] | None = None,
    repeats: int = 3,
    steps: int | None = None,
    episodes: int | None = None,
    preset: str | None = None,
    env_params: Mapping[str, object] | None = None,
    eval_episodes: int | None = None,
    eval_points: int | None = None,
    device: str | None = None,
    trace: str | os.PathLike | None = None,
    on_row: Callable[[Row], None] | None = None,
    **settings: object,
) -> dict[str, Any]:
    """Train `repeats` times at each seed count and width, and return what `--json` prints.

    `trace` is a directory for a Perfetto trace of the last row, and `on_row` is called with each
    row as it is measured. The other arguments are those of `train`.
    """
    repeats = parse_int("repeats", repeats, 1, 1000)
    seed_counts = parse_ints("seeds", seeds, 1, MAX_RUNS)
    requested_widths = (None,) if widths is None else parse_ints("width", widths, 1, MAX_RUNS)
    if not seed_counts or not requested_widths:
        raise JaxqlError("give at least one seed count and one width")
    plans = []
    for width, seed_count in itertools.product(requested_widths, seed_counts):
        request = Request(
            agent,
            env,
            preset=preset,
            seeds=seed_count,
            steps=steps,
            episodes=episodes,
            eval_episodes=eval_episodes,
            eval_points=eval_points,
            width=width,
            settings=settings,
            env_params=parse_table("env_params", env_params),
        )
        plans.append(Plan(resolve_request(request), device))
    if plans[0].is_on_host:
        raise JaxqlError(
            f"{plans[0].experiment.env} runs in Python, which JAX cannot trace; try py-spy"
        )
    trace_directory = None if trace is None else Path(trace).expanduser()
    if trace_directory:
        trace_directory.mkdir(parents=True, exist_ok=True)
    peak_flops = arithmetic.measure_peak_flops(plans[0].devices)
    rows: list[Row] = []
    compile_seconds_by_width: dict[int, float] = {}  # rows of one width share a program
    for plan in plans:
        width = plan.widths[0]
        with contextlib.nullcontext() if width in compile_seconds_by_width else disable_cache():
            row = _measure_plan(plan, repeats, peak_flops)
        row["compile_seconds"] = compile_seconds_by_width.setdefault(width, row["compile_seconds"])
        rows.append(row)
        if on_row:
            on_row(row)
    # Tracing comes last, because its memory would count towards the peaks of later rows.
    fractions_by_width = {
        width: breakdown.measure_time_fractions(
            plan, trace_directory if plan is plans[-1] else None
        )
        for width, plan in {plan.widths[0]: plan for plan in plans}.items()
    }
    for row in rows:
        row["time_shares"] = fractions_by_width[row["width"]]
    return {
        "device": hardware.describe_devices(plans[0].devices),
        "versions": cache.get_versions(),
        "budget": plans[0].experiment.budget,
        "ceiling_flops_per_second": peak_flops,
        "method": breakdown.METHOD,
        "rows": rows,
    }
