"""The workloads that benchmark.py measures, each in its own process.

Usage: benchmark_workloads.py FUNCTION SEED_COUNT [STEPS]. It prints the function's result as JSON:
a `train_*` function returns each seed's final return, and a `measure_*_rate` function returns
environment steps per second. Imports are local, since each library has its own venv.
"""

import functools
import json
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax import Array
    from stable_baselines3 import DQN as SB3DQN

FIRST_SEED = 1000  # jaxql's presets were tuned on lower seeds


def _make_seeds(seed_count: int) -> range:
    return range(FIRST_SEED, FIRST_SEED + seed_count)


def _make_keys(seed_count: int) -> Array:
    import jax

    return jax.vmap(jax.random.PRNGKey)(jax.numpy.array(_make_seeds(seed_count)))


def _measure_vmap_rate(train: Callable[[Array], object], seed_count: int, steps: int) -> float:
    """Return the steps per second of `jit(vmap(train))`, excluding compilation."""
    import jax

    keys = _make_keys(seed_count)
    compiled_train = jax.jit(jax.vmap(train)).lower(keys).compile()
    start_time = time.perf_counter()
    jax.block_until_ready(compiled_train(keys))
    return seed_count * steps / (time.perf_counter() - start_time)


def train_rejax_cartpole(seed_count: int, steps: int = 524_288) -> list[float]:
    """Train PQN with Rejax's published CartPole hyperparameters."""
    import jax
    import rejax

    algorithm = rejax.PQN.create(
        env="CartPole-v1",
        num_envs=16,
        num_steps=128,
        num_minibatches=16,
        num_epochs=5,
        learning_rate=3e-4,
        td_lambda=0.9,
        max_grad_norm=10,
        eps_start=1.0,
        eps_end=0.05,
        exploration_fraction=0.5,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    )
    _, (_, returns) = jax.jit(jax.vmap(algorithm.train))(_make_keys(seed_count))
    return returns[:, -1].mean(axis=-1).tolist()  # from `[seeds, evaluations, episodes]`


def measure_rejax_rate(seed_count: int, steps: int) -> float:
    import rejax

    algorithm = rejax.DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        num_envs=10,
        buffer_size=10_000,
        fill_buffer=1000,
        batch_size=128,
        learning_rate=2.5e-4,
        ddqn=False,
        target_update_freq=500,
        polyak=0.0,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    )
    algorithm = algorithm.replace(
        agent=algorithm.agent.clone(hidden_layer_sizes=(120, 84)), eval_callback=lambda *_: ()
    )
    return _measure_vmap_rate(lambda key: algorithm.train(key)[0].q_ts.params, seed_count, steps)


def measure_ajax_rate(seed_count: int, steps: int) -> float:
    """ajax-rl compiles on every call, so subtract the time of a short call from a long one's."""
    import jax
    from ajax.agents.DQN.DQN import DQN
    from ajax.agents.DQN.train_DQN import mse_td_loss

    def time_training(steps: int) -> float:
        agent = DQN(
            "CartPole-v1",
            n_envs=10,
            architecture=("120", "relu", "84", "relu"),
            buffer_size=10_000,
            batch_size=128,
            target_update_interval=50,
            td_loss_fn=mse_td_loss,
        )
        start_time = time.perf_counter()
        jax.block_until_ready(agent.train(list(_make_seeds(seed_count)), steps))
        return time.perf_counter() - start_time

    time_training(1100)  # warm-up
    overhead_seconds = time_training(1200)
    return seed_count * steps / (time_training(1200 + steps) - overhead_seconds)


def measure_jaxnasium_rate(seed_count: int, steps: int) -> float:
    import equinox
    import jaxnasium
    from jaxnasium.algorithms import DQN
    from jaxnasium.algorithms.architectures import MLP

    env = jaxnasium.make("CartPole-v1")
    algorithm = DQN(
        total_timesteps=steps,
        num_envs=10,
        update_every=10,
        num_updates=1,
        batch_size=128,
        replay_buffer_size=10_000,
        warmup_steps=1000,
        normalize_observations=False,
        critic_kwargs={"body": functools.partial(MLP, hidden_sizes=(120, 84))},
        log_function=None,
    )
    return _measure_vmap_rate(
        lambda key: equinox.filter(algorithm.train(key, env), equinox.is_array), seed_count, steps
    )


def _make_sb3_dqn(env: object, **hyperparameters: object) -> SB3DQN:
    """Return a Stable-Baselines3 DQN that trains on one CPU thread."""
    import torch
    from stable_baselines3 import DQN

    torch.set_num_threads(1)
    return DQN("MlpPolicy", env, device="cpu", **hyperparameters)


