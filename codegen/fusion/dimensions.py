"""Rewrites a positive or run-time `dim` to the last dimensions, under a precondition.

Ranks are unknown until run time, so `sum(x, 1)` fuses only if `x.ndim == 2`.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce

from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.fusion.traversal import (
    Preconditions,
    get_dependencies,
    rewrite_with_shapes,
)
from gradsmith.codegen.spec.types import BOOL, INT, INTS

LAST_DIM = builder.make_const((-1,), INTS)
#: The ATen ops that reduce along `dim`, and fuse if it is the last dimension.
REDUCING_OPS = (
    *shape_inference.REDUCTIONS,
    *("var", "std", "var_mean", "std_mean", "logsumexp", "linalg_vector_norm", "norm"),
    *("_softmax", "_log_softmax", "_softmax_backward_data"),
    *("_log_softmax_backward_data", "max", "min", "argmax", "argmin"),
)
_ROW_OPS = (*REDUCING_OPS, "gather", "scatter", "scatter_add", "cat", "split")
#: These usually address a leading dimension, so they only follow the ops above.
_SLICING_OPS = ("slice", "slice_scatter", "slice_backward")
_VIEW_OPS = ("unsqueeze", "squeeze", "select")
_SHAPE_KINDS = (OpKind.KEEPDIM_SHAPE, OpKind.REDUCED_COUNT, OpKind.REDUCED_DIMS)
_RANK_PRESERVING_OPS = (
    *("t", "transpose", "permute", "split", "gather", "scatter", "scatter_add"),
    *("tril", "triu", "clone", "roll", "index_select", *_SLICING_OPS),
)
_MAX_RANK = 8


def count_trailing_dims(dims: Node) -> Node | None:
    """Return `k` if `dims` provably lists the last `k` dimensions, or None."""
    dims = dims if builder.is_none_const(dims) else builder.unwrap(dims)
    if dims.kind is OpKind.RANGE:
        start, stop, step = dims.args
        is_trailing = start.kind is OpKind.NEG and stop.is_const(0) and step.is_const(1)
        return start.args[0] if is_trailing else None
    values = _get_literal_dims(dims)
    return make_int(len(values)) if values and _are_trailing(values) else None


def _get_literal_dims(dims: Node) -> list[int] | None:
    elements = dims.args if dims.kind is OpKind.LIST else (dims,)
    is_literal = all(element.kind is OpKind.CONST for element in elements)
    return [element.attr for element in elements] if is_literal else None


def _are_trailing(dims: Sequence[int]) -> bool:
    return sorted(dims) == list(range(-len(dims), 0))


def _find_trailing_rank(dims: Sequence[int]) -> int | None:
    """Return the rank at which `dims`, of which one is positive, are the last ones."""
    if 0 in dims or all(dim < 0 for dim in dims):
        return None
    for rank in range(2, _MAX_RANK + 1):
        if _are_trailing([dim - rank if dim > 0 else dim for dim in dims]):
            return rank
    return None


@lru_cache(maxsize=1024)
def infer_rank(shape: Node) -> Node:
    """Return `len(shape)`, with as few tensors computed as possible."""
    if shape.kind is OpKind.BROADCAST:
        ranks = list(dict.fromkeys(map(infer_rank, shape.args)))
        return reduce(lambda a, b: make_node(OpKind.MAX, INT, a, b), ranks)
    if shape.kind is OpKind.KEEPDIM_SHAPE:
        return infer_rank(shape.args[0])
    if shape.kind is OpKind.CONCAT:
        return make_node(OpKind.ADD, INT, *map(infer_rank, shape.args))
    if shape.kind is OpKind.SLICE and shape_inference.infer_keepdim_shape(shape):
        rank = make_node(OpKind.SUB, INT, infer_rank(shape.args[0]), make_int(1))
        return make_node(OpKind.MAX, INT, rank, make_int(0))
    if shape.kind is OpKind.IF:
        return builder.make_if(shape.args[0], *map(infer_rank, shape.args[1:]))
    if shape.kind is OpKind.MATMUL_SHAPE:
        ranks = list(map(infer_rank, shape.args))
        has_vector = make_node(
            OpKind.EQ, BOOL, make_node(OpKind.MIN, INT, *ranks), make_int(1)
        )
        return make_node(
            OpKind.SUB,
            INT,
            make_node(OpKind.MAX, INT, *ranks),
            builder.make_if(has_vector, make_int(1), make_int(0)),
        )
    tensor = shape.args[0] if shape.kind is OpKind.SHAPE else shape
    while tensor.kind in (OpKind.INDEX, OpKind.CHECK_LENGTH):
        tensor = tensor.args[0]
    if tensor.kind is OpKind.IF:  # `chunk` of an empty tensor is a list of copies.
        branches = (builder.make_index(arg, make_int(0)) for arg in tensor.args[1:])
        if tensor.type.is_list and tensor.type.contains_tensors:
            return builder.make_if(tensor.args[0], *map(_infer_tensor_rank, branches))
    if tensor.is_call_to("reshape", "view", "expand", "slice_backward"):
        return builder.make_length(tensor.args[1])
    if tensor.is_call_to(*_RANK_PRESERVING_OPS):
        return _infer_tensor_rank(tensor.args[0])
    if tensor.is_call_to("addmm"):
        return make_int(2)
    if tensor.is_call_to("select", "unsqueeze"):
        kind = OpKind.SUB if tensor.is_call_to("select") else OpKind.ADD
        return make_node(kind, INT, _infer_tensor_rank(tensor.args[0]), make_int(1))
    if tensor.is_call_to("cat") and tensor.args[0].kind is OpKind.LIST:
        return infer_rank(_get_operand_shape(tensor))
    return builder.make_length(shape)


def _infer_tensor_rank(tensor: Node) -> Node:
    return infer_rank(shape_inference.infer_shape(tensor))


def _get_operand_shape(node: Node) -> Node:
    """Return a shape with the rank to which the `dim` of `node` refers."""
    operand = node.args[0]
    if node.kind is not OpKind.CALL:
        return operand
    if operand.kind is OpKind.LIST:
        shapes = dict.fromkeys(map(shape_inference.infer_shape, operand.args))
        return reduce(lambda a, b: make_node(OpKind.BROADCAST, INTS, a, b), shapes)
    return shape_inference.infer_shape(operand)


def _find_dim_index(node: Node, op_names: Sequence[str]) -> int | None:
    """Return the operand index of `dim`, if it is present and not a negative literal."""
    if node.free_variables:
        return None
    if node.is_call_to(*op_names):
        names = [argument.name for argument in node.attr.signature.inputs]
        operand = node.args[0]
        has_shape = not operand.type.is_list or (
            operand.kind is OpKind.LIST and operand.args
        )
        if "dim" not in names or not has_shape:
            return None
        index = names.index("dim")
    elif node.kind in _SHAPE_KINDS and op_names is _ROW_OPS:
        index = 1
    else:
        return None
    dims = node.args[index]
    if builder.is_none_const(dims) or count_trailing_dims(dims):
        return None
    values = _get_literal_dims(builder.unwrap(dims))
    return index if values is None or _find_trailing_rank(values) else None


class _DimensionRewriter:
    def __init__(
        self, roots: Sequence[Node], names: dict[Node, str], op_names: Sequence[str]
    ) -> None:
        self.op_names = op_names
        self.preconditions, self.names = Preconditions(roots), names
        #: The value of each rank. Of conflicting values, the largest is assumed.
        self.assumed_ranks: dict[Node, int] = {}
        #: The `dim` operands of row ops, which other ops may follow.
        self.row_dims: set[Node] = set()
        for node in walk(roots, get_dependencies):
            if (index := _find_dim_index(node, self.op_names)) is None:
                continue
            dims = builder.unwrap(node.args[index])
            self.row_dims.update(dims.args if dims.kind is OpKind.LIST else [dims])
            if values := _get_literal_dims(dims):
                rank = infer_rank(_get_operand_shape(node))
                self.assumed_ranks[rank] = max(
                    self.assumed_ranks.get(rank, 0), _find_trailing_rank(values) or 0
                )

    def find_followed_dim(self, node: Node) -> int | None:
        """Return the index of `dim` in a slice or a view that belongs to a row op."""
        index = _find_dim_index(node, (*_SLICING_OPS, *_VIEW_OPS))
        if index is None or node.args[index] not in self.row_dims:
            return None
        shape = _get_operand_shape(node)
        if node.is_call_to("unsqueeze"):
            is_followed = shape_inference.infer_keepdim_shape(shape) is not None
        elif node.is_call_to(*_VIEW_OPS):
            is_followed = shape_inference.has_one_column(node.args[0])
        else:
            is_literal = node.args[index].kind is OpKind.CONST
            is_followed = not is_literal or infer_rank(shape) in self.assumed_ranks
        return index if is_followed else None

    def rewrite_node(self, original: Node, node: Node) -> Node | None:
        index = _find_dim_index(node, self.op_names) or self.find_followed_dim(node)
        if index is None:
            return None
        rank = infer_rank(_get_operand_shape(node))
        if node.is_call_to("unsqueeze"):
            rank = make_node(OpKind.ADD, INT, rank, make_int(1))
        if shape_inference.needs_call(rank):
            return None
        operand = node.args[index]
        dims = builder.unwrap(operand)
        if values := _get_literal_dims(dims):
            expected = _find_trailing_rank(values) or 0
            if self.assumed_ranks.setdefault(rank, expected) != expected:
                return None
            last_dims = builder.make_const(tuple(range(-len(values), 0)), INTS)
            conditions = [make_node(OpKind.EQ, BOOL, rank, make_int(expected))]
            subject = " and ".join(map(str, values))
            subject = f"dimension{'s' * (len(values) > 1)} {subject}"
            is_plural = len(values) > 1
        else:
            last_dims, conditions = _compare_with_last_dims(dims, rank)
            subject, is_plural = self.describe_dims(dims), last_dims is not LAST_DIM
        if operand.type.is_optional:
            conditions.insert(0, builder.make_is_present(operand))
        description = f"{subject} {'are' if is_plural else 'is'} last"
        self.preconditions.add(
            original, description, reduce(builder.make_and, conditions)
        )
        value = make_int(-1) if dims.type == INT else last_dims
        value = builder.make_some(value) if operand.type.is_optional else value
        args = (*node.args[:index], value, *node.args[index + 1 :])
        return make_node(node.kind, node.type, *args, attr=node.attr)

    def describe_dims(self, dims: Node) -> str:
        while dims.kind in (OpKind.LIST, OpKind.UNWRAP) and len(dims.args) == 1:
            dims = dims.args[0]
        name = dims.attr[1] if dims.kind is OpKind.READ else "dim"
        return f"`{self.names.get(dims, name)}`"


def _compare_with_last_dims(dims: Node, rank: Node) -> tuple[Node, list[Node]]:
    """Return the last dimensions, and the conditions that the run-time `dims` are those."""

    def make_negative(dim: Node) -> Node:
        is_negative = make_node(OpKind.LT, BOOL, dim, make_int(0))
        return builder.make_if(is_negative, dim, make_node(OpKind.SUB, INT, dim, rank))

    if dims.kind is OpKind.LIST and len(dims.args) == 1:
        dims = dims.args[0]
    if dims.type == INT:
        is_last = make_node(OpKind.EQ, BOOL, make_negative(dims), make_int(-1))
        return LAST_DIM, [is_last]
    count = builder.make_length(dims)
    start = make_node(OpKind.NEG, INT, count)
    last_dims = make_node(OpKind.RANGE, INTS, start, make_int(0), make_int(1))
    sorted_dims = make_node(OpKind.SORTED, INTS, builder.map_lists(make_negative, dims))
    return last_dims, [
        make_node(OpKind.GT, BOOL, count, make_int(0)),
        make_node(OpKind.EQ, BOOL, sorted_dims, last_dims),
    ]


def assume_last_dims(
    roots: Sequence[Node], names: dict[Node, str], op_names: Sequence[str] = _ROW_OPS
) -> tuple[list[Node], Preconditions]:
    """Return `roots` with the `dim` of each row op made negative, and when that is valid."""
    rewriter = _DimensionRewriter(roots, names, op_names)
    if rewriter.row_dims:
        roots = rewrite_with_shapes(roots, rewriter.rewrite_node, names)
    return list(roots), rewriter.preconditions
