"""Distinguishes installed packages, which are identified by version, from the user's modules."""

import functools
import importlib.metadata
import importlib.util
import sys
import sysconfig
from pathlib import Path

_INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


@functools.cache
def _get_distribution_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # the slow search finds other spellings
        names = importlib.metadata.packages_distributions().get(package, ())
        return " ".join(sorted({importlib.metadata.version(name) for name in names}))


def get_installed_version(module_name: str) -> str | None:
    """Return the version of the package that contains a module, without importing it.

    The result is None for the user's own modules, which include editable installs.
    """
    package = module_name.partition(".")[0]
    if package == "jaxql":
        return package  # the fingerprint's toolchain has its version
    try:
        spec = None if package == "__main__" else importlib.util.find_spec(package)
    except ImportError, ValueError:
        return None
    if spec is None:
        return None
    path = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    if _INSTALL_DIRECTORY_NAMES.intersection(path.parts):
        return _get_distribution_version(package) or None
    if spec.origin in ("built-in", "frozen") or path.is_relative_to(sysconfig.get_path("stdlib")):
        return sysconfig.get_python_version()
    return None


def get_installed_name(value: object) -> str | None:
    """Return the qualified name and version of a class or function that a package exports."""
    module_name, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module_name, str) and isinstance(name, str)):
        return None
    exported: object = sys.modules.get(module_name)
    for attribute in name.split("."):
        exported = getattr(exported, attribute, None)
    version = get_installed_version(module_name) if exported is value else None
    return version and f"{module_name}.{name} {version}"
