"""Reading what earlier releases wrote. Each function returns what the current one would write.

The keys here are literal on purpose: they describe files that can no longer change.
"""

import hashlib
import re
from typing import Any

import jax
import numpy as np

from jaxql import fields
from jaxql.experiment.config import Experiment, Settings
from jaxql.experiment.fingerprint import Fingerprint, Match
from jaxql.experiment.run import Run
from jaxql.storage.schema import Arrays

FORMAT_1_TOOLCHAIN = "format 1"  # of a fingerprint that covers an environment's data only
_OBJECT_PREFIX = "<python> "
# Hyperparameters that a release lacked, with the values that reproduce its training. They are
# listed by a field that identifies the agent, or any subclass of it.
_DEEP_SETTINGS = {"cut_returns": False, "normalize_observations": False, "downsample": False}
_ADDED_SETTINGS: dict[str, Settings] = {
    "buffer_size": {**_DEEP_SETTINGS, "head": "scalar", "noisy": False, "munchausen": False},
    "td_lambda": {**_DEEP_SETTINGS, "recurrent": False},
    "initial_value": {"n_step": 1, "trace_decay": None, "planning_steps": 0},
}
_CHANGED_DEFAULTS = {"reward_scale", "epsilon", "epsilon_decay", "td_lambda"}
# A file that jaxql wrote lists all of these, and one that a user wrote does not.
_COMMON_FIELDS = {"gamma", "learning_rate_decay", "epsilon_start", "epsilon_decay", "rollout_steps"}
_DEEP_FIELDS = {"reward_scale", "filters", "initializer", "rescale_inputs", "dueling"}


def _migrate_settings(settings: Settings) -> Settings:
    """Add the hyperparameters that format 1 lacked, if jaxql wrote `settings`."""
    settings = {name: _migrate_value(value) for name, value in settings.items()}
    names = settings.keys()
    if names >= _COMMON_FIELDS and ("rule" in names or names >= _DEEP_FIELDS):
        for identifying_field, added_settings in _ADDED_SETTINGS.items():
            if identifying_field in names:
                return added_settings | settings
    return settings


def get_migrated_settings(experiment: Experiment) -> set[str]:
    """Return the hyperparameters whose stored value may differ from an unchanged agent object's."""
    if experiment.agent_fingerprint is not None:
        return set()
    return _CHANGED_DEFAULTS.union(*_ADDED_SETTINGS.values())


def _migrate_value(value: object) -> object:
    if isinstance(value, str) and value.startswith(_OBJECT_PREFIX):
        return {"python": value.removeprefix(_OBJECT_PREFIX)}
    return value


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Migrate a config file with no `format` line: one of format 1, or one that a user wrote."""
    config = dict(config)
    if isinstance(config.get("settings"), dict):
        config["settings"] = _migrate_settings(config["settings"])
    if isinstance(config.get("env"), str) and "#" in config["env"]:
        config["env"] = {"python": config["env"].split("#")[0]}
    if "agent" in config:
        config["agent"] = _migrate_value(config["agent"])
    return config


def migrate_experiment(data: dict[str, Any]) -> dict[str, Any]:
    """Migrate the experiment in a manifest of format 1."""
    env, _, digest = data["env"].partition("#")
    values = data["agent"], *data["settings"].values()
    return data | {
        "agent": data["agent"].removeprefix(_OBJECT_PREFIX),
        "env": env,
        "settings": _migrate_settings(data["settings"]),
        "variants": {},
        "eval_points": 0,
        "start": None,
        "earlier": 0,
        "has_own_agent": any(str(value).startswith(_OBJECT_PREFIX) for value in values),
        "has_own_env": bool(digest),
        "agent_code": None,
        "env_code": {"digests": [digest], "toolchain": FORMAT_1_TOOLCHAIN} if digest else None,
    }


def _compute_format_1_digest(tree: object) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if hasattr(leaf, "action_space") and hasattr(leaf, "__dict__"):
            attributes_digest = _compute_format_1_digest(vars(leaf))
            digest.update(f"{type(leaf).__qualname__}{attributes_digest}".encode())
        elif isinstance(leaf, np.ndarray | np.generic | jax.Array):
            digest.update(np.asarray(leaf).tobytes())
        elif fields.is_plain_data(leaf):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()[:8]


def compare_env(stored: Fingerprint, env: object, params: object) -> Match:
    """Compare with a fingerprint of format 1. It omits the code, so the result is never SAME."""
    from jaxql.envs import FiniteMDP

    # That digest included the padding in a FiniteMDP's tables, which is no longer reproducible.
    if isinstance(getattr(env, "_env", env), FiniteMDP):
        return Match.UNVERIFIED
    values = {name: getattr(params, name) for name in fields.get_fields(params)}
    plain_values = {
        name: value
        for name, value in values.items()
        if isinstance(value, bool | int | float | str | None)
        or (isinstance(value, tuple | list) and all(isinstance(item, int) for item in value))
    }
    digest = _compute_format_1_digest((env, params, repr(plain_values)))
    return Match.UNVERIFIED if stored.digests == (digest,) else Match.DIFFERENT


def _make_empty_evaluations(run_count: int) -> Arrays:
    return {
        "eval_steps": np.zeros((run_count, 0), np.int64),
        "eval_returns": np.zeros((run_count, 0)),
    }


def migrate_results(arrays: Arrays) -> Arrays:
    """Migrate a batch file or results.npz of format 1. What it did not measure is NaN or empty."""
    run_count = len(arrays["final_returns"])
    return {
        "lengths": arrays["steps"],
        "cut_episodes": np.zeros(run_count, np.int32),
        "random_returns": np.full(run_count, np.nan),
        "reward_range": np.full((run_count, 2), np.nan),
        **_make_empty_evaluations(run_count),
        **arrays,
    }


def migrate_checkpoint(arrays: Arrays, run: Run) -> Arrays:
    """Migrate a checkpoint of format 1. Its metrics have a weight of 0, so they stay unknown."""
    renames = {"^state/promised": "state/memory/next_action"}
    if hasattr(run.agent, "max_grad_norm"):  # DQN or PQN
        renames["^state/actor/"] = "state/collector/actor/"
        if run.agent.max_grad_norm is not None:
            renames["^state/opt_state/1/"] = "state/opt_state/"
    if getattr(run.task.dynamics, "counts_steps", False):
        renames["position/state/"] = "position/state/0/"
    migrated = {"rounds_done": arrays["rounds_done"], "runs": arrays["runs"]}
    for key, array in arrays.items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        if key.startswith("state/"):
            migrated[key] = array
        elif key.startswith("log/"):
            migrated[key] = array.T
    steps = migrated["log/steps"]
    counts = steps, migrated["log/episodes"], migrated["log/updates"], steps, np.zeros_like(steps)
    return {
        **migrated,
        **_make_empty_evaluations(len(steps)),
        "log/lengths": steps,
        "state/carry/0/counts": np.stack(counts, axis=-1),
        "state/carry/0/sums": migrated["log/returns"][..., None],
        "state/carry/1": np.zeros((len(steps), 2), np.float32),
    }
