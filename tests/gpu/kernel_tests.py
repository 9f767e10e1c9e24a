"""Triton kernels against eager PyTorch.

test_interpreter.py runs these tests in a process with `TRITON_INTERPRET=1`, and
tests/cuda/test_triton_kernels.py runs them on a GPU.
"""

import importlib
import math
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.support.packages import write_package
from gradsmith.codegen.kernel.ir import Category, Opcode
from gradsmith.eager import Controller
from gradsmith.errors import GradsmithError
from gradsmith.gpu.selection import read_checked_kernels
from gradsmith.verify.triton_check import enable_checked_kernels
from tests.gpu.built_in_cases import CASES, make_arguments
from tests.gpu.support import (
    DEVICE,
    IS_INTERPRETED,
    compare_with_eager,
    count_kernels,
    is_fused,
    make_triton_package,
)
from tests.native import loop_formulas
from tests.support.specs import SQUARE

BUILT_IN_SPECS = Path(__file__).parents[2] / "opspecs/fused"
BINARY_FUNCTIONS = ("maximum", "minimum", "pow", "atan2")
UNARY_FUNCTIONS = [
    *("neg", "abs", "sign", "relu", "floor", "ceil", "round", "trunc"),
    *(
        opcode.value
        for opcode in Opcode
        if opcode.category is Category.TRANSCENDENTAL and opcode not in BINARY_FUNCTIONS
    ),
]
FUNCTION_CALLS = [
    *(f"{name}(x)" for name in UNARY_FUNCTIONS),
    *(f"{name}(x, y)" for name in BINARY_FUNCTIONS),
]
GATED_RECURRENCE = """\
h = initial
states = []
for t in range(x.shape[1]):
    h = torch.tanh(gate[:, t] * h + x[:, t])
    states.append(h)
out = torch.stack(states, 1)"""
STATE_SPACE = """\
h = torch.zeros(x.shape[0], x.shape[2], decay.shape[1], dtype=x.dtype, device=x.device)
ys = []
for t in range(x.shape[1]):
    h = torch.sigmoid(decay) * h + x[:, t, :, None] * b[:, t, None, :]
    ys.append((h * c[:, t, None, :]).sum(-1))
out = torch.stack(ys, 1)"""
SPECS = f"""
- op: apply_functions
  args: (Tensor x, Tensor y)
  output: {", ".join(f"Tensor(out{i})" for i in range(len(FUNCTION_CALLS)))}
  non_differentiable: x, y
  composite: |
    {"; ".join(f"out{i} = {call}" for i, call in enumerate(FUNCTION_CALLS))}

- op: affine
  args: (Tensor x, Tensor scale, Tensor shift)
  composite: out = tanh(x * scale + shift)

- op: row_range
  args: (Tensor x)
  composite: out = amax(x, [-1], True) - amin(x, [-1], True)

- op: select_equal
  args: (Tensor x, Tensor a, Tensor b)
  non_differentiable: a, b
  composite: out = where(a == b, x, 0)

- op: gated_recurrence
  args: (Tensor x, Tensor gate, Tensor initial)
  composite: |
{textwrap.indent(GATED_RECURRENCE, "    ")}

- op: state_space
  args: (Tensor x, Tensor decay, Tensor b, Tensor c)
  composite: |
{textwrap.indent(STATE_SPACE, "    ")}

- op: scale_columns
  args: (Tensor x)
  output: Tensor(out), Tensor(scales)
  composite: |
    y = tanh(x) + 1
    scales = torch.ones(x.shape[-1], device=y.device)
    out = y * 2 + x

- op: triton
  args: (Tensor x, double gain)
  composite: out = x / gain
"""


@pytest.fixture(scope="module")
def built_in_ops(tmp_path_factory):
    if IS_INTERPRETED:
        return importlib.import_module("gradsmith.ops")
    # On a GPU, a copy enables the kernels without a change to the user's cache.
    specs = "\n".join(map(Path.read_text, sorted(BUILT_IN_SPECS.glob("*.yaml"))))
    return make_triton_package(tmp_path_factory.mktemp("built_in"), "built_ins", specs)


@pytest.fixture(scope="module")
def triton_ops(tmp_path_factory):
    return make_triton_package(tmp_path_factory.mktemp("triton"), "triton_ops", SPECS)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def make_leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def check_built_in(ops, name, shape, dtype):
    arguments = make_arguments(name, shape, dtype, DEVICE)
    counts = compare_with_eager(getattr(ops, name), CASES[name][0], arguments)
    assert all(map(is_fused, counts))
    return counts


@pytest.mark.parametrize("name", CASES)
def test_built_in_op_takes_one_launch_forward_and_two_backward(built_in_ops, name):
    for _ in range(3):  # Later calls repeat a cached launch.
        forward, backward = check_built_in(
            built_in_ops, name, (2, 3, 100), torch.bfloat16
        )
        assert forward.launches == 1 and backward.launches <= 2


