"""Gradients at ties, bounds, zeros, infinities and NaN, which OpInfo samples leave out."""

import itertools
from math import inf, nan

import pytest
import torch
from torch import special
from torch.testing import assert_close

import gradsmith
from tests.rules.samples import compute_derivatives

SPECIAL_VALUES = [-inf, -1.0, 0.0, 1.0, 2.0, inf, nan]
#: name -> (function, number of tensor arguments)
SELECTIONS = {
    "maximum": (torch.maximum, 2),
    "minimum": (torch.minimum, 2),
    "fmax": (torch.fmax, 2),
    "fmin": (torch.fmin, 2),
    "clamp_min": (torch.clamp_min, 2),
    "clamp_max": (torch.clamp_max, 2),
    "clamp": (torch.clamp, 3),
    "clamp with only min": (torch.clamp, 2),
    "clamp with only max": (lambda x, bound: x.clamp(max=bound), 2),
    "scalar clamp": (lambda x: x.clamp(0, 1), 1),
    "scalar clamp with equal bounds": (lambda x: x.clamp(1, 1), 1),
    "scalar clamp with reversed bounds": (lambda x: x.clamp(1, 0), 1),
    "scalar clamp with only max": (lambda x: x.clamp(max=0), 1),
    "scalar clamp_min": (lambda x: x.clamp_min(1), 1),
    "scalar clamp_max": (lambda x: x.clamp_max(1), 1),
}
ACTIVATIONS = [
    "celu",
    "elu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "relu",
    "relu6",
    "selu",
    "softplus",
    "softshrink",
]
BESSEL_FUNCTIONS = [
    *(f"bessel_{kind}" for kind in ("j0", "j1", "y0", "y1")),
    *(f"modified_bessel_{kind}" for kind in ("i0", "i1", "k0", "k1")),
]


def build_module(function, inputs, **options):
    return gradsmith.build_backward(function, inputs, strict=True, **options).module()


def assert_same_derivatives(function, inputs, order=1, **options):
    def call(*tensors):
        return [function(*tensors)]

    actual = compute_derivatives(build_module(call, inputs, **options), inputs, order)
    assert_close(actual, compute_derivatives(call, inputs, order), equal_nan=True)


def make_combinations(values, argument_count):
    columns = zip(*itertools.product(values, repeat=argument_count), strict=True)
    return [make_leaf(column) for column in columns]


def make_leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize("name", SELECTIONS)
def test_selection_matches_eager(name, primitives):
    function, argument_count = SELECTIONS[name]
    inputs = make_combinations(SPECIAL_VALUES, argument_count)
    assert_same_derivatives(function, inputs, primitives=primitives)


@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_matches_eager(name, primitives):
    inputs = [make_leaf([*SPECIAL_VALUES, -3.0, -0.5, 0.5, 3.0, 6.0, 20.0])]
    activation = getattr(torch.nn.functional, name)
    assert_same_derivatives(activation, inputs, primitives=primitives)


def test_ldexp_with_negative_integer_exponents():
    x, exponents = make_leaf([1.0, 3.0, 5.0]), torch.tensor([-2, 0, 3])
    output = build_module(torch.ldexp, [x, exponents])(x, exponents)
    assert torch.autograd.grad(output.sum(), x)[0].tolist() == [0.25, 1.0, 8.0]


@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize("name", BESSEL_FUNCTIONS)
def test_bessel_function_matches_eager(name, primitives):
    inputs = [make_leaf([*SPECIAL_VALUES, 1e-300, 1e-10, 0.029, 0.031, 30.0])]
    assert_same_derivatives(getattr(special, name), inputs, primitives=primitives)


@pytest.mark.parametrize(
    "function, sign",
    [(special.bessel_j1, -1), (special.modified_bessel_i1, 1), (special.i1, 1)],
)
def test_bessel_derivatives_near_zero_follow_the_power_series(function, sign):
    x = make_leaf([0.0, 1e-10])
    value = build_module(function, [x])(x)
    for expected in ([0.5, 0.5], [0.0, sign * 3 / 8 * 1e-10], [sign * 3 / 8] * 2):
        (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
        assert_close(value, x.new_tensor(expected), rtol=1e-12, atol=0)


@pytest.mark.parametrize("dim", [None, 1])
def test_empty_mean_has_a_finite_second_derivative(dim):
    x = torch.zeros(2, 0, requires_grad=True)
    assert_same_derivatives(lambda x: x.mean() if dim is None else x.mean(1), [x], 2)


def make_factors(seed, upper, dtype, fill_value):
    """A batch of Cholesky factors, and a copy with `fill_value` in the unread triangle."""
    generator = torch.Generator().manual_seed(seed)
    matrix = torch.randn(2, 3, 3, dtype=dtype, generator=generator)
    factor = torch.linalg.cholesky(matrix @ matrix.mH + torch.eye(3), upper=upper)
    is_unread = torch.ones(3, 3, dtype=torch.bool).triu(1)
    filled = factor.masked_fill(is_unread.T if upper else is_unread, fill_value)
    return factor.requires_grad_(), filled.requires_grad_()


@pytest.mark.parametrize("fill_value", [0.0, 7.0, nan])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("upper", [False, True])
class TestUnreadTriangle:
    def test_cholesky_solve_gradient_is_zero_in_unread_triangle(
        self, upper, dtype, fill_value
    ):
        def solve(right_side, factor):
            return [torch.cholesky_solve(right_side, factor, upper)]

        factor, filled = make_factors(0, upper, dtype, fill_value)
        right_side = torch.arange(6.0).view(3, 2).to(dtype).requires_grad_()
        inputs = [right_side, filled]
        actual = compute_derivatives(build_module(solve, inputs), inputs, 2)
        assert_close(actual, compute_derivatives(solve, [right_side, factor], 2))
        factor_grad = actual[1][1]
        assert not (factor_grad.tril(-1) if upper else factor_grad.triu(1)).any()

    def test_cholesky_inverse_ignores_unread_triangle(self, upper, dtype, fill_value):
        def invert(factor):
            return [torch.cholesky_inverse(factor, upper)]

        factor, filled = make_factors(1, upper, dtype, fill_value)
        actual = compute_derivatives(build_module(invert, [filled]), [filled], 1)
        assert_close(actual, compute_derivatives(invert, [factor], 1))