def _train_sb3_seed(env: str, steps: int, hyperparameters: dict[str, object], seed: int) -> float:
    from stable_baselines3.common.evaluation import evaluate_policy

    model = _make_sb3_dqn(env, seed=seed, **hyperparameters).learn(steps)
    mean_return, _ = evaluate_policy(model, model.get_env(), 32)
    return float(mean_return)


def _train_sb3(seed_count: int, env: str, steps: int, **hyperparameters: object) -> list[float]:
    """Train each seed in its own process."""
    train_seed = functools.partial(_train_sb3_seed, env, steps, hyperparameters)
    with multiprocessing.Pool(seed_count) as pool:
        return pool.map(train_seed, _make_seeds(seed_count))


def train_sb3_lander(seed_count: int) -> list[float]:
    """Train DQN with RL Zoo's LunarLander hyperparameters."""
    return _train_sb3(
        seed_count,
        "LunarLander-v3",
        steps=100_000,
        learning_rate=6.3e-4,
        batch_size=128,
        buffer_size=50_000,
        learning_starts=0,
        target_update_interval=250,
        train_freq=4,
        gradient_steps=-1,
        exploration_fraction=0.12,
        exploration_final_eps=0.1,
        policy_kwargs={"net_arch": [256, 256]},
    )


def train_sb3_cartpole(seed_count: int) -> list[float]:
    """Train DQN with RL Zoo's CartPole hyperparameters."""
    return _train_sb3(
        seed_count,
        "CartPole-v1",
        steps=50_000,
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
    )


def _measure_sb3_process_rate(steps: int) -> float:
    from stable_baselines3.common.env_util import make_vec_env

    model = _make_sb3_dqn(
        make_vec_env("CartPole-v1", 10),
        learning_rate=2.5e-4,
        batch_size=128,
        buffer_size=10_000,
        learning_starts=1000,
        target_update_interval=500,
        train_freq=1,
        policy_kwargs={"net_arch": [120, 84]},
    )
    start_time = time.perf_counter()
    model.learn(steps)
    return steps / (time.perf_counter() - start_time)


def measure_sb3_rate(seed_count: int, steps: int) -> float:
    """Run at most one seed per core. Further seeds would be queued, at the same total rate."""
    process_count = min(seed_count, os.process_cpu_count() or 1)
    with multiprocessing.Pool() as pool:
        return sum(pool.map(_measure_sb3_process_rate, [min(steps, 50_000)] * process_count))


def train_jaxql_lander(seed_count: int) -> list[float]:
    import jaxql

    result = jaxql.train("dqn", "gymnasium:LunarLander-v3", seeds=_make_seeds(seed_count))
    return result.final_returns.tolist()


def _measure_preset_rate(
    agent: str, env: str, *, preset: str, seed_count: int, steps: int
) -> float:
    import jaxql

    result = jaxql.train(agent, env, preset=preset, seeds=_make_seeds(seed_count), steps=steps)
    return seed_count * result.env_steps / result.seconds["train"]


def measure_jaxql_rate(seed_count: int, steps: int) -> float:
    return _measure_preset_rate(
        "dqn", "CartPole-v1", preset="reference", seed_count=seed_count, steps=steps
    )


def measure_jaxql_grid_rate(seed_count: int, steps: int) -> float:
    return _measure_preset_rate(
        "tabular", "Grid", preset="classic", seed_count=seed_count, steps=steps
    )


def measure_python_grid_rate(seed_count: int, steps: int) -> float:
    """Run Grid's classic preset in pure Python. Its rate is independent of `seed_count`."""
    alpha, gamma, epsilon, goal_state = 0.5, 0.9, 0.2, 4
    q_table, state = [[0.0, 0.0] for _ in range(goal_state + 1)], 0
    start_time = time.perf_counter()
    for _ in range(steps):
        left_value, right_value = q_table[state]
        if random.random() < epsilon or left_value == right_value:
            action = random.randrange(2)
        else:
            action = 1 if right_value > left_value else 0
        next_state = max(0, state + 2 * action - 1)
        target = 10.0 if next_state == goal_state else -1.0 + gamma * max(q_table[next_state])
        q_table[state][action] += alpha * (target - q_table[state][action])
        state = 0 if next_state == goal_state else next_state
    return steps / (time.perf_counter() - start_time)


if __name__ == "__main__":
    _, function_name, *arguments = sys.argv
    print(json.dumps(globals()[function_name](*map(int, arguments))))
