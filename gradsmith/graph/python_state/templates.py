"""Copies the objects that a trace created, with real tensors in place of traced ones."""

import copy
import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.layout import SYMBOLIC_TYPES
from gradsmith.graph.python_state.accessors import ABSENT, get_attribute
from gradsmith.graph.python_state.introspection import (
    ATOMIC_TYPES,
    find_slot_names,
    is_native_class,
)
from gradsmith.graph.python_state.iterators import IteratorProxy
from gradsmith.graph.tracing.traced_tensor import TracedTensor

_MUTABLE_BASES = (
    object,
    SimpleNamespace,
    dict,
    OrderedDict,
    defaultdict,
    list,
    set,
    deque,
)
_INTERNAL_ATTRIBUTES = frozenset((*TracedTensor.__annotations__, "_is_param"))
_TRACED_TENSOR_TEXT = f"{TracedTensor.__name__}(shape="
_SHARED_TYPES = (type, ModuleType, Enum)


def get_user_attributes(tensor: Tensor) -> dict[str, Any]:
    """Return the Python attributes of `tensor` that the model assigned."""
    return {k: v for k, v in vars(tensor).items() if k not in _INTERNAL_ATTRIBUTES}


def iterate_new_objects(value: Any, existing_ids: Container[int]) -> Iterator[Any]:
    """Yield `value` and its referents, without the objects that predate the trace."""
    pending, visited_ids = [value], set()
    while pending:
        value = pending.pop()
        if id(value) in visited_ids or id(value) in existing_ids:
            continue
        visited_ids.add(id(value))
        yield value
        if type(value) is FunctionType:
            pending += value.__closure__, value.__defaults__, value.__kwdefaults__
        elif not issubclass(type(value), (Tensor, *SYMBOLIC_TYPES, *_SHARED_TYPES)):
            pending += gc.get_referents(value)


def contains_traced_value(value: Any, existing_ids: Container[int]) -> bool:
    return any(
        issubclass(type(referent), (TracedTensor, *SYMBOLIC_TYPES))
        for referent in iterate_new_objects(value, existing_ids)
    )


class ObjectTemplate:
    """An object graph that each call instantiates with its own tensors.

    Objects that existed before the trace keep their identity. The others are copied, and
    references among them are preserved.
    """

    def __init__(
        self,
        root: Any,
        existing_ids: Container[int],
        bound_ids: Container[int],
        callbacks: Any,
    ) -> None:
        """`bound_ids` are objects that each call supplies, such as its inputs.

        `callbacks` holds the hooks and contexts that the backward keeps.
        """
        self._callback_objects = {
            id(value): value
            for value in iterate_new_objects(callbacks, existing_ids)
            if not isinstance(value, tuple)
        }
        #: Whether a new object is shared with a callback, so that no copy can replace it.
        self.is_single_use = False
        self._root = root
        self._existing_ids: Container[int] | None = existing_ids
        self._bound_ids = bound_ids
        #: The objects that every instance shares, by id.
        self.shared_objects: dict[int, Any] = {}
        #: The traced tensors and symbolic numbers that each call must compute.
        self.traced_values: list[Any] = []
        #: The members of `bound_ids` that the template refers to.
        self.used_bound_ids: set[int] = set()
        self._attributes: dict[int, dict[str, Any]] = {}
        self._copy(root, {})
        self._existing_ids, self._callback_objects = None, {}

    def instantiate(self, bindings: dict[int, Any]) -> Any:
        """`bindings` maps the id of each traced value and bound object to its value."""
        memo = self.shared_objects | bindings
        for identity, attributes in self._attributes.items():
            vars(memo[identity]).update(self._copy(attributes, memo))
        return self._copy(self._root, memo)

    def _copy(self, value: Any, memo: dict[int, Any]) -> Any:
        kind = type(value)
        if kind in ATOMIC_TYPES:
            if kind is str and _TRACED_TENSOR_TEXT in value:
                raise UnsupportedError(
                    f"The model returns or stores the text of a tensor ({value[:80]!r}), "
                    "whose values a trace does not have. Store the tensor itself."
                )
            return value
        if id(value) in memo:
            return memo[id(value)]
        if self._existing_ids is not None and self._classify_leaf(value, kind, memo):
            return value
        copy_child = partial(self._copy, memo=memo)
        base = next(filter(is_native_class, kind.__mro__))
        if base in _MUTABLE_BASES and (duplicate := _allocate(base, kind)) is not None:
            memo[id(value)] = duplicate
            _copy_elements(value, duplicate, base, copy_child)
        elif kind is CellType:
            duplicate = memo[id(value)] = CellType()
            if (contents := get_attribute(value, "cell_contents")) is not ABSENT:
                duplicate.cell_contents = copy_child(contents)
        elif (duplicate := _construct(value, base, copy_child)) is not None:
            duplicate = memo.setdefault(id(value), duplicate)
        else:
            return self._share_native_object(value, memo)
        if kind is not base or kind in (SimpleNamespace, FunctionType):
            _copy_attributes(value, duplicate, copy_child)
        return duplicate

    def _classify_leaf(self, value: Any, kind: type, memo: dict[int, Any]) -> bool:
        """Record `value` and return True if it is not to be copied."""
        assert self._existing_ids is not None
        if id(value) in self._bound_ids:
            self.used_bound_ids.add(id(value))
        elif issubclass(kind, (TracedTensor, *SYMBOLIC_TYPES)):
            self.traced_values.append(memo.setdefault(id(value), value))
            if isinstance(value, Tensor) and (attributes := get_user_attributes(value)):
                self._attributes[id(value)] = attributes
                self._copy(attributes, memo)
        elif kind is IteratorProxy:
            self.shared_objects[id(value)] = value.iterator
        elif (
            id(value) in self._existing_ids
            or issubclass(kind, (Tensor, *_SHARED_TYPES))
            or value is ABSENT
        ):
            self.shared_objects[id(value)] = value
        elif id(value) in self._callback_objects and not contains_traced_value(
            value, self._existing_ids
        ):
            self.shared_objects[id(value)] = value
            self.is_single_use = True
        else:
            return False
        return True

    def _share_native_object(self, value: Any, memo: dict[int, Any]) -> Any:
        if self._existing_ids is not None and contains_traced_value(
            value, self._existing_ids
        ):
            raise UnsupportedError(
                f"The model returns or stores a {type(value).__name__} that holds "
                "tensors, which a call cannot recreate. Use a list or a plain object."
            )
        if isinstance(value, bytearray) or hasattr(type(value), "__array_finalize__"):
            return memo.setdefault(id(value), copy.copy(value))
        self.shared_objects[id(value)] = value
        return value


