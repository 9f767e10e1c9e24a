"""A package that commit ca6977e generated gives the gradients of eager PyTorch."""

import pytest
import torch
from torch.testing import assert_close

from benchmarks.support.packages import import_package
from gradsmith import build_backward
from gradsmith.errors import UnsupportedError
from gradsmith.makers import find_rule
from gradsmith.native.build import build_library
from tests.support.backends import BACKENDS


def normalize(x, weight):
    centered = x - x.mean(-1, keepdim=True)
    variance = centered.square().mean(-1, keepdim=True)
    y = centered * (variance + 1e-5).rsqrt()
    return torch.where(y > 0, y.abs().sqrt(), y.tanh()).roll(-1, -1) * weight, variance


def combine(first, second):
    total = first.sin() + second.sin() + (first @ second) * first
    return total.mean(0) * 2 + 1, first * first, second * second


def call_combine(package, *inputs):
    output, squares = package.combine(list(inputs))
    return output, *squares


#: For each op: its definition in eager PyTorch, and the shapes of its inputs.
CASES = {
    "scale_by_sum": (lambda x, y: x * y.sum(), [(2, 3), (2, 3)]),
    "normalize": (normalize, [(3, 5), (5,)]),
    "combine": (combine, [(3, 3), (3, 3)]),
    "scaled_exp": (lambda x, bias: x.exp() * 2 + bias, [(2, 3), (3,)]),
}


@pytest.fixture(scope="module", params=BACKENDS)
def package(request, copy_fixture):
    path = copy_fixture("released_ops")
    if request.param == "cpp":
        build_library(path)
    package = import_package(path)
    assert package.backend == request.param
    return package


@pytest.fixture(params=CASES)
def case(request, package):
    """The op, its eager definition and inputs for both."""
    name = request.param
    reference, shapes = CASES[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    if name == "combine":
        return lambda x, y: call_combine(package, x, y), reference, inputs
    return lambda x, y: getattr(package, name)(x, y), reference, inputs


def compute_derivatives(function, inputs, order=1):
    """Return the outputs, then the gradients of a nonlinear loss up to `order`."""
    outputs = function(*inputs)
    results = [(outputs,) if torch.is_tensor(outputs) else tuple(outputs)]
    for remaining in reversed(range(order)):
        loss = sum(value.sin().sum() for value in results[-1])
        results.append(torch.autograd.grad(loss, inputs, create_graph=remaining > 0))
    return results


@pytest.mark.parametrize("order", [1, 2])
def test_gradients_match_eager(case, order):
    function, reference, inputs = case
    assert_close(
        compute_derivatives(function, inputs, order),
        compute_derivatives(reference, inputs, order),
    )


def test_forward_mode_matches_eager(case):
    function, reference, inputs = case
    primals, tangents = tuple(inputs), tuple(map(torch.randn_like, inputs))
    assert_close(
        torch.func.jvp(function, primals, tangents),
        torch.func.jvp(reference, primals, tangents),
    )


def test_backward_graph_matches_eager(case, package):
    function, reference, inputs = case
    graphs = build_backward(
        function, tuple(inputs), strict=True, makers=package.backend
    )
    assert_close(
        compute_derivatives(graphs.module(), inputs),
        compute_derivatives(reference, inputs),
    )


def test_unsupported_attribute_raises(package):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises((UnsupportedError, NotImplementedError), match="base must be"):
        package.scaled_exp(x, x, -1.0).sum().backward()


def test_makers_of_external_ops_run(package):
    @package.rules.external_tanh_grad.define
    def compute_tanh_gradient(out, out_grad, needs_x):
        return out_grad * (1 - out * out)

    x, gradient = torch.tensor([-1.0, 0.5]), torch.tensor([3.0, 0.25])
    for name, expected in (
        ("external_tanh", gradient / x.cosh() ** 2),
        ("external_round", gradient.clamp(-1, 1) * x.sigmoid()),
    ):
        maker = find_rule(f"released_ops::{name}").maker
        assert_close(maker([x], [x.tanh()], [gradient], [True]).run()[0], expected)
