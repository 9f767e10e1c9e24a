"""Built ops with conditions, run-time dimensions and indices, against their functions."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from benchmarks.support.packages import import_package, write_package
from gradsmith.native.build import build_library
from tests.native.fusion_cases import CASES, format_spec
from tests.native.kernel_counters import count_kernels
from tests.native.test_drawn_formulas import merge_sources
from tests.support.backends import needs_compiler

pytestmark = [needs_compiler, pytest.mark.slow]
REDUCTIONS = ("none", "mean", "sum")


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    specs = "".join(map(format_spec, CASES))
    directory = write_package(tmp_path_factory.mktemp("cases"), "case_ops", specs)
    merge_sources(directory)
    build_library(directory)
    return import_package(directory)


def sample_tensor(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def compare(ops, name, *arguments):
    """Compare outputs, and gradients for each subset of them. Return whether all fused."""
    inputs = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]
    with count_kernels(ops) as counts:
        results = [
            function(*arguments) for function in (getattr(ops, name), CASES[name][0])
        ]
        actual, expected = (
            [y] if isinstance(y, torch.Tensor) else list(y) for y in results
        )
        assert_close(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
        differentiable = [i for i, y in enumerate(expected) if y.requires_grad]
        for indices in {tuple(differentiable), *((i,) for i in differentiable)}:
            cotangents = [torch.randn_like(expected[i]) for i in indices]
            gradients = [
                torch.autograd.grad(
                    [outputs[i] for i in indices],
                    inputs,
                    cotangents,
                    retain_graph=True,
                    materialize_grads=True,
                )
                for outputs in (actual, expected)
            ]
            assert_close(*gradients, rtol=1e-9, atol=1e-9, equal_nan=True)
    assert counts.errors == 0
    return counts.is_fused


def read_fusion(ops, name):
    entries = json.loads(Path(ops.__file__).with_name("ops.json").read_text())["ops"]
    return next(entry["fusion"] for entry in entries if entry["name"] == name)


def count_launches(ops, name):
    source = Path(ops.__file__).with_name("cpp").joinpath("merged0.cpp").read_text()
    return (
        source.split(f"namespace {name}_ {{")[1]
        .split("RegisteredOperator")[0]
        .count("fusion::launch(")
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_full_cross_entropy_fuses_in_every_case(ops, reduction):
    target = torch.tensor([69, -100, 0, 2, -100, 33])
    for smoothing, cap in itertools.product((0.0, 0.1), (None, 2.0)):
        options = (smoothing, 0.01, cap, reduction)
        assert compare(
            ops, "full_cross_entropy", sample_tensor(6, 70), target, *options
        )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_functional_cross_entropy_fuses_for_a_matrix(ops, reduction, smoothing):
    name, options = "functional_cross_entropy", (smoothing, reduction)
    assert compare(
        ops, name, sample_tensor(4, 9), torch.tensor([8, -100, 0, 3]), *options
    )
    assert compare(ops, name, sample_tensor(4, 9), sample_tensor(4, 9), *options)
    assert not compare(
        ops, name, sample_tensor(2, 3, 3), torch.randint(3, (2, 3)), *options
    )


def test_lstm_cell_fuses_with_and_without_biases(ops):
    for biases in itertools.product((None, sample_tensor(20)), repeat=2):
        inputs = (
            sample_tensor(3, 4),
            sample_tensor(3, 5),
            sample_tensor(3, 5),
            sample_tensor(20, 4),
            sample_tensor(20, 5),
        )
        assert compare(ops, "lstm_cell", *inputs, *biases)


def test_independent_flags_do_not_multiply_kernels(ops):
    flags = [(None, sample_tensor(7)), (None, 1.5), *[(False, True)] * 3, (0.0, 0.3)]
    for options in itertools.product(*flags):
        assert compare(ops, "many_flags", sample_tensor(3, 7), *options)
    assert count_launches(ops, "many_flags") <= 4


@pytest.mark.parametrize("shape", [(5,), (4, 4), (3, 3, 3)])
def test_runtime_dim_matches_for_every_dimension(ops, shape):
    for dim in range(-len(shape), len(shape)):
        assert compare(
            ops, "runtime_dim", sample_tensor(*shape), sample_tensor(*shape), dim
        )
    with pytest.raises(IndexError):
        ops.runtime_dim(sample_tensor(*shape), sample_tensor(*shape), len(shape))
    assert read_fusion(ops, "runtime_dim")["forward"].startswith(
        "if `dim` is last, fused into one kernel; otherwise fused into one kernel, around"
    )


@pytest.mark.parametrize("dims", [[-1], [2], [1, 2], [-1, 1], [0, 1, 2], [0, 2], [1]])
def test_runtime_dims_match_for_every_subset(ops, dims):
    is_last = sorted(dim % 3 for dim in dims) == list(range(3 - len(dims), 3))
    for weight_shape in [(3, 3, 3), (1,)]:
        assert (
            compare(
                ops,
                "runtime_dims",
                sample_tensor(3, 3, 3),
                sample_tensor(*weight_shape),
                dims,
            )
            or not is_last
        )
    for weight_shape in [(3,), (3, 1), (3, 3), (2, 1, 1, 3)]:
        compare(
            ops,
            "runtime_dims",
            sample_tensor(3, 3, 3),
            sample_tensor(*weight_shape),
            dims,
        )


@pytest.mark.parametrize("shape", [[5], [4, 5], [3, 4, 5]])
def test_layer_norm_over_a_shape_fuses(ops, shape):
    for parameters in itertools.product(
        (None, sample_tensor(*shape)), (None, sample_tensor(*shape))
    ):
        x = sample_tensor(2, 3, 5, 4).transpose(2, 3)
        assert compare(ops, "shaped_layer_norm", x, shape, *parameters)


def test_positive_trailing_dims_fuse_only_at_their_rank(ops):
    assert compare(ops, "instance_norm", sample_tensor(2, 3, 4, 5), sample_tensor(3))
    compare(ops, "instance_norm", sample_tensor(2, 3, 3, 3, 3), sample_tensor(3))


def test_extremum_selects_the_first_tie_or_nan(ops):
    x = sample_tensor(4, 150).detach().round()
    x[1, [70, 140]], x[2], x[3, 149] = torch.nan, -torch.inf, 9
    assert compare(ops, "extrema", x.requires_grad_())


def test_gather_fuses_one_index_per_row_and_checks_its_range(ops):
    name = "gathered_log_softmax"
    assert compare(ops, name, sample_tensor(2, 3, 130), torch.randint(130, (2, 3, 1)))
    for index_shape in [(2, 3, 2), (1, 3, 1), (2, 2, 1)]:
        compare(ops, name, sample_tensor(2, 3, 5), torch.randint(5, index_shape))
    for index in (-1, 5):
        with pytest.raises(RuntimeError, match="out of bounds"):
            ops.gathered_log_softmax(sample_tensor(1, 5), torch.tensor([[index]]))
    with pytest.raises(IndexError, match="out of bounds"):
        ops.full_cross_entropy(
            sample_tensor(1, 5), torch.tensor([5]), 0.0, 0.0, None, "sum"
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bound", [None, 7.0])
def test_nan_to_num_and_asinh_match_at_special_values(ops, dtype, bound):
    magnitudes = torch.cat(
        [torch.logspace(-38, 38, 400), torch.tensor([0, torch.inf, torch.nan])]
    )
    x = torch.cat([magnitudes, -magnitudes]).to(dtype)
    with count_kernels(ops) as counts:
        actual = ops.special_values(x, bound)
    assert counts.is_fused
    expected = CASES["special_values"][0](x, bound)
    assert_close(
        actual, expected, rtol=8 * torch.finfo(dtype).eps, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shape", [(16, 1), (37, 10), (3, 200, 33), (1100, 64), (3, 70000)]
)
def test_narrow_and_wide_rows_match_float64(ops, shape, dtype):
    """Narrow rows are transposed in blocks, and wide ones use pooled buffers."""
    tensors = [
        torch.randn(size).to(dtype) for size in (shape, shape[-1:], shape[-1:], shape)
    ]
    results = []
    for function, compute_dtype in [
        (ops.shaped_layer_norm, dtype),
        (CASES["shaped_layer_norm"][0], torch.float64),
    ]:
        x, weight, bias, cotangent = (
            t.to(compute_dtype).clone().requires_grad_() for t in tensors
        )
        out = function(x, shape[-1:], weight, bias)
        results.append([out, *torch.autograd.grad(out, (x, weight, bias), cotangent)])
    for actual, expected in zip(*results, strict=True):
        tolerance = 16 * torch.finfo(dtype).eps * max(expected.abs().max().item(), 1)
        assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def test_transposed_rows_select_columns(ops):
    x = sample_tensor(5, 9, 11).detach().round().requires_grad_()
    assert compare(ops, "extrema", x)
    assert compare(ops, "gathered_log_softmax", x, torch.randint(11, (5, 9, 1)))
    assert compare(ops, "runtime_dim", x[:, :, ::2], sample_tensor(6), -1)


def test_body_of_a_chunked_loss_fuses(ops):
    target = torch.tensor([0, 5, -100, 2, 2, -100, 3])
    assert compare(
        ops, "chunked_loss", sample_tensor(7, 4), sample_tensor(6, 4), target, 3
    )
    for outcome in read_fusion(ops, "chunked_loss").values():
        assert outcome.startswith("in each step of a loop: if `class_dim` is last")
