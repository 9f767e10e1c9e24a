"""Evaluates the values that depend only on literals."""

from typing import Any

import torch

from gradsmith import internals
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.traversal import get_at_path, map_leaves


def evaluate_constant(target: Value) -> Any:
    """Return the contents of `target`, or None if they can differ between calls."""
    constants: dict[Value, Any] = {}
    stack = [target]
    while stack:
        value = stack[-1]
        node = value.node
        if value in constants:
            stack.pop()
        elif value.literal is not None:
            constants[value] = value.literal
        elif node is not None and _is_always_false(node):
            with internals.dispatch.bypass_modes():
                constants[value] = torch.zeros((), dtype=torch.bool)
        elif node is None or _can_vary(value):
            return None
        elif missing_inputs := [
            operand for operand in node.inputs if operand not in constants
        ]:
            stack += missing_inputs
        else:
            args, kwargs = map_leaves(Value, constants.get, (node.args, node.kwargs))
            with (
                internals.dispatch.bypass_modes(),
                internals.dispatch.disable_autocast(),
            ):
                result = node.op.target(*args, **kwargs)
            for output in node.outputs:
                constants[output] = get_at_path(result, output.path)
    return constants[target]


def is_literal(target: Value) -> bool:
    """Return whether `target` depends only on literals, without evaluating it."""
    visited, stack = {target}, [target]
    while stack:
        value = stack.pop()
        if value.literal is None:
            if value.node is None or _can_vary(value):
                return False
            stack += set(value.node.inputs) - visited
            visited.update(value.node.inputs)
    return True


def _can_vary(value: Value) -> bool:
    assert value.node is not None
    op, layout = value.node.op, value.layout
    if op.is_random or not op.is_aten:
        return True
    return layout is None or layout.device.type == "meta"


def _is_always_false(node: Node) -> bool:
    """Return whether `node` is `rand([]) < 0`, as in LayerDrop with probability 0."""
    if node.op.name != "aten::lt.Scalar" or type(node.args[1]) is Value:
        return False
    sample, probability = node.args
    is_uniform = sample.node is not None and sample.node.op.name == "aten::rand"
    return is_uniform and not sample.layout.shape and bool(probability <= 0)
