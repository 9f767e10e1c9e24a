"""Raises on access to each attribute of PyTorch's objects that tracing does not support."""

from collections.abc import Collection
from functools import cache
from typing import Any, NoReturn

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.tracing.source_location import SourceLocator


def _make_blocked_property(label: str) -> property:
    """Return a property that raises `UnsupportedError` when it is read or assigned."""

    def raise_unsupported(*args: Any) -> NoReturn:
        raise UnsupportedError(
            f"{SourceLocator().get_source_location()}: {label} cannot be part of a graph."
        )

    return property(raise_unsupported, raise_unsupported)


def block_unlisted_attributes(
    proxy_class: type, original: type, allowed: Collection[str], label: str
) -> None:
    """Make each attribute of `original` raise on `proxy_class`, unless it is `allowed`.

    Attributes that `proxy_class` defines are kept. Errors name `label.attribute`.
    """
    for name in dir(original):
        is_allowed = (
            name in allowed or name in internals.tensor_attributes.PYTHON_OBJECT
        )
        if not is_allowed and name not in vars(proxy_class):
            setattr(proxy_class, name, _make_blocked_property(f"{label}.{name}"))


class GradFnProxy:
    """The `grad_fn` of a traced tensor. It exposes only the name of the autograd node.

    The node does not exist when the graphs run.
    """

    def __init__(self, node: Any) -> None:
        vars(self)["_node"] = node

    def name(self) -> str:
        return str(vars(self)["_node"].name())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GradFnProxy) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(vars(self)["_node"])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _make_blocked_property(f"grad_fn.{name}").__get__(self)

    def __setattr__(self, name: str, value: Any) -> None:
        _make_blocked_property(f"grad_fn.{name}").__set__(self, value)


def wrap_grad_fn(node: Any) -> GradFnProxy | None:
    return None if node is None else _make_proxy_class(type(node).__name__)(node)


@cache
def _make_proxy_class(name: str) -> type[GradFnProxy]:
    return type(name, (GradFnProxy,), {})
