"""Rewrites reductions over several trailing dimensions as reductions over one.

The elementwise ops around them run on views whose trailing dimensions are merged. That
requires each operand to have either all of those dimensions, or none.
"""

from collections.abc import Sequence

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.shape_inference import infer_shape
from gradsmith.codegen.fusion.dimensions import LAST_DIM, count_trailing_dims
from gradsmith.codegen.fusion.traversal import (
    Preconditions,
    annotate_tensor,
    is_annotation,
)
from gradsmith.codegen.spec.types import BOOL, INT, INTS, TENSOR

_DESCRIPTION = "no operand is broadcast along only some of the reduced dimensions"
_CONVERSION_KINDS = (OpKind.IDENTITY, OpKind.WIDEN, OpKind.NARROW, OpKind.CAST)
_METADATA_KINDS = (OpKind.DTYPE, OpKind.EXACT_DTYPE, OpKind.DEVICE)
_NO_BOUND = builder.make_const(None, INT)


def count_reduced_dims(node: Node) -> Node | None:
    """Return `k` if `node` reduces over the last `k` dimensions, or None."""
    if not node.is_call_to(*shape_inference.REDUCTIONS) or len(node.args) < 3:
        return None
    return count_trailing_dims(node.args[1])


class _Flattener:
    def __init__(
        self, context: LoweringContext, roots: Sequence[Node], reduction: Node
    ) -> None:
        self.context, self.preconditions = context, Preconditions(roots)
        self.count = count_reduced_dims(reduction) or make_int(1)
        self.start = builder.make_some(make_node(OpKind.NEG, INT, self.count))
        self.row_shape = self.slice_trailing_sizes(infer_shape(reduction.args[0]))
        #: The flattened form of each original node that has one.
        self.flat_forms: dict[Node, Node] = {}
        #: The rewritten form of each original node.
        self.rewritten: dict[Node, Node] = {}
        #: The nodes that are computed from their flattened forms.
        self.lifted: set[Node] = set()

    def slice_trailing_sizes(self, shape: Node) -> Node:
        return make_node(OpKind.SLICE, INTS, shape, self.start, _NO_BOUND, make_int(1))

    def slice_leading_sizes(self, shape: Node) -> Node:
        return make_node(OpKind.SLICE, INTS, shape, _NO_BOUND, self.start, make_int(1))

    def is_reduction(self, node: Node) -> bool:
        return count_reduced_dims(node) is self.count

    def is_reduced_shape(self, shape: Node) -> bool:
        return (
            shape.kind is OpKind.KEEPDIM_SHAPE
            and count_trailing_dims(shape.args[1]) is self.count
        )

    def flatten_shape(self, shape: Node, user: Node) -> Node:
        """Return `shape` with its trailing sizes multiplied, for the node `user`."""
        if shape.kind is OpKind.BROADCAST:
            shapes = (self.flatten_shape(arg, user) for arg in shape.args)
            return make_node(OpKind.BROADCAST, INTS, *shapes)
        if self.is_reduced_shape(shape):
            flat_shape = self.flatten_shape(shape.args[0], user)
            dims = builder.make_some(LAST_DIM)
            return make_node(OpKind.KEEPDIM_SHAPE, INTS, flat_shape, dims)
        sizes = self.slice_trailing_sizes(shape)
        width = make_node(OpKind.LIST_PRODUCT, INT, sizes)
        if sizes is not self.row_shape:
            is_compatible = builder.make_or(
                make_node(OpKind.EQ, BOOL, sizes, self.row_shape),
                make_node(OpKind.EQ, BOOL, width, make_int(1)),
            )
            self.preconditions.add(user, _DESCRIPTION, is_compatible)
        last_size = intern(OpKind.LIST, INTS, (width,))
        return make_node(
            OpKind.CONCAT, INTS, self.slice_leading_sizes(shape), last_size
        )

    def reshape(self, tensor: Node, shape: Node) -> Node:
        return annotate_tensor(self.context.call_aten("reshape", tensor, shape), shape)

    def get_flattened_operands(self, node: Node) -> Sequence[Node]:
        """Return the operands from whose flattened forms `node` can be computed."""
        if node.type != TENSOR or node.free_variables:
            return ()
        if node.kind in (*_CONVERSION_KINDS, OpKind.FIT, OpKind.SUM_TO):
            return node.args[:1] if node.args[0].type == TENSOR else ()
        if self.is_reduction(node):
            return node.args[:1] if node.args[2] is builder.TRUE else ()
        is_elementwise = (
            node.kind in (OpKind.TENSOR_ADD, OpKind.MASK_GRADIENT)
            or node.is_call_to("detach")
            or (node.kind is OpKind.CALL and "pointwise" in node.attr.traits)
        )
        tensors = [
            arg
            for arg in node.args
            if arg.type.contains_tensors and not builder.is_none_const(arg)
        ]
        # `masked_fill` requires its value to be 0-d.
        is_supported = all(tensor.type == TENSOR for tensor in tensors) and not (
            node.is_call_to("masked_fill") and len(tensors) == 3
        )
        is_deterministic = node.kind is not OpKind.CALL or (
            "random" not in node.attr.traits
        )
        return tensors if is_elementwise and is_supported and is_deterministic else ()

    def flatten_tensor(self, node: Node) -> Node:
        if node not in self.flat_forms:
            self.flat_forms[node] = flat = self.build_flat_form(node)
            if node in self.context.names:
                self.context.names.setdefault(flat, self.context.names[node])
        return self.flat_forms[node]

    def build_flat_form(self, node: Node) -> Node:
        operands = self.get_flattened_operands(node)
        shape = self.flatten_shape(infer_shape(node), node)
        if not operands:
            return self.reshape(self.rewritten[node], shape)
        if self.is_reduction(node):
            return self.reduce_rows(node)
        if is_annotation(node):
            return annotate_tensor(self.flatten_tensor(node.args[0]), shape)
        if node.kind in (OpKind.FIT, OpKind.SUM_TO):
            return make_node(
                OpKind.SUM_TO, TENSOR, self.flatten_tensor(node.args[0]), shape
            )
        args = [
            self.flatten_tensor(arg) if arg in operands else self.rewritten[arg]
            for arg in node.args
        ]
        return intern(node.kind, TENSOR, tuple(args), node.attr)

    def reduce_rows(self, node: Node) -> Node:
        rank = builder.make_length(infer_shape(node.args[0]))
        self.preconditions.add(
            node,
            _DESCRIPTION,
            make_node(OpKind.GT, BOOL, self.count, make_int(0)),
            make_node(OpKind.GE, BOOL, rank, self.count),
        )
        is_optional = node.args[1].type.is_optional
        args = (
            self.flatten_tensor(node.args[0]),
            builder.make_some(LAST_DIM) if is_optional else LAST_DIM,
            builder.TRUE,
            *(self.rewritten[arg] for arg in node.args[3:]),
        )
        return intern(OpKind.CALL, TENSOR, args, node.attr)

    def rewrite_node(self, original: Node, node: Node) -> Node:
        operands = self.get_flattened_operands(original)
        is_reduction = self.is_reduction(original) and not original.free_variables
        if is_reduction and original.args[2] is builder.FALSE:
            shape = self.slice_leading_sizes(infer_shape(original.args[0]))
            node = self.reshape(self.reduce_rows(original), shape)
        elif operands and (is_reduction or not self.lifted.isdisjoint(operands)):
            self.lifted.add(original)
            node = self.reshape(self.flatten_tensor(original), infer_shape(original))
        elif original.kind in _METADATA_KINDS and original.args[0] in self.lifted:
            node = make_node(node.kind, node.type, self.flat_forms[original.args[0]])
        self.rewritten[original] = node
        return node

    def rewrite_gradient(self, root: Node, primal: Node) -> Node | None:
        """Return the gradient `root`, summed to `primal` while it is still flat."""
        gradient = root.args[0] if root.kind is OpKind.SOME else None
        if gradient not in self.flat_forms or not shape_inference.covers_shape(
            gradient, primal
        ):
            return None
        flat = self.flat_forms[gradient]
        if not shape_inference.is_same_shape(gradient, primal):
            shape = self.flatten_shape(infer_shape(primal), gradient)
            flat = make_node(OpKind.SUM_TO, TENSOR, flat, shape)
        narrowed = make_node(OpKind.NARROW, TENSOR, flat, primal)
        return builder.make_some(self.reshape(narrowed, infer_shape(primal)))


def flatten_trailing_dims(
    context: LoweringContext, roots: Sequence[Node], primals: Sequence[Node | None]
) -> tuple[list[Node], Preconditions]:
    """Return `roots` with merged trailing dimensions, and when that is valid.

    `primals` has the input of which each root is the gradient, or None.
    """
    reductions = (
        node
        for node in walk(roots)
        if (count := count_reduced_dims(node)) and not count.is_const(1)
        if node.args[2].kind is OpKind.CONST and not node.free_variables
    )
    if (reduction := next(reductions, None)) is None:
        return list(roots), Preconditions(roots)
    flattener = _Flattener(context, roots, reduction)
    rewritten = builder.rewrite(roots, flattener.rewrite_node, context.names)
    return [
        (primal and flattener.rewrite_gradient(root, primal)) or new_root
        for root, new_root, primal in zip(roots, rewritten, primals, strict=True)
    ], flattener.preconditions
