"""Environment resets within a rollout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Counter, make_clock, make_env_task

from jaxql.agents import rollout
from jaxql.envs import registry
from jaxql.training import make_root_key
from jaxql.xla.context import create_context, use_context


def collect_transitions(task, platform, step_count):
    """Return random-action transitions of 2 runs with 3 environments, `[run, time, env]`."""

    def step_fn(actor, carry, randomness, is_active):
        action = (randomness.uniform[:, 0] < 0.5).astype(jnp.int32)
        actor, transition = rollout.act(task, actor, action, randomness)
        return actor, None, transition

    def play_round(seed):
        key = make_root_key(seed)
        actor = rollout.start(task, key, (3,))
        _, _, transitions, _ = rollout.play(
            step_fn, task, actor, None, key, make_clock(), step_count
        )
        return transitions

    with use_context(create_context(platform)):
        return jax.device_get(jax.jit(jax.vmap(play_round))(np.arange(2, dtype=np.uint32)))


@pytest.mark.slow
def test_lazy_resets_match_precomputed_resets():
    factory, _ = registry.find_env("CartPole-v1")
    task = factory.make_task({"max_steps_in_episode": 14})
    lazy, precomputed = collect_transitions(task, "cpu", 50), collect_transitions(task, None, 50)
    assert (lazy.done.any(axis=(0, 2)) != lazy.done.all(axis=(0, 2))).any()
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), lazy, precomputed)


def test_cpu_resets_only_at_episode_ends():
    reset_calls = []

    class ResetRecordingEnv(Counter):
        def reset_env(self, key, params):
            jax.debug.callback(lambda: reset_calls.append(1))
            return super().reset_env(key, params)

    collect_transitions(make_env_task(ResetRecordingEnv(5)), "cpu", 22)
    jax.effects_barrier()
    assert len(reset_calls) == 1 + 22 // 5
