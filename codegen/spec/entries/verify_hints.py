"""Parses the `verify` key, which constrains an op's test inputs."""

import re

from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.diagnostics import (
    Text,
    format_name_list,
    make_error,
    suggest_choice,
)
from gradsmith.codegen.spec.keys import ATTRIBUTE_HINTS, TENSOR_HINTS
from gradsmith.codegen.spec.model import Argument, InputHint, Signature
from gradsmith.codegen.spec.signature_parser import NAME, parse_value
from gradsmith.codegen.spec.yaml_tree import (
    Fields,
    MappingNode,
    SequenceNode,
    YamlNode,
    get_items,
)

_MATRIX_KINDS = ("positive_definite", "lower_triangular")
_SYNTAX_FIX = "write it as `verify: {x: {shape: [rows, 8], range: [0.1, 2]}}`"


def parse_hints(node: YamlNode, signature: Signature) -> tuple[InputHint, ...]:
    """Parse the hints for the inputs of `signature`. Raise `SpecError` if invalid."""
    arguments = {argument.name: argument for argument in signature.inputs}
    hints = []
    for name, (key, value) in _require_mapping(node).items():
        if name not in arguments:
            fix = suggest_choice(name, arguments)
            raise make_error(key.location, f"the op has no argument `{name}`", fix)
        hints.append(_parse_hint(arguments[name], value))
    return tuple(hints)


def _parse_hint(argument: Argument, node: YamlNode) -> InputHint:
    items_by_key = {}
    valid_keys = TENSOR_HINTS if argument.type.contains_tensors else ATTRIBUTE_HINTS
    for name, (key, value) in _require_mapping(node).items():
        if name not in valid_keys:
            fix = f"`{argument.name}` takes {format_name_list(valid_keys)}"
            raise make_error(key.location, f"unknown key `{name}`", fix)
        items_by_key[name] = [_flatten_to_text(item) for item in get_items(value)]
    dtype = bounds = shape = matrix = None
    for item in items_by_key.get("dtype", ()):
        dtype = str(parse_value(item.value, types.DTYPE, item))
    if "shape" in items_by_key:
        shape = tuple(map(_parse_size, items_by_key["shape"]))
    if "range" in items_by_key:
        if len(items_by_key["range"]) != 2:
            raise make_error(node.location, "`range` must have two bounds", _SYNTAX_FIX)
        lower, upper = map(_parse_bound, items_by_key["range"])
        bounds = (lower, upper)
    values = tuple(
        parse_value(item.value, argument.type, item)
        for item in items_by_key.get("values", ())
    )
    for item in items_by_key.get("matrix", ()):
        if (matrix := item.value) not in _MATRIX_KINDS:
            fix = f"choose from {format_name_list(_MATRIX_KINDS)}"
            raise make_error(item.location, f"unknown matrix kind `{matrix}`", fix)
    return InputHint(argument.name, shape, dtype, bounds, values, matrix)


def _require_mapping(node: YamlNode) -> Fields:
    if not isinstance(node, MappingNode):
        raise make_error(node.location, "expected a mapping", _SYNTAX_FIX)
    return node.fields


def _flatten_to_text(node: YamlNode) -> Text:
    """Return a scalar unchanged, and a sequence as the text of a list literal."""
    if isinstance(node, MappingNode):
        raise make_error(node.location, "expected a value, got a mapping", _SYNTAX_FIX)
    if isinstance(node, SequenceNode):
        elements = ", ".join(_flatten_to_text(item).value for item in node.items)
        return Text(f"[{elements}]", node.location)
    return node


def _parse_size(text: Text) -> int | str:
    if re.fullmatch(rf"{NAME}|\.\.\.", text.value):
        return text.value
    if not re.fullmatch(r"[0-9]{1,4}", text.value):
        fix = "write an integer below 10000, a dimension name, or `...`"
        raise make_error(text.location, f"`{text.value}` is not a size", fix)
    return int(text.value)


def _parse_bound(text: Text) -> float | str:
    if re.fullmatch(NAME, text.value):
        return text.value
    bound = parse_value(text.value, types.FLOAT, text)
    assert isinstance(bound, float)
    return bound
