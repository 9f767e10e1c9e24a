"""Node constructors. Each applies the registered fold functions to its result."""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

from gradsmith.codegen.formula.ir.node import Node, intern, make_variable, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.model import Value
from gradsmith.codegen.spec.types import BOOL, INT, NEVER, TENSOR, Type

#: Takes the result type, the attribute and the operands. Returns a simpler node or None.
type FoldFunction = Callable[..., Node | None]

#: `fold`, `list_fold` and `shape_inference` fill these tables on import.
FOLD_FUNCTIONS: dict[OpKind, FoldFunction] = {}
CONSTANT_EVALUATORS: dict[OpKind, Callable[..., Any]] = {}


@cache
def _make_none(type: Type) -> Node:
    return intern(OpKind.CONST, types.make_optional(type), ())


def make_const(value: Value, type: Type) -> Node:
    """Return the constant `value`.

    A tuple becomes a list, and None an absent optional.
    """
    if value is None:
        return _make_none(type)
    if type.is_optional:
        return make_some(make_const(value, type.inner))
    if isinstance(value, tuple):
        return intern(
            OpKind.LIST,
            type,
            tuple(make_const(element, type.inner) for element in value),
        )
    return intern(OpKind.CONST, type, (), value)


TRUE, FALSE = make_const(True, BOOL), make_const(False, BOOL)
NO_TENSOR = make_const(None, TENSOR)
#: The attribute of a `WIDEN` that the formula calls itself. `.dtype` then returns the
#: wide dtype.
EXPLICIT_WIDEN = "written"


@lru_cache(maxsize=256, typed=True)
def make_int(value: int) -> Node:
    return make_const(value, INT)


def is_none_const(node: Node) -> bool:
    return node.attr is None and node.kind is OpKind.CONST


def try_fold(
    kind: OpKind, type: Type, args: tuple[Node, ...], attr: Any
) -> Node | None:
    """Return a simpler equivalent of the node with these fields, or None."""
    if kind in CONSTANT_EVALUATORS and all(arg.kind is OpKind.CONST for arg in args):
        try:
            value = CONSTANT_EVALUATORS[kind](*(arg.attr for arg in args))
            if not isinstance(value, int) or -(2**63) <= value < 2**63:
                return make_const(value, type)
        except (ArithmeticError, ValueError):
            pass  # The node may be in a branch that never runs.
    fold = FOLD_FUNCTIONS.get(kind)
    return fold(type, attr, *args) if fold else None


def make_node(kind: OpKind, type: Type, *args: Node, attr: Any = None) -> Node:
    """Return the folded node if there is one, and otherwise the interned node."""
    return try_fold(kind, type, args, attr) or intern(kind, type, args, attr)


# Folding recurses into both branches, which would take exponential time without a cache.
@lru_cache(maxsize=16384)
def make_if(condition: Node, then: Node, otherwise: Node) -> Node:
    return make_node(OpKind.IF, then.type, condition, then, otherwise)


def make_and(first: Node, second: Node) -> Node:
    return make_if(first, second, FALSE)


def make_or(first: Node, second: Node) -> Node:
    return make_if(first, TRUE, second)


@lru_cache(maxsize=4096)
def make_not(condition: Node) -> Node:
    return make_node(OpKind.NOT, BOOL, condition)


@lru_cache(maxsize=4096)
def make_some(node: Node) -> Node:
    """Wrap `node` as an optional value, unless it is one."""
    return (
        node
        if node.type.is_optional
        else make_node(OpKind.SOME, types.make_optional(node.type), node)
    )


def unwrap(node: Node) -> Node:
    """Return the value of `node`, which must be present if it is optional."""
    return (
        make_node(OpKind.UNWRAP, node.type.inner, node)
        if node.type.is_optional
        else node
    )


def make_is_none(node: Node) -> Node:
    return make_node(OpKind.IS_NONE, BOOL, node) if node.type.is_optional else FALSE


@lru_cache(maxsize=4096)
def make_is_present(node: Node) -> Node:
    return make_not(make_is_none(node))


