"""Imports gymnax without its plotting libraries. Other modules import gymnax from here."""

import importlib
import sys
import types

import jax

# gymnax 1.1 imports these only for rendering, which would add a third to a default run's time.
_LAZY_MODULE_NAMES = ("seaborn", "matplotlib.pyplot")


class _LazyModule(types.ModuleType):
    """A proxy that imports the real module on the first attribute access."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


_proxies = {name: _LazyModule(name) for name in _LAZY_MODULE_NAMES if name not in sys.modules}
sys.modules.update(_proxies)
try:
    with jax.enable_x64(False):
        import gymnax
finally:
    for _name in _proxies:
        del sys.modules[_name]

from gymnax.environments import spaces  # noqa: E402
from gymnax.environments.environment import Environment, EnvParams, EnvState  # noqa: E402

__all__ = ["EnvParams", "EnvState", "Environment", "gymnax", "spaces"]


def overrides_any(env: object, base_class: type, *method_names: str) -> bool:
    """Whether the class or the instance of `env` overrides any of these methods of `base_class`."""
    return any(
        getattr(type(env), name, None) is not getattr(base_class, name)
        or name in getattr(env, "__dict__", ())
        for name in method_names
    )
