"""Describes the joint graph of a capture as a `FlatProgram`."""

from dataclasses import replace

from torch import fx

from gradsmith.errors import UnsupportedError
from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.export.exported_program import FlatProgram, ProgramInput
from gradsmith.graph.fx.builder import FxBuilder
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.passes.partition import Partition
from gradsmith.graph.tracing.session import acquire_build_lock


def build_joint_program(captured: CaptureResult, partition: Partition) -> FlatProgram:
    """Return a new joint graph of `partition`, which is a partition of `captured`.

    Outputs are named `output.INDEX`. The tangent of an output, and the gradient of an
    input, has its name followed by `.grad`.
    """
    for hook in captured.program.tape.annotations.hooks:
        raise UnsupportedError(
            f"{hook.provenance}: the model registers the {hook.name}, and a file cannot "
            "hold its Python code. Express it as an autograd.Function of tensor ops."
        )
    sources = {source.graph_argument.value: source for source in captured.sources}
    inputs = [
        ProgramInput(
            kind,
            str(target),
            sources[value].real if value in sources else value.literal,
        )
        for kind, target, value, _ in partition.forward.inputs
    ]
    values = [argument.value for argument in partition.forward.inputs]
    mutated_indices = [
        values.index(captured.sources[index].graph_argument.value)
        for index, _ in captured.mutations
    ]
    result_names = [
        f"{target}.updated" if kind == Kind.MUTATION else f"output.{target}"
        for kind, target, _, _ in captured.program.results
    ]
    inputs += [
        ProgramInput(Kind.TANGENT, f"{result_names[index]}.grad")
        for index in partition.derivative.tangents
    ]
    output_names = result_names[len(mutated_indices) :]
    output_names += [
        f"{gradient.target}.grad" for gradient in partition.backward.outputs
    ]
    graph: fx.Graph = FxBuilder(partition).build_joint().graph
    return FlatProgram(graph, inputs, mutated_indices, output_names)


def build_primitive_joint_program(captured: CaptureResult) -> FlatProgram:
    """Return the joint graph of `captured`, differentiated and lowered to primitives."""
    program = captured.program
    options = replace(program.options, primitives=True)
    with acquire_build_lock():
        return build_joint_program(
            captured, Partition(replace(program, options=options))
        )