def make_optional_if(condition: Node, node: Node) -> Node:
    """Return `node` where `condition` holds, and None elsewhere."""
    return make_if(condition, make_some(node), make_const(None, node.type))


def map_optional(node: Node, function: Callable[[Node], Node]) -> Node:
    """Apply `function` to the value of `node`, and propagate None."""
    if not node.type.is_optional:
        return function(node)
    return make_optional_if(make_is_present(node), function(unwrap(node)))


def make_item(node: Node, index: int) -> Node:
    """Return element `index` of the tuple `node`."""
    return make_node(OpKind.ITEM, node.type.element_types[index], node, attr=index)


def make_index(node: Node, index: Node) -> Node:
    """Return element `index` of the list `node`."""
    return make_node(OpKind.INDEX, node.type.inner, node, index)


def make_length(node: Node) -> Node:
    return make_node(OpKind.LEN, INT, node)


def make_indices(node: Node) -> Node:
    """Return `range(len(node))`."""
    return make_node(
        OpKind.RANGE, types.INTS, make_int(0), make_length(node), make_int(1)
    )


def make_map(variables: Sequence[Node], body: Node, lists: Sequence[Node]) -> Node:
    """Return the list of `body`, with `variables` bound to the elements of `lists`."""
    return make_node(
        OpKind.MAP, types.make_list(body.type), body, *lists, attr=tuple(variables)
    )


def map_lists(function: Callable[..., Node], *lists: Node) -> Node:
    """Return the list of `function` applied to the zipped elements of `lists`."""
    variables = [make_variable(node.type.inner) for node in lists]
    return make_map(variables, function(*variables), lists)


def map_tensors(node: Node, function: Callable[[Node], Node]) -> Node:
    """Apply `function` to every tensor in `node`, through lists and optionals."""
    if not node.type.contains_tensors:
        return node
    if node.type.is_optional:
        return map_optional(node, lambda value: map_tensors(value, function))
    if node.type.is_list:
        return map_lists(lambda element: map_tensors(element, function), node)
    return function(node)


def rewrite(
    roots: Iterable[Node],
    replace: Callable[[Node, Node], Node | None],
    names: dict[Node, str],
    finished: Container[Node] = (),
    get_dependencies: Callable[[Node], Sequence[Node]] = attrgetter("args"),
) -> list[Node]:
    """Rebuild the graph of `roots` bottom-up, and return the new roots.

    `replace(original, rebuilt)` returns a replacement node or None. Replacements
    inherit entries in `names`. Nodes in `finished` are not visited. `get_dependencies`
    returns the operands of a node, and may append an attribute that is a node.
    """
    roots = list(roots)
    replacements: dict[Node, Node] = {}
    for node in walk(roots, lambda n: () if n in finished else get_dependencies(n)):
        if node in finished:
            continue
        new, dependencies = node, get_dependencies(node)
        if not replacements.keys().isdisjoint(dependencies):
            args = [replacements.get(arg, arg) for arg in dependencies]
            attr = args.pop() if len(args) > len(node.args) else node.attr
            new = make_node(node.kind, node.type, *args, attr=attr)
        new = replace(node, new) or new
        if new is not node:
            replacements[node] = new
            if node in names:
                names.setdefault(new, names[node])
    return [replacements.get(root, root) for root in roots]


def find_sole_tensor_operand(node: Node) -> Node | None:
    """Return the tensor operand of a pointwise call that has exactly one, or None."""
    if (
        node.kind is not OpKind.CALL
        or "pointwise" not in node.attr.traits
        or node.type != TENSOR
    ):
        return None
    tensors = {
        arg for arg in node.args if arg.type.contains_tensors and not is_none_const(arg)
    }
    operand = tensors.pop() if len(tensors) == 1 else None
    return operand if operand and operand.type == TENSOR else None


def make_fail(message: str, type: Type = NEVER) -> Node:
    """Return a node that raises `UnsupportedError` with `message` when evaluated."""
    return intern(OpKind.FAIL, type, (), message)
