"""Allocates variable names, and prints calls as Python source."""

import builtins
import keyword
import math
import operator
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import Operator

#: The globals that printed code requires. FX provides the same names.
GLOBALS = {
    "torch": torch,
    "device": torch.device,
    "inf": math.inf,
    "nan": math.nan,
    "math": math,
    "operator": operator,
}
_USED_BY_FX = "self", "output", "NoneType", "fx_pytree", "pytree"
_RESERVED = frozenset((*GLOBALS, *keyword.kwlist, *vars(builtins), *_USED_BY_FX))
_LITERAL_TYPES = frozenset((int, float, bool, str, type(None)))
_NON_WORD_PATTERN = re.compile(r"\W+", re.ASCII)


class Namespace:
    """Allocates unique identifiers that shadow no keyword, builtin or FX global."""

    def __init__(self) -> None:
        self._used = set(_RESERVED)
        self._counts: dict[str, int] = {}

    def create_name(self, base_name: str) -> str:
        """Return `base_name`, with a numeric suffix if it is already in use."""
        name = base_name
        while name in self._used:
            count = self._counts[base_name] = self._counts.get(base_name, 0) + 1
            name = f"{base_name}_{count}"
        self._used.add(name)
        return name

    def create_sanitized_name(self, text: str) -> str:
        """Return a unique, valid identifier derived from arbitrary `text`."""
        base_name = _NON_WORD_PATTERN.sub("_", text).strip("_")
        return self.create_name(
            base_name if base_name[:1].isalpha() else f"t_{base_name}"
        )


@cache
def format_function_name(op: Operator) -> str:
    """Return the Python expression that refers to `op`."""
    if op.is_python:
        return f"{op.target.__module__.lstrip('_')}.{op.name}"
    packet, _, overload = f"torch.ops.{op.target}".rpartition(".")
    if keyword.iskeyword(overload):
        return f"getattr({packet}, {overload!r})"
    return f"{packet}.{overload}"


def format_argument(item: Any, names: Mapping[Any, str]) -> str:
    """Return `item` as Python source. Raise UnsupportedError for an unsupported type."""
    item_type = type(item)
    if item_type is Value:
        return names[item]
    if item_type in _LITERAL_TYPES:
        return repr(item)
    if item_type is list and _LITERAL_TYPES.issuperset(map(type, item)):
        return repr(item)
    if isinstance(item, (list, tuple)):
        return f"[{format_arguments(item, {}, names)}]"
    if isinstance(item, (torch.dtype, torch.device, torch.layout, torch.memory_format)):
        return repr(item)
    if item_type is complex:
        return f"complex({item.real!r}, {item.imag!r})"
    raise UnsupportedError(
        f"A graph cannot hold an argument of type {item_type.__name__}."
    )


def format_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], names: Mapping[Any, str]
) -> str:
    arguments = [
        (
            names[item]
            if (item_type := type(item)) is Value
            else repr(item) if item_type is int else format_argument(item, names)
        )
        for item in args
    ]
    if kwargs:
        arguments += [
            f"{key} = {format_argument(item, names)}" for key, item in kwargs.items()
        ]
    return ", ".join(arguments)


def find_last_uses(
    nodes: Sequence[Node], outputs: Sequence[Value]
) -> dict[Node, list[Value]]:
    """Map each node to the inputs that it is the last to use, except `outputs`."""
    live_values = set(outputs)
    last_uses: dict[Node, list[Value]] = {}
    for node in reversed(nodes):
        dead_values = last_uses[node] = []
        for value in node.inputs:
            if value not in live_values:
                live_values.add(value)
                dead_values.append(value)
    return last_uses
