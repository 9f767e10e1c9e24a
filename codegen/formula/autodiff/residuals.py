"""Finds the forward tensors that a gradient reads, which must be saved for it."""

from collections.abc import Iterable

from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind


def find_residuals(roots: Iterable[Node]) -> set[Node]:
    """Return the `READ` and `PLACEHOLDER` tensors whose elements `roots` use."""
    read_leaves: set[Node] = set()
    loop_sources: dict[Node, list[Node]] = {}
    seen: set[tuple[Node, bool]] = set()
    pending = [(root, True) for root in roots]
    while pending:
        node, reads_elements = visit = pending.pop()
        if visit in seen:
            continue
        seen.add(visit)
        if reads_elements and node.kind in (
            OpKind.READ,
            OpKind.PLACEHOLDER,
            OpKind.VARIABLE,
        ):
            read_leaves.add(node)
            pending += [(source, True) for source in loop_sources.get(node, ())]
        if node.kind is OpKind.MAP:
            pending.append((node.args[0], reads_elements))
            for variable, source in zip(node.attr, node.args[1:], strict=True):
                loop_sources.setdefault(variable, []).append(source)
                pending.append((source, variable in read_leaves))
        elif node.kind in (OpKind.FIT, OpKind.NARROW):
            pending += [(arg, i == 0) for i, arg in enumerate(node.args)]
        elif node.kind is OpKind.SUM_REGIONS:
            pending += [(arg, i != 1) for i, arg in enumerate(node.args)]
        elif node.kind.info.reads_only_metadata:
            pending += [(arg, False) for arg in node.args]
        else:
            is_forwarded = node.kind.info.forwards_operand
            pending += [(arg, reads_elements or not is_forwarded) for arg in node.args]
    return {
        node
        for node in read_leaves
        if node.kind is not OpKind.VARIABLE and node.type.contains_tensors
    }
