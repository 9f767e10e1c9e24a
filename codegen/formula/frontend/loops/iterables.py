"""Lowers the iterable of a `for` loop to a trip count and a function of the index."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from gradsmith.codegen.formula.frontend import builtins, checks, containers
from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.loops import make_sum
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import BOOL, INT, INTS, TENSOR


@dataclass(frozen=True)
class Items:
    """The items `make_item(index)` for each index in `range(count)`."""

    count: Node
    make_item: Callable[[Node], Node]
    is_reversed: bool = False
    #: The items differ in type, so `make_item` takes only constant indices.
    is_heterogeneous: bool = False

    def make_nth_item(self, position: Node) -> Node:
        """Return the item at `position` in iteration order."""
        return self.make_item(
            mirror_index(position, self.count) if self.is_reversed else position
        )


def mirror_index(index: Node, count: Node) -> Node:
    return make_sum((count, 1), (index, -1), constant=-1)


def lower_items(lowerer: ExpressionLowerer, tree: ast.expr, env: Environment) -> Items:
    match tree:
        case ast.Call(ast.Name("zip"), [_, *_] as sources, keywords) if all(
            keyword.arg == "strict" for keyword in keywords
        ):
            columns = [lower_items(lowerer, source, env) for source in sources]
            for keyword in keywords:
                is_strict = lowerer.lower_as(keyword.value, env, BOOL)
                _check_equal_counts(lowerer, columns, is_strict)
            return _zip_items(columns)
        case ast.Call(ast.Name("enumerate"), [source, start], []) | ast.Call(
            ast.Name("enumerate"), [source], [ast.keyword("start", start)]
        ):
            first = lowerer.lower_as(start, env, INT)
            return _enumerate_items(lower_items(lowerer, source, env), first)
        case ast.Call(ast.Name("enumerate"), [source], []):
            return _enumerate_items(lower_items(lowerer, source, env), make_int(0))
        case ast.Call(ast.Name("reversed"), [source], []):
            items = lower_items(lowerer, source, env)
            return replace(items, is_reversed=not items.is_reversed)
        case ast.Call(ast.Name("list" | "tuple"), [source], []):
            return lower_items(lowerer, source, env)
        case ast.Call(ast.Name("range"), args, []) if 1 <= len(args) <= 3:
            bounds = [lowerer.lower_as(arg, env, INT) for arg in args]
            if len(bounds) < 3:
                bounds = [*[make_int(0), *bounds][-2:], make_int(1)]
            if bounds[2].is_const(0):
                message = "the step of a range must not be 0"
                raise lowerer.make_error(tree, message, "use another step")
            return make_items(lowerer.context, intern(OpKind.RANGE, INTS, (*bounds,)))
        case ast.List([_, *_] as rows) | ast.Tuple([_, *_] as rows) if all(
            map(_is_record, rows)
        ):
            # As a list, the row `(1, 0.5)` would lose the type of its int.
            records = [
                containers.make_tuple([lowerer.lower(field, env) for field in row.elts])
                for row in rows
                if isinstance(row, ast.Tuple)
            ]
            return Items(make_int(len(rows)), lambda i: records[i.attr], False, True)
    node = lowerer.lower(tree, env)
    if node.type == TENSOR:
        node = lowerer.call_aten(tree, "unbind", node)
    if node.type.is_list and node.type.inner != types.NEVER:
        return make_items(lowerer.context, node)
    elements = containers.get_elements(node)
    if elements is None:
        raise lowerer.make_type_error(tree, "must be a range, a list or a tensor", node)
    return Items(make_int(len(elements)), lambda i: elements[i.attr], False, True)


def _is_record(tree: ast.expr) -> bool:
    return isinstance(tree, ast.Tuple) and not any(
        isinstance(field, ast.Starred) for field in tree.elts
    )


def _check_equal_counts(
    lowerer: ExpressionLowerer, columns: Sequence[Items], is_strict: Node
) -> None:
    text = "the arguments of zip(strict=True) differ in length"
    for column in columns[1:]:
        is_equal = make_node(OpKind.EQ, BOOL, column.count, columns[0].count)
        failure = builder.make_and(is_strict, builder.make_not(is_equal))
        checks.add_check(lowerer, failure, "ValueError", checks.make_string(text), text)


def _zip_items(columns: Sequence[Items]) -> Items:
    counts = dict.fromkeys(column.count for column in columns)
    return Items(
        reduce(lambda a, b: make_node(OpKind.MIN, INT, a, b), counts),
        lambda index: containers.make_tuple([c.make_nth_item(index) for c in columns]),
        is_heterogeneous=any(column.is_heterogeneous for column in columns),
    )


def _enumerate_items(items: Items, first: Node) -> Items:
    positions = Items(items.count, lambda index: make_sum((index, 1), (first, 1)))
    return _zip_items([positions, items])


def make_items(context: LoweringContext, sequence: Node) -> Items:
    """Return the items of the list `sequence`, without building it where possible."""
    kind, args = sequence.kind, sequence.args
    if kind is OpKind.REVERSED:
        items = make_items(context, args[0])
        return replace(items, is_reversed=not items.is_reversed)
    if kind is OpKind.RANGE:
        return _make_range_items(sequence)
    if sequence.is_call_to("unbind"):
        tensor, dim = args
        return Items(
            builder.make_index(builtins.TENSOR_ATTRIBUTES["shape"](tensor), dim),
            lambda index: context.call_aten("select", tensor, dim, index),
        )
    if kind is OpKind.READ_REGIONS and args[1].kind is OpKind.STEP_REGIONS:
        _, dim, start, count = args[1].args
        return Items(
            count,
            lambda index: context.call_aten(
                "select", args[0], dim, make_sum((index, 1), (start, 1))
            ),
        )
    if kind is OpKind.IDENTITY:
        return make_items(context, args[0])
    count = builder.make_length(sequence)
    if kind is OpKind.SLICE and args[3].is_const(1):
        start = make_int(0) if builder.is_none_const(args[1]) else args[1]
        start = builder.unwrap(start)
        if start.kind is OpKind.CONST and start.attr >= 0:
            source = make_items(context, args[0])
            return Items(
                count, lambda i: source.make_nth_item(make_sum((i, 1), (start, 1)))
            )
    return Items(count, lambda index: builder.make_index(sequence, index))


def _make_range_items(sequence: Node) -> Items:
    start, stop, step = sequence.args
    if step.is_const(1):
        count = _clamp_count(make_sum((stop, 1), (start, -1)))
        return Items(count, lambda index: make_sum((index, 1), (start, 1)))
    if step.is_const(-1):
        count = _clamp_count(make_sum((start, 1), (stop, -1)))
        return Items(count, lambda i: make_sum((i, 1), (stop, 1), constant=1), True)
    return Items(
        builder.make_length(sequence),
        lambda i: make_sum((start, 1), (make_node(OpKind.MUL, INT, i, step), 1)),
    )


def _clamp_count(count: Node) -> Node:
    is_size = count.kind in (OpKind.SIZE, OpKind.LEN, OpKind.NDIM, OpKind.NUMEL) or (
        count.kind is OpKind.INDEX and count.args[0].kind is OpKind.BROADCAST
    )
    return count if is_size else make_node(OpKind.MAX, INT, count, make_int(0))
