"""Traversal of nested arguments, and of the dependencies between nodes."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from gradsmith.graph.ir.node import Node, Step, Value

_CONTAINER_TYPES = (list, tuple, dict)


def map_leaves(leaf_type: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each `leaf_type` instance in nested lists, tuples and dicts."""
    if isinstance(tree, leaf_type):
        return function(tree)
    if isinstance(tree, dict):
        return {
            key: map_leaves(leaf_type, function, item) for key, item in tree.items()
        }
    if not isinstance(tree, (list, tuple)):
        return tree
    items = []
    for item in tree:
        if isinstance(item, leaf_type):
            item = function(item)
        elif isinstance(item, _CONTAINER_TYPES):
            item = map_leaves(leaf_type, function, item)
        items.append(item)
    return items if isinstance(tree, list) else tuple(items)


def collect_leaves(leaf_type: Any, tree: Any) -> list[Any]:
    """Return the `leaf_type` instances in nested lists, tuples and dicts, in order."""
    if isinstance(tree, leaf_type):
        return [tree]
    leaves = []
    if isinstance(tree, _CONTAINER_TYPES):
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, leaf_type):
                leaves.append(item)
            elif isinstance(item, _CONTAINER_TYPES):
                leaves += collect_leaves(leaf_type, item)
    return leaves


def get_at_path(result: Any, path: Sequence[int]) -> Any:
    """Return `result[path[0]][path[1]]...`."""
    for index in path:
        result = result[index]
    return result


def substitute_arguments(
    node: Node, values: dict[Value, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return the args and kwargs of `node`, with each key of `values` replaced."""
    get_replacement = values.get
    args, remaining_count = [*node.args], len(node.inputs)
    for index, item in enumerate(args):
        if type(item) is Value:
            args[index] = get_replacement(item, item)
            remaining_count -= 1
        if not remaining_count:
            return args, node.kwargs
    nested = map_leaves(
        Value,
        lambda value: get_replacement(value, value),
        (list(node.args), node.kwargs),
    )
    return nested[0], nested[1]


def find_live_nodes(
    steps: Sequence[Step],
    results: Iterable[Value],
    available_values: Container[Value] = (),
    effects: bool = True,
) -> list[Node]:
    """Return the nodes that compute `results`, in execution order.

    The search stops at `available_values`. With `effects`, nodes that have a side
    effect are live too.
    """
    required_nodes: set[object] = {
        value.node for value in results if value not in available_values
    }
    live_nodes = []
    for step in reversed(steps):
        if type(step) is Node and (
            step in required_nodes or (effects and step.has_effect)
        ):
            live_nodes.append(step)
            for value in step.inputs:
                if value not in available_values:
                    required_nodes.add(value.node)
    live_nodes.reverse()
    return live_nodes


def get_storage_owner(value: Value) -> Value:
    """Return the value whose storage `value` aliases at run time, or `value` itself."""
    while value.node is not None and value.node.op.shares_memory:
        value = value.node.inputs[0]
    return value
