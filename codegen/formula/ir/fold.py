"""Algebraic simplifications and constant evaluation, registered with `builder`.

A fold function takes the result type, the attribute and the operands of a node. It
returns a simpler equivalent node, or None.
"""

import math
import operator
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from gradsmith.codegen.formula.ir import builder, predicates
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import BOOL, INT, TENSOR, Type

#: For folds that recurse into both branches of an `IF`, which often share subgraphs.
_memoize = lru_cache(maxsize=16384)


def _simplify_if(
    type: Type, _: None, condition: Node, then: Node, otherwise: Node
) -> Node | None:
    if condition.kind is OpKind.CONST:
        return then if condition.attr else otherwise
    if then is otherwise:
        return then
    if then.kind is OpKind.IF and then.args[0] is condition:
        return builder.make_if(condition, then.args[1], otherwise)
    if otherwise.kind is OpKind.IF and otherwise.args[0] is condition:
        return builder.make_if(condition, then, otherwise.args[2])
    if type == BOOL:
        if then is builder.TRUE and otherwise is builder.FALSE:
            return condition
        if then is builder.FALSE and otherwise is builder.TRUE:
            return builder.make_not(condition)
        if condition is then or condition is otherwise:
            then = builder.TRUE if then is condition else then
            otherwise = builder.FALSE if otherwise is condition else otherwise
            return builder.make_if(condition, then, otherwise)
        conditional = intern(OpKind.IF, BOOL, (condition, then, otherwise))
        if equivalent := _find_equivalent_subcondition(conditional):
            return equivalent
        if (
            then is builder.FALSE or otherwise is builder.TRUE
        ):  # Negate, so that it prints as `and` or `or`.
            return intern(
                OpKind.IF, type, (builder.make_not(condition), otherwise, then)
            )
        if then is builder.TRUE or otherwise is builder.FALSE:
            return None
    if condition.kind is OpKind.NOT:
        return builder.make_if(condition.args[0], otherwise, then)
    if builder.is_none_const(then) != builder.is_none_const(otherwise):
        # Merge nested presence tests into one condition.
        is_absent, value = (
            (condition, otherwise)
            if builder.is_none_const(then)
            else (builder.make_not(condition), then)
        )
        if value.kind is OpKind.IF and any(map(builder.is_none_const, value.args[1:])):
            inner_condition, first, second = value.args
            inner_condition, present_value = (
                (inner_condition, second)
                if builder.is_none_const(first)
                else (builder.make_not(inner_condition), first)
            )
            return builder.make_if(
                builder.make_or(is_absent, inner_condition),
                builder.make_const(None, type),
                present_value,
            )
    if then.kind is otherwise.kind is OpKind.SOME:
        return builder.make_some(
            builder.make_if(condition, then.args[0], otherwise.args[0])
        )
    if builder.is_none_const(then) and otherwise is builder.make_some(
        builder.unwrap(otherwise)
    ):
        source = builder.unwrap(otherwise)
        if source.kind is OpKind.UNWRAP and condition is builder.make_is_none(
            source.args[0]
        ):
            return source.args[0]
    return None


def _find_equivalent_subcondition(condition: Node) -> Node | None:
    """Return a constant or a subcondition (maybe negated) that equals `condition`."""
    tables = predicates.TruthTables([condition])
    table = tables.get_table(condition)
    for candidate in (
        builder.TRUE,
        builder.FALSE,
        *tables.list_subconditions(condition),
    ):
        if tables.get_table(candidate) == table:
            return candidate
        if tables.get_table(candidate, False) == table:
            return builder.make_not(candidate)
    return None


def _simplify_assuming(condition: Node, assumption: Node) -> Node:
    """Return `condition` with each subcondition that `assumption` implies made constant."""
    tables = predicates.TruthTables([condition, assumption])
    assumption_table = tables.get_table(assumption)

    @cache
    def substitute(subcondition: Node) -> Node:
        if (
            subcondition.kind is not OpKind.CONST
            and subcondition not in tables.variables
        ):
            return builder.make_node(
                subcondition.kind, BOOL, *map(substitute, subcondition.args)
            )
        implied_values = (
            value
            for value in (builder.TRUE, builder.FALSE)
            if not assumption_table & tables.get_table(subcondition, not value.attr)
        )
        return next(implied_values, subcondition)

    return substitute(condition)


