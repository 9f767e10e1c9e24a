"""Records the methods of `Tensor` that change its position in the autograd graph."""

from typing import Any

from torch import Tensor

from gradsmith import internals
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.ir.traversal import substitute_arguments
from gradsmith.graph.tracing.context import TraceContext
from gradsmith.graph.tracing.tape import DETACH, Tape


def get_data(tracer: TraceContext, tensor: Tensor) -> Tensor:
    """Return `tensor.data`: a detached alias with its own version counter."""
    data = Tensor.detach(tensor)
    alias = tracer.get_alias(data)
    if alias.parent is not None:
        alias.version_counter = object()
        if alias.value is alias.parent.value:  # each counter needs values of its own
            alias.set_value(tracer.tape.call(aten.alias.default, alias.value))
        tracer.data_aliases.append(alias)
    return data


def set_data(tracer: TraceContext, tensor: Any, new_data: Tensor) -> None:
    """Record `tensor.data = new_data`, which keeps the gradient history of `tensor`."""
    if (tensor.shape, tensor.dtype) != (new_data.shape, new_data.dtype):
        tracer.raise_unsupported(
            "assigning .data may not change a tensor's shape or dtype"
        )
    tracer.update_provenance()
    old_alias, value = tensor.alias, tracer.read_value(tensor)
    alias = tracer.get_alias(new_data)
    while (
        alias is not old_alias
        and alias.parent
        and alias.view
        and alias.view.op is DETACH
    ):
        alias = alias.parent
    if alias is old_alias:  # as in `tensor.data *= 2`
        return
    if value.active and old_alias.view and old_alias.view.op is not DETACH:
        tracer.raise_unsupported(
            "cannot assign .data of a view that requires grad, since autograd still "
            "links it to its base; assign to a clone"
        )
    new_value = tracer.tape.attach_history(value, tracer.read_value(new_data))
    tensor.alias = tracer.get_alias(new_data).share_storage(new_value)
    tensor.alias.version_counter = (
        old_alias.version_counter or old_alias.owner or old_alias
    )
    if old_alias.is_view_or_base():
        for rebound_alias in (old_alias, tensor.alias):
            (rebound_alias.owner or rebound_alias).has_rebound_views = True
    if old_alias in tracer.source_values:
        tracer.source_values[tensor.alias] = tracer.source_values.pop(old_alias)
    tracer.data_aliases.append(tensor.alias)
    tracer.rebound_tensors.append((tensor, old_alias))
    if (tensor.stride(), tensor.storage_offset()) != (
        new_data.stride(),
        new_data.storage_offset(),
    ):
        internals.tensors.set_wrapper_layout(tensor, new_data)


def detach_in_place(tracer: TraceContext, tensor: Tensor) -> None:
    value = tracer.read_value(tensor)
    internals.tensors.detach_in_place(tensor)  # raises if `tensor` is a view
    alias = tracer.get_alias(tensor)
    alias.set_value(tracer.tape.detach(value))
    if source := tracer.source_values.get(alias):
        tracer.detached_inputs.add(source)


def set_requires_grad(
    tracer: TraceContext, tensor: Tensor, requires_grad: bool
) -> None:
    """Record `tensor.requires_grad_(requires_grad)`."""
    value, alias, tape = (
        tracer.read_value(tensor),
        tracer.get_alias(tensor),
        tracer.tape,
    )
    was_required = tensor.requires_grad
    if was_required and requires_grad:  # permitted for a non-leaf too
        return
    internals.tensors.set_requires_grad(tensor, requires_grad)  # raises for a non-leaf
    if was_required == requires_grad:
        return
    if not requires_grad:
        tracer.frozen_leaves[id(tensor)] = tensor, value
        alias.set_value(tape.detach(value))
    elif id(tensor) in tracer.frozen_leaves:
        _, leaf = tracer.frozen_leaves.pop(id(tensor))
        alias.set_value(tape.attach_history(leaf, value))
    elif (source := tracer.source_values.get(alias)) and not source.active:
        _activate_input(tape, source)
        tracer.activated_inputs.add(source)
        alias.set_value(tape.attach_history(source, value))


def _activate_input(tape: Tape, source: Value) -> None:
    """Make the graph input `source` active for later steps only, by detaching earlier uses."""
    earlier_steps = list(tape.steps)
    detached = tape.record(DETACH, (source,), {}).result
    tape.steps.insert(0, tape.steps.pop())
    for step in earlier_steps:
        if source in step.inputs and not (type(step) is Node and step.op is DETACH):
            if type(step) is Node:
                step.args, step.kwargs = substitute_arguments(step, {source: detached})
            step.inputs[:] = [
                detached if value is source else value for value in step.inputs
            ]
    source.active = True


def get_node_value(tracer: TraceContext, tensor: Tensor, method: str) -> Value:
    """Return the value that receives the total gradient of `tensor`, and mark it observed.

    Raises `UnsupportedError`, naming `method`, if `tensor` does not require grad.
    """
    value = tracer.read_value(tensor)
    if not tensor.requires_grad:
        tracer.raise_unsupported(f"{method}() got a tensor that does not require grad")
    annotations = tracer.tape.annotations
    annotations.observed.update((value, annotations.get_first_value(value)))
    return annotations.get_first_value(value)
