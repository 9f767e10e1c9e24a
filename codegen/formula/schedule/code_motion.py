"""Decides which values to duplicate, and which to hoist out of loops."""

from collections.abc import Sequence
from functools import lru_cache

from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind


@lru_cache(maxsize=4096)
def is_cheap_to_duplicate(node: Node, depth: int = 0) -> bool:
    """Return whether repeating `node` reads better than assigning it to a variable."""
    if node.kind.info.arity == 0:
        return True
    if node.kind.info.is_free or node.kind is OpKind.ITEM:
        return node.kind is OpKind.ITEM or is_cheap_to_duplicate(node.args[0], depth)
    if node.kind is OpKind.LIST:
        return all(arg.kind is OpKind.CONST for arg in node.args)
    is_cheap = node.kind.info.is_cheap and depth < 2
    return is_cheap and all(is_cheap_to_duplicate(arg, depth + 1) for arg in node.args)


@lru_cache(maxsize=1024)
def find_loop_invariants(loop: Node) -> tuple[list[Node], list[Node]]:
    """Return the expensive loop-invariant values of `loop`, in two lists.

    Every iteration uses those in the first; only some may use those in the second.
    """

    results = loop.args[0].args if loop.kind is OpKind.LOOP else loop.args[:1]

    def must_stay_in_loop(node: Node) -> bool:
        return not node.free_variables.isdisjoint(loop.attr) or _may_fail(node)

    def get_unconditional_operands(node: Node) -> Sequence[Node]:
        if not must_stay_in_loop(node):
            return ()
        if node.kind is OpKind.IF:
            return node.args[:1]
        return node.args[1:] if node.kind.info.is_loop else node.args

    unconditional = [
        _strip_free_ops(node)
        for node in walk(results, get_unconditional_operands)
        if not must_stay_in_loop(node)
        and (not is_cheap_to_duplicate(node) or node.kind is OpKind.ITEM)
    ]

    def is_hoistable(node: Node) -> bool:
        is_single_widen = node.kind is OpKind.WIDEN and not node.type.required.is_list
        is_computed = (
            node.type.contains_tensors
            and not node.kind.info.is_free
            and not is_single_widen
            and node.kind is not OpKind.TUPLE
        )
        is_expensive = (
            node.kind.info.is_loop or is_computed
        ) and not is_cheap_to_duplicate(node)
        return node in unconditional or (
            is_expensive and node.free_variables <= loop.free_variables
        )

    candidates = walk(results, lambda node: () if is_hoistable(node) else node.args)
    return unconditional, [
        node for node in candidates if is_hoistable(node) and node not in unconditional
    ]


def _may_fail(node: Node) -> bool:
    """Return whether the non-tensor `node` may raise, as `dim % x.ndim` does for 0-d `x`."""
    if node.type.contains_tensors:
        return False
    return node.kind.info.is_partial or any(map(_may_fail, node.args))


def _strip_free_ops(node: Node) -> Node:
    return (
        _strip_free_ops(node.args[0])
        if node.kind.info.is_free or node.kind is OpKind.ITEM
        else node
    )
