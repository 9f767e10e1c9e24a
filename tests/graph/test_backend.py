"""The `torch.compile` backend."""

import copy
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradsmith import build_backward
from gradsmith.graph.backend import backend
from tests.support.compare import make_sample, observe_step


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    value = project["project"]["entry-points"]["torch_dynamo_backends"]["gradsmith"]
    assert EntryPoint("gradsmith", value, "torch_dynamo_backends").load() is backend


class ModelWithGraphBreak(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x, scale):
        y = self.norm(self.linear(x)) * scale
        first = y[0]
        torch._dynamo.graph_break()
        first.mul_(2)
        y = checkpoint(torch.tanh, y, use_reentrant=False)
        return nn.functional.dropout(y, 0.3).view(-1) / x.shape[0]


def test_matches_eager_across_breaks_and_sizes():
    torch.manual_seed(0)
    model = ModelWithGraphBreak().double()
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, backend=backend, options={"strict": True})
    for batch, scale in ((3, 0.5), (5, 1.5), (6, 2.5)):
        assert_close(
            observe_step(compiled, model, (make_sample(batch, 4), scale), {}),
            observe_step(reference, reference, (make_sample(batch, 4), scale), {}),
        )
    linear = torch.compile(model.linear, backend=backend)
    assert "_SegmentFunction" in linear(make_sample(3, 4)).grad_fn.name()
    with torch.no_grad():
        assert not compiled(make_sample(3, 4), 0.5).requires_grad


def test_built_module_runs_inside_compiled_function():
    x = make_sample(3)
    module = build_backward(torch.sin, (x,)).module()
    torch.compile(lambda x: module(x * 2).sum(), backend=backend)(x).backward()
    assert_close(x.grad, 2 * (2 * x.detach()).cos())
