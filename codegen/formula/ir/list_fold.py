"""The fold functions of list primitives, which unroll short lists. See `fold`."""

from functools import reduce

from gradsmith.codegen.formula.ir import builder, loops
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import INT, Type

_MAX_UNROLLED_LENGTH = 8


def is_short_list(node: Node) -> bool:
    """Return whether a comprehension over the list `node` is unrolled."""
    return node.kind is OpKind.LIST and len(node.args) <= _MAX_UNROLLED_LENGTH


def _simplify_index(_type: Type, _: None, node: Node, index: Node) -> Node | None:
    if node.kind is OpKind.IDENTITY and node.type != node.args[0].type:
        return builder.make_some(builder.make_index(node.args[0], index))
    if node.kind is OpKind.SHAPE:
        return builder.make_node(OpKind.SIZE, INT, node.args[0], index)
    if node.kind is OpKind.CONCAT and index.kind is OpKind.CONST:
        is_from_end = index.attr < 0
        near, far = node.args[::-1] if is_from_end else node.args
        if near.kind is OpKind.LIST and (is_from_end or far.kind is OpKind.VARIABLE):
            count = len(near.args)
            if -count <= index.attr < count:
                return builder.make_index(near, index)
            if far.kind is OpKind.VARIABLE:
                shift = count if is_from_end else -count
                return builder.make_index(far, builder.make_int(index.attr + shift))
    is_constant = node.kind is OpKind.LIST and index.kind is OpKind.CONST
    if is_constant and -len(node.args) <= index.attr < len(node.args):
        return node.args[int(index.attr)]
    return None


def _simplify_len(_type: Type, _: None, node: Node) -> Node | None:
    if node.kind is OpKind.LIST:
        return builder.make_int(len(node.args))
    if node.kind is OpKind.CHECK_LENGTH:
        return node.args[1]
    if node.kind is OpKind.SHAPE:
        return builder.make_node(OpKind.NDIM, INT, node.args[0])
    if node.kind is OpKind.CONCAT:
        return builder.make_node(OpKind.ADD, INT, *map(builder.make_length, node.args))
    if loops.is_loop_result(node) and node.attr >= len(node.args[0].attr.states):
        return node.args[0].args[1]
    if node.kind is OpKind.REVERSED:
        return builder.make_length(node.args[0])
    if node.kind is OpKind.MAP and len(node.args) == 2:
        return builder.make_length(node.args[1])
    return builder.make_length(node.args[0]) if node.kind is OpKind.WIDEN else None


def _simplify_concat(type: Type, _: None, first: Node, second: Node) -> Node | None:
    if (
        first.kind is second.kind is OpKind.LIST
        and len(first.args + second.args) <= 1024
    ):
        return intern(OpKind.LIST, type, first.args + second.args)
    if first.kind is OpKind.LIST and not first.args:
        return second
    return first if second.kind is OpKind.LIST and not second.args else None


def _simplify_reversed(type: Type, _: None, node: Node) -> Node | None:
    if node.kind is OpKind.REVERSED:
        return node.args[0]
    if node.kind is OpKind.LIST:
        return intern(OpKind.LIST, type, node.args[::-1])
    if node.kind is OpKind.CONCAT and any(a.kind is OpKind.REVERSED for a in node.args):
        halves = (builder.make_node(OpKind.REVERSED, type, a) for a in node.args[::-1])
        return builder.make_node(OpKind.CONCAT, type, *halves)
    return None


def _simplify_repeat(type: Type, _: None, node: Node, count: Node) -> Node | None:
    is_constant = node.kind is OpKind.LIST and count.kind is OpKind.CONST
    if is_constant and 0 <= len(node.args) * count.attr <= _MAX_UNROLLED_LENGTH:
        return intern(OpKind.LIST, type, node.args * count.attr)
    return None


