import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gradsmith.verify.finite_differences import FiniteDifferences
from gradsmith.verify.report import MismatchError

NONSMOOTH_FUNCTIONS = [
    torch.abs,
    torch.relu,
    torch.floor,
    torch.amax,
    torch.median,
    torch.sign,
]
CLAMPED_FUNCTIONS = [
    lambda x, eps: F.cosine_similarity(x, torch.ones_like(x), dim=0, eps=eps),
    lambda x, eps: F.normalize(x, dim=0, eps=eps),
    lambda x, eps: F.normalize(x, dim=0, eps=eps) * x.norm(),
    lambda x, eps: x + x.clamp(-eps, eps),
]


def check_gradient(function, x, grad):
    """Return whether finite differences confirm `grad` for `function(x).sum()`."""
    differences = FiniteDifferences(
        lambda point: [function(*point)],
        [x],
        [torch.ones_like(function(x))],
        torch.Generator().manual_seed(0),
    )
    (is_confirmed,) = differences.check_gradients([grad], [True], ["x"], "rule")
    return is_confirmed


def assert_autograd_is_not_rejected(function, x):
    leaf = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(function(leaf).sum(), leaf)
    try:
        check_gradient(function, x, grad)
    except MismatchError as error:
        pytest.fail(f"the gradient of autograd was rejected: {error}")


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.sampled_from(NONSMOOTH_FUNCTIONS),
    st.lists(st.sampled_from([0, 1, -1, 1e-5, 1 - 2e-5, 0.37]), min_size=1, max_size=5),
)
@example(torch.median, [1, 1, 1 - 2e-5])
def test_subgradient_at_kink_is_not_rejected(function, values):
    assert_autograd_is_not_rejected(function, torch.tensor(values, dtype=torch.float64))


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.sampled_from(CLAMPED_FUNCTIONS), st.integers(2, 12), st.integers(1, 5))
def test_gradient_inside_narrow_clamp_is_not_rejected(function, exponent, size):
    zeros = torch.zeros(size, dtype=torch.float64)
    assert_autograd_is_not_rejected(lambda x: function(x, 10.0**-exponent), zeros)


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.floats(-1, 1), st.floats(1e-3, 10), st.sampled_from([-1, 1]))
def test_wrong_factor_is_rejected(value, relative_error, sign):
    x = torch.tensor([value], dtype=torch.float64)
    assert check_gradient(torch.exp, x, x.exp())
    with pytest.raises(MismatchError):
        check_gradient(torch.exp, x, x.exp() * (1 + sign * relative_error))
