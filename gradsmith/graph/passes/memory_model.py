"""Predicts the bytes that are live at each node of a training step in `module()`."""

import math
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import accumulate
from typing import NamedTuple

import torch

from gradsmith.graph.autodiff.program import Program
from gradsmith.graph.ir.graph import GraphArgument, Subgraph
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import parse_op_names
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import find_live_nodes
from gradsmith.graph.passes.cost_model import (
    count_storage_bytes,
    estimate_cost,
    get_example_size,
)
from gradsmith.graph.passes.gradient_emission import (
    EmissionSchedule,
    get_min_group_bytes,
)
from gradsmith.graph.passes.rematerialization import (
    Selection,
    find_saved_values,
    rematerialize,
)
from gradsmith.graph.passes.rng_replay import REPLAY_OPS, count_cpu_state_bytes
from gradsmith.graph.passes.storage_reuse import StorageReuse
from gradsmith.graph.tracing.tape import Tape

_WORKSPACE_OPS = parse_op_names(
    "convolution convolution_backward max_pool2d_with_indices native_batch_norm_backward sum"
)


class Simulation(NamedTuple):
    """The predicted memory and time of a step with one selection."""

    #: Each node of the step, with the bytes that are live while it runs.
    live_bytes: list[tuple[Node, int]]
    cost: int

    @property
    def peak_bytes(self) -> int:
        return max((byte_count for _, byte_count in self.live_bytes), default=0)


class StepSimulator:
    """Simulates steps of `program` for any selection, without changing its graphs."""

    def __init__(
        self,
        program: Program,
        forward_tape: Tape,
        results: list[GraphArgument],
        backward: Subgraph,
        primals: dict[int, Value],
    ) -> None:
        """`forward_tape` and `results` are simplified, and `backward` recomputes nothing.

        `primals` has the forward value of each gradient of `backward`.
        """
        self._tape, self._results = forward_tape, results
        self._backward, self._primals = backward, primals
        self._min_group_bytes = get_min_group_bytes(program)
        #: The outputs that the caller keeps until the step ends.
        self._retained_values = [
            results[index].value for index in find_loss_indices(program.results)
        ]

    def simulate_step(self, residuals: list[Value], selection: Selection) -> Simulation:
        """Simulate a step whose backward reads `residuals` and recomputes `selection`."""
        nodes = list(map(copy, self._backward.nodes))
        nodes = rematerialize(self._tape.fork(False), nodes, selection)
        schedule = EmissionSchedule(self._backward._replace(nodes=nodes), self._primals)
        backward = schedule.insert_emissions(
            schedule.group_gradients(self._min_group_bytes)
        )
        outputs = self._results + [
            GraphArgument(Kind.SAVED, None, value)
            for value in find_saved_values(residuals, selection)
        ]
        nodes = find_live_nodes(self._tape.steps, [output.value for output in outputs])
        forward = Subgraph([], nodes, outputs, backward.is_symbolic)
        state_bytes = _count_rng_state_bytes(forward, selection)
        live_bytes = _predict_live_bytes(forward, backward, self._retained_values)
        pairs = zip(forward.nodes + backward.nodes, live_bytes, strict=True)
        return Simulation(
            [(node, byte_count + state_bytes) for node, byte_count in pairs],
            sum(map(estimate_cost, backward.nodes)),
        )


def find_loss_indices(results: Sequence[GraphArgument]) -> list[int]:
    """Return the indices of the differentiable scalar outputs, or else of all outputs."""
    outputs = {
        index: result.value
        for index, result in enumerate(results)
        # A result without a target only connects two segments.
        if result.kind == Kind.OUTPUT and result.target is not None
    }
    losses = [
        i for i, value in outputs.items() if value.active and not value.layout.shape
    ]
    return losses or list(outputs)


