"""Names, reads and renders the files of a sample directory."""

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from gradsmith.errors import GradsmithError
from gradsmith.extract.format.program import SIZE_DTYPE, Program
from gradsmith.extract.format.tensor_meta import TensorMeta, format_metas

#: Maps each path, relative to the sample directory, to the file's content.
type SampleFiles = dict[str, bytes]

MODEL_FILE = "model.py"
WEIGHT_META_FILE = "weight_meta.py"
INPUT_META_FILE = "input_meta.py"
MARKER_FILE = "graph_net.json"
HASH_FILE = "graph_hash.txt"
CONSTRAINTS_FILE = "input_tensor_constraints.py"
SUBGRAPH_SOURCES_FILE = "subgraph_sources.json"
SIGNATURE_FILE = "signature.json"
SIGNATURE_VERSION = 1
_FORMAT_FILES = {
    MODEL_FILE,
    WEIGHT_META_FILE,
    INPUT_META_FILE,
    MARKER_FILE,
    HASH_FILE,
    CONSTRAINTS_FILE,
    SUBGRAPH_SOURCES_FILE,
    SIGNATURE_FILE,
}


def read_sample_files(directory: Path) -> SampleFiles:
    """Read the regular files under `directory`, except those in `__pycache__`.

    A symbolic link is followed only if its path is one of `_FORMAT_FILES`.
    """
    files = {}
    for parent, subdirectories, file_names in os.walk(directory):
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
        for name in sorted(file_names):
            path = Path(parent, name)
            relative_path = path.relative_to(directory).as_posix()
            if path.is_file() and (
                relative_path in _FORMAT_FILES or not path.is_symlink()
            ):
                files[relative_path] = path.read_bytes()
    return files


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def encode_json(content: dict[str, Any]) -> bytes:
    """Encode `content` with one line per key, and one per object in a list."""

    def format_value(value: Any) -> str:
        if value and isinstance(value, list) and isinstance(value[0], dict):
            return "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
        return json.dumps(value)

    lines = [
        f"  {json.dumps(key)}: {format_value(value)}" for key, value in content.items()
    ]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def read_signature(files: SampleFiles, directory: str) -> dict[str, Any] | None:
    """Return the parsed signature file, or None if `files` has none.

    Raise `GradsmithError`, located in `directory`, if it is malformed or has an
    unsupported version.
    """
    if SIGNATURE_FILE not in files:
        return None
    try:
        signature: dict[str, Any] = json.loads(files[SIGNATURE_FILE])
        version = signature["version"]
    except (ValueError, KeyError, TypeError):
        raise GradsmithError(
            f"{directory}/{SIGNATURE_FILE} is not a JSON object with a `version` key"
        ) from None
    if version != SIGNATURE_VERSION:
        raise GradsmithError(
            f"{directory}/{SIGNATURE_FILE} has version {version}; "
            f"this gradsmith reads version {SIGNATURE_VERSION}"
        )
    return signature


def render_sample_files(
    program: Program,
    metas: Sequence[TensorMeta],
    parameter_names: Collection[str] = (),
    signature: dict[str, Any] | None = None,
) -> SampleFiles:
    """Render `program` as the files of a sample.

    `metas` describes the inputs, in order. Those in `parameter_names` are annotated as
    `nn.Parameter`. The signature file is omitted if `signature` is None.
    """
    model_source = _render_model_source(program, metas, parameter_names).encode()
    tensor_metas = [
        meta._replace(dtype="torch.int64") if meta.dtype == SIZE_DTYPE else meta
        for meta in metas
    ]
    files = {
        MODEL_FILE: model_source,
        WEIGHT_META_FILE: format_metas(tensor_metas).encode(),
        INPUT_META_FILE: b"",
        CONSTRAINTS_FILE: b"",
        HASH_FILE: compute_digest(model_source).encode(),
        MARKER_FILE: encode_json(
            {"framework": "torch", "num_devices_required": 1, "num_nodes_required": 1}
        ),
    }
    if signature is not None:
        files[SIGNATURE_FILE] = encode_json({"version": SIGNATURE_VERSION, **signature})
    return files


def _render_model_source(
    program: Program, metas: Sequence[TensorMeta], parameter_names: Collection[str]
) -> str:
    def get_annotation(meta: TensorMeta) -> str:
        if meta.dtype == SIZE_DTYPE:
            return "SymInt"
        return "nn.parameter.Parameter" if meta.name in parameter_names else "Tensor"

    modules = {"torch", *(call.target.partition(".")[0] for call in program.calls)}
    return "".join(
        [
            *(f"import {module}\n" for module in sorted(modules)),
            "\n\nclass GraphModule(torch.nn.Module):\n    def forward(\n        self,\n",
            *(
                f"        {meta.name}: torch.{get_annotation(meta)},\n"
                for meta in metas
            ),
            "    ):\n",
            *(f"        {line}\n" for line in program.render_body()),
        ]
    )
