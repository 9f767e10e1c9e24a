"""Tests `gradsmith view` on each kind of source."""

import json

import pytest
import torch
from torch import nn

from gradsmith.cli import main
from gradsmith.extract.driver.store import get_output_directories
from gradsmith.extract.format.jobs import ExtractionOptions, Job
from gradsmith.extract.format.sample_files import read_sample_files
from gradsmith.extract.worker.pipeline import run_job
from tests.view.helpers import (
    get_attributes,
    get_input_edges,
    get_result_types,
    index_nodes_by_id,
)

FIRST_WEIGHT = "L_self_modules_body_modules_0_parameters_weight_"
SECOND_WEIGHT = "L_self_modules_body_modules_1_parameters_weight_"
MODEL_SOURCE = f"""\
import torch


class GraphModule(torch.nn.Module):
    def forward(
        self,
        L_x_: torch.Tensor,
        {FIRST_WEIGHT}: torch.nn.parameter.Parameter,
        {SECOND_WEIGHT}: torch.nn.parameter.Parameter,
    ):
        hidden = torch.nn.functional.linear(L_x_, {FIRST_WEIGHT})
        largest, _ = hidden.reshape(5, 2, 4).max(dim=1)
        return (torch.nn.functional.linear(largest, {SECOND_WEIGHT}),)
"""
TENSOR_META_TEMPLATE = """\
class Program_weight_tensor_meta_{0}:
    name = "{0}"
    shape = {1}
    dtype = "torch.float32"
    device = "cuda:0"
    mean = 0.0
    std = 1.0
    data = None

"""


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sample")
    (directory / "model.py").write_text(MODEL_SOURCE)
    shapes = {"L_x_": [5, 3], FIRST_WEIGHT: [8, 3], SECOND_WEIGHT: [2, 4]}
    (directory / "weight_meta.py").write_text(
        "".join(
            TENSOR_META_TEMPLATE.format(name, shape) for name, shape in shapes.items()
        )
    )
    return directory


@pytest.fixture(scope="module")
def extracted_files(sample_directory):
    """The files that extraction writes for the sample, by mode and file name."""
    return run_job(
        Job(
            str(sample_directory),
            read_sample_files(sample_directory),
            ExtractionOptions(),
        )
    ).files_by_role


def write_pair(extracted_files, root, layout, name="nets/small"):
    """Write `extracted_files` under `root`, and return the directory of each mode."""
    relative_paths = get_output_directories(layout, "", name)
    for mode, files in extracted_files.items():
        (root / relative_paths[mode]).mkdir(parents=True)
        for file, content in files.items():
            (root / relative_paths[mode] / file).write_bytes(content)
    return [root / relative_paths[mode] for mode in extracted_files]


@pytest.fixture
def run_view(tmp_path):
    """A function that runs `gradsmith view` and returns the JSON output."""

    def run_command(*arguments):
        output = tmp_path / "graph.json"
        assert main(["view", *map(str, arguments), "-o", str(output)]) == 0
        return json.loads(output.read_text())

    return run_command


def find_namespaces(collection, label):
    nodes = index_nodes_by_id(collection).values()
    return [node["namespace"] for node in nodes if node["label"] == label]


def test_pt2_file_is_read_as_saved_or_with_backward(run_view, tmp_path):
    program = torch.export.export(nn.Sequential(nn.Linear(3, 2)), (torch.ones(5, 3),))
    torch.export.save(program, tmp_path / "model.pt2")
    assert find_namespaces(run_view(tmp_path / "model.pt2"), "aten.linear") == ["0"]
    assert find_namespaces(
        run_view(tmp_path / "model.pt2", "--primitives"), "aten.addmm"
    ) == ["forward/0"]
    training_collection = run_view(tmp_path / "model.pt2", "--backward")
    assert find_namespaces(training_collection, "gradient weight") == ["backward/0"]


def test_sample_ops_are_grouped_by_parameter_names(run_view, sample_directory):
    collection = run_view(sample_directory)
    assert find_namespaces(collection, "parameter weight") == [
        "forward/body/0",
        "forward/body/1",
    ]
    assert find_namespaces(collection, "aten.mm") == [
        "forward/body/0",
        "forward/body/1",
    ]
    assert find_namespaces(collection, "aten.max") == ["forward/body"]
    training_collection = run_view(sample_directory, "--backward")
    assert (
        find_namespaces(training_collection, "aten.mm")[2:]
        == ["backward/body/1"] * 2 + ["backward/body/0"] * 2
    )


