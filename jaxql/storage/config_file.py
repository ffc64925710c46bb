"""`config.toml`: an experiment in a form that users edit."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from jaxql import fields
from jaxql.agents import AGENTS
from jaxql.errors import JaxqlError
from jaxql.experiment.config import ENV_PREFIX, Experiment, ObjectPlaceholder
from jaxql.experiment.request import Request
from jaxql.parsing import is_import_path, parse_choice, parse_int
from jaxql.storage import manifest, migrations, schema

MAX_CHARACTERS = 20_000_000
_FILE_KEYS = tuple(schema.CONFIG_FILE_KEYS.values())
_PARAMETER_TABLES = tuple(schema.CONFIG_KEYS[name] for name in ("settings", "env_params", "sweep"))
_TABLES = (*_PARAMETER_TABLES, schema.CONFIG_KEYS["named_variants"])
_AGENT_FIELDS = {
    name: field for cls in AGENTS.values() for name, field in fields.get_fields(cls).items()
}


def _replace_none(value: object) -> Any:
    """TOML has no null, so write the string "none"."""
    if isinstance(value, dict):
        return {name: _replace_none(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_none, value))
    return "none" if value is None else value


def format_config(experiment: Experiment, env_names: list[str] | None = None) -> str:
    """Return the text of the config file. `env_names` replaces the experiment's environment."""
    settings = {}
    for name, value in experiment.settings.items():
        rules = _AGENT_FIELDS[name].metadata if name in _AGENT_FIELDS else {}
        if value is not None:
            settings[name] = value
        elif not rules.get("code"):  # an unset Python object is omitted
            settings[name] = rules.get("none")
    attributes = {name: getattr(experiment, name) for name in schema.CONFIG_KEYS}
    attributes |= {"format": schema.FORMAT, "start": experiment.start, "settings": settings}
    if experiment.start is None:
        del attributes["schedule_offset"]
    if experiment.has_custom_agent and experiment.agent not in AGENTS:
        attributes["agent"] = ObjectPlaceholder(experiment.agent)
    if experiment.has_custom_env and not is_import_path(experiment.env):
        attributes["env"] = ObjectPlaceholder(experiment.env)
    elif env_names:
        attributes["env"] = env_names
    attributes = {k: manifest.encode_value(v) for k, v in attributes.items() if v is not None}
    text = tomli_w.dumps(_replace_none(schema.encode_keys(schema.CONFIG_FILE_KEYS, attributes)))
    return f"# Repeat this run with: jaxql train --config {schema.CONFIG_FILE}\n{text}"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise JaxqlError(f"{path} is larger than 20 MB, so it is not a config file")
        return tomllib.loads(text)
    except OSError as error:
        raise JaxqlError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise JaxqlError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise JaxqlError(f"{path} is not valid TOML: {error}") from error


def _flatten_env_table(table: object) -> Any:
    """TOML reads the unquoted key `env.length` as a nested table."""
    if not (isinstance(table, dict) and isinstance(table.get("env"), dict)):
        return table
    env_entries = {ENV_PREFIX + name: value for name, value in table["env"].items()}
    return {name: value for name, value in table.items() if name != "env"} | env_entries


def _read_entries(path: Path) -> dict[str, Any]:
    """Return the entries by attribute name, after checking each key's spelling and position."""
    raw_entries, format_key = _read_toml(path), schema.CONFIG_FILE_KEYS["format"]
    if format_key not in raw_entries:
        raw_entries = migrations.migrate_config(raw_entries)
    elif (file_format := parse_int(format_key, raw_entries.pop(format_key))) > schema.FORMAT:
        raise JaxqlError(
            f"{path} has format {file_format}, which is newer than this jaxql; upgrade it"
        )
    entries: dict[str, Any] = {}
    for raw_key, value in raw_entries.items():
        key = parse_choice(f"key in {path}:", raw_key, (*_FILE_KEYS, *sorted(_AGENT_FIELDS)))
        if key not in _FILE_KEYS:
            raise JaxqlError(f"{path}: {key} belongs under the [settings] line")
        is_placeholder = isinstance(value, dict) and schema.PLACEHOLDER_KEYS["name"] in value
        if is_placeholder and key not in _TABLES:
            value = manifest.decode_value(value)
        if isinstance(value, dict) != (key in _TABLES):
            raise JaxqlError(f"{path}: {key} must {'' if key in _TABLES else 'not '}be a table")
        if key in entries:
            raise JaxqlError(f"{path}: {key} is given twice")
        entries[key] = value
    top_level_keys = set(_FILE_KEYS) - {"env", "width"}  # a parameter can have those two names
    for table in _PARAMETER_TABLES:
        for key in top_level_keys.intersection(entries.get(table, ())):
            raise JaxqlError(f"{path}: {key} belongs at the top, above the [{table}] line")
    entries.pop(format_key, None)
    return schema.decode_keys(schema.CONFIG_FILE_KEYS, entries)


def read_config(path: Path, has_env: bool = False) -> tuple[Request, str | None]:
    """Return the request in a config file or a run directory, and the path of its warm start.

    Code that the file names is never imported, so such a file is rejected unless the caller
    `has_env`, an environment from the user that replaces the file's.
    """
    path = path / schema.CONFIG_FILE if path.is_dir() else path
    entries = _read_entries(path)
    start, variants = entries.pop("start", None), entries.pop("named_variants", {})
    request = Request(**entries)
    request.sweep = _flatten_env_table(request.sweep)
    request.variants = {name: _flatten_env_table(table) for name, table in variants.items()}
    has_objects = any(isinstance(value, dict) for value in request.settings.values())
    if has_objects or isinstance(request.agent, ObjectPlaceholder):
        raise JaxqlError(f"{path} describes a run that used Python objects; repeat it from Python")
    if start == "":
        raise JaxqlError(
            f"{path} is a warm start from a result that was never saved; repeat it from Python"
        )
    for env in request.env if isinstance(request.env, list) else [request.env]:
        if not has_env and (isinstance(env, ObjectPlaceholder) or is_import_path(str(env))):
            raise JaxqlError(
                f"{path} names the Python code {str(env)!r}; if you trust it, pass it yourself "
                "with --env module:factory"
            )
    return request, start
