"""Fused kernels against the composites that they were made from."""

import contextlib
import math

import pytest
import torch
from torch.testing import assert_close

from benchmarks.support.packages import make_package
from gradsmith.codegen.driver.output_directory import read_op_metadata
from gradsmith.codegen.spec.source_files import LIBRARY_DIRECTORY
from gradsmith.eager import Controller
from tests.native.kernel_counters import count_kernels
from tests.support.backends import needs_compiler

pytestmark = needs_compiler

BUILT_IN_SPECS = "\n".join(
    path.read_text()
    for path in sorted((LIBRARY_DIRECTORY / "fused").glob("*.yaml"))
    if path.stem != "recurrences"  # test_loop_kernels.py builds these.
)
EXTRA_SPECS = """
- op: functions
  args: (Tensor x)
  output: Tensor(a), Tensor(b), Tensor(c), Tensor(d), Tensor(e), Tensor(f), Tensor(g)
  composite: |
    a, b, c, d = exp(x), tanh(x), erf(x), sigmoid(x)
    e, f, g = expm1(x), log(x), log1p(x)

- op: cosine
  args: (Tensor a, Tensor b)
  composite: out = sum(a * b, [-1]) * rsqrt(sum(a * a, [-1]) * sum(b * b, [-1]) + 1e-8)

- op: statistics
  args: (Tensor x, double power)
  composite: |
    spread = std(x, [-1]) + norm(hardtanh(x), 2, [-1])
    out = logsumexp(x, [-1]) / spread**power

- op: halves
  args: (Tensor x)
  composite: |
    gate, up = chunk(x, 2, -1)
    out = silu(gate) * up

- op: long_chain
  args: (Tensor x)
  composite: |
    y = tanh(erf(sigmoid(expm1(sin(log1p(exp(x)))))))
    out = cos(atan(log(rsqrt(sqrt(exp(y))))))

- op: mean_loss
  args: (Tensor x, Tensor y)
  composite: out = mean(log1p((x - y) ** 2))

- op: standardized
  args: (Tensor x, Tensor w, int dim)
  composite: |
    spread = var(exp(x) + x, [dim], keepdim=True)
    out = (x - mean(x, [dim], True)) * (tanh(w) / (spread + 1))

- op: dense
  args: (Tensor x, Tensor w, Tensor bias)
  composite: out = tanh((silu(x) * 2) @ w + bias)
"""
#: For each input: a tensor, a vector of its width, a mask or class labels.
INPUT_KINDS = {
    "rms_norm": "xv",
    "add_rms_norm": "xxv",
    "layer_norm": "xvv",
    "swiglu": "xx",
}
INPUT_KINDS |= {"geglu": "xx", "bias_gelu": "xv", "softcap": "x", "round_ste": "x"}
INPUT_KINDS |= {
    "rotary_embedding": "xvv",
    "scaled_masked_softmax": "xm",
    "cross_entropy": "xl",
}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(scope="module")
def ops(output_directory):
    specs = BUILT_IN_SPECS + EXTRA_SPECS
    return make_package(output_directory, "kernel_ops", specs, "cpp")


def make_inputs(name, shape, dtype):
    torch.manual_seed(0)
    factories = {
        "x": lambda: torch.randn(shape).to(dtype).requires_grad_(),
        "v": lambda: torch.randn(shape[-1]).to(dtype).requires_grad_(),
        "m": lambda: torch.rand(shape) < 0.3,
        "l": lambda: torch.randint(shape[-1] or 1, shape[:-1]),
    }
    return [factories[letter]() for letter in INPUT_KINDS[name]]


@contextlib.contextmanager
def expect_kernels(ops, is_fused=True):
    """Assert that the block runs only fused kernels, or else that it falls back."""
    with count_kernels(ops) as counts:
        yield
    assert counts.is_fused == is_fused, counts


