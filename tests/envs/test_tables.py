"""The table formats of `FiniteMDP`, and the maps of `GridWorld`."""

import itertools

import numpy as np
import pytest
from helpers import make_random_mdp, train_tabular
from PIL import Image
from scipy import sparse

import jaxql
from jaxql.envs import FiniteMDP, GridWorld


def make_four_by_three_tables():
    """Return Russell and Norvig's 4x3 world. The goal is state 10, and the pit state 6."""
    cells = [(x, y) for y in range(3) for x in range(4) if (x, y) != (1, 1)]
    transitions, moves = np.zeros((11, 4, 11)), [(0, 1), (1, 0), (0, -1), (-1, 0)]
    for (state, (x, y)), action in itertools.product(enumerate(cells), range(4)):
        for rotation, probability in ((0, 0.8), (1, 0.1), (-1, 0.1)):
            right, up = moves[(action + rotation) % 4]
            target = (x + right, y + up)
            next_state = cells.index(target) if target in cells else state
            transitions[state, action, next_state] += probability
    rewards = np.full(11, -0.04)
    rewards[[10, 6]] = 1, -1
    return transitions, rewards


def test_terminal_rewards_option_sets_values():
    transitions, rewards = make_four_by_three_tables()
    pair_rewards = np.tile(rewards[:, None], 4)
    for env in (
        FiniteMDP(transitions, rewards, [10, 6]),
        FiniteMDP(transitions, pair_rewards, [10, 6], terminal_rewards="pay"),
    ):
        values = jaxql.value_iteration(env, 1).max(axis=1)
        assert values[[0, 9, 10, 6]] == pytest.approx([0.705, 0.918, 1, -1], abs=1e-3)
    with pytest.raises(jaxql.JaxqlError, match="terminal_rewards"):
        FiniteMDP(transitions, pair_rewards, [10, 6])
    env = FiniteMDP(transitions, pair_rewards, [10, 6], terminal_rewards="ignore")
    assert jaxql.value_iteration(env, 1)[0].max() == pytest.approx(-0.201, abs=1e-3)


@pytest.mark.slow
def test_terminal_rewards_are_received_in_training():
    env = FiniteMDP(*make_four_by_three_tables(), terminal=[10, 6])
    result = train_tabular(env, gamma=1, steps=50_000, learning_rate=0.05, eval_episodes=2000)
    assert result.final_returns == pytest.approx([0.705] * 2, abs=0.04)


@pytest.mark.parametrize("state_count", [2, 5])
def test_table_layouts_give_equal_values(state_count):
    transitions = make_random_mdp(0, state_count)[0]
    rewards = np.random.default_rng(1).normal(size=transitions.shape)
    expected = np.zeros((state_count, 2))
    for _ in range(100):
        expected = (transitions * (rewards + 0.5 * expected.max(axis=1))).sum(axis=-1)
    action_first = transitions.swapaxes(0, 1), rewards.swapaxes(0, 1)
    envs = [
        FiniteMDP(transitions.tolist(), (transitions * rewards).sum(axis=-1)),
        FiniteMDP(*action_first, layout="action_first" if state_count == 2 else None),
        FiniteMDP(*([sparse.csr_matrix(x) for x in table] for table in action_first)),
        FiniteMDP(*(sparse.coo_array(x.reshape(-1, state_count)) for x in (transitions, rewards))),
    ]
    for env in envs:
        np.testing.assert_allclose(jaxql.value_iteration(env, 0.5), expected)


def make_large_masked_mdp():
    count = 10_000
    forward, mask = sparse.eye_array(count, k=1), np.ones((count, 3), bool)
    mask[:, 2] = False  # its rows are empty, and its reward would be the best
    tables = [sparse.eye_array(count), forward, 0 * forward]
    return FiniteMDP(
        tables,
        np.tile([-2, -1, 9], (count, 1)),
        terminal=[count - 1],
        start=count - 4,
        mask=mask,
        terminal_rewards="ignore",
    )


def test_large_sparse_mdp_is_solved():
    assert jaxql.value_iteration(make_large_masked_mdp(), 0.5)[-2].tolist() == [-2.5, -1, -np.inf]


@pytest.mark.slow
def test_large_sparse_mdp_trains():
    assert train_tabular(make_large_masked_mdp()).final_returns.tolist() == [-3, -3]


def test_gridworld_values_match_manual_solution():
    expected = np.array(
        [[-4, -3, -3, -4], [-3, -3, -2, -4], [0] * 4, [-4, -2, -3, -3], [-3, -1, -2, -3], [0] * 4]
    )
    for text in ("S.#\n..G", "\ufeff\r\n  s . #\r\n  . . g \r\n\r\n", ["S.#", "..G"]):
        np.testing.assert_array_equal(jaxql.value_iteration(GridWorld(text), 1), expected)


def test_gridworld_applies_slip_and_cliffs():
    model = GridWorld("...\nSCG", slip=0.2).tables
    outcomes = zip(model.probability[3, 0], model.next_state[3, 0], model.reward[3, 0], strict=True)
    assert sorted(outcomes) == [(0.1, 3, -100), (0.1, 3, -1), (0.8, 0, -1)]


def test_textbook_gridworlds_have_published_values():
    assert jaxql.value_iteration("WindyGridworld", 1)[30].max() == -15
    assert jaxql.value_iteration("DynaMaze", 0.95)[18].max() == pytest.approx(0.95**13)
    cliff = GridWorld(["." * 12] * 3 + ["S" + "C" * 10 + "G"])
    actual, expected = (
        jaxql.value_iteration(env, 0.9)[:37] for env in (cliff, "gymnasium:CliffWalking-v1")
    )
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["S.\nG"], "row 2 of the map has 1"),
        (["S?G"], "contains '.'"),
        (["S.."], "needs a start"),
        (["SG", [1]], "each of 2 columns"),
    ],
)
def test_invalid_map_is_rejected(arguments, message):
    with pytest.raises(jaxql.JaxqlError, match=message):
        GridWorld(*arguments)


@pytest.mark.slow
def test_values_on_map_draws_values_and_policy():
    result = train_tabular(GridWorld("S.#\n#.G"), gamma=1)
    ax = jaxql.plots.values_on_map(result, out="map.png")
    assert [text.get_text() for text in ax.texts] == ["S→", "↓", "", "", "→", "G"]
    np.testing.assert_allclose(ax.images[1].get_array().compressed(), [-3, -2, -1], atol=1e-3)
    assert Image.open(jaxql.watch(result, "map.gif")).n_frames == 4
