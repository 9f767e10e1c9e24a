"""The formula IR: a directed acyclic graph of pure, typed expressions.

Nodes are interned, so equal expressions are one object and common subexpressions are
eliminated by construction. `ops.OpKind` lists the kinds of node.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import Type

# A global is twice as fast to load as an enum member, and these are on the hottest paths.
_CONST, _CALL = OpKind.CONST, OpKind.CALL
_RECURSION_LIMIT = 10_000
_NO_VARIABLES: frozenset[Node] = frozenset()
#: A `WeakValueDictionary` takes twice as long for each lookup.
_interned_nodes: dict[tuple[object, ...], weakref.ref[Node]] = {}
_serial_numbers = itertools.count()


class Node:
    """An immutable expression. Create nodes with `builder` or `intern`."""

    __slots__ = ("kind", "attr", "args", "type", "free_variables", "__weakref__")

    kind: OpKind
    attr: Any
    args: tuple[Node, ...]
    type: Type
    #: The loop variables that occur unbound in this expression.
    free_variables: frozenset[Node]

    def __repr__(self) -> str:
        attr = getattr(self.attr, "name", self.attr)
        return f"<{self.kind.name.lower()}{'' if attr is None else f' {attr}'}: {self.type}>"

    def is_const(self, value: object) -> bool:
        return self.kind is _CONST and self.attr == value

    def is_call_to(self, *kernel_names: str) -> bool:
        """Return whether this node calls one of the ATen ops in `kernel_names`."""
        return (
            self.kind is _CALL
            and self.attr.describes_kernel
            and self.attr.kernel.name in kernel_names
        )


def intern(kind: OpKind, type: Type, args: tuple[Node, ...], attr: Any = None) -> Node:
    """Return the unique node with these fields, without folding.

    Calls of random ops are never merged.
    """
    identity = attr
    if kind is _CONST:
        identity = repr(attr)  # 0, 0.0, -0.0 and False are all equal in Python
    elif kind is _CALL and "random" in attr.traits:
        identity = next(_serial_numbers)
    key = (kind, identity, args, type)
    reference = _interned_nodes.get(key)
    node = reference() if reference else None
    if node is None:
        node = Node()
        _interned_nodes[key] = weakref.ref(node, partial(_interned_nodes.pop, key))
        node.kind, node.attr, node.args, node.type = kind, attr, args, type
        node.free_variables = _NO_VARIABLES
        for index, arg in enumerate(args):
            if arg.free_variables:
                is_body = kind.info.is_loop and index == 0
                node.free_variables |= (
                    arg.free_variables.difference(attr)
                    if is_body
                    else arg.free_variables
                )
    return node


def is_random_call(node: Node) -> bool:
    return node.kind is _CALL and "random" in node.attr.traits


def make_variable(type: Type) -> Node:
    """Return a new loop variable of `type`."""
    node = intern(OpKind.VARIABLE, type, (), next(_serial_numbers))
    node.free_variables = frozenset([node])
    return node


@contextmanager
def allow_deep_recursion() -> Iterator[None]:
    """Raise the recursion limit for passes that recurse over long operand chains."""
    previous_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(previous_limit, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(previous_limit)


def walk(
    roots: Iterable[Node],
    get_children: Callable[[Node], Iterable[Node]] = attrgetter("args"),
) -> list[Node]:
    """Return each node reachable from `roots` once, in postorder."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for node in pending:
            if node not in seen:
                seen.add(node)
                if children := get_children(node):
                    stack.append((node, iter(children)))
                    break
                order.append(node)
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order
