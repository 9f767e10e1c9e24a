"""Activity analysis: finds the values through which gradients flow."""

from collections.abc import Iterable, Sequence

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.loops import Loop, is_loop_result
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import BOOL, DTYPE, INTEGRAL_DTYPES

#: Their result has the dtype of their `dtype` argument, or else of their tensor.
_FACTORIES = (
    *("clone", "empty", "zeros", "ones", "full"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
)


def get_differentiable_operands(node: Node) -> Sequence[Node]:
    """Return the operands to which a gradient of `node` may flow."""
    if not node.type.contains_tensors or node.kind.info.reads_only_metadata:
        return ()
    if _is_cast_to_integer(node):
        return ()
    if node.kind is OpKind.ITEM and node.args[0].kind is OpKind.CALL:
        op = node.args[0].attr
        if op.signature.outputs[node.attr].name in op.non_differentiable:
            return ()
    if node.kind is OpKind.CALL:
        op = node.attr
        return [
            arg
            for arg, argument in zip(node.args, op.signature.inputs, strict=True)
            if op.is_differentiable and argument.name not in op.non_differentiable
        ]
    return node.args[node.kind.info.differentiable_operands]


def get_cast_dtype(node: Node) -> Node | None:
    """Return the dtype to which `node` converts a tensor, or None if it is no cast."""
    if node.kind is not OpKind.CAST and not node.is_call_to("_to_copy"):
        return None
    return node.args[1].args[0] if node.args[1].kind is OpKind.SOME else node.args[1]


def _is_cast_to_integer(node: Node) -> bool:
    """Return whether `node` casts or writes a tensor to a constant integer or bool dtype."""
    dtypes = [get_cast_dtype(node)]
    if node.kind is OpKind.WRITE_REGIONS:
        while node.kind is OpKind.WRITE_REGIONS:
            node = node.args[0]
        dtypes = [builder.unwrap(a) for a in node.args if a.type.required == DTYPE]
    return any(
        d and d.kind is OpKind.CONST and d.attr in INTEGRAL_DTYPES for d in dtypes
    )


def find_inner_nodes(outputs: Sequence[Node]) -> list[Node]:
    """Return the differentiable nodes that do more than become one of `outputs`."""

    def get_forwarded_operands(node: Node) -> Sequence[Node]:
        if node.kind is OpKind.WRITE_REGIONS:
            return node.args[:1]
        return node.args if node.kind in (OpKind.WIDEN, OpKind.IF) else ()

    final_nodes = set(walk(outputs, get_forwarded_operands))
    inner_operands = [
        operand
        for node in walk(outputs, get_differentiable_operands)
        for operand in get_differentiable_operands(node)
        if not (node in final_nodes and operand in get_forwarded_operands(node))
    ]
    return walk(inner_operands, get_forwarded_operands)


def find_cast_conditions(
    outputs: Sequence[Node], assumes_real: bool
) -> dict[Node, Node]:
    """Map each run-time dtype of a cast, and each write, to the condition that it is inexact.

    Otherwise it has no gradient. A cast or write that only gives one of `outputs` needs
    no condition, because an integer output receives no gradient.
    """
    conditions = {}
    for node in find_inner_nodes(outputs):
        cast_dtype = get_cast_dtype(node)
        if cast_dtype and cast_dtype.kind in (OpKind.CONST, OpKind.EXACT_DTYPE):
            continue
        if not (dtype := cast_dtype or _find_written_dtype(node)):
            continue
        is_inexact = builder.make_node(OpKind.IS_FLOATING, BOOL, builder.unwrap(dtype))
        if not assumes_real:
            is_complex = builder.make_node(
                OpKind.IS_COMPLEX, BOOL, builder.unwrap(dtype)
            )
            is_inexact = builder.make_or(is_inexact, is_complex)
        is_absent = builder.make_is_none(dtype)
        conditions[cast_dtype or node] = builder.make_or(is_absent, is_inexact)
    return conditions


def get_dtype_operands(node: Node) -> Sequence[Node]:
    """Return the operands of which any inexact one makes the dtype of `node` inexact."""
    if node.type.required == DTYPE:
        return node.args if node.kind is not OpKind.IF else ()
    if node.kind in (OpKind.WRITE_REGIONS, OpKind.FIT, OpKind.CAST):
        return [node.args[node.kind is not OpKind.WRITE_REGIONS]]
    if node.kind is OpKind.CALL:
        for dtype in (arg for arg in node.args if arg.type.required == DTYPE):
            tensors = [arg for arg in node.args if arg.type.contains_tensors]
            return tensors if builder.is_none_const(dtype) else [dtype]
    return () if node.kind is OpKind.IF else get_differentiable_operands(node)


def _find_written_dtype(node: Node) -> Node | None:
    """Return the dtype of the write `node`, unless an input of its values determines it."""
    if node.kind not in (OpKind.WRITE_REGIONS, OpKind.FIT) or node.free_variables:
        return None
    values = node.args[node.kind is OpKind.WRITE_REGIONS]
    inputs = {
        n for n in walk([values], get_differentiable_operands) if n.kind is OpKind.READ
    }
    if not inputs or not inputs.isdisjoint(walk([node], get_dtype_operands)):
        return None
    # Skip the writes and a factory, so that the test does not compute their tensors.
    while node.kind in (OpKind.WRITE_REGIONS, OpKind.FIT):
        (node,) = get_dtype_operands(node)
    if node.is_call_to(*_FACTORIES) and (operands := get_dtype_operands(node)):
        node = operands[0]
    if node.type.required != DTYPE:
        return builder.make_node(OpKind.DTYPE, DTYPE, node)
    return node


def find_active_nodes(roots: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """Return the nodes under `roots` that depend differentiably on `sources`."""
    order = walk(roots, get_differentiable_operands)
    active = set(sources)
    while True:
        previous_count = len(active)
        for node in order:
            operands = get_differentiable_operands(node)
            if operands and is_loop_result(node):
                loop = Loop.from_node(node.args[0])
                operands = [(*loop.states, *loop.outputs)[node.attr]]
            if any(arg in active for arg in operands):
                active.add(node)
            if node.kind is OpKind.LOOP:
                loop = Loop.from_node(node)
                for values in (loop.initial_values, loop.next_values):
                    pairs = zip(loop.states, values, strict=True)
                    active.update(state for state, value in pairs if value in active)
            if node.kind is OpKind.MAP:
                pairs = zip(node.attr, node.args[1:], strict=True)
                active.update(
                    variable for variable, source in pairs if source in active
                )
        if len(active) == previous_count:
            return active
