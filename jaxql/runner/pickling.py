"""cloudpickle, extended for the pytree classes that a script or notebook defines."""

import io
import marshal
import types
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable
from typing import Any

import cloudpickle
import jax
from flax import struct
from jax import tree_util

from jaxql import fields


def _list_leaf_fields(cls: type) -> list[str]:
    """Return the fields of a dataclass that JAX treats as leaves."""
    probe: object = object.__new__(cls)
    for name in fields.get_fields(cls):
        object.__setattr__(probe, name, name)
    return jax.tree.leaves(probe)


def _restore_pytree_class(cls: Any, state: tuple[Callable, object, list[str] | None]) -> None:
    set_state, class_state, leaf_fields = state
    set_state(cls, class_state)
    if tree_util.is_tree_node(cls):
        return
    if leaf_fields is None:
        tree_util.register_pytree_node_class(cls)
    else:
        static_fields = [name for name in fields.get_fields(cls) if name not in leaf_fields]
        tree_util.register_dataclass(cls, leaf_fields, static_fields)


def _reduce_pytree_class(cls: type, reduction: tuple) -> tuple:
    """cloudpickle creates an empty class and then fills it, so JAX would not know its fields."""
    create_class, arguments, class_state, *_, set_state = reduction
    leaf_fields = None if hasattr(cls, "tree_flatten") else _list_leaf_fields(cls)
    if issubclass(cls, struct.PyTreeNode):  # which registers itself while it is still empty
        declarations = {
            name: struct.field(pytree_node=name in (leaf_fields or ()), default=None)
            for name in fields.get_fields(cls)
        }
        _, _, _, namespace, *_ = arguments
        namespace.update(declarations, __annotations__=dict.fromkeys(declarations, object))
    state = set_state, class_state, leaf_fields
    return create_class, arguments, state, None, None, _restore_pytree_class


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> object:
        if isinstance(obj, types.CodeType):  # keeps the name of its file, for tracebacks
            return marshal.loads, (marshal.dumps(obj),)
        # An annotation that names what only a type checker imports is sent as text.
        if isinstance(obj, ForwardRef):
            return str, (obj.__forward_arg__,)
        try:
            reduction = super().reducer_override(obj)
        except NameError:
            obj.__annotations__ = get_annotations(obj, format=Format.STRING)
            reduction = super().reducer_override(obj)
        is_copied_class = isinstance(obj, type) and reduction is not NotImplemented
        has_fields = is_copied_class and (fields.get_fields(obj) or hasattr(obj, "tree_flatten"))
        if has_fields and tree_util.is_tree_node(obj):
            return _reduce_pytree_class(obj, reduction)
        return reduction


def serialize_object(value: object) -> bytes:
    """Return bytes that `pickle.loads` reads in another process."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
