"""Gradients of `create_graph=True` depend on the outputs as they do in eager."""

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

from gradsmith import build_backward
from tests.support.compare import make_sample


def save_output(x):
    return (x.exp(),)


def compute_from_output(x):
    y = x.sin()
    return y, (y * 2).cos() * x


def compute_from_two_outputs(x):
    y = x.tanh()
    z = y.softmax(0)
    return y, z, (z * y).sigmoid()


def compute_from_view(x):
    y = x.sin()
    tail = y[1:]
    return y, tail, tail.pow(3)


def register_output_hook(x):
    y = x.exp()
    y.register_hook(lambda grad: grad * 3)
    return y, y.sin()


MODELS = [
    save_output,
    compute_from_output,
    compute_from_two_outputs,
    compute_from_view,
    register_output_hook,
]


def compute_penalty(outputs, x):
    (gradient,) = torch.autograd.grad(outputs[-1].sum(), x, create_graph=True)
    return gradient.square().sum()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "dynamic_shapes", [None, [{0: Dim.AUTO}]], ids=["static", "dynamic"]
)
def test_second_order_gradient_of_outputs_matches_eager(model, dynamic_shapes):
    def compute_gradients(function):
        x = make_sample(4)
        outputs = function(x)
        return torch.autograd.grad(
            compute_penalty(outputs, x), [x, *outputs], allow_unused=True
        )

    graphs = build_backward(model, make_sample(4), dynamic_shapes=dynamic_shapes)
    assert_close(compute_gradients(graphs.module()), compute_gradients(model))


@pytest.mark.parametrize("model", MODELS)
def test_hook_on_output_changes_second_order_gradient(model):
    def compute_gradient(function):
        x = make_sample(4)
        outputs = function(x)
        outputs[0].register_hook(lambda grad: grad * 2)
        return torch.autograd.grad(compute_penalty(outputs, x), x)

    module = build_backward(model, make_sample(4)).module()
    assert_close(compute_gradient(module), compute_gradient(model))


def test_unsaved_output_may_be_written_before_second_order_backward():
    def compute_gradient(function):
        x = make_sample(4)
        outputs = function(x)
        outputs[0].mul_(5)
        return torch.autograd.grad(compute_penalty(outputs, x), x)

    module = build_backward(compute_from_output, make_sample(4)).module()
    assert_close(compute_gradient(module), compute_gradient(compute_from_output))


@pytest.mark.parametrize("function", [torch.sin, torch.neg])
def test_second_order_gradient_of_written_input_matches_eager(function):
    def write_input(x):
        return (function(x.exp_()),)

    def compute_gradients(model):
        leaf = make_sample(4)
        x = leaf * 1
        return torch.autograd.grad(compute_penalty(model(x), leaf), [x, leaf])

    module = build_backward(write_input, make_sample(4) * 1).module()
    assert_close(compute_gradients(module), compute_gradients(write_input))


@pytest.mark.parametrize("model", [compute_from_output, compute_from_view])
def test_second_order_gradient_of_output_of_edited_graph_matches_eager(model):
    def compute_gradient(function):
        x = make_sample(4)
        outputs = function(x)
        return torch.autograd.grad(compute_penalty(outputs, x), [outputs[0], x])

    graphs = build_backward(model, make_sample(4))
    graphs.backward.register_forward_hook(lambda *args: None)
    assert_close(compute_gradient(graphs.module()), compute_gradient(model))
