"""Recomputes forward values in the backward, with bitwise identical results."""

from collections.abc import Sequence

from gradsmith.graph.ir.layout import FULL_PRECISION_DTYPES
from gradsmith.graph.ir.node import Node, RegionPath, Value
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.ir.strides import is_exactly_row_major
from gradsmith.graph.ir.traversal import get_storage_owner, substitute_arguments
from gradsmith.graph.passes.rng_replay import REPLAY_OPS, is_replayable
from gradsmith.graph.tracing.tape import Tape
from gradsmith.makers.registry import find_rule

#: The storages to recompute, each with the checkpoint region whose backward keeps the
#: copy. With an empty path, the whole backward does.
type Selection = dict[Value, RegionPath]
#: The scope of a cheap value in a region, which is not kept when the region is recomputed.
TRANSIENT_SCOPE = (-1,)
_BATCH_NORMS = "aten::native_batch_norm", "aten::_native_batch_norm_legit_functional"


def has_batch_statistics(node: Node) -> bool:
    """Return whether `node` is a batch norm that its saved statistics reproduce exactly."""
    if node.op.name not in _BATCH_NORMS or not node.args[5]:
        return False
    x = node.args[0].layout
    is_supported = x.device.type == "cpu" and x.dtype in FULL_PRECISION_DTYPES
    # On other strides the kernel multiplies in another order.
    return is_supported and all(
        is_exactly_row_major(value.layout) for value in node.inputs
    )


def is_recomputable(value: Value, replays_rng: bool) -> bool:
    """Return whether running the node of `value` again gives the same tensor.

    With `replays_rng`, that includes the random nodes that `record_rng_state` supports.
    """
    node = value.node
    if node is None or value.layout is None or node.defines_symbols:
        return False
    op = node.op
    if op.reads_values or (has_batch_statistics(node) and value is not node.outputs[0]):
        return False
    if node.has_effect:
        return replays_rng and op.is_random and is_replayable(node)
    # A custom operator without a rule may have state of its own.
    return op.is_aten or find_rule(op.name) is not None


def get_rematerialization_inputs(value: Value) -> Sequence[Value]:
    """Return the values needed to recompute `value`."""
    node = value.node
    assert node is not None
    if has_batch_statistics(node):
        return [operand for operand in (*node.args[:3], *node.outputs[1:3]) if operand]
    if node.op in REPLAY_OPS:
        return [*node.inputs, node.outputs[-1]]
    return node.inputs


def find_saved_values(residuals: Sequence[Value], selection: Selection) -> list[Value]:
    """Return the storages from which `residuals` are read or recomputed."""
    owners = dict.fromkeys(map(get_storage_owner, residuals))
    stack = [owner for owner in owners if owner in selection]
    while stack:
        for owner in map(get_storage_owner, get_rematerialization_inputs(stack.pop())):
            if owner not in owners:
                owners[owner] = None
                if owner in selection:
                    stack.append(owner)
    return [owner for owner in owners if owner not in selection]


def rematerialize(tape: Tape, nodes: list[Node], selection: Selection) -> list[Node]:
    """Return `nodes` with each value of `selection` recomputed before its first use.

    This modifies the arguments of the `nodes` that read such a value.
    """
    copies: dict[Value, Value] = {}

    def find_missing(values: Sequence[Value]) -> list[Value]:
        return [
            value
            for value in values
            if value not in backward_values
            and value not in copies
            and get_storage_owner(value) in selection
        ]

    backward_values = {value for node in nodes for value in node.outputs}
    ordered_nodes: list[Node] = []
    for node in nodes:
        if not (stack := find_missing(node.inputs)) and copies.keys().isdisjoint(
            node.inputs
        ):
            ordered_nodes.append(node)
            continue
        read_values, new_copies = node.inputs, []
        while stack:
            if missing_inputs := find_missing(get_rematerialization_inputs(stack[-1])):
                stack += missing_inputs
            elif (value := stack.pop()) not in copies:
                start = len(tape.steps)
                outputs = _recompute_outputs(tape, value, copies)
                for output in find_missing(list(outputs)):
                    copies[output] = outputs[output]
                    new_copies.append(output)
                ordered_nodes += [
                    step for step in tape.steps[start:] if type(step) is Node
                ]
        node.args, node.kwargs = substitute_arguments(node, copies)
        node.inputs = [copies.get(value, value) for value in node.inputs]
        ordered_nodes.append(node)
        for value in _find_evicted_values(new_copies, selection, read_values, node):
            del copies[value]
    return ordered_nodes


def _find_evicted_values(
    values: list[Value], selection: Selection, read_values: list[Value], reader: Node
) -> list[Value]:
    """Return the `values`, just recomputed for `reader`, that a later use recomputes again.

    They are the transient values of a region, and those of the regions nested in it.
    """
    scopes = {value: selection[get_storage_owner(value)] for value in values}
    if not any(scope and scope != TRANSIENT_SCOPE for scope in scopes.values()):
        return []
    regions = reader.provenance.checkpoint.regions
    read_owners = set(map(get_storage_owner, read_values))
    return [
        value
        for value, scope in scopes.items()
        if regions[: len(scope)] != scope
        and get_storage_owner(value) not in read_owners
    ]


def _recompute_outputs(
    tape: Tape, value: Value, copies: dict[Value, Value]
) -> dict[Value, Value]:
    """Recompute `value`, and return the copies of it and of its sibling outputs."""
    node = value.node
    assert node is not None
    tape.provenance = node.provenance._replace(forward=value, rule=None, fallback=None)
    args, kwargs = substitute_arguments(node, copies)
    if node.op in REPLAY_OPS:
        *outputs, state = node.outputs
        inputs = [state, *[copies.get(operand, operand) for operand in node.inputs]]
        replay = Node(REPLAY_OPS[node.op], [state, *args], {}, inputs, tape.provenance)
        replay.outputs = [
            Value(output.layout, replay, output.path if len(outputs) > 1 else ())
            for output in outputs
        ]
        replay.result = tuple(replay.outputs) if len(outputs) > 1 else replay.outputs[0]
        tape.steps.append(replay)
        return dict(zip(outputs, replay.outputs, strict=True))
    if not has_batch_statistics(node):
        cloned_node = tape.copy(node, args, kwargs)
        return dict(zip(node.outputs, cloned_node.outputs, strict=True))
    # With variance 1 and eps 0, eval mode applies the same scale and shift.
    (x, weight, bias), (mean, invstd) = args[:3], node.outputs[1:3]
    scale = invstd if weight is None else tape.call(aten.mul.Tensor, invstd, weight)
    shape, _, dtype, device, _ = mean.layout
    ones = tape.call(aten.ones.default, list(shape), dtype=dtype, device=device)
    results = tape.call(
        aten.native_batch_norm.default, x, scale, bias, mean, ones, False, 0.0, 0.0
    )
    return {value: results[0]}
