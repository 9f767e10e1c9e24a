"""Avoids full-size tensors that a loop needs only for their metadata.

`out = zeros_like(x)` is then never allocated, and `x` is not converted to float32 for
`zeros_like(x[:, 0])`.
"""

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import make_node
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.shape_inference import infer_shape
from gradsmith.codegen.spec.types import DTYPE, TENSOR

_LIKE_FACTORIES = ("zeros_like", "empty_like")
_NEW_FACTORIES = ("new_zeros", "new_empty")
#: The ops whose result may be replaced by zeros.
ZERO_FACTORIES = ("zeros", "empty", *_LIKE_FACTORIES, *_NEW_FACTORIES)
FACTORIES = (*ZERO_FACTORIES, "ones_like", "new_ones", "full_like", "new_full")


def strip_widening(tensor: Node) -> Node:
    """Return `tensor` before `WIDEN`, and without shape annotations."""
    if tensor.kind is OpKind.UNWRAP:
        return builder.unwrap(strip_widening(tensor.args[0]))
    is_wrapper = tensor.kind in (OpKind.WIDEN, OpKind.IDENTITY, OpKind.SOME)
    return strip_widening(tensor.args[0]) if is_wrapper else tensor


def infer_factory_shape(tensor: Node) -> Node:
    """Like `infer_shape`, but also for a factory that takes a reference tensor."""
    source = strip_widening(tensor)
    if source.is_call_to(*_LIKE_FACTORIES):
        return infer_shape(source.args[0])
    return source.args[1] if source.is_call_to(*_NEW_FACTORIES) else infer_shape(tensor)


def _has_operand_dtype(node: Node) -> bool:
    return node.is_call_to("select", *_LIKE_FACTORIES, *_NEW_FACTORIES) and all(
        builder.is_none_const(arg) for arg in node.args if arg.type.required == DTYPE
    )


def simplify_factory(_: Node, node: Node) -> Node | None:
    """Return an equal node that allocates less, or None."""
    if node.free_variables or not node.args:
        return None
    operand = node.args[0]
    if _has_operand_dtype(node) and operand.kind is OpKind.WIDEN:
        args = (operand.args[0], *node.args[1:])
        narrow = make_node(OpKind.CALL, TENSOR, *args, attr=node.attr)
        return make_node(OpKind.WIDEN, TENSOR, narrow, attr=operand.attr)
    if node.kind is OpKind.SHAPE:
        return infer_factory_shape(operand)
    if node.kind is OpKind.EXACT_DTYPE and operand.kind is OpKind.WIDEN:
        dtype = make_node(OpKind.DTYPE, DTYPE, operand.args[0])
        return make_node(OpKind.WIDE_DTYPE, DTYPE, simplify_factory(_, dtype) or dtype)
    if node.kind in (OpKind.DTYPE, OpKind.EXACT_DTYPE) and _has_operand_dtype(operand):
        return make_node(node.kind, DTYPE, operand.args[0])
    return None
