"""Runs the graphs for one call, and applies the call's effects on tensors."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import GuardError, UnsupportedError
from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.capture.tensor_effects import (
    InputWriteMode,
    TensorEffects,
    get_function_mode_classes,
)
from gradsmith.graph.runtime.attachment import AttachmentSchedule, CallFrame
from gradsmith.graph.runtime.runner import Runner


class Invocation:
    """Runs the calls that one capture is valid for."""

    def __init__(self, captured: CaptureResult, runner: Runner) -> None:
        self.captured, self.runner = captured, runner
        self.effects: TensorEffects = captured.tensor_effects
        graph_arguments = runner.program.results
        #: The index of each written input, and whether its new value has a gradient.
        is_write_active = {
            index: graph_argument.value.active
            for (index, is_assignment), graph_argument in zip(
                captured.mutations, graph_arguments, strict=False
            )
            if not is_assignment
        }
        # A backward with create_graph=True needs the original values of these inputs.
        self._copied_indices = [
            index
            for index, is_active in is_write_active.items()
            if is_active or index in runner.read_input_indices
        ]
        #: The inputs that the model detaches, and then writes to differentiably.
        self._reattached_indices = [
            index for index in self.effects.detached if is_write_active.get(index)
        ]
        self._schedule = AttachmentSchedule(captured, runner, may_add_results=True)

    @cached_property
    def _edited_schedule(self) -> AttachmentSchedule:
        return AttachmentSchedule(self.captured, self.runner, may_add_results=False)

    def run(
        self, caller_inputs: list[Any], inputs: list[Any]
    ) -> tuple[list[Any], Sequence[Any]]:
        """Return the flat outputs, and the runner's results beyond those of the program.

        `caller_inputs` holds the caller's tensors, and `inputs` holds them in the built
        layouts.
        """
        effects = self.effects
        self._check_context()
        if not (effects.subclassed or effects.output_classes or effects.function_modes):
            return self._run(caller_inputs, inputs)
        with internals.dispatch.disable_torch_function():
            for index in effects.subclassed:
                inputs[index] = inputs[index].as_subclass(Tensor)
            return self._run(caller_inputs, inputs)

    def _check_context(self) -> None:
        """Raise `GuardError` if the function modes or the constant tensors have changed."""
        effects = self.effects
        has_modes = effects.function_modes or internals.dispatch.count_function_modes()
        if (
            has_modes
            and (modes := get_function_mode_classes()) != effects.function_modes
        ):
            raise GuardError(
                f"the function modes are {modes}", str(effects.function_modes)
            )
        for tensor, contents in effects.contents:
            if not torch.equal(tensor, contents):
                raise GuardError(
                    "a tensor that the model reads with tolist() or numpy() has changed",
                    "its earlier values",
                )

    def _run(
        self, caller_inputs: list[Any], inputs: list[Any]
    ) -> tuple[list[Any], Sequence[Any]]:
        effects, schedule = self.effects, self._schedule
        get_edited_module = self.runner.get_edited_module
        if schedule.has_own_graphs and (
            get_edited_module("forward") or get_edited_module("backward")
        ):
            schedule = self._edited_schedule
        for index in self._reattached_indices:
            self._check_not_retained(index, caller_inputs[index])
        for index in effects.activated:
            caller_inputs[index].requires_grad_()
            if not inputs[index].requires_grad:  # a copy with other strides
                inputs[index] = inputs[index].clone().copy_(caller_inputs[index])
        for index in self._copied_indices:
            inputs[index] = inputs[index].clone()
        results, saved, state = schedule.runner.run_forward(inputs, caller_inputs)
        if self.captured.mutations:
            self._write_inputs(caller_inputs, results)
        for index in effects.retained:
            caller_inputs[index].retain_grad()
        frame = CallFrame(caller_inputs, inputs, results, saved, state)
        for action in schedule.actions:
            action(frame)
        for index in effects.deactivated:
            if caller_inputs[index].grad_fn:
                caller_inputs[index].detach_()
            else:
                caller_inputs[index].requires_grad_(False)
        captured = self.captured
        for (index, is_assignment), value in zip(
            captured.mutations, results, strict=False
        ):
            if is_assignment:
                for table, key in captured.sources[index].state_slots:
                    table[key] = value
        for index in effects.no_grad_views:
            index += len(captured.mutations)
            results[index] = results[index].detach().requires_grad_()
        end = len(captured.program.results)
        return (
            results[len(captured.mutations) : end],
            results[end : self.runner.result_count],
        )

    def _check_not_retained(self, index: int, tensor: Tensor) -> None:
        """Raise `UnsupportedError` if the input `tensor` retains its gradient in this call."""
        if tensor.retains_grad or (
            index in self.effects.retained and not tensor.is_leaf
        ):
            raise UnsupportedError(
                f"The model detaches and then writes to `{self.runner.program.inputs[index].target}`, "
                "on which retain_grad() was called. Autograd does not define that "
                "gradient; write to a clone."
            )

    def _write_inputs(self, caller_inputs: list[Any], values: list[Any]) -> None:
        """Apply the mutations that autograd does not record."""
        targets, sources = [], []
        mutations = zip(
            self.captured.mutations, self.runner.program.results, values, strict=False
        )
        for (index, is_assignment), graph_argument, value in mutations:
            tensor, mode = caller_inputs[index], self.effects.write_modes.get(index)
            if is_assignment or value is tensor:
                continue
            if mode is InputWriteMode.DATA_ASSIGNMENT or mode is InputWriteMode.SET:
                tensor.data = value
                if mode is InputWriteMode.SET:
                    torch.autograd.graph.increment_version(tensor)
            elif not graph_argument.value.active:
                targets.append(tensor if mode is None else tensor.data)
                sources.append(value)
        if targets:
            with torch.no_grad():
                internals.dispatch.copy_tensors(targets, sources)
