"""Selects the values to recompute for the model's calls of `torch.utils.checkpoint`."""

from collections.abc import Callable, Container, Iterable, Sequence
from os.path import commonprefix
from typing import Any

from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.traversal import get_storage_owner
from gradsmith.graph.passes.rematerialization import (
    TRANSIENT_SCOPE,
    Selection,
    get_rematerialization_inputs,
)


def select_checkpointed_values(
    forward_nodes: Sequence[Node],
    backward_nodes: Sequence[Node],
    is_recomputable: Callable[[Value], bool],
    cheap_values: Container[Value],
) -> Selection:
    """Map each storage to recompute to the innermost region that contains all its uses.

    A value that is needed outside of its outermost region is saved, and has no entry.
    Those in `cheap_values` are transient, which shrinks the working set of a region.
    """
    scopes: dict[Value, Any] = {}

    def add_uses(values: Iterable[Value], user: Node) -> None:
        regions = user.provenance.checkpoint.regions
        for owner in map(get_storage_owner, values):
            if owner.node is not None:
                scope = scopes.get(owner, owner.node.provenance.checkpoint.value_scope)
                scopes[owner] = commonprefix([scope, regions])

    for node in backward_nodes:
        add_uses(node.inputs, node)
    selected_values = {}
    for node in reversed(forward_nodes):
        for value in node.outputs:
            if scopes.get(value) and is_recomputable(value):
                selected_values[value] = (
                    TRANSIENT_SCOPE if value in cheap_values else scopes[value]
                )
                add_uses(get_rematerialization_inputs(value), node)
    return selected_values


def list_region_values(forward_nodes: Sequence[Node]) -> list[Value]:
    """Return the storages that nodes inside a checkpoint region allocate."""
    return [
        value
        for node in forward_nodes
        if node.provenance.checkpoint.regions and not node.op.shares_memory
        for value in node.outputs
    ]


def is_saved_by_policy(value: Value) -> bool:
    """Return whether a selective checkpoint's policy saves `value` in the forward."""
    if value.node is None:
        return False
    regions, value_scope = value.node.provenance.checkpoint
    return bool(regions) and not value_scope
