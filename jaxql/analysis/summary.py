"""`summary`: the scores and warnings of one result, as `jaxql train` prints them."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from jaxql.analysis import rows, tables
from jaxql.analysis.diagnosis import diagnose_runs
from jaxql.analysis.groups import Group, GroupSummary
from jaxql.analysis.naming import rank_groups
from jaxql.analysis.optimality import Optimality, optimality
from jaxql.analysis.pooling import pool_runs
from jaxql.analysis.tables import format_number
from jaxql.experiment.config import ENV_PREFIX
from jaxql.experiment.result import Result
from jaxql.formatting import format_assignments, format_command, format_count, format_value
from jaxql.parsing import MAX_SEED, is_import_path
from jaxql.storage import schema
from jaxql.storage.sources import ResultSource, load_single_result

MAX_ROWS = 20  # the groups that are printed, and checked for optimality
MAX_DIAGNOSED_GROUPS = 3
EPISODES_PER_LOG_LINE = 20
MIN_RERUN_SEED = 1000


class DiagnosedGroup(GroupSummary):
    """A group's summary with its warnings and, if the model is known, its `optimality`."""

    share_optimal: NotRequired[float]
    median_error: NotRequired[float]
    warnings: list[str]


class SummaryData(TypedDict):
    """What `jaxql train --json` prints."""

    agent: str
    env: str
    folder: str | None  # the run directory
    finished: bool
    env_steps: float
    updates: float
    seconds: dict[str, float]
    groups: list[DiagnosedGroup]  # best first
    rerun_best: str | None  # the command that trains the best configuration on new seeds
    runs: list[dict[str, object]]


@dataclasses.dataclass(repr=False)
class Summary:
    """What `summary` returns. Print it for the text that `jaxql train` ends with."""

    result: Result
    groups: list[Group]  # best first

    def to_dict(self) -> SummaryData:
        """Return the document that `jaxql train --json` prints."""
        result, groups = self.result, []
        for rank, group in enumerate(self.groups):
            entry: DiagnosedGroup = {**group.summary, "warnings": diagnose_runs(group)}
            if rank < MAX_ROWS and (group_optimality := _measure_optimality(group)):
                entry["share_optimal"] = group_optimality["share_optimal"]
                entry["median_error"] = group_optimality["median_error"]
            groups.append(entry)
        return SummaryData(
            agent=result.experiment.agent,
            env=result.experiment.env,
            folder=str(result.path) if result.path else None,
            finished=True,
            env_steps=result.env_steps,
            updates=result.updates,
            seconds=result.seconds,
            groups=groups,
            rerun_best=self._make_rerun_command(),
            runs=result.to_records(),
        )

    def list_warnings(self, with_env_name: bool = False) -> list[str]:
        """Return the warnings of the best few groups, each perhaps with the environment name."""
        lines = []
        for group in self.groups[:MAX_DIAGNOSED_GROUPS]:
            prefix = "warning: "
            if with_env_name:
                prefix += f"{self.result.experiment.env}: "
            if len(self.groups) > 1:
                prefix += f"{group.name}: "
            lines += [prefix + message for message in diagnose_runs(group)]
        return lines

    def _make_rerun_command(self) -> str | None:
        """Return the command that trains the best configuration of a sweep on new seeds."""
        experiment, path, best_group = self.result.experiment, self.result.path, self.groups[0]
        is_importable = is_import_path(experiment.env)
        if experiment.has_custom_agent or (experiment.has_custom_env and not is_importable):
            return None  # the command line cannot pass Python objects
        if len(self.groups) == 1 or experiment.named_variants or experiment.start is not None:
            return None
        if path is None or best_group.is_mostly_diverged:
            return None
        arguments: list[str | Path] = ["--config", Path(path, schema.CONFIG_FILE)]
        if is_importable:
            arguments += ["--env", experiment.env]
        for name, value in best_group.swept_values.items():
            if name.startswith(ENV_PREFIX):
                assignment = format_assignments({name.removeprefix(ENV_PREFIX): value})
                arguments += ["--env-params", assignment]
            else:
                arguments += [f"--{name.replace('_', '-')}", format_value(value)]
        seed_count = len(experiment.seeds)
        first_seed = max(MIN_RERUN_SEED, max(experiment.seeds) + 1)
        if first_seed + seed_count > MAX_SEED:
            first_seed = MIN_RERUN_SEED
        arguments += ["--seeds", f"{first_seed}:{first_seed + seed_count}"]
        return format_command("jaxql", "train", *arguments)

    def _generate_lines(self) -> Iterator[str]:
        result, groups = self.result, self.groups
        if len(groups) == 1:
            if result.experiment.agent == "dqn" and result.experiment.episodes:
                yield from _generate_episode_log(result)
            yield from _generate_score_lines(groups[0])
        else:
            yield tables.render([rows.format_summary_row(x.summary) for x in groups[:MAX_ROWS]])
            if len(groups) > MAX_ROWS:
                report_command = format_command("jaxql", "report", result.path or "DIR")
                yield f"and {len(groups) - MAX_ROWS} more: {report_command}"
        yield from self.list_warnings()
        if rerun_command := self._make_rerun_command():
            yield "The best score has selection bias. To measure it on new seeds:"
            yield f"  {rerun_command}"
        if seconds := result.seconds:
            yield (
                f"time:    {seconds['compile']:.1f} s compiling, "
                f"{seconds['train']:.1f} s training, "
                f"{seconds['total']:.1f} s in all; {result.env_steps:,.0f} steps a run"
            )
        if result.path is not None:
            yield f"saved:   {result.path}"

    def __repr__(self) -> str:
        return "\n".join(self._generate_lines())


