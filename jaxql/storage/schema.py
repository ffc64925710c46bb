"""Every file name and file key of a run directory. docs/run-directory.md describes them.

No key is derived from the name of one of jaxql's attributes, so those can be renamed freely. Never
change a string on the right-hand side of a table: users' directories already contain it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxql.errors import JaxqlError

type Arrays = dict[str, np.ndarray]

FORMAT = 2

MANIFEST_FILE = "run.json"
CONFIG_FILE = "config.toml"
RESULTS_FILE = "results.npz"
PARAMETERS_FILE = "parameters.npz"
WARM_START_FILE = "start.npz"
RUNS_FILE, CURVES_FILE, EVALUATIONS_FILE = "runs.csv", "curves.csv", "evaluations.csv"
FIGURE_FILES = {"curves": "curves.png", "diagnostics": "diagnostics.png"}  # by function in `plots`
BATCH_FILE, CHECKPOINT_FILE = "batch-{}.npz", "checkpoint-{}.npz"  # with the first and last run
LOCK_DIRECTORY = ".locks"
STUDY_FILE = "study.json"
SEARCH_FILE, TRIALS_FILE, SENSITIVITY_FILE = "search.json", "trials.csv", "sensitivity.png"
WINNER_DIRECTORY, PRESET_DIRECTORY, STAGE_DIRECTORY = "winner", "preset", "stage"

# In each of the following tables, an attribute name maps to its key in the files.

# `Manifest`, in run.json.
MANIFEST_KEYS = {
    "format": "format",
    "is_finished": "finished",
    "experiment": "experiment",
    "widths": "widths",
    "device": "device",
    "versions": "versions",
    "machine": "machine",
    "seconds": "seconds",
    "resumed": "resumed",
}
# The part of an `Experiment` that a user can type. It is in run.json and in config.toml.
CONFIG_KEYS = {
    "agent": "agent",
    "env": "env",
    "steps": "steps",
    "episodes": "episodes",
    "eval_episodes": "eval_episodes",
    "eval_points": "eval_points",
    "width": "width",
    "seeds": "seeds",
    "schedule_offset": "earlier",
    "settings": "settings",
    "env_params": "env_params",
    "sweep": "sweep",
    "named_variants": "variants",
}
# The rest of config.toml.
CONFIG_FILE_KEYS = {"format": "format", "start": "from", "preset": "preset"} | CONFIG_KEYS
# The rest of an `Experiment`, in run.json and search.json.
EXPERIMENT_KEYS = CONFIG_KEYS | {
    "start": "start",
    "has_custom_agent": "has_own_agent",
    "has_custom_env": "has_own_env",
    "agent_fingerprint": "agent_code",
    "env_fingerprint": "env_code",
}
FINGERPRINT_KEYS = {
    "digests": "digests",
    "toolchain": "toolchain",
    "probe_statistics": "trial",
    "is_verifiable": "verifiable",
    "library_versions": "libraries",
}
# `ObjectPlaceholder`, in place of a Python object.
PLACEHOLDER_KEYS = {"name": "python"}
STUDY_KEYS = {"format": "format", "directory_names": "folders"}
SEARCH_KEYS = {
    "format": "format",
    "experiments": "experiments",
    "space": "space",
    "budget": "budget",
    "seed": "seed",
    "stages": "stages",
}
# An entry of "space" in search.json.
RANGE_KEYS = {"low": "low", "high": "high", "is_log": "log"}
CHOICES_KEY = "choices"
# An entry of "stages" in search.json, and each entry of its "envs".
STAGE_KEYS = {"trials": "trials", "env_scores": "envs"}
STAGE_ENV_KEYS = {"scores": "scores", "random_return": "random", "run_count": "runs"}

# The columns of the CSV files. Metrics and swept values follow under their own names.
ID_COLUMNS = ("run", "seed")
RUN_COLUMNS = {
    "final_returns": "final_return",
    "diverged": "diverged",
    "cut_episodes": "cut_episodes",
}
CURVE_COLUMNS = {
    "curve_steps": "env_steps",
    "curve_episodes": "episodes",
    "curve_returns": "mean_return",
}
EVALUATION_COLUMNS = {"eval_steps": "env_steps", "eval_returns": "greedy_return"}

# The arrays of results.npz, and of the batch and checkpoint files.
HEADER_KEYS = {"format": "format", "runs": "runs", "seeds": "seeds", "rounds_done": "rounds_done"}
LOG_KEYS = {
    "steps": "steps",
    "episodes": "episodes",
    "returns": "returns",
    "updates": "updates",
    "lengths": "lengths",
}
EVALUATION_KEYS = {"eval_steps": "eval_steps", "eval_returns": "eval_returns"}
SCORE_KEYS = {
    "final_returns": "final_returns",
    "diverged": "diverged",
    "cut_episodes": "cut_episodes",
    "random_returns": "random_returns",
    "reward_range": "reward_range",
}
METRICS_PREFIX, PARAMS_PREFIX, LOG_PREFIX, STATE_PREFIX = "metrics", "params", "log", "state"
# `MetricTotals`, and the unfinished episodes of a host environment, in a checkpoint.
TOTALS_KEYS = {
    "counts": "state/carry/0/counts",
    "sums": "state/carry/0/sums",
    "reward_range": "state/carry/1",
}
HOST_EPISODE_KEYS = {"episodes": "host/episodes", "actions": "host/actions"}
# The last axis of "counts". That of "sums" is the return, then the agent's metrics sorted by name.
COUNT_COLUMNS = ("env_steps", "episode_count", "update_count", "length_sum", "metric_weight")

# The key of each field of the pytree nodes in parameters and checkpoints, by class name. The fields
# of a user's or a library's class are stored under their attribute names.
NODE_KEYS: dict[str, dict[str, str]] = {
    # jaxql.agents
    "DQNState": {
        "params": "params",
        "target_params": "target_params",
        "opt_state": "opt_state",
        "buffer": "buffer",
        "collector": "collector",
    },
    "PQNState": {"params": "params", "opt_state": "opt_state", "collector": "collector"},
    "TabularState": {"params": "params", "carry": "memory", "actor": "actor"},
    "TabularCarry": {
        "q": "q",
        "next_action": "next_action",
        "n_step_buffer": "recent",
        "traces": "traces",
        "model": "model",
    },
    "CollectorState": {"actor": "actor", "memory": "memory", "running_returns": "returns"},
    "Actor": {
        "task_state": "position",
        "episode_return": "score",
        "compensation": "lost",
        "episode_length": "length",
        "episode_count": "episodes",
        "return_sum": "returns",
        "length_sum": "lengths",
        "min_reward": "lowest",
        "max_reward": "highest",
    },
    "Tally": {
        "steps": "steps",
        "episodes": "episodes",
        "returns": "returns",
        "updates": "updates",
        "metrics": "metrics",
        "lengths": "lengths",
        "rewards": "rewards",
    },
    # jaxql.components
    "Batch": {
        "observation": "observation",
        "action": "action",
        "reward": "reward",
        "discount": "discount",
        "next_observation": "next_observation",
    },
    "ReplayBuffer": {
        "observation_pairs": "observations",
        "scalar_fields": "numbers",
        "write_index": "position",
        "size": "size",
        "priority_tree": "tree",
        "max_priority": "top_priority",
    },
    "RunningMoments": {
        "sample_count": "seen",
        "mean": "mean",
        "variance": "variance",
        "minimum": "low",
        "maximum": "high",
        "inverse_scale": "gain",
    },
    "ReturnStatistics": {
        "min_return": "low",
        "max_return": "high",
        "max_abs_reward": "largest_reward",
    },
    "NStepBuffer": {
        "state": "state",
        "action": "action",
        "reward": "reward",
        "discount": "discount",
        "is_pending": "waiting",
    },
    "DynaModel": {
        "reward": "reward",
        "next_state": "next_state",
        "terminated": "terminated",
        "action_masks": "masks",
        "visited_pairs": "tried",
        "visited_count": "size",
    },
    # jaxql.envs
    "TaskState": {"observation": "observation", "state": "state", "error_flags": "breach"},
    "Transition": {
        "observation": "observation",
        "action": "action",
        "reward": "reward",
        "next_observation": "next_observation",
        "terminated": "terminated",
        "truncated": "truncated",
    },
    "Masked": {"observation": "observation", "mask": "mask"},
    "GridState": {"time": "time", "cell": "cell"},
    "CoinsState": {"time": "time", "remaining": "remaining"},
    "FiniteState": {"time": "time", "index": "index"},
    "JumanjiState": {"inner": "inner", "steps": "steps"},
}
# The key of parameters that are a single array, such as a Q-table.
ROOT_KEY = "table"


def _iter_leaves(node: object, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    children = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    if children and not children[0][0]:  # `node` is itself a leaf
        yield "/".join(path) or ROOT_KEY, node
        return
    node_type = type(node)
    keys = NODE_KEYS.get(node_type.__name__) if node_type.__module__.startswith("jaxql.") else None
    for child_path, child in children:
        name = jax.tree_util.keystr(child_path, simple=True)
        yield from _iter_leaves(child, (*path, keys[name] if keys else name))


def flatten_with_keys(tree: object) -> dict[str, Any]:
    """Return the leaves of `tree` by file key, in the order of `jax.tree.leaves`."""
    return dict(_iter_leaves(tree, ()))


def unflatten_params(template: object, arrays: Arrays, batch_shape: tuple[int, ...] = ()) -> Any:
    """Rebuild parameters with the structure of `template` from saved `arrays`.

    Raises:
        JaxqlError: an array is missing, is extra, or does not have the shape `batch_shape` plus
            that of its leaf in `template`.
    """
    leaves = flatten_with_keys(template)
    for key in arrays.keys() - leaves.keys():
        raise JaxqlError(f"saved parameter {key!r} does not exist in this agent's network")
    for key, leaf in leaves.items():
        if key not in arrays:
            raise JaxqlError(f"the agent expects a parameter {key!r}, which was not saved")
        if arrays[key].shape != (expected_shape := (*batch_shape, *leaf.shape)):
            raise JaxqlError(
                f"saved parameter {key!r} has shape {arrays[key].shape}, "
                f"but the agent expects {expected_shape}"
            )
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[key] for key in leaves])


def encode_keys[T](keys: Mapping[str, str], attributes: Mapping[str, T]) -> dict[str, T]:
    """Return those `attributes` that the table `keys` lists, each under its file key."""
    return {key: attributes[name] for name, key in keys.items() if name in attributes}


def decode_keys[T](keys: Mapping[str, str], entries: Mapping[str, T]) -> dict[str, T]:
    """Return those `entries` that the table `keys` lists, each under its attribute name."""
    return {name: entries[key] for name, key in keys.items() if key in entries}


def add_prefix[T](prefix: str, entries: Mapping[str, T]) -> dict[str, T]:
    """Return `entries` with each key as `prefix/key`."""
    return {f"{prefix}/{key}": value for key, value in entries.items()}


def select_prefix[T](prefix: str, entries: Mapping[str, T]) -> dict[str, T]:
    """Return the entries whose key starts with `prefix/`, without that prefix."""
    start = f"{prefix}/"
    return {key.removeprefix(start): x for key, x in entries.items() if key.startswith(start)}
