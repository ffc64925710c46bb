"""`Tuning`: the result of a hyperparameter search."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxql.analysis.comparison import Report, report
from jaxql.experiment.result import Result
from jaxql.formatting import format_assignments


def _label_result(result: Result, label: str) -> Result:
    """Return `result` as a named variant, so that a report shows it as the group `label`."""
    experiment = result.experiment.replace(named_variants={label: {}})
    return dataclasses.replace(result, experiment=experiment)


@dataclasses.dataclass(repr=False)
class Tuning:
    """What `tune` returns. Print it, or call `report()`, to compare the winner with the preset.

    Attributes:
        best: the winning value of each hyperparameter in the search space.
        result: the winner's runs on the held-out seeds, in the first environment.
        winners: that `Result` for each environment.
        presets: the preset's `Result` on the same seeds, for each environment.
        trials: a dict for each trial, with the columns of `trials.csv`.
        runs_trained: the number of runs in the search, without those on the held-out seeds.
        notes: a message for each winning value that is near a bound of its range.
        path: the search directory, or None.
    """

    best: dict[str, Any]
    winners: list[Result]
    presets: list[Result]
    trials: list[dict[str, Any]]
    runs_trained: int
    notes: list[str]
    path: Path | None

    @property
    def result(self) -> Result:
        """The winner's runs in the first environment."""
        return self.winners[0]

    def report(self) -> Report:
        """Compare the winner with the preset, on the held-out seeds."""
        presets = [_label_result(result, "preset") for result in self.presets]
        winners = [_label_result(result, "winner") for result in self.winners]
        return report(presets + winners)

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `jaxql tune --json` prints."""
        return {
            "best": self.best,
            "runs_trained": self.runs_trained,
            "notes": self.notes,
            **{key: value for key, value in vars(self.report()).items() if value is not None},
            "folder": None if self.path is None else str(self.path),
            "finished": True,
            "runs": [
                record | {"env": result.experiment.env}
                for result in self.winners
                for record in result.to_records()
            ],
        }

    def __repr__(self) -> str:
        lines = [
            f"best:    {format_assignments(self.best)}",
            f"search:  {len(self.trials):,} trials, {self.runs_trained:,} runs",
            *(f"note:    {note}" for note in self.notes),
            f"\nOn held-out seeds:\n{self.report()}",
        ]
        if self.path is not None:
            lines.append(f"\nsaved:   {self.path}")
        return "\n".join(lines)
