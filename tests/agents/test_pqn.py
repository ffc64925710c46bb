"""PQN's targets and its recurrent state."""

import jax
import numpy as np
import pytest
from helpers import Counter, make_clock, make_env_task

import jaxql
from jaxql.agents.pqn import Minibatch
from jaxql.envs import registry
from jaxql.training import make_root_key
from jaxql.xla.context import create_context, use_context

ONE_STEP_PQN = jaxql.PQN(
    hidden=(4,), reward_scale=1.0, normalize_observations=False, td_lambda=0.0, gamma=0.5
)


def compute_episode_q_values(agent, task, params, step_count):
    """Return the Q-values of a `Counter` episode's observations, computed one step at a time."""
    memory, q_values = agent.blank_memory(1), []
    for time in range(step_count):
        q, memory = agent.observe(task, params, np.float32([[time]]), memory)
        q_values.append(q[0])
    return q_values


@pytest.mark.slow
def test_recurrent_policy_recalls_first_observation():
    settings = {"recurrent": True, "hidden": (16,), "rollout_steps": 24}
    result = jaxql.train("pqn", "MemoryChain", seeds=1, steps=100_000, width=1, **settings)
    assert result.final_returns[0] == 1
    policy = result.policy()
    for bit in (0, 1, 0):
        policy.reset()
        observations = [[1, 0, 2 * bit - 1]] * 2 + [[1 - time / 5, 0, 0] for time in range(1, 5)]
        assert [policy(observation) for observation in observations][-1] == bit
    with pytest.raises(jaxql.JaxqlError, match=r"policy\.act"):
        jax.jit(policy)(np.zeros(3))


@pytest.mark.slow
def test_recurrent_loss_continues_acting_memory_and_resets_between_episodes():
    agent = ONE_STEP_PQN.replace(recurrent=True, num_envs=2, rollout_steps=5, minibatches=1)
    task = make_env_task(Counter(3))

    @jax.jit
    def run_second_round(key):
        params, _, collector = agent.init(task, key)
        _, collector, _, _ = agent.collect(task, params, collector, key, make_clock())
        _, _, trajectory, _ = agent.collect(task, params, collector, key, make_clock())
        by_env = jax.tree.map(lambda x: x.swapaxes(0, 1), trajectory.transitions)
        batch = Minibatch(
            by_env.observation, by_env.action, by_env.reward, by_env.done, collector.memory
        )
        _, (loss_q, _) = agent.loss_fn(task, params, batch)
        return loss_q, by_env.action, compute_episode_q_values(agent, task, params, 3)

    loss_q, action, episode_q = jax.device_get(run_second_round(make_root_key(0)))
    expected = np.array(episode_q)[[2, 0, 1, 2, 0], action]
    np.testing.assert_allclose(loss_q.reshape(5, 2).T, expected, atol=1e-6)


@pytest.mark.parametrize(
    "platform",
    [
        "cpu",
        pytest.param("gpu", marks=pytest.mark.slow),
        pytest.param(None, marks=pytest.mark.slow),
    ],
)
def test_target_bootstraps_from_final_observation_at_truncation(platform):
    agent = ONE_STEP_PQN.replace(num_envs=8, rollout_steps=30, reward_scale=0.5)
    factory, _ = registry.find_env("CartPole-v1")
    task = factory.make_task({"max_steps_in_episode": 14})

    def compute_targets(seed):
        key = make_root_key(seed)
        params, _, collector = agent.init(task, key)
        _, _, trajectory, _ = agent.collect(task, params, collector, key, make_clock())
        transitions = trajectory.transitions
        next_q = agent.q_values(task, params, transitions.next_observation.reshape(-1, 4))
        next_value = next_q.max(axis=-1).reshape(30, 8)
        return agent.compute_targets(task, params, trajectory), next_value, transitions

    with use_context(create_context(platform)):
        outputs = jax.jit(jax.vmap(compute_targets))(np.arange(2, dtype=np.uint32))
    actual, next_value, transitions = jax.device_get(outputs)
    assert transitions.truncated[:, :-1].any()
    assert transitions.terminated.any()
    expected = 0.5 * (1 + np.where(transitions.terminated, 0, 0.5 * next_value))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.slow
def test_recurrent_target_uses_memory_of_current_episode():
    agent = ONE_STEP_PQN.replace(recurrent=True, num_envs=1, rollout_steps=3)
    task = make_env_task(Counter(3))

    @jax.jit
    def compute_targets(key):
        params, _, collector = agent.init(task, key)
        _, _, trajectory, _ = agent.collect(task, params, collector, key, make_clock())
        episode_q = compute_episode_q_values(agent, task, params, 4)
        return agent.compute_targets(task, params, trajectory)[:, 0], episode_q

    actual, episode_q = jax.device_get(compute_targets(make_root_key(0)))
    np.testing.assert_allclose(actual, 1 + 0.5 * np.max(episode_q[1:], axis=-1), atol=1e-6)
