"""Implicit type conversions, and the common type of several values."""

from collections.abc import Sequence

from gradsmith.codegen.formula.ir import builder, integer_powers
from gradsmith.codegen.formula.ir.node import Node, intern, make_variable
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.formula.ir.precision import find_dtype_sources
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import FLOAT, INT, NEVER, NUMBERS, SCALAR, Type

_NUMBER_CONVERSIONS = {
    INT: OpKind.TO_INT,
    FLOAT: OpKind.TO_FLOAT,
    SCALAR: OpKind.TO_SCALAR,
}


def convert(node: Node, target: Type) -> Node | None:
    """Return `node` converted to `target`, or None if there is no implicit conversion."""
    source = node.type
    if source == target:
        return node
    if node.kind is OpKind.FAIL:
        return builder.make_fail(node.attr, target)
    if node.kind is OpKind.IF and not (source in NUMBERS and target in NUMBERS):
        then, otherwise = (convert(branch, target) for branch in node.args[1:])
        return then and otherwise and builder.make_if(node.args[0], then, otherwise)
    if target.is_optional:
        if source == types.NONE:
            return builder.make_const(None, target)
        value = convert(builder.unwrap(node), target.inner)
        return value and builder.make_optional_if(builder.make_is_present(node), value)
    if source == FLOAT and target in (INT, SCALAR) and integer_powers.is_integral(node):
        if target == SCALAR:
            return integer_powers.convert_to_scalar(node)
        return builder.make_node(OpKind.TO_INT, INT, node)
    if source in NUMBERS and target in NUMBERS:
        widens = NUMBERS.index(source) < NUMBERS.index(target)
        if widens or (source, target) == (SCALAR, FLOAT):
            return builder.make_node(_NUMBER_CONVERSIONS[target], target, node)
    if source.is_list and target.is_list:
        if node.kind is OpKind.LIST and target.inner == INT and source.inner == FLOAT:
            node = _restore_integers(node)
        if node.kind is OpKind.LIST:
            return _convert_elements(node, target, [target.inner] * len(node.args))
        if source.inner.contains_tensors and target.inner == types.make_optional(
            source.inner
        ):
            return intern(OpKind.IDENTITY, target, (node,))
        element = make_variable(source.inner)
        body = convert(element, target.inner)
        return body and builder.make_map([element], body, [node])
    if (
        node.kind is OpKind.TUPLE
        and target.kind == "tuple"
        and len(node.args) == len(target.element_types)
    ):
        return _convert_elements(node, target, list(target.element_types))
    return None


def _restore_integers(floats: Node) -> Node:
    """Undo the conversion of the int constants beside an integer power: `(2**level, 0)`."""
    if not any(map(integer_powers.is_integral, floats.args)):
        return floats
    elements = (
        (
            builder.make_int(int(arg.attr))
            if arg.kind is OpKind.CONST and float(arg.attr).is_integer()
            else arg
        )
        for arg in floats.args
    )
    return intern(OpKind.LIST, floats.type, (*elements,))


def _convert_elements(
    node: Node, target: Type, element_types: list[Type]
) -> Node | None:
    converted = [
        convert(arg, element_type)
        for arg, element_type in zip(node.args, element_types, strict=True)
    ]
    if None in converted:
        return None
    return intern(node.kind, target, tuple(filter(None, converted)))


def find_common_type(first: Type, second: Type) -> Type | None:
    """Return the narrowest type to which both types convert, or None."""
    if first == second or second == NEVER:
        return first
    if first == NEVER:
        return second
    if first.is_optional or second.is_optional:
        inner = find_common_type(first.required, second.required)
        return inner and types.make_optional(inner)
    if first in NUMBERS and second in NUMBERS:
        return max(first, second, key=NUMBERS.index)
    if first.is_list and second.is_list:
        inner = find_common_type(first.inner, second.inner)
        return inner and types.make_list(inner)
    return None


def make_scalar_tensor(
    number: Node, references: Sequence[Node], is_exact: bool = False
) -> Node:
    """Return `number` as a 0-d tensor that does not change the dtype of `references`.

    Unless `is_exact`, it reads the inputs of `references`, so it does not compute them.
    """
    sources = references if is_exact else find_dtype_sources(references)
    scalar = convert(number, SCALAR) or number
    return intern(OpKind.TO_TENSOR, types.TENSOR, (scalar, *sources))


def unify(*nodes: Node) -> list[Node] | None:
    """Return `nodes` converted to their common type, or None if they have none.

    Beside a tensor, a number becomes a 0-d tensor.
    """
    tensors = [node for node in nodes if node.type == types.TENSOR]
    if tensors:
        nodes = tuple(
            make_scalar_tensor(node, tensors) if node.type in NUMBERS else node
            for node in nodes
        )
    common: Type | None = NEVER
    for node in nodes:
        common = common and find_common_type(common, node.type)
    converted = [common and convert(node, common) for node in nodes]
    return None if None in converted else list(filter(None, converted))
