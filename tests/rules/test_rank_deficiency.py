"""Linear algebra on rank-deficient matrices, where eager mode is not a valid oracle."""

import itertools
import math

import pytest
import torch
from torch import linalg
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import gradsmith
from tests.support.compare import make_cotangent


def make_matrix(values, row_count, columns, dtype=torch.float64):
    """Return a seeded random matrix whose singular values are `values`."""
    torch.manual_seed(0)
    left, right = (
        linalg.qr(torch.randn(size, len(values), dtype=dtype)).Q
        for size in (row_count, columns)
    )
    return (left * torch.tensor(values, dtype=dtype) @ right.mH).requires_grad_()


def build_module(function, *inputs, **options):
    return gradsmith.build_backward(function, inputs, strict=True, **options).module()


def compute_derivatives(function, x, count):
    """Return the output and `count` orders of gradients, each of a weighted sum of the last."""
    results = [function(x)]
    for order in range(count):
        weights = make_cotangent(results[-1]).roll(order) + order
        results += torch.autograd.grad(results[-1], x, weights, create_graph=order < 2)
    return results


TRUNCATING_OPS = {
    "rtol": lambda x: linalg.pinv(x, rtol=0.3),
    "atol": lambda x: linalg.pinv(x, atol=0.9),
    "lstsq": lambda x: linalg.lstsq(x, x[:, :2].cos(), 0.3, driver="gelsd").solution,
}


@pytest.mark.parametrize(
    ("name", "values", "shape", "dtype"),
    [
        ("rtol", [2, 2, 0.5], (5, 3), torch.float64),
        ("rtol", [2, 1, 0], (3, 3), torch.float64),
        ("atol", [2, 0.7, 0.7], (3, 4), torch.complex128),
        ("lstsq", [2, 1, 0.5], (3, 4), torch.float64),
    ],
)
def test_gradients_when_tolerance_truncates_rank(name, values, shape, dtype):
    x = make_matrix(values, *shape, dtype)
    module = build_module(TRUNCATING_OPS[name], x)
    assert gradcheck(module, x, fast_mode=True, atol=1e-7, rtol=1e-5)
    assert gradgradcheck(module, x, fast_mode=True, atol=1e-7, rtol=1e-5)


def test_truncated_pseudoinverse_has_correct_third_derivative():
    x = make_matrix([2, 1, 0.5], 3, 3)
    module = build_module(TRUNCATING_OPS["rtol"], x)
    assert gradcheck(lambda x: compute_derivatives(module, x, 2)[2], x, fast_mode=True)


@pytest.mark.parametrize("primitives", [False, True])
def test_pivoted_least_squares_raises_when_truncating_nonzero_values(primitives):
    def solve_least_squares(x):
        return linalg.lstsq(x, torch.ones(3, 1).to(x), rcond=0.3).solution

    full_rank, truncated = make_matrix([2, 1.5, 1], 3, 3), make_matrix(
        [2, 1, 0.1], 3, 3
    )
    module = build_module(solve_least_squares, full_rank, primitives=primitives)
    assert gradcheck(module, full_rank, fast_mode=True)
    with pytest.raises(RuntimeError, match="use driver='gelsd'"):
        module(truncated).sum().backward()


def compute_null_vector(x):
    vector = linalg.svd(x).Vh[-1]
    return vector * vector[0]


def compute_null_projector(x):
    null_basis = linalg.svd(x).U[:, 2:]
    return null_basis @ null_basis.mT


@pytest.mark.parametrize(
    ("function", "shape"),
    [(compute_null_vector, (2, 3)), (compute_null_projector, (5, 2))],
)
def test_null_space_singular_vectors_are_differentiable(function, shape):
    x = make_matrix([2, 1], *shape)
    module = build_module(function, x)
    assert gradcheck(module, x) and gradgradcheck(module, x, fast_mode=True)


def test_gradient_of_arbitrary_null_basis_raises():
    x = make_matrix([2, 1], 2, 5)
    with pytest.raises(RuntimeError, match="arbitrary basis"):
        build_module(compute_null_vector, x)(x).sum().backward()


def compute_leibniz_determinant(x):
    permutations = list(itertools.permutations(range(len(x))))
    signs = [linalg.det(torch.eye(len(x))[list(order)]) for order in permutations]
    columns = torch.tensor(permutations)
    factors = [row[columns[:, index]] for index, row in enumerate(x)]
    return (math.prod(factors) * torch.stack(signs)).sum()


@pytest.mark.parametrize(
    ("size", "dtype"), [(3, torch.complex128), (5, torch.float64)], ids=str
)
def test_determinant_matches_leibniz_formula_to_third_order(size, dtype):
    module = build_module(linalg.det, make_matrix([1] * size, size, size, dtype))
    for rank in range(size + 1):
        values = [2] * rank + [0] * (size - rank)
        diagonal = torch.tensor(values, dtype=dtype).diag().requires_grad_()
        for x in (diagonal, make_matrix(values, size, size, dtype)):
            assert_close(
                compute_derivatives(module, x, 3),
                compute_derivatives(compute_leibniz_determinant, x, 3),
            )


@pytest.mark.parametrize("norm", [1.0, 2.0, math.inf])
def test_embedding_renorm_gradient_with_zero_row(norm):
    def renormalize_rows(table):
        return torch.ops.aten.embedding_renorm(table, torch.arange(2), 1.0, norm)

    table = torch.tensor([[0, 0], [3, -4], [0, 0.0]]).double().requires_grad_()
    assert gradcheck(build_module(renormalize_rows, table), table)
