"""`Request`: the arguments of a job as the user gave them, before validation."""

import dataclasses
from collections.abc import Mapping

from jaxql.errors import JaxqlError
from jaxql.experiment.config import ENV_PREFIX, Settings
from jaxql.parsing import normalize_name

TABLE_NAMES = ("settings", "env_params", "sweep", "variants")


@dataclasses.dataclass
class Request:
    """None leaves an argument to a config file, a previous run or a preset."""

    agent: object = None
    env: object = None
    _: dataclasses.KW_ONLY
    preset: str | None = None
    seeds: object = None
    steps: object = None
    episodes: object = None
    eval_episodes: object = None
    eval_points: object = None
    width: object = None
    schedule_offset: object = None
    settings: Settings = dataclasses.field(default_factory=dict)
    env_params: Settings = dataclasses.field(default_factory=dict)
    sweep: Settings = dataclasses.field(default_factory=dict)
    variants: Settings = dataclasses.field(default_factory=dict)
    # A saved run lists every hyperparameter, so unlike `settings` these may have no effect.
    saved_settings: Settings = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in TABLE_NAMES:
            setattr(self, name, parse_table(name, getattr(self, name)))

    def split_by_env(self) -> list[Request]:
        """Return one request for each environment."""
        envs = self.env if isinstance(self.env, list) else [self.env]
        if not envs:
            raise JaxqlError("env is an empty list; give at least one environment")
        return [dataclasses.replace(self, env=env) for env in envs]

    def fill_from(self, saved: Request) -> Request:
        """Return this request, with the arguments that it omits taken from `saved`."""
        if self.preset is not None and saved.settings:
            raise JaxqlError(
                f"the saved hyperparameters would override the preset {self.preset!r}; omit one"
            )
        if self.steps is not None or self.episodes is not None:
            saved = dataclasses.replace(saved, steps=None, episodes=None)
        overridden_names = {normalize_name(name) for name in (*self.settings, *self.sweep)}
        overridden_names |= {
            ENV_PREFIX + normalize_name(x) for x in (*self.env_params, *self.sweep)
        }
        saved_sweep = {
            name: values
            for name, values in saved.sweep.items()
            if normalize_name(name) not in overridden_names
        }
        saved_env_params = {
            name: value
            for name, value in saved.env_params.items()
            if ENV_PREFIX + normalize_name(name) not in overridden_names
        }
        saved_settings = {
            normalize_name(name): value
            for name, value in (saved.settings | self.saved_settings).items()
        }
        # Selecting one value of a saved sweep is valid even if that value has no effect.
        settings, swept_names = {}, set(map(normalize_name, saved.sweep))
        for name, value in self.settings.items():
            if normalize_name(name) in swept_names:
                saved_settings[normalize_name(name)] = value
            else:
                settings[name] = value
        arguments = {name: value for name, value in vars(self).items() if value is not None}
        return dataclasses.replace(
            dataclasses.replace(saved, **arguments),
            settings=settings,
            saved_settings=saved_settings,
            env_params=saved_env_params | self.env_params,
            sweep=saved_sweep | self.sweep,
            variants=self.variants or saved.variants,
        )


def parse_table(name: str, table: object) -> Settings:
    """Return a copy of the mapping `table`, or an empty dict for None."""
    if table is None:
        return {}
    if not isinstance(table, Mapping):
        raise JaxqlError(f"{name} must map names to values, as a dict does, not {table!r}")
    return dict(table)
