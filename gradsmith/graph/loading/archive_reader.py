"""Reads a saved archive as data.

`torch.export.load` may unpickle its members, and passes their strings to SymPy's `eval`
and to FX's code generator. This reader does none of that: it parses JSON, copies raw
tensors, and resolves each operator by its name among the registered ones.
"""

import importlib
import json
import math
import operator
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import GradsmithError
from gradsmith.graph.export.manifest import FORMAT_VERSION, MANIFEST_NAME
from gradsmith.graph.ir.operators import Operator, get_operator
from gradsmith.graph.ir.signature import NodeInfo
from gradsmith.graph.shapes.symbolic import SIZE_FUNCTIONS

_MANIFEST_PATH = f"extra/{MANIFEST_NAME}"
# The numbers by which the schema of torch.export encodes these enums.
_DTYPE_NAMES = dict(
    enumerate(
        [
            "uint8",
            "int8",
            "int16",
            "int32",
            "int64",
            "float16",
            "float32",
            "float64",
            "complex32",
            "complex64",
            "complex128",
            "bool",
            "bfloat16",
        ],
        start=1,
    )
) | dict(
    enumerate(
        [
            "uint16",
            "float8_e4m3fn",
            "float8_e5m2",
            "float8_e4m3fnuz",
            "float8_e5m2fnuz",
            "float8_e8m0fnu",
            "uint32",
            "uint64",
        ],
        start=28,
    )
)
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_LAYOUTS = {7: torch.strided}
_KEYWORD_ARGUMENT = 2
_SIZE_FUNCTIONS = {"sym_sqrt": math.sqrt, "sub": operator.sub} | {
    function.__name__: function for function in SIZE_FUNCTIONS.values()
}
#: These read files, or call Python functions of this process.
_FORBIDDEN_OPERATORS = ("aten::from_file", "gradsmith_python::", "debugprims::")


@dataclass(frozen=True)
class Reference:
    """The name of a value of the stored graph."""

    name: str


class StoredCall(NamedTuple):
    """One node of the stored graph. `Reference` stands for each of its values."""

    name: str
    op: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    info: NodeInfo


class StoredGraphs(NamedTuple):
    manifest: dict[str, Any]
    input_names: list[str]
    #: The value of each input that is not an argument or a tangent, by its index.
    tensors: dict[int, Tensor]
    calls: list[StoredCall]
    outputs: list[Any]