def _simplify_not(_type: Type, _: None, condition: Node) -> Node | None:
    return condition.args[0] if condition.kind is OpKind.NOT else None


@_memoize
def _simplify_is_none(_type: Type, _: None, node: Node) -> Node | None:
    if node.kind is OpKind.CONST:
        return builder.TRUE
    if node.kind is OpKind.SOME:
        return builder.FALSE
    if node.kind is OpKind.WIDEN:
        return builder.make_is_none(node.args[0])
    if node.kind is OpKind.ACCUMULATE:
        return builder.make_and(*map(builder.make_is_none, node.args))
    if node.kind is OpKind.IF:
        condition, then, otherwise = node.args
        return builder.make_if(
            condition, builder.make_is_none(then), builder.make_is_none(otherwise)
        )
    if node.kind is OpKind.FAIL:
        return builder.FALSE  # The error is raised when the value is used.
    return None


@_memoize
def _simplify_unwrap(type: Type, _: None, node: Node) -> Node | None:
    if node.kind is OpKind.SOME:
        return node.args[0]
    if node.kind is OpKind.FAIL:
        return intern(OpKind.FAIL, type, (), node.attr)
    if node.kind is OpKind.IF:
        condition, then, otherwise = node.args
        if builder.is_none_const(then) or builder.is_none_const(otherwise):
            return builder.unwrap(otherwise if builder.is_none_const(then) else then)
        return builder.make_if(
            condition, builder.unwrap(then), builder.unwrap(otherwise)
        )
    return None


@_memoize
def _simplify_item(type: Type, index: int, node: Node) -> Node | None:
    if node.kind is OpKind.TUPLE:
        return node.args[index]
    if node.kind is OpKind.FAIL:
        return intern(OpKind.FAIL, type, (), node.attr)
    if node.kind is OpKind.IF:
        condition, then, otherwise = node.args
        return builder.make_if(
            condition,
            builder.make_item(then, index),
            builder.make_item(otherwise, index),
        )
    return None


def _simplify_eq(_type: Type, _: None, first: Node, second: Node) -> Node | None:
    return builder.TRUE if first is second and first.type == INT else None


def _simplify_accumulate(
    _type: Type, _: None, first: Node, second: Node
) -> Node | None:
    if builder.is_none_const(first):
        return second
    if builder.is_none_const(second):
        return first
    has_first, has_second = builder.make_is_present(first), builder.make_is_present(
        second
    )
    if predicates.is_equivalent(has_first, has_second):
        return builder.make_optional_if(
            has_first,
            builder.make_node(
                OpKind.TENSOR_ADD, TENSOR, builder.unwrap(first), builder.unwrap(second)
            ),
        )
    if builder.make_and(has_first, has_second) is builder.FALSE:
        either = builder.make_or(has_first, has_second)
        return builder.make_optional_if(
            either,
            builder.make_if(
                _simplify_assuming(has_first, either),
                builder.unwrap(first),
                builder.unwrap(second),
            ),
        )
    return None


def _simplify_device(type: Type, _: None, tensor: Node) -> Node | None:
    if tensor.kind.info.preserves_device:
        return builder.make_node(OpKind.DEVICE, type, tensor.args[0])
    if tensor.kind is OpKind.UNWRAP and tensor.args[0].kind is OpKind.WIDEN:
        return builder.make_node(
            OpKind.DEVICE, type, builder.unwrap(tensor.args[0].args[0])
        )
    operand = (
        tensor.args[1]
        if tensor.kind is OpKind.FIT
        else builder.find_sole_tensor_operand(tensor)
    )
    return operand and builder.make_node(OpKind.DEVICE, type, operand)


def _simplify_sum_to(_type: Type, _: None, grad: Node, shape: Node) -> Node | None:
    return grad if grad.kind is OpKind.SUM_TO and grad.args[1] is shape else None


