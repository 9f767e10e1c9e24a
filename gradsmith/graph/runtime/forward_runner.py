"""Runs the forward of a partition, outside of autograd."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import find_live_nodes, get_storage_owner
from gradsmith.graph.passes.channels_last import find_channels_last_nodes
from gradsmith.graph.passes.partition import Partition
from gradsmith.graph.passes.rng_replay import get_rng_state
from gradsmith.graph.runtime import anomaly, inductor
from gradsmith.graph.runtime.compiler import Executable, compile_stage
from gradsmith.graph.tracing.session import acquire_build_lock


class CallState(NamedTuple):
    """What the backward needs from a call, besides its saved values."""

    inputs: list[Any]
    #: The caller's own tensors, if the graphs may refer to them.
    caller_inputs: list[Any] | None
    versions: list[int]
    rng_states: dict[torch.device, Tensor]


class ForwardRunner:
    def __init__(
        self,
        partition: Partition,
        get_edited_module: Callable[[str], Any] = lambda name: None,
        uses_inductor: bool = False,
    ) -> None:
        """`get_edited_module` gives the GraphModule "forward" or "backward" if the user edited it."""
        self.partition = partition
        self.program = program = partition.program
        self.get_edited_module, self.uses_inductor = get_edited_module, uses_inductor
        self.result_count = len(program.results)
        #: The results that alias an input at run time, and must be detached from it.
        self._input_alias_indices = [
            index
            for index, result in enumerate(
                partition.forward.outputs[: self.result_count]
            )
            if result.value.layout and get_storage_owner(result.value).node is None
        ]
        self.random_devices = {
            value.layout.device
            for node in partition.forward.nodes
            if node.op.is_random and node.has_effect
            for value in node.outputs
        }

    @cached_property
    def _training_forward(self) -> Executable:
        if (error := self.partition.budget_error) is not None:
            raise error
        return self._compile_forward(len(self.partition.forward.outputs))

    @cached_property
    def _inference_forward(self) -> Executable:
        """The forward without its saved values, which it frees after their last use."""
        return self._compile_forward(self.result_count)

    @cached_property
    def _checking_forward(self) -> Executable:
        """The forward with NaN checks, for a program that computes gradients from tangents."""
        if all(argument.kind != Kind.TANGENT for argument in self.program.inputs):
            return self._training_forward
        return self._compile_forward(
            len(self.partition.forward.outputs), checks_nan=True
        )

    def _select_forward(self, is_training: bool) -> Executable:
        if not is_training:
            return self._inference_forward
        return (
            self._checking_forward
            if anomaly.is_checking_nan()
            else self._training_forward
        )

    def _compile_forward(
        self, output_count: int, checks_nan: bool = False
    ) -> Executable:
        stage, inputs = self.partition.forward, self.program.inputs
        buffers = {
            argument.target: argument.value
            for argument in inputs
            if argument.kind == Kind.BUFFER
        }
        updates = {
            buffers[argument.target]: argument.value
            for argument in stage.outputs
            if argument.kind == Kind.MUTATION and argument.target in buffers
        }
        with acquire_build_lock():
            if output_count < len(stage.outputs):
                outputs = stage.outputs[:output_count]
                nodes = find_live_nodes(stage.nodes, [x.value for x in outputs])
                stage = stage._replace(nodes=nodes, outputs=outputs)
            stage = stage._replace(inputs=inputs)
            if checks_nan:
                stage = anomaly.insert_nan_checks(stage)
            elif self.uses_inductor:
                stage = inductor.fuse_stage(stage, self.channels_last_values)
            return compile_stage(stage, updates)

    def run_forward(
        self, inputs: list[Any], caller_inputs: list[Any] | None
    ) -> tuple[list[Any], Sequence[Any], CallState]:
        """Return the unattached results, the saved values and the state of the call."""
        state = CallState(
            inputs,
            caller_inputs,
            internals.tensors.get_versions(inputs),
            {device: get_rng_state(device) for device in self.random_devices},
        )
        is_training = torch.is_grad_enabled()
        with torch.set_grad_enabled(False):
            if (module := self.get_edited_module("forward")) is None:
                values = call_without_modes(
                    self._select_forward(is_training), list(inputs)
                )
            else:
                pairs = zip(self.program.inputs, inputs, strict=True)
                tensors = {argument.value: tensor for argument, tensor in pairs}
                args = [
                    tensors.get(argument.value, argument.value.literal)
                    for argument in self.partition.forward.inputs
                ]
                values = call_without_modes(module, *args)
        results = list(values[: self.result_count])
        for index in self._input_alias_indices:
            results[index] = results[index].detach()
        return results, values[self.result_count :], state

    @cached_property
    def channels_last_values(self) -> set[Value]:
        """The saved values that the forward may return in channels-last layout."""
        stage = self.partition.forward
        if not self.program.options.is_compiled or stage.is_symbolic:
            return set()
        values = chain.from_iterable(find_channels_last_nodes(stage.nodes).values())
        results = {argument.value for argument in stage.outputs[: self.result_count]}
        return (self.partition.saved.keys() & values) - results

    @cached_property
    def references(self) -> dict[Value, int]:
        """Maps each reference node to the index of the input that it represents."""
        indices = {
            argument.value: index for index, argument in enumerate(self.program.inputs)
        }
        return {
            self.partition.simplifier[value]: indices[source]
            for value, source in self.program.tape.annotations.references.items()
            if source in indices
        }

    @cached_property
    def read_input_indices(self) -> set[int]:
        """The indices of the inputs whose values the gradients may depend on."""
        forward = self.partition.forward
        results = [
            argument.value
            for argument in forward.outputs
            if argument.kind == Kind.SAVED
        ]
        results += [
            new.value
            for new, old in zip(forward.outputs, self.program.results, strict=False)
            if old.value.active
        ]
        used_values = set(results)
        for node in find_live_nodes(forward.nodes, results, effects=False):
            used_values.update(_get_gradient_operands(node))
        return {
            index
            for index, argument in enumerate(self.program.inputs)
            if argument.value in used_values
        }


def _get_gradient_operands(node: Node) -> Sequence[Any]:
    if node.op.short_name == "_native_batch_norm_legit_functional":
        return node.args[:3]  # the running statistics reach only their own updates
    return node.inputs


def call_without_modes(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` without autocast and function modes, whose effects are in the graph."""
    dispatch = internals.dispatch
    if not dispatch.is_any_autocast_enabled() and not dispatch.count_function_modes():
        return function(*args)
    with dispatch.disable_autocast(), dispatch.disable_torch_function():
        return function(*args)
