"""Parses the value of one key. Each parser raises `SpecError` for an invalid value."""

import re
from collections.abc import Collection

from gradsmith.codegen.spec import keys
from gradsmith.codegen.spec.diagnostics import (
    Location,
    Text,
    format_name_list,
    make_error,
    suggest_name,
)
from gradsmith.codegen.spec.model import Kernel
from gradsmith.codegen.spec.signature_parser import MAX_NAME_LENGTH, NAME, split_commas
from gradsmith.codegen.spec.yaml_tree import (
    MappingNode,
    SequenceNode,
    YamlNode,
    get_items,
)

_TORCH_KERNEL = re.compile(
    rf"(?:torch\.ops\.)?({NAME})(?:\.|::)({NAME})(?:\.({NAME}))?", re.ASCII
)
_PADDLE_KERNEL = re.compile(rf"{NAME}(?=\s*(?:$|[,{{]))")


def parse_text(node: YamlNode) -> Text:
    if not isinstance(node, Text):
        fix = "write a string, in quotes if it starts with `[` or `{`"
        raise make_error(node.location, "expected text", fix)
    return node


def parse_list(node: YamlNode) -> list[str]:
    """Parse a YAML sequence, or the comma-separated string that Paddle uses."""
    if isinstance(node, SequenceNode):
        return [parse_text(item).value for item in node.items]
    return list(split_commas(parse_text(node).value))


def locate_element(element: str, node: YamlNode) -> Location:
    """Return the location of an element of `parse_list(node)`."""
    for item in get_items(node):
        if isinstance(item, Text) and (item is node or item.value == element):
            return item.find(element)
    return node.location


def join_list(node: YamlNode) -> Text:
    """Return a sequence as a comma-separated string, and a string unchanged."""
    if isinstance(node, SequenceNode):
        joined = ", ".join(parse_list(node)) or "()"
        return Text(joined, node.location, len(node.items) + 1)
    return parse_text(node)


def parse_choice(node: YamlNode, choices: Collection[str]) -> str:
    """Return the value in lowercase, which must be one of `choices`."""
    value = parse_text(node).value.lower()
    if value not in choices:
        fix = suggest_name(value, choices, f"write one of {format_name_list(choices)}")
        raise make_error(node.location, f"`{value[:80]}` is not allowed here", fix)
    return value


def parse_bool(node: YamlNode) -> bool:
    value = parse_choice(node, (*keys.TRUE_LITERALS, *keys.FALSE_LITERALS))
    return value in keys.TRUE_LITERALS


def parse_order(node: YamlNode) -> int:
    value = parse_text(node).value
    if not re.fullmatch(r"[1-9]", value):
        raise make_error(node.location, "expected an order from 1 to 9", "write `1`")
    return int(value)


def parse_identifier(node: YamlNode) -> Text:
    text = parse_text(node)
    if len(text.value) > MAX_NAME_LENGTH or not re.fullmatch(NAME, text.value):
        fix = f"use up to {MAX_NAME_LENGTH} ASCII letters, digits and `_`"
        raise make_error(node.location, f"`{text.value[:80]}` is not a name", fix)
    return text


def parse_traits(node: YamlNode) -> frozenset[str]:
    """Parse `traits`, ignoring Paddle's, which are qualified C++ class names."""
    return frozenset(
        parse_choice(Text(trait, locate_element(trait, node)), keys.TRAITS)
        for trait in parse_list(node)
        if "::" not in trait
    )


def parse_kernel(node: YamlNode) -> Kernel:
    """Parse `kernel`: a kernel name, or a mapping with `func` or `python`."""
    if isinstance(node, MappingNode):
        if "python" in node.fields:
            return _parse_python_kernel(node)
        if "func" not in node.fields:
            raise make_error(
                node.location,
                "the kernel has no `func`",
                "add `func: NAME` or `python: package.module:function`",
            )
        node = node.fields["func"][1]
    func = join_list(node).value.strip()
    if match := _TORCH_KERNEL.fullmatch(func):
        namespace, name, overload = match.groups("")
        return Kernel(namespace, name, "" if overload == "default" else overload)
    if match := _PADDLE_KERNEL.match(func):
        return Kernel("", match.group())
    fix = "write `namespace.op` or `namespace.op.overload`"
    raise make_error(node.location, f"cannot parse the kernel name `{func[:80]}`", fix)


def _parse_python_kernel(node: MappingNode) -> Kernel:
    if "func" in node.fields:
        message = "the kernel has both `func` and `python`"
        raise make_error(node.fields["func"][0].location, message, "remove one of them")
    text = parse_text(node.fields["python"][1])
    reference = text.value.strip()
    if not re.fullmatch(keys.PYTHON_FUNCTION_PATTERN, reference):
        message = f"cannot parse the function name {reference[:80]!r}"
        raise make_error(text.location, message, "write `package.module:function`")
    return Kernel("python", "python_kernel", python_function=reference)
