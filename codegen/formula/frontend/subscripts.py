"""Lowers `value[...]` on tuples, lists and tensors."""

import ast
from collections.abc import Sequence
from functools import reduce

from gradsmith.codegen.formula.frontend import builtins, checks, containers
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.conversions import convert
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import BOOL, INT, TENSOR

_INDICES = types.make_list(types.make_optional(TENSOR))


def lower_subscript(
    lowerer: ExpressionLowerer, tree: ast.Subscript, env: Environment
) -> Node:
    value = lowerer.lower(tree.value, env)
    if value.type == TENSOR:
        return _lower_tensor_subscript(lowerer, tree, value, env)
    if containers.is_dict(value):
        return _look_up_key(lowerer, tree, value, lowerer.lower(tree.slice, env))
    if value.type.kind == "tuple" and isinstance(tree.slice, ast.Slice):
        bounds = _lower_slice_bounds(lowerer, tree.slice, env)
        constants = [
            b if builder.is_none_const(b) else builder.unwrap(b) for b in bounds
        ]
        if any(b.kind is not OpKind.CONST for b in constants) or bounds[2].is_const(0):
            raise lowerer.make_type_error(tree, "needs constant bounds", value)
        elements = containers.get_elements(value) or []
        return containers.make_sequence(elements[slice(*(b.attr for b in constants))])
    if value.type.kind == "tuple":
        index, count = lowerer.lower_as(tree.slice, env, INT), len(
            value.type.element_types
        )
        if index.kind is not OpKind.CONST or not -count <= index.attr < count:
            fix = f"write a number from 0 to {count - 1}"
            raise lowerer.make_error(tree, f"this call has {count} results", fix)
        return builder.make_item(value, index.attr % count)
    if value.type == types.STR and (characters := containers.get_elements(value)):
        value = containers.make_sequence(characters)
        if isinstance(tree.slice, ast.Slice):
            raise lowerer.make_syntax_error(tree)
    if not value.type.is_list or value.type.inner.required == types.NEVER:
        raise lowerer.make_type_error(tree, "needs a list or a tensor", value)
    if not isinstance(tree.slice, ast.Slice):
        index = lowerer.lower_as(tree.slice, env, INT)
        elements = containers.get_literal_elements(lowerer, value) or []
        if index.kind is OpKind.CONST and -len(elements) <= index.attr < len(elements):
            return elements[int(index.attr)]
        return builder.make_index(value, index)
    start, stop, step = _lower_slice_bounds(lowerer, tree.slice, env)
    if step.is_const(-1) and all(map(builder.is_none_const, (start, stop))):
        return builder.make_node(OpKind.REVERSED, value.type, value)
    if step.kind is not OpKind.CONST or step.attr < 1:
        fix = "use a positive number, or `reversed(...)`"
        raise lowerer.make_error(tree, "a list cannot be sliced with this step", fix)
    return builder.make_node(OpKind.SLICE, value.type, value, start, stop, step)


def _lower_slice_bounds(
    lowerer: ExpressionLowerer, tree: ast.Slice, env: Environment
) -> list[Node]:
    """Return the optional start, the optional stop and the step of a slice."""
    bounds = [
        (
            lowerer.lower_as(bound, env, types.make_optional(INT))
            if bound
            else builder.make_const(None, INT)
        )
        for bound in (tree.lower, tree.upper)
    ]
    return [
        *bounds,
        lowerer.lower_as(tree.step, env, INT) if tree.step else builder.make_int(1),
    ]


def _look_up_key(
    lowerer: ExpressionLowerer, tree: ast.Subscript, mapping: Node, key: Node
) -> Node:
    """Return `mapping[key]`, with a check that raises `KeyError`."""
    result, is_present = None, builder.FALSE
    for candidate, value in zip(mapping.attr.nodes, mapping.args, strict=True):
        is_match = builtins.lower_comparison(OpKind.EQ, key, candidate)
        if is_match is builder.TRUE:
            return value
        if is_match and is_match is not builder.FALSE:
            result = lowerer.select(tree, is_match, value, result) if result else value
            is_present = builder.make_or(is_present, is_match)
    text = f"`{ast.unparse(tree.slice)}` is not a key of the dict"
    if result is None:
        raise lowerer.make_error(tree, text, "use one of its keys")
    failure = builder.make_not(is_present)
    checks.add_check(lowerer, failure, "KeyError", checks.make_string(text), text)
    return result


