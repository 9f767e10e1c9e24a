"""Attaches the results of a forward to autograd, with eager's views and hooks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsmith.graph.autodiff.reverse_mode import find_active_values
from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.traversal import map_leaves
from gradsmith.graph.passes.partition import Partition
from gradsmith.graph.passes.segments import (
    SegmentPlan,
    ViewPath,
    plan_segments,
    trace_reference,
)
from gradsmith.graph.passes.specialization import specialize_options
from gradsmith.graph.runtime.autograd_function import SegmentRunner
from gradsmith.graph.runtime.forward_runner import CallState
from gradsmith.graph.runtime.incomplete_gradient import mark_dependency
from gradsmith.graph.runtime.runner import Runner
from gradsmith.graph.runtime.second_order import expose_output
from gradsmith.graph.tracing.session import acquire_build_lock


class CallFrame(NamedTuple):
    """The tensors of one call."""

    caller_inputs: list[Any]
    inputs: list[Any]
    results: list[Any]
    saved: Sequence[Any]
    state: CallState


type Action = Callable[[CallFrame], None]
#: The position of a list in a `CallFrame`, and an index into that list.
type Location = tuple[int, int]
_CALLER_INPUTS, _INPUTS, _RESULTS = range(3)


class AttachmentSchedule:
    """The actions that attach the results of a forward to autograd, in order."""

    def __init__(
        self, captured: CaptureResult, runner: Runner, may_add_results: bool
    ) -> None:
        self._captured, self._effects = captured, captured.tensor_effects
        self.runner = runner
        self.actions: list[Action] = []
        with acquire_build_lock():
            self._plan = plan_segments(self.runner.program, may_add_results)
            nodes = self._make_segment_runners(self._plan, may_add_results)
        self.has_own_graphs = self.runner is not runner or any(
            node is not self.runner.whole_segment for node in nodes
        )
        plan, program = self._plan, self._plan.program
        self._input_indices = {
            graph_argument.value: index
            for index, graph_argument in enumerate(program.inputs)
        }
        self._views: dict[Location, list[tuple[Value, ViewPath]]] = defaultdict(list)
        for value, path in plan.views.items():
            self._views[self._locate(path.base)].append((value, path))
        self._written_inputs = {
            result_index: index
            for result_index, (index, is_assignment) in enumerate(
                self._captured.mutations
            )
            if not is_assignment and program.results[result_index].value.active
        }
        pending_indices = {
            index for node in nodes for index in node.differentiable_outputs
        }
        pending_input_indices = {
            self._written_inputs[result_index]
            for result_index in pending_indices
            if result_index in self._written_inputs
        }
        for index, graph_argument in enumerate(program.inputs):
            self._add_hooks(graph_argument.value, (_CALLER_INPUTS, index))
            if index not in pending_input_indices:
                self._add_dependent_actions((_CALLER_INPUTS, index))
        for index, graph_argument in enumerate(program.results):
            if index not in pending_indices and self._is_computed(index):
                self._add_unattached_result(index, graph_argument.value)
        for node in nodes:
            graph_arguments = [node.segment.inputs[key] for key in node.edges]
            edges = [
                self._locate_edge(graph_argument.value)
                for graph_argument in graph_arguments
            ]
            self.actions.append(partial(_attach_segment, node, edges))
            ancestors = (
                {}
                if may_add_results
                else self._find_ancestors(node.differentiable_outputs)
            )
            for index in sorted(
                node.differentiable_outputs,
                key=lambda index: len(ancestors.get(index, ())),
            ):
                if self._is_computed(index):
                    if ancestors.get(index):
                        self.actions.append(
                            partial(_mark_dependency, index, ancestors[index])
                        )
                    self._add_dependent_actions((_RESULTS, index))
        if not may_add_results:  # the one node returns its views and duplicates too
            self.actions.sort(
                key=lambda action: getattr(action, "func", None) is not _attach_segment
            )

    def _make_segment_runners(
        self, plan: SegmentPlan, may_add_results: bool
    ) -> list[SegmentRunner]:
        runner, segments = self.runner, plan.segments
        options = specialize_options(plan.program, runner.uses_inductor)
        is_unchanged = (
            len(plan.program.results) == runner.result_count
            and not plan.leaves
            and (options == plan.program.options or not segments)
        )
        outputs = [sorted(segment.outputs) for segment in segments]
        if not may_add_results or (
            is_unchanged
            and not plan.hooks
            and outputs == [list(runner.whole_segment.differentiable_outputs)]
        ):
            return (
                [runner.whole_segment]
                if runner.whole_segment.differentiable_outputs
                else []
            )
        stages = [
            runner.partition.build_segment_backward(segment)
            for segment in segments
            if is_unchanged
        ]
        if not is_unchanged or not all(stages):
            partition = Partition(replace(plan.program, options=options), segments)
            partition.budget_error = runner.partition.budget_error
            self.runner = runner = runner.create_for_partition(partition)
            stages = [
                runner.partition.build_segment_backward(segment) for segment in segments
            ]
        nodes = []
        for segment, stage in zip(segments, stages, strict=True):
            assert stage is not None
            nodes.append(runner.make_segment_runner(segment, *stage))
        return nodes

    def _find_ancestors(self, indices: Sequence[int]) -> dict[int, list[int]]:
        """Map each of the result `indices` to the others that it is computed from."""
        program = self._plan.program
        values = {index: program.results[index].value for index in indices}
        ancestors = defaultdict(list)
        for ancestor, value in values.items():
            if value in self._input_indices:  # an edge of the node, so it is connected
                continue
            descendants = find_active_values([value], program.tape.steps) - {value}
            for index in indices:
                if values[index] in descendants:
                    ancestors[index].append(ancestor)
        return ancestors

    def _is_computed(self, index: int) -> bool:
        """Return whether result `index` is a new tensor: not an input, view or duplicate."""
        value = self._plan.program.results[index].value
        return index < len(self._captured.mutations) or (
            value not in self._plan.views and self._locate(value) == (_RESULTS, index)
        )

    def _locate(self, value: Value) -> Location:
        plan = self._plan
        if value in plan.input_indices:
            return _CALLER_INPUTS, plan.input_indices[value]
        return _RESULTS, plan.result_indices[value]

    def _locate_edge(self, value: Value) -> Location:
        first_value = self.runner.program.tape.annotations.get_first_value(value)
        if first_value in self._input_indices:
            return _INPUTS, self._input_indices[first_value]
        return _RESULTS, self._plan.result_indices[value]

    def _add_unattached_result(self, index: int, value: Value) -> None:
        if value in self._plan.leaves:
            self.actions.append(partial(_make_leaf, index))
        self._add_dependent_actions((_RESULTS, index))

    def _locate_slot(self, value: Value) -> tuple[int, ViewPath | None]:
        """Return the input index and view path of `value`, or its result index and None."""
        references = self.runner.program.tape.annotations.references
        if path := trace_reference(value, references):
            return self._input_indices[references[path.base]], path
        return self._plan.result_indices[value], None

    def _add_hooks(self, value: Value, location: Location) -> None:
        for hook in self._plan.hooks:
            if hook.inputs[0] is value:
                slots = list(map(self._locate_slot, hook.saved))
                self.actions.append(
                    partial(_register_hook, hook.backward, slots, location)
                )

    def _add_dependent_actions(self, location: Location) -> None:
        """Add the actions that must follow once the tensor at `location` is attached."""
        plan, (list_index, index) = self._plan, location
        results, annotations = (
            plan.program.results,
            plan.program.tape.annotations,
        )
        if list_index == _RESULTS:
            output_index = index - len(self._captured.mutations)
            if tensor_class := self._effects.output_classes.get(output_index):
                self.actions.append(partial(_set_class, index, tensor_class))
            if index in self._written_inputs:
                input_index = self._written_inputs[index]
                is_detached = input_index in self._effects.detached
                self.actions.append(
                    partial(_write_input, input_index, index, is_detached)
                )
                self._add_dependent_actions((_CALLER_INPUTS, input_index))
            first_value = annotations.get_first_value(results[index].value)
            if first_value not in self._input_indices:
                self._add_hooks(first_value, location)
            if first_value in annotations.retained:
                self.actions.append(partial(_retain_grad, index))
        for duplicate in self._duplicates.get(location, ()):
            self.actions.append(partial(_copy_reference, location, duplicate))
        for value, path in self._views.pop(location, ()):
            numbers = {size: plan.result_indices[size] for size in path.get_numbers()}
            target = plan.result_indices[value]
            self.actions.append(partial(_make_view, location, path, numbers, target))
            self._add_dependent_actions((_RESULTS, target))

    @cached_property
    def _duplicates(self) -> dict[Location, list[int]]:
        """Maps a location to the indices of the outputs that are the same tensor."""
        duplicates = defaultdict(list)
        graph_arguments = self._plan.program.results
        for index in range(len(self._captured.mutations), len(graph_arguments)):
            if (location := self._locate(graph_arguments[index].value)) != (
                _RESULTS,
                index,
            ):
                duplicates[location].append(index)
        return duplicates


def _get_tensor(frame: Any, location: Location) -> Any:
    return frame[location[0]][location[1]]


def _attach_segment(node: SegmentRunner, locations: list[Location], frame: Any) -> None:
    if torch.is_grad_enabled():
        edges = [frame[list_index][index] for list_index, index in locations]
        node.attach(frame.results, frame.saved, frame.state, edges)


def _mark_dependency(index: int, ancestor_indices: list[int], frame: CallFrame) -> None:
    ancestors = [frame.results[ancestor] for ancestor in ancestor_indices]
    for ancestor_index, ancestor in zip(ancestor_indices, ancestors, strict=True):
        expose_output(frame.results[index].grad_fn, ancestor_index, ancestor)
    frame.results[index] = mark_dependency(frame.results[index], ancestors)


def _make_leaf(index: int, frame: CallFrame) -> None:
    if torch.is_grad_enabled():
        frame.results[index] = frame.results[index].detach().requires_grad_()


def _set_class(index: int, tensor_class: type[Tensor], frame: CallFrame) -> None:
    frame.results[index] = frame.results[index].as_subclass(tensor_class)


def _write_input(
    input_index: int, result_index: int, is_detached: bool, frame: CallFrame
) -> None:
    """Copy a result into its input. `is_detached` is set if the model called `detach_()`."""
    tensor, result = frame.caller_inputs[input_index], frame.results[result_index]
    if is_detached:
        tensor.detach_()
    elif (
        tensor.is_leaf
    ):  # autograd permits the write only after `requires_grad_(False)`
        tensor.requires_grad_(False)
    frame.results[result_index] = tensor.copy_(result)
    expose_output(result.grad_fn, result_index, tensor)


def _register_hook(
    backward: Any,
    slots: list[tuple[int, ViewPath | None]],
    location: Location,
    frame: CallFrame,
) -> None:
    if (tensor := _get_tensor(frame, location)).requires_grad:
        items = [
            (
                path.replay(frame.caller_inputs[index], {})
                if path
                else map_leaves(Tensor, Tensor.detach, frame.results[index])
            )
            for index, path in slots
        ]
        tensor.register_hook(partial(backward.call_hook, items))


def _retain_grad(index: int, frame: CallFrame) -> None:
    if frame.results[index].requires_grad:
        frame.results[index].retain_grad()


def _copy_reference(location: Location, index: int, frame: CallFrame) -> None:
    frame.results[index] = _get_tensor(frame, location)


def _make_view(
    location: Location,
    path: ViewPath,
    numbers: dict[Value, int],
    index: int,
    frame: CallFrame,
) -> None:
    base, (list_index, base_index) = _get_tensor(frame, location), location
    if not path.views[-1].active:
        base = base.detach()
    sizes = {
        value: frame.results[result_index] for value, result_index in numbers.items()
    }
    try:
        frame.results[index] = path.replay(base, sizes)
    except RuntimeError:
        if (
            list_index != _CALLER_INPUTS
            or base.stride() == frame.inputs[base_index].stride()
        ):
            raise
        # The caller's strides allow no such view, so `reshape` copies in eager too.
        contiguous_base = torch.empty_like(frame.inputs[base_index]).copy_(base)
        frame.results[index] = path.replay(contiguous_base, sizes)
