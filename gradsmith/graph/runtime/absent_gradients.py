"""Propagates the None results of Python callbacks to the gradients of a backward."""

from gradsmith.graph.autodiff import callbacks
from gradsmith.graph.ir.graph import Subgraph
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.tracing.tape import MATERIALIZE


def find_absent_values(stage: Subgraph, absent: set[tuple[int, int]]) -> set[Value]:
    """Return the values of `stage` that derive only from the `absent` callback results."""
    defined_values = {
        graph_argument.value
        for graph_argument in stage.inputs
        if graph_argument.kind == Kind.TANGENT
    }
    absent_values: set[Value] = set()
    for node in stage.nodes:
        has_only_absent_inputs = defined_values.isdisjoint(
            node.inputs
        ) and not absent_values.isdisjoint(node.inputs)
        if node.op is callbacks.CALL:
            for index, value in enumerate(node.outputs):
                is_absent = (node.args[0], index) in absent
                (absent_values if is_absent else defined_values).add(value)
        elif node.op is MATERIALIZE:
            defined_values.update(node.outputs)
        elif has_only_absent_inputs:
            absent_values.update(node.outputs)
        elif not defined_values.isdisjoint(node.inputs):
            defined_values.update(node.outputs)
    return absent_values
