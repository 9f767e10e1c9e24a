"""The templates of the variables that a loop carries from step to step.

A template is a loop variable, or a tuple or a list of constant length of templates. Its
variables become the states of the loop.
"""

from collections.abc import Sequence

from gradsmith.codegen.formula.frontend import containers
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.conversions import (
    convert,
    find_common_type,
    make_scalar_tensor,
)
from gradsmith.codegen.formula.ir.node import Node, intern, make_variable
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import NUMBERS, TENSOR, TENSORS, Type


def get_fields(value: Node) -> Sequence[Node] | None:
    """Return the elements of a tuple, or of a list whose length is a positive constant."""
    if value.kind in (OpKind.TUPLE, OpKind.LIST):
        return value.args or None
    if value.type.kind == "tuple":
        return containers.get_elements(value)
    if value.kind is not OpKind.IF:
        return None
    then, otherwise = map(get_fields, value.args[1:])
    if then is None or otherwise is None or len(then) != len(otherwise):
        return None
    pairs = zip(then, otherwise, strict=True)
    return [builder.make_if(value.args[0], *pair) for pair in pairs]


def _replace_fields(value: Node, fields: Sequence[Node]) -> Node:
    if containers.is_dict(value):
        return containers.make_tuple(fields, value.attr)
    is_uniform = len({field.type for field in fields}) == 1
    return (containers.make_sequence if is_uniform else containers.make_tuple)(fields)


def can_carry(value_type: Type) -> bool:
    """Return whether values of `value_type` exist at run time."""
    return value_type.kind != "function" and all(
        map(can_carry, value_type.element_types)
    )


def make_template(value: Node) -> Node:
    """Return the template of `value`. None stays a constant until its type is known."""
    if fields := get_fields(value):
        return _replace_fields(value, [*map(make_template, fields)])
    return value if value.type == types.NONE else make_variable(value.type)


def fill_template(template: Node, values: dict[Node, Node]) -> Node:
    if fields := get_fields(template):
        return _replace_fields(template, [fill_template(f, values) for f in fields])
    return values.get(template, template)


def _join_types(first: Type, second: Type) -> Type | None:
    """Return the common type, in which a number beside a tensor becomes a tensor."""
    if first.is_list and second.is_list:
        inner = _join_types(first.inner, second.inner)
        return inner and types.make_list(inner)
    if {first, second} <= {TENSOR, *NUMBERS} and TENSOR in (first, second):
        return TENSOR
    return find_common_type(first, second)


def widen_template(template: Node, value: Node) -> Node | None:
    """Return a template that also holds `value`, which is `template` if that does."""
    fields, value_fields = get_fields(template), get_fields(value)
    if fields and value_fields and len(fields) == len(value_fields):
        widened = [*map(widen_template, fields, value_fields)]
        if None in widened:
            return None
        return _replace_fields(template, [*filter(None, widened)])
    if template.type == types.NONE and value_fields and value.type.kind == "tuple":
        return None
    common_type = _join_types(template.type, value.type)
    if common_type is None:
        return None
    is_unchanged = common_type == template.type and not fields
    return template if is_unchanged else make_variable(common_type)


def assume_tensors(template: Node, includes_numbers: bool) -> Node:
    """Return `template` with tensors for its unknown types, and maybe for its numbers."""
    if fields := get_fields(template):
        return _replace_fields(
            template, [assume_tensors(field, includes_numbers) for field in fields]
        )
    assumed_types = {
        types.NONE: types.make_optional(TENSOR),
        types.make_list(types.NEVER): TENSORS,
    }
    if includes_numbers:
        assumed_types |= dict.fromkeys(NUMBERS, TENSOR)
    assumed_type = assumed_types.get(template.type)
    return make_variable(assumed_type) if assumed_type else template


def match_template(template: Node, value: Node | None) -> dict[Node, Node | None]:
    """Map each variable of `template` to its element of `value`. None is undefined."""
    fields = get_fields(template)
    if fields is None:
        return {template: value} if template.kind is OpKind.VARIABLE else {}
    value_fields: Sequence[Node | None] | None = get_fields(value) if value else None
    value_fields = value_fields or [None] * len(fields)
    return {
        variable: element
        for field, value_field in zip(fields, value_fields, strict=True)
        for variable, element in match_template(field, value_field).items()
    }


def convert_state(
    value: Node, state_type: Type, references: Sequence[Node]
) -> Node | None:
    """Convert `value` to `state_type`. A number gets the dtype of `references`."""
    if value.type in NUMBERS and state_type.required == TENSOR:
        return convert(make_scalar_tensor(value, references), state_type)
    if value.kind in (OpKind.LIST, OpKind.TUPLE) and state_type.is_list:
        elements = [convert_state(e, state_type.inner, references) for e in value.args]
        if None not in elements:
            return intern(OpKind.LIST, state_type, (*filter(None, elements),))
    return convert(value, state_type)
