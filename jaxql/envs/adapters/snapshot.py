"""Hashes the code and data that a host environment can reach.

The traversal starts at the environment and follows attributes, classes, methods, default arguments,
closures and globals. The user's functions count by their syntax trees, and installed code by name
and version. Anything else, such as a function without source or an open file, makes the snapshot
incomplete. Files and environment variables count only through the attributes that store them.
"""

import builtins
import collections
import dataclasses
import dis
import enum
import functools
import inspect
import logging
import os
import random
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from jaxql.envs.adapters import syntax
from jaxql.envs.adapters.packages import get_installed_name, get_installed_version
from jaxql.xla.digest import compute_digest

# Attributes of Gymnasium's classes that do not affect an episode.
_IGNORED_ATTRIBUTES = ("render_mode", "_np_random", "_np_random_seed", "episode_start_time")
# Wrappers that only validate calls.
_IGNORED_WRAPPERS = (gymnasium.wrappers.PassiveEnvChecker, gymnasium.wrappers.OrderEnforcing)
# Objects that count only by their class. The probe covers the effect of a generator's seed.
_TYPE_ONLY_CLASSES = (np.random.Generator, np.random.RandomState, random.Random, logging.Logger)
_SCALAR_TYPES = (types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes)
# Installed packages whose objects are plain data, so that their pickled state describes them.
_DATA_PACKAGES = frozenset(
    {"builtins", "collections", "functools", "operator", "types", "argparse", "array", "pathlib"}
    | {"datetime", "decimal", "fractions", "numpy"}
)
# With these, a function can reach code or data that its syntax tree does not name.
_DYNAMIC_BUILTINS = frozenset({"eval", "exec", "globals", "__import__"})
_DYNAMIC_IMPORT_NAMES = frozenset({"import_module", "modules"})
# With these, a function can read any attribute of a module.
_REFLECTION_NAMES = frozenset({"getattr", "vars", "__dict__", "attrgetter"})
_OPAQUE = "opaque"

type _Entry = tuple[int, str, str]  # the index of a node, the name of a member, and its hash


class Snapshot(NamedTuple):
    definitions: set[_Entry]  # of classes, functions and modules, and the constructor's arguments
    attributes: set[_Entry]  # of the environment and its wrappers
    is_complete: bool
    library_versions: dict[str, str]  # of the installed packages that the hashes depend on


def _get_package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _is_special_name(name: str) -> bool:
    return name.startswith("_") and name.endswith("_")


def _is_ignored_attribute(name: str, value: object) -> bool:
    """Whether an attribute is Gymnasium's bookkeeping, and not the user's data of the same name."""
    if name in ("spec", "_cached_spec"):
        return value is None or isinstance(value, gymnasium.envs.registration.EnvSpec)
    if name in ("metadata", "_metadata") and isinstance(value, dict | None):
        return all(str(key).startswith("render") for key in value or ())
    return name in _IGNORED_ATTRIBUTES


def _is_user_function(value: object) -> bool:
    return isinstance(value, types.FunctionType) and not get_installed_version(
        value.__globals__.get("__name__", "")
    )


def _get_class_members(cls: type) -> dict[str, object]:
    """Return the members that the user defined, and none that Python or a decorator generated."""
    inherited = collections.ChainMap(*(dict(vars(base)) for base in cls.__bases__))
    members: dict[str, object] = {"__bases__": cls.__bases__, "__class__": type(cls)}
    for name, value in vars(cls).items():
        if name in inherited and inherited[name] is value:  # cloudpickle omits these
            continue
        if _is_special_name(name):
            function = inspect.unwrap(getattr(value, "__func__", value))
            is_generated = (
                not _is_user_function(function)
                or function.__code__.co_name == "__annotate__"
                or function.__code__.co_qualname.startswith("__create_fn__")  # by `dataclass`
                or (name == "__new__" and hasattr(cls, "_fields"))  # by `namedtuple`
            )
        else:
            is_generated = name.startswith("_abc_") or inspect.ismemberdescriptor(value)
        if not is_generated and not _is_ignored_attribute(name, value):
            members[name] = value
    if dataclasses.is_dataclass(cls):
        missing_type = type(dataclasses.MISSING)  # unpickling makes another instance of it
        for position, field in enumerate(dataclasses.fields(cls)):
            values = field.name, field.default, field.default_factory
            members[f"field {position}"] = [x for x in values if type(x) is not missing_type]
    return members


def _get_attributes(instance: object) -> dict[str, object]:
    attributes = sorted(getattr(instance, "__dict__", {}).items())
    return {name: value for name, value in attributes if not _is_ignored_attribute(name, value)}


