import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, TINY_DQN, Doors, make_plan, train_tabular

import jaxql
from jaxql.runner.program import Stage
from jaxql.xla import compilation
from jaxql.xla.compilation import compile_and_call, disable_cache
from jaxql.xla.fusion import FUSED_KERNEL_NAME, fits_one_kernel
from jaxql.xla.jaxpr import TracedFunction

DQN_SETTINGS = {name: x for name, x in TINY_DQN.items() if name not in ("preset", "width")}


class TabularSubclass(jaxql.Tabular):
    pass


class NoisyDoors(Doors):
    """Doors with sampling, a scatter, a cumulative sum and a permutation in its reward."""

    def step_env(self, key, state, action, params):
        observation, state, reward, terminated, info = super().step_env(key, state, action, params)
        noise = jax.random.normal(key, (4,)).at[action].add(jax.random.exponential(key))
        noise = jax.random.permutation(key, noise[::-1].cumsum())
        reward += jax.random.choice(key, noise, p=jax.nn.softmax(noise))
        reward += jnp.arctan2(noise[0], noise[1])
        return observation, state, reward, terminated, info


def has_fused_kernel(agent, env, **request):
    """Return whether the compiled training loop calls a fused kernel."""
    plan = make_plan(agent, env, "cpu", seeds=2, width=2, **request)
    hlo = (
        plan.batches[0]
        .program.compile_stage(Stage.ADVANCE, 2, plan.devices[0])
        .executable.as_text()
    )
    return any(
        " call(" in line and 'xla_cpu_small_call="true"' in line and FUSED_KERNEL_NAME in line
        for line in hlo.splitlines()
    )


def test_custom_agent_and_environment_are_fused():
    assert has_fused_kernel(TabularSubclass(), Doors())


@pytest.mark.slow
def test_plain_mode_disables_fusion(monkeypatch):
    monkeypatch.setenv("JAXQL_PLAIN", "1")
    assert not has_fused_kernel(TabularSubclass(), Doors())


@pytest.mark.slow
def test_small_network_rollout_is_fused():
    assert has_fused_kernel("dqn", "CartPole-v1", preset="general", settings=DQN_SETTINGS)


@pytest.mark.slow
def test_rollout_with_constant_tables_is_fused():
    """XLA aborts if it moves Taxi's transition tables into the kernel."""
    assert has_fused_kernel("dqn", "gymnasium:Taxi-v4", settings=DQN_SETTINGS)


@pytest.mark.slow
def test_rewritten_environment_is_fused_with_equal_rewards(monkeypatch):
    assert has_fused_kernel("tabular", NoisyDoors(), settings={"gamma": 0.5})
    actual = train_tabular(NoisyDoors(), steps=500)
    monkeypatch.setenv("JAXQL_PLAIN", "1")
    expected = train_tabular(NoisyDoors(), steps=500)
    np.testing.assert_allclose(actual.log.returns, expected.log.returns, atol=1e-3)


def test_fused_math_functions_match_numpy():
    names = "tan asin acos atan sinh cosh asinh atanh log1p expm1 exp2 cbrt cumsum prod".split()  # noqa: SIM905
    x = np.linspace(-0.95, 0.9, 20, dtype=np.float32)

    def apply_functions(x):
        return {name: getattr(jnp, name)(x) for name in names}

    assert fits_one_kernel(TracedFunction(apply_functions, x))
    actual = compile_and_call(apply_functions, x)
    for name in names:
        np.testing.assert_allclose(actual[name], getattr(np, name)(x), rtol=1e-5, err_msg=name)


@pytest.fixture
def invalid_compiler_option(monkeypatch):
    """Make XLA reject every optimized program."""

    def get_invalid_options(context, skip_optimization):
        return {"xla_no_such_option": 1} if context.platform else {}

    monkeypatch.setattr(compilation, "get_compiler_options", get_invalid_options)
    with disable_cache():
        yield


@pytest.mark.slow
def test_training_falls_back_to_plain_jax(invalid_compiler_option, caplog):
    assert train_tabular(Doors()).final_returns.tolist() == [10, 10]
    assert "plain JAX" in caplog.text
    assert "xla_no_such_option" in caplog.text


def test_compile_and_call_falls_back_to_plain_jax(invalid_compiler_option):
    assert compile_and_call(jnp.negative, np.int32(2)) == -2


@pytest.mark.slow
def test_loop_invariant_intrinsic_compiles():
    """This runs in a subprocess, because a call into LLVM cannot be interrupted."""
    script = """
import jax, jax.numpy as jnp, jaxql
from helpers import Doors, DoorState

class Drift(Doors):
    def reset_env(self, key, params):
        row = jax.random.uniform(key, (6,)) + jax.random.normal(key)
        return 0, DoorState(time=0, door=row)

    def step_env(self, key, state, action, params):
        row = jnp.sin(state.door + jax.random.normal(key) + action)
        return 0, DoorState(time=state.time + 1, door=row), row.sum(), row[0] > 0, {}

jaxql.train("tabular", Drift(), seeds=1, steps=100, gamma=0.5)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", check=True, timeout=120)
