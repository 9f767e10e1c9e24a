"""Lowers arithmetic and comparison operators, on numbers and on tensors."""

import ast

from gradsmith.codegen.formula.frontend import builtins, containers
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.ir import builder, integer_powers
from gradsmith.codegen.formula.ir.conversions import convert
from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.source_files import ATEN_SET
from gradsmith.codegen.spec.types import INT, NUMBERS, TENSOR

#: Maps each operator to its primitive on numbers and its ATen op on tensors.
_BINARY_OPERATORS: dict[type[ast.AST], tuple[OpKind | None, str]] = {
    ast.Add: (OpKind.ADD, "add"),
    ast.Sub: (OpKind.SUB, "sub"),
    ast.Mult: (OpKind.MUL, "mul"),
    ast.Div: (OpKind.TRUEDIV, "div"),
    ast.FloorDiv: (OpKind.FLOORDIV, "floor_divide"),
    ast.Mod: (OpKind.MOD, "remainder"),
    ast.Pow: (OpKind.POWER, "pow"),
    ast.MatMult: (None, "matmul"),
    ast.BitAnd: (None, "bitwise_and"),
    ast.BitOr: (None, "bitwise_or"),
    ast.BitXor: (None, "bitwise_xor"),
}
#: Maps each comparison to its kind, and to its kind with the operands swapped.
_COMPARISONS: dict[type[ast.AST], tuple[OpKind, OpKind]] = {
    ast.Eq: (OpKind.EQ, OpKind.EQ),
    ast.NotEq: (OpKind.NE, OpKind.NE),
    ast.Lt: (OpKind.LT, OpKind.GT),
    ast.LtE: (OpKind.LE, OpKind.GE),
    ast.Gt: (OpKind.GT, OpKind.LT),
    ast.GtE: (OpKind.GE, OpKind.LE),
}


def lower_binary(lowerer: ExpressionLowerer, tree: ast.BinOp, env: Environment) -> Node:
    if isinstance(tree.op, ast.LShift | ast.RShift):
        return _lower_shift(lowerer, tree, env)
    if type(tree.op) not in _BINARY_OPERATORS:
        raise lowerer.make_syntax_error(tree)
    kind, op = _BINARY_OPERATORS[type(tree.op)]
    left, right = lowerer.lower(tree.left, env), lowerer.lower(tree.right, env)
    operand_types = {left.type, right.type}
    if TENSOR not in operand_types or not operand_types <= {TENSOR, *NUMBERS}:
        result = (
            builtins.lower_arithmetic(kind, left, right)
            if kind
            else _lower_boolean_operator(op, left, right)
        )
        if result is None:
            raise lowerer.make_type_error(tree, "cannot be computed", left, right)
        if result.type.is_list:
            lowerer.context.list_operations.add(tree)
        return result
    if left.type != TENSOR:
        if op == "sub":
            return lowerer.call_aten(tree, "rsub", right, left)
        if op == "div":
            op, right = "mul", lowerer.call_aten(tree, "reciprocal", right)
        if op in ("add", "mul"):
            left, right = right, left
    # Multiplying by 1 promotes a bool tensor, which a built-in rule never multiplies.
    is_identity = right.type == INT and right.is_const(1) and op == "mul"
    if is_identity and lowerer.scope.namespace == ATEN_SET:
        return left
    return lowerer.call_aten(tree, op, left, right)


def _lower_boolean_operator(op: str, left: Node, right: Node) -> Node | None:
    if not left.type == right.type == types.BOOL or op == "matmul":
        return None
    if op == "bitwise_xor":
        return builtins.lower_comparison(OpKind.NE, left, right)
    return (builder.make_and if op == "bitwise_and" else builder.make_or)(left, right)