def _predict_live_bytes(
    forward: Subgraph, backward: Subgraph, retained_values: Iterable[Value]
) -> list[int]:
    """Return the allocated bytes during each node of `forward`, then of `backward`.

    The inputs of `forward` are not counted. `backward` must have its `EMIT` nodes, and
    the caller keeps `retained_values` until it ends.
    """
    owners: dict[Value, Value] = {}
    #: The indices of the nodes that allocate and that last use each storage.
    first_indices: dict[Value, int] = {}
    last_indices: dict[Value, int] = {}

    def add_uses(values: Iterable[Value], index: int) -> None:
        for value in values:
            last_indices[owners.get(value, value)] = index

    def add_stage(stage: Subgraph, start: int) -> None:
        reuse = StorageReuse(stage)
        reuse.record_reads(stage.nodes)
        for index, node in enumerate(stage.nodes, start):
            operand_index = reuse.find_overwritable_operand(node)
            for value in node.outputs:
                if value in reuse.owners or operand_index is not None:
                    source = node.args[operand_index or 0]
                    owners[value] = owners.get(source, source)
                else:
                    first_indices[value] = index
            add_uses((*node.inputs, *node.outputs), index)

    nodes = forward.nodes + backward.nodes
    backward_start = len(forward.nodes)
    add_stage(forward, 0)
    add_uses([argument.value for argument in forward.outputs], backward_start - 1)
    for argument in backward.inputs:
        if argument.kind == Kind.TANGENT:
            first_indices[argument.value] = last_indices[argument.value] = (
                backward_start
            )
    add_stage(backward, backward_start)
    add_uses(retained_values, len(nodes) - 1)
    changes = [0] * (len(nodes) + 1)
    for value, index in first_indices.items():
        byte_count = count_storage_bytes(value)
        changes[index] += byte_count
        changes[last_indices[value] + 1] -= byte_count
    return [
        byte_count + _estimate_workspace_bytes(node)
        for byte_count, node in zip(accumulate(changes), nodes, strict=False)
    ]


def _count_rng_state_bytes(
    forward: Subgraph, recomputed_values: Iterable[Value]
) -> int:
    """Return the bytes of the generator states that are not yet values of `forward`."""
    if not any(node.op.is_random and node.has_effect for node in forward.nodes):
        return 0
    unrecorded_nodes = {
        node
        for value in recomputed_values
        if (node := value.node) and node.has_effect and node.op not in REPLAY_OPS
    }
    # Each call also keeps one state, for `create_graph=True`.
    return (len(unrecorded_nodes) + 1) * count_cpu_state_bytes()


def _estimate_workspace_bytes(node: Node) -> int:
    """Return the bytes that the CPU kernel of `node` allocates and frees during the call."""
    name = node.op.short_name
    if name not in _WORKSPACE_OPS or node.inputs[0].layout.device.type != "cpu":
        return 0
    input_bytes = list(map(count_storage_bytes, node.inputs))
    output_bytes = sum(map(count_storage_bytes, node.outputs))
    if name == "convolution":  # oneDNN copies to and from a blocked memory format
        x, weight, _, stride, _, dilation, _, _, groups = node.args
        is_copied = _is_onednn_convolution(x, weight, stride, dilation, groups)
        return is_copied * max(sum(input_bytes), output_bytes)
    if name == "convolution_backward":
        _, x, weight, _, stride, _, dilation, _, _, groups, _ = node.args
        is_copied = _is_onednn_convolution(x, weight, stride, dilation, groups)
        return is_copied * (sum(input_bytes) + 2 * input_bytes[2])
    if name == "max_pool2d_with_indices":  # `module()` pools in channels-last layout
        return input_bytes[0] + output_bytes
    if name == "sum":  # converts its input to the dtype of the result
        source, result = node.inputs[0].layout.dtype, node.outputs[0].layout.dtype
        return (source != result) * input_bytes[0] // source.itemsize * result.itemsize
    return input_bytes[0]


def _is_onednn_convolution(
    x: Value, weight: Value, stride: list[int], dilation: list[int], groups: int
) -> bool:
    """Return False for the small cases that PyTorch computes as a matrix product."""
    shape = list(map(get_example_size, x.layout.shape))
    kernel_size = list(map(get_example_size, weight.layout.shape[2:]))
    is_pointwise = all(
        get_example_size(n) == 1 for n in (*kernel_size, *stride, *dilation)
    )
    if is_pointwise and shape[0] < 16 and torch.get_num_threads() == 1:
        return False
    return (
        groups > 1 or min(kernel_size) > 3 or shape[0] > 1 or math.prod(shape) > 20480
    )
