"""Compares the forward and backward kernels of each layer with their composites."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gradsmith.generated.aten  # noqa: F401
from gradsmith.graph.ir.operators import get_operator
from gradsmith.makers.registry import find_rule
from tests.support.compare import make_cotangent, make_sample

aten = torch.ops.aten
quick_settings = settings(
    max_examples=60, derandomize=True, deadline=None, database=None
)
#: How many leading results to compare. The others are implementation-defined workspaces.
COMPARED_RESULT_COUNTS = {"aten::_ctc_loss": 1, "aten::_ctc_loss.Tensor": 1}


class CompositeComparisonMode(TorchDispatchMode):
    """Asserts that each dispatched op with a composite gives the composite's results."""

    def __init__(self, tolerance):
        super().__init__()
        self.tolerances = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
        self.compared_calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op, result = get_operator(func), func(*args, **(kwargs or {}))
        rule = find_rule(op.name)
        if rule is not None and rule.composite is not None:
            arguments = op.bind(args, kwargs or {})
            both_results = rule.composite(*arguments), result
            pairs = (
                zip(*both_results, strict=True)
                if isinstance(result, tuple)
                else [both_results]
            )
            for actual, expected in list(pairs)[: COMPARED_RESULT_COUNTS.get(op.name)]:
                if expected is not None:
                    assert_close(
                        actual,
                        expected,
                        msg=f"{op.name}: {{}}".format,
                        **self.tolerances,
                    )
            self.compared_calls.append((op, arguments))
        return result


def assert_composites_match(function, *inputs, tolerance=1e-9):
    with CompositeComparisonMode(tolerance) as mode:
        out = function(*inputs)
        mode.compared_calls.clear()
        out.backward(make_cotangent(out))
    assert mode.compared_calls


def assert_rule_is_adjoint(x, **options):
    """Interpolation is linear, so <out, grad> equals <x, x_grad>."""
    with CompositeComparisonMode(1e-5) as mode:
        out = F.interpolate(x, **options)
    op, arguments = mode.compared_calls[-1]
    grad, needs_input_grad = make_cotangent(out), [True] + [False] * (
        len(arguments) - 1
    )
    kernel, composite = (
        find_rule(op.name)
        .maker(arguments, [out], [grad], needs_input_grad)
        .run(composite)[0]
        for composite in (False, True)
    )
    assert_close(composite, kernel, rtol=1e-4, atol=1e-4)
    products = [(a.double() * b).sum() for a, b in ((x, kernel), (out, grad))]
    assert_close(*products, rtol=1e-5, atol=1e-4)


def is_valid(function, *inputs):
    try:
        return function(*inputs).numel() > 0
    except (RuntimeError, ValueError):
        return False


def sample_integers(data, rank, low, high):
    return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))


