"""DQN's loss, replay, target network and presets."""

import functools
import itertools

import gymnasium
import jax
import numpy as np
import pytest
from helpers import Counter, make_clock, make_env_task, spawn_cli, wait_for_success

import jaxql
from jaxql.experiment.presets import find_preset
from jaxql.training import make_root_key


@pytest.mark.parametrize("loss", ["squared", "huber"])
@pytest.mark.parametrize("double", [False, True])
def test_dqn_loss_and_gradient_match_numpy(loss, double):
    rng, rows = np.random.default_rng(0), np.arange(32)
    params, target_params = (
        {"hidden": rng.normal(size=(4, 6)), "output": rng.normal(size=(6, 3))} for _ in range(2)
    )
    observation, next_observation = rng.normal(size=(2, 32, 4))
    action, reward = rng.integers(3, size=32), rng.normal(size=32)
    discount, weights = np.where(rng.random(32) < 0.7, 0.9, 0), rng.random(32)
    next_mask = rng.integers(3, size=(32, 1)) != np.arange(3)

    def predict(params, x):
        return (x @ params["hidden"]).clip(0) @ params["output"]

    selection_q = predict(params if double else target_params, next_observation)
    next_action = np.where(next_mask, selection_q, -np.inf).argmax(axis=1)
    target = reward + discount * predict(target_params, next_observation)[rows, next_action]
    td_errors = target - predict(params, observation)[rows, action]
    slopes = td_errors.clip(-1, 1) if loss == "huber" else 2 * td_errors
    losses = slopes * (td_errors - slopes / 2) if loss == "huber" else td_errors**2
    q_grad = -(weights * slopes / 32)[:, None] * np.eye(3)[action]
    hidden = (observation @ params["hidden"]).clip(0)
    expected_grads = {
        "output": hidden.T @ q_grad,
        "hidden": observation.T @ np.where(hidden > 0, q_grad @ params["output"].T, 0),
    }

    batch = jaxql.Batch(observation, action, reward, discount, next_observation)
    options = {"loss": loss, "double": double, "next_mask": next_mask, "weights": weights}
    loss_fn = functools.partial(jaxql.dqn_loss, predict=predict, batch=batch, **options)
    grad_fn = jax.jit(jax.value_and_grad(loss_fn, argnums=(0, 1), has_aux=True))
    (actual_loss, actual_errors), (grads, target_grads) = grad_fn(params, target_params)
    assert actual_loss == pytest.approx((weights * losses).mean(), rel=1e-5)
    np.testing.assert_allclose(actual_errors, td_errors, atol=1e-4)
    for name, expected in expected_grads.items():
        np.testing.assert_allclose(grads[name], expected, atol=1e-4)
        assert not np.any(target_grads[name])


def test_dqn_loss_accepts_traced_float_hyperparameters():
    # With two equal Q-values, the log-policy is -tau * log(2), and the entropy is its negative.
    index = np.zeros(1, np.int32)
    batch = jaxql.Batch(index, index, np.ones(1), np.full(1, 0.5), index)

    def compute_td_error(alpha, tau):
        settings = {"munchausen": True, "munchausen_alpha": alpha, "munchausen_tau": tau}
        q = jax.numpy.zeros((1, 2))
        _, td_errors = jaxql.dqn_loss(q, q, lambda q, states: q[states], batch, **settings)
        return td_errors[0]

    alphas, taus = np.float32([0.1, 0.9]), np.float32([0.2, 0.7])
    actual = jax.jit(jax.vmap(compute_td_error))(alphas, taus)
    np.testing.assert_allclose(actual, 1 + (0.5 - alphas) * taus * np.log(2), rtol=1e-5)


@pytest.fixture(scope="module")
def history():
    """The 13 states and 12 tallies of rounds of 4 steps, in episodes truncated after 3 steps."""
    sizes = {"num_envs": 1, "rollout_steps": 4, "batch_size": 2, "buffer_size": 64, "hidden": (4,)}
    periods = {"updates_per_round": 2, "target_period": 3, "learning_starts": 9, "tau": 0.25}
    agent = jaxql.DQN(n_step=2, gamma=0.5, reward_scale=2.0, cut_returns=False, **sizes, **periods)
    task = make_env_task(Counter())
    step = jax.jit(functools.partial(agent.step, task))
    states, tallies = [jax.jit(functools.partial(agent.init, task))(make_root_key(0))], []
    for round_index in range(12):
        state, tally = step(states[-1], make_root_key(round_index), make_clock(round_index))
        states.append(state)
        tallies.append(tally)
    return jax.device_get((states, tallies))


