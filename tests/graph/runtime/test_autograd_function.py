"""Derivatives of built graphs."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from gradsmith import build_backward
from gradsmith.errors import UnsupportedError
from tests.support.compare import make_sample


def make_critic():
    torch.manual_seed(0)
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6))
    layers = first, nn.BatchNorm1d(6), nn.Dropout(0.3), nn.GELU(), nn.LayerNorm(6)
    return nn.Sequential(*layers, nn.Linear(6, 1), nn.Tanh()).double()


@pytest.mark.parametrize(
    "options",
    [{}, {"primitives": True}, {"dynamic_shapes": [{0: Dim("batch")}]}],
    ids=str,
)
def test_gradient_penalty_matches_eager(options):
    def run_step(call, model):
        torch.manual_seed(1)
        x = make_sample(5, 4)
        score = call(x).sum()
        (gradient,) = torch.autograd.grad(score, x, create_graph=True)
        (score + gradient.square().sum()).backward()
        grads = [x.grad, *[p.grad for p in model.parameters()]]
        return grads, model.state_dict(), torch.rand(1)

    model = make_critic()
    reference = copy.deepcopy(model)
    module = build_backward(model, (make_sample(5, 4),), **options).module()
    assert_close(run_step(module, model), run_step(reference, reference))


def test_third_order_matches_finite_differences():
    def run_model(x):
        return nn.functional.layer_norm(x, (3,), eps=0.1).softmax(0)

    module = build_backward(run_model, (make_sample(3),), strict=True).module()

    def compute_gradient(x):
        return torch.autograd.grad(module(x)[0], x, create_graph=True)[0]

    assert torch.autograd.gradgradcheck(compute_gradient, (make_sample(3),))


def clip_square(x):
    y = x * x
    with torch.no_grad():
        y.clamp_(max=1)
    return y * x.sin()


@pytest.mark.parametrize("primitives", [False, True])
def test_joint_graph_can_be_differentiated(primitives):
    x, tangent = make_sample(3), make_sample(3, phase=2)
    first = build_backward(clip_square, (x,), primitives=primitives)
    second = build_backward(first.joint, (x, tangent), strict=True).module()
    actual = torch.autograd.grad(second(x, tangent)[1].square().sum(), (x, tangent))
    (gradient,) = torch.autograd.grad(clip_square(x), x, tangent, create_graph=True)
    assert_close(actual, torch.autograd.grad(gradient.square().sum(), (x, tangent)))


def test_backward_graph_and_module_can_be_differentiated():
    x, tangent = make_sample(3), make_sample(3, phase=2)
    first = build_backward(torch.sin, (x,))
    second = build_backward(first.backward, (x, tangent), strict=True).module()
    assert_close(
        torch.autograd.grad(second(x, tangent)[0].sum(), x)[0], -x.sin() * tangent
    )
    rebuilt_module = build_backward(first.module(), (x,), strict=True).module()
    assert_close(torch.autograd.grad(rebuilt_module(x).sum(), x)[0], x.cos())


def test_unsupported_order_raises():
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    x = make_sample(3)
    y = build_backward(Once.apply, (x,)).module()(x).sum()
    with pytest.raises(UnsupportedError, match="not valid at this order"):
        torch.autograd.grad(y, x, create_graph=True)