def _add(first: Node, second: Node) -> Node:
    if first.kind is OpKind.CONST:
        first, second = second, first
    return builder.make_node(OpKind.ADD, INT, first, second)


def _negate(number: Node) -> Node:
    return builder.make_node(OpKind.NEG, INT, number)


def _is_mask(index: Node) -> Node:
    """Return the condition that the tensor `index` is a mask and not a list of indices."""
    if index.is_call_to("arange", "argmax", "argmin"):
        return builder.FALSE
    dtype = builtins.TENSOR_ATTRIBUTES["dtype"](index)
    dtypes = containers.make_sequence(
        [builtins.CONSTANTS[n] for n in ("bool", "uint8")]
    )
    return builder.make_node(OpKind.CONTAINS, BOOL, dtypes, dtype)


def _count_indexed_dims(index: Node) -> Node:
    """Return the number of dimensions that the tensor `index` covers."""
    rank = builtins.TENSOR_ATTRIBUTES["ndim"](index)
    return builder.make_if(_is_mask(index), rank, builder.make_int(1))


def _lower_tensor_subscript(
    lowerer: ExpressionLowerer, tree: ast.Subscript, value: Node, env: Environment
) -> Node:
    """Apply the ints, slices and Nones, and then all tensor indices at once.

    That is PyTorch's order. Unlike in NumPy, an int never counts as an advanced index.
    """
    match tree.slice:
        case ast.BinOp(prefix, ast.Add(), ast.BinOp(unit, ast.Mult(), count)) if (
            ast.unparse(prefix),
            ast.unparse(unit),
        ) == ("(...,)", "(None,)"):
            one = builder.make_const((1,), types.INTS)
            ones = builder.make_node(
                OpKind.REPEAT, types.INTS, one, lowerer.lower_as(count, env, INT)
            )
            shape = builtins.TENSOR_ATTRIBUTES["shape"](value)
            shape = containers.concatenate(lowerer, tree, [shape, ones])
            return lowerer.call_aten(tree, "reshape", value, shape)
    subscripts = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
    ellipses = [
        index
        for index, subscript in enumerate(subscripts)
        if isinstance(subscript, ast.Constant) and subscript.value is ...
    ]
    if ellipses[1:]:
        raise lowerer.make_error(tree, "an index has more than one `...`", "remove one")
    operands = [
        (
            None
            if isinstance(subscript, ast.Slice) or index in ellipses
            else lowerer.lower(subscript, env)
        )
        for index, subscript in enumerate(subscripts)
    ]
    if subscripts[:1] == [tree.slice] and operands[0] and operands[0].type.is_list:
        if operands[0].type.contains_tensors:
            return lowerer.call_aten(tree, "index", value, operands[0])
        if not isinstance(tree.slice, ast.List | ast.ListComp) and not (
            ast.unparse(tree.slice).startswith("list(")
        ):
            fix = "write `x[i, j]` for one index per dimension, or `x[indices, ...]`"
            message = "cannot tell whether this index is a tuple or a list"
            raise lowerer.make_error(tree.slice, message, fix)
    split = ellipses[0] if ellipses else len(subscripts)
    pairs = list(zip(subscripts, operands, strict=True))
    value, head = _apply_basic_indices(lowerer, tree, value, pairs[:split], 1, env)
    value, tail = _apply_basic_indices(lowerer, tree, value, pairs[:split:-1], -1, env)
    if not any(head + tail):
        return value
    lowerer.context.copying_subscripts.add(tree)
    return _apply_tensor_indices(lowerer, tree, value, head, tail[::-1])