def run_step(op, inputs, make_context=contextlib.nullcontext):
    """The outputs, then the gradients for output gradients that every dtype holds exactly.

    The forward and the backward each run in a context from `make_context`.
    """
    with make_context():
        outputs = op(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    cotangents = [
        (torch.arange(o.numel()) % 7 - 2).view(o.shape).to(o.dtype) / 4 for o in outputs
    ]
    primals = [tensor for tensor in inputs if tensor.requires_grad]
    with make_context():
        grads = torch.autograd.grad(
            outputs, primals, cotangents, materialize_grads=True
        )
    return [*outputs, *grads]


def run_fused_step(ops, op, inputs):
    return run_step(op, inputs, lambda: expect_kernels(ops))


def run_composite_step(op, inputs, dtype=None):
    def convert_tensor(t):
        return (
            t.detach().to(dtype).requires_grad_(t.requires_grad)
            if dtype and t.is_floating_point()
            else t
        )

    return run_step(op, list(map(convert_tensor, inputs)), Controller.composite)


def assert_fused_step_is_accurate(ops, op, inputs):
    dtype = inputs[0].dtype
    rtol = torch.finfo(dtype).eps
    relative_atol = 64 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for actual, expected in zip(
        run_fused_step(ops, op, inputs),
        run_composite_step(op, inputs, torch.float64),
        strict=True,
    ):
        assert actual.dtype == dtype
        scale = max(1, expected.abs().max().item())
        assert_close(actual.double(), expected, rtol=rtol, atol=relative_atol * scale)


def assert_fallback_matches_composite(ops, op, inputs):
    with expect_kernels(ops, is_fused=False):
        actual = run_step(op, inputs)
    assert_close(actual, run_composite_step(op, inputs))


def read_fusion_summary(output_directory, name):
    op_metadata = read_op_metadata(output_directory / "kernel_ops")["ops"]
    return next(op["fusion"] for op in op_metadata if op["name"] == name)


def record_aten_calls(function):
    with torch.autograd.profiler.profile() as profile:
        function()
    return {event.name for event in profile.function_events}


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16]
)
@pytest.mark.parametrize("name", INPUT_KINDS)
def test_built_in_ops_match_their_composites(ops, name, dtype):
    for shape in ((5,), (3, 16), (2, 3, 37), (70, 1030)):
        assert_fused_step_is_accurate(
            ops, getattr(ops, name), make_inputs(name, shape, dtype)
        )


@pytest.mark.parametrize("name", INPUT_KINDS)
def test_built_in_ops_call_no_aten_arithmetic(ops, output_directory, name):
    assert set(read_fusion_summary(output_directory, name).values()) == {
        "fused into one kernel"
    }
    inputs, op = make_inputs(name, (3, 6), torch.float32), getattr(ops, name)
    outputs = op(*inputs)
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    arithmetic = {"aten::mul", "aten::where", "aten::add", "aten::round"}
    assert not arithmetic & record_aten_calls(lambda: op(*inputs))
    assert not arithmetic & record_aten_calls(
        lambda: torch.autograd.grad(first, inputs[0], first)
    )
    with Controller.composite():
        assert arithmetic & record_aten_calls(lambda: op(*inputs))


@pytest.mark.parametrize("name", INPUT_KINDS)
def test_special_values_and_empty_tensors_behave_as_in_the_composite(ops, name):
    op = getattr(ops, name)
    for value in (math.nan, math.inf, -math.inf, 200.0, -200.0, 0.0, 1e-42):
        inputs = make_inputs(name, (3, 21), torch.float32)
        inputs[0].data[0, 20] = value
        inputs[0].data[1] = value
        assert_close(
            run_fused_step(ops, op, inputs),
            [
                expected.float()
                for expected in run_composite_step(op, inputs, torch.float64)
            ],
            equal_nan=True,
            rtol=1e-4,
            atol=1e-4,
        )
    inputs = make_inputs(name, (0, 4), torch.float32)
    assert_fallback_matches_composite(ops, op, inputs)


