"""Decides which helpers are outlined: printed once as functions, and not inlined.

Only formulas that are never differentiated or fused may call an outlined helper. Those
are the rules and composites of PyTorch's own ops.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.statements import expand_composite
from gradsmith.codegen.formula.ir.function import (
    INPUT,
    Body,
    Result,
    make_read,
)
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.model import Op

_MIN_OUTLINED_NODES = 20
#: Such a name is valid in both languages, with a trailing `_` if it is reserved.
_PORTABLE_NAME = re.compile(r"[a-z][a-z0-9]*(?:_[a-z0-9]+)*")


@dataclass(frozen=True)
class LoweredHelper:
    body: Body
    is_outlined: bool
    #: For each argument, whether every call uses it.
    is_always_used: tuple[bool, ...]
    #: The names that its formula resolves, on which its callers also depend.
    dependencies: frozenset[str]


_lowered_helpers: WeakKeyDictionary[Op, LoweredHelper] = WeakKeyDictionary()
_in_progress: set[Op] = set()


def lower_helper(op: Op, catalog: Catalog) -> LoweredHelper:
    """Lower the helper `op`.

    The result is cached, so it must not depend on the caller.
    """
    if op not in _lowered_helpers:
        caller_lookups = set(catalog.lookup_log)
        catalog.lookup_log.clear()
        _in_progress.add(op)
        try:
            _lowered_helpers[op] = _lower_uncached(op, catalog)
        finally:
            _in_progress.remove(op)
            catalog.lookup_log |= caller_lookups
    catalog.lookup_log |= _lowered_helpers[op].dependencies
    return _lowered_helpers[op]


def should_outline(context: LoweringContext, op: Op, args: Sequence[Node]) -> bool:
    """Return whether to call the helper `op` as a function on `args`.

    A call evaluates every argument, so those that the helper may not use must be
    speculatable.
    """
    is_cycle = (
        op in context.inlining_stack or op in _in_progress
    )  # Inlining reports it.
    if is_cycle or not _has_outlinable_signature(op, context.catalog):
        return False
    helper = lower_helper(op, context.catalog)
    pairs = zip(args, helper.is_always_used, strict=True)
    return helper.is_outlined and all(
        used or _is_speculatable(arg) for arg, used in pairs
    )


def _has_outlinable_signature(op: Op, catalog: Catalog) -> bool:
    # A caller that inlines a helper with several outputs computes only those it uses.
    return (
        len(op.signature.outputs) == 1
        and op.signature.result_type.contains_tensors
        and catalog.find_local_callables(op.name) == [op]
        and _PORTABLE_NAME.fullmatch(op.name) is not None
    )


def _lower_uncached(op: Op, catalog: Catalog) -> LoweredHelper:
    context = LoweringContext(catalog, expand_composite, should_outline)
    parameters = [make_read(INPUT, a.name, a.type) for a in op.signature.inputs]
    values = expand_composite(context, op, parameters)
    pairs = zip(op.signature.outputs, values, strict=True)
    body = Body([Result(output.name, value) for output, value in pairs], context.names)
    is_outlined = (
        _has_outlinable_signature(op, catalog)
        and len(body.nodes) >= _MIN_OUTLINED_NODES
        and all(map(_can_call_from_outlined, body.called_ops))
    )
    used = _find_always_used_inputs(body)
    is_used = tuple(parameter in used for parameter in parameters)
    return LoweredHelper(body, is_outlined, is_used, frozenset(catalog.lookup_log))


def _can_call_from_outlined(callee: Op) -> bool:
    """Return whether an outlined helper may call `callee`.

    Equal random calls must stay distinct, and backward kernels must stay replaceable by
    their composites.
    """
    is_plain = "random" not in callee.traits and not callee.is_backward_kernel
    return callee.is_helper or (callee.describes_kernel and is_plain)


def _find_always_used_inputs(body: Body) -> frozenset[Node]:
    """Return the inputs that `body` reads on every path."""
    used: dict[Node, frozenset[Node]] = {}
    for node in body.nodes:
        operand_uses = [used[arg] for arg in node.args[node.kind.info.is_loop :]]
        if node.kind is OpKind.IF:
            branch_uses = [
                used[branch]
                for branch in node.args[1:]
                if branch.kind is not OpKind.FAIL
            ]
            operand_uses[1:] = (
                [frozenset.intersection(*branch_uses)] if branch_uses else []
            )
        used[node] = frozenset([node] if node.kind is OpKind.READ else ()).union(
            *operand_uses
        )
    return used[body.roots[0]]


def _is_speculatable(arg: Node) -> bool:
    nodes = walk(
        [arg], lambda node: node.args if node.kind.info.is_speculatable else ()
    )
    return all(node.kind.info.is_speculatable for node in nodes)
