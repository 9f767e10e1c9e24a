"""Property tests of rules with many branches, against finite differences at two orders."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import gradsmith

quick_settings = settings(
    max_examples=15, deadline=None, derandomize=True, database=None
)
factor_lists = st.lists(
    st.sampled_from([0.0, 0.0, -1.5, 0.5, 2.0]), min_size=1, max_size=5
)


@st.composite
def generate_view_geometry(draw):
    """Return the sizes, strides and offset of a possibly overlapping view of 24 elements."""
    sizes = draw(st.lists(st.integers(0, 3), max_size=2))
    return sizes, [draw(st.integers(0, 4)) for _ in sizes], draw(st.integers(0, 5))


def check_two_orders(function, *values):
    inputs = [torch.as_tensor(x, dtype=torch.float64).requires_grad_() for x in values]
    module = gradsmith.build_backward(function, inputs, strict=True).module()
    torch.manual_seed(0)
    torch.testing.assert_close(module(*inputs), function(*inputs))
    assert gradcheck(module, inputs, check_undefined_grad=False)
    assert gradgradcheck(module, inputs, check_undefined_grad=False)


@quick_settings
@given(factor_lists)
def test_product_gradients_with_zero_factors(values):
    check_two_orders(lambda x: x.cumprod(0) + x.prod(), values)


@quick_settings
@given(factor_lists, st.booleans(), st.data())
def test_scatter_product_gradients_with_zero_factors(values, include_self, data):
    index_lists = st.lists(st.integers(0, 1), min_size=1, max_size=len(values))
    index = torch.tensor(data.draw(index_lists))

    def scatter(x, src):
        return x.scatter_reduce(0, index, src, "prod", include_self=include_self)

    check_two_orders(scatter, [0.0, 3.0], values)


@quick_settings
@given(generate_view_geometry())
def test_as_strided_gradients_with_overlapping_views(geometry):
    check_two_orders(lambda x: x.sin().as_strided(*geometry).square(), torch.arange(24))


@quick_settings
@given(st.lists(st.integers(-2, 2), min_size=9, max_size=9))
def test_determinant_gradient_at_any_rank(entries):
    matrix = torch.tensor(entries, dtype=torch.float64).view(3, 3).requires_grad_()
    module = gradsmith.build_backward(torch.det, matrix, strict=True).module()
    assert gradcheck(module, matrix, check_undefined_grad=False)
