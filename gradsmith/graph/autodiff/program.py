"""A traced function, and its derivatives."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradsmith.graph.autodiff.reverse_mode import ReversePass, find_active_values
from gradsmith.graph.ir.graph import GraphArgument
from gradsmith.graph.ir.node import CustomGradient, NodeProvenance, Step, Value
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.ir.traversal import get_at_path, substitute_arguments
from gradsmith.graph.tracing.options import BuildOptions
from gradsmith.graph.tracing.session import activate_tracer
from gradsmith.graph.tracing.tape import Tape
from gradsmith.graph.tracing.tracer import Tracer


class Segment(NamedTuple):
    """A subset of a program's steps that is differentiated as one autograd node."""

    steps: list[Step]
    #: The values that get a gradient, by the keys of `Derivative.gradients`.
    inputs: dict[int, GraphArgument]
    #: The values that have a tangent, by their index among the program's results.
    outputs: dict[int, GraphArgument]


class Derivative(NamedTuple):
    """The backward of a program or a segment."""

    #: Holds only the steps of the backward.
    tape: Tape
    #: `tangents` is keyed by result index, and `gradients` by input index.
    tangents: dict[int, GraphArgument]
    gradients: dict[int, GraphArgument]
    fallbacks: list[str]


@dataclass
class Program:
    """A tape with its inputs and results."""

    tape: Tape
    inputs: list[GraphArgument]
    #: The mutations, then the outputs.
    results: list[GraphArgument]
    #: The indices of the inputs that get a gradient.
    wrt: list[int]
    options: BuildOptions
    #: The fallbacks taken by gradients that the program itself computes.
    fallbacks: list[str] = field(default_factory=list)

    def to_segment(self) -> Segment:
        """Return the whole program as one segment."""
        inputs = {index: self.inputs[index] for index in self.wrt}
        return Segment(self.tape.steps, inputs, dict(enumerate(self.results)))

    def differentiate(
        self,
        output_indices: Collection[int] | None = None,
        wrt_indices: Sequence[int] | None = None,
        keeps_history: bool = False,
        segment: Segment | None = None,
    ) -> Derivative:
        """Run the reverse pass over `segment`, which defaults to the whole program.

        `output_indices` selects the results that have a tangent, and `wrt_indices` the
        inputs that get a gradient. Both default to all. With `keeps_history`, the
        derivative can be differentiated again.
        """
        steps, inputs, outputs = segment or self.to_segment()
        wrt_indices = list(inputs) if wrt_indices is None else wrt_indices
        wrt = [inputs[index].value for index in wrt_indices]
        active_values = find_active_values(wrt, steps)
        tangents = {}
        for index, graph_argument in outputs.items():
            if graph_argument.value in active_values and (
                output_indices is None or index in output_indices
            ):
                tangent = Value(graph_argument.value.layout.contiguous())
                tangent.active = keeps_history
                tangents[index] = GraphArgument(
                    Kind.TANGENT, graph_argument.target, tangent, True
                )
        cotangents = [
            (outputs[index].value, graph_argument.value)
            for index, graph_argument in tangents.items()
        ]
        absent = (
            []
            if output_indices is None
            else [
                graph_argument.value
                for index, graph_argument in outputs.items()
                if index not in output_indices
            ]
        )
        tracer = Tracer(self.tape.fork(keeps_history))
        tracer.tape.provenance = NodeProvenance()
        reverse_pass = ReversePass(tracer, self.options)
        with activate_tracer(tracer, autocast=False):
            grads = reverse_pass.run(steps, cotangents, wrt, absent)
        gradients = {
            index: GraphArgument(Kind.GRADIENT, inputs[index].target, grad)
            for index, grad in zip(wrt_indices, grads, strict=True)
            if grad is not None
        }
        hooks = [step.name for step in self.tape.annotations.hooks]
        fallbacks = list(dict.fromkeys(self.fallbacks + reverse_pass.fallbacks + hooks))
        return Derivative(tracer.tape, tangents, gradients, fallbacks)

    def differentiate_segments(self, segments: Sequence[Segment]) -> Derivative:
        """Return the derivatives of `segments` on one tape, with graph_arguments numbered in order."""
        merged = Derivative(self.tape.fork(False), {}, {}, [])
        for segment in segments:
            tape, tangents, gradients, _ = self.differentiate(segment=segment)
            merged.tape.steps += tape.steps
            merged.tape.numbers |= tape.numbers
            merged.tape.sizes = tape.sizes or merged.tape.sizes
            merged.tangents.update(enumerate(tangents.values(), len(merged.tangents)))
            merged.gradients.update(
                enumerate(gradients.values(), len(merged.gradients))
            )
        return merged

    def build_joint(
        self,
        output_indices: Collection[int] | None = None,
        wrt_indices: Sequence[int] | None = None,
        segment: Segment | None = None,
    ) -> tuple[Program, Derivative]:
        """Return a differentiable program from the inputs and tangents to the gradients.

        The arguments are those of `differentiate`, whose result is returned too.
        """
        derivative = self.differentiate(output_indices, wrt_indices, True, segment)
        tape = derivative.tape
        tape.steps[:0] = self.tape.steps
        inputs = [*self.inputs, *derivative.tangents.values()]
        wrt = [*self.wrt, *range(len(self.inputs), len(inputs))]
        results = [
            GraphArgument(Kind.OUTPUT, index, graph_argument.value)
            for index, graph_argument in enumerate(derivative.gradients.values())
        ]
        program = Program(
            tape, inputs, results, wrt, self.options, derivative.fallbacks
        )
        return program, derivative

    def replay(self, tape: Tape, values: dict[Value, Any]) -> None:
        """Record the steps on `tape`, mapping inputs through `values`, and add the outputs."""

        def map_values(originals: Sequence[Value]) -> list[Value]:
            return [values.get(value, value) for value in originals]

        for step in self.tape.steps:
            tape.provenance = step.provenance._replace(forward=None)
            if isinstance(step, CustomGradient):
                inputs, outputs = map_values(step.inputs), map_values(step.outputs)
                tape.add_custom_gradient(
                    step._replace(
                        inputs=inputs, outputs=outputs, saved=map_values(step.saved)
                    )
                )
                continue
            result = tape.replay(step.op, *substitute_arguments(step, values))
            for output in step.outputs:
                values[output] = get_at_path(result, output.path)
