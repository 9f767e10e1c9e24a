"""Lowers `with torch.no_grad():`, by detaching the tensors that the block computes."""

import ast
from collections.abc import Sequence

from gradsmith.codegen.formula.frontend import containers
from gradsmith.codegen.formula.frontend.environment import (
    Environment,
    ExpressionLowerer,
)
from gradsmith.codegen.formula.frontend.loops.mutation import find_written_name
from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec.types import TENSOR

#: The functions whose result holds the tensors of their arguments.
_CONTAINER_FUNCTIONS = ("list", "tuple", "dict", "reversed", "zip", "enumerate", "next")
_CONTAINER_METHODS = ("pop", "copy", "get", "items", "values")


def lower_block(
    lowerer: ExpressionLowerer, tree: ast.With, env: Environment, path_condition: Node
) -> Environment | None:
    """Return the environment after `tree`, or None if it always raises."""
    mutated_names = _find_mutated_names(tree)
    for name in mutated_names:
        if isinstance(value := env.get(name), Node) and _may_require_grad(value):
            raise lowerer.make_error(
                tree,
                f"`{name}` may require a gradient, and is changed in place under `no_grad`",
                f"assign `{name} = {name}.detach()` first, or move the change out",
            )
    bindings = [value for value in env.values() if isinstance(value, Node)]
    existing = set(walk(bindings, _get_contained_values))
    existing |= {builder.unwrap(value) for value in existing}
    outer_values = lowerer.values_before_no_grad
    lowerer.values_before_no_grad = existing | (outer_values or set())
    try:
        result = lowerer.statements.lower_block(tree.body, dict(env), path_condition)
    finally:
        lowerer.values_before_no_grad = outer_values
    if result is None:
        return None
    for name in mutated_names:
        if isinstance(value := result.get(name), Node) and value.type == TENSOR:
            result[name] = _detach(lowerer, value, set())
    # A name that is bound to an existing tensor keeps that tensor's gradient.
    return {
        name: _detach(lowerer, value, existing) if isinstance(value, Node) else value
        for name, value in result.items()
    }


def detach_computed_value(
    lowerer: ExpressionLowerer, tree: ast.expr, value: Node, env: Environment
) -> Node:
    """Return the `value` of `tree`, detached if `tree` computes it under `no_grad`.

    Equal nodes are one object, so only the syntax tells such a value from an alias.
    """
    existing = lowerer.values_before_no_grad
    if existing is None or not _may_require_grad(value):
        return value
    if value.type.kind == "tuple":
        # Detaching would lose the names of its elements, so `lower_block` does it later.
        elements = containers.get_elements(value) or []
        if existing.isdisjoint([value, *elements]):
            return value
    if _is_computed(lowerer, tree, value, env):
        return _detach(lowerer, value, set())
    return value


def _is_computed(
    lowerer: ExpressionLowerer, tree: ast.expr, value: Node, env: Environment
) -> bool:
    """Return whether Python makes new tensors for `tree`, which lowers to `value`."""
    match tree:
        case ast.BinOp() | ast.UnaryOp():
            return value.type == TENSOR
        case ast.Subscript(base) | ast.Attribute(base):
            return lowerer.lower(base, env).type == TENSOR
        case ast.Call(ast.Name(name)):
            return name not in env and name not in _CONTAINER_FUNCTIONS
        case ast.Call(ast.Attribute(attr=method)):
            return method not in _CONTAINER_METHODS
    return False


def _find_mutated_names(block: ast.With) -> list[str]:
    """Return the variables that `block` may change in place."""
    targets = (
        (
            node.target
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)
            else find_written_name(node)
        )
        for node in ast.walk(block)
    )
    return [target.id for target in targets if target]


def _get_differentiable_operands(node: Node) -> Sequence[Node]:
    is_discrete = node.kind is OpKind.CALL and not node.attr.is_differentiable
    return () if is_discrete else [a for a in node.args if a.type.contains_tensors]


def _may_require_grad(value: Node) -> bool:
    return value.type.contains_tensors and any(
        node.kind in (OpKind.READ, OpKind.VARIABLE) and node.type.contains_tensors
        for node in walk([value], _get_differentiable_operands)
    )


def _is_alias(value: Node, existing: set[Node]) -> bool:
    """Return whether `value` only selects among `existing` and detached tensors."""

    def get_operands(node: Node) -> Sequence[Node]:
        return () if node in existing else _get_differentiable_operands(node)

    return not any(
        node.kind is OpKind.CALL and node.attr.is_differentiable
        for node in walk([value], get_operands)
        if node not in existing
    )


def _get_contained_values(node: Node) -> Sequence[Node]:
    kinds = OpKind.LIST, OpKind.TUPLE, OpKind.SOME, OpKind.CONCAT, OpKind.IF
    return node.args if node.kind in kinds else ()


def _detach(lowerer: ExpressionLowerer, value: Node, existing: set[Node]) -> Node:
    """Return `value` with each tensor detached that is not in `existing`."""
    if not _may_require_grad(value) or (existing and _is_alias(value, existing)):
        return value
    if _get_contained_values(value):
        args = (_detach(lowerer, arg, existing) for arg in value.args)
        return builder.make_node(value.kind, value.type, *args, attr=value.attr)
    if value.type.kind == "tuple":
        elements = containers.get_elements(value) or []
        return containers.make_tuple([_detach(lowerer, e, existing) for e in elements])
    return builder.map_tensors(
        value, lambda tensor: lowerer.context.call_aten("detach", tensor)
    )
