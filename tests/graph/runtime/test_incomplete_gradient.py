"""With edited graphs, the gradient of an output that feeds another is right or raises."""

import pytest
import torch
from torch.testing import assert_close

from gradsmith import build_backward
from gradsmith.errors import UnsupportedError
from tests.support.compare import make_sample


def compute_from_output(x):
    y = x.sin()
    return y, (y * 2).cos(), x


def compute_from_view(x):
    y = x.sin()
    tail = y[1:]
    return tail, (tail * 2).cos(), y


@pytest.fixture(params=[compute_from_output, compute_from_view])
def model(request):
    return request.param


@pytest.fixture
def module(model):
    graphs = build_backward(model, make_sample(3))
    graphs.backward.recompile()
    graphs.backward.register_forward_hook(lambda *args: None)
    return graphs.module()


@pytest.mark.parametrize("indices", [[0], [1], [0, 1], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("create_graph", [False, True])
def test_input_gradient_matches_eager(model, module, indices, create_graph):
    def compute_gradient(function):
        x = make_sample(3)
        outputs = function(x)
        loss = sum(outputs[index].square().sum() for index in indices)
        (gradient,) = torch.autograd.grad(loss, x, create_graph=create_graph)
        return torch.autograd.grad(gradient.sum(), x) if create_graph else gradient

    assert_close(compute_gradient(module), compute_gradient(model))


def test_complete_gradient_can_be_read(module):
    y, z, _ = module(make_sample(3))
    y.retain_grad()
    y.sum().backward()
    assert_close(y.grad, torch.ones_like(y))


@pytest.mark.parametrize("reader", ["hook", "retain_grad", "grad"])
def test_reading_incomplete_gradient_raises(module, reader):
    y, z, _ = module(make_sample(3))
    loss = (y + z).sum()
    with pytest.raises(UnsupportedError, match="feeds another output"):
        if reader == "grad":
            torch.autograd.grad(loss, y)[0].sum()
        else:
            y.retain_grad() if reader == "retain_grad" else y.register_hook(torch.neg)
            loss.backward()
