"""Tabular n-step returns, eligibility traces and Dyna-Q, against Sutton and Barto's pseudocode."""

import jax
import numpy as np
import pytest
from helpers import make_clock, make_env_task, make_random_mdp

import jaxql
from jaxql.components.tables import DynaModel, ModelTransition
from jaxql.envs import Coins, FiniteMDP
from jaxql.training import make_root_key


def record_round(env, **overrides):
    """Return the state after one round, and the round's transitions."""
    task = make_env_task(env)
    agent = jaxql.Tabular(gamma=0.8, epsilon=0.4, rollout_steps=200).replace(**overrides)

    @jax.jit
    def play_round(key):
        return agent.play_round(task, agent.init(task, key), key, make_clock(), record=True)

    state, _, records = jax.device_get(play_round(make_root_key(0)))
    return state, records.transition


@pytest.mark.parametrize(
    "rule",
    [
        "q_learning",
        pytest.param("sarsa", marks=pytest.mark.slow),
        pytest.param("expected_sarsa", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("settings", [{"n_step": 3}, {"trace_decay": 0.7}], ids=str)
def test_multi_step_updates_match_loop(rule, settings):
    # This MDP has no episode ends, so every next action is recorded.
    final_state, transitions = record_round(FiniteMDP(*make_random_mdp(1)), rule=rule, **settings)
    next_actions = [*transitions.action[1:], final_state.carry.next_action]
    q, traces, pending_cells, pending_rewards = np.zeros((5, 2)), np.zeros((5, 2)), [], []
    for time, next_action in enumerate(next_actions):
        cell = transitions.observation[time], transitions.action[time]
        reward, next_q = transitions.reward[time], q[transitions.next_observation[time]].copy()
        if rule == "q_learning":
            next_value = next_q.max()
        elif rule == "sarsa":
            next_value = next_q[next_action]
        else:
            next_value = 0.6 * next_q.max() + 0.4 * next_q.mean()
        is_cut = rule == "q_learning" and next_q[next_action] < next_q.max()

        if "trace_decay" in settings:
            traces[cell] = 1
            q += 0.5 * (reward + 0.8 * next_value - q[cell]) * traces
            traces *= 0 if is_cut else 0.8 * 0.7
            continue
        pending_cells.append(cell)
        pending_rewards.append(reward)
        while pending_cells and (is_cut or len(pending_cells) == 3):
            n_step_return = np.polyval([next_value, *reversed(pending_rewards)], 0.8)
            oldest_cell = pending_cells.pop(0)
            pending_rewards.pop(0)
            q[oldest_cell] += 0.5 * (n_step_return - q[oldest_cell])
    np.testing.assert_allclose(final_state.params[0], q, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"n_step": 8}, {"trace_decay": 1}], ids=str)
def test_terminal_reward_updates_only_steps_of_its_episode(settings):
    chain = FiniteMDP(np.eye(4, k=1)[:, None], [[0], [0], [8], [0]], terminal=[3])
    state, _ = record_round(chain, gamma=0.5, rollout_steps=6, **settings)
    np.testing.assert_allclose(state.params[0, :3, 0], 0.75 * np.array([2, 4, 8]))


def test_dyna_model_samples_latest_outcome_of_visited_pairs():
    outdated = ModelTransition(0, 1, reward=9.0, next_state=1, terminated=False, next_mask=None)
    terminal = ModelTransition(1, 0, reward=4.0, next_state=2, terminated=True, next_mask=None)
    latest = outdated._replace(reward=1.0)
    record_transition = jax.jit(DynaModel.record_transition)
    model = DynaModel.init(num_states=3, num_actions=2, has_mask=False)
    for transition in (outdated, terminal, latest):
        model = record_transition(model, transition, True)
    model = record_transition(model, outdated._replace(state=2), False)
    samples = [jax.jit(DynaModel.sample_transition)(model, x) for x in (0.9, 0.1, 0.6)]
    assert samples == [terminal, latest, terminal]


def test_dyna_converges_to_masked_values_in_few_steps():
    env, reachable_states = Coins((2, 3), 7, goal_reward=2), [2, 3, 4, 5, 7]
    state, _ = record_round(env, planning_steps=30, epsilon=1.0, rollout_steps=60)
    expected = jaxql.value_iteration(env, 0.8)[reachable_states]
    is_legal = np.isfinite(expected)
    actual = state.params[0, reachable_states]
    np.testing.assert_allclose(actual[is_legal], expected[is_legal], atol=1e-3)
