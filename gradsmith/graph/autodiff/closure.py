"""Rebinds the traced tensors that a backward or a hook captured to real ones in each call."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, EllipsisType, FunctionType, NoneType
from typing import Any

import torch

from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.layout import SYMBOLIC_TYPES
from gradsmith.graph.ir.node import Value
from gradsmith.graph.tracing.overwrites import read_reference
from gradsmith.graph.tracing.tape import REFERENCE
from gradsmith.graph.tracing.traced_tensor import TracedTensor
from gradsmith.graph.tracing.tracer import Tracer

_IMMUTABLE = (
    *(bool, int, float, complex, str, bytes, range, slice, NoneType, EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
#: The reference count of an object that only a dict holds, as `sys.getrefcount` reports
#: it.
_EXCLUSIVE_REFERENCE_COUNT = 2

#: Takes the values of the slots, and a list to which it appends each container copy
#: that the call must not mutate.
type Builder = Callable[[Sequence[Any], list[Any]], Any]


class ClosureTemplate:
    """A function and the attributes of its `ctx`, with a slot for each traced value."""

    def __init__(
        self, function: Callable[..., Any], attributes: dict[str, Any]
    ) -> None:
        #: The traced tensors and symbolic numbers.
        self.slots: list[Any] = []
        #: Whether only the slots can differ between two calls.
        self.is_constant = True
        self._visiting: set[int] = set()
        self._function, self._attributes = function, attributes
        self._build_function = self._compile_function(function)
        self._builders = {}
        for name in attributes:
            reference_count = sys.getrefcount(attributes[name])
            is_exclusive = reference_count <= _EXCLUSIVE_REFERENCE_COUNT
            if builder := self._compile(attributes[name], is_exclusive):
                self._builders[name] = builder

    def read_slots(self, tracer: Tracer) -> list[Value]:
        """Return the current value of each slot.

        Eager holds these tensors by reference: it sees later writes and checks no
        version.
        """
        return [
            (
                read_reference(tracer, slot.alias, REFERENCE)
                if isinstance(slot, TracedTensor)
                else tracer.tape.materialize_number(slot)
            )
            for slot in self.slots
        ]

    def call(
        self, slot_values: Sequence[Any], invoke: Callable[[Any, dict[str, Any]], Any]
    ) -> Any:
        """Return `invoke(function, attributes)`, with `slot_values` in the slots.

        Raises `UnsupportedError` if the call mutates a copy of a shared container.
        """
        copies: list[Any] = []
        function = self._function
        if self._build_function is not None:
            function = self._build_function(slot_values, copies)
        rebound_attributes = {
            name: build(slot_values, copies) for name, build in self._builders.items()
        }
        identities = list(map(_get_identities, copies))
        result = invoke(function, self._attributes | rebound_attributes)
        if list(map(_get_identities, copies)) != identities:
            raise UnsupportedError(
                f"{self._function} changes a shared list or dict that holds tensors of the "
                "forward. Use separate containers for the forward and the backward."
            )
        return result

    def _compile(self, item: Any, is_exclusive: bool) -> Builder | None:
        """Return a builder that rebinds the slots in `item`, or None if it needs no copy.

        `is_exclusive` means that only `ctx` refers to `item`.
        """
        if isinstance(item, (TracedTensor, *SYMBOLIC_TYPES)):
            index = len(self.slots)
            self.slots.append(item)
            return lambda slot_values, copies: slot_values[index]
        if type(item) in _IMMUTABLE:
            return None
        if not isinstance(item, tuple) and not (is_exclusive and type(item) is list):
            self.is_constant = False
        if id(item) in self._visiting:
            return None
        self._visiting.add(id(item))
        try:
            if isinstance(item, (list, tuple, dict)):
                return self._compile_container(item, is_exclusive)
            if isinstance(item, (FunctionType, partial)):
                return self._compile_function(item)
            return None
        finally:
            self._visiting.remove(id(item))

    def _compile_container(self, item: Any, is_exclusive: bool) -> Builder | None:
        pairs = item.items() if isinstance(item, dict) else enumerate(item)
        builders = {
            key: builder
            for key, element in pairs
            if (builder := self._compile(element, False))
        }
        is_tuple = isinstance(item, tuple)
        if not builders and (is_tuple or not is_exclusive):
            return None

        def build(slot_values: Sequence[Any], copies: list[Any]) -> Any:
            result = copy.copy(item) if isinstance(item, dict) else list(item)
            for key, builder in builders.items():
                result[key] = builder(slot_values, copies)
            if is_tuple:
                tuple_class = type(item)
                return (
                    tuple_class(*result)
                    if hasattr(item, "_fields")
                    else tuple_class(result)
                )
            if not is_exclusive:
                copies.append(result)
            return result

        return build

    def _compile_function(self, function: Any) -> Builder | None:
        if isinstance(function, partial):
            self.is_constant = False
            build_components = self._compile(
                (function.func, function.args, function.keywords), False
            )
            return build_components and (
                lambda *args: _make_partial(*build_components(*args))
            )
        if not isinstance(function, FunctionType):
            self.is_constant = False
            return None
        cells = function.__closure__ or ()
        builders = [self._compile(_get_contents(cell), False) for cell in cells]
        if not all(builders):  # a cell without a slot can be reassigned
            self.is_constant = False
        keywords = function.__kwdefaults__
        defaults = self._compile((function.__defaults__, keywords), False)
        if not any(builders) and defaults is None:
            return None

        def build(slot_values: Sequence[Any], copies: list[Any]) -> Any:
            closure = tuple(
                CellType(builder(slot_values, copies)) if builder else cell
                for cell, builder in zip(cells, builders, strict=True)
            )
            positional_defaults, keyword_defaults = (
                defaults(slot_values, copies)
                if defaults
                else (function.__defaults__, keywords)
            )
            code, scope = function.__code__, function.__globals__
            return FunctionType(
                code, scope, None, positional_defaults, closure, keyword_defaults
            )

        return build


def _make_partial(function: Any, args: Any, keywords: Any) -> Any:
    return partial(function, *args, **keywords)


def _get_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the cell is empty
        return None


def _get_identities(container: Any) -> list[int]:
    elements = container.values() if isinstance(container, dict) else container
    return list(map(id, elements))
