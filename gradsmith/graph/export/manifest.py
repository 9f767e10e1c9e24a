"""The manifest of a saved archive: what its exported program does not record.

docs/export.md describes the format.
"""

from typing import Any

from torch import Tensor, nn

from gradsmith import internals
from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.capture.tensor_state import LiftedInput
from gradsmith.graph.ir.pytree import Constant, Container, Structure
from gradsmith.graph.passes.partition import Partition
from gradsmith.version import __version__

FORMAT_VERSION = 1
MANIFEST_NAME = "gradsmith.json"


def build_manifest(captured: CaptureResult, partition: Partition) -> dict[str, Any]:
    """Return the manifest for the joint graph of `partition`, as JSON data."""
    program, model, arguments = captured.program, captured.model, captured.arguments
    indices = {
        argument.value: index for index, argument in enumerate(partition.forward.inputs)
    }
    input_indices = [indices[argument.value] for argument in program.inputs]
    persistent_names = model.state_dict() if isinstance(model, nn.Module) else {}
    sizes = program.tape.sizes
    return {
        "format": FORMAT_VERSION,
        "gradsmith": __version__,
        "training": getattr(model, "training", None),
        "fallbacks": partition.derivative.fallbacks,
        "positional_names": arguments.positional_names,
        "arguments": encode_structure(arguments.structure),
        "outputs": encode_structure(captured.output_structure),
        "dynamic_dims": {
            path: list(dims.items()) for path, dims in arguments.dynamic.items()
        },
        "size_conditions": sizes.encode_guards() if sizes else [],
        "inputs": [
            _describe_input(source, index, source.names[0] in persistent_names)
            for source, index in zip(captured.sources, input_indices, strict=True)
        ],
        "wrt": [input_indices[index] for index in program.wrt],
        "mutations": [input_indices[index] for index, _ in captured.mutations],
        "tangents": list(partition.derivative.tangents),
        "gradients": [input_indices[index] for index in partition.derivative.gradients],
    }


def _describe_input(source: LiftedInput, index: int, is_persistent: bool) -> Any:
    kind, _, value, _ = source.graph_argument
    get_hint = internals.fake_tensors.get_size_hint
    entry = {"index": index, "kind": kind, "names": source.names}
    if not isinstance(source.traced, Tensor):
        return entry | {"value": get_hint(value.number)}
    shape, stride, dtype, device, offset = value.layout
    return entry | {
        "shape": list(map(get_hint, shape)),
        "stride": list(map(get_hint, stride)),
        "offset": get_hint(offset),
        "dtype": str(dtype).removeprefix("torch."),
        "device": str(device),
        "persistent": is_persistent,
    }


def encode_structure(structure: Structure) -> Any:
    """Return `structure` as JSON data. A leaf is None."""
    if isinstance(structure, Constant):
        return encode_constant(structure.value)
    if not isinstance(structure, Container):
        return None
    keys, kind = structure.keys, structure.kind
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        container = "namedtuple"
    elif issubclass(kind, (tuple, list)):
        container = "tuple" if issubclass(kind, tuple) else "list"
    else:
        container = "dict" if kind is dict else "record"
    return {
        "container": container,
        "keys": [key if isinstance(key, (int, str)) else repr(key) for key in keys],
        "children": list(map(encode_structure, structure.children)),
    }


def encode_constant(value: Any) -> dict[str, Any]:
    """Return a number, string or None as itself, and any other object as its `repr`."""
    is_literal = value is None or type(value) in (bool, int, float, str)
    return {"constant": value} if is_literal else {"object": repr(value)}
