"""The time of each kernel in a JAX trace, summed by the named scope that it came from."""

import math
import re
import tempfile
import time
from pathlib import Path

import jax

from jaxql.runner.plan import Plan
from jaxql.runner.program import Stage
from jaxql.runner.trainer import LocalWorker
from jaxql.xla.compilation import prepare_compilation
from jaxql.xla.context import use_context

SCOPES = ("environment", "acting", "replay", "learning")
TRACE_SECONDS = 0.01  # a trace records every kernel, so it must be short
METHOD = (
    "Shares are kernel times from a JAX trace of a few rounds at the end of training, by the "
    "named scope that each kernel came from; evaluation is timed by the wall clock."
)


def _map_kernels_to_scopes(hlo: str) -> dict[str, str]:
    """Return the scope of each kernel. Loops and branches are omitted, since they contain kernels.

    XLA drops the origin of some matmuls that it rewrites. Those take their first consumer's scope.
    """
    scopes: dict[str, str] = {}
    consumer_scopes: dict[str, str] = {}
    for line in reversed(hlo.splitlines()):
        definition = re.match(r"\s+(?:ROOT )?%(\S+) = ", line)
        if not definition or re.search(r" (while|conditional)\(", line):
            continue
        kernel, op_name = definition[1], re.search(r'op_name="([^"]*)"', line)
        origin = op_name[1] if op_name else consumer_scopes.get(kernel, "")
        enclosing_scopes = re.findall("|".join(SCOPES), origin)
        if "xla_cpu_small_call" in line:  # acting and the environment, fused into one kernel
            scopes[kernel] = "rollout"
        else:
            scopes[kernel] = enclosing_scopes[-1] if enclosing_scopes else "other"
        consumer_scopes |= dict.fromkeys(re.findall(r"%([\w.-]+)", line), scopes[kernel])
    return scopes


def _sum_kernel_seconds(trace_directory: Path, scopes: dict[str, str]) -> dict[str, float]:
    seconds = dict.fromkeys(("rollout", *SCOPES, "other"), 0.0)
    # A GPU names an event after its kernel, which is the operation's name without punctuation.
    scopes = {re.sub(r"\W", "_", kernel): scope for kernel, scope in scopes.items()} | scopes
    data = jax.profiler.ProfileData.from_file(str(max(trace_directory.rglob("*.xplane.pb"))))
    planes = [x for x in data.planes if x.name.startswith("/device:")] or list(data.planes)
    for event in (event for plane in planes for line in plane.lines for event in line.events):
        if scope := scopes.get(event.name) or scopes.get(str(dict(event.stats).get("hlo_op"))):
            seconds[scope] += event.duration_ns / 1e9
    return seconds


def measure_time_fractions(plan: Plan, trace_directory: Path | None) -> dict[str, float]:
    """Return the fraction of one batch's time in each scope, and keep any Perfetto trace."""
    batch, worker = plan.batches[0], LocalWorker(plan, plan.devices[0])
    program, spec = batch.program, batch.program.get_stage_spec(Stage.ADVANCE, batch.width)
    with use_context(program.context):
        # Without the outer fusion, under which a table's whole program is one kernel.
        advance = prepare_compilation(
            spec.function,
            spec.args,
            spec.output_shapes,
            [spec.traced],
            worker.device,
            name=("unfused", program.point_count, program.metric_names),
            donate=(1,),
            fuse=False,
        )()

    worker.start_batch(batch.index, None)
    start_time = time.perf_counter()
    worker.advance(math.inf)
    total_seconds = time.perf_counter() - start_time
    traced_rounds = max(1, int(TRACE_SECONDS * program.round_count / total_seconds))
    first_round = max(0, program.round_count - traced_rounds)
    schedule = program.make_schedule(first_round, program.round_count)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = trace_directory or Path(temporary_directory)
        with jax.profiler.trace(
            directory, create_perfetto_trace=bool(trace_directory), profiler_options=options
        ):
            jax.block_until_ready(advance(worker.inputs, worker.carry, schedule))
        seconds = _sum_kernel_seconds(
            directory, _map_kernels_to_scopes(advance.executable.as_text())
        )
    evaluation_fraction = worker.evaluation_seconds / total_seconds
    scale = (1 - evaluation_fraction) / max(sum(seconds.values()), 1e-12)
    return {scope: x * scale for scope, x in seconds.items()} | {"evaluation": evaluation_fraction}
