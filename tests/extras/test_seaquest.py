"""Seaquest triggers the argmax and scatter rules of `rewrite_for_cpu`, and is slow to compile."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np

from jaxql.xla.context import create_context, use_context
from jaxql.xla.jaxpr import TracedFunction
from jaxql.xla.rewriting import rewrite_for_cpu


def test_rewritten_seaquest_is_bit_identical():
    env, params = gymnax.make("Seaquest-MinAtar")
    key = jax.random.key(0)
    _, initial_state = env.reset_env(key, params)

    def step(state, key):
        action = jax.random.choice(key, jnp.array([1, 3, 4, 5, 5]))
        observation, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return state, {"observation": observation, "reward": reward, "terminated": terminated}

    def run_episodes(step_fn):
        rollout = jax.vmap(lambda keys: jax.lax.scan(step_fn, initial_state, keys))
        with use_context(create_context("cpu")):
            compiled = jax.jit(rollout, compiler_options={"xla_backend_optimization_level": 0})
            return compiled(jax.random.split(key, (4, 150)))

    with use_context(create_context("cpu")):
        rewritten_step = rewrite_for_cpu(TracedFunction(step, initial_state, key))
    final_state, outputs = run_episodes(step)
    assert outputs["reward"].sum() > 0
    jax.tree.map(
        np.testing.assert_array_equal, run_episodes(rewritten_step), (final_state, outputs)
    )
