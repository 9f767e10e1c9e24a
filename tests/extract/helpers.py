"""Sample builders, and a loader that depends only on the file format and torch."""

import json
import runpy
import textwrap
from pathlib import Path

import torch
from hypothesis import settings

from gradsmith.extract import extract
from gradsmith.extract.format.sample_files import MODEL_FILE, render_sample_files

PROPERTY_SETTINGS = settings(
    derandomize=True, deadline=None, max_examples=100, database=None
)
LINEAR_BODY = "return (torch.nn.functional.linear(x, w).tanh(),)"
ROLES = ("eval_forward", "train_forward", "train_backward")


def write_sample(directory, body=LINEAR_BODY, **tensors):
    """Write a sample whose `forward` is `body`, and return `directory`.

    Each keyword names an argument, and gives its shape or its metadata fields.
    """
    directory.mkdir(parents=True, exist_ok=True)
    arguments, classes = [], []
    for name, spec in (tensors or {"x": [2, 3], "w": [4, 3]}).items():
        fields = {"name": name, "dtype": "torch.float32", "device": "cuda:0"}
        fields |= {"mean": 0.0, "std": 2.0, "data": None}
        fields |= spec if isinstance(spec, dict) else {"shape": spec}
        arguments.append(f"{name}: torch.{fields.pop('annotation', 'Tensor')}")
        lines = [
            f"    {key} = {json.dumps(value) if key == 'name' else repr(value)}\n"
            for key, value in fields.items()
        ]
        classes.append(f"class Program_weight_tensor_meta_{name}:\n{''.join(lines)}")
    (directory / "model.py").write_text(
        "import torch\nfrom torch import device\n\n\nclass GraphModule(torch.nn.Module):\n"
        f"    def forward(self, {', '.join(arguments)}):\n"
        + textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)
        + "\n"
    )
    (directory / "weight_meta.py").write_text("\n\n".join(classes))
    (directory / "input_meta.py").write_text("")
    (directory / "graph_net.json").write_text('{"framework": "torch"}')
    return directory


def make_integer_meta(shape, **fields):
    return {"shape": shape, "dtype": "torch.int64", "mean": None, "std": None, **fields}


class StandaloneSample:
    """A sample that is loaded by executing its files, without gradsmith."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.code = (self.directory / "model.py").read_text()
        self.module = runpy.run_path(str(self.directory / "model.py"))["GraphModule"]()
        namespace = runpy.run_path(str(self.directory / "weight_meta.py"))
        self.metas = {
            value.name: value for value in namespace.values() if isinstance(value, type)
        }

    @property
    def signature(self):
        return json.loads((self.directory / "signature.json").read_text())

    def get_targets(self, direction, kind):
        return [
            slot["target"] for slot in self.signature[direction] if slot["kind"] == kind
        ]

    def make_inputs(self):
        return {name: _sample_tensor(meta) for name, meta in self.metas.items()}

    def run(self, **overrides):
        return self.module(**self.make_inputs() | overrides)


def _sample_tensor(meta):
    dtype = getattr(torch, meta.dtype.removeprefix("torch."))
    if meta.data is not None:
        return torch.tensor(meta.data, dtype=dtype).reshape(meta.shape)
    if dtype == torch.bool:
        return torch.rand(meta.shape) < 0.5
    if dtype == torch.int64:
        return torch.randint(meta.min_val, meta.max_val + 1, meta.shape)
    values = (torch.randn(meta.shape) * meta.std + meta.mean).to(dtype)
    return values.clamp(getattr(meta, "min_val", -100), getattr(meta, "max_val", 100))


def run_extraction(source, output_directory, **options):
    """Extract in-process with `strict` and `verify`, and assert no failures."""
    report = extract(
        source,
        output_directory,
        **{"jobs": 0, "strict": True, "verify": True} | options,
    )
    assert not report.failures, report.table()
    return report


def load_training_graphs(output_directory, entry):
    return [
        StandaloneSample(output_directory / entry["folders"][role])
        for role in ROLES[1:]
    ]


def extract_training_graphs(tmp_path, body, options=None, **tensors):
    """Write and extract one sample. Return its forward and backward graphs."""
    source, output_directory = (
        write_sample(tmp_path / "model", body, **tensors),
        tmp_path / "out",
    )
    return load_training_graphs(
        output_directory,
        run_extraction(source, output_directory, **options or {}).sections["models"][0],
    )


def get_outcomes(report):
    return {entry["name"]: entry["outcome"] for entry in report.sections["models"]}


def snapshot_directory(directory):
    """Map each path in `directory` to its content, or None for a directory."""
    return {
        path.relative_to(directory).as_posix(): (
            path.read_bytes() if path.is_file() else None
        )
        for path in directory.rglob("*")
    }


def run_program(program, *tensors):
    namespace = {}
    metas = [program.values[name] for name in program.inputs]
    exec(render_sample_files(program, metas)[MODEL_FILE], namespace)
    return namespace["GraphModule"]()(*tensors)
