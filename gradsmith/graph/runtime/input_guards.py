"""Checks the layouts of a call's inputs against those that the graphs were built for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import GuardError, SharedMemory
from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import get_storage_owner
from gradsmith.graph.passes.simplify import AS_STRIDED_OPS
from gradsmith.graph.runtime.runner import Runner

_AS_STRIDED_READS = ("aten::as_strided", "aten::as_strided_copy")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_STRIDE_QUERIES = ("stride", "is_contiguous", "dim_order")


class InputGuards:
    def __init__(self, captured: CaptureResult, runner: Runner, is_exact: bool) -> None:
        """`is_exact` rejects other strides. Otherwise they are copied where that is safe."""
        self._graph_inputs = graph_inputs = captured.program.inputs
        self._sizes = captured.program.tape.sizes
        # Differentiation adds conditions to the sizes of the capture that `runner` has.
        self._graph_program = runner.program
        self._expected_layouts = [
            graph_input.value.layout for graph_input in graph_inputs
        ]
        wrt = set(runner.program.wrt)
        self._frozen_indices = [
            index
            for index, graph_input in enumerate(graph_inputs)
            if graph_input.value.layout
            and graph_input.value.layout.is_differentiable
            and index not in wrt
            and captured.wrt is None
            and not is_exact
        ]
        names = captured.reads.snapshot.loaded_names
        nodes = runner.partition.forward.nodes + runner.partition.backward.nodes
        self._reads_offsets = "storage_offset" in names
        self._checks_offsets = self._reads_offsets or any(
            node.op.name in AS_STRIDED_OPS for node in nodes
        )
        self._as_strided_bases = _find_as_strided_bases(captured.program.tape.steps)
        self._complex_indices = [
            index
            for index, layout in enumerate(self._expected_layouts)
            if layout and layout.dtype.is_complex
        ]
        self._written_indices = [
            index for index, assigned in captured.mutations if not assigned
        ]
        self._rejects_strides = is_exact or not names.isdisjoint(_STRIDE_QUERIES)
        #: Inputs that share the traced tensor of an earlier one, so the graphs ignore them.
        self._duplicate_indices = {
            index
            for index, source in enumerate(captured.sources)
            if source.is_duplicate
        }
        self._argument_indices = [
            index
            for index, graph_input in enumerate(graph_inputs)
            if graph_input.kind == Kind.INPUT
        ]
        #: Set once the written inputs are known to be state that overlaps no other state.
        self._written_storages: set[int] = set()
        self._unchecked_indices: Sequence[int] = range(len(graph_inputs))
        #: A native check that passes for tensors like the last that needed no conversion.
        self._has_graph_layouts: Callable[..., bool] = lambda *tensors: False

    def conform_inputs(self, caller_inputs: list[Any]) -> list[Any]:
        """Return `caller_inputs` in the layouts of the graphs, or raise GuardError."""
        inputs = list(caller_inputs)
        if not self._has_graph_layouts(*inputs):
            self._conform_layouts(inputs)
        for index in self._complex_indices:
            inputs[index] = inputs[index].resolve_conj()
        if self._frozen_indices and torch.is_grad_enabled():
            for index in self._frozen_indices:
                if (
                    caller_inputs[index].requires_grad
                    and index not in self._duplicate_indices
                ):
                    raise GuardError(
                        f"`{self._get_input_name(index)}` requires grad",
                        "one that does not",
                    )
        if self._written_indices:
            self._check_no_overlap(caller_inputs)
        return inputs

    def _conform_layouts(self, inputs: list[Any]) -> None:
        """Replace each element of `inputs` whose layout differs from that of its graph input."""
        has_graph_layouts = self._sizes is None and not self._checks_offsets
        layouts = self._find_layouts(inputs)
        for index, (tensor, layout) in enumerate(zip(inputs, layouts, strict=True)):
            if layout is None:
                has_graph_layouts = False
            elif (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) != layout[
                :4
            ] or (self._checks_offsets and tensor.storage_offset() != layout.offset):
                inputs[index] = self._conform(index, tensor, layout)
                has_graph_layouts = False
        if has_graph_layouts and all(type(x) in _PLAIN_TYPES for x in inputs):
            self._has_graph_layouts = internals.guards.make_tensor_check(inputs)

    def check_shapes(self, caller_inputs: list[Any]) -> None:
        for index, layout in enumerate(self._find_layouts(caller_inputs)):
            if layout is not None:
                self._check_properties(index, caller_inputs[index], layout, ("shape",))

    def _find_layouts(self, caller_inputs: list[Any]) -> Sequence[Any]:
        if self._sizes is None:
            return self._expected_layouts
        program = self._graph_program
        if program.tape.sizes not in (None, self._sizes):
            program.tape.sizes.resolve_layouts(program.inputs, caller_inputs)
        return self._sizes.resolve_layouts(self._graph_inputs, caller_inputs)

    def _get_input_name(self, index: int) -> Any:
        return self._graph_inputs[index].target

    def _check_properties(
        self, index: int, tensor: Tensor, layout: Layout, names: Sequence[str]
    ) -> None:
        actual_layout = Layout.from_tensor(tensor)
        for name in names:
            actual, expected = getattr(actual_layout, name), getattr(layout, name)
            if actual != expected:
                raise GuardError(
                    f"`{self._get_input_name(index)}` has {name} {actual}",
                    f"{name} {expected}",
                )

    def _conform(self, index: int, tensor: Tensor, layout: Layout) -> Tensor:
        """Return a view or a copy of `tensor` with the strides of `layout`."""
        self._check_properties(index, tensor, layout, ("shape", "dtype", "device"))
        actual = Layout.from_tensor(tensor)
        shape, stride, _, _, offset = layout
        has_same_strides = actual.has_same_strides(layout)
        if has_same_strides and not (self._checks_offsets and actual.offset != offset):
            return tensor if len(shape) < 3 else tensor.as_strided(shape, stride)
        graph_input = self._graph_inputs[index]
        has_explicit_offset = self._as_strided_bases.get(graph_input.value)
        if has_same_strides:
            is_rejected = bool(has_explicit_offset) or self._reads_offsets
        elif (
            has_explicit_offset is not None or actual.has_internal_overlap()
        ):  # traced as contiguous
            is_rejected = has_explicit_offset is not None or (
                self._rejects_strides and not graph_input.any_strides
            )
        else:
            # Strides decide whether `contiguous` and `reshape` return an alias.
            is_rejected = (
                self._rejects_strides
                or index in self._written_indices
                or not layout.has_same_strides(layout.contiguous())
            )
        if is_rejected:
            raise GuardError(
                f"`{graph_input.target}` has strides {actual.stride} from offset {actual.offset}",
                f"{stride} from {offset}, on which the model may rely",
            )
        buffer = tensor.new_empty(max(layout.get_storage_size(), 0))
        return buffer.as_strided(shape, stride, offset).copy_(tensor)

    def _check_no_overlap(self, caller_inputs: list[Any]) -> None:
        """Raise SharedMemory if a mutated input overlaps another input."""
        indices_by_storage: dict[int, list[int]] = {}
        for index in self._unchecked_indices:
            if (
                isinstance(caller_inputs[index], Tensor)
                and index not in self._duplicate_indices
            ):
                storage_id = internals.tensors.get_storage_id(caller_inputs[index])
                indices_by_storage.setdefault(storage_id, []).append(index)
        if self._written_storages and self._written_storages.isdisjoint(
            indices_by_storage
        ):
            return
        for index in self._written_indices:
            for other in indices_by_storage.get(
                internals.tensors.get_storage_id(caller_inputs[index]), ()
            ):
                if other != index and _has_overlap(
                    caller_inputs[index], caller_inputs[other]
                ):
                    raise SharedMemory(
                        f"`{self._get_input_name(index)}` is written to and shares memory with "
                        f"`{self._get_input_name(other)}`. Pass a clone of one of them."
                    )
        if set(self._written_indices).isdisjoint(self._argument_indices):
            # The storages of the state do not change.
            self._unchecked_indices = self._argument_indices
            self._written_storages = {
                internals.tensors.get_storage_id(caller_inputs[index])
                for index in self._written_indices
            }


def _find_as_strided_bases(steps: Sequence[Any]) -> dict[Value, bool]:
    """Map each base that `as_strided` reads to whether a call passes an offset."""
    bases: dict[Value, bool] = {}
    for step in steps:
        if isinstance(step, Node) and step.op.name in _AS_STRIDED_READS:
            tensor, *_, offset = step.op.bind(step.args, step.kwargs)
            owner = get_storage_owner(tensor)
            bases[owner] = bases.get(owner, False) or offset is not None
    return bases


def _has_overlap(first: Tensor, second: Tensor) -> bool:
    def get_byte_range(x: Tensor) -> tuple[int, int]:
        layout = Layout.from_tensor(x)
        return (
            layout.offset * x.element_size(),
            layout.get_storage_size() * x.element_size(),
        )

    (start, end), (other_start, other_end) = get_byte_range(first), get_byte_range(
        second
    )
    return start < other_end and other_start < end
