"""Rewrites ops that index one column of each row as comparisons with the column index.

A kernel has no indirect access. In a loop that visits every column anyway,
`gather(x, -1, index)` is the sum of `where(arange(width) == index, x, 0)`.
"""

from collections.abc import Sequence

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.shape_inference import (
    infer_broadcast_factors,
    infer_leading_shape,
    infer_shape,
    infer_width,
)
from gradsmith.codegen.fusion.dimensions import LAST_DIM, REDUCING_OPS
from gradsmith.codegen.fusion.integers import find_integer_tensors, get_range_length
from gradsmith.codegen.fusion.traversal import (
    Preconditions,
    annotate_tensor,
    rewrite_with_shapes,
)
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import BOOL, DTYPE, INTS, TENSOR

_DESCRIPTION = "there is one index for each row"
_EXTREMUM_OPS = ("max", "min", "argmax", "argmin")
_ROW_INDEXING_OPS = ("gather", "scatter", "scatter_add")


def _make_equal(first: Node, second: Node) -> Node:
    return (
        builder.TRUE if first is second else make_node(OpKind.EQ, BOOL, first, second)
    )


def _infer_column_shape(tensor: Node) -> Node:
    dims = builder.make_some(LAST_DIM)
    return make_node(OpKind.KEEPDIM_SHAPE, INTS, infer_shape(tensor), dims)


def _strip_views(tensor: Node) -> Node:
    while tensor.kind in (OpKind.IDENTITY, OpKind.WIDEN) or tensor.is_call_to(
        "reshape"
    ):
        tensor = tensor.args[0]
    return tensor


def _is_zeros(tensor: Node) -> bool:
    tensor = _strip_views(tensor)
    return tensor.is_call_to("zeros") or (
        tensor.is_call_to("full") and tensor.args[1].is_const(0)
    )


