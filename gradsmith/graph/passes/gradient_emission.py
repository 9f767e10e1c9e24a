"""Schedules the points at which a backward passes its finished gradients to autograd."""

from collections.abc import Sequence
from typing import Any

from gradsmith.graph.autodiff.program import Program
from gradsmith.graph.ir.graph import Subgraph
from gradsmith.graph.ir.node import Node, NodeProvenance, Value
from gradsmith.graph.ir.operators import Operator
from gradsmith.graph.ir.traversal import get_storage_owner
from gradsmith.graph.passes.cost_model import count_storage_bytes
from gradsmith.graph.passes.simplify import ROW_MAJOR


def get_min_group_bytes(program: Program) -> int:
    """Return the size below which gradients wait, since each group costs an autograd node.

    It is smaller for a program that trades time for memory.
    """
    has_budget = program.options.memory_budget is not None
    return (16 if has_budget or program.tape.annotations.checkpoints else 256) << 10


def emit_gradients(*gradients: Any) -> None:
    """The target of `EMIT`. It is never called: `compile_stage` prints a `yield`."""
    raise NotImplementedError


#: Passes its arguments, which are gradients or None, to the caller of the backward.
EMIT = Operator(emit_gradients)


class EmissionSchedule:
    """The earliest point at which each gradient of `stage` can be emitted.

    Accumulation and hooks may write to the gradient and to its primal, so both must
    have been read for the last time.
    """

    def __init__(self, stage: Subgraph, primals: dict[int, Value]) -> None:
        """`primals` has the key and the forward value of each output of `stage`."""
        self._stage = stage
        self._gradients = {
            key: argument.value
            for key, argument in zip(primals, stage.outputs, strict=True)
        }
        end_indices: dict[Value, int] = {}
        for end_index, node in enumerate(stage.nodes, 1):
            for value in (*node.inputs, *node.outputs):
                end_indices[_get_runtime_owner(value)] = end_index
        #: The number of nodes that must run before each gradient is emitted.
        self._ready_indices = {
            key: max(
                end_indices.get(_get_runtime_owner(value), 0)
                for value in (gradient, primals[key])
            )
            for key, gradient in self._gradients.items()
        }

    def group_gradients(self, min_bytes: int) -> list[list[int]]:
        """Return the keys in emission order. Each group but the last has `min_bytes`."""
        groups: list[list[int]] = [[]]
        group_bytes = last_index = 0
        for key, index in sorted(self._ready_indices.items(), key=lambda item: item[1]):
            if group_bytes >= min_bytes and index > last_index:
                groups.append([])
                group_bytes = 0
            groups[-1].append(key)
            group_bytes += count_storage_bytes(self._gradients[key])
            last_index = index
        return groups

    def insert_emissions(self, groups: Sequence[Sequence[int]]) -> Subgraph:
        """Return the stage with an `EMIT` node for each of `groups`, in their order.

        A key that has no gradient in this stage is emitted as None.
        """
        nodes: list[Node] = []
        start, remaining_count = 0, len(self._gradients)
        for keys in groups:
            present_keys = [key for key in keys if key in self._gradients]
            remaining_count -= len(present_keys)
            end = max([start, *map(self._ready_indices.__getitem__, present_keys)])
            if not remaining_count:  # autograd may not request the later groups
                end = len(self._stage.nodes)
            arguments = list(map(self._gradients.get, keys))
            inputs = list(filter(None, arguments))
            nodes += self._stage.nodes[start:end]
            nodes.append(Node(EMIT, arguments, {}, inputs, NodeProvenance()))
            start = end
        return self._stage._replace(nodes=nodes)


def _get_runtime_owner(value: Value) -> Value:
    """Like `get_storage_owner`, but also look through the clones that `module()` skips."""
    owner = get_storage_owner(value)
    if owner.node is not None and owner.node.op is ROW_MAJOR:
        return _get_runtime_owner(owner.node.inputs[0])
    return owner