class _Traversal:
    """A breadth-first traversal of nodes: environments, classes, functions and the user's modules.

    A node is identified by its index in the traversal, so its name has no effect.
    """

    def __init__(self) -> None:
        self._definitions: set[_Entry] = set()
        self._attributes: set[_Entry] = set()
        self._nodes: list[object] = []
        self._node_indices: dict[int, int] = {}  # by `id`
        self._data_packages = set(_DATA_PACKAGES)
        self._used_names: set[str] = set()  # the attributes and globals that user code mentions
        # Members that count only if user code mentions them, by node index and name.
        self._deferred: dict[tuple[int, str], object] = {}
        self._opaque_stock_attributes: set[str] = set()
        self._library_versions: dict[str, str] = {}
        self._is_complete = True

    def take_snapshot(self, env: gymnasium.Env, arguments: Mapping[str, object]) -> Snapshot:
        self._add_members(-1, {"env": env, "arguments": sorted(arguments.items())})
        visited_count = 0
        while True:
            while visited_count < len(self._nodes):
                self._visit_node(visited_count)
                visited_count += 1
            if not self._add_used_members():
                break
        if self._used_names & (self._opaque_stock_attributes | _DYNAMIC_IMPORT_NAMES):
            self._is_complete = False
        return Snapshot(
            self._definitions, self._attributes, self._is_complete, self._library_versions
        )

    def _record_version(self, module_name: str) -> str | None:
        """Return `get_installed_version(module_name)`, and add it to the snapshot."""
        if version := get_installed_version(module_name):
            self._library_versions[module_name.partition(".")[0]] = version
        return version

    def _add_used_members(self) -> bool:
        """Add the deferred members that user code can read, and return whether there were any."""
        uses_reflection = bool(_REFLECTION_NAMES & self._used_names)
        keys = [
            (index, name)
            for index, name in sorted(self._deferred)
            if name in self._used_names or (uses_reflection and name != "render")
        ]
        for index, name in keys:
            self._add_members(index, {name: self._deferred.pop((index, name))})
        return bool(keys)

    def _add_members(self, index: int, members: Mapping[str, object]) -> None:
        for name in sorted(members):
            digest, is_complete = self._hash_value(members[name])
            self._definitions.add((index, name, digest))
            self._is_complete &= is_complete

    def _visit_node(self, index: int) -> None:
        node = self._nodes[index]
        if isinstance(node, types.FunctionType):
            self._add_members(index, self._get_function_members(node))
        elif isinstance(node, type):
            members = _get_class_members(node)
            if issubclass(node, gymnasium.Env) and "render" in members:
                self._deferred[index, "render"] = members.pop("render")
            self._add_members(index, members)
        elif isinstance(node, types.ModuleType):
            self._is_complete &= "__getattr__" not in vars(node)
            for name, value in vars(node).items():
                if not _is_special_name(name):
                    self._deferred[index, name] = value
        else:
            self._visit_env(index, node)

    def _visit_env(self, index: int, env: gymnasium.Env) -> None:
        classes = type(env).__mro__
        self._data_packages.update(map(_get_package, classes))
        if isinstance(env, gymnasium.wrappers.AddRenderObservation):
            self._used_names.add("render")
        self._add_members(index, {"__class__": type(env)})
        is_stock = any(cls.__module__.startswith("gymnasium.envs.") for cls in classes)
        for name, value in _get_attributes(env).items():
            if "pid" in name and isinstance(value, int) and value == os.getpid():
                continue  # a worker has another process id
            digest, is_complete = self._hash_value(value)
            self._attributes.add((index, name, digest))
            if not is_complete and is_stock:
                # Gymnasium builds its simulators, such as a Box2D world, from the other attributes.
                self._opaque_stock_attributes.add(name)
            elif not is_complete:
                self._is_complete = False

    def _get_function_members(self, function: types.FunctionType) -> dict[str, object]:
        code = function.__code__
        variables: dict[str, object] = {}  # a variable that is unbound has the value `...`
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            variables[name] = ... if cell == types.CellType() else cell.cell_contents
        if _is_user_function(function):
            variables |= self._read_globals(function)
            identity = syntax.hash_function(code, list(variables))
            self._is_complete &= identity is not None
        else:  # a closure from an installed package, which may contain the user's values
            module_name = function.__globals__["__name__"]
            identity = f"{module_name}.{code.co_qualname} {self._record_version(module_name)}"
        members = {str(position): value for position, value in enumerate(variables.values())}
        return members | {
            "code": identity,
            "defaults": (function.__defaults__, function.__kwdefaults__),
            "attributes": _get_attributes(function),
        }

    def _read_globals(self, function: types.FunctionType) -> dict[str, object]:
        """Return the globals that `function` reads, and the versions of its local imports."""
        namespace = collections.ChainMap(function.__globals__, vars(builtins))
        variables: dict[str, object] = {}
        for code in syntax.iter_code_objects(function.__code__):
            self._used_names.update(code.co_names)
            self._used_names.update(x for x in code.co_consts if isinstance(x, str))
            for instruction in dis.get_instructions(code):
                name = instruction.argval
                if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    variables[name] = namespace.get(name, ...)
                    self._is_complete &= name not in _DYNAMIC_BUILTINS
                elif instruction.opname == "IMPORT_NAME":
                    variables[f"import {name}"] = version = self._record_version(name)
                    self._is_complete &= version is not None
        return variables

    def _hash_value(self, root: object) -> tuple[str, bool]:
        """Return the hash of `root` and its contents, and whether none of them is opaque."""
        tokens, stack = [], [root]
        visited: dict[int, tuple[int, object]] = {}  # holds each object, so its `id` stays unique
        while stack:
            value = stack.pop()
            if type(value) in _SCALAR_TYPES:
                tokens.append(repr(value))
            elif id(value) in visited:
                tokens.append(f"reference {visited[id(value)][0]}")
            else:
                token, children = self._decompose_value(value)
                children = list(children)
                if children and not isinstance(value, tuple | frozenset):  # it may be in a cycle
                    visited[id(value)] = len(tokens), value
                tokens += [token, str(len(children))]
                stack += children
        return compute_digest(tokens), _OPAQUE not in tokens

    def _decompose_value(self, value: Any) -> tuple[str, Iterable[object]]:
        """Return a token for `value` itself, and the values that it contains."""
        cls = type(value)
        if cls in (list, tuple):
            return cls.__name__, value
        if cls in (dict, types.MappingProxyType):
            return "dict", value.items()
        if cls in (set, frozenset):  # only a `repr` without an address gives a stable order
            return (_OPAQUE, ()) if " at 0x" in repr(value) else ("set", sorted(value, key=repr))
        if isinstance(value, np.ndarray | np.generic | jax.Array) and cls is not np.ma.MaskedArray:
            if isinstance(value, np.ndarray) and value.dtype.hasobject:
                return "object array", [value.tolist()]
            return compute_digest(value if isinstance(value, jax.Array) else np.asarray(value)), ()
        if isinstance(value, np.dtype):  # unpickling copies a dtype, so its identity must not count
            return repr(value), ()
        if isinstance(value, _TYPE_ONLY_CLASSES):
            return "instance", [cls]
        if cls in _IGNORED_WRAPPERS:
            return self._decompose_value(value.env)
        if inspect.ismodule(value) and (version := self._record_version(value.__name__)):
            return f"{value.__name__} {version}", ()
        if callable(value) and (name := get_installed_name(value)):
            self._record_version(value.__module__)
            return name, ()
        if isinstance(value, type | types.FunctionType | types.ModuleType | gymnasium.Env):
            if id(value) not in self._node_indices:
                self._node_indices[id(value)] = len(self._nodes)
                self._nodes.append(value)
            return f"node {self._node_indices[id(value)]}", ()
        return self._decompose_object(value)

    def _decompose_object(self, value: Any) -> tuple[str, Iterable[object]]:
        cls = type(value)
        match value:
            case types.MethodType():
                return "method", [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return "descriptor", [cls, value.__func__]
            case property():
                return "descriptor", [cls, value.fget, value.fset]
            case functools.cached_property():
                return "descriptor", [cls, value.func]
            case enum.Enum():
                return "enum", [cls, value.name, value.value]
            case re.Pattern():
                return "pattern", [value.pattern, value.flags]
            case gymnasium.Space():
                return "space", [cls, _get_attributes(value)]
        is_installed = get_installed_version(str(cls.__module__)) is not None
        if is_installed and "__wrapped__" in getattr(value, "__dict__", ()):  # such as `jax.jit`
            return "decorator", [value.__wrapped__]
        if is_installed and _get_package(cls) not in self._data_packages:
            return _OPAQUE, ()
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return _OPAQUE, ()
        if isinstance(reduced, str):  # a global, such as a ufunc
            return (f"global {reduced}", ()) if is_installed else (_OPAQUE, ())
        parts = [list(x) if isinstance(x, Iterator) else x for x in reduced]
        if not is_installed and cls.__getstate__ is not object.__getstate__:
            parts.append(_get_attributes(value))  # a custom `__getstate__` may omit some
        return "object", parts


def take_snapshot(env: gymnasium.Env, arguments: Mapping[str, object]) -> Snapshot:
    """Hash `env`, its wrappers, the constructor's `arguments`, and everything that those reach."""
    return _Traversal().take_snapshot(env, arguments)