def _allocate(base: Any, kind: type) -> Any:
    try:
        return base.__new__(kind)
    except TypeError:  # an extension type
        return None


def _copy_elements(
    source: Any, target: Any, base: Any, copy_child: Callable[[Any], Any]
) -> None:
    if issubclass(base, dict):
        if base is defaultdict:
            target.default_factory = copy_child(source.default_factory)
        for key, value in base.items(source):
            base.__setitem__(target, copy_child(key), copy_child(value))
    elif base is deque:
        deque.__init__(target, map(copy_child, source), source.maxlen)
    elif base in (list, set):
        base.__init__(target, map(copy_child, base.__iter__(source)))


def _copy_attributes(
    source: Any, target: Any, copy_child: Callable[[Any], Any]
) -> None:
    if (attributes := get_attribute(source, "__dict__")) is not ABSENT:
        namespace = get_attribute(target, "__dict__")
        for name, value in attributes.items():
            namespace[name] = copy_child(value)
    for name in find_slot_names(type(source)):
        if (value := get_attribute(source, name)) is not ABSENT:
            object.__setattr__(target, name, copy_child(value))


def _construct(value: Any, base: Any, copy_child: Callable[[Any], Any]) -> Any:
    """Copy an immutable object that may refer to tensors. Return None for other types."""
    kind = type(value)
    if isinstance(value, (tuple, frozenset)):
        elements = list(map(copy_child, value))
        if kind is torch.Size or hasattr(kind, "n_fields"):
            return kind(elements)
        return base.__new__(kind, elements)
    if kind is slice:
        return slice(*map(copy_child, (value.start, value.stop, value.step)))
    if kind is MethodType:
        return MethodType(copy_child(value.__func__), copy_child(value.__self__))
    if kind is partial:
        arguments = copy_child(value.args)
        return partial(copy_child(value.func), *arguments, **copy_child(value.keywords))
    if kind is FunctionType and (
        value.__closure__ or value.__defaults__ or value.__kwdefaults__
    ):
        return FunctionType(
            value.__code__,
            value.__globals__,
            value.__name__,
            copy_child(value.__defaults__),
            copy_child(value.__closure__),
            copy_child(value.__kwdefaults__),
        )
    return None