@pytest.mark.slow
def test_target_network_moves_by_tau_once_per_period(history):
    states, _ = history
    for round_count, (state, next_state) in enumerate(itertools.pairwise(states), start=1):
        tau = 0.25 if round_count % 3 == 0 else 0
        old_bias, online_bias = state.target_params["output_bias"], next_state.params["output_bias"]
        expected = (1 - tau) * old_bias + tau * online_bias
        np.testing.assert_allclose(next_state.target_params["output_bias"], expected, atol=1e-7)
    assert abs(states[-1].target_params["output_bias"]).max() > 1e-3


def test_updates_begin_at_learning_starts(history):
    states, tallies = history
    assert [tally.updates for tally in tallies] == [0, 0] + [2] * 10
    assert [state.params["output_bias"].any() for state in states[:4]] == [False] * 3 + [True]


def test_n_step_transitions_end_at_truncation_and_rollout_end(history):
    states, _ = history
    buffer = states[1].buffer
    assert buffer.observation_pairs[:4, :, 0].tolist() == [[0, 2], [1, 3], [2, 3], [0, 1]]
    _, rewards, discounts = buffer.scalar_fields[:4].T
    assert rewards.tolist() == [3, 3, 2, 2]
    assert discounts.tolist() == [0.25, 0.25, 0.5, 0.5]


@pytest.mark.slow
def test_metrics_match_hand_computation():
    """With no hidden layer and an observation of 0, Q is the output bias, which starts at 0."""
    sizes = {"num_envs": 1, "rollout_steps": 1, "updates_per_round": 1, "batch_size": 1}
    agent = jaxql.DQN(hidden=(), n_step=1, reward_scale=10, gamma=0, **sizes)
    train = jaxql.make_train(agent, make_env_task(Counter(1)), steps=1)
    _, metrics = jax.device_get(jax.jit(train)(make_root_key(0)))
    expected = {"length_sum": 1, "loss": 100, "td_error": 1, "grad_norm": 20, "q": 0}
    assert {name: metrics[name][0] for name in expected} == pytest.approx(expected)


def test_classic_epsilon_schedule_counts_episodes():
    agent = jaxql.DQN(**find_preset(jaxql.DQN, "CartPole-v1", "classic").settings)
    for episode in (0, 360, 580, 1400, 9999):
        actual = agent.get_epsilon(make_clock(episode, 10_000, episodic=True))
        assert actual == pytest.approx(max(0.01, 0.08 - 0.01 * episode / 200))


@pytest.mark.slow
def test_classic_preset_learns_after_2000_transitions_and_logs_every_20_episodes(cli):
    arguments = "--preset", "classic", "--episodes", 240, "--seeds", 2, "--out", "run"
    lines = cli("train", "dqn", "--env", "CartPole-v1", *arguments).splitlines()
    result = jaxql.load("run")
    np.testing.assert_array_equal(result.episode_returns, result.log.steps)
    np.testing.assert_array_equal(result.log.updates, np.where(result.curve_steps > 2000, 10, 0))
    assert result.updates > 0
    mean_return = result.episode_returns[:, 20:40].mean()
    buffer_size = result.curve_steps[:, 39].mean()
    expected = f"episode 40 score {mean_return:.1f} buffer {buffer_size:.0f} epsilon 7.8%"
    assert lines[1].split() == expected.split()


@pytest.mark.slow
def test_default_preset_solves_gymnasium_cartpole():
    result = jaxql.train("dqn", "CartPole-v1", seeds=range(1000, 1004))
    assert (result.final_returns >= 475).all()
    env = gymnasium.make("CartPole-v1")
    for run in range(4):
        policy, episode_return, done = result.policy(run), 0, False
        observation, _ = env.reset(seed=run)
        while not done:
            action = policy(observation)
            observation, reward, terminated, truncated, _ = env.step(action)
            episode_return, done = episode_return + reward, terminated or truncated
        assert type(action) is int
        assert episode_return >= 475


@pytest.mark.slow
def test_default_preset_finds_optimal_cliff_walking_policy():
    result = jaxql.train("dqn", "gymnasium:CliffWalking-v1", seeds=[1000])
    assert result.final_returns[0] == -13
    assert jaxql.optimality(result)["optimal"][0]


@pytest.mark.slow
def test_mountain_car_preset_compiles():
    """Its evaluation hangs LLVM at a low optimization level, so it runs in a subprocess."""
    process = spawn_cli("train", "dqn", "--env", "MountainCar-v0", "--seeds", 1, "--steps", 1024)
    try:
        stdout, _ = wait_for_success(process)
        assert "1,024 steps" in stdout
    finally:
        process.kill()
