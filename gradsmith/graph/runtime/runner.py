"""Runs a partitioned program: the forward directly, and the backward as autograd nodes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from gradsmith.graph.autodiff.program import Derivative, Segment
from gradsmith.graph.ir.graph import Subgraph
from gradsmith.graph.passes.partition import Partition
from gradsmith.graph.runtime.autograd_function import SegmentRunner
from gradsmith.graph.runtime.forward_runner import ForwardRunner
from gradsmith.graph.runtime.segment_backward import SegmentBackward


class Runner(ForwardRunner):
    """Runs the forward of a partition, and attaches its results to autograd."""

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        """Return the program's results, attached to the inputs as one segment."""
        results, saved, state = self.run_forward(inputs, None)
        whole = self.whole_segment
        if whole.differentiable_outputs and torch.is_grad_enabled():
            whole.attach(results, saved, state, [inputs[key] for key in whole.edges])
        return results

    @cached_property
    def whole_segment(self) -> SegmentRunner:
        """The runner of the whole backward as one segment."""
        stage, derivative = self.partition.backward, self.partition.derivative
        segment = self.program.to_segment()
        return self.make_segment_runner(segment, stage, derivative, is_whole=True)

    def make_segment_runner(
        self,
        segment: Segment,
        stage: Subgraph,
        derivative: Derivative,
        is_whole: bool = False,
    ) -> SegmentRunner:
        backward = SegmentBackward(self, segment, stage, derivative, is_whole)
        return SegmentRunner(backward, Runner)

    def create_for_partition(self, partition: Partition) -> Runner:
        """Return a runner of `partition` that uses the same compiler."""
        return Runner(partition, uses_inductor=self.uses_inductor)
