"""Finds the row-major activations that Inductor's graphs may hold in channels-last layout.

CPU convolutions are fastest in that layout. Inductor chooses it within one graph, but would
transpose each value that the forward saves, and transpose it back in the backward.
"""

from collections.abc import Collection, Iterable

from gradsmith.graph.ir.graph import Subgraph
from gradsmith.graph.ir.node import Node, NodeProvenance, Value
from gradsmith.graph.ir.operators import Operator, aten, parse_op_names

#: Gives a saved value its row-major layout. Within a compiled graph it does nothing.
RESTORE_LAYOUT = Operator(aten.contiguous.default)
_CONVOLUTIONS = parse_op_names("convolution convolution_backward", "aten::")
#: Besides pointwise operators, these give the same values for any strides of their inputs.
_STRIDE_INDEPENDENT_OPS = _CONVOLUTIONS | parse_op_names(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _native_batch_norm_legit_functional
    _to_copy avg_pool2d avg_pool2d_backward cat constant_pad_nd hardtanh hardtanh_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward mean.dim native_batch_norm
    native_batch_norm_backward sum.dim_IntList threshold_backward
    """,
    "aten::",
)


def has_four_dims(value: Value) -> bool:
    return value.layout is not None and len(value.layout.shape) == 4


def is_unsafe_in_channels_last(node: Node) -> bool:
    """Return whether `node` is a 1x1 convolution with unequal strides, or its backward.

    In channels-last layout, oneDNN's backward then writes out of bounds or is wrong.
    """
    if node.op.name not in _CONVOLUTIONS:
        return False
    names = [parameter.name for parameter in node.op.parameters]
    arguments = dict(zip(names, node.op.bind(node.args, node.kwargs), strict=True))
    window = arguments["weight"].layout.shape[2:]
    return len(set(arguments["stride"])) > 1 and all(size == 1 for size in window)


def find_channels_last_nodes(nodes: Iterable[Node]) -> dict[Node, list[Value]]:
    """Map each of the static `nodes` that runs in channels-last layout to its 4-D outputs."""
    outputs_by_node: dict[Node, list[Value]] = {}
    values: set[Value] = set()
    for node in nodes:
        op = node.op
        is_source = op is RESTORE_LAYOUT or (
            op.name in _CONVOLUTIONS
            and has_four_dims(node.inputs[0])
            and node.inputs[0].layout.device.type == "cpu"
            and not is_unsafe_in_channels_last(node)
        )
        is_independent = op.name in _STRIDE_INDEPENDENT_OPS or (
            op.is_aten and op.is_pointwise and not (op.is_random or op.mutated_indices)
        )
        if is_source or (is_independent and not values.isdisjoint(node.inputs)):
            outputs = list(filter(has_four_dims, node.outputs))
            if all(x.layout.has_same_strides(x.layout.contiguous()) for x in outputs):
                outputs_by_node[node] = outputs
                values.update(outputs)
    return outputs_by_node


def restore_saved_layouts(stage: Subgraph, saved: Collection[Value]) -> Subgraph:
    """Return the backward `stage` for inputs of which `saved` may be in channels-last layout."""
    replacements = {
        argument.value: Value(argument.value.layout)
        for argument in stage.inputs
        if argument.value in saved
    }
    inputs = [
        x._replace(value=replacements.get(x.value, x.value)) for x in stage.inputs
    ]
    nodes = []
    for node in stage.nodes:
        for value in node.inputs:
            if (operand := replacements.pop(value, None)) is not None:
                restore = Node(
                    RESTORE_LAYOUT, [operand], {}, [operand], NodeProvenance()
                )
                restore.result, restore.outputs = value, [value]
                nodes.append(restore)
        nodes.append(node)
    return stage._replace(inputs=inputs, nodes=nodes)
