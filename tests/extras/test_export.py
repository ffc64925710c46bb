import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TINY_DQN, Doors, train_tabular

import jaxql

SMALL_RUN = {"seeds": 1, "steps": 640, "width": 1, "hidden": (8,)}
SMALL_RUN |= {"eval_episodes": 1, "eval_points": 0}
RNG = np.random.default_rng(0)


def run_onnx_model(path, *inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    input_names = [model_input.name for model_input in session.get_inputs()]
    return session.run(None, dict(zip(input_names, inputs, strict=True)))


@pytest.mark.parametrize(
    ("env", "hyperparameters", "observations"),
    [
        ("CartPole-v1", {}, np.float32(RNG.normal(size=(7, 4)))),
        (
            "MountainCar-v0",
            {"rescale_inputs": True, "head": "categorical", "dueling": True},
            np.float32(RNG.normal(size=(7, 2))),
        ),
        (
            "gymnasium:Taxi-v4",
            {"head": "implicit", "noisy": True},
            np.int32(RNG.integers(500, size=7)),
        ),
        ("Pong-misc", {"norm": "layer"}, np.float32(RNG.random((3, 30, 40, 3)) < 0.1)),
    ],
)
def test_exported_network_matches_q_values(env, hyperparameters, observations):
    result = jaxql.train("dqn", env, **TINY_DQN | SMALL_RUN | hyperparameters)
    path = jaxql.export(result, "policy.onnx")
    for batch in (observations, observations[:1]):
        q, actions = run_onnx_model(path, batch)
        np.testing.assert_allclose(q, result.q_values(batch), rtol=1e-4, atol=1e-4)
        np.testing.assert_array_equal(actions, q.argmax(axis=1))


def test_exported_table_takes_mask_input(cli):
    result = jaxql.train("tabular", "Coins", seeds=2, steps=3000, out="run")
    cli("export", "run", "--run", 1, "--out", "policy.onnx")
    states, mask = np.int32([1, 13, 13]), np.array([[1, 0, 0], [1, 1, 1], [1, 1, 0]], bool)
    q, _ = run_onnx_model("policy.onnx", states, mask)
    np.testing.assert_allclose(q, result.q_values(states, run=1, mask=mask), rtol=1e-6)


def test_exported_recurrent_policy_passes_memory():
    result = jaxql.train("pqn", "MemoryChain", recurrent=True, **SMALL_RUN)
    observations, memory = RNG.random((2, 3), np.float32), RNG.random((2, 8), np.float32)
    q, _, next_memory = run_onnx_model(jaxql.export(result, "policy.onnx"), observations, memory)
    expected = result.policy().choose_action(observations, memory)
    np.testing.assert_allclose(q, expected.q, atol=1e-4)
    np.testing.assert_allclose(next_memory, expected.memory, atol=1e-4)


class OffsetActionDoors(Doors):
    """Actions start at -1, and jax2onnx cannot convert `action_mask`."""

    def action_space(self, params):
        return gymnasium.spaces.Discrete(3, start=-1)

    def action_mask(self, observation, params):
        return jnp.array([jnp.argmin(jnp.ravel(observation)) // 2 == 0, True, True])


def test_export_decodes_actions_and_omits_mask_function():
    result = train_tabular(OffsetActionDoors())
    observations, mask = np.int32([0, 1]), np.ones((2, 3), bool)
    _, actions = run_onnx_model(jaxql.export(result, "policy.onnx"), observations, mask)
    assert actions.tolist() == result.policy()(observations).tolist() == [0, 1]
