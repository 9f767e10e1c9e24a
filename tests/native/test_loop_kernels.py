"""Loop kernels against eager PyTorch."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from benchmarks.support.packages import make_package
from gradsmith.codegen.spec.source_files import LIBRARY_DIRECTORY
from tests.native import loop_formulas
from tests.native.kernel_counters import count_kernels
from tests.support.backends import needs_compiler

pytestmark = needs_compiler

FORMULAS = loop_formulas.FORMULAS
INPUT_DIMS = {
    "linear_recurrence": ["blw", "blw", "bw"],
    "selective_scan": ["bwl", "bwl", "wn", "bnl", "bnl", "w"],
    **{name: formula.input_dims for name, formula in FORMULAS.items()},
}
OP_NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] if name in FORMULAS else [])
    for name in INPUT_DIMS
]
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 1e-3,
    torch.bfloat16: 8e-3,
}


@pytest.fixture(scope="module")
def built_in_ops(tmp_path_factory):
    specs = (LIBRARY_DIRECTORY / "fused" / "recurrences.yaml").read_text()
    return make_package(
        tmp_path_factory.mktemp("loops"), "recurrence_ops", specs, "cpp"
    )


@pytest.fixture(scope="module")
def formula_ops(tmp_path_factory):
    specs = "\n".join(formula.spec for formula in FORMULAS.values())
    return make_package(tmp_path_factory.mktemp("loops"), "loop_ops", specs, "cpp")


@pytest.fixture
def ops(request):
    """The package with the op that the test's parameter `name` selects."""
    name = getattr(request.node, "callspec", None) and request.node.callspec.params.get(
        "name"
    )
    return request.getfixturevalue(
        "formula_ops" if name in FORMULAS else "built_in_ops"
    )


@pytest.fixture
def restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


def make_inputs(name, dtype=torch.float64, **sizes):
    """Return inputs for which the states stay bounded."""
    torch.manual_seed(0)
    sizes = {"b": 2, "l": 5, "w": 3, "n": 4, "1": 1} | sizes
    inputs = [torch.rand([sizes[dim] for dim in dims]) for dims in INPUT_DIMS[name]]
    if name == "selective_scan":
        inputs[2] = -inputs[2] - 0.1
    elif name in FORMULAS:
        inputs = [2 * tensor - 1 for tensor in inputs]
    return [tensor.to(dtype).requires_grad_() for tensor in inputs]


def compute_results(function, inputs, output_indices=None):
    """Return the outputs and the gradients, for fixed gradients of some outputs."""
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    used_outputs = [outputs[i] for i in output_indices or range(len(outputs))]
    generator = torch.Generator().manual_seed(1)
    cotangents = [
        torch.randint(-4, 5, output.shape, generator=generator).to(output.dtype) / 4
        for output in used_outputs
    ]
    leaves = [
        tensor for tensor in inputs if tensor is not None and tensor.requires_grad
    ]
    pairs = [
        p for p in zip(used_outputs, cotangents, strict=True) if p[0].requires_grad
    ]
    if not pairs:
        return [*outputs, *map(torch.zeros_like, leaves)]
    roots, cotangents = zip(*pairs, strict=True)
    grads = torch.autograd.grad(roots, leaves, cotangents, materialize_grads=True)
    return [*outputs, *grads]


def check_against_eager(ops, name, inputs, output_indices=None, is_fused=True):
    with count_kernels(ops) as counts:
        actual = compute_results(getattr(ops, name), inputs, output_indices)
    assert counts.is_fused == is_fused and counts.errors == 0, counts
    wide_inputs = [
        None if x is None else x.detach().double().requires_grad_(x.requires_grad)
        for x in inputs
    ]
    expected = compute_results(
        getattr(loop_formulas, name), wide_inputs, output_indices
    )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.dtype == inputs[0].dtype
        tolerance = TOLERANCES[actual_tensor.dtype]
        scale = expected_tensor.abs().max().item() if expected_tensor.numel() else 0
        assert_close(
            actual_tensor.double(), expected_tensor, rtol=0, atol=tolerance * scale
        )
    return counts


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", OP_NAMES)
def test_matches_eager_in_each_dtype(ops, name, dtype):
    for sizes in ({"l": 2}, {"l": 37, "w": 64, "n": 16}, {"l": 70, "w": 131, "n": 65}):
        check_against_eager(ops, name, make_inputs(name, dtype, **sizes))


