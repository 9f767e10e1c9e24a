"""Decomposes ops that have no kernel instruction into ops that have one."""

from collections.abc import Sequence

from gradsmith.codegen.formula.frontend import calls
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.classification import InstructionMap
from gradsmith.codegen.fusion.flattening import count_reduced_dims
from gradsmith.codegen.fusion.traversal import (
    NO_DIMS,
    annotate_tensor,
    get_branches,
    has_one_value_per_row,
    rewrite_with_shapes,
)
from gradsmith.codegen.spec.types import BOOL, INT, INTS, TENSOR

#: For narrower rows, materializing the values and reducing them at once is faster.
_MIN_ROW_WIDTH = 32


def decompose_ops(context: LoweringContext, roots: Sequence[Node]) -> list[Node]:
    """Return `roots` with each op replaced by a fusible decomposition, if it has one."""
    instructions = InstructionMap()

    split_counts = _find_split_counts(roots)

    def transform(original: Node, node: Node) -> Node | None:
        if node.free_variables:
            return None
        if original in split_counts:
            return _convert_split_to_slices(context, node, split_counts[original])
        if node.kind is OpKind.CHECK_LENGTH:
            return _strip_length_check(*node.args)
        if node.kind is OpKind.FIT and node.args[1].attr is NO_DIMS:
            # Do not compute a total for its metadata alone.
            return make_node(OpKind.SUM_TO, TENSOR, node.args[0], NO_DIMS)
        if node.kind is not OpKind.CALL or count_reduced_dims(node):
            return None
        if node.is_call_to("sum", "mean") and not node.attr.kernel.overload:
            total = _reduce_rows_first(context, instructions, node) or node
            return annotate_tensor(total, NO_DIMS)
        return _inline_composite(context, instructions, node)

    return rewrite_with_shapes(roots, transform, context.names)


def _inline_composite(
    context: LoweringContext, instructions: InstructionMap, node: Node
) -> Node | None:
    """Return the row form or the composite of the call `node`, if all of it fuses."""
    op = node.attr
    if op.describes_kernel:
        op = next(context.catalog.find_callables(f"row_form_{op.name}"), op)
    if not op.composite or op in context.inlining_stack or "random" in op.traits:
        return None
    instructions.classify([node])
    if instructions.is_fused(node):
        return None
    value = calls.inline(context, op, node.args, op.location)
    context.inlining_stack.append(op)
    (value,) = decompose_ops(context, [value])
    context.inlining_stack.pop()
    instructions.classify([value])
    arguments = set(walk(node.args))
    is_fusible = all(
        subexpression.kind in (OpKind.IF, OpKind.TUPLE, OpKind.LIST)
        or count_reduced_dims(subexpression)
        or instructions.is_fused(subexpression)
        for subexpression in walk([value])
        if subexpression not in arguments
        and (subexpression.type.contains_tensors or subexpression.kind is OpKind.FAIL)
    )
    return value if is_fusible else None


def _reduce_rows_first(
    context: LoweringContext, instructions: InstructionMap, reduction: Node
) -> Node | None:
    """Rewrite a sum or mean of all elements as a reduction of the per-row results."""
    values, dtype = reduction.args
    instructions.classify([values])
    if not (
        builder.is_none_const(dtype)
        and values.kind is OpKind.CALL
        and instructions.is_fused(values)
    ):
        return None
    shape = shape_inference.infer_shape(values)
    if shape_inference.needs_call(shape) or not instructions[values].is_float:
        return None
    if has_one_value_per_row(values):
        return None
    has_rows = builder.make_and(
        make_node(OpKind.GT, BOOL, builder.make_length(shape), make_int(1)),
        make_node(
            OpKind.GE,
            BOOL,
            shape_inference.infer_width(values),
            make_int(_MIN_ROW_WIDTH),
        ),
    )
    last_dim = builder.make_const((-1,), INTS)
    row_results = context.call_aten(
        reduction.attr.kernel.name, values, last_dim, builder.TRUE
    )
    return builder.make_if(
        has_rows,
        intern(OpKind.CALL, TENSOR, (row_results, dtype), reduction.attr),
        reduction,
    )


def _find_split_counts(roots: Sequence[Node]) -> dict[Node, Node]:
    """Map each `split` along rows that is unpacked into names to its number of results."""
    return {
        split: node.args[1]
        for node in walk(roots)
        if node.kind is OpKind.CHECK_LENGTH and node.args[1].kind is OpKind.CONST
        for split in walk(node.args[:1], get_branches)
        if split.is_call_to("split") and split.args[2].is_const(-1)
    }


def _convert_split_to_slices(
    context: LoweringContext, split: Node, count: Node
) -> Node:
    """Return a list of `count` slices, which raises unless `split` has that many."""
    tensor, size, dim = split.args
    starts = make_node(
        OpKind.RANGE, INTS, make_int(0), shape_inference.infer_width(tensor), size
    )
    starts = make_node(OpKind.CHECK_LENGTH, INTS, starts, count)
    slices = (
        context.call_aten(
            "slice", tensor, dim, start, make_node(OpKind.ADD, INT, start, size)
        )
        for index in range(count.attr)
        for start in [builder.make_index(starts, make_int(index))]
    )
    return intern(OpKind.LIST, split.type, tuple(slices))


def _strip_length_check(elements: Node, count: Node) -> Node | None:
    """Return `elements` as a literal list of `count` elements, or None."""
    if elements.kind is OpKind.IF:  # `chunk` has a separate case for an empty tensor.
        condition, *branches = elements.args
        then, otherwise = (_strip_length_check(branch, count) for branch in branches)
        if not (then and otherwise):
            return None
        pairs = zip(then.args, otherwise.args, strict=True)
        selected = (builder.make_if(condition, *pair) for pair in pairs)
        return intern(OpKind.LIST, elements.type, tuple(selected))
    is_literal = elements.kind is OpKind.LIST
    return elements if is_literal and count.is_const(len(elements.args)) else None
