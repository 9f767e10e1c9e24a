"""Finds what each kind of Python object contains or refers to, without running its code."""

import gc
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from types import MappingProxyType, MemberDescriptorType, MethodType
from typing import Any

import torch

from gradsmith.graph.python_state.accessors import (
    ClassAccessor,
    DictSubclassAccessor,
    GlobalsAccessor,
    Location,
    NamespaceAccessor,
    PropertyAccessor,
    SequenceAccessor,
    SetAccessor,
    StateAccessor,
    find_native_state,
)
from gradsmith.graph.python_state.code_classification import Provenance, classify_module

ATOMIC_TYPES = frozenset(
    (bool, int, float, complex, str, bytes, range, type(None), type(...))
    + (torch.dtype, torch.device, torch.layout, torch.memory_format)
)
_IMMUTABLE_TYPE_FLAG = 1 << 8
_VIEW_TYPES = frozenset(
    (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
)
#: The attributes through which native callables and descriptors refer to other objects.
_REFERENCES: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    defaultdict: ("default_factory",),
}


def is_native_class(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE_FLAG)


def find_slot_names(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    ]


def make_contents_accessor(value: Any, location: Location) -> StateAccessor | None:
    """Return an accessor for the elements or the native state of a mutable `value`."""
    kind = type(value)
    if issubclass(kind, dict):
        is_plain = kind.__getitem__ is dict.__getitem__ and not hasattr(
            kind, "__missing__"
        )
        return (StateAccessor if is_plain else DictSubclassAccessor)(value, location)
    if issubclass(kind, (list, deque)):
        return SequenceAccessor(value, location)
    if issubclass(kind, set):
        return SetAccessor(value, location)
    if (
        kind not in weakref.ProxyTypes
        and (state := find_native_state(value)) is not None
    ):
        return PropertyAccessor({"state": state}, location)
    return None


def list_references(value: Any) -> Collection[Any]:
    """Return the objects that `value` refers to for as long as it exists."""
    kind = type(value)
    if issubclass(kind, (tuple, frozenset)):
        return list(value)
    if issubclass(kind, weakref.ref):
        return (value(),)
    if kind in weakref.ProxyTypes:
        with suppress(ReferenceError, AttributeError):
            return (value.__init__.__self__,)
    if kind in _VIEW_TYPES:
        return gc.get_referents(value)
    bases = _REFERENCES.keys() & kind.__mro__
    return [getattr(value, name) for base in bases for name in _REFERENCES[base]]


def has_user_data(accessor: NamespaceAccessor) -> bool:
    """False for a library's classes and modules, which hold thousands of functions."""
    if isinstance(accessor, GlobalsAccessor):
        return (
            accessor.owner is not None
            and classify_module(accessor.owner) is Provenance.USER
        )
    if isinstance(accessor, ClassAccessor):
        return (
            classify_module(sys.modules.get(accessor.owner.__module__))
            is Provenance.USER
        )
    return True
