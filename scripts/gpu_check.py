"""Compile each agent for an H100 without one, and count its kernels. Needs the cuda extra."""

import os
import re
from collections import Counter
from typing import Any

os.environ |= {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}

import jax
from jax.experimental import topologies

from jaxql.analysis import tables
from jaxql.experiment.request import Request
from jaxql.experiment.resolve import resolve_request
from jaxql.runner.memory import estimate_device_bytes
from jaxql.runner.program import Program, Stage
from jaxql.xla.compilation import lower_function
from jaxql.xla.context import get_compiler_options, use_context

WIDTH = 256
JOBS: dict[str, Request] = {
    "dqn CartPole": Request("dqn", "CartPole-v1"),
    "dqn CartPole, prioritized": Request("dqn", "CartPole-v1", settings={"prioritized": True}),
    "dqn Breakout": Request("dqn", "Breakout-MinAtar"),
    "dqn Catch, large batches": Request("dqn", "Catch", settings={"batch_size": 16_384}),
    "pqn Breakout": Request("pqn", "Breakout-MinAtar"),
    "tabular Taxi": Request("tabular", "gymnasium:Taxi-v4"),
}
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    **{
        f"block_dim_limit_{axis}": n for axis, n in {"x": 2**31 - 1, "y": 65535, "z": 65535}.items()
    },
    **{f"thread_dim_limit_{axis}": n for axis, n in {"x": 1024, "y": 1024, "z": 64}.items()},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.12.0"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
NON_KERNEL_OPS = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "after-all",
}


def make_compile_only_device() -> jax.Device:
    properties = " ".join(f"{name}: {value}" for name, value in H100.items())
    text = (
        f'gpu_device_info {{ {properties} }} platform_name: "CUDA" '
        f"dnn_version_info {{ major: 9 minor: 12 }}"
    )
    text += ' device_description_str: "NVIDIA H100 80GB HBM3"'
    return topologies.get_topology_desc(
        platform="cuda", target_config=text, topology="1x1x1"
    ).devices[0]


def count_round_costs(hlo: str) -> Counter:
    """Count the launches and host syncs in one iteration of a program's outermost loop."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.M | re.S))

    def count_costs(name: str) -> Counter:
        total: Counter = Counter()
        for line in bodies[name].splitlines():
            opcode = re.search(r" ([a-z][\w-]*)\(", line.partition(" = ")[2])
            callees = re.findall(
                r"(?:body=|to_apply=|computation=|computations=\{)%([\w.-]+)", line
            )
            if opcode and opcode[1] in ("while", "conditional", "call"):
                trip_count = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
                total["host syncs"] += opcode[1] != "call" and not trip_count
                total += Counter(
                    {
                        k: n * int(trip_count[1] if trip_count else 1)
                        for k, n in count_costs(callees[0]).items()
                    }
                )
            elif opcode and opcode[1] not in NON_KERNEL_OPS:
                total["launches"] += 1
        return total

    entry = hlo[hlo.index("\nENTRY") :]
    return max(map(count_costs, re.findall(r"body=%([\w.-]+)", entry)), key=lambda x: x["launches"])


def analyze_job(name: str, request: Request, device: jax.Device) -> dict[str, str]:
    experiment = resolve_request(request)
    program = Program(experiment.build_run(0), experiment, "gpu")
    spec = program.get_stage_spec(Stage.ADVANCE, WIDTH)
    with use_context(program.context):
        # Triton's products need a real card to tune on.
        options = get_compiler_options(program.context) | {"xla_gpu_enable_triton_gemm": False}
        compiled = lower_function(spec.function, spec.args, device, (1,)).compile(options)
    memory: Any = compiled.memory_analysis()
    costs = count_round_costs(compiled.as_text() or "")
    xla_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return {
        f"{WIDTH} seeds of": name,
        "launches per round": f"{costs['launches']:,}",
        "host syncs per round": str(costs["host syncs"]),
        "XLA's MB": f"{xla_bytes / 1e6:,.0f}",
        "estimate over XLA's": f"{WIDTH * estimate_device_bytes(program) / xla_bytes:.2f}",
    }


if __name__ == "__main__":
    h100 = make_compile_only_device()
    print(tables.render([analyze_job(*job, h100) for job in JOBS.items()], "markdown"))
