"""Distributional heads and Munchausen targets, against Python loops and known distributions."""

import jax
import numpy as np
import pytest
from helpers import Counter, make_clock, make_env_task
from scipy.special import log_softmax, softmax

import jaxql
from jaxql.components import heads
from jaxql.envs import FiniteMDP
from jaxql.training import make_root_key

SUPPORT, FRACTIONS = np.linspace(-2, 3, 6), np.array([0.1, 0.2, 0.4, 0.5, 0.7, 0.95])
HEADS = {
    "scalar": heads.ScalarHead(),
    "categorical": heads.CategoricalHead(6, -2.0, 3.0),
    "quantile": heads.QuantileHead(FRACTIONS),
}


def compute_atom_loss(head, outputs, atom):
    """Return the loss of one action's `outputs` against a target with the single value `atom`."""
    if head == "scalar":
        return (atom - outputs[0]) ** 2
    if head == "categorical":
        index, fraction = divmod(np.clip(atom, -2, 3 - 1e-9) + 2, 1)
        return -log_softmax(outputs)[int(index) : int(index) + 2] @ [1 - fraction, fraction]
    total = 0
    for fraction, error in zip(FRACTIONS, atom - outputs, strict=True):
        huber = abs(error) - 0.01 if abs(error) > 0.02 else error**2 / 0.04
        total += (1 - fraction if error < 0 else fraction) * huber
    return total / len(FRACTIONS)


def compute_reference_loss(agent, table, target_table, batch, masks):
    """Return the mean loss, for tables of outputs that are indexed by `[state, action]`."""

    def get_distribution(outputs):
        if agent.head == "categorical":
            return np.broadcast_to(SUPPORT, outputs.shape), softmax(outputs, axis=-1)
        return outputs, np.full(outputs.shape, 1 / outputs.shape[-1])

    def compute_q_values(outputs, mask):
        return np.where(mask, np.multiply(*get_distribution(outputs)).sum(axis=-1), -1e9)

    total, tau = 0, agent.munchausen_tau
    for row in zip(*batch, *masks, strict=True):
        state, action, reward, discount, next_state, mask, next_mask = row
        next_q = compute_q_values((table if agent.double else target_table)[next_state], next_mask)
        policy = np.eye(3)[next_q.argmax()]
        if agent.munchausen:
            policy = softmax(next_q / tau)
            log_policy = log_softmax(compute_q_values(target_table[state], mask) / tau)
            bonus = np.clip(tau * log_policy[action], -1, 0)
            reward += 0.9 * bonus - discount * tau * policy @ log_softmax(next_q / tau)
        atoms, probabilities = (policy @ x for x in get_distribution(target_table[next_state]))
        for atom, probability in zip(reward + discount * atoms, probabilities, strict=True):
            total += probability * compute_atom_loss(agent.head, table[state, action], atom)
    return total / len(batch.action)