def _lower_shift(lowerer: ExpressionLowerer, tree: ast.BinOp, env: Environment) -> Node:
    left, right = lowerer.lower(tree.left, env), lowerer.lower(tree.right, env)
    is_left_shift = isinstance(tree.op, ast.LShift)
    if TENSOR in (left.type, right.type):
        name = "bitwise_left_shift" if is_left_shift else "bitwise_right_shift"
        return lowerer.call_aten(tree, name, left, right)
    if not left.type == right.type == INT:
        raise lowerer.make_type_error(tree, "cannot be computed", left, right)
    power = builtins.lower_arithmetic(OpKind.POWER, builder.make_int(2), right)
    assert power is not None
    factor = convert(power, INT) or builder.make_node(OpKind.TO_INT, INT, power)
    kind = OpKind.MUL if is_left_shift else OpKind.FLOORDIV
    return builder.make_node(kind, INT, left, factor)


def lower_unary(
    lowerer: ExpressionLowerer, tree: ast.UnaryOp, env: Environment
) -> Node:
    if isinstance(tree.op, ast.Not):
        return lowerer.lower_condition(tree, env)[0]
    operand = lowerer.lower(tree.operand, env)
    if isinstance(tree.op, ast.UAdd):
        return operand
    is_minus = isinstance(tree.op, ast.USub)
    if operand.type == TENSOR:
        return lowerer.call_aten(tree, "neg" if is_minus else "bitwise_not", operand)
    if is_minus and operand.type == types.FLOAT:
        mark = integer_powers.INTEGRAL if integer_powers.is_integral(operand) else None
        return builder.make_node(OpKind.NEG, operand.type, operand, attr=mark)
    number = convert(operand, INT) or convert(operand, types.FLOAT)
    if number is None or not is_minus:
        raise lowerer.make_type_error(tree, "cannot be computed", operand)
    return builder.make_node(OpKind.NEG, number.type, number)


def lower_comparison(
    lowerer: ExpressionLowerer, tree: ast.Compare, env: Environment
) -> Node:
    # A set is valid only here, where its order cannot matter.
    operands = [
        lowerer.lower(
            (
                ast.copy_location(ast.List(item.elts), item)
                if isinstance(item, ast.Set)
                else item
            ),
            env,
        )
        for item in (tree.left, *tree.comparators)
    ]
    results = [
        _lower_comparison_pair(lowerer, tree, op, left, right)
        for op, left, right in zip(tree.ops, operands, operands[1:], strict=False)
    ]
    result = results[0]
    for next_result in results[1:]:
        if result.type != next_result.type:
            raise lowerer.make_type_error(
                tree, "mixes tensors and numbers", result, next_result
            )
        if result.type == TENSOR:
            result = lowerer.call_aten(tree, "bitwise_and", result, next_result)
        else:
            result = builder.make_and(result, next_result)
    return result


def _lower_comparison_pair(
    lowerer: ExpressionLowerer, tree: ast.AST, op: ast.cmpop, left: Node, right: Node
) -> Node:
    result: Node | None
    if isinstance(op, ast.Is | ast.IsNot):
        if right.type == types.NONE:
            result = builder.make_is_none(left)
        elif (
            right.type in (types.BOOL, types.DTYPE) and left.type.required == right.type
        ):
            result = builtins.lower_comparison(OpKind.EQ, left, right)
        else:
            result = None
    elif isinstance(op, ast.In | ast.NotIn):
        if containers.is_dict(right):
            right = containers.make_sequence(right.attr.nodes)
        result = builtins.lower_membership(right, left)
    else:
        kind, swapped = _COMPARISONS[type(op)]
        if left.type == TENSOR:
            return lowerer.call_aten(tree, kind.name.lower(), left, right)
        if right.type == TENSOR:
            return lowerer.call_aten(tree, swapped.name.lower(), right, left)
        result = builtins.lower_comparison(kind, left, right)
    if result is None:
        raise lowerer.make_type_error(tree, "cannot be compared", left, right)
    return builder.make_not(result) if isinstance(op, ast.IsNot | ast.NotIn) else result
