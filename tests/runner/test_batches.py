"""Seeds, sweeps and budgets: no run depends on its batch or on the chunk length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TINY_DQN, Counter, assert_results_equal, make_plan

import jaxql
from jaxql.runner import hardware, trainer


def train_dqn(**options):
    return jaxql.train("dqn", "CartPole-v1", **{**TINY_DQN, "steps": 3200, **options})


def test_seed_is_independent_of_other_seeds():
    result = train_dqn(seeds=5)
    assert_results_equal(train_dqn(seeds=[3, 900, 0]), result, [0, 2], [3, 0])
    assert len(np.unique(result.parameters[0]["dense0_weight"], axis=0)) == 5


def test_result_is_independent_of_chunk_length(monkeypatch):
    baseline, calls = train_dqn(seeds=2), []
    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)
    assert_results_equal(train_dqn(seeds=2, on_progress=calls.append), baseline)
    assert [call.fraction for call in calls] == pytest.approx(np.arange(1, 101) / 100)
    assert (calls[-1].env_steps, calls[-1].runs_done) == (6400, 2)


def test_swept_variant_equals_separate_job():
    sweep = {"learning_rate": [1e-3, 1e-2], "env.length": [0.5, 2.0]}
    swept = train_dqn(seeds=3, sweep=sweep)
    assert swept.settings[9] == {"learning_rate": 1e-2, "env.length": 2.0}
    assert_results_equal(
        swept, train_dqn(seeds=3, learning_rate=1e-2, env_params={"length": 2}), slice(9, 12)
    )
    assert (swept.log.episodes[6:9] != swept.log.episodes[9:]).any()


def test_static_sweep_orders_runs_by_variant():
    options = {"seeds": 3, "steps": 500, "width": 2}
    swept = jaxql.train("tabular", "Grid", sweep={"gamma": [0.5, 0.9], "length": [4, 5]}, **options)
    assert swept.final_returns.tolist() == [8, 8, 8, 7, 7, 7] * 2
    separate = jaxql.train("tabular", "Grid", gamma=0.9, env_params={"length": 4}, **options)
    np.testing.assert_array_equal(swept.parameters[2]["table"], separate.parameters[0]["table"])


def test_diverged_run_is_reported_and_isolated():
    result = train_dqn(seeds=1, sweep={"learning_rate": [1e38, 3e-3]})
    assert result.diverged.tolist() == [True, False]
    assert_results_equal(result, train_dqn(seeds=1), [1])
    assert [group["diverged"] for group in jaxql.report(result).groups] == [1, 0]


@pytest.mark.parametrize(("steps", "expected_steps"), [(1, 32), (33, 64), (3233, 3264)])
def test_budget_rounds_up_to_whole_rounds(steps, expected_steps):
    result = train_dqn(seeds=1, steps=steps, epsilon_decay=0)
    assert (result.env_steps, result.updates) == (expected_steps, expected_steps / 16)
    assert result.curve_steps[0, -1] == expected_steps and 8 <= result.final_returns[0] <= 500


@pytest.mark.slow
def test_reported_steps_equal_env_count():
    result = jaxql.train("pqn", Counter(4), seeds=1, steps=1000, hidden=(), num_envs=3, width=1)
    assert result.env_steps == result.log.returns.sum() == 1056  # the reward is 1 per step
    assert result.updates == 11 * 16 and result.final_returns.tolist() == [4]


class ShortOrLong(Counter):
    """Half the episodes last 1 step, and half 21."""

    def step_env(self, key, state, action, params):
        _, state, reward, _, info = super().step_env(key, state, action, params)
        return jnp.int32(0), state, reward, state.start < 0.5, info

    def reset_env(self, key, params):
        return jnp.int32(0), super().reset_env(key, params)[1]

    def observation_space(self, params):
        return self.action_space()


@pytest.mark.slow
def test_evaluation_does_not_favour_short_episodes():
    result = jaxql.train("tabular", ShortOrLong(21), seeds=2, steps=1, eval_episodes=4000, width=2)
    reevaluated = jaxql.evaluate(result, 4000)
    assert [*result.final_returns, *reevaluated] == pytest.approx([11] * 4, abs=0.5)
    assert len({*result.final_returns, *reevaluated}) == 4


def test_memory_is_checked_before_anything_is_allocated(monkeypatch):
    monkeypatch.setattr(hardware, "get_host_memory", lambda: 10**9)
    with pytest.raises(jaxql.JaxqlError, match=r"one run needs about 8\.8 GB, and 1\.0 GB"):
        train_dqn(buffer_size=10**8, steps=10**8, device="cpu")
    with pytest.raises(jaxql.JaxqlError, match="the results need"):
        train_dqn(seeds=10**6)


def test_buffer_size_is_limited_by_budget():
    run = make_plan("dqn", "Grid", settings={"buffer_size": 10**9}).experiment.build_run(0)
    assert 200_000 <= run.agent.buffer_size < 400_000


@pytest.mark.slow
def test_result_is_independent_of_x64_mode():
    with jax.enable_x64(True):
        x64_result = train_dqn(seeds=2)
        q = x64_result.q_values(np.zeros(4))
    baseline = train_dqn(seeds=2)
    assert_results_equal(x64_result, baseline)
    np.testing.assert_array_equal(q, baseline.q_values(np.zeros(4)))


def test_train_writes_no_file_without_out(tmp_path):
    train_dqn(seeds=1)
    assert not list(tmp_path.iterdir())
