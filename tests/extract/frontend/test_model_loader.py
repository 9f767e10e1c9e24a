"""Sources that are a factory function or a `.pt2` file."""

import runpy
import sys

import pytest
import torch

from gradsmith.extract import extract
from tests.extract.helpers import StandaloneSample, load_training_graphs, run_extraction

FACTORY_SOURCE = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.norm, self.drop = nn.BatchNorm1d(4), nn.Dropout()
        self.scale = torch.arange(4.0)

    def forward(self, x, *, shift):
        return {"y": self.drop(self.norm(self.second(self.first(x)))) * self.scale + shift}


def build_net():
    return Net().eval(), (torch.randn(5, 4),), {"shift": torch.ones(4)}


def build_meta_model():
    with torch.device("meta"):
        return nn.Linear(2**20, 2**20), torch.empty(1, 2**20)


def build_closure():
    layer = nn.Linear(3, 2)
    return lambda x: layer(x).tanh(), (torch.randn(3),)


def build_without_inputs():
    return Net()
"""
EXPECTED_GRADIENTS = [
    "first.weight",
    "first.bias",
    "norm.weight",
    "norm.bias",
    "x",
    "shift",
]


@pytest.fixture
def factory_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "factories.py").write_text(FACTORY_SOURCE)
    return tmp_path / "factories.py"


@pytest.mark.parametrize("training", [False, True])
def test_factory_function_produces_three_graphs(tmp_path, factory_file, training):
    output_directory = tmp_path / "out"
    (entry,) = run_extraction(
        f"{factory_file}:build_net", output_directory, training=training
    ).sections["models"]
    forward, backward = load_training_graphs(output_directory, entry)
    assert backward.get_targets("outputs", "gradient") == EXPECTED_GRADIENTS
    assert len(forward.get_targets("outputs", "mutation")) == 3 * training
    torch.manual_seed(0)
    model, args, kwargs = runpy.run_path(str(factory_file))["build_net"]()
    (result,) = StandaloneSample(output_directory / "eval_forward/build_net").run()
    torch.testing.assert_close(result, model(*args, **kwargs)["y"])


def test_meta_device_model_is_extracted(tmp_path, factory_file):
    (entry,) = run_extraction(
        f"{factory_file}:build_meta_model", tmp_path / "out", verify=False
    ).sections["models"]
    assert entry["gradients"] == 3


def test_parameters_captured_by_a_closure_get_gradients(tmp_path, factory_file):
    (entry,) = run_extraction(
        f"{factory_file}:build_closure", tmp_path / "out"
    ).sections["models"]
    assert entry["gradients"] == 3


def test_exported_program_is_switched_to_training(tmp_path, factory_file):
    model, args, kwargs = runpy.run_path(str(factory_file))["build_net"]()
    model.second.weight = torch.nn.Parameter(model.first.weight.detach().clone())
    torch.export.save(torch.export.export(model, args, kwargs), tmp_path / "net.pt2")
    report = run_extraction(tmp_path / "net.pt2", tmp_path / "out", training=True)
    forward, backward = load_training_graphs(
        tmp_path / "out", report.sections["models"][0]
    )
    assert {*EXPECTED_GRADIENTS} <= {*backward.get_targets("outputs", "gradient")}
    assert forward.get_targets("outputs", "mutation") == [
        "norm.running_mean",
        "norm.running_var",
    ]
    assert "bernoulli" in forward.code
    assert "bernoulli" not in StandaloneSample(tmp_path / "out/eval_forward/net").code
    assert (
        run_extraction(tmp_path / "net.pt2", tmp_path / "out", training=True).resumed
        == 1
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [("build_without_inputs", "must return (model, args)"), ("absent", "no function")],
)
def test_invalid_factory_function_reports_the_cause(
    tmp_path, factory_file, function, message
):
    (failure,) = extract(
        f"{factory_file}:{function}", tmp_path / "out", jobs=0
    ).failures
    assert message in failure["message"]
