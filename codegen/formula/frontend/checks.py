"""Lowers `assert`, `raise` and f-strings.

A check is not part of the graph of any value. It is an effect, which the forward runs
before it computes its outputs, so the gradient and the fusion passes never see it.
"""

import ast
import copy
import re

from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.conversions import convert
from gradsmith.codegen.formula.ir.function import EFFECT_LABEL, Result
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.diagnostics import format_name_list
from gradsmith.codegen.spec.types import NUMBERS, STR

EXCEPTION_NAMES = (
    *("ValueError", "TypeError", "IndexError", "KeyError", "RuntimeError"),
    *("NotImplementedError", "AssertionError", "ZeroDivisionError", "Exception"),
)
#: The format specifications that both targets implement.
_FLOAT_FORMAT = re.compile(r"(\.\d{1,2})?[efg]")
#: A message shows the source text of a field that reads these, instead of its value.
_UNEVALUATED_NAMES = frozenset(("item", "tolist", "type", "__name__", "join"))


def make_string(text: str) -> Node:
    return builder.make_const(text, STR)


def add_check(
    lowerer: ExpressionLowerer, failure: Node, exception: str, message: Node, text: str
) -> None:
    """Raise `exception` with `message` where the current path and `failure` hold.

    A gradient has no effects, and neither has a loop body. There the check becomes
    `unsupported(text)`.
    """
    context = lowerer.context
    condition = builder.make_and(context.get_path_condition(), failure)
    if failure is builder.FALSE:
        return
    is_variant = condition.free_variables or message.free_variables
    if context.effects is None or is_variant:
        local_condition = builder.make_and(lowerer.get_path_condition(), failure)
        text = message.attr if message.kind is OpKind.CONST else text
        lowerer.statements.errors.append((local_condition, text))
        return
    throw = intern(OpKind.THROW, types.NEVER, (message,), exception)
    context.effects.append(Result(EFFECT_LABEL, throw, condition))


def lower_assert(
    lowerer: ExpressionLowerer, tree: ast.Assert, env: Environment
) -> Environment | None:
    """Return `env` narrowed by the assertion, or None if it always fails."""
    condition, true_env, false_env = lowerer.lower_condition(
        _remove_item_calls(tree.test), env, tensor_default=True
    )
    if condition is not builder.TRUE:
        text = ast.unparse(tree)
        message = (
            _lower_message(lowerer, tree.msg, false_env)
            if tree.msg
            else make_string(text)
        )
        add_check(lowerer, builder.make_not(condition), "AssertionError", message, text)
    return None if condition is builder.FALSE else true_env


def lower_raise(lowerer: ExpressionLowerer, tree: ast.Raise, env: Environment) -> None:
    match tree.exc:
        case ast.Name(name) | ast.Call(ast.Name(name), [], []) if (
            name in EXCEPTION_NAMES
        ):
            message = make_string("")
        case ast.Call(ast.Name(name), [*args], []) if name in EXCEPTION_NAMES:
            message = _concatenate(
                [
                    segment
                    for arg in args
                    for segment in (make_string(" "), _lower_message(lowerer, arg, env))
                ][1:]
            )
        case _:
            fix = f"raise one of {format_name_list(EXCEPTION_NAMES)}, with a message"
            raise lowerer.make_error(tree, "cannot raise this exception", fix)
    add_check(lowerer, builder.TRUE, name, message, ast.unparse(tree))


def is_guard_clause(tree: ast.If) -> bool:
    """Return whether `tree` only raises, so that it may test the values of a tensor."""
    return not tree.orelse and [type(item) for item in tree.body] == [ast.Raise]


def lower_guard_clause(
    lowerer: ExpressionLowerer, tree: ast.If, env: Environment
) -> Environment | None:
    """Return `env` narrowed by `if ...: raise ...`, or None if it always raises."""
    condition, true_env, false_env = lowerer.lower_condition(
        _remove_item_calls(tree.test), env, tensor_default=False
    )
    assert isinstance(tree.body[0], ast.Raise)
    if condition is not builder.FALSE:
        with lowerer.context.enter_branch(condition):
            lower_raise(lowerer, tree.body[0], true_env)
    return None if condition is builder.TRUE else false_env


