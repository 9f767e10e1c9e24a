"""Parses the C-like syntax of `args`, `output`, `forward` and bare calls.

The `text` parameter of each function provides the location of the `SpecError` that it
raises for invalid input.
"""

import ast
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.diagnostics import (
    Text,
    format_name_list,
    make_error,
    suggest_name,
)
from gradsmith.codegen.spec.model import Argument, Call, Signature, Value
from gradsmith.codegen.spec.types import Type

NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_TYPE_SUFFIXES = r"(?:\s*+(?:\?|\[\s*+\d*+\s*+\]))*+"
_ARGUMENT = re.compile(
    rf"({NAME})(?:\(\w+\))?({_TYPE_SUFFIXES})\s*+({NAME})\s*+(?:=\s*+(.+))?", re.DOTALL
)
_OUTPUT = re.compile(
    rf"({NAME})({_TYPE_SUFFIXES})\s*+(?:\(\s*+({NAME})(?:@\w++)?\s*+\)|({NAME}))?"
    r"\s*+(?:\{[^{}]*+\})?"
)
_FORWARD = re.compile(rf"({NAME})\s*+(\(.*\))\s*+->\s*+(.+)", re.DOTALL)
_CALL = re.compile(rf"\s*+({NAME})\s*+\((.*)\)\s*+", re.DOTALL)
_STRING = r"\"(?:[^\"\\]|\\.)*+\"|'(?:[^'\\]|\\.)*+'"
#: An unterminated string matches the rest of the text, which keeps scanning linear.
_SEPARATORS = re.compile(rf"{_STRING}|[\"'].*|[][(){{}},]", re.DOTALL)
_NUMBER_SUFFIX = re.compile(r"(?<=[\d.])(?:f|F|L{1,2}|[uU])\b")

MAX_NAME_LENGTH = 100
MAX_ARGUMENTS = 256
MAX_DEFAULT_LENGTH = 2000

_NAMED_VALUES: dict[str, Value] = {
    "true": True,
    "false": False,
    "inf": math.inf,
    "nan": math.nan,
    "INT64_MAX": 2**63 - 1,
    "INT_MAX": 2**31 - 1,
}
_ARITHMETIC: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.LShift: lambda value, bits: value << min(bits, 64),
}
_NESTING_ERRORS = (RecursionError, MemoryError)
_SYMBOL_ALIASES = {"cpuplace()": "cpu", "long": "int64", "float": "float32"}


def split_commas(text: str) -> Iterator[str]:
    """Split `text` at the commas that are outside brackets and strings."""
    depth = start = 0
    for match in _SEPARATORS.finditer(text):
        token = match.group()
        depth += (token in "([{") - (token in ")]}")
        if token == "," and depth == 0:
            yield text[start : match.start()].strip()
            start = match.end()
    if text[start:].strip():
        yield text[start:].strip()


def parse_inputs(text: Text, substring: str | None = None) -> tuple[Argument, ...]:
    """Parse the argument list in `substring`, or else in all of `text`."""
    body = (text.value if substring is None else substring).strip()
    if body.startswith("(") != body.endswith(")"):
        raise make_error(
            text.location,
            "the brackets of the argument list do not match",
            "write it as `(Tensor x, double eps = 1e-6)`",
        )
    arguments: list[Argument] = []
    keyword_only = False
    for declaration in _split_declarations(
        body[1:-1] if body.startswith("(") else body, text
    ):
        if declaration == "*":
            keyword_only = True
            continue
        match = _ARGUMENT.fullmatch(declaration)
        if not match:
            raise make_error(
                text.find(declaration),
                f"cannot parse the argument `{declaration[:80]}`",
                "write a type, a name and optionally a default, as in `double eps = 1e-6`",
            )
        base_name, suffixes, name, literal = match.groups()
        value_type = _parse_type(base_name, suffixes, text)
        has_default = literal is not None
        default = parse_value(literal, value_type, text) if has_default else None
        if has_default and default is None:
            value_type = types.make_optional(value_type)
        arguments.append(Argument(name, value_type, has_default, default, keyword_only))
    return _check_names(arguments, text)


def parse_outputs(text: Text, substring: str | None = None) -> tuple[Argument, ...]:
    """Parse the output list in `substring`, or else in all of `text`."""
    body = (text.value if substring is None else substring).strip()
    if body.startswith("(") and body.endswith(")"):
        body = body[1:-1]
    outputs: list[Argument] = []
    for declaration in _split_declarations(body, text) or [""]:
        match = _OUTPUT.fullmatch(declaration)
        if not match:
            raise make_error(
                text.find(declaration),
                f"cannot parse the output `{declaration[:80]}`",
                "write a type and a name, as in `Tensor(out), Tensor[](parts)`",
            )
        base_name, suffixes, name, bare_name = match.groups()
        value_type = _parse_type(base_name, suffixes, text)
        is_out_taken = bool(outputs) and outputs[0].name == "out"
        default_name = f"out_{len(outputs)}" if is_out_taken else "out"
        outputs.append(Argument(name or bare_name or default_name, value_type))
    return _check_names(outputs, text)


def parse_forward(text: Text) -> tuple[str, Signature]:
    """Parse `name(inputs) -> outputs` into the name and the signature."""
    match = _FORWARD.fullmatch(text.value.strip())
    if not match:
        raise make_error(
            text.location,
            "cannot parse the forward signature",
            "write it as `name(Tensor x) -> Tensor(out)`, or omit `forward`",
        )
    name, inputs, outputs = match.groups()
    return name, Signature(parse_inputs(text, inputs), parse_outputs(text, outputs))