@pytest.mark.parametrize("layout", ["modes", "suffix"])
def test_either_directory_of_pair_reads_both_phases(
    run_view, extracted_files, tmp_path, layout
):
    root = tmp_path / "out"
    directories = *write_pair(extracted_files, root, layout), root
    outputs = [index_nodes_by_id(run_view(directory)) for directory in directories]
    assert outputs[0] == outputs[1] == outputs[2]
    nodes = outputs[0]
    (max_node,) = (node for node in nodes.values() if node["label"] == "aten.max")
    users = [
        node for node in nodes.values() if (max_node["id"], 1) in get_input_edges(node)
    ]
    assert users and all(user["namespace"].startswith("backward") for user in users)
    gradients = {
        get_attributes(node)["gradient"]: get_result_types(node)[0][1]
        for node in nodes.values()
        if "gradient" in get_attributes(node)
    }
    assert gradients == {
        "L_x_": "[5, 3]",
        "body.0.weight": "[8, 3]",
        "body.1.weight": "[2, 4]",
    }
    assert not any(node["label"].startswith("saved") for node in nodes.values())


def test_unpaired_backward_directory_reads_one_phase(
    run_view, extracted_files, tmp_path
):
    _, backward = write_pair(extracted_files, tmp_path, "suffix")
    nodes = index_nodes_by_id(run_view(backward.rename(tmp_path / "alone"))).values()
    assert {node["namespace"].partition("/")[0] for node in nodes} == {"backward"}
    assert any(node["label"].startswith("saved") for node in nodes)


def test_invalid_source_prints_one_line_error(extracted_files, tmp_path, capsys):
    for name in ("one", "two"):
        write_pair(extracted_files, tmp_path / "two_pairs", "suffix", name)
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.pt2").write_text("text")
    torch.save({}, tmp_path / "weights.pt2")
    for name, expected_message in {
        "absent.pt2": "no such file",
        "two_pairs": "contains multiple samples",
        "empty": "contains no sample",
        "text.pt2": "is not a .pt2 file",
        "weights.pt2": "is not a .pt2 file",
    }.items():
        assert main(["view", str(tmp_path / name), "-o", str(tmp_path / "a.txt")]) == 1
        message = capsys.readouterr().err
        assert (
            name in message and expected_message in message and message.count("\n") == 1
        )


@pytest.mark.parametrize("name", ["tanh", "aten.tanh", "torch.ops.aten.tanh.default"])
def test_op_diagram_has_formula_forward_and_backward(run_view, name):
    collection = run_view(name)
    notes = collection["graphs"][0]["groupNodeAttributes"][""]
    assert "out_grad" in notes["gradient"]
    assert find_namespaces(collection, "aten.tanh") == ["forward"]
    assert set(find_namespaces(collection, "aten.mul")) == {"backward"}
    assert find_namespaces(collection, "gradient x") == ["backward"]


@pytest.mark.parametrize(
    ("name", "expected_gradients"),
    [
        ("aten::sum.dim_IntList", {"x"}),
        ("convolution", {"input", "weight", "bias"}),
        ("lu_unpack", {"LU_data"}),
        ("clamp", {"x"}),
        ("gather", {"x"}),
        ("index_select", {"x"}),
        ("masked_select", {"x"}),
        ("linear", {"input", "weight", "bias"}),
        ("rms_norm", {"x", "weight"}),
    ],
)
def test_example_call_is_generated_from_signature(run_view, name, expected_gradients):
    nodes = index_nodes_by_id(run_view(name)).values()
    assert {get_attributes(node).get("gradient") for node in nodes} == {
        None,
        *expected_gradients,
    }


def test_generated_package_is_found_in_working_directory(
    run_view, tmp_path, monkeypatch
):
    (tmp_path / "ops.yaml").write_text(
        "- op: wave\n  args: (Tensor x)\n  output: Tensor(out)\n  composite: out = sin(x)\n"
    )
    (tmp_path / "model.py").write_text(
        "raise SystemExit('a mistyped source must not execute this file')"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # restores sys.path on teardown
    assert main(["generate", "ops.yaml", "-o", "viewed_ops"]) == 0
    collection = run_view("viewed_ops.wave")
    assert "out = sin(x)" in collection["graphs"][0]["groupNodeAttributes"][""].values()
    assert find_namespaces(collection, "aten.cos") == ["backward"]
    assert main(["view", "model.pt2", "-o", "a.txt"]) == 1


def test_misspelled_op_suggests_closest_name(capsys):
    assert main(["view", "rms_nrom", "-o", "unwritten.txt"]) == 1
    assert "Did you mean rms_norm" in capsys.readouterr().err
