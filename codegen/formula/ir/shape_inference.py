"""Infers the shape of a tensor as an expression that does not compute the tensor.

Gradients need the shapes of many forward values whose elements they never read. If no
rule applies, the result is a `SHAPE` node, which computes the tensor.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

from gradsmith.codegen.formula.ir import builder, loops
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import INT, INTS, TENSOR

REDUCTIONS = ("sum", "mean", "amax", "amin")
_STATISTICAL_REDUCTIONS = ("var", "std", "logsumexp", "linalg_vector_norm", "norm")
MATRIX_PRODUCTS = ("matmul", "mm", "bmm")
_SHAPE_PRESERVING_OPS = (
    *(
        "detach",
        "slice_scatter",
        "select_scatter",
        "_to_copy",
        "_softmax",
        "_log_softmax",
    ),
    *("_softmax_backward_data", "_log_softmax_backward_data", "cumsum", "flip"),
)
_SCALAR_SHAPE = builder.make_const((), INTS)
_LAST_DIM = builder.make_const((-1,), INTS)
_ALL_BUT_LAST = (
    builder.make_const(None, INT),
    builder.make_some(make_int(-1)),
    make_int(1),
)


def infer_shape(tensor: Node) -> Node:
    """Return an expression for the shape of `tensor`."""
    return _broadcast_shapes(infer_broadcast_factors(tensor))


def _broadcast_shapes(shapes: Sequence[Node]) -> Node:
    return reduce(
        lambda a, b: make_node(OpKind.BROADCAST, INTS, a, b), shapes or [_SCALAR_SHAPE]
    )


def annotate_shape(grad: Node, value: Node) -> Node:
    """Return the optional `grad`, annotated as having the shape of `value`."""
    if value.type.required != TENSOR:
        return grad
    shape = infer_shape(builder.unwrap(value))
    return builder.map_optional(
        grad, lambda tensor: intern(OpKind.IDENTITY, TENSOR, (tensor,), shape)
    )


def needs_call(shape: Node) -> bool:
    """Return whether evaluating `shape` calls an op, which computes a tensor."""
    return any(node.kind is OpKind.CALL for node in walk([shape]))


def try_annotate_shape(tensor: Node, value: Node) -> Node:
    """Apply `annotate_shape`, unless the shape of `value` depends on a call."""
    if value.type != TENSOR or needs_call(infer_shape(value)):
        return tensor
    return annotate_shape(tensor, value)


def is_same_shape(first: Node, second: Node) -> bool:
    """Return whether `first` and `second` provably have the same shape."""
    return set(_normalize_factors(infer_broadcast_factors(first))) == set(
        _normalize_factors(infer_broadcast_factors(second))
    )


def can_infer_shape(tensor: Node) -> bool:
    """Return whether `infer_shape` avoids computing `tensor`."""
    return infer_shape(tensor) is not intern(OpKind.SHAPE, INTS, (tensor,))


@lru_cache(maxsize=8192)
def infer_broadcast_factors(node: Node) -> tuple[Node, ...]:
    """Return shapes whose broadcast is the shape of `node`."""
    kind, args = node.kind, node.args
    if kind.info.preserves_shape:
        return infer_broadcast_factors(args[0])
    if kind is OpKind.IDENTITY:
        return (
            _normalize_factors([node.attr])
            if isinstance(node.attr, Node)
            else infer_broadcast_factors(args[0])
        )
    if kind is OpKind.ITEM and (
        args[0].is_call_to("native_dropout")
        or (args[0].is_call_to("log_sigmoid_forward") and node.attr == 0)
    ):
        return infer_broadcast_factors(args[0].args[0])
    if kind is OpKind.SUM_REGIONS:
        return infer_broadcast_factors(args[1])
    if kind is OpKind.TO_TENSOR or _is_full_reduction(node):
        return ()
    if loops.is_loop_result(node) and _preserves_state_shape(node):
        return infer_broadcast_factors(args[0].args[2 + node.attr])
    if kind in (OpKind.FIT, OpKind.SUM_TO):
        return (
            infer_broadcast_factors(args[1])
            if kind is OpKind.FIT
            else _normalize_factors(args[1:])
        )
    if kind is OpKind.IF:
        then, otherwise = infer_broadcast_factors(args[1]), infer_broadcast_factors(
            args[2]
        )
        # A factor of both branches can be evaluated whichever branch is taken.
        common = [shape for shape in then if shape in otherwise]
        branch_shapes = [
            _broadcast_shapes([shape for shape in branch if shape not in common])
            for branch in (then, otherwise)
        ]
        return _normalize_factors([*common, builder.make_if(args[0], *branch_shapes)])
    if kind is OpKind.UNWRAP and args[0].kind in (OpKind.WIDEN, OpKind.PLACEHOLDER):
        return infer_broadcast_factors(builder.unwrap(args[0].args[0]))
    if kind is OpKind.UNWRAP and args[0].kind is OpKind.ACCUMULATE:
        first, second = args[0].args
        either = builder.make_if(
            builder.make_is_none(first), builder.unwrap(second), builder.unwrap(first)
        )
        return infer_broadcast_factors(either)
    operands = [
        arg
        for arg in args
        if arg.type.contains_tensors and not builder.is_none_const(arg)
    ]
    is_pointwise = kind is OpKind.MASK_GRADIENT or (
        kind is OpKind.CALL and "pointwise" in node.attr.traits
    )
    if is_pointwise and operands and all(arg.type == TENSOR for arg in operands):
        return _normalize_factors(
            [
                factor
                for operand in operands
                for factor in infer_broadcast_factors(operand)
            ]
        )
    if node.is_call_to(*_SHAPE_PRESERVING_OPS):
        return infer_broadcast_factors(args[0])
    shape = _infer_call_shape(node) if kind is OpKind.CALL else None
    return (shape or intern(OpKind.SHAPE, INTS, (node,)),)


def _is_full_reduction(node: Node) -> bool:
    """Return whether `node` reduces every dimension, inside a loop."""
    call = node.args[0] if node.kind is OpKind.ITEM and node.attr == 0 else node
    if call.kind is not OpKind.CALL or not call.free_variables or not call.attr.is_aten:
        return False
    names = (argument.name for argument in call.attr.signature.inputs)
    arguments = dict(zip(names, call.args, strict=True))
    if call.is_call_to("sum", "mean"):
        return "dim" not in arguments
    is_loss = "backward" not in call.attr.name and "reduction" in arguments
    return is_loss and any(map(arguments["reduction"].is_const, (1, 2)))


def _preserves_state_shape(item: Node) -> bool:
    """Return whether the final state `item` provably has the shape of the initial one."""
    loop = loops.Loop.from_node(item.args[0])
    if item.type != TENSOR:
        return False
    state_shape = intern(OpKind.SHAPE, INTS, (loop.states[item.attr],))
    factors = set(infer_broadcast_factors(loop.next_values[item.attr]))
    initial_factors = infer_broadcast_factors(loop.initial_values[item.attr])
    return factors.difference(initial_factors) == {state_shape}


def _normalize_factors(shapes: Sequence[Node]) -> tuple[Node, ...]:
    """Flatten nested broadcasts, and drop the factors that others make redundant."""

    def split(shape: Node) -> list[Node]:
        return (
            [factor for arg in shape.args for factor in split(arg)]
            if shape.kind is OpKind.BROADCAST
            else [shape]
        )

    factors = dict.fromkeys(factor for shape in shapes for factor in split(shape))
    return tuple(
        shape
        for shape in factors
        if shape is not _SCALAR_SHAPE
        and (
            shape.kind is not OpKind.KEEPDIM_SHAPE
            or not factors.keys() >= set(split(shape.args[0]))
        )
    )


def _infer_call_shape(node: Node) -> Node | None:
    """Return the result shape of the call `node`, or None if no rule applies."""
    args = node.args
    if node.is_call_to("zeros", "ones", "full"):
        return args[0]
    if node.is_call_to("reshape") and _has_only_explicit_sizes(args[1]):
        return args[1]
    if (
        node.is_call_to("arange")
        and not node.attr.kernel.overload
        and args[0].kind is OpKind.TO_SCALAR
    ):
        return (
            intern(OpKind.LIST, INTS, args[0].args)
            if args[0].args[0].type == INT
            else None
        )
    if node.is_call_to(*MATRIX_PRODUCTS):
        return make_node(
            OpKind.MATMUL_SHAPE, INTS, infer_shape(args[0]), infer_shape(args[1])
        )
    if node.is_call_to(*REDUCTIONS, *_STATISTICAL_REDUCTIONS):
        return _infer_reduction_shape(node)
    if len(args) < 2 or not args[1].is_const(-1):
        return None
    if node.is_call_to("select") or (
        node.is_call_to("squeeze") and has_one_column(args[0])
    ):
        return infer_leading_shape(args[0])
    if node.is_call_to("unsqueeze"):
        return _append_dim(infer_shape(args[0]), make_int(1))
    if node.is_call_to("slice") and args[4].is_const(1):
        return _append_dim(
            infer_leading_shape(args[0]),
            make_node(OpKind.SLICE_LENGTH, INT, infer_width(args[0]), *args[2:4]),
        )
    if node.is_call_to("cat") and args[0].kind is OpKind.LIST and args[0].args:
        widths = map(infer_width, args[0].args)
        total_width = reduce(lambda a, b: make_node(OpKind.ADD, INT, a, b), widths)
        # `cat` skips an operand of shape (0,), whatever the rank of the others.
        leading_shapes = _normalize_factors(
            [infer_leading_shape(operand) for operand in args[0].args]
        )
        return _append_dim(_broadcast_shapes(leading_shapes), total_width)
    return None


def _infer_reduction_shape(node: Node) -> Node | None:
    names = (argument.name for argument in node.attr.signature.inputs)
    arguments = dict(zip(names, node.args, strict=True))
    if arguments.get("keepdim") is builder.TRUE:
        dims = builder.make_some(arguments["dim"])
        return make_node(OpKind.KEEPDIM_SHAPE, INTS, infer_shape(node.args[0]), dims)
    if (
        arguments.get("keepdim") is builder.FALSE
        and builder.unwrap(arguments["dim"]) is _LAST_DIM
    ):
        return infer_leading_shape(node.args[0])
    return None


def _has_only_explicit_sizes(shape: Node) -> bool:
    """Return whether `shape` provably contains no -1."""
    if shape.kind is OpKind.CONCAT:
        return all(map(_has_only_explicit_sizes, shape.args))
    if shape.kind is OpKind.SLICE:
        return _has_only_explicit_sizes(shape.args[0])
    is_one = shape is builder.make_const((1,), INTS)
    return is_one or shape.kind in (
        OpKind.SHAPE,
        OpKind.KEEPDIM_SHAPE,
        OpKind.BROADCAST,
    )


def is_row_reduction(node: Node) -> bool:
    """Return whether `node` reduces over the last dimension only."""
    if not node.is_call_to(*REDUCTIONS) or len(node.args) < 3:
        return False
    return builder.unwrap(node.args[1]) is _LAST_DIM


def has_one_column(tensor: Node) -> bool:
    """Return whether the last dimension of `tensor` provably has size 1."""
    return all(map(_is_one_column, infer_broadcast_factors(tensor)))


def _is_one_column(shape: Node) -> bool:
    if shape.kind is OpKind.KEEPDIM_SHAPE:
        return builder.unwrap(shape.args[1]) is _LAST_DIM
    if shape.kind is OpKind.BROADCAST:
        return all(map(_is_one_column, shape.args))
    return builder.make_index(shape, make_int(-1)).is_const(1)


def covers_shape(tensor: Node, other: Node) -> bool:
    """Return whether `other` provably broadcasts to the shape of `tensor`.

    If `tensor` has one column, the last dimension is ignored.
    """
    if not covers_leading_shape(tensor, other):
        return False
    return has_one_column(tensor) or all(
        shape in infer_broadcast_factors(tensor) or _is_one_column(shape)
        for shape in infer_broadcast_factors(other)
    )


def covers_leading_shape(tensor: Node, other: Node) -> bool:
    """Return whether `other` provably broadcasts to `tensor` in the leading dimensions."""
    return _find_leading_factors(
        infer_broadcast_factors(other)
    ) <= _find_leading_factors(infer_broadcast_factors(tensor))


def is_same_column(first: Node, second: Node) -> bool:
    """Return whether both tensors provably have one column and equal leading shapes."""
    are_columns = has_one_column(first) and has_one_column(second)
    return are_columns and _find_leading_factors(
        infer_broadcast_factors(first)
    ) == _find_leading_factors(infer_broadcast_factors(second))


def _find_leading_factors(shapes: Sequence[Node]) -> set[Node]:
    """Return shapes whose leading dimensions broadcast to those of `shapes`."""
    factors: set[Node] = set()
    for shape in _normalize_factors(shapes):
        if shape.kind is OpKind.CONCAT and builder.make_length(shape.args[1]).is_const(
            1
        ):
            column = infer_keepdim_shape(shape.args[0])
            factors |= _find_leading_factors([column]) if column else {shape}
        elif (
            shape.kind is OpKind.KEEPDIM_SHAPE
            and builder.unwrap(shape.args[1]) is _LAST_DIM
        ):
            factors |= _find_leading_factors(shape.args[:1])
        elif not builder.make_length(shape).is_const(1):
            factors.add(shape)
    return factors


def infer_keepdim_shape(shape: Node) -> Node | None:
    """Return `shape + [1]` if `shape` results from dropping a last dimension, or None."""
    factors = _normalize_factors([shape])
    if not factors or any(
        factor.kind is not OpKind.SLICE or factor.args[1:] != _ALL_BUT_LAST
        for factor in factors
    ):
        return None
    return _broadcast_shapes(
        [
            make_node(
                OpKind.KEEPDIM_SHAPE, INTS, factor.args[0], builder.make_some(_LAST_DIM)
            )
            for factor in factors
        ]
    )


def infer_width(tensor: Node) -> Node:
    """Return an expression for the size of the last dimension of `tensor`."""
    return builder.make_index(infer_shape(tensor), make_int(-1))


def infer_broadcast_width(tensor: Node) -> Node:
    """Return `infer_width(tensor)`, computed without the factors that have one column.

    The expression raises if the remaining factors are 0-d.
    """
    wide_factors = [
        shape for shape in infer_broadcast_factors(tensor) if not _is_one_column(shape)
    ]
    return builder.make_index(
        _broadcast_shapes(wide_factors or infer_broadcast_factors(tensor)), make_int(-1)
    )


def infer_leading_shape(tensor: Node) -> Node:
    """Return an expression for `tensor.shape[:-1]`."""
    shape = infer_shape(tensor)
    while shape.kind is OpKind.KEEPDIM_SHAPE and _is_one_column(shape):
        shape = shape.args[0]
    return make_node(OpKind.SLICE, INTS, shape, *_ALL_BUT_LAST)


def _append_dim(shape: Node, size: Node) -> Node:
    return make_node(OpKind.CONCAT, INTS, shape, intern(OpKind.LIST, INTS, (size,)))


def _make_shape_fold(query: Callable[..., Node]) -> Callable[..., Node | None]:
    """Return a fold that applies `query` to the inferred shape of the first operand."""
    return lambda _type, _attr, tensor, *rest: (
        query(infer_shape(tensor), *rest) if can_infer_shape(tensor) else None
    )


# Substituting a loop variable can make a shape inferable after its node was built.
builder.FOLD_FUNCTIONS.update(
    {
        OpKind.KEEPDIM_SHAPE: lambda _type, _attr, shape, dims: (
            shape
            if shape.kind is OpKind.KEEPDIM_SHAPE and shape.args[1] is dims
            else None
        ),
        OpKind.SHAPE: _make_shape_fold(lambda shape: shape),
        OpKind.SIZE: _make_shape_fold(builder.make_index),
        OpKind.NDIM: _make_shape_fold(builder.make_length),
    }
)
