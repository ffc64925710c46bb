"""Benchmark jaxql against other RL libraries, one process at a time. Run it on an idle machine."""

import argparse
import collections
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxql.analysis import tables
from jaxql.formatting import format_count
from jaxql.runner import hardware

SCRIPTS_DIRECTORY = Path(__file__).resolve().parent
JAX_REQUIREMENT = f"jax=={importlib.metadata.version('jax')}"
PEER_REQUIREMENTS = {
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", JAX_REQUIREMENT],
    "ajax": ["ajax-rl==0.4.0", JAX_REQUIREMENT],
    "jaxnasium": ["jaxnasium[algs]==0.1.1", JAX_REQUIREMENT],
    "sb3": ["stable-baselines3==2.9.*", "box2d-py", "pygame-ce"],
}
DISPLAY_NAMES = {
    "jaxql": "jaxql",
    "rejax": "Rejax",
    "ajax": "ajax-rl",
    "jaxnasium": "jaxnasium",
    "sb3": "Stable-Baselines3",
}
THROUGHPUT_STEPS_BY_SEED_COUNT = {1: 300_000, 32: 30_000}
CARTPOLE_THRESHOLD, LUNAR_LANDER_THRESHOLD = 475, 200  # the returns that count as solved


class Training(NamedTuple):
    """The measurements of one training process."""

    label: str
    final_returns: list[float]  # one per seed
    solved_threshold: float
    seconds: float  # of the entire process