@pytest.mark.parametrize("name", ["layer_norm", "scaled_masked_softmax"])
def test_rows_wider_than_a_block(built_in_ops, name):
    check_built_in(built_in_ops, name, (3, 8300), torch.float64)


@pytest.mark.parametrize(
    ("scale_shape", "shift_shape"),
    [
        ((3, 1, 70), (70,)),
        ((3, 1, 70), (1, 5, 70)),
        ((3, 5, 1), ()),
        ((5, 1), (3, 5, 70)),
    ],
)
def test_gradients_are_summed_to_any_broadcast_shape(
    triton_ops, scale_shape, shift_shape
):
    x = make_leaf(70, 5, 6).detach().permute(2, 1, 0)[::2].requires_grad_()
    arguments = [x, make_leaf(*scale_shape), make_leaf(*shift_shape)]
    counts = compare_with_eager(
        triton_ops.affine, lambda x, a, b: (x * a + b).tanh(), arguments
    )
    assert all(map(is_fused, counts))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementary_functions_match_eager(triton_ops, dtype):
    magnitudes = [0, 1e-30, 1e-5, 0.3, 0.5, 0.99, 1, 1.5, 2, 2.5, 3, 7.7, 20, math.inf]
    values = [math.nan, *magnitudes, *(-float(value) for value in magnitudes)]
    grid = torch.tensor(values, dtype=dtype, device=DEVICE)
    x, y = torch.cartesian_prod(grid, grid).unbind(1)
    with count_kernels() as counts:
        outputs = triton_ops.apply_functions(x, y)
    assert is_fused(counts)
    variables = {**vars(torch), "x": x.double(), "y": y.double()}
    for call, output in zip(FUNCTION_CALLS, outputs, strict=True):
        torch.testing.assert_close(
            output,
            eval(call, variables).to(dtype),
            rtol=4e-6 if dtype == torch.float32 else 1e-11,
            atol=torch.finfo(dtype).tiny,
            equal_nan=True,
            msg=lambda message, call=call: f"{call}: {message}",
        )


@pytest.mark.parametrize(
    ("name", "formula", "shapes"),
    [
        (
            "gated_recurrence",
            GATED_RECURRENCE,
            {"x": (2, 5, 130), "gate": (2, 5, 130), "initial": (2, 130)},
        ),
        (
            "gated_recurrence",
            GATED_RECURRENCE,
            {"x": (3, 4, 6), "gate": (1, 4, 1), "initial": (6,)},
        ),
        (
            "state_space",
            STATE_SPACE,
            {"x": (2, 4, 70), "decay": (70, 3), "b": (2, 4, 3), "c": (2, 4, 3)},
        ),
    ],
    ids=["dense", "broadcast", "reduction"],
)
def test_loop_runs_as_a_kernel(triton_ops, name, formula, shapes):
    def run_formula(*arguments):
        variables = dict(zip(shapes, arguments, strict=True), torch=torch)
        exec(formula, variables)
        return variables["out"]

    arguments = [make_leaf(*shape) for shape in shapes.values()]
    forward, backward = compare_with_eager(
        getattr(triton_ops, name), run_formula, arguments
    )
    assert is_fused(forward) and forward.launches <= 2
    assert is_fused(backward)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("linear_recurrence", [(2, 4, 6), (2, 4, 6), (2, 6)]),
        ("selective_scan", [(2, 3, 4), (2, 3, 4), (3, 5), (2, 5, 4), (2, 5, 4), (3,)]),
    ],
)
@pytest.mark.parametrize("has_last_argument", [False, True])
def test_built_in_loop_runs_as_a_kernel(built_in_ops, name, shapes, has_last_argument):
    arguments = [
        make_leaf(*shape) for shape in shapes[: len(shapes) - 1 + has_last_argument]
    ]
    op, reference = getattr(built_in_ops, name), getattr(loop_formulas, name)
    assert all(map(is_fused, compare_with_eager(op, reference, arguments)))


def test_linear_cross_entropy_fuses_between_its_products(built_in_ops):
    def compute_loss(x, weight, target, bias, *_):
        return F.cross_entropy(F.linear(x, weight, bias), target, reduction="none")

    target = torch.tensor([3, -100, 0, 6, 2], device=DEVICE)
    arguments = make_leaf(5, 4), make_leaf(7, 4), target, make_leaf(7), -100, 2
    counts = compare_with_eager(
        built_in_ops.linear_cross_entropy, compute_loss, arguments
    )
    assert all(map(is_fused, counts))
    loss = built_in_ops.linear_cross_entropy(*arguments).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    # The three gradients share one pass over the three chunks.
    assert [event.name for event in profile.events()].count("aten::_softmax") == 3


