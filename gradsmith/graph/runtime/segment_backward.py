"""Runs the backward of one segment, which yields its gradients group by group."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from gradsmith.graph.autodiff import callbacks
from gradsmith.graph.autodiff.program import Derivative, Segment
from gradsmith.graph.ir.graph import Subgraph
from gradsmith.graph.passes.channels_last import restore_saved_layouts
from gradsmith.graph.passes.gradient_emission import (
    EmissionSchedule,
    get_min_group_bytes,
)
from gradsmith.graph.runtime import anomaly, inductor
from gradsmith.graph.runtime.absent_gradients import find_absent_values
from gradsmith.graph.runtime.compiler import Executable, compile_stage
from gradsmith.graph.runtime.forward_runner import ForwardRunner, call_without_modes
from gradsmith.graph.tracing.session import acquire_build_lock

type Indices = tuple[int, ...]
#: Yields the gradients of each group of edges. Each step runs a part of the backward.
type GradientStream = Iterator[Sequence[Tensor | None]]


class _CompiledBackward(NamedTuple):
    run: Executable
    stage: Subgraph
    derivative: Derivative


class SegmentBackward:
    """The backward `stage` of `segment`, and its variants for fewer tangents or edges."""

    def __init__(
        self,
        runner: ForwardRunner,
        segment: Segment,
        stage: Subgraph,
        derivative: Derivative,
        is_whole: bool,
    ) -> None:
        self.runner, self.segment = runner, segment
        self._stage, self._derivative, self._is_whole = stage, derivative, is_whole
        #: The indices of the results that have a tangent.
        self.tangent_indices = tuple(derivative.tangents)
        self.saved_inputs = stage.inputs[: len(stage.inputs) - len(derivative.tangents)]
        self.has_callbacks = any(node.op is callbacks.CALL for node in stage.nodes)
        min_bytes = (
            inductor.MIN_GROUP_BYTES
            if runner.uses_inductor
            else get_min_group_bytes(runner.program)
        )
        #: The keys of the segment's inputs that get a gradient, in groups, earliest first.
        self.edge_groups = (
            self._schedule_emissions(stage, derivative).group_gradients(min_bytes)
            if derivative.gradients
            else [list(segment.inputs)]
        )
        self.edges = tuple(chain.from_iterable(self.edge_groups))
        self._variants: dict[
            tuple[Indices, Indices, bool], _CompiledBackward | None
        ] = {}

    def _schedule_emissions(
        self, stage: Subgraph, derivative: Derivative
    ) -> EmissionSchedule:
        get_first_value = self.runner.program.tape.annotations.get_first_value
        primals = {
            key: get_first_value(self.segment.inputs[key].value)
            for key in derivative.gradients
        }
        return EmissionSchedule(stage, primals)

    def start_backward(
        self,
        saved: list[Any],
        grads: dict[int, Tensor],
        required_edges: Indices,
        make_zeros: Any,
    ) -> GradientStream:
        """Return the gradients for the tangents `grads`. This takes ownership of `saved`.

        `make_zeros(index)` returns a tangent for a result that needs one and has none.
        """
        module = self.runner.get_edited_module("backward") if self._is_whole else None
        variant = None if module else self._get_variant(tuple(grads), required_edges)
        if variant is None:
            variant = self._get_variant(self.tangent_indices, self.edges)
            assert variant is not None
        saved += [
            make_dense(grads[index]) if index in grads else make_zeros(index)
            for index in variant.derivative.tangents
        ]
        if module:
            results = call_without_modes(module, *saved)
            return self.group_gradients(variant.derivative, results)
        stream: GradientStream = variant.run(saved)
        return self._drop_absent(variant, stream) if self.has_callbacks else stream

    def group_gradients(
        self, derivative: Derivative, results: Sequence[Any]
    ) -> GradientStream:
        """Return a stream of `results`, which are all the gradients of `derivative`."""
        gradients = dict(zip(derivative.gradients, results, strict=True))
        return ([gradients.pop(key, None) for key in keys] for keys in self.edge_groups)

    def _drop_absent(
        self, variant: _CompiledBackward, stream: GradientStream
    ) -> GradientStream:
        """Replace with None each gradient that derives only from a callback's None."""
        absent_results: set[tuple[int, int]] = set()
        arguments = dict(
            zip(variant.derivative.gradients, variant.stage.outputs, strict=True)
        )

        def compute_group(keys: Sequence[int]) -> Sequence[Tensor | None]:
            with callbacks.collect_absent_results() as new_results:
                gradients = next(stream)
            absent_results.update(new_results)
            if not absent_results:
                return gradients
            values = find_absent_values(variant.stage, absent_results)
            return [
                (
                    None
                    if key in arguments and arguments[key].value in values
                    else gradient
                )
                for key, gradient in zip(keys, gradients, strict=True)
            ]

        return map(compute_group, self.edge_groups)

    def _get_variant(
        self, tangent_indices: Indices, required_edges: Indices
    ) -> _CompiledBackward | None:
        """Return the backward for only `tangent_indices` and `required_edges`, or None.

        Absent tangents are skipped, because zeros cost time and 0 * inf is NaN.
        """
        key = tangent_indices, required_edges, anomaly.is_checking_nan()
        if key not in self._variants:
            with acquire_build_lock():
                self._variants[key] = self._compile_variant(*key)
        return self._variants[key]

    def _compile_variant(
        self, tangent_indices: Indices, required_edges: Indices, checks_nan: bool
    ) -> _CompiledBackward | None:
        stage, derivative = self._stage, self._derivative
        if (tangent_indices, required_edges) != (self.tangent_indices, self.edges):
            derivation = self.runner.partition.build_segment_backward(
                self.segment, tangent_indices, required_edges, self.saved_inputs
            )
            if derivation is None:
                return None
            stage, derivative = derivation
        schedule = self._schedule_emissions(stage, derivative)
        emitting_stage = restore_saved_layouts(
            schedule.insert_emissions(self.edge_groups),
            self.runner.channels_last_values,
        )
        if checks_nan:
            emitting_stage = anomaly.insert_nan_checks(emitting_stage)
        elif self.runner.uses_inductor:
            emitting_stage = inductor.fuse_stage(emitting_stage)
        return _CompiledBackward(compile_stage(emitting_stage), stage, derivative)


def make_dense(tangent: Tensor) -> Tensor:
    if tangent.is_sparse:
        tangent = tangent.to_dense()
    return tangent.contiguous().resolve_conj()