def is_saved_graphs(path: Path) -> bool:
    """Return whether `path` is an archive that `TrainingGraphs.save` wrote."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return _find_root(archive) is not None


def _find_root(archive: zipfile.ZipFile) -> str | None:
    roots = (name.partition("/") for name in archive.namelist())
    return next((root for root, _, name in roots if name == _MANIFEST_PATH), None)


def read_archive(file: BinaryIO) -> StoredGraphs:
    """Read `file`. `zipfile` verifies the checksum of each member."""
    with zipfile.ZipFile(file) as archive:
        if (root := _find_root(archive)) is None:
            raise GradsmithError(
                "it holds no training graphs. For a file of torch.export.save, call "
                "gradsmith.build_backward(torch.export.load(path))."
            )
        directory = zipfile.Path(archive, f"{root}/")
        manifest = json.loads((directory / _MANIFEST_PATH).read_bytes())
        if manifest["format"] != FORMAT_VERSION:
            raise GradsmithError(
                f"it has format {manifest['format']}, from gradsmith "
                f"{manifest['gradsmith']}, and this version reads format "
                f"{FORMAT_VERSION}. Upgrade gradsmith."
            )
        program = json.loads((directory / "models/model.json").read_bytes())
        graph = program["graph_module"]["graph"]
        tensors = _read_tensors(directory, "weights") | _read_tensors(
            directory, "constants"
        )
    input_specs = program["graph_module"]["signature"]["input_specs"]
    return StoredGraphs(
        manifest,
        [_decode_argument(argument).name for argument in graph["inputs"]],
        {
            index: tensors[fields[f"{kind}_name"]]
            for index, spec in enumerate(input_specs)
            for kind, fields in spec.items()
            if kind != "user_input"
        },
        list(map(_decode_call, graph["nodes"])),
        list(map(_decode_argument, graph["outputs"])),
    )


def _read_tensors(root: zipfile.Path, kind: str) -> dict[str, Tensor]:
    """Return the "weights" or "constants" by name. Views of one storage stay views."""
    directory = root / "data" / kind
    config = json.loads((directory / f"model_{kind}_config.json").read_bytes())
    storages: dict[str, Tensor] = {}
    tensors = {}
    for name, payload in config["config"].items():
        if payload["use_pickle"]:
            raise GradsmithError(f"`{name}` is a pickle, which could run code")
        meta, member = payload["tensor_meta"], PurePosixPath(payload["path_name"]).name
        dtype, device = _decode_dtype(meta["dtype"]), _decode_device(meta["device"])
        if member not in storages:
            data = bytearray((directory / member).read_bytes())
            storage = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0)
            storages[member] = storage.to(device, dtype, copy=True)
        shape, stride, (offset,) = (
            [size["as_int"] for size in sizes]
            for sizes in (meta["sizes"], meta["strides"], [meta["storage_offset"]])
        )
        tensors[name] = storages[member].as_strided(shape, stride, offset)
    return tensors


def _decode_call(node: dict[str, Any]) -> StoredCall:
    op = _resolve_operator(node["target"])
    parameter_names = {parameter.name for parameter in op.parameters}
    args, kwargs = [], {}
    for argument in node["inputs"]:
        value = _decode_argument(argument["arg"])
        if argument["kind"] != _KEYWORD_ARGUMENT:
            args.append(value)
        elif argument["name"] in parameter_names:
            kwargs[argument["name"]] = value
        else:
            raise ValueError(f"{op.name} has no argument {argument['name']!r}")
    results = list(map(_decode_argument, node["outputs"]))
    info = NodeInfo(*json.loads(node["metadata"]["custom"])["gradsmith"])
    info = info._replace(source=info.source and (info.source[0], info.source[1]))
    result = results[0] if len(results) == 1 else results or None
    return StoredCall(node["name"], op, args, kwargs, result, info)


def _resolve_operator(target: str) -> Operator:
    """Return a functional operator of the dispatcher, or a function on sizes."""
    if not target.startswith("torch.ops."):
        return get_operator(_SIZE_FUNCTIONS[target.rpartition(".")[2].lstrip("_")])
    namespace, _, name = target.removeprefix("torch.ops.").partition(".")
    full_name = f"{namespace}::{name.removesuffix('.default')}"
    if namespace == "gradsmith":
        importlib.import_module("gradsmith.generated.fused")
    if not internals.library.has_operator(full_name):
        raise GradsmithError(
            f"its graphs call {full_name}, which is not registered. Import the package "
            "that defines it first."
        )
    op = get_operator(internals.library.get_operator(full_name))
    if op.mutated_indices or op.name.startswith(_FORBIDDEN_OPERATORS):
        raise GradsmithError(f"its graphs call {full_name}, which has side effects")
    return op


def _decode_argument(argument: dict[str, Any]) -> Any:
    ((kind, value),) = argument.items()
    match kind.removeprefix("as_"):
        case "none":
            return None
        case "name":
            return Reference(value)
        case "tensor":
            return Reference(value["name"])
        case "sym_int" | "sym_bool" | "sym_float" | "optional_tensor":
            return _decode_argument(value)
        case "int" | "bool" | "float" | "string":
            # JSON has no infinity, so such a float is stored as its name.
            return {"as_int": int, "as_bool": bool, "as_float": float}.get(kind, str)(
                value
            )
        case "complex":
            return complex(float(value["real"]), float(value["imag"]))
        case "scalar_type":
            return _decode_dtype(value)
        case "device":
            return _decode_device(value)
        case "memory_format":
            return _MEMORY_FORMATS[value]
        case "layout":
            return _LAYOUTS[value]
        case list_kind if list_kind.endswith("s"):
            return [_decode_argument({kind[:-1]: element}) for element in value]
    raise ValueError(f"an argument has the unknown kind {kind!r}")


def _decode_dtype(number: int) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _DTYPE_NAMES[number])
    return dtype


def _decode_device(device: dict[str, Any]) -> torch.device:
    return torch.device(device["type"], device["index"])