def parse_call(text: Text) -> Call | None:
    """Parse `text` as a single call, or return None. The arguments may be C++."""
    match = _CALL.fullmatch(re.sub(r"#.*", "", text.value))
    if not match:
        return None
    depth = 0
    for separator in _SEPARATORS.finditer(match[2]):
        depth += (separator[0] == "(") - (separator[0] == ")")
        if depth < 0:
            return None
    arguments = tuple(itertools.islice(split_commas(match[2]), MAX_ARGUMENTS + 1))
    return Call(match[1], arguments, text) if len(arguments) <= MAX_ARGUMENTS else None


def _split_declarations(body: str, text: Text) -> list[str]:
    declarations = list(itertools.islice(split_commas(body), MAX_ARGUMENTS + 1))
    if len(declarations) > MAX_ARGUMENTS:
        message = f"there are more than {MAX_ARGUMENTS} arguments"
        raise make_error(
            text.location, message, "pass a list, such as `Tensor[] parts`"
        )
    return declarations


def _parse_type(base_name: str, suffixes: str, text: Text) -> Type:
    if base_name not in types.TYPES_BY_NAME:
        fallback = f"use one of {format_name_list(types.TYPES_BY_NAME)}"
        raise make_error(
            text.find(base_name),
            f"unknown type `{base_name}`",
            suggest_name(base_name, types.TYPES_BY_NAME, fallback),
        )
    value_type = types.TYPES_BY_NAME[base_name]
    modifiers = re.sub(r"[^?\[]", "", suffixes)
    if modifiers.count("[") + value_type.is_list > 1:
        raise make_error(
            text.find(base_name), "lists cannot be nested", "use a flat list"
        )
    for modifier in modifiers:
        value_type = (
            types.make_optional(value_type)
            if modifier == "?"
            else types.make_list(value_type)
        )
    return value_type


def _check_names(arguments: list[Argument], text: Text) -> tuple[Argument, ...]:
    seen_names: set[str] = set()
    for argument in arguments:
        if len(argument.name) > MAX_NAME_LENGTH:
            message = f"a name is longer than {MAX_NAME_LENGTH} characters"
            raise make_error(text.find(argument.name), message, "shorten it")
        if argument.name in seen_names:
            raise make_error(
                text.find(argument.name),
                f"`{argument.name}` is declared twice",
                "give each argument and output a unique name",
            )
        seen_names.add(argument.name)
    return tuple(arguments)


def parse_value(literal: str, value_type: Type, text: Text) -> Value:
    """Parse a C++ or Python constant of type `value_type`, without executing it."""
    try:
        if len(literal) > MAX_DEFAULT_LENGTH:
            raise ValueError(literal)
        return _parse_literal(literal.strip(), value_type.required)
    except (ValueError, SyntaxError, TypeError, ArithmeticError, *_NESTING_ERRORS):
        raise make_error(
            text.find(literal),
            f"`{literal[:80]}` is not a value of type {value_type}",
            'write a constant such as `1e-6`, `true`, `"mean"`, `[0, 1]` or `None`',
        ) from None


def _parse_literal(literal: str, value_type: Type) -> Value:
    """Raise `ValueError` if `literal` is not a constant of type `value_type`."""
    if literal in ("None", "null", "DataType::UNDEFINED"):
        return None
    if value_type in types.SYMBOLS:
        symbol = re.split(r"::|\.", literal)[-1].lower()
        symbol = _SYMBOL_ALIASES.get(symbol, symbol)
        if symbol in ("{}", "place()"):
            return None
        if symbol not in types.SYMBOLS[value_type]:
            raise ValueError(literal)
        return symbol
    is_quoted = re.fullmatch(_STRING, literal) is not None
    if value_type == types.STR:
        if is_quoted:
            return str(ast.literal_eval(literal))
        if not re.fullmatch(r"[\w:]+", literal):
            raise ValueError(literal)
        return literal.split("::")[-1]
    if is_quoted:
        return _parse_literal(literal[1:-1].strip(), value_type)
    if value_type.is_list:
        is_bracketed = literal[:1] + literal[-1:] in ("{}", "[]", "()")
        elements = split_commas(literal[1:-1]) if is_bracketed else [literal]
        values = tuple(
            _parse_literal(element, value_type.inner.required) for element in elements
        )
        if None in values and not value_type.inner.is_optional:
            raise ValueError(literal)
        return values
    number = _evaluate_constant(
        ast.parse(_NUMBER_SUFFIX.sub("", literal), mode="eval").body
    )
    if value_type == types.FLOAT and not isinstance(number, bool):
        return float(number)
    if isinstance(number, int) and not -(2**63) <= number < 2**63:
        raise ValueError(literal)
    if value_type == types.BOOL and number in (0, 1):
        return bool(number)
    if value_type == types.SCALAR or (
        value_type == types.INT and isinstance(number, int)
    ):
        return number if value_type == types.SCALAR else int(number)
    raise ValueError(literal)


def _evaluate_constant(node: ast.expr) -> int | float:
    value: object = None
    if isinstance(node, ast.Constant):
        value = node.value
    elif isinstance(node, ast.Name):
        value = _NAMED_VALUES.get(node.id)
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        value = -_evaluate_constant(node.operand)
    elif isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        value = _ARITHMETIC[type(node.op)](
            _evaluate_constant(node.left), _evaluate_constant(node.right)
        )
    if not isinstance(value, int | float):
        raise ValueError(value)
    return value
