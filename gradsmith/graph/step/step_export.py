"""Describes a captured training step as a `FlatProgram` with the user's names."""

from collections.abc import Iterator
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from gradsmith.graph.capture.arguments import Arguments
from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.export.exported_program import (
    FlatProgram,
    ProgramInput,
    build_exported_program,
)
from gradsmith.graph.export.joint_program import build_joint_program
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.passes.inplace_updates import UPDATE_MODULE
from gradsmith.graph.passes.partition import Partition
from gradsmith.graph.step.binding import Binding
from gradsmith.graph.step.step_program import STEP_KEY


def build_step_program(captured: CaptureResult, binding: Binding) -> FlatProgram:
    """Return the step's graph. docs/export.md lists the names of its inputs."""
    program = build_joint_program(captured, Partition(captured.program))
    names = {
        id(entry.tensor): entry.name.removeprefix("model.")
        for entry in program.inputs
        if entry.is_state
    }
    names |= _name_optimizer_tensors(binding, names)
    inputs = [
        entry._replace(name=names[id(entry.tensor)]) if entry.is_state else entry
        for entry in program.inputs
    ]
    return program._replace(inputs=inputs, output_names=["loss"])


def _name_optimizer_tensors(binding: Binding, names: dict[int, str]) -> dict[int, str]:
    """Return the name of each tensor by its id. `names` has those of the parameters."""
    result = {}
    for (group_index, name, index), tensor in binding.variables.items():
        suffixes = index, group_index if len(binding.groups) > 1 else None
        parts = [name, *(str(suffix) for suffix in suffixes if suffix is not None)]
        result[id(tensor)] = "_".join(parts)
    step_names: dict[int, str] = {}
    for _, parameter, state in binding.entries:
        for key, tensor in state.items():
            if key == STEP_KEY:
                suffix = f"_{len(step_names)}" if step_names else ""
                step_names.setdefault(id(tensor), f"{UPDATE_MODULE}.{key}{suffix}")
            else:
                result[id(tensor)] = f"{UPDATE_MODULE}.{names[id(parameter)]}.{key}"
    return result | step_names


def export_step(program: FlatProgram, arguments: Arguments) -> ExportedProgram:
    """Return `program` with its own copy of the state, called as `arguments` are."""
    placeholders: list[fx.Node] = list(program.graph.find_nodes(op="placeholder"))
    # AOTInductor would return the new value of a parameter, and not store it.
    inputs = [
        (
            ProgramInput(Kind.BUFFER, entry.name, entry.tensor.detach().clone())
            if entry.is_state and entry.tensor is not None
            else entry
        )
        for entry in program.inputs
    ]
    nodes = (
        node
        for node, entry in zip(placeholders, inputs, strict=True)
        if not entry.is_state
    )

    def make_call(leaves: Iterator[Any]) -> tuple[Any, Any]:
        named_arguments = arguments.structure.unflatten(leaves)
        return arguments.call(lambda *args, **kwargs: (args, kwargs), named_arguments)  # type: ignore[no-any-return]

    exported_program = build_exported_program(
        program._replace(inputs=inputs), make_call(nodes), returns_tuple=False
    )
    exported_program.example_inputs = make_call(leaf for _, leaf in arguments.leaves)
    return exported_program
