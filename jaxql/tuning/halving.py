"""Successive halving: score many trials on a few seeds, then give more seeds to the best ones."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxql.errors import JaxqlError
from jaxql.parsing import PlainData
from jaxql.storage.searches import Configuration, SearchSpace
from jaxql.tuning.sampler import Sampler

MIN_BUDGET = 8  # runs
SEARCH_SEED_LIMIT = 1000  # trials train on seeds below this
INITIAL_SEED_COUNT = 2  # per trial
MAX_GENERATIONS = 4  # of proposals; the sampler receives the scores after each
HALVING_FRACTION = 0.4  # of the budget; the rest scores new proposals
REDUCTION_FACTORS = (4, 10)  # each rung keeps the best 1/factor of all the trials
MAX_SEEDS_PER_RUNG = 200

# Maps configurations and seeds to scores of shape `[configurations, seeds]`. Higher is better, and
# an invalid configuration scores NaN.
type ScoreFunction = Callable[[list[Configuration], list[int]], np.ndarray]


@dataclasses.dataclass
class Trial:
    """A configuration, and its score on each seed so far."""

    configuration: Configuration
    scores: list[float] = dataclasses.field(default_factory=list)

    @property
    def mean_score(self) -> float:
        """The mean over seeds, or -inf for an invalid configuration."""
        return float(np.nan_to_num(np.mean(self.scores), nan=-np.inf, neginf=-np.inf))


def _shuffle_search_seeds(seed: int, held_out_seeds: Sequence[int]) -> list[int]:
    available_seeds = np.setdiff1d(np.arange(SEARCH_SEED_LIMIT), held_out_seeds)
    if len(available_seeds) < SEARCH_SEED_LIMIT // 2:
        raise JaxqlError(
            f"seeds contains {SEARCH_SEED_LIMIT - len(available_seeds)} of the seeds below "
            f"{SEARCH_SEED_LIMIT}, which the search needs; choose higher ones"
        )
    return np.random.default_rng(seed).permutation(available_seeds).tolist()


def run_successive_halving(
    score_fn: ScoreFunction,
    space: SearchSpace,
    *,
    initial_values: Mapping[str, PlainData],
    budget: int,
    seed: int,
    held_out_seeds: Sequence[int],
) -> tuple[Trial, list[Trial]]:
    """Search `space` for the configuration with the highest mean score.

    Args:
        score_fn: scores one stage. No seed is passed to it twice.
        space: the search space.
        initial_values: the hyperparameters of the first trial, if they lie in `space`.
        budget: the maximum number of scores to compute.
        seed: determines the proposals and the seeds that are passed to `score_fn`.
        held_out_seeds: seeds that are never passed to `score_fn`.

    Returns:
        winner: the best trial of the last rung.
        trials: every trial, in the order of proposal.
    """
    unused_seeds = _shuffle_search_seeds(seed, held_out_seeds)

    def score_on_new_seeds(trials: list[Trial], seed_count: int) -> None:
        seeds = [unused_seeds.pop() for _ in range(seed_count)]
        scores = score_fn([trial.configuration for trial in trials], seeds)
        for trial, trial_scores in zip(trials, scores, strict=True):
            trial.scores += trial_scores.tolist()

    trial_count = max(2, int(budget * (1 - HALVING_FRACTION)) // INITIAL_SEED_COUNT)
    sampler = Sampler(space, seed, random_trial_count=trial_count // 2)
    sampler.enqueue_if_in_space(initial_values)
    trials: list[Trial] = []
    for indices in np.array_split(range(trial_count), min(MAX_GENERATIONS, trial_count // 2)):
        generation = list(map(Trial, sampler.propose_configurations(len(indices))))
        score_on_new_seeds(generation, INITIAL_SEED_COUNT)
        sampler.record_scores([trial.mean_score for trial in generation])
        trials += generation

    candidates = [trial for trial in trials if np.isfinite(trial.mean_score)]
    if not candidates:
        raise JaxqlError(f"all {trial_count} trials had invalid hyperparameters; change space")
    remaining_budget = budget - INITIAL_SEED_COUNT * trial_count
    for rung_index, reduction_factor in enumerate(REDUCTION_FACTORS):
        candidates.sort(key=lambda trial: trial.mean_score, reverse=True)
        candidates = candidates[: max(2, trial_count // reduction_factor)]
        rung_budget = remaining_budget // (len(REDUCTION_FACTORS) - rung_index)
        if seed_count := min(rung_budget // len(candidates), MAX_SEEDS_PER_RUNG):
            score_on_new_seeds(candidates, seed_count)
            remaining_budget -= seed_count * len(candidates)
    return max(candidates, key=lambda trial: trial.mean_score), trials
