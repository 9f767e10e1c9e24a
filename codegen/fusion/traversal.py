"""Traversals of a formula that also visit the shapes with which tensors are annotated."""

from collections.abc import Callable, Iterable, Sequence

from gradsmith.codegen.formula.ir import builder, shape_inference
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.kernel.ir import DECLINE_MESSAGE
from gradsmith.codegen.spec.types import INTS, TENSOR

#: The shape of a 0-d tensor. A literal `[]` would count as one column, so its users
#: could not coalesce their rows.
NO_DIMS = intern(
    OpKind.REPEAT, INTS, (builder.make_const((1,), INTS), builder.make_int(0))
)


def annotate_tensor(tensor: Node, shape: Node) -> Node:
    """Return `tensor`, marked as having `shape`."""
    return intern(OpKind.IDENTITY, TENSOR, (tensor,), shape)


def may_be_scalar(tensor: Node) -> bool:
    """Return whether `tensor` is 0-d, at least in one case of its conditions."""

    def may_have_no_dims(shape: Node) -> bool:
        if shape.kind is OpKind.IF:
            return any(map(may_have_no_dims, shape.args[1:]))
        if shape.kind is OpKind.BROADCAST:
            return all(map(may_have_no_dims, shape.args))
        return shape is NO_DIMS

    return may_have_no_dims(shape_inference.infer_shape(tensor))


def has_one_value_per_row(tensor: Node) -> bool:
    """Return whether `tensor` has the shape of a row reduction."""
    factors = shape_inference.infer_broadcast_factors(tensor)
    return shape_inference.has_one_column(tensor) or any(
        map(shape_inference.infer_keepdim_shape, factors)
    )


def is_annotation(node: Node) -> bool:
    return node.kind is OpKind.IDENTITY and isinstance(node.attr, Node)


def get_branches(node: Node) -> Sequence[Node]:
    return node.args[1:] if node.kind is OpKind.IF else ()


def get_dependencies(node: Node) -> Sequence[Node]:
    """Return the operands of `node`, followed by its annotated shape if it has one."""
    return (*node.args, node.attr) if is_annotation(node) else node.args


def rewrite_with_shapes(
    roots: Sequence[Node],
    replace: Callable[[Node, Node], Node | None],
    names: dict[Node, str],
) -> list[Node]:
    """Like `builder.rewrite`, but also rewrite the annotated shapes."""
    return builder.rewrite(roots, replace, names, get_dependencies=get_dependencies)


def select_roots(
    condition: Node, then: Sequence[Node], otherwise: Sequence[Node] | None = None
) -> list[Node]:
    """Return an `IF` for each root. With no `otherwise`, the composite runs instead."""
    if otherwise is None:
        otherwise = [builder.make_fail(DECLINE_MESSAGE, root.type) for root in then]
    return [
        builder.make_if(condition, *pair) for pair in zip(then, otherwise, strict=True)
    ]


def split_optional(root: Node) -> tuple[Node, Node]:
    """Return the value of an optional tensor `root`, and the condition that it is present."""
    if root.type.required != TENSOR or root.kind not in (OpKind.SOME, OpKind.IF):
        return root, builder.TRUE
    return builder.unwrap(root), builder.make_is_present(root)


def add_condition(conditions: dict[Node, Node], key: Node, condition: Node) -> None:
    """Add `condition` to the disjunction `conditions[key]`."""
    previous = conditions.setdefault(key, condition)
    if previous is not condition:
        conditions[key] = builder.make_or(previous, condition)


def compute_path_conditions(
    roots: Iterable[tuple[Node, Node]],
    get_children: Callable[[Node], Sequence[Node]] = get_dependencies,
) -> dict[Node, Node]:
    """Map each node to the condition under which it is evaluated.

    `roots` are pairs of a node and its condition. Where that condition is false, a node
    may be invalid: it may unwrap an absent argument, for example.
    """
    conditions: dict[Node, Node] = {}
    for root, condition in roots:
        add_condition(conditions, root, condition)
    for node in reversed(walk(list(conditions), get_children)):
        for child in get_children(node):
            condition = conditions[node]
            if node.kind is OpKind.IF and not node.args[0].free_variables:
                test, then, otherwise = node.args
                if child in (then, otherwise) and child is not test:
                    test = test if child is then else builder.make_not(test)
                    condition = builder.make_and(condition, test)
            add_condition(conditions, child, condition)
    return conditions


class Preconditions:
    """The run-time conditions under which a rewritten formula equals `roots`."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self._roots = roots
        self._path_conditions: dict[Node, Node] = {}
        #: Each condition, with the path condition under which it must hold.
        self.conditions: dict[Node, Node] = {}
        self.descriptions: dict[str, None] = {}

    def add(self, node: Node, description: str, *conditions: Node) -> None:
        """Require `conditions`, in order, wherever `node` is evaluated."""
        if not self._path_conditions:
            self._path_conditions = compute_path_conditions(
                (root, builder.TRUE) for root in self._roots
            )
        self.descriptions[description] = None
        for condition in conditions:
            add_condition(self.conditions, condition, self._path_conditions[node])

    def build_condition(self) -> Node:
        """Return the conjunction of all conditions."""
        result = builder.TRUE
        for condition, path_condition in reversed(self.conditions.items()):
            result = builder.make_and(
                builder.make_if(path_condition, condition, builder.TRUE), result
            )
        return result
