"""Lets a traced model iterate over an iterator of its state without consuming it."""

import copy
import itertools
from ast import literal_eval
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Self

_COPYABLE_TYPES = frozenset(
    map(type, (iter([0]), iter((0,)), iter(range(0)), iter(""), reversed([0])))
)


def is_native_iterator(kind: type) -> bool:
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")


class IteratorProxy:
    """Yields from a copy of `iterator`, and counts the items that the model takes."""

    def __init__(
        self, iterator: Any, path: str, raise_unsupported: Callable[[str], Any]
    ) -> None:
        self.iterator, self.path = iterator, path
        self.consumed_count = 0
        self._raise_unsupported = raise_unsupported

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self.consumed_count += 1
        return next(self._copy)

    def __getattr__(self, name: str) -> Any:
        if name in ("send", "throw", "close"):
            self._raise_uncopyable()
        raise AttributeError(name)

    @cached_property
    def _copy(self) -> Iterator[Any]:
        if type(self.iterator) is itertools.count:
            arguments = repr(self.iterator).removeprefix("count(").removesuffix(")")
            return itertools.count(*literal_eval(f"({arguments},)"))
        if type(self.iterator) not in _COPYABLE_TYPES:
            self._raise_uncopyable()
        duplicate: Iterator[Any] = copy.copy(self.iterator)
        return duplicate

    def _raise_uncopyable(self) -> None:
        self._raise_unsupported(
            f"`{self.path}` is an iterator that cannot be copied, so a build would "
            "consume it. Pass its items as arguments"
        )

    def advance_original(self) -> None:
        for _ in range(self.consumed_count):
            next(self.iterator, None)
