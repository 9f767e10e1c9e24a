"""Writes a `FlatProgram` as an ONNX model whose state is in its inputs and outputs."""

import importlib.util
from pathlib import Path

import torch

from gradsmith.errors import GradsmithError, UnsupportedError
from gradsmith.filesystem import replace_atomically
from gradsmith.graph.export.exported_program import (
    FlatProgram,
    build_exported_program,
    check_has_values,
)
from gradsmith.graph.ir.signature import Kind


def write_onnx_model(program: FlatProgram, path: Path) -> None:
    """Write `program` to `path`, and the initial state beside it with the suffix `.npz`.

    Parameters and buffers become inputs under their names, and the new value of a
    mutated input is the output `NAME.updated`. Constants are stored in the model.
    """
    if importlib.util.find_spec("onnxscript") is None:
        raise GradsmithError("Writing ONNX needs: pip install 'gradsmith[onnx]'")
    import numpy

    program, state = _convert_state_to_arguments(program)
    input_names = [entry.name for entry in program.inputs if not entry.is_state]
    if repeated := {name for name in input_names if input_names.count(name) > 1}:
        raise GradsmithError(
            f"`{min(repeated)}` names both an argument and a tensor of the model, and "
            "ONNX inputs need distinct names. Rename the argument."
        )
    try:
        onnx_program = torch.onnx.export(
            build_exported_program(program),
            input_names=input_names,
            output_names=program.output_names,
            verbose=False,
            # Its optimizer takes 1e-8 for 0, and so removes the addition of Adam's `eps`.
            optimize=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise UnsupportedError(
            f"PyTorch cannot convert the graph to ONNX: {error.__cause__ or error}"
        ) from error
    assert onnx_program is not None
    # NumPy has no bfloat16, and float32 holds each such value exactly.
    arrays = {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(
            force=True
        )
        for name, tensor in state.items()
    }
    with (
        replace_atomically(path) as model_path,
        replace_atomically(path.with_suffix(".npz")) as state_path,
        state_path.open("wb") as state_file,
    ):
        model_path.write_bytes(onnx_program.model_proto.SerializeToString())
        numpy.savez(state_file, **arrays)  # type: ignore[arg-type]


def _convert_state_to_arguments(
    program: FlatProgram,
) -> tuple[FlatProgram, dict[str, torch.Tensor]]:
    """Return a program with no mutations and only constants as state, and its old state."""
    placeholders = list(program.graph.find_nodes(op="placeholder"))
    constants, arguments, state = [], [], {}
    for index, entry in enumerate(program.inputs):
        if entry.kind == Kind.CONSTANT and index not in program.mutated_indices:
            constants.append((placeholders[index], entry))
            continue
        arguments.append((placeholders[index], entry._replace(kind=Kind.INPUT)))
        if entry.is_state:
            state[entry.name] = check_has_values(entry.name, entry.tensor)
    for node, _ in constants if arguments else ():
        arguments[0][0].prepend(node)
    updated_names = [
        f"{program.inputs[index].name}.updated" for index in program.mutated_indices
    ]
    inputs = [entry for _, entry in constants + arguments]
    output_names = updated_names + program.output_names
    return FlatProgram(program.graph, inputs, [], output_names), state