def _simplify_dtype(type: Type, _: None, tensor: Node) -> Node | None:
    if tensor.kind is OpKind.WRITE_REGIONS:
        return builder.make_node(OpKind.DTYPE, type, tensor.args[0])
    # `.dtype` is the dtype that the caller passed, not the wide compute dtype.
    if tensor.kind is OpKind.WIDEN:
        dtype = builder.make_node(OpKind.DTYPE, type, tensor.args[0])
        return (
            builder.make_node(OpKind.WIDE_DTYPE, type, dtype)
            if tensor.attr == builder.EXPLICIT_WIDEN
            else dtype
        )
    if tensor.kind is OpKind.UNWRAP and tensor.args[0].kind is OpKind.WIDEN:
        return builder.make_node(
            OpKind.DTYPE, type, builder.unwrap(tensor.args[0].args[0])
        )
    return None


def _simplify_fit(_type: Type, _: None, grad: Node, primal: Node) -> Node | None:
    return (
        grad
        if grad is primal or (grad.kind is OpKind.FIT and grad.args[1] is primal)
        else None
    )


def _simplify_widen(_type: Type, _: None, node: Node) -> Node | None:
    if node.kind in (OpKind.WIDEN, OpKind.CONST):
        return node
    return (
        builder.make_some(
            builder.make_node(OpKind.WIDEN, node.type.inner, node.args[0])
        )
        if node.kind is OpKind.SOME
        else None
    )


def _simplify_conj(_type: Type, _: None, node: Node) -> Node | None:
    return node if node.kind in (OpKind.CONST, OpKind.TO_SCALAR) else None


def _make_identity_fold(identity_element: int) -> Callable[..., Node | None]:
    """Return a fold that drops a right operand equal to `identity_element`."""

    def simplify(_type: Type, _: None, first: Node, second: Node) -> Node | None:
        return first if second.is_const(identity_element) else None

    return simplify


_FOLD_FUNCTIONS: dict[OpKind, builder.FoldFunction] = {
    OpKind.IF: _simplify_if,
    OpKind.NOT: _simplify_not,
    OpKind.IS_NONE: _simplify_is_none,
    OpKind.UNWRAP: _simplify_unwrap,
    OpKind.ITEM: _simplify_item,
    OpKind.EQ: _simplify_eq,
    OpKind.ACCUMULATE: _simplify_accumulate,
    OpKind.DTYPE: _simplify_dtype,
    OpKind.FIT: _simplify_fit,
    OpKind.WIDEN: _simplify_widen,
    OpKind.CONJ: _simplify_conj,
    OpKind.ADD: _make_identity_fold(0),
    OpKind.SUB: _make_identity_fold(0),
    OpKind.MUL: _make_identity_fold(1),
    OpKind.DEVICE: _simplify_device,
    OpKind.SUM_TO: _simplify_sum_to,
}

_CONSTANT_EVALUATORS: dict[OpKind, Callable[..., Any]] = {
    OpKind.ADD: operator.add,
    OpKind.SUB: operator.sub,
    OpKind.MUL: operator.mul,
    OpKind.TRUEDIV: operator.truediv,
    OpKind.FLOORDIV: operator.floordiv,
    OpKind.MOD: operator.mod,
    OpKind.NEG: operator.neg,
    OpKind.EQ: operator.eq,
    OpKind.NE: operator.ne,
    OpKind.LT: operator.lt,
    OpKind.LE: operator.le,
    OpKind.GT: operator.gt,
    OpKind.GE: operator.ge,
    OpKind.SQRT: math.sqrt,
    OpKind.LOG: math.log,
    OpKind.EXP: math.exp,
    OpKind.FLOOR: math.floor,
    OpKind.CEIL: math.ceil,
    OpKind.POWER: math.pow,
    OpKind.NOT: operator.not_,
    OpKind.ABS: abs,
    OpKind.MIN: min,
    OpKind.MAX: max,
    OpKind.TO_FLOAT: float,
    OpKind.TO_INT: int,
    OpKind.TO_SCALAR: lambda value: value,
}

builder.FOLD_FUNCTIONS.update(_FOLD_FUNCTIONS)
builder.CONSTANT_EVALUATORS.update(_CONSTANT_EVALUATORS)
