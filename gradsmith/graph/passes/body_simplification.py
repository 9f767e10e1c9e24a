"""Converts a body of `torch.cond` or `scan` to a simplified subgraph."""

import torch

from gradsmith.graph.ir.control_flow import Body
from gradsmith.graph.ir.graph import GraphArgument, Subgraph
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import find_live_nodes, get_storage_owner
from gradsmith.graph.passes.simplify import Simplifier
from gradsmith.graph.tracing.tape import Tape


def simplify_body(body: Body) -> Subgraph:
    """Return `body` with row-major outputs that alias no input and no other output."""
    source = Tape()
    source.sizes = body.sizes
    simplifier = Simplifier(source)
    tape = simplifier.tape
    if tape.sizes is not None:
        tape.sizes.define_symbols(tape, body.inputs)
    simplifier.add_all(find_live_nodes(body.steps, body.outputs))
    used_storages = set(body.inputs)
    outputs: list[Value] = []
    for value in map(simplifier.__getitem__, body.outputs):
        layout = value.layout
        is_shared = get_storage_owner(value) in used_storages
        if is_shared or not simplifier.is_same_layout(layout, layout.contiguous()):
            row_major = torch.contiguous_format
            value = tape.call(aten.clone.default, value, memory_format=row_major)
        used_storages.add(get_storage_owner(value))
        outputs.append(value)
    return Subgraph(
        [GraphArgument(Kind.INPUT, i, value) for i, value in enumerate(body.inputs)],
        find_live_nodes(tape.steps, outputs),
        [GraphArgument(Kind.OUTPUT, i, value) for i, value in enumerate(outputs)],
        tape.sizes is not None,
    )
