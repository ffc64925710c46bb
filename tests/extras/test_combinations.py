"""Random valid combinations of features, at tiny sizes and odd batch widths.

Consecutive cases cycle through the agents. `JAXQL_TEST_MIXES=100` runs 100 cases.
"""

import os
import random
import signal

import gymnasium
import jax
import numpy as np
import pytest
from helpers import Counter, Doors, assert_results_equal, make_cycle_mdp

import jaxql
from jaxql.errors import Interrupted
from jaxql.runner import trainer

AGENTS = ("dqn", "pqn", "tabular")
CASE_COUNT = int(os.environ.get("JAXQL_TEST_MIXES", 2 * len(AGENTS)))
ONNX_DTYPES = {"tensor(bool)": bool, "tensor(int32)": np.int32, "tensor(float)": np.float32}


class MaskedDoors(Doors):
    def action_mask(self, observation, params):
        return np.arange(3) != (observation + 1) % 3


class NestedObservationDoors(Doors):
    def reset_env(self, key, params):
        sign, state = super().reset_env(key, params)
        return {"sign": sign, "rest": (sign * np.ones((4, 3, 1)), jax.random.normal(key))}, state

    def observation_space(self, params):
        return gymnasium.spaces.Dict(sign=gymnasium.spaces.Discrete(3))


class MultiDiscreteDoors(Doors):
    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action.sum(), params)

    def action_space(self, params):
        return gymnasium.spaces.MultiDiscrete([2, 2], start=[0, -1])


DISCRETE_ENVS = (
    MaskedDoors(),
    MultiDiscreteDoors(),
    make_cycle_mdp(),
    "Coins",
    "DynaMaze",
    "gymnasium:FrozenLake-v1",
    "gymnasium:Blackjack-v1",
)
CONTINUOUS_ENVS = (NestedObservationDoors(), Counter(), "gymnasium:CartPole-v1", "Catch", "DeepSea")


def sample_flags(rng, *names):
    return {name: rng.random() < 0.5 for name in names}


def sample_tabular_options(rng):
    rule = rng.choice(["q_learning", "q_learning", "sarsa", "expected_sarsa", "double_q"])
    extensions = [{}]
    if rule != "double_q":
        extensions += [{"n_step": 3}, {"trace_decay": 0.5}]
    if rule == "q_learning":
        extensions.append({"planning_steps": 2})
    return {"rule": rule, **rng.choice(extensions)}


def sample_network_options(rng):
    return {
        "hidden": rng.choice([(1,), (5, 3), (7, 130, 70)]),
        "norm": rng.choice(["rms", "layer", "none"]),
        **sample_flags(rng, "dueling", "cut_returns"),
    }


def sample_dqn_options(rng):
    return {
        "head": rng.choice(["scalar", "categorical", "quantile", "implicit"]),
        "batch_size": rng.choice([1, 7]),
        "buffer_size": 50,
        "updates_per_round": 2,
        **sample_flags(rng, "double", "prioritized", "noisy", "munchausen"),
        **sample_network_options(rng),
    }


def sample_pqn_options(rng):
    return {"minibatches": 1, **sample_flags(rng, "recurrent"), **sample_network_options(rng)}


OPTION_SAMPLERS = {
    "dqn": sample_dqn_options,
    "pqn": sample_pqn_options,
    "tabular": sample_tabular_options,
}


def sample_case(agent, rng):
    """Return an environment and options for `jaxql.train` that `agent` must accept."""
    env = rng.choice(DISCRETE_ENVS if agent == "tabular" else DISCRETE_ENVS + CONTINUOUS_ENVS)
    options = {
        "seeds": rng.choice([1, 3]),
        "width": rng.choice([1, 3, 5]),
        "eval_episodes": rng.choice([1, 9]),
        **OPTION_SAMPLERS[agent](rng),
    }
    if agent != "pqn" and rng.random() < 1 / 3:
        options["episodes"] = 12
    else:
        options |= {"steps": 600, "rollout_steps": 6}
        if agent != "tabular":
            options["num_envs"] = rng.choice([1, 3])
    if env in CONTINUOUS_ENVS:
        options |= sample_flags(rng, "normalize_observations")
    if rng.random() < 0.5:
        options["sweep"] = {"gamma": [0.5, 0.9]}
    return env, options


def compute_onnx_q_values(result, observation):
    """Export the policy, and return its Q-values with no action masked and a zero memory."""
    import onnxruntime

    session = onnxruntime.InferenceSession(jaxql.export(result, "policy.onnx"))
    observation_leaves, inputs = iter(jax.tree.leaves(observation)), {}
    for spec in session.get_inputs():
        if spec.name.startswith("observation"):
            row = next(observation_leaves)
        elif spec.name == "mask":
            row = np.ones(spec.shape[1])
        else:
            row = np.zeros(spec.shape[1])
        inputs[spec.name] = np.stack([row, row]).astype(ONNX_DTYPES[spec.type])
    batch_q_values, *_ = session.run(None, inputs)
    return batch_q_values[1]


@pytest.mark.parametrize(
    ("agent", "seed"), [(AGENTS[seed % len(AGENTS)], seed) for seed in range(CASE_COUNT)]
)
def test_combination_trains_resumes_warm_starts_and_exports(agent, seed, monkeypatch):
    env, options = sample_case(agent, random.Random(seed))
    uninterrupted = jaxql.train(agent, env, **options)
    assert not uninterrupted.diverged.any()
    assert np.isfinite(uninterrupted.eval_returns).all()

    def interrupt_training(progress):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)
    with pytest.raises(Interrupted):
        jaxql.train(agent, env, **options, out="run", on_progress=interrupt_training)
    assert_results_equal(jaxql.resume("run", env=env), uninterrupted)

    warm_started = jaxql.train(start=uninterrupted)
    run, _ = warm_started.restore_run()
    observation = jax.tree.map(lambda x: np.full(x.shape, 1), run.task.observation_spec.example)
    q_values = warm_started.q_values(observation)
    assert (
        q_values[warm_started.policy().choose_action(observation).action]
        == q_values.max()
        > -np.inf
    )

    is_legal = q_values > -np.inf
    onnx_q_values = compute_onnx_q_values(warm_started, observation)
    np.testing.assert_allclose(onnx_q_values[is_legal], q_values[is_legal], rtol=1e-3, atol=1e-4)
