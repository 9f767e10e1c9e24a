"""Selects how `vmap` runs a new op so that its gradient rule is preserved."""

from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.function import LoweredOp
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind


def select_batching_mode(lowered: LoweredOp) -> str:
    """Return "pointwise", "rows", "composite" or "loop"."""
    forward, rule = lowered.forward, lowered.rule
    if forward is None or lowered.kernel:
        return "loop"
    has_backward_op = rule is not None and rule.backward_op is not None
    nodes = [
        *forward.nodes,
        *(rule.composite.nodes if rule and has_backward_op else ()),
    ]
    if not any(node.kind.info.observes_batch_dim for node in nodes):
        non_pointwise = [
            node
            for node in nodes
            if node.kind is OpKind.SIZE
            or node.kind is OpKind.CALL
            and not _is_pointwise(node)
        ]
        if all(map(_is_row_local, non_pointwise)):
            return "rows" if non_pointwise else "pointwise"
    has_masked_branches = rule is not None and any(
        node.is_call_to("where") for node in forward.nodes
    )
    return (
        "loop"
        if has_backward_op or has_masked_branches or lowered.op.non_differentiable
        else "composite"
    )


def _is_pointwise(call: Node) -> bool:
    return "random" not in call.attr.traits and (
        "pointwise" in call.attr.traits or call.is_call_to("detach")
    )


def _is_row_local(node: Node) -> bool:
    """Return whether `node` operates on the last dimension only, and keeps the rank."""
    if shape_inference.is_row_reduction(node):
        return node.args[2] is builder.TRUE
    takes_dim = node.kind is OpKind.SIZE or node.is_call_to(
        "slice", "cat", "_softmax", "_log_softmax"
    )
    return takes_dim and node.args[1].is_const(-1)
