"""The `meta` dict of the nodes of built graphs."""

from collections.abc import Callable
from typing import Any

from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.traversal import map_leaves


def _wrap_dict_method(method_name: str) -> Callable[..., Any]:
    """Return the dict method `method_name`, wrapped to materialize "val" first."""

    def call_method(meta: LazyNodeMeta, *args: Any) -> Any:
        meta.materialize()
        return getattr(dict, method_name)(meta, *args)

    return call_method


class LazyNodeMeta(dict[str, Any]):
    """A node's `meta` whose "val" is created on first use, because fake tensors are slow."""

    __slots__ = ("make_fake", "result")
    #: Creates the fake tensor of a Value. None once "val" is materialized.
    make_fake: Callable[[Value], Any] | None
    #: The result of the node, with Values in place of tensors.
    result: Any

    def materialize(self) -> None:
        """Create the entry "val", if it is still pending."""
        if self.make_fake is not None:
            make_fake, self.make_fake = self.make_fake, None
            dict.setdefault(self, "val", map_leaves(Value, make_fake, self.result))

    def peek_value(self) -> Any:
        """Return "val", with a Layout in place of each fake tensor that is not created yet."""
        if self.make_fake is None or dict.__contains__(self, "val"):
            return dict.get(self, "val")
        return map_leaves(
            Value, lambda value: value.layout or value.number, self.result
        )

    def __missing__(self, key: str) -> Any:
        if key != "val" or self.make_fake is None:
            raise KeyError(key)
        self.materialize()
        return self[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __contains__(self, key: object) -> bool:
        return (key == "val" and self.make_fake is not None) or dict.__contains__(
            self, key
        )

    def __reduce__(self) -> Any:
        return dict, (dict(self.items()),)

    __iter__, __len__, __repr__, __eq__, __delitem__ = map(
        _wrap_dict_method, ("__iter__", "__len__", "__repr__", "__eq__", "__delitem__")
    )
    keys, values, items, copy, pop, setdefault, clear = map(
        _wrap_dict_method,
        ("keys", "values", "items", "copy", "pop", "setdefault", "clear"),
    )
