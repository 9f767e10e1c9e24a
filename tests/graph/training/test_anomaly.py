"""`detect_anomaly` reports the rule that gives the first NaN."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradsmith import build_backward
from gradsmith.errors import GradsmithError


class Root(nn.Module):
    def forward(self, x):
        return (x * 0).sqrt()


@pytest.mark.parametrize(
    "primitives, create_graph", [(False, False), (True, False), (False, True)]
)
def test_first_nan_is_attributed(primitives, create_graph):
    model, x = nn.Sequential(nn.Linear(3, 3), Root(), nn.Linear(3, 1)), torch.ones(2, 3)
    module = build_backward(model, (x,), primitives=primitives).module()
    module(x).sum().backward()
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        module(x).sum().backward()
    location = f"test_anomaly.py:{Root.forward.__code__.co_firstlineno + 1}"
    expected = (
        rf"{location} \(in `1`\): the backward of aten::mul.* \(rule \w+.yaml: mul"
    )
    with (
        torch.autograd.set_detect_anomaly(True),
        pytest.warns(UserWarning, match="Error detected"),
        pytest.raises(GradsmithError, match=expected),
    ):
        torch.autograd.grad(module(x).sum(), model[0].weight, create_graph=create_graph)


def test_nan_that_a_rule_masks_is_not_reported():
    def run_model(x):
        return (x.norm(dim=1) + x.pow(x).sum(1) + x.std(1) + x.prod(1)).sum()

    x = torch.zeros(2, 3, requires_grad=True)
    module = build_backward(run_model, (x,)).module()
    with torch.autograd.set_detect_anomaly(True):
        assert_close(
            torch.autograd.grad(module(x), x), torch.autograd.grad(run_model(x), x)
        )