class _IndexingRewriter:
    def __init__(self, context: LoweringContext, roots: Sequence[Node]) -> None:
        self.call_aten, self.preconditions = context.call_aten, Preconditions(roots)
        nodes = walk(roots)
        # Without a reduction, reading one element is cheaper than visiting the row.
        self.visits_rows = any(node.is_call_to(*REDUCING_OPS) for node in nodes)
        self.integers = find_integer_tensors(roots)
        #: The floating-point form of each index that a kernel computes.
        self.positions: dict[Node, Node] = {}
        #: The inputs that hold indices, with the shapes that they are assumed to have.
        self.input_shapes: dict[Node, Node] = {}
        for node in nodes:
            if index := self.find_column_index(node):
                self.assume_input_shapes(node, index)

    def find_column_index(self, node: Node) -> Node | None:
        """Return the index with which `node` reads or writes a column of each row."""
        if node.free_variables or not node.is_call_to(
            *_ROW_INDEXING_OPS, "index", "index_put"
        ):
            return None
        tensor, args = node.args[0], node.args
        if node.is_call_to("gather", "index"):
            if not self.visits_rows or tensor in self.integers:
                return None
        elif not _is_zeros(tensor) or node.attr.kernel.overload not in (
            "",
            None,
            "src",
        ):
            return None
        if node.is_call_to(*_ROW_INDEXING_OPS):
            return args[2] if args[1].is_const(-1) else None
        indices = args[1].args if args[1].kind is OpKind.LIST else ()
        if len(indices) != 2 or any(index.kind is not OpKind.SOME for index in indices):
            return None
        rows, columns = map(builder.unwrap, indices)
        return columns if get_range_length(rows) else None

    def assume_input_shapes(self, node: Node, index: Node) -> None:
        """Give the inputs of `index` the rows of `node`, so that their users fuse too."""
        shape = infer_leading_shape(node.args[0])
        if node.is_call_to(*_ROW_INDEXING_OPS):
            if index.is_call_to("unsqueeze"):
                index = index.args[0]
            else:
                shape = _infer_column_shape(node.args[0])
        match infer_broadcast_factors(index):
            case [factor] if factor.kind is OpKind.SHAPE:
                input = factor.args[0]
                is_new = input.kind is OpKind.READ and input not in self.input_shapes
                is_valid_everywhere = all(
                    subexpression.kind not in (OpKind.UNWRAP, OpKind.CALL)
                    for subexpression in walk([shape])
                )
                if is_new and is_valid_everywhere:
                    self.input_shapes[input] = shape
                    self.preconditions.add(
                        input, _DESCRIPTION, _make_equal(factor, shape)
                    )

    def make_column_indices(self, tensor: Node) -> Node:
        device = make_node(OpKind.DEVICE, types.DEVICE, tensor)
        return self.call_aten("arange", infer_width(tensor), device=device)

    def rewrite_node(self, original: Node, node: Node) -> Node | None:
        if original in self.input_shapes:
            return annotate_tensor(node, self.input_shapes[original])
        if node.is_call_to(*_EXTREMUM_OPS) and len(node.args) == 3:
            is_last = builder.make_some(node.args[1]) is builder.make_some(make_int(-1))
            is_supported = is_last and node.args[2].kind is OpKind.CONST
            if is_supported and original.args[0] not in self.integers:
                return self.rewrite_extremum(node)
        if self.find_column_index(original) and (index := self.find_column_index(node)):
            return self.rewrite_indexing(original, node, index)
        return None

    def rewrite_extremum(self, node: Node) -> Node:
        """Compute the index of the first extremum or NaN, as PyTorch does."""
        call, (tensor, _, keepdim) = self.call_aten, node.args
        reduction = "amax" if node.is_call_to("max", "argmax") else "amin"
        extremum = call(reduction, tensor, LAST_DIM, builder.TRUE)
        is_extremum = call(
            "bitwise_or", call("eq", tensor, extremum), call("isnan", tensor)
        )
        dtype = make_node(
            OpKind.WIDE_DTYPE, DTYPE, make_node(OpKind.DTYPE, DTYPE, tensor)
        )
        columns = make_node(
            OpKind.CAST, TENSOR, self.make_column_indices(tensor), dtype
        )
        candidates = annotate_tensor(
            call("where", is_extremum, columns, infer_width(tensor)),
            infer_shape(tensor),
        )
        position = call("amin", candidates, LAST_DIM, keepdim)
        indices = make_node(
            OpKind.CAST, TENSOR, position, builder.make_const("int64", DTYPE)
        )
        self.positions[indices] = call("amin", candidates, LAST_DIM, builder.TRUE)
        if node.type == TENSOR:
            return indices
        values = call(reduction, tensor, LAST_DIM, keepdim)
        return intern(OpKind.TUPLE, node.type, (values, indices))

    def rewrite_indexing(self, original: Node, node: Node, index: Node) -> Node:
        call, tensor = self.call_aten, node.args[0]
        shape, column_shape = infer_shape(tensor), _infer_column_shape(tensor)
        columns = self.make_column_indices(tensor)
        has_column = node.is_call_to(*_ROW_INDEXING_OPS)
        index_shape = column_shape if has_column else infer_leading_shape(tensor)
        conditions = [_make_equal(infer_shape(index), index_shape)]
        # Indexing `columns` raises PyTorch's error for an index that is out of range.
        if has_column:
            column = call("gather", call("expand", columns, shape), make_int(-1), index)
        else:
            row_count = get_range_length(builder.unwrap(node.args[1].args[0]))
            assert row_count is not None
            rows_shape = intern(OpKind.LIST, INTS, (row_count,))
            conditions.append(_make_equal(rows_shape, index_shape))
            indices = intern(OpKind.LIST, node.args[1].type, node.args[1].args[1:])
            # A boolean index selects fewer elements, which the reshape rejects.
            column = call("reshape", call("index", columns, indices), column_shape)
        column = annotate_tensor(column, column_shape)
        position = self.positions.get(_strip_views(index))
        if position and infer_shape(position) is column_shape:
            column = position
        is_read = node.is_call_to("gather", "index")
        values = tensor if is_read else node.args[3 if has_column else 2]
        if not is_read:
            conditions.append(_make_equal(infer_shape(values), index_shape))
            if infer_shape(values) is not column_shape:
                values = call("reshape", values, column_shape)
        conditions = [test for test in conditions if test is not builder.TRUE]
        if conditions:
            self.preconditions.add(original, _DESCRIPTION, *conditions)
        is_selected = call("eq", columns, column)
        selected = annotate_tensor(
            call("where", is_selected, values, make_int(0)), shape
        )
        if not is_read:
            return selected
        return call("sum", selected, LAST_DIM, builder.make_const(has_column, BOOL))


def rewrite_row_indexing(
    context: LoweringContext, roots: Sequence[Node]
) -> tuple[list[Node], Preconditions]:
    """Return `roots` without indexing along rows, and the conditions that this assumes."""
    rewriter = _IndexingRewriter(context, roots)
    roots = rewrite_with_shapes(roots, rewriter.rewrite_node, context.names)
    return roots, rewriter.preconditions
