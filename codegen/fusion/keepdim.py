"""Rewrites row reductions to keep their dimension, so that their users fuse with them.

`f(sum(x, [-1]))` becomes `reshape(f(sum(x, [-1], keepdim=True)))`.
"""

from collections.abc import Sequence
from functools import cache

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.node import Node, intern, is_random_call
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import TENSOR

_CONVERSION_KINDS = (OpKind.IDENTITY, OpKind.WIDEN, OpKind.NARROW, OpKind.CAST)


def _drops_last_dim(node: Node) -> bool:
    """Return whether `node` may only remove a last dimension of size 1."""
    selects_first_column = (
        node.is_call_to("select")
        and node.args[1].is_const(-1)
        and node.args[2].is_const(0)
    )
    may_drop = selects_first_column or node.is_call_to("reshape", "squeeze")
    return may_drop and shape_inference.has_one_column(node.args[0])


def keep_reduced_dims(context: LoweringContext, roots: Sequence[Node]) -> list[Node]:
    """Return `roots` with row reductions and their users computed with `keepdim=True`."""
    #: Maps a tensor with one value per row to its form with a last dimension of 1.
    keepdim_forms: dict[Node, Node] = {}

    def make_reshape(tensor: Node, shape: Node) -> Node:
        return intern(
            OpKind.IDENTITY,
            TENSOR,
            (context.call_aten("reshape", tensor, shape),),
            shape,
        )

    @cache
    def get_keepdim_form(node: Node) -> Node | None:
        if node in keepdim_forms:
            return keepdim_forms[node]
        shape = shape_inference.infer_keepdim_shape(shape_inference.infer_shape(node))
        if shape is None:
            return None
        return lift_elementwise(node, shape) or make_reshape(node, shape)

    def lift_to_keepdim(node: Node) -> Node | None:
        """Return the keepdim form of a row reduction or of its elementwise user."""
        args = node.args
        if shape_inference.is_row_reduction(node) and args[2] is builder.FALSE:
            return intern(
                OpKind.CALL, TENSOR, (*args[:2], builder.TRUE, *args[3:]), node.attr
            )
        drops_last_dim = _drops_last_dim(node)
        if node.type != TENSOR or not (
            drops_last_dim or any(arg in keepdim_forms for arg in args)
        ):
            return None
        shape = shape_inference.infer_keepdim_shape(shape_inference.infer_shape(node))
        if shape is None:  # `node` may broadcast the rows to a much larger shape.
            return None
        if drops_last_dim:
            is_same = shape_inference.is_same_column(make_reshape(node, shape), args[0])
            return args[0] if is_same else None
        return lift_elementwise(node, shape)

    def lift_elementwise(node: Node, shape: Node) -> Node | None:
        """Return `node` computed from the keepdim forms of its operands, or None."""
        kind, args = node.kind, node.args
        if kind in (OpKind.FIT, OpKind.SUM_TO, *_CONVERSION_KINDS):
            operand = args[0].type == TENSOR and get_keepdim_form(args[0])
            if not operand:
                return None
            if kind not in _CONVERSION_KINDS:
                return builder.make_node(OpKind.SUM_TO, TENSOR, operand, shape)
            attr = shape if kind is OpKind.IDENTITY else node.attr
            return intern(kind, TENSOR, (operand, *args[1:]), attr)
        is_pointwise = kind is OpKind.CALL and "pointwise" in node.attr.traits
        if is_random_call(node) or not (
            is_pointwise
            or kind in (OpKind.TENSOR_ADD, OpKind.MASK_GRADIENT, OpKind.IF)
            or node.is_call_to("detach")
        ):
            return None
        operands = [
            get_keepdim_form(arg) if arg.type == TENSOR else arg for arg in args
        ]
        lifted_operands = tuple(operand for operand in operands if operand)
        return (
            intern(kind, TENSOR, lifted_operands, node.attr) if all(operands) else None
        )

    def transform(original: Node, node: Node) -> Node | None:
        if node.free_variables:
            return None
        if keepdim_form := lift_to_keepdim(node):
            squeezed = make_reshape(keepdim_form, shape_inference.infer_shape(node))
            keepdim_forms[squeezed] = keepdim_form
            if original in context.names:
                context.names.setdefault(keepdim_form, context.names[original])
            return squeezed
        is_metadata = node.kind in (OpKind.DTYPE, OpKind.EXACT_DTYPE, OpKind.DEVICE)
        if is_metadata and (keepdim_form := keepdim_forms.get(node.args[0])):
            return builder.make_node(node.kind, node.type, keepdim_form, attr=node.attr)
        if node.is_call_to("reshape", "unsqueeze"):
            keepdim_form = get_keepdim_form(node.args[0])
            if keepdim_form and shape_inference.is_same_column(node, keepdim_form):
                return make_reshape(keepdim_form, shape_inference.infer_shape(node))
        return None

    return builder.rewrite(roots, transform, context.names)
