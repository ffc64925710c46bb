"""Training gives the same result with the XLA optimizations as with `JAXQL_PLAIN=1`."""

import jax
import numpy as np
import pytest
from helpers import TINY_DQN, Doors

import jaxql
from jaxql.xla import layers
from jaxql.xla.context import create_context, use_context
from jaxql.xla.fusion import FUSED_KERNEL_NAME, fuse_kernel
from jaxql.xla.jaxpr import TracedFunction

TINY_PQN = {"hidden": (8,), "num_envs": 4, "rollout_steps": 8, "minibatches": 2, "width": 2}
CONVOLUTION = {"filters": 4, "steps": 160}


@pytest.mark.parametrize(
    ("value", "expected_platform"), [("1", None), ("true", None), ("0", "cpu"), (" Off", "cpu")]
)
def test_environment_variable_selects_plain_mode(value, expected_platform, monkeypatch):
    monkeypatch.setenv("JAXQL_PLAIN", value)
    assert create_context("cpu").platform == expected_platform


def test_plain_mode_traces_no_optimization(monkeypatch):
    def trace_layer():
        weight = np.ones((4, 4), np.float32)
        with use_context(create_context("cpu", is_small=True)):
            traced = TracedFunction(lambda x: layers.rms_norm(layers.matmul(x, x)), weight)
            return str(jax.make_jaxpr(fuse_kernel(traced))(weight))

    monkeypatch.delenv("JAXQL_PLAIN", raising=False)
    optimized_jaxpr = trace_layer()
    monkeypatch.setenv("JAXQL_PLAIN", "1")
    plain_jaxpr = trace_layer()
    for marker in (FUSED_KERNEL_NAME, "optimization_barrier", "custom_vjp_call"):
        assert marker in optimized_jaxpr
        assert marker not in plain_jaxpr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env", "options"),
    [
        pytest.param("tabular", Doors(), {"steps": 3000, "gamma": 0.5, "width": 2}, id="tabular"),
        pytest.param("dqn", "CartPole-v1", TINY_DQN | {"steps": 320}, id="dqn"),
        pytest.param("pqn", "CartPole-v1", TINY_PQN | {"steps": 320}, id="pqn"),
        pytest.param("pqn", "Breakout-MinAtar", TINY_PQN | CONVOLUTION, id="convolution"),
    ],
)
def test_plain_mode_trains_same_parameters(agent, env, options, monkeypatch):
    monkeypatch.delenv("JAXQL_PLAIN", raising=False)
    actual = jaxql.train(agent, env, seeds=2, **options)
    monkeypatch.setenv("JAXQL_PLAIN", "1")
    expected = jaxql.train(agent, env, seeds=2, **options)
    if "filters" in options:
        assert any("conv" in name for name in actual.parameters[0])
    assert actual.log.updates.sum() > 0
    np.testing.assert_array_equal(actual.log.returns, expected.log.returns)
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5),
        actual.parameters,
        expected.parameters,
    )
