import numpy as np
import pytest
from PIL import Image

import jaxql

RIGHT, GOAL_STATE = 1, 4


@pytest.mark.slow
def test_classic_preset_learns_optimal_policy_on_1000_seeds():
    result = jaxql.train("tabular", "Grid", preset="classic", seeds=range(1000, 2000))
    q_tables = result.parameters[0]["table"][:, 0]
    # Each of the 10 episodes halves the error of the last step's value: 10 * (1 - 0.5**10).
    np.testing.assert_allclose(q_tables[:, GOAL_STATE - 1, RIGHT], 9.990234, atol=1e-6)
    assert not q_tables[:, GOAL_STATE].any()
    start_values = q_tables[:, 0, RIGHT]
    assert 0.92 < ((start_values >= 3.35) & (start_values <= 3.99)).mean() < 0.98
    assert (q_tables[:, :GOAL_STATE].argmax(axis=-1) == RIGHT).all()
    np.testing.assert_array_equal(result.episode_returns, 11 - result.log.steps)


@pytest.mark.slow
def test_grid_trace_matches_numpy_q_learning(cli):
    document, q_table = cli("grid", "--trace", "--json"), np.zeros((5, 2))
    for update in document["trace"]:
        state, action, next_state = update["state"], update["action"], update["next_state"]
        old_value = q_table[state, action]
        target = 10 if next_state == GOAL_STATE else -1 + 0.9 * q_table[next_state].max()
        assert update["explored"] or old_value == q_table[state].max()
        assert [update["old"], update["target"]] == pytest.approx([old_value, target], abs=1e-5)
        q_table[state, action] += 0.5 * (target - old_value)
        assert update["new"] == pytest.approx(q_table[state, action], abs=1e-5)
    assert document["trace"][-1]["episode"] == 10
    np.testing.assert_allclose(document["q"], q_table, atol=1e-5)
    assert document["optimal_q"][0] == pytest.approx([3.122, 4.58])


@pytest.mark.slow
def test_grid_trace_prints_update_arithmetic(cli):
    assert "target = 10 = 10\n  Q(3,right) = 0 + 0.5 * (10 - 0) = 5\n" in cli("grid", "--trace")


def test_grid_prints_policy_and_saves_plot(cli):
    text = cli("grid", "--plot", "grid.png")
    assert text.endswith("Greedy policy: right right right right\n")
    assert Image.open("grid.png").size == (960, 600)


def test_trace_updates_rejects_budget_in_steps():
    result = jaxql.train("tabular", "Grid", seeds=2, width=2, steps=300)
    with pytest.raises(jaxql.JaxqlError, match="budget in episodes, not tabular with 300 steps"):
        list(jaxql.trace_updates(result))