def summary(source: ResultSource) -> Summary:
    """Summarize the scores of one result or run directory, with a warning for each problem."""
    result = load_single_result(source)
    return Summary(result, rank_groups(pool_runs([result])))


def _generate_score_lines(group: Group) -> Iterator[str]:
    summary = group.summary
    seed_count = summary["n"]
    if solved_interval := summary["solved_ci"]:
        yield (
            f"solved:  {summary['solved']:,} of {format_count(seed_count, 'seed')} "
            f"(final return {summary['solved_at']:g} or more); "
            f"95% interval {rows.format_percent_interval(solved_interval)}"
        )
    if summary["all_equal"] and seed_count > 1:
        yield f"mean:    all {seed_count:,} seeds scored {format_number(summary['mean'])}"
    else:
        suffix = " (95% interval over seeds)" if seed_count > 1 else ""
        yield f"mean:    {rows.format_mean(summary)}{suffix}"
        yield f"IQM:     {rows.format_iqm(summary)}"
        yield f"worst:   {format_number(summary['worst'])} (seed {summary['worst_seed']})"
    if diverged_seeds := summary["diverged_seeds"]:
        yield (
            f"diverged: {len(diverged_seeds)} of {seed_count} seeds, counted as failures "
            f"({rows.format_list(diverged_seeds, max_count=10)})"
        )
    if group_optimality := _measure_optimality(group):
        yield (
            f"exact:   {group_optimality['optimal'].sum():,} of {seed_count:,} seeds have an "
            "optimal policy; the median seed's largest error in Q is "
            f"{group_optimality['median_error']:.3g}"
        )


def _measure_optimality(group: Group) -> Optimality | None:
    """Return None for a result that was loaded without its custom environment or agent."""
    experiment = group.result.experiment
    if experiment.has_custom_env and experiment.env_object is None:
        return None
    if experiment.has_custom_agent and experiment.agent_object is None:
        return None
    return optimality(group.result, group.variant)


def _generate_episode_log(result: Result) -> Iterator[str]:
    """Yield the log lines of minimalRL's `dqn.py`, averaged over seeds."""
    hyperparameters, offset = result.experiment.settings, result.experiment.schedule_offset
    episode_count = result.episode_returns.shape[1]
    decay = hyperparameters["epsilon_decay"]  # a fraction of the budget, or a number of episodes
    decay_episodes = decay * (offset + episode_count) if decay <= 1 else decay
    epsilon_range = hyperparameters["epsilon_start"], hyperparameters["epsilon"]
    for start in range(0, episode_count, EPISODES_PER_LOG_LINE):
        end = min(start + EPISODES_PER_LOG_LINE, episode_count)
        mean_return = result.episode_returns[:, start:end].mean()
        buffer_lengths = np.minimum(result.curve_steps[:, end - 1], hyperparameters["buffer_size"])
        epsilon = np.interp(offset + end, [0, decay_episodes], epsilon_range)
        yield (
            f"episode {end:5}  score {mean_return:6.1f}  buffer {buffer_lengths.mean():6.0f}  "
            f"epsilon {epsilon:.1%}"
        )
