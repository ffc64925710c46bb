import numpy as np
import pytest

import jaxql

TOO_MANY_COINS = " ".join(map(str, range(1, 34)))


def count_coins_breadth_first(coins, amount):
    """Return the minimum number of coins, or -1 if `amount` is impossible."""
    frontier, visited, depth = {amount}, set(), 0
    while frontier and 0 not in frontier:
        visited |= frontier
        frontier = {x - coin for x in frontier for coin in coins if coin <= x} - visited
        depth += 1
    return depth if frontier else -1


@pytest.mark.parametrize(
    ("coins", "amount", "expected_count"),
    [
        ("1 2 5", 11, 3),
        ("2", 3, -1),
        ("1", 0, 0),
        ("1,3,4", 6, 2),
        ("186 419 83 408", 6249, 20),
        ("1", 10_000, 10_000),
        ("2147483647", 2, -1),
        ("[5, 1, 2, 5]", 704, 142),
        ("1 25", 21, 21),
        ("3 7", 1_000_000, 142_860),
    ],
)
def test_coins_matches_known_solutions(cli, coins, amount, expected_count):
    document = cli("coins", *coins.split(), "--amount", amount, "--json")
    assert document["count"] == expected_count
    assert document["certified"]
    if expected_count == -1:
        assert document["coins"] == []
    else:
        assert (len(document["coins"]), sum(document["coins"])) == (expected_count, amount)


@pytest.mark.slow
def test_fewest_coins_matches_breadth_first_search():
    rng = np.random.default_rng(0)
    for _ in range(60):
        coins = rng.choice(np.arange(1, 120), rng.integers(1, 5), replace=False).tolist()
        amount = int(rng.integers(3000))
        change = jaxql.fewest_coins(coins, amount)
        assert change.count == count_coins_breadth_first(coins, amount)
        assert set(change.coins) <= set(coins)
        assert change.transitions == 2 * amount * len(coins)


def test_coins_prints_count_and_solution(cli):
    text = cli("coins", 1, 2, 5, "--amount", 13)
    assert text.startswith("Minimum coins required: 4\nCoins: 5, 5, 2, 1\n")


@pytest.mark.slow
def test_classic_preset_success_rate_rises_with_episodes(cli):
    def count_optimal_seeds(episodes):
        flags = "--preset", "classic", "--seeds", "1000:2000", "--episodes", episodes, "--json"
        document = cli("coins", 1, 2, 5, "--amount", 13, *flags)
        assert not document["certified"]
        assert len(document["counts"]) == 1000
        return document["counts"].count(4)

    assert 700 < count_optimal_seeds(episodes=5) < 990
    assert count_optimal_seeds(episodes=50) == 1000


def test_classic_preset_never_reports_impossible(cli):
    text = cli("coins", 2, "--amount", 3, "--preset", "classic")
    assert "impossible" not in text
    assert "not certified" in text


@pytest.mark.parametrize(
    "arguments",
    [
        "0 --amount 3",
        "-2 --amount 3",
        "1.5 --amount 3",
        "1 --amount -1",
        "1 --amount 1000001",
        "1,000 --amount 5",
        "1 --amount 3 --episodes 5",
        f"{TOO_MANY_COINS} --amount 3",
    ],
)
def test_coins_rejects_invalid_input_in_one_line(cli, arguments):
    assert cli("coins", *arguments.split(), status=2).count("\n") == 1
