import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsmith.makers import runtime


@st.composite
def sample_broadcast_shapes(draw):
    """Return a shape, and a shape that it broadcasts to."""
    full_shape = draw(st.lists(st.integers(0, 3), max_size=4))
    trailing_sizes = full_shape[draw(st.integers(0, len(full_shape))) :]
    return [draw(st.sampled_from([1, size])) for size in trailing_sizes], full_shape


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(sample_broadcast_shapes())
def test_sum_to_matches_sum_to_size_and_expand(shapes):
    shape, full_shape = shapes
    grad = torch.arange(float(torch.Size(full_shape).numel())).view(full_shape)
    reduced_grad = grad.sum_to_size(shape)
    assert torch.equal(runtime.sum_to(grad, shape), reduced_grad)
    if 0 not in full_shape:
        expanded_grad = runtime.sum_to(reduced_grad, full_shape)
        assert torch.equal(expanded_grad, reduced_grad.expand(full_shape))
