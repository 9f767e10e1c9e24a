"""Inputs on which the textbook formula, or eager mode, gives a wrong gradient."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import gradsmith

INF = math.inf
ONE_ZERO_INDEX = tensor([0])
TWO_ZERO_INDICES = tensor([0, 0])
THREE_ZERO_INDICES = tensor([0, 0, 0])
MANY_ZERO_INDICES = torch.zeros(1000, dtype=torch.int64)


def make_scatter_reduce(index, reduction, include_self=True):
    return lambda x, src: x.scatter_reduce(
        0, index, src, reduction, include_self=include_self
    )


def make_index_reduce(index, reduction, include_self=True):
    return lambda x, src: x.index_reduce(
        0, index, src, reduction, include_self=include_self
    )


def make_negated_segment_reduce(reduction):
    return lambda x: -torch.segment_reduce(x, reduction, lengths=tensor([3]))


UNDERFLOWING_FACTORS = [1e-30, 1e-30, 5.0]
UNDERFLOWING_GRADIENT = [5e-30, 5e-30, 0.0]
#: name -> (function, float32 inputs, the gradients of the sum of its result)
CASES = {
    "amax without self": (
        make_scatter_reduce(TWO_ZERO_INDICES, "amax", False),
        [[6], [6, 1]],
        [[0], [1, 0]],
    ),
    "amin without self": (
        make_scatter_reduce(TWO_ZERO_INDICES, "amin", False),
        [[1], [6, 1]],
        [[0], [0, 1]],
    ),
    "index amax without self": (
        make_index_reduce(TWO_ZERO_INDICES, "amax", False),
        [[6], [6, 1]],
        [[0], [1, 0]],
    ),
    "amax of a longer source": (
        make_scatter_reduce(ONE_ZERO_INDEX, "amax"),
        [[0], [4, 4]],
        [[0], [1, 0]],
    ),
    "mean of a longer source": (
        make_scatter_reduce(ONE_ZERO_INDEX, "mean"),
        [[0], [4, 4]],
        [[0.5], [0.5, 0]],
    ),
    "prod of a longer source": (
        make_scatter_reduce(ONE_ZERO_INDEX, "prod"),
        [[3], [4, 0]],
        [[4], [3, 0]],
    ),
    "scatter_add of a longer source": (
        lambda x, src: x.scatter_add(0, TWO_ZERO_INDICES, src),
        [[0], [1, 2, 3]],
        [[1], [1, 1, 0]],
    ),
    "scatter of a longer source": (
        lambda x, src: x.scatter(0, ONE_ZERO_INDEX, src),
        [[0, 0], [1, 2]],
        [[0, 1], [1, 0]],
    ),
    "segment ties under a negative gradient": (
        make_negated_segment_reduce("max"),
        [[2, 2, 1]],
        [[-0.5, -0.5, 0]],
    ),
    "prod underflows": (torch.prod, [UNDERFLOWING_FACTORS], [UNDERFLOWING_GRADIENT]),
    "prod along a dimension underflows": (
        lambda x: x.prod(0),
        [UNDERFLOWING_FACTORS],
        [UNDERFLOWING_GRADIENT],
    ),
    "cumprod underflows": (
        lambda x: x.cumprod(0)[-1],
        [UNDERFLOWING_FACTORS],
        [UNDERFLOWING_GRADIENT],
    ),
    "scatter prod underflows": (
        make_scatter_reduce(THREE_ZERO_INDICES, "prod"),
        [[1], UNDERFLOWING_FACTORS],
        [[0], UNDERFLOWING_GRADIENT],
    ),
    "segment prod underflows": (
        make_negated_segment_reduce("prod"),
        [UNDERFLOWING_FACTORS],
        [[-5e-30, -5e-30, 0]],
    ),
    "det underflows": (
        lambda x: torch.det(x.diag()),
        [UNDERFLOWING_FACTORS],
        [UNDERFLOWING_GRADIENT],
    ),
    "det of a singular matrix": (torch.det, [[[1, 2], [2, 4]]], [[[4, -2], [-2, 1]]]),
    "logsumexp of an unused row": (
        lambda x: x.logsumexp(1)[0],
        [[[0, 0], [-INF, -INF]]],
        [[[0.5, 0.5], [0, 0]]],
    ),
    "logsumexp of a masked row": (lambda x: x.logsumexp(0), [[-1e9] * 2], [[0.5] * 2]),
    "logaddexp of an unused pair": (
        lambda x, y: torch.logaddexp(x, y)[0],
        [[1, -INF], [1, -INF]],
        [[0.5, 0], [0.5, 0]],
    ),
    "logaddexp2 of an unused pair": (
        lambda x, y: torch.logaddexp2(x, y)[0],
        [[1, -INF], [1, -INF]],
        [[0.5, 0], [0.5, 0]],
    ),
    "logcumsumexp with a masked first element": (
        lambda x: x.logcumsumexp(0)[-1],
        [[-INF, 1, 1]],
        [[0, 0.5, 0.5]],
    ),
    "logcumsumexp of a masked row": (
        lambda x: x.logcumsumexp(0)[-1],
        [[-1e9] * 2],
        [[0.5] * 2],
    ),
    "log_ndtr of a large negative input": (torch.special.log_ndtr, [[-1e4]], [[1e4]]),
    "sinc near zero": (torch.sinc, [[1e-4]], [[-(math.pi**2) / 3 * 1e-4]]),
    "xlogy at the origin": (torch.xlogy, [[0], [0]], [[0], [0]]),
    "atan2 near the origin": (torch.atan2, [[1e-30], [1e-30]], [[5e29], [-5e29]]),
    "hypot at the origin": (torch.hypot, [[0], [0]], [[0], [0]]),
    "copysign of zero": (torch.copysign, [[0, 2], [-1, -1]], [[0, -1], [0, 0]]),
    "fmax ignores NaN": (torch.fmax, [[math.nan], [1]], [[0], [1]]),
    "clamp between equal bounds": (
        lambda x, bound: x.clamp(bound, bound),
        [[-1, 3], [1, 1]],
        [[0, 0], [1, 1]],
    ),
    "index_fill with a duplicate index": (
        lambda x, value: x.index_fill(0, TWO_ZERO_INDICES, value),
        [[1, 2], 5],
        [[0, 1], 1],
    ),
    "as_strided_scatter outside the view": (
        lambda x, src: x.as_strided_scatter(src, [1], [1], 1),
        [[1, 2, 3], [4]],
        [[1, 0, 1], [1]],
    ),
}
#: Each reads one element 1000 times. A bfloat16 accumulator would saturate at 256.
REPEATED_READS = {
    "index": lambda x: x[MANY_ZERO_INDICES],
    "gather": lambda x: x.gather(0, MANY_ZERO_INDICES),
    "index_select": lambda x: x.index_select(0, MANY_ZERO_INDICES),
    "take": lambda x: x.take(MANY_ZERO_INDICES),
    "as_strided": lambda x: x.as_strided([1000], [0]) * 1,
    "expand": lambda x: x[:1].expand(1000) * 1,
    "repeat": lambda x: x[:1].repeat(1000),
    "repeat_interleave": lambda x: x[:1].repeat_interleave(1000),
    "cummax": lambda x: x[:1000].cummax(0).values,
    "cumsum": lambda x: x[:1000].cumsum(0),
    "unfold": lambda x: x.roll(999).unfold(0, 1000, 1),
}


def compute_gradients(function, inputs, primitives):
    graphs = gradsmith.build_backward(
        function, inputs, strict=True, primitives=primitives
    )
    total = graphs.module()(*inputs).sum()
    return torch.autograd.grad(total, inputs, materialize_grads=True)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_analytical_value(name, primitives):
    function, values, expected = CASES[name]
    inputs = [
        tensor(elements, dtype=torch.float32, requires_grad=True) for elements in values
    ]
    expected = [tensor(elements, dtype=torch.float32) for elements in expected]
    assert_close(
        compute_gradients(function, inputs, primitives), expected, rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize("name", REPEATED_READS)
def test_half_precision_accumulates_in_float32(name, primitives):
    x = -torch.arange(1999, dtype=torch.bfloat16)
    (grad,) = compute_gradients(REPEATED_READS[name], [x.requires_grad_()], primitives)
    assert grad[0] == 1000


def test_cumprod_gradient_is_exact_when_float64_product_underflows():
    x = tensor([1e-200, 1e-200, 5], dtype=torch.float64, requires_grad=True)
    (grad,) = compute_gradients(lambda x: x.cumprod(0)[-1], [x], False)
    assert_close(grad, x.new_tensor([5e-200, 5e-200, 0]), rtol=1e-12, atol=0)


def test_third_derivative_of_cumprod_raises():
    x = torch.zeros(3, requires_grad=True)
    value = gradsmith.build_backward(lambda x: x.cumprod(0), x).module()(x)
    with pytest.raises(gradsmith.errors.UnsupportedError, match="cumprod"):
        for _ in range(3):
            (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)


def test_lstsq_residuals_raise_for_rank_deficient_input():
    def compute_residuals(matrix, right_side):
        return torch.linalg.lstsq(matrix, right_side, driver="gelsd").residuals

    inputs = torch.ones(3, 2, requires_grad=True), torch.ones(3, 1)
    with pytest.raises(RuntimeError, match="full rank"):
        gradsmith.build_backward(compute_residuals, inputs).module()(*inputs)