def test_factory_follows_the_device_of_a_fused_value(triton_ops):
    x = make_leaf(2, 5)
    with count_kernels() as counts:
        out, scales = triton_ops.scale_columns(x)
    assert is_fused(counts) and scales.device == out.device == x.device
    source = Path(triton_ops.__file__).with_name("triton") / "scale_columns.py"
    assert "cpu" not in source.read_text()


def test_extrema_propagate_nan(triton_ops):
    rows = [[1, math.nan, 2], [-1, -math.nan, -3], [-2, -1, -5], [0, math.inf, 1]]
    x = torch.tensor(rows, device=DEVICE)
    counts, _ = compare_with_eager(
        triton_ops.row_range, lambda x: x.amax(-1, True) - x.amin(-1, True), [x]
    )
    assert is_fused(counts)


def test_large_integers_compare_exactly(triton_ops):
    a = torch.tensor([2**40, 2**40 + 1], device=DEVICE)
    with count_kernels() as counts:
        out = triton_ops.select_equal(torch.ones(2, device=DEVICE), a, a[:1].clone())
    assert is_fused(counts) and out.tolist() == [1, 0]


def test_cached_launch_depends_on_attributes(triton_ops):
    x = torch.ones(3, device=DEVICE)
    results = [triton_ops.triton(x, gain)[0].item() for gain in (2.0, 4.0, 2.0, 0.0)]
    assert results == [0.5, 0.25, 0.5, math.inf]


def test_cached_launch_distinguishes_arguments_that_once_aliased(built_in_ops):
    gate, up = make_leaf(7, 9), make_leaf(7, 9)
    for arguments in ([gate.detach()] * 2, [gate, up]):
        compare_with_eager(built_in_ops.swiglu, CASES["swiglu"][0], arguments)


def test_repeated_call_keeps_the_behaviour_of_the_first(built_in_ops):
    weight = make_leaf(8)
    for _ in range(3):
        x = make_leaf(4, 8) * 1
        out = built_in_ops.rms_norm(x, weight)
        assert out.grad_fn.name() == "RmsNormNodeBackward"
        expected = CASES["rms_norm"][0](x, weight)
        for options in ({"create_graph": True}, {"retain_graph": True}):
            torch.testing.assert_close(
                torch.autograd.grad(out.sum(), (x, weight), **options),
                torch.autograd.grad(expected.sum(), (x, weight), **options),
            )
        with torch.no_grad():
            assert not built_in_ops.rms_norm(x, weight).requires_grad
            x += 1
        with pytest.raises(GradsmithError, match="`x` of \\w+::rms_norm"):
            out.sum().backward()


def test_checkpoint_recomputes_repeated_calls(built_in_ops):
    x, weight = make_leaf(5, 8), make_leaf(8)
    for _ in range(2):
        counts = compare_with_eager(
            lambda *tensors: checkpoint(
                built_in_ops.rms_norm, *tensors, use_reentrant=False
            ),
            CASES["rms_norm"][0],
            [x, weight],
        )
        assert all(map(is_fused, counts))


def test_unsupported_arguments_run_the_composite(built_in_ops):
    for arguments in (
        [make_leaf(0, 4), make_leaf(4)],
        [make_leaf(3, 4), make_leaf(4, dtype=torch.float64)],
    ):
        with count_kernels() as counts:
            out = built_in_ops.rms_norm(*arguments)
        assert counts.launches == 0 and out.shape == arguments[0].shape


def test_controller_and_higher_orders_run_the_composite(built_in_ops):
    x, weight = make_leaf(2, 3, dtype=torch.float64), make_leaf(3, dtype=torch.float64)
    with count_kernels() as counts, Controller.composite():
        built_in_ops.rms_norm(x, weight).sum().backward()
    assert counts.launches == 0
    out = built_in_ops.rms_norm(x, weight).sum()
    with count_kernels() as counts:
        (gradient,) = torch.autograd.grad(out, x, create_graph=True)
    assert counts.launches == 0 and gradient.requires_grad


def test_batched_cotangents_run_the_composite(triton_ops):
    x, cotangents = make_leaf(3), torch.eye(3, device=DEVICE)
    (jacobian,) = torch.autograd.grad(
        triton_ops.triton(x, 2.0), x, cotangents, is_grads_batched=True
    )
    torch.testing.assert_close(jacobian, cotangents / 2)


@pytest.mark.parametrize("is_corrupted", [False, True])
def test_build_enables_only_kernels_that_match(tmp_path, is_corrupted):
    path = write_package(tmp_path, f"checked_ops_{int(is_corrupted)}", SQUARE)
    module = path / "triton/square.py"
    if is_corrupted:
        module.write_text(module.read_text().replace("x * x", "x + x"))
    (check,) = enable_checked_kernels(path, DEVICE)
    assert ("differs" in check.format_summary()) == is_corrupted
    expected = (
        [] if is_corrupted else ["square_forward_kernel", "square_backward_kernel"]
    )
    assert read_checked_kernels(path) == {check.operator: expected}
