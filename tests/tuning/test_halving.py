"""Search spaces and successive halving, on synthetic scores."""

import numpy as np
import pytest

import jaxql
from jaxql.storage.searches import Choices, Range
from jaxql.tuning.halving import run_successive_halving
from jaxql.tuning.space import describe_boundary_values, parse_space

OPTIMUM, NOISE_STD, BUDGET = 0.3, 0.3, 100


def measure_halving_error(rng, seed):
    """Return the winner's distance from `OPTIMUM`, in a search with noisy scores."""
    runs = []

    def score_trials(trials, seeds):
        runs.extend((trial["x"], seed) for trial in trials for seed in seeds)
        means = [[-abs(trial["x"] - OPTIMUM)] for trial in trials]
        return rng.normal(means, NOISE_STD, (len(trials), len(seeds)))

    winner, _ = run_successive_halving(
        score_trials,
        {"x": Range(0.0, 1.0, is_log=False)},
        initial_values={"x": 0.9},
        budget=BUDGET,
        seed=seed,
        held_out_seeds=range(100),
    )
    values, seeds = zip(*runs, strict=True)
    assert 0.9 * BUDGET <= len(runs) <= BUDGET
    assert min(seeds) >= 100
    assert values[0] == 0.9
    return abs(winner.configuration["x"] - OPTIMUM)


def test_halving_beats_single_seed_random_search_on_noisy_scores():
    halving_errors, random_search_errors = [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        halving_errors.append(measure_halving_error(rng, seed))
        errors = abs(rng.random(BUDGET) - OPTIMUM)
        random_search_errors.append(errors[rng.normal(-errors, NOISE_STD).argmax()])
    assert np.mean(halving_errors) < 0.7 * np.mean(random_search_errors)


def test_halving_rejects_space_without_valid_trials():
    with pytest.raises(jaxql.JaxqlError, match="invalid hyperparameters"):
        run_successive_halving(
            lambda trials, seeds: np.full((len(trials), len(seeds)), np.nan),
            {"hidden": Choices(((8,), (8, 8)))},
            initial_values={"hidden": (8, 8)},
            budget=8,
            seed=0,
            held_out_seeds=[],
        )


def test_boundary_note_skips_bounds_that_cannot_be_widened():
    agent = jaxql.DQN()
    raw_space = {"learning_rate": "1e-4:1e-1:log", "gamma": (0.5, 1), "epsilon": "0.1:0.9"}
    configuration = {"learning_rate": 1.2e-4, "gamma": 1.0, "epsilon": 0.5}
    (note,) = describe_boundary_values(parse_space(raw_space, agent), configuration, agent)
    assert note.startswith("learning_rate=0.00012 is near the lower bound")