@quick_settings
@given(st.data(), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_convolution_matches_composite(data, rank, groups, transposed):
    x = make_sample(
        data.draw(st.integers(1, 2)), 2 * groups, *sample_integers(data, rank, 3, 7)
    )
    channels = (2 * groups, 3) if transposed else (3 * groups, 2)
    weight = make_sample(*channels, *sample_integers(data, rank, 1, 3), phase=2)
    stride, dilation = sample_integers(data, rank, 1, 3), sample_integers(
        data, rank, 1, 3
    )
    output_padding = [
        data.draw(st.integers(0, max(pair) - 1)) * transposed
        for pair in zip(stride, dilation, strict=True)
    ]
    options = (
        stride,
        sample_integers(data, rank, 0, 2),
        dilation,
        transposed,
        output_padding,
        groups,
    )
    inputs = x, weight, make_sample(3 * groups), *options
    assume(is_valid(torch.convolution, *inputs))
    assert_composites_match(torch.convolution, *inputs)


@quick_settings
@given(st.data(), st.integers(2, 3), st.booleans(), st.booleans(), st.booleans())
def test_pooling_matches_composite(data, rank, ceil_mode, count_include_pad, is_max):
    kernel_size = sample_integers(data, rank, 1, 4)
    padding = [data.draw(st.integers(0, width // 2)) for width in kernel_size]
    if is_max:
        options = {"dilation": sample_integers(data, rank, 1, 2)}
    else:
        divisor = data.draw(st.sampled_from([None, None, 5]))
        options = {"count_include_pad": count_include_pad, "divisor_override": divisor}
    pool = getattr(F, f"{'max' if is_max else 'avg'}_pool{rank}d")
    stride = sample_integers(data, rank, 1, 4)
    pool = partial(pool, stride=stride, padding=padding, ceil_mode=ceil_mode, **options)
    x = make_sample(2, *sample_integers(data, rank, 4, 8))
    assume(is_valid(pool, x, kernel_size))
    assert_composites_match(pool, x, kernel_size)


@quick_settings
@given(st.data(), st.integers(2, 3), st.sampled_from(["avg", "max"]))
def test_adaptive_pooling_matches_composite(data, rank, kind):
    pool = getattr(F, f"adaptive_{kind}_pool{rank}d")
    x = make_sample(2, *sample_integers(data, rank, 1, 8))
    assert_composites_match(pool, x, sample_integers(data, rank, 2, 9))


@quick_settings
@given(st.data(), st.integers(2, 3))
def test_fractional_pooling_matches_composite(data, rank):
    random_samples = (make_sample(2, 3, rank).detach() / 1.6).abs()
    pool = getattr(F, f"fractional_max_pool{rank}d")
    pool = partial(
        pool,
        output_size=sample_integers(data, rank, 1, 4),
        _random_samples=random_samples,
    )
    x = make_sample(2, 3, *sample_integers(data, rank, 7, 9))
    assert_composites_match(pool, x, sample_integers(data, rank, 1, 3))


@quick_settings
@given(st.data(), st.integers(1, 3), st.sampled_from(["reflect", "replicate"]))
def test_padding_matches_composite(data, rank, mode):
    x = make_sample(2, *sample_integers(data, rank, 4, 5))
    assert_composites_match(F.pad, x, sample_integers(data, 2 * rank, -1, 3), mode)


INTERPOLATION_CASES = [
    *[
        (mode, rank, False)
        for mode in ("nearest", "nearest-exact")
        for rank in (1, 2, 3)
    ],
    *[("linear", 1, False), ("bilinear", 2, False), ("trilinear", 3, False)],
    *[("bicubic", 2, False), ("bilinear", 2, True), ("bicubic", 2, True)],
    ("lanczos", 2, True),
]


@pytest.mark.parametrize(("mode", "rank", "antialias"), INTERPOLATION_CASES)
@settings(quick_settings, max_examples=25)
@given(data=st.data(), uses_scale_factor=st.booleans(), align_corners=st.booleans())
def test_interpolation_gradient_is_adjoint(
    mode, rank, antialias, data, uses_scale_factor, align_corners
):
    options = {"mode": mode, "antialias": antialias}
    if "nearest" not in mode:
        options["align_corners"] = align_corners and mode != "lanczos"
    if uses_scale_factor:
        factors = st.sampled_from([0.3, 0.5, 0.6, 1.0, 1.1, 1.7, 2.0, 2.1, 3.0])
        options["scale_factor"] = [data.draw(factors) for _ in range(rank)]
    else:
        options["size"] = sample_integers(data, rank, 1, 13)
    x = make_sample(1, 2, *sample_integers(data, rank, 1, 11))
    assume(is_valid(partial(F.interpolate, **options), x))
    # For a single column, PyTorch's antialiased forward repeats its first row.
    assume(not antialias or F.interpolate(x, **options).shape[-1] > 1)
    assert_rule_is_adjoint(x, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("spatial_shape", "options"),
    [
        ((4, 200), {"mode": "nearest", "scale_factor": (1.1, 1.001)}),
        ((2, 2), {"mode": "nearest", "size": (82, 94)}),
        ((2, 2), {"mode": "nearest-exact", "size": (83, 97)}),
        ((2, 2), {"mode": "nearest-exact", "size": (41, 47)}),
        ((4, 4), {"mode": "bicubic", "scale_factor": 1.1}),
        ((4, 4), {"mode": "bilinear", "scale_factor": (1.1, 2), "antialias": True}),
    ],
)
def test_interpolation_gradient_is_adjoint_where_torch_kernels_disagree(
    spatial_shape, options, layout, dtype
):
    x = make_sample(1, 4, *spatial_shape, dtype=dtype).contiguous(memory_format=layout)
    assert_rule_is_adjoint(x, **options)


@quick_settings
@given(
    st.data(),
    st.sampled_from(
        [
            ("bilinear", 2),
            ("nearest", 2),
            ("bicubic", 2),
            ("bilinear", 3),
            ("nearest", 3),
        ]
    ),
    st.sampled_from(["zeros", "border", "reflection"]),
    st.booleans(),
)
def test_grid_sample_matches_composite(data, kind, padding, align_corners):
    mode, rank = kind
    image = make_sample(2, 2, *sample_integers(data, rank, 1, 5))
    grid = make_sample(2, *sample_integers(data, rank, 1, 3), rank, phase=3)
    grid = grid * data.draw(st.sampled_from([0.6, 1.0, 4.0]))
    assert_composites_match(F.grid_sample, image, grid, mode, padding, align_corners)


@quick_settings
@given(st.data(), st.booleans(), st.booleans(), st.booleans())
def test_ctc_loss_matches_composite(data, is_flat, zero_infinity, lengths_are_tensors):
    input_lengths, target_lengths, blank_index = (
        sample_integers(data, 3, 1, 7),
        sample_integers(data, 3, 0, 3),
        1,
    )
    targets = torch.tensor([0, 2, 3])[
        torch.tensor(sample_integers(data, 9, 0, 2)).view(3, 3)
    ]
    if is_flat:
        targets = torch.cat(
            [row[:n] for row, n in zip(targets, target_lengths, strict=True)]
        )
    assume(sum(target_lengths))
    if lengths_are_tensors:
        input_lengths, target_lengths = torch.tensor(input_lengths), torch.tensor(
            target_lengths
        )

    def compute_loss(x):
        lengths = input_lengths, target_lengths
        return aten._ctc_loss(x, targets, *lengths, blank_index, zero_infinity)[0]

    assert_composites_match(compute_loss, make_sample(7, 3, 4).log_softmax(-1))


BREAKPOINTS = [-40.0, -3.0, -1.0, -0.5, 0.0, 0.25, 0.5, 1.0, 3.0, 6.0, 40.0]
ACTIVATIONS = [
    *(F.relu, F.relu6, F.elu, F.selu, F.celu, F.leaky_relu, F.gelu, F.hardtanh),
    *(F.hardswish, F.hardsigmoid, F.hardshrink, F.softshrink, F.softplus, F.logsigmoid),
    partial(F.threshold, threshold=0.5, value=2.0),
    partial(F.softplus, beta=-2.0, threshold=1.0),
    partial(F.celu, alpha=-0.5),
    lambda x: F.elu_(x * 1, 0.5),
    lambda x: F.rrelu(x, 0.1, 0.4),
    lambda x: F.prelu(x, make_sample(1)),
]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_matches_composite_at_breakpoints(activation):
    x = torch.tensor(BREAKPOINTS, dtype=torch.float64, requires_grad=True)
    assert_composites_match(activation, x, tolerance=1e-7)