def test_runs_one_kernel_in_each_direction(ops):
    for name, input_count in (("linear_recurrence", 2), ("selective_scan", 5)):
        inputs = make_inputs(name)[:input_count]
        assert check_against_eager(ops, name, inputs, [0]).launches == 2


@pytest.mark.parametrize("length", [0, 1])
@pytest.mark.parametrize("name", ["linear_recurrence", "selective_scan"])
def test_accepts_short_sequences(ops, name, length):
    check_against_eager(ops, name, make_inputs(name, l=length), is_fused=length > 0)


def draw_strided_copy(rng, tensor):
    """Return an equal tensor with permuted and padded strides."""
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    step = rng.choice([1, 1, 2])
    storage = torch.full([tensor.shape[d] * step for d in order], math.nan).to(tensor)
    view = storage[(slice(None, None, step),) * tensor.ndim]
    return view.permute([order.index(d) for d in range(tensor.ndim)]).copy_(tensor)


@pytest.mark.usefixtures("restore_thread_count")
@pytest.mark.parametrize("name", OP_NAMES)
def test_matches_eager_on_drawn_inputs(ops, name):
    rng = random.Random(name)
    for _ in range(25):
        torch.set_num_threads(rng.choice([1, 3]))
        inputs = make_inputs(
            name,
            rng.choice([torch.float32, torch.float64]),
            b=rng.choice([1, 2, 5]),
            l=rng.choice([2, 3, 32, 33]),
            w=rng.choice([1, 3, 16, 200]),
            n=rng.choice([1, 5, 16]),
        )
        inputs = [draw_strided_copy(rng, tensor.detach()) for tensor in inputs]
        for tensor in rng.sample(inputs, rng.randint(1, len(inputs))):
            tensor.requires_grad_()
        has_last_state = name not in FORMULAS or FORMULAS[name].output_count == 2
        output_indices = rng.choice([[0], [1], [0, 1]]) if has_last_state else None
        check_against_eager(ops, name, inputs, output_indices)


@pytest.mark.usefixtures("restore_thread_count")
@pytest.mark.parametrize("thread_count", [1, 4])
@pytest.mark.parametrize("decay_shape", [(1, 40, 300), (6, 40, 1), (1, 40, 1)])
def test_sums_gradients_of_broadcast_inputs(ops, decay_shape, thread_count):
    torch.set_num_threads(thread_count)
    _, update, _ = make_inputs("linear_recurrence", b=6, l=40, w=300)
    decay, initial_state = (
        torch.rand(shape, dtype=torch.float64, requires_grad=True)
        for shape in (decay_shape, (300,))
    )
    inputs = [decay, update, initial_state]
    check_against_eager(ops, "linear_recurrence", inputs)
    first, second = (compute_results(ops.linear_recurrence, inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("linear_recurrence", {"b": 1, "l": 601, "w": 1100}),
        ("selective_scan", {"b": 1, "l": 150, "w": 2, "n": 4096}),
    ],
)
def test_recomputes_a_long_history_from_checkpoints(ops, name, sizes):
    check_against_eager(ops, name, make_inputs(name, **sizes))


def test_selective_scan_allocates_no_tensor_of_all_states(ops):
    inputs = make_inputs("selective_scan", torch.float32, l=64, w=32, n=16)
    with torch.profiler.profile(profile_memory=True) as profile:
        compute_results(ops.selective_scan, inputs)
    largest_allocation = max(event.self_cpu_memory_usage for event in profile.events())
    assert inputs[0].nbytes <= largest_allocation < inputs[0].nbytes * 16


@pytest.mark.slow
def test_absent_gradient_is_not_multiplied_by_infinity(formula_ops):
    x = torch.tensor([[1.0], [2.0], [0.0]], requires_grad=True)
    actual = compute_results(formula_ops.delay_root, [x])
    assert_close(actual, compute_results(loop_formulas.delay_root, [x]))
    assert actual[1].isfinite().all()


def test_rejects_sequences_of_different_lengths(ops):
    decay, update, _ = make_inputs("linear_recurrence")
    with pytest.raises(Exception, match="must have the same length"):
        ops.linear_recurrence(decay[:, 1:], update)