def _remove_item_calls(test: ast.expr) -> ast.expr:
    """Return `test` with each `x.item()` replaced by `x`, which a check can test."""

    class ItemCallRemover(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            match node:
                case ast.Call(ast.Attribute(tensor, "item"), [], []):
                    return self.generic_visit(tensor)
            return self.generic_visit(node)

    result: ast.expr = ItemCallRemover().visit(copy.deepcopy(test))
    return result


def _lower_message(
    lowerer: ExpressionLowerer, tree: ast.expr, env: Environment
) -> Node:
    """Lower a message, which may also use `%`, `str.format` and `+`."""
    match tree:
        case ast.BinOp(left, ast.Add(), right):
            return _concatenate(
                [_lower_message(lowerer, operand, env) for operand in (left, right)]
            )
        case ast.BinOp(ast.Constant(str(template)), ast.Mod(), values):
            fields = values.elts if isinstance(values, ast.Tuple) else [values]
            literals = re.split(r"%[.\d]*[sdrifge]", template)
        case ast.Call(ast.Attribute(ast.Constant(str(template)), "format"), fields):
            literals = re.split(r"\{(?:[!:][^{}]*)?\}", template)
        case ast.Call(ast.Name("str"), [value]):
            return _format_field(lowerer, value, "", env)
        case _:
            return _format_field(lowerer, tree, "", env)
    if len(literals) != len(fields) + 1:
        return make_string(ast.unparse(tree))
    segments = [make_string(literals[0])]
    for field, literal in zip(fields, literals[1:], strict=True):
        segments += [_format_field(lowerer, field, "", env), make_string(literal)]
    return _concatenate(segments)


def lower_f_string(
    lowerer: ExpressionLowerer, tree: ast.JoinedStr, env: Environment
) -> Node:
    segments = []
    for item in tree.values:
        if not isinstance(item, ast.FormattedValue):
            segments.append(lowerer.lower(item, env))
            continue
        style = "repr" if item.conversion == ord("r") else ""
        match item.format_spec:
            case ast.JoinedStr(
                [ast.Constant(str(specification))]
            ) if _FLOAT_FORMAT.fullmatch(specification):
                style = specification
        segments.append(_format_field(lowerer, item.value, style, env))
    return _concatenate(segments)


def _format_field(
    lowerer: ExpressionLowerer, tree: ast.expr, style: str, env: Environment
) -> Node:
    """Return the text of the value `tree`. A tensor is shown as its source text."""
    names = (getattr(n, "attr", None) or getattr(n, "id", "") for n in ast.walk(tree))
    is_evaluated = isinstance(tree, ast.JoinedStr) or _UNEVALUATED_NAMES.isdisjoint(
        names
    )
    value = lowerer.lower(tree, env) if is_evaluated else None
    if value and value.type == STR and style != "repr":
        return value
    if value and value.type == types.NONE:
        return make_string("None")
    if value is None or not _is_formattable(value.type):
        return make_string(f"<{ast.unparse(tree)}>")
    if value.kind is OpKind.CONST and value.type in NUMBERS:
        return make_string(format(value.attr, "" if style == "repr" else style))
    if value.type in NUMBERS and _FLOAT_FORMAT.fullmatch(style):
        value = convert(value, types.FLOAT) or value
    if value.type.required.is_list:
        style = _infer_sequence_style(tree)
    elif value.type.required not in NUMBERS and style != "repr":
        style = ""
    return intern(OpKind.FORMAT, STR, (value, make_string(style)))


def _is_formattable(value_type: types.Type) -> bool:
    value_type = value_type.required
    element_type = value_type.inner if value_type.is_list else value_type
    return element_type in (*NUMBERS, STR, types.DTYPE, types.DEVICE)


def _infer_sequence_style(tree: ast.expr) -> str:
    """Return the Python class of the sequence `tree`, which the IR does not record."""
    match tree:
        case ast.Subscript(value):
            return _infer_sequence_style(value)
        case ast.Attribute(attr="shape") | ast.Call(ast.Attribute(attr="size")):
            return "torch.Size"
        case ast.Tuple() | ast.Call(ast.Name("tuple")):
            return "tuple"
    return "list"


def _concatenate(segments: list[Node]) -> Node:
    result, *rest = [s for s in segments if not s.is_const("")] or [make_string("")]
    for segment in rest:
        result = builder.make_node(OpKind.ADD, STR, result, segment)
    return result