def install_peer(peer: str, venvs_directory: Path) -> Path:
    """Return the interpreter of a virtual environment with `peer`, and create it if necessary."""
    venv, requirements = venvs_directory / peer, PEER_REQUIREMENTS[peer]
    interpreter, stamp_file = venv / "bin" / "python", venv / "installed"
    if not stamp_file.exists() or stamp_file.read_text() != str(requirements):
        print(f"installing {DISPLAY_NAMES[peer]} in {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([interpreter, "-m", "pip", "install", "--quiet", *requirements], check=True)
        stamp_file.write_text(str(requirements))
    return interpreter


def time_script(
    interpreter: Path, script: str, *arguments: object, variables: Mapping[str, str] | None = None
) -> tuple[Any, float]:
    """Run `script` on the CPU. Return the JSON in its last line of output, and its seconds."""
    argv = [str(x) for x in (interpreter, SCRIPTS_DIRECTORY / script, *arguments)]
    print(script, *arguments, file=sys.stderr)
    env = {**os.environ, "JAX_PLATFORMS": "cpu", **(variables or {})}
    start_time = time.perf_counter()
    process = subprocess.run(argv, env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(f"{' '.join(argv)} failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1]), seconds


def _build_font_cache() -> str:
    """Build matplotlib's font cache, so that a cold start excludes it. Return its directory."""
    import matplotlib.font_manager

    return matplotlib.get_cachedir()


def measure_trainings(interpreters: Mapping[str, Path]) -> Iterator[Training]:
    """Train once with each library, on its own hyperparameters."""

    def time_workload(
        label: str, library: str, function: str, seed_count: int, threshold: float
    ) -> Training:
        returns, seconds = time_script(
            interpreters[library], "benchmark_workloads.py", function, seed_count
        )
        return Training(label, returns, threshold, seconds)

    with tempfile.TemporaryDirectory() as directory:
        variables = {"XDG_CACHE_HOME": directory, "MPLCONFIGDIR": _build_font_cache()}
        for cache_state in ("cold", "warm"):
            arguments = "--seeds", "1000:1032", "--out", Path(directory, cache_state), "--json"
            document, seconds = time_script(
                interpreters["jaxql"], "train_cartpole.py", *arguments, variables=variables
            )
            returns = [run["final_return"] for run in document["runs"]]
            yield Training(f"jaxql, {cache_state} cache", returns, CARTPOLE_THRESHOLD, seconds)
    if "rejax" in interpreters:
        yield time_workload("Rejax PQN", "rejax", "train_rejax_cartpole", 32, CARTPOLE_THRESHOLD)
    if "sb3" in interpreters:
        label, core_count = "Stable-Baselines3 DQN", hardware.count_cores()
        yield time_workload(label, "sb3", "train_sb3_cartpole", core_count, CARTPOLE_THRESHOLD)
        yield time_workload(
            f"{label}, LunarLander", "sb3", "train_sb3_lander", core_count, LUNAR_LANDER_THRESHOLD
        )
    yield time_workload(
        "jaxql, LunarLander", "jaxql", "train_jaxql_lander", 16, LUNAR_LANDER_THRESHOLD
    )


def measure_rates(interpreters: Mapping[str, Path]) -> Iterator[tuple[tuple[str, int], float]]:
    """Yield `(workload, seed_count)` and its steps per second, once for each workload."""

    def measure_rate(library: str, workload: str, seed_count: int, steps: int) -> float:
        arguments = f"measure_{workload}_rate", seed_count, steps
        rate, _ = time_script(interpreters[library], "benchmark_workloads.py", *arguments)
        return rate

    for library in interpreters:
        for seed_count, steps in THROUGHPUT_STEPS_BY_SEED_COUNT.items():
            yield (library, seed_count), measure_rate(library, library, seed_count, steps)
    yield ("jaxql_grid", 1024), measure_rate("jaxql", "jaxql_grid", seed_count=1024, steps=500_000)
    yield ("python_grid", 1), measure_rate("jaxql", "python_grid", seed_count=1, steps=3_000_000)


def format_training_row(repeats: list[Training]) -> dict[str, str]:
    """Summarize the repeats of one training. The returns are those of the first repeat."""
    training, seconds = repeats[0], [repeat.seconds for repeat in repeats]
    returns, median_seconds = training.final_returns, statistics.median(seconds)
    solved_count = len([value for value in returns if value >= training.solved_threshold])
    return {
        "trainer": training.label,
        "seconds": f"{median_seconds:.1f}",
        "range": f"{min(seconds):.1f} to {max(seconds):.1f}",
        "solved": f"{solved_count} of {len(returns)}",
        "mean return": f"{statistics.mean(returns):.0f}",
        "seconds per seed": f"{median_seconds / len(returns):.2f}",
    }


def format_throughput_row(library: str, rates: Mapping[tuple[str, int], float]) -> dict[str, str]:
    row = {"trainer": DISPLAY_NAMES[library]}
    for seed_count in THROUGHPUT_STEPS_BY_SEED_COUNT:
        rate = rates[library, seed_count]
        speedup = rates["jaxql", seed_count] / rate
        row[format_count(seed_count, "seed")] = f"{rate:,.0f}"
        row[f"jaxql's speedup at {seed_count}"] = "" if library == "jaxql" else f"{speedup:.1f}x"
    return row


def run_benchmark(interpreters: Mapping[str, Path], repeat_count: int) -> None:
    """Measure every workload `repeat_count` times, interleaved, and print the medians."""
    trainings = collections.defaultdict(list)
    rate_samples = collections.defaultdict(list)
    for _ in range(repeat_count):
        for training in measure_trainings(interpreters):
            trainings[training.label].append(training)
        for key, rate in measure_rates(interpreters):
            rate_samples[key].append(rate)
    rates = {key: statistics.median(samples) for key, samples in rate_samples.items()}

    print(f"{hardware.count_cores()} cores, Python {platform.python_version()}, {JAX_REQUIREMENT}")
    print(
        "\nProcess time to train, on CartPole unless named, with each library's hyperparameters\n"
    )
    print(tables.render([format_training_row(x) for x in trainings.values()], "markdown"))
    print("\nEnvironment steps per second on an identical workload, excluding compilation\n")
    print(tables.render([format_throughput_row(x, rates) for x in interpreters], "markdown"))
    grid_rate, loop_rate = rates["jaxql_grid", 1024], rates["python_grid", 1]
    print(
        f"\nGrid, 1,024 seeds: {grid_rate:,.0f} steps/s; "
        f"Python loop {loop_rate:,.0f}; {grid_rate / loop_rate:.0f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument(
        "--peers", nargs="*", choices=PEER_REQUIREMENTS, default=list(PEER_REQUIREMENTS)
    )
    parser.add_argument(
        "--folder",
        dest="venvs_directory",
        type=Path,
        default=SCRIPTS_DIRECTORY.parent / ".bench",
        metavar="DIR",
        help="the directory for the peers' virtual environments",
    )
    args = parser.parse_args()
    interpreters = {peer: install_peer(peer, args.venvs_directory) for peer in args.peers}
    run_benchmark({"jaxql": Path(sys.executable)} | interpreters, args.repeats)


if __name__ == "__main__":
    main()
