"""The manifest, `run.json`: an `Experiment` and the state of its job, as JSON data."""

import dataclasses
from typing import Any

from jaxql.experiment.config import Experiment, ObjectPlaceholder, Settings
from jaxql.experiment.fingerprint import Fingerprint
from jaxql.parsing import parse_bool, parse_int, parse_seeds, to_plain_data
from jaxql.storage import migrations, schema

type JsonObject = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = schema.FORMAT
    is_finished: bool = False
    experiment: Experiment
    widths: list[int]  # of the batches of each program
    device: str | None = None
    versions: dict[str, str] | None = None
    machine: str | None = None
    seconds: dict[str, float] | None = None  # of the attempt that finished
    resumed: list[JsonObject] | None = None  # each other device and versions that resumed the job


def encode_value(value: object) -> object:
    """Return `value` with each `ObjectPlaceholder` as a JSON object."""
    if isinstance(value, dict):
        return {name: encode_value(item) for name, item in value.items()}
    if isinstance(value, ObjectPlaceholder):
        return schema.encode_keys(schema.PLACEHOLDER_KEYS, vars(value))
    if isinstance(value, Fingerprint):
        return schema.encode_keys(schema.FINGERPRINT_KEYS, value._asdict())
    if isinstance(value, range):
        return f"{value.start}:{value.stop}"
    return value


def decode_value(value: object) -> Any:
    """Invert `encode_value` for one hyperparameter or environment parameter."""
    if isinstance(value, dict):
        return ObjectPlaceholder(str(value[schema.PLACEHOLDER_KEYS["name"]]))
    return to_plain_data("a stored value", value)


def _decode_table(table: JsonObject) -> Settings:
    return {name: decode_value(value) for name, value in table.items()}


def _decode_fingerprint(data: JsonObject | None) -> Fingerprint | None:
    if data is None:
        return None
    fingerprint = Fingerprint(**_decode_table(schema.decode_keys(schema.FINGERPRINT_KEYS, data)))
    if fingerprint.toolchain == migrations.FORMAT_1_TOOLCHAIN:  # its digest omits the code
        return fingerprint._replace(is_verifiable=False)
    return fingerprint


def encode_experiment(experiment: Experiment) -> JsonObject:
    attributes = {name: encode_value(getattr(experiment, name)) for name in schema.EXPERIMENT_KEYS}
    return schema.encode_keys(schema.EXPERIMENT_KEYS, attributes)


def decode_experiment(data: JsonObject) -> Experiment:
    stored = {name: data[key] for name, key in schema.EXPERIMENT_KEYS.items()}
    episodes = stored["episodes"] and parse_int("episodes", stored["episodes"])
    return Experiment(
        agent=str(stored["agent"]),
        env=str(stored["env"]),
        settings=_decode_table(stored["settings"]),
        env_params=_decode_table(stored["env_params"]),
        sweep={name: list(values) for name, values in _decode_table(stored["sweep"]).items()},
        named_variants={name: _decode_table(x) for name, x in stored["named_variants"].items()},
        seeds=parse_seeds(stored["seeds"]),
        steps=None if episodes else parse_int("steps", stored["steps"]),
        episodes=episodes,
        eval_episodes=parse_int("eval_episodes", stored["eval_episodes"]),
        eval_points=parse_int("eval_points", stored["eval_points"], 0),
        width=stored["width"],
        start=stored["start"],
        schedule_offset=stored["schedule_offset"],
        has_custom_agent=stored["has_custom_agent"],
        has_custom_env=stored["has_custom_env"],
        agent_fingerprint=_decode_fingerprint(stored["agent_fingerprint"]),
        env_fingerprint=_decode_fingerprint(stored["env_fingerprint"]),
    )


def encode_manifest(manifest: Manifest) -> JsonObject:
    """Return `manifest` in the current format, whichever format it was read from."""
    attributes = {name: value for name, value in vars(manifest).items() if value is not None}
    attributes |= {"format": schema.FORMAT, "experiment": encode_experiment(manifest.experiment)}
    return schema.encode_keys(schema.MANIFEST_KEYS, attributes)


def decode_manifest(data: JsonObject) -> Manifest:
    stored = schema.decode_keys(schema.MANIFEST_KEYS, data)
    if stored["format"] == 1:
        stored["experiment"] = migrations.migrate_experiment(stored["experiment"])
    stored["experiment"] = decode_experiment(stored["experiment"])
    stored["widths"] = [parse_int("width", width) for width in stored["widths"]]
    stored["is_finished"] = parse_bool("finished", stored["is_finished"])
    return Manifest(**stored)