def _simplify_scatter(
    type: Type, _: None, grads: Node, indices: Node, length: Node
) -> Node | None:
    if not grads.kind is indices.kind is OpKind.LIST or length.kind is not OpKind.CONST:
        return None
    count = length.attr
    if count > _MAX_UNROLLED_LENGTH or not all(
        index.kind is OpKind.CONST and -count <= index.attr < count
        for index in indices.args
    ):
        return None
    sums = [builder.NO_TENSOR] * count
    for grad, index in zip(grads.args, indices.args, strict=False):
        sums[index.attr] = builder.make_node(
            OpKind.ACCUMULATE, type.inner, sums[index.attr], builder.make_some(grad)
        )
    return intern(OpKind.LIST, type, tuple(sums))


def _simplify_range(type: Type, _: None, *bounds: Node) -> Node | None:
    if any(bound.kind is not OpKind.CONST for bound in bounds) or bounds[2].is_const(0):
        return None
    values = range(*(bound.attr for bound in bounds))[: _MAX_UNROLLED_LENGTH + 1]
    return (
        builder.make_const(tuple(values), type)
        if len(values) <= _MAX_UNROLLED_LENGTH
        else None
    )


def _simplify_slice(type: Type, _: None, node: Node, *bounds: Node) -> Node | None:
    unwrapped_bounds = [
        bound if builder.is_none_const(bound) else builder.unwrap(bound)
        for bound in bounds
    ]
    if any(bound.kind is not OpKind.CONST for bound in unwrapped_bounds):
        return None
    constant_slice = slice(*(bound.attr for bound in unwrapped_bounds))
    if node.kind is OpKind.LIST:
        return intern(OpKind.LIST, type, node.args[constant_slice])
    has_prefix = node.kind is OpKind.CONCAT and node.args[0].kind is OpKind.LIST
    if has_prefix and constant_slice == slice(len(node.args[0].args), None, 1):
        return node.args[1]
    drops_last = constant_slice == slice(None, -1, 1) and node.kind is OpKind.CONCAT
    return (
        node.args[0]
        if drops_last and builder.make_length(node.args[1]).is_const(1)
        else None
    )


def _simplify_list_sum(type: Type, _: None, node: Node) -> Node | None:
    if node.kind is not OpKind.LIST:
        return None
    return reduce(
        lambda a, b: builder.make_node(OpKind.ADD, type, a, b),
        node.args or [builder.make_const(0 if type == INT else 0.0, type)],
    )


def _simplify_map(
    type: Type, variables: tuple[Node, ...], body: Node, *lists: Node
) -> Node | None:
    if len(lists) == 1 and body is variables[0]:
        return lists[0]
    if not all(map(is_short_list, lists)):
        return None
    unrolled = []
    for values in zip(*(node.args for node in lists), strict=False):
        binding = dict(zip(variables, values, strict=True))
        unrolled += builder.rewrite([body], lambda old, _, b=binding: b.get(old), {})  # type: ignore[misc]
    return intern(OpKind.LIST, type, tuple(unrolled))


def _simplify_list_product(_type: Type, _: None, sizes: Node) -> Node | None:
    return (
        builder.make_node(OpKind.NUMEL, INT, sizes.args[0])
        if sizes.kind is OpKind.SHAPE
        else None
    )


_FOLD_FUNCTIONS: dict[OpKind, builder.FoldFunction] = {
    OpKind.INDEX: _simplify_index,
    OpKind.LEN: _simplify_len,
    OpKind.CONCAT: _simplify_concat,
    OpKind.REVERSED: _simplify_reversed,
    OpKind.REPEAT: _simplify_repeat,
    OpKind.SCATTER: _simplify_scatter,
    OpKind.RANGE: _simplify_range,
    OpKind.SLICE: _simplify_slice,
    OpKind.LIST_SUM: _simplify_list_sum,
    OpKind.MAP: _simplify_map,
    OpKind.LIST_PRODUCT: _simplify_list_product,
}

builder.FOLD_FUNCTIONS.update(_FOLD_FUNCTIONS)