def _apply_basic_indices(
    lowerer: ExpressionLowerer,
    tree: ast.Subscript,
    value: Node,
    subscripts: Sequence[tuple[ast.expr, Node | None]],
    direction: int,
    env: Environment,
) -> tuple[Node, list[Node | None]]:
    """Apply `subscripts` from the first dimension, or the last if `direction` is -1.

    Return the view and, for each subscript that keeps a dimension, its tensor or None.
    """
    indices: list[Node | None] = []

    def get_dim() -> Node:
        count = _count_dims(indices)
        return count if direction == 1 else _add(_negate(count), builder.make_int(-1))

    for subscript, index in subscripts:
        if index is None:
            assert isinstance(subscript, ast.Slice)
            if subscript.lower or subscript.upper or subscript.step:
                bounds = _lower_slice_bounds(lowerer, subscript, env)
                value = lowerer.call_aten(tree, "slice", value, get_dim(), *bounds)
            indices.append(None)
        elif index.kind is OpKind.TUPLE and index.attr == containers.SLICE_FIELDS:
            value = lowerer.call_aten(tree, "slice", value, get_dim(), *index.args)
            indices.append(None)
        elif index.type == types.NONE:
            value = lowerer.call_aten(tree, "unsqueeze", value, get_dim())
            indices.append(None)
        elif index.type == TENSOR:
            indices.append(index)
        elif index.type != BOOL and (number := convert(index, INT)):
            value = lowerer.call_aten(tree, "select", value, get_dim(), number)
        elif index.type in (types.INTS, types.make_list(BOOL)) or (
            index.kind is OpKind.TUPLE
        ):
            device = builtins.TENSOR_ATTRIBUTES["device"](value)
            indices.append(
                containers.make_tensor(lowerer, subscript, index, device=device)
            )
        else:
            fix = "index with ints, slices, None, `...`, lists of ints or tensors"
            raise lowerer.make_error(subscript, f"cannot index with {index.type}", fix)
    return value, indices


def _count_dims(indices: Sequence[Node | None]) -> Node:
    """Return the number of dimensions that `indices` cover."""
    counts = map(_count_indexed_dims, filter(None, indices))
    return reduce(_add, counts, builder.make_int(indices.count(None)))


def _apply_tensor_indices(
    lowerer: ExpressionLowerer,
    tree: ast.Subscript,
    value: Node,
    head: list[Node | None],
    tail: list[Node | None],
) -> Node:
    """Index `value` with the tensors before (`head`) and after (`tail`) the ellipsis."""

    def make_list(indices: Sequence[Node | None]) -> Node:
        elements = (builder.make_some(i) if i else builder.NO_TENSOR for i in indices)
        return intern(OpKind.LIST, _INDICES, tuple(elements))

    def strip(indices: list[Node | None]) -> list[Node | None]:
        return indices if indices[-1] else strip(indices[:-1])

    if any(tail):
        rank = builtins.TENSOR_ATTRIBUTES["ndim"](value)
        skipped = builder.make_node(OpKind.SUB, INT, rank, _count_dims(head + tail))
        gap = builder.make_node(OpKind.REPEAT, _INDICES, make_list([None]), skipped)
        indices = builder.make_node(OpKind.CONCAT, _INDICES, make_list(head), gap)
        indices = builder.make_node(
            OpKind.CONCAT, _INDICES, indices, make_list(strip(tail))
        )
    else:
        indices = make_list(strip(head))
    layout = "".join("t" if i else ":" for i in (*head, None, *tail)).strip(":")
    if ":" in layout:
        _reject_scalar_indices(lowerer, tree, list(filter(None, head + tail)))
    return lowerer.call_aten(tree, "index", value, indices)


def _reject_scalar_indices(
    lowerer: ExpressionLowerer, tree: ast.Subscript, indices: Sequence[Node]
) -> None:
    """Check that none of the separated `indices` is 0-d.

    PyTorch treats such an index as an int, which changes the order of the dimensions.
    """
    ranks = containers.make_sequence(
        [builtins.TENSOR_ATTRIBUTES["ndim"](index) for index in indices]
    )
    failure = builder.make_node(OpKind.CONTAINS, BOOL, ranks, builder.make_int(0))
    text = f"`{ast.unparse(tree)}` has a 0-d tensor index; apply it in a separate subscript"
    checks.add_check(
        lowerer, failure, "NotImplementedError", checks.make_string(text), text
    )
