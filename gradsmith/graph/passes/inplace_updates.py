"""Moves each optimizer update to where its gradient is ready, and makes it in place.

A functional step would hold all gradients, and a second copy of each parameter and its
state, until its end.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache

from gradsmith.graph.ir.graph import GraphArgument
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import Operator, aten, get_operator
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import find_live_nodes, get_storage_owner
from gradsmith.graph.tracing.tape import DETACH

#: The module path of the nodes that update parameters.
UPDATE_MODULE = "optimizer"
_COPY = get_operator(aten.copy_.default)


def apply_updates_in_place(
    inputs: list[GraphArgument], nodes: list[Node], outputs: list[GraphArgument]
) -> tuple[list[Node], list[GraphArgument]]:
    """Return nodes and outputs in which the mutation for each update is its own input."""
    state = {
        argument.target: argument.value
        for argument in inputs
        if argument.kind != Kind.INPUT
    }
    old_values = {
        index: state[argument.target]
        for index, argument in enumerate(outputs)
        if argument.kind == Kind.MUTATION and argument.target in state
    }
    outputs = list(outputs)
    for index in old_values:
        while (node := outputs[index].value.node) is not None and node.op is DETACH:
            outputs[index] = outputs[index]._replace(value=node.inputs[0])
    updates = {old: outputs[index].value for index, old in old_values.items()}
    results = [argument.value for argument in outputs]
    nodes = find_live_nodes(nodes, results)
    nodes, copies = _write_updates(_schedule_updates(nodes, updates), updates, results)
    for index, old in old_values.items():
        if old in copies:
            outputs[index] = outputs[index]._replace(value=copies[old])
    return nodes, outputs


def _schedule_updates(nodes: list[Node], updates: dict[Value, Value]) -> list[Node]:
    """Return `nodes` with each update at the first point where it may overwrite its input.

    `updates` maps each input that is written to its new value.
    """
    model_nodes = [node for node in nodes if node.provenance.module != UPDATE_MODULE]
    positions: dict[Node | None, int] = {
        node: position for position, node in enumerate(model_nodes)
    }
    last_reads = {
        get_storage_owner(value): position
        for position, node in enumerate(model_nodes)
        for value in node.inputs
    }
    update_nodes = [node for node in nodes if node not in positions]
    if any(node.op.is_random for node in update_nodes):
        return nodes  # another order would give each parameter other random numbers
    # For each update node, the last model node that must run before it.
    for node in update_nodes:
        positions[node] = max(
            (positions.get(value.node, -1) for value in node.inputs), default=-1
        )
    end = len(model_nodes) - 1
    results_by_position = defaultdict(list)
    for old, new in updates.items():
        if (last_node := _get_update_node(new)) is not None:
            # One that needs no gradient, such as a step count, waits for the others.
            position = end if positions[last_node] < 0 else positions[last_node]
            results_by_position[max(position, last_reads.get(old, -1))].append(
                last_node
            )
    original_order = {node: index for index, node in enumerate(nodes)}
    pending, scheduled = set(update_nodes), []
    for position, node in enumerate(model_nodes):
        scheduled.append(node)
        ready_nodes = _take_ancestors(results_by_position.get(position, []), pending)
        scheduled += sorted(ready_nodes, key=original_order.__getitem__)
    return scheduled + [node for node in update_nodes if node in pending]


def _get_update_node(value: Value) -> Node | None:
    """Return the node of `value`, if it belongs to the optimizer."""
    node = value.node
    return (
        node if node is not None and node.provenance.module == UPDATE_MODULE else None
    )


def _take_ancestors(roots: list[Node], pending: set[Node]) -> Iterator[Node]:
    """Remove from `pending`, and yield, `roots` and the pending nodes that they read."""
    stack: list[Node | None] = list(roots)
    while stack:
        if (node := stack.pop()) is not None and node in pending:
            pending.remove(node)
            stack += [value.node for value in node.inputs]
            yield node


def _write_updates(
    nodes: list[Node], updates: dict[Value, Value], results: list[Value]
) -> tuple[list[Node], dict[Value, Value]]:
    """Make `nodes` store each update in its input. `results` are all that they return.

    Returns the new nodes, and the value that stands for each input after a copy into it.
    """
    last_reads = {
        get_storage_owner(value): position
        for position, node in enumerate(nodes)
        for value in node.inputs
    }
    positions = {node: position for position, node in enumerate(nodes)}
    returned = Counter(map(get_storage_owner, results))

    def find_chain(old: Value, new: Value) -> list[Node]:
        """Return the nodes from `old` to `new`, if each may overwrite its first operand."""
        chain, value = [], new
        while (node := _get_update_node(value)) and _get_inplace_operator(node.op):
            value = node.args[0]
            if (
                type(value) is not Value
                or value.layout != new.layout
                or value in returned
                or last_reads.get(value) != positions[node]
                or list(map(get_storage_owner, node.inputs)).count(value) != 1
            ):
                break
            chain.append(node)
            if value is old:
                return chain
        return []

    rewritten = [[node] for node in nodes]
    replacements = {}
    for old, new in updates.items():
        if (
            (last_node := _get_update_node(new)) is None
            or old in returned
            or returned[get_storage_owner(new)] > 1
        ):
            continue
        chain = find_chain(old, new)
        for node in chain:
            node.op = _get_inplace_operator(node.op) or node.op
        if not chain:
            node = Node(_COPY, [old, new], {}, [old, new], last_node.provenance)
            node.result = replacements[old] = Value(old.layout, node)
            node.outputs.append(node.result)
            rewritten[max(positions[last_node], last_reads.get(old, -1))].append(node)
    return [node for group in rewritten for node in group], replacements


@cache
def _get_inplace_operator(op: Operator) -> Operator | None:
    """Return the in-place form of a pointwise `op`, if it has one."""
    if not (op.is_aten and op.is_pointwise):
        return None
    packet = getattr(aten, f"{op.short_name}_", None)
    target = getattr(packet, op.name.partition(".")[2] or "default", None)
    return target and get_operator(target)