def test_inline_functions_are_accurate_over_the_float32_range(ops):
    magnitudes = torch.cat(
        [torch.logspace(-45, 38, 20_000), torch.linspace(0, 6, 20_001)]
    )
    magnitudes = torch.cat(
        [magnitudes, torch.linspace(6, 110, 5000), torch.tensor([1, math.inf])]
    )
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([math.nan])])
    names = ["exp", "tanh", "erf", "sigmoid", "expm1", "log", "log1p"]
    with expect_kernels(ops):
        outputs = ops.functions(x)
    for actual, name in zip(outputs, names, strict=True):
        expected = getattr(x.double(), name)().float()
        assert_close(actual, expected, rtol=1e-6, atol=1e-38, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_results_round_as_pytorch_rounds_them(ops, dtype):
    all_values = torch.arange(-(2**15), 2**15).short().view(dtype)
    other = all_values.roll(129)
    with expect_kernels(ops):
        _, total = ops.add_rms_norm(all_values.view(-1, 128), other.view(-1, 128))
    expected = all_values + other
    assert_close(total.flatten(), expected, rtol=0, atol=0, equal_nan=True)


def test_reductions_that_drop_their_dimension_share_one_kernel(ops, output_directory):
    assert set(read_fusion_summary(output_directory, "cosine").values()) == {
        "fused into one kernel"
    }
    for shapes, check_step in (
        ([(3, 70), (3, 70)], assert_fused_step_is_accurate),
        ([(70,), (70,)], assert_fused_step_is_accurate),
        ([(2, 1, 5), (3, 5)], assert_fused_step_is_accurate),
        ([(5,), (4, 5)], assert_fused_step_is_accurate),
        ([(), ()], assert_fallback_matches_composite),
        ([(4, 1), (4, 5)], assert_fallback_matches_composite),
    ):
        inputs = [torch.randn(s, dtype=torch.float64).requires_grad_() for s in shapes]
        check_step(ops, ops.cosine, inputs)


@pytest.mark.parametrize("power", [1, 2, 3, 4, 0.5, -0.5, -1, -2, 0, 1.3])
def test_statistics_of_a_row_fuse(ops, output_directory, power):
    assert set(read_fusion_summary(output_directory, "statistics").values()) == {
        "fused into one kernel"
    }
    x = torch.randn(5, 70, dtype=torch.float64)
    x[0, 3], x[1], x[2, 0] = -math.inf, -math.inf, math.inf
    inputs, op = [x.requires_grad_()], lambda x: ops.statistics(x, power)
    assert_close(
        run_fused_step(ops, op, inputs), run_composite_step(op, inputs), equal_nan=True
    )


def test_chunks_fuse_and_keep_their_checks(ops, output_directory):
    assert set(read_fusion_summary(output_directory, "halves").values()) == {
        "fused into one kernel"
    }
    for shape in ((3, 140), (2,)):
        inputs = [torch.randn(shape, requires_grad=True)]
        assert_close(
            run_fused_step(ops, ops.halves, inputs),
            run_composite_step(ops.halves, inputs),
        )
    for shape in ((2, 3), (2, 0)):
        inputs = [torch.randn(shape, requires_grad=True)]
        assert_fallback_matches_composite(ops, ops.halves, inputs)
    with pytest.raises(Exception, match="unpacks 2 values, but there are 1"):
        ops.halves(torch.ones(3, 1))


def test_memoized_value_is_recomputed_when_its_input_row_changes(ops):
    for gate in ((70,), (4, 1, 70), (3, 70), (4, 3, 1), (4, 1, 1)):
        inputs = [torch.randn(s, requires_grad=True) for s in (gate, (4, 3, 70))]
        assert_fused_step_is_accurate(ops, ops.swiglu, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_long_formula_does_not_inline_functions(ops, output_directory, dtype):
    assert (
        "called<"
        in (output_directory / "kernel_ops/cpp/ops/long_chain.cpp").read_text()
    )
    assert_fused_step_is_accurate(
        ops, ops.long_chain, make_inputs("softcap", (3, 70), dtype)
    )


def test_mean_of_all_elements_fuses(ops, output_directory):
    # The 0-d output gradient is divided by the element count before the kernel runs.
    summary = read_fusion_summary(output_directory, "mean_loss")["backward"]
    assert summary.startswith("fused into one kernel, around div,")
    for shapes in ([(5, 70), (70,)], [(70, 3), (70, 1)], [(40,), ()], [(), ()]):
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        assert_fused_step_is_accurate(ops, ops.mean_loss, inputs)


@pytest.mark.parametrize("shape", [(3, 40_001), (600, 4099), (2_500_001,)])
def test_tiled_and_prefetched_rows_are_accurate(ops, shape):
    for name in ("bias_gelu", "rms_norm", "rotary_embedding"):
        inputs = make_inputs(name, shape, torch.float32)
        assert_fused_step_is_accurate(ops, getattr(ops, name), inputs)
    scalar = [torch.randn(s, requires_grad=True) for s in (shape, ())]
    assert_fused_step_is_accurate(ops, ops.bias_gelu, scalar)


def test_large_output_is_recycled_only_after_its_views_are_freed(ops):
    x = torch.randn(1_234_567)
    first = ops.softcap(x)
    address, view, expected = first.data_ptr(), first[5:], first[5:].clone()
    del first
    second = ops.softcap(-x)
    assert torch.equal(view, expected)
    del view
    third = ops.softcap(x)
    assert third.data_ptr() == address and torch.equal(third[5:], expected)
    assert torch.equal(second.resize_(2_000_000)[5 : len(x)], ops.softcap(-x)[5:])
    assert torch.equal(third.share_memory_()[5:], expected)


def test_long_sums_stay_accurate(ops):
    x, weight = torch.full((300_000, 4), 0.1), torch.ones(4, requires_grad=True)
    with expect_kernels(ops):
        ops.rms_norm(x, weight, 0.0).backward(x)
        normalized = ops.rms_norm(x.view(1, -1), None, 0.0)
    assert_close(weight.grad, torch.full((4,), 30_000.0), rtol=1e-6, atol=0)
    assert_close(normalized.unique(), torch.ones(1), rtol=3e-6, atol=0)


def test_results_repeat_exactly_on_several_threads(ops):
    inputs, thread_count = (
        make_inputs("layer_norm", (301, 515), torch.float32),
        torch.get_num_threads(),
    )
    torch.set_num_threads(3)
    try:
        assert_close(
            run_fused_step(ops, ops.layer_norm, inputs),
            run_fused_step(ops, ops.layer_norm, inputs),
            rtol=0,
            atol=0,
        )
        assert_fused_step_is_accurate(ops, ops.layer_norm, inputs)
        assert_fused_step_is_accurate(
            ops, ops.bias_gelu, make_inputs("bias_gelu", (33, 2051), torch.float32)
        )
    finally:
        torch.set_num_threads(thread_count)


def test_matmul_runs_between_fused_regions(ops, output_directory):
    inputs = [
        torch.randn(s, dtype=torch.float64, requires_grad=True)
        for s in ((5, 9), (9, 3), (3,))
    ]
    assert_fused_step_is_accurate(ops, ops.dense, inputs)
    op_names = record_aten_calls(lambda: run_fused_step(ops, ops.dense, inputs))
    assert "aten::matmul" in op_names and not {"aten::tanh", "aten::silu"} & op_names
    assert "around matmul" in read_fusion_summary(output_directory, "dense")["forward"]


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_reduction_is_not_deferred_past_varying_factor(ops, dim):
    for frozen_index in range(3):
        inputs = [torch.randn(s, dtype=torch.float64) for s in ((3, 4, 5), (5,))]
        for index, tensor in enumerate(inputs):
            tensor.requires_grad_(index != frozen_index)
        assert_fused_step_is_accurate(
            ops, lambda x, w: ops.standardized(x, w, dim), inputs
        )


def test_unsupported_inputs_fall_back_to_the_composite(ops):
    x = torch.randn(2, 5, requires_grad=True)
    for weight in (torch.randn(5, dtype=torch.float64), torch.arange(5).short()):
        assert_fallback_matches_composite(ops, ops.rms_norm, [x, weight])
    for weight in (torch.arange(5), torch.randn(3, 1, 1)):
        assert_fused_step_is_accurate(ops, ops.rms_norm, [x, weight])
    column = [torch.randn(2, 1, requires_grad=True), torch.randn(5, requires_grad=True)]
    assert_fallback_matches_composite(ops, ops.rms_norm, column)
    ignored = ops.cross_entropy(x, torch.tensor([2**40, 2**40 + 1]), 2**40)
    assert ignored[0] == 0 and ignored[1].isnan()
    with pytest.raises(RuntimeError, match="must match"):
        ops.swiglu(x, torch.ones(4))


@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "cross_entropy"])
def test_higher_orders_and_forward_mode_pass_gradcheck(ops, name):
    inputs = make_inputs(name, (2, 3), torch.float64)
    assert torch.autograd.gradcheck(
        getattr(ops, name), inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(
        getattr(ops, name), inputs, check_fwd_over_rev=True
    )
