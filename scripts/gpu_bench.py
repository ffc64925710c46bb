"""Compare the throughput of `jaxql.train` and plain `jit(vmap(make_train(...)))` on CartPole.

Usage: gpu_bench.py [SEED_COUNT...]
"""

import sys
import time

import jax
import jax.numpy as jnp

import jaxql
from jaxql.analysis import tables

DEFAULT_SEED_COUNTS = (1, 16, 256, 4096)


def measure_plain_seconds(result: jaxql.Result) -> float:
    """Time the training of `result` without XLA optimizations, chunks or evaluations."""
    run, _ = result.restore_run()
    train = jax.jit(jax.vmap(jaxql.make_train(run.agent, run.task, steps=int(result.env_steps))))
    keys = jax.vmap(jax.random.key)(jnp.array(result.seeds))
    compiled_train = train.lower(keys).compile()
    start_time = time.perf_counter()
    jax.block_until_ready(compiled_train(keys))
    return time.perf_counter() - start_time


def measure_row(seed_count: int) -> dict[str, str]:
    result = jaxql.train("dqn", "CartPole-v1", seeds=seed_count)
    total_steps = seed_count * result.env_steps
    runner_rate = total_steps / result.seconds["train"]
    plain_rate = total_steps / measure_plain_seconds(result)
    return {
        "seeds": f"{seed_count:,}",
        "jaxql steps/s": f"{runner_rate:,.0f}",
        "plain steps/s": f"{plain_rate:,.0f}",
        "ratio": f"{runner_rate / plain_rate:.2f}",
        "compile s": f"{result.seconds['compile']:.1f}",
    }


def main() -> None:
    seed_counts = [int(argument) for argument in sys.argv[1:]] or DEFAULT_SEED_COUNTS
    print(jax.devices()[0].device_kind)
    print(tables.render([measure_row(seed_count) for seed_count in seed_counts], "markdown"))


if __name__ == "__main__":
    main()
