"""Gives each value of a step that has one element per row a last dimension of size 1.

`(a * b).unsqueeze(-1)` becomes `a.unsqueeze(-1) * b.unsqueeze(-1)`, and a row reduction
keeps its dimension. Only views of the step's inputs then change a shape.
"""

from collections.abc import Callable, Sequence

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.dimensions import infer_rank
from gradsmith.codegen.fusion.loops.step import replace_dims
from gradsmith.codegen.fusion.traversal import (
    Preconditions,
    annotate_tensor,
    rewrite_with_shapes,
)
from gradsmith.codegen.spec.types import BOOL, TENSOR

RESHAPING_OPS = ("reshape", "view", "squeeze", "unsqueeze")
_VIEW_OPS = (
    *RESHAPING_OPS,
    *("select", "slice", "narrow", "expand", "permute", "t", "transpose"),
)
_UNARY_KINDS = (
    *(OpKind.IDENTITY, OpKind.WIDEN, OpKind.NARROW, OpKind.CAST),
    *(OpKind.FIT, OpKind.SUM_TO),
)


def get_data_operands(node: Node) -> Sequence[Node]:
    """Return the tensors of which `node` reads the elements."""
    if node.kind in _UNARY_KINDS:
        return node.args[:1]
    return [arg for arg in node.args if arg.type.contains_tensors]


def find_viewed_tensor(node: Node) -> Node:
    while node.kind is OpKind.IDENTITY or node.is_call_to(*_VIEW_OPS):
        node = node.args[0]
    return node


def assume_appended_dims(
    roots: Sequence[Node], names: dict[Node, str]
) -> tuple[list[Node], Preconditions]:
    """Return `roots` with -1 as each positive `dim` that unsqueezes a computed value.

    No other such call can fuse. Also return the conditions for equal results.
    """
    preconditions = Preconditions(roots)

    def replace_dim(original: Node, node: Node) -> Node | None:
        if not node.is_call_to("unsqueeze"):
            return None
        tensor, dim = node.args
        is_positive = dim.kind is OpKind.CONST and dim.attr > 0
        if not is_positive or find_viewed_tensor(tensor).kind is OpKind.READ:
            return None
        rank = infer_rank(shape_inference.infer_shape(tensor))
        is_last = make_node(OpKind.EQ, BOOL, rank, dim)
        preconditions.add(original, f"dimension {dim.attr} is last", is_last)
        return intern(OpKind.CALL, TENSOR, (tensor, make_int(-1)), node.attr)

    return rewrite_with_shapes(roots, replace_dim, names), preconditions


def _is_elementwise(node: Node) -> bool:
    if node.kind is OpKind.CALL:
        return "pointwise" in node.attr.traits or node.is_call_to("detach", "clone")
    return node.kind in (*_UNARY_KINDS, OpKind.MASK_GRADIENT, OpKind.SOME)


def _find_column_form(node: Node) -> Node | None:
    """Return `node.unsqueeze(-1)` if `node` only removes that dimension, or None."""
    args = node.args
    if shape_inference.is_row_reduction(node) and args[2] is builder.FALSE:
        keepdim_args = (*args[:2], builder.TRUE, *args[3:])
        return intern(OpKind.CALL, TENSOR, keepdim_args, node.attr)
    if not node.is_call_to("squeeze", "reshape"):
        return None
    if node.is_call_to("reshape"):  # The gradient of `unsqueeze`.
        column_shape = replace_dims(args[1], None, None, make_int(1))
        is_squeezed = shape_inference.infer_shape(args[0]) is column_shape
    else:
        is_squeezed = args[1:] == (make_int(-1),)
    return args[0] if is_squeezed and shape_inference.has_one_column(args[0]) else None


def _is_appending_dim(node: Node) -> bool:
    if node.is_call_to("reshape"):  # The gradient of a row reduction.
        is_keepdim_shape = node.args[1].kind is OpKind.KEEPDIM_SHAPE
        return is_keepdim_shape and shape_inference.has_one_column(node)
    return node.is_call_to("unsqueeze") and node.args[1].is_const(-1)


class ColumnRewriter:
    def __init__(
        self,
        context: LoweringContext,
        is_step_dependent: Callable[[Node], bool],
        is_derived: bool,
    ) -> None:
        self.context, self.is_step_dependent = context, is_step_dependent
        #: In a derived gradient, a reshape to a keepdim shape only appends a dimension.
        self.is_derived = is_derived
        self.rewritten: dict[Node, Node] = {}
        #: The form with an appended dimension, of each node that needs one.
        self.columns: dict[Node, Node] = {}

    def rewrite(self, node: Node) -> Node:
        """Return an equal value in which only placeholders are unsqueezed."""
        if node not in self.rewritten:
            if _is_appending_dim(node) and (
                self.is_derived or node.is_call_to("unsqueeze")
            ):
                result = self.append_dim(self.rewrite(node.args[0]))
            else:
                result = self._map_operands(node, self.rewrite)
            self.rewritten[node] = result
        return self.rewritten[node]

    def append_dim(self, node: Node) -> Node:
        """Return `node.unsqueeze(-1)`, for a `node` that `rewrite` returned."""
        if node not in self.columns:
            self.columns[node] = _find_column_form(node) or self._push_dim(node)
        return self.columns[node]

    def has_one_value_per_row(self, node: Node) -> bool:
        """Return whether `node` is elementwise in a value that needs a dimension."""
        return any(
            _find_column_form(operand)
            or (operand in self.columns and self.is_step_dependent(operand))
            for operand in walk(
                [node], lambda n: get_data_operands(n) if _is_elementwise(n) else ()
            )
        )

    def _push_dim(self, node: Node) -> Node:
        if builder.is_none_const(node):
            return node
        if not _is_elementwise(node):
            return self.context.call_aten("unsqueeze", node, make_int(-1))
        if node.kind not in (OpKind.FIT, OpKind.SUM_TO, OpKind.IDENTITY):
            return self._map_operands(node, self.append_dim)
        shape = replace_dims(shape_inference.infer_shape(node), None, None, make_int(1))
        operand = self.append_dim(node.args[0])
        if node.kind is OpKind.IDENTITY:
            return annotate_tensor(operand, shape)
        return make_node(OpKind.SUM_TO, TENSOR, operand, shape)

    def _map_operands(self, node: Node, function: Callable[[Node], Node]) -> Node:
        operands = get_data_operands(node)
        args = tuple(function(arg) if arg in operands else arg for arg in node.args)
        if args == node.args:
            return node
        result = intern(node.kind, node.type, args, node.attr)
        if node in self.context.names:
            self.context.names.setdefault(result, self.context.names[node])
        return result
