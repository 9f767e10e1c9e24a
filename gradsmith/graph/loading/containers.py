"""Rebuilds the nested arguments and outputs that a manifest describes."""

from collections import namedtuple
from collections.abc import Iterator
from typing import Any, override

from gradsmith.errors import GuardError
from gradsmith.graph.ir.pytree import join_path


class Record(dict[Any, Any]):
    """Stands for an object whose class a file cannot hold, such as a `ModelOutput`.

    Its fields can be read as attributes, by name and by position.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, (int, slice)):
            raise KeyError(key)
        return tuple(self.values())[key]


class _OpaqueObject:
    """Stands for a constant of which the file holds only the `repr`."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    @override
    def __repr__(self) -> str:
        return self.text


def decode_structure(encoded: Any, leaves: Iterator[Any]) -> Any:
    """Return the object that `encoded` describes, with its tensors from `leaves`."""
    if encoded is None:
        return next(leaves)
    if "container" not in encoded:
        return (
            _OpaqueObject(encoded["object"])
            if "object" in encoded
            else encoded["constant"]
        )
    keys = encoded["keys"]
    children = [decode_structure(child, leaves) for child in encoded["children"]]
    match encoded["container"]:
        case "list":
            return children
        case "tuple":
            return tuple(children)
        case "namedtuple":
            return namedtuple("Fields", keys, rename=True)(*children)
        case "dict":
            return dict(zip(keys, children, strict=True))
    return Record(zip(keys, children, strict=True))


def check_same_structure(actual: Any, expected: Any, path: str = "") -> None:
    """Raise GuardError unless two encoded structures have the same keys and constants."""
    if not (actual and expected and "keys" in actual and "keys" in expected):
        if actual != expected and repr(actual) != repr(expected):  # NaN equals NaN here
            raise GuardError(f"`{path}` is {_describe(actual)}", _describe(expected))
        return
    actual_children, expected_children = (
        dict(zip(encoded["keys"], encoded["children"], strict=True))
        for encoded in (actual, expected)
    )
    if actual_children.keys() != expected_children.keys():
        description = f"`{path}` holds" if path else "the arguments are"
        raise GuardError(f"{description} {actual['keys']}", str(expected["keys"]))
    for key, child in expected_children.items():
        check_same_structure(actual_children[key], child, join_path(path, key))


def _describe(encoded: Any) -> str:
    if encoded is None:
        return "a tensor"
    if "container" in encoded:
        return f"a {encoded['container']}"
    return encoded.get("object") or repr(encoded["constant"])
