"""Flattens nested arguments and results into leaves, and unflattens them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradsmith import internals
from gradsmith.errors import GradsmithError, GuardError
from gradsmith.graph.ir.layout import SYMBOLIC_TYPES

MAX_DEPTH = 100
_VALUE_TYPES = (Number, str, bytes, range, torch.device)
_OPAQUE_TYPES = (type, ModuleType, nn.Module, Enum)


class Structure:
    """The nesting of containers around tensors. The base class represents one leaf."""

    def unflatten(self, items: Iterator[Any]) -> Any:
        """Return an object of this structure, taking its leaves from `items`."""
        return next(items)

    def match(
        self, item: Any, leaves: list[Any], path: str, ignores_objects: bool = False
    ) -> None:
        """Append the leaves of `item` to `leaves`.

        Raise GuardError, naming `path`, if the containers or constants of `item` differ
        from this structure. With `ignores_objects`, a mutable object matches any object
        of the same type.
        """
        leaves.append(item)

    def iterate_containers(self, item: Any) -> Iterator[Any]:
        """Yield the containers of `item`, which has this structure."""
        yield from ()

    def iterate_constants(self, path: str = "") -> Iterator[tuple[str, Constant]]:
        """Yield the path and the node of each constant in this structure."""
        yield from ()

    def iterate_leaf_paths(self, path: str = "") -> Iterator[str]:
        """Yield the path of each leaf in this structure."""
        yield path


LEAF = Structure()


@dataclass
class Constant(Structure):
    """A value that is neither a leaf nor a container of leaves."""

    value: Any
    #: Whether only this very object matches, because the model mutates or retains it.
    requires_identity: bool = False

    def unflatten(self, items: Iterator[Any]) -> Any:
        return self.value

    def match(
        self, item: Any, leaves: list[Any], path: str, ignores_objects: bool = False
    ) -> None:
        value = self.value
        if is_same_constant(item, value):
            return
        is_object = type(item) is type(value) and not isinstance(value, _VALUE_TYPES)
        if is_object and (
            ignores_objects or (not self.requires_identity and _is_equal(item, value))
        ):
            return
        raise GuardError(f"`{path}` is {format_brief(item)}", format_brief(value))

    def iterate_constants(self, path: str = "") -> Iterator[tuple[str, Constant]]:
        yield path, self

    def iterate_leaf_paths(self, path: str = "") -> Iterator[str]:
        yield from ()


@dataclass
class Container(Structure):
    """A container of type `kind`, with one child structure for each key."""

    kind: type
    keys: list[Any]
    children: list[Structure]
    rebuild: Callable[[list[Any]], Any]

    def unflatten(self, items: Iterator[Any]) -> Any:
        return self.rebuild([child.unflatten(items) for child in self.children])

    def match(
        self, item: Any, leaves: list[Any], path: str, ignores_objects: bool = False
    ) -> None:
        flattened = flatten_container(item) if type(item) is self.kind else None
        if flattened is None:
            raise GuardError(
                f"`{path}` is {format_brief(item)}", f"a {self.kind.__name__}"
            )
        elements = flattened[0]
        # Keyword arguments may be reordered. Other dicts may not: a model can iterate them.
        if list(elements) != self.keys and (path or elements.keys() != set(self.keys)):
            description = f"`{path}` holds" if path else "the arguments are"
            raise GuardError(f"{description} {list(elements)}", str(self.keys))
        for key, child in zip(self.keys, self.children, strict=True):
            child.match(elements[key], leaves, join_path(path, key), ignores_objects)

    def iterate_containers(self, item: Any) -> Iterator[Any]:
        yield item
        flattened = flatten_container(item)
        assert flattened is not None
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.iterate_containers(flattened[0][key])

    def iterate_constants(self, path: str = "") -> Iterator[tuple[str, Constant]]:
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.iterate_constants(join_path(path, key))

    def iterate_leaf_paths(self, path: str = "") -> Iterator[str]:
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.iterate_leaf_paths(join_path(path, key))


def flatten(
    item: Any,
    leaves: list[tuple[str, Any]],
    leaf_paths: Collection[str] = (),
    path: str = "",
    ancestors: Sequence[Any] = (),
) -> Structure:
    """Return the structure of `item`, and append each `(path, leaf)` to `leaves`.

    Leaves are tensors, symbolic numbers and the items at `leaf_paths`. Raise
    GradsmithError if `item` is nested deeper than `MAX_DEPTH`.
    """
    if isinstance(item, (Tensor, *SYMBOLIC_TYPES)) or path in leaf_paths:
        leaves.append((path, item))
        return LEAF
    flattened = (
        None
        if any(item is ancestor for ancestor in ancestors)
        else flatten_container(item)
    )
    if flattened is None:
        return Constant(item)
    if len(ancestors) > MAX_DEPTH:
        raise GradsmithError(
            f"`{path[:60]}...` is nested over {MAX_DEPTH} levels deep."
        )
    elements, rebuild = flattened
    children = [
        flatten(element, leaves, leaf_paths, join_path(path, key), (*ancestors, item))
        for key, element in elements.items()
    ]
    return Container(type(item), list(elements), children, rebuild)


def flatten_container(
    item: Any,
) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]] | None:
    """Return the elements of `item` by key, and a function that rebuilds it from them.

    Return None if `item` is not a container.
    """
    item_type = type(item)
    if item_type is dict:
        keys = list(item)
        return item, lambda elements: dict(zip(keys, elements, strict=True))
    if item_type is tuple or item_type is list:
        return dict(enumerate(item)), item_type
    if item_type in (int, float, bool, str, type(None)):
        return None
    if (container := internals.modules.find_pytree_node_type(item)) is not None:
        children, context = container.flatten_fn(item)
        names = getattr(item, "_fields", context)
        if not (
            isinstance(names, (list, tuple)) and len(names) == len(children)
        ) or not all(isinstance(name, (str, int)) for name in names):
            names = range(len(children))
        elements = dict(zip(names, children, strict=True))
        return elements, lambda elements: container.unflatten_fn(elements, context)
    if isinstance(item, dict):  # a subclass that is not a registered pytree node
        keys = list(item)
        return item, lambda elements: item_type(
            **dict(zip(keys, elements, strict=True))
        )
    if (
        isinstance(item, _OPAQUE_TYPES)
        or callable(item)
        or not hasattr(item, "__dict__")
    ):
        return None
    if isinstance(item, (list, tuple)) or not _contains_tensors(item, set()):
        return None
    fields = list(vars(item))

    def rebuild_object(elements: list[Any]) -> Any:
        instance = object.__new__(item_type)
        vars(instance).update(zip(fields, elements, strict=True))
        return instance

    return vars(item), rebuild_object


def _contains_tensors(item: Any, visited_ids: set[int]) -> bool:
    if isinstance(item, Tensor):
        return True
    if id(item) in visited_ids or isinstance(item, _OPAQUE_TYPES) or callable(item):
        return False
    visited_ids.add(id(item))
    if isinstance(item, (list, tuple)):
        elements = item
    else:
        attributes = item if isinstance(item, dict) else getattr(item, "__dict__", {})
        elements = list(attributes.values())
    return any(_contains_tensors(element, visited_ids) for element in elements)


def join_path(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def is_same_constant(first: Any, second: Any) -> bool:
    """Return whether `first` and `second` are indistinguishable except by identity."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        return len(first) == len(second) and all(
            map(is_same_constant, first, second, strict=True)
        )
    # 0.0 equals -0.0, and NaN does not equal NaN.
    if isinstance(first, (float, complex)):
        return repr(first) == repr(second)
    return isinstance(first, _VALUE_TYPES) and bool(first == second)


def _is_equal(first: Any, second: Any) -> bool:
    """Compare with `==` and by attributes, since `__eq__` may ignore some attributes."""
    try:
        return (first == second) is True and (
            getattr(first, "__dict__", None) == getattr(second, "__dict__", None)
        )
    except (RuntimeError, ValueError):  # the truth value of an array is ambiguous
        return False


def format_brief(item: Any) -> str:
    """Return the repr of a number, string or None, and the type name of anything else."""
    is_short = item is None or isinstance(item, (int, float, str))
    return repr(item) if is_short else f"a {type(item).__name__}"
