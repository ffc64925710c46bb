"""`Sampler`: proposes configurations with Optuna's tree-structured Parzen estimator (TPE)."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jaxql.errors import import_optional
from jaxql.parsing import PlainData
from jaxql.storage.searches import Choices, Configuration, Range, SearchSpace

if TYPE_CHECKING:
    import optuna

SIGNIFICANT_DIGITS = 3  # of a proposed float; a narrow range gets more


class Sampler:
    """Call `propose_configurations` and `record_scores` in turn. It is deterministic given `seed`.

    The first `random_trial_count` proposals are random. Optuna does not accept tuples as
    categorical values, so a `Choices` value is represented by its index.
    """

    def __init__(self, space: SearchSpace, seed: int, random_trial_count: int) -> None:
        self._space = space
        self._study = _create_study(seed, random_trial_count)
        self._pending_trials: list[optuna.Trial] = []

    def enqueue_if_in_space(self, hyperparameters: Mapping[str, PlainData]) -> None:
        """Make `hyperparameters` the next proposal, unless they lie outside the search space."""
        optuna_params: dict[str, float] = {}
        for name, domain in self._space.items():
            value = hyperparameters[name]
            if isinstance(domain, Choices):
                if value not in domain.values:
                    return
                optuna_params[name] = domain.values.index(value)
            elif isinstance(value, int | float) and domain.low <= value <= domain.high:
                optuna_params[name] = value
            else:
                return
        self._study.enqueue_trial(optuna_params)

    def propose_configurations(self, count: int) -> list[Configuration]:
        """Return `count` new configurations."""
        self._pending_trials = [self._study.ask() for _ in range(count)]
        return [
            {name: _suggest_value(trial, name, domain) for name, domain in self._space.items()}
            for trial in self._pending_trials
        ]

    def record_scores(self, scores: Sequence[float]) -> None:
        """Record a score for each configuration of the last proposal. Higher is better."""
        for trial, score in zip(self._pending_trials, scores, strict=True):
            self._study.tell(trial, score, skip_if_finished=True)


def _create_study(seed: int, random_trial_count: int) -> optuna.Study:
    optuna = import_optional("optuna", "tune")
    sampler = optuna.samplers.TPESampler(
        seed=seed, n_startup_trials=random_trial_count, constant_liar=True
    )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # `create_study` logs at the INFO level
    try:
        return optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)


def _suggest_value(trial: optuna.Trial, name: str, domain: Range | Choices) -> PlainData:
    if isinstance(domain, Choices):
        return domain.values[trial.suggest_categorical(name, range(len(domain.values)))]
    low, high, is_log = domain
    if isinstance(low, int) and isinstance(high, int):
        return trial.suggest_int(name, low, high, log=is_log)
    value = trial.suggest_float(name, low, high, log=is_log)
    relative_width = (high - low) / max(abs(high), abs(low))
    digit_count = SIGNIFICANT_DIGITS + max(0, int(-math.log10(relative_width)))
    rounded_value = float(f"{value:.{digit_count}g}")
    return min(max(rounded_value, low), high)
