"""Lowers tuples, lists and dicts, unpacking, and `torch.tensor`.

A sequence whose elements have one type is a list. Any other sequence, and a dict, is a
`TUPLE` node, which exists only at generation time.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from gradsmith.codegen.formula.frontend import builtins
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.conversions import unify
from gradsmith.codegen.formula.ir.node import Node, intern
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import INT, NUMBERS, TENSOR

#: The type of a function value. It exists only at generation time.
FUNCTION = types.Type("function")
#: The attribute of a `TUPLE` that is a `slice` object.
SLICE_FIELDS = ("start", "stop", "step")


@dataclass(frozen=True)
class Keys:
    """The attribute of a `TUPLE` that is a dict."""

    nodes: tuple[Node, ...]


def make_tuple(elements: Sequence[Node], keys: Keys | None = None) -> Node:
    """Return the tuple of `elements`, or the dict that maps `keys` to them."""
    tuple_type = types.make_tuple(*(element.type for element in elements))
    return intern(OpKind.TUPLE, tuple_type, tuple(elements), keys)


def make_sequence(elements: Sequence[Node]) -> Node:
    """Return a list of `elements` if they have a common type, and otherwise a tuple."""
    is_flat = not any(
        element.type.required.element_types or element.type == FUNCTION
        for element in elements
    )
    unified = unify(*elements) if is_flat else None
    if unified is None:
        return make_tuple(elements)
    element_type = unified[0].type if unified else types.NEVER
    return intern(OpKind.LIST, types.make_list(element_type), tuple(unified))


def is_dict(node: Node) -> bool:
    return node.kind is OpKind.TUPLE and isinstance(node.attr, Keys)


def get_elements(node: Node) -> list[Node] | None:
    """Return the elements of a sequence of constant length, and otherwise None."""
    if is_dict(node):
        return list(node.attr.nodes)
    if node.type.kind == "tuple":
        count = len(node.type.element_types)
        return [builder.make_item(node, index) for index in range(count)]
    if node.kind is OpKind.CONST and node.type == types.STR:
        return [builder.make_const(character, types.STR) for character in node.attr]
    if node.kind is OpKind.IF and node.type.is_list and node.type.inner.is_optional:
        return _merge_elements(*node.args)
    if node.kind is not OpKind.LIST:
        return None
    # A None beside an element does not make that element optional.
    return [arg.args[0] if arg.kind is OpKind.SOME else arg for arg in node.args]


def _merge_elements(condition: Node, *branches: Node) -> list[Node] | None:
    """Return the elements of a conditional whose `branches` have one constant length."""
    then, otherwise = map(get_elements, branches)
    if then is None or otherwise is None or len(then) != len(otherwise):
        return None
    pairs = filter(None, map(unify, then, otherwise))
    return [builder.make_if(condition, *pair) for pair in pairs]


def get_result_names(results: Node) -> tuple[str, ...]:
    """Return the output names of the call whose tuple of results is `results`."""
    if results.kind is OpKind.CALL:
        return tuple(output.name for output in results.attr.signature.outputs)
    if results.kind is OpKind.IF:
        then, otherwise = map(get_result_names, results.args[1:])
        return then if then == otherwise else ()
    return results.attr if isinstance(results.attr, tuple) else ()


def lower_display(
    lowerer: ExpressionLowerer, tree: ast.List | ast.Tuple, env: Environment
) -> Node:
    """Lower `[a, *b]` or `(a, *b)`."""
    elements = lower_elements(lowerer, tree, tree.elts, env)
    if isinstance(elements, Node):
        return elements
    sequence, literals = make_sequence(elements), lowerer.context.literal_elements
    # `(2, 0.5)` and `(2.0, 0.5)` are one node, which then keeps its converted elements.
    if literals.setdefault(sequence, elements) != elements:
        literals[sequence] = []
    return sequence


def get_literal_elements(lowerer: ExpressionLowerer, node: Node) -> list[Node] | None:
    """Like `get_elements`, but with the types in which the formula wrote the elements."""
    return [*lowerer.context.literal_elements.get(node, ())] or get_elements(node)


def lower_elements(
    lowerer: ExpressionLowerer,
    tree: ast.expr,
    items: Sequence[ast.expr],
    env: Environment,
) -> list[Node] | Node:
    """Return the values of `items`, or one list if a starred length is not constant."""
    segments: list[list[Node] | Node] = []
    for item in items:
        if isinstance(item, ast.Starred):
            value = lowerer.lower(item.value, env)
            if value.type == TENSOR:
                value = lowerer.call_aten(item, "unbind", value)
            elements = get_elements(value)
            segments.append(value if elements is None else elements)
        else:
            segments.append([lowerer.lower(item, env)])
    constant_segments = [segment for segment in segments if isinstance(segment, list)]
    if len(constant_segments) == len(segments):
        return [element for segment in constant_segments for element in segment]
    return concatenate(lowerer, tree, segments)


def concatenate(
    lowerer: ExpressionLowerer, tree: ast.expr, segments: Sequence[list[Node] | Node]
) -> Node:
    """Return one list of all `segments`, each of which is a list node or its elements."""
    result = make_sequence([])
    for segment in segments:
        operand = segment if isinstance(segment, Node) else make_sequence(segment)
        concatenated = builtins.lower_arithmetic(OpKind.ADD, result, operand)
        if concatenated is None:
            raise lowerer.make_type_error(
                tree, "needs elements of one type", result, operand
            )
        result = concatenated
    return result


def lower_dict(lowerer: ExpressionLowerer, tree: ast.Dict, env: Environment) -> Node:
    entries = {}
    for key, value in zip(tree.keys, tree.values, strict=True):
        key_node = lowerer.lower(key, env) if key else None
        if key_node is None or key_node.kind is not OpKind.CONST:
            message = "the keys of a dict must be constants"
            raise lowerer.make_error(key or value, message, "write each key out")
        entries[key_node] = lowerer.lower(value, env)
    return make_tuple(list(entries.values()), Keys(tuple(entries)))


def call_dict_method(mapping: Node, name: str, args: Sequence[Node]) -> Node | None:
    """Call the method `name` of the dict `mapping`. Return None if it is not supported."""
    entries = dict(zip(mapping.attr.nodes, mapping.args, strict=True))
    match name, args:
        case "keys", []:
            return make_tuple(list(entries))
        case "values", []:
            return make_tuple(list(entries.values()))
        case "items", []:
            return make_tuple([make_tuple(item) for item in entries.items()])
        case "get", [key, *default] if key.kind is OpKind.CONST and not default[1:]:
            return entries.get(key, *default or [builder.make_const(None, types.NEVER)])
    return None


def unpack(
    lowerer: ExpressionLowerer, target: ast.Tuple | ast.List, value: Node
) -> list[tuple[ast.expr, Node]]:
    """Return each target of `a, *b, c = value` with its value."""
    targets = [t.value if isinstance(t, ast.Starred) else t for t in target.elts]
    stars = [i for i, t in enumerate(target.elts) if isinstance(t, ast.Starred)]
    count = len(targets) - len(stars)
    if value.type == TENSOR:
        value = lowerer.call_aten(target, "unbind", value)
    elements = get_literal_elements(lowerer, value)
    is_list = value.type.is_list and value.type.inner.required != types.NEVER
    if elements is None:
        is_valid = is_list
    else:
        is_valid = len(elements) >= count if stars else len(elements) == count
    if not is_valid or stars[1:]:
        raise lowerer.make_type_error(target, f"needs {count} values", value)
    if elements is not None:
        if stars:
            stop = stars[0] + len(elements) - count
            elements[stars[0] : stop] = [make_sequence(elements[stars[0] : stop])]
    elif stars:
        elements = _unpack_starred(value, stars[0], count - stars[0])
    else:
        elements = extract_elements(value, count)
    return list(zip(targets, elements, strict=True))


def extract_elements(sequence: Node, count: int) -> list[Node]:
    """Return the elements of the list `sequence`. A length that is not constant is
    checked against `count` at run time.
    """
    if sequence.kind is OpKind.LIST:
        return list(sequence.args)
    checked = builder.make_node(
        OpKind.CHECK_LENGTH, sequence.type, sequence, builder.make_int(count)
    )
    return [_get_element(checked, index) for index in range(count)]


def _get_element(sequence: Node, index: int) -> Node:
    return builder.make_index(sequence, builder.make_int(index))


def _unpack_starred(sequence: Node, head_count: int, tail_count: int) -> list[Node]:
    """Return the first `head_count` elements, the middle list, and the last elements."""

    def make_slice(source: Node, start: int | None, stop: int | None) -> Node:
        bounds = (
            builder.make_const(n, types.make_optional(INT)) for n in (start, stop)
        )
        return builder.make_node(
            OpKind.SLICE, source.type, source, *bounds, builder.make_int(1)
        )

    # Indexing `rest` raises if the head and the tail would overlap.
    rest = make_slice(sequence, head_count, None) if head_count else sequence
    return [
        *(_get_element(sequence, index) for index in range(head_count)),
        make_slice(rest, None, -tail_count) if tail_count else rest,
        *(_get_element(rest, index) for index in range(-tail_count, 0)),
    ]


def make_tensor(
    lowerer: ExpressionLowerer, tree: ast.AST, data: Node, **options: Node
) -> Node:
    """Return `torch.tensor(data)` for a number or a nested sequence of numbers.

    `options` holds `dtype` and `device`.
    """
    context = lowerer.context
    shape, values = _flatten(lowerer, tree, data)
    if values.type == TENSOR or values.type == types.TENSORS:
        fix = "use `torch.stack`, or `detach` to copy a tensor"
        raise lowerer.make_error(tree, "`torch.tensor` needs numbers", fix)
    if not values.type.is_list or values.type.inner not in NUMBERS:
        raise lowerer.make_type_error(tree, "needs numbers", data)
    if shape == ():
        return context.call_aten("full", make_sequence([]), values.args[0], **options)
    size = builder.make_const((1,), types.INTS)
    tensors = builder.map_lists(
        lambda value: context.call_aten("full", size, value, **options), values
    )
    result = context.call_aten("cat", tensors)
    if len(shape) == 1:
        return result
    return context.call_aten("reshape", result, builder.make_const(shape, types.INTS))


def _flatten(
    lowerer: ExpressionLowerer, tree: ast.AST, data: Node
) -> tuple[tuple[int, ...], Node]:
    """Return the shape of the nested sequence `data`, and the list of its leaves."""
    if data.type.is_list:
        return (len(data.args) if data.kind is OpKind.LIST else -1,), data
    rows = get_elements(data)
    if not rows or data.type == types.STR:
        return (), make_sequence([data])
    shapes, leaves = zip(*(_flatten(lowerer, tree, row) for row in rows), strict=True)
    if len(set(shapes)) != 1 or -1 in shapes[0] or shapes[0] == ():
        fix = "give each row the same constant length, or use `torch.stack`"
        raise lowerer.make_error(tree, "these rows do not form a tensor", fix)
    return (len(rows), *shapes[0]), make_sequence(
        [leaf for row in leaves for leaf in row.args]
    )