@pytest.mark.parametrize(
    ("double", "munchausen"),
    [
        (False, False),
        (True, True),
        pytest.param(False, True, marks=pytest.mark.slow),
        pytest.param(True, False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("head", HEADS)
def test_loss_matches_loop(head, double, munchausen):
    rng = np.random.default_rng(0)
    table, target_table = rng.normal(size=(2, 5, 3, HEADS[head].size))
    (state, next_state), action = rng.integers(5, size=(2, 24)), rng.integers(3, size=24)
    reward, discount = rng.normal(size=24), np.where(rng.random(24) < 0.8, 0.9, 0)
    batch = jaxql.Batch(state, action, reward, discount, next_state)
    masks = np.arange(3) != (action[:, None] + 1) % 3, np.arange(3) != rng.integers(3, size=(24, 1))
    agent = jaxql.DQN(head=head, double=double, munchausen=munchausen, munchausen_tau=0.5)

    def predict(table, states, pass_index):
        return table[states], HEADS[head]

    def compute_loss(table, target_table):
        loss, _ = agent.loss_fn(predict, table, target_table, batch, masks, 1.0)
        return loss

    grad_fn = jax.jit(jax.value_and_grad(compute_loss, argnums=(0, 1)))
    actual, (grad, target_grad) = jax.device_get(grad_fn(table, target_table))
    expected = compute_reference_loss(agent, table, target_table, batch, masks)
    assert actual == pytest.approx(expected, rel=1e-4)
    assert grad.any()
    assert not target_grad.any()


def make_lottery_mdp():
    """In state 0, action 0 terminates with 100. Action 1 leads to a random reward of 0 or 400."""
    transitions, rewards = np.zeros((2, 4, 2, 4))
    transitions[0, 0, 2] = transitions[0, 1, 1] = 1
    transitions[1, :, 2:] = 0.25, 0.75
    rewards[0, 0, 2], rewards[1, :, 3] = 100, 400
    return FiniteMDP(transitions, rewards, terminal=[2, 3])


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        {"head": "categorical", "double": True, "dueling": True},
        {"head": "quantile", "n_step": 2},
        {"head": "implicit"},
    ],
    ids=lambda overrides: overrides["head"],
)
def test_head_learns_true_mean_and_distribution(overrides):
    env = make_lottery_mdp()
    sizes = {"hidden": (32,), "batch_size": 64, "updates_per_round": 24, "atoms": 24, "n_step": 1}
    settings = sizes | {"gamma": 0.5, "epsilon": 1, "learning_rate": 0.01} | overrides
    result = jaxql.train("dqn", env, seeds=1, steps=40_000, width=1, **settings)
    expected_q = jaxql.value_iteration(env, 0.5)[:2]
    np.testing.assert_allclose(result.q_values([0, 1]), expected_q, atol=12)
    atoms, probabilities = result.distribution(0)
    masses = [
        [probabilities[action, abs(atoms[action] - value) < 40].sum() for value in (0, 100, 200)]
        for action in (0, 1)
    ]
    np.testing.assert_allclose(masses, [[0, 1, 0], [0.25, 0, 0.75]], atol=0.09)
    axes = jaxql.plots.distribution(result, 0, out="distribution.png")
    assert axes.lines[1].get_ydata()[-1] == pytest.approx(1)


def test_quantile_fractions_are_midpoints_or_stratified_samples():
    assert heads.make_quantile_fractions(4).tolist() == [0.125, 0.375, 0.625, 0.875]
    keys = jax.random.split(jax.random.key(0), 500)
    fractions = jax.vmap(lambda key: heads.make_quantile_fractions(4, key))(keys)
    offsets = np.asarray(fractions) * 4 - np.arange(4)
    assert 0 <= offsets.min() < 0.02
    assert 0.98 < offsets.max() <= 1


@pytest.mark.slow
def test_noise_key_is_unique_per_forward_pass_and_absent_from_greedy_policy():
    noise_keys = []

    def record_key(key_data):
        noise_keys.append(key_data.tobytes())

    class KeyRecordingDQN(jaxql.DQN):
        def predict(self, task, params, observations, memory=None, fractions=None, noise_key=None):
            if noise_key is not None:
                jax.debug.callback(record_key, jax.random.key_data(noise_key))
            return super().predict(task, params, observations, memory, fractions, noise_key)

    sizes = {"hidden": (4,), "num_envs": 2, "rollout_steps": 5, "batch_size": 4, "buffer_size": 16}
    agent = KeyRecordingDQN(noisy=True, double=True, updates_per_round=2, **sizes)
    task = make_env_task(Counter())

    @jax.jit
    def train_and_act(key):
        state, _ = agent.step(task, agent.init(task, key), key, make_clock())
        return agent.act(task, state.params, np.zeros((1, 1), np.float32)).q

    jax.block_until_ready(train_and_act(make_root_key(0)))
    jax.effects_barrier()
    assert len(set(noise_keys)) == len(noise_keys) == 5 + 2 * 3  # 5 steps, 2 updates of 3 passes
