"""Built ops against the text of their formula, run by eager PyTorch."""

import functools
import itertools
import os
import random

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from benchmarks.support.packages import import_package, write_package
from gradsmith.native.build import build_library
from tests.native import formulas
from tests.native.kernel_counters import count_kernels
from tests.support.backends import needs_compiler

pytestmark = [
    needs_compiler,
    pytest.mark.filterwarnings("ignore:.*degrees of freedom"),
]

#: `make test-kernels` raises this.
DRAWN_COUNT = int(os.environ.get("GRADSMITH_DRAWN_FORMULAS", "6"))
CASE_COUNT = 80
OPS_PER_SOURCE = 50
DRAWN_FORMULAS = {
    f"drawn{seed}": formulas.draw_formula(random.Random(seed))
    for seed in range(DRAWN_COUNT)
}
EXAMPLE_FORMULAS = {
    "total_as_factor": "out = a * sum(b)",
    "batch_mean_as_term": "out = a - mean(b, [0], keepdim=True)",
    "batch_mean_as_gate": "out = a * sigmoid(mean(b, [0], keepdim=True))",
    "batch_variance_as_divisor": "out = a * (tanh(b) / (1 + var(a, [0], correction=0, keepdim=True)))",
    "row_sum_as_factor": "out = a * tanh(sum(b, [-1], True))",
    "mean_of_empty_rows": "out = mean(a + tanh(b), [-1], True) * gain",
    "count_of_one_column": "out = a * sum(mean(b, [-1], True) > 0, [-1], True)",
    "slice_in_wider_sum": "out = sum(tanh(a[..., :1]) + b, [-1], True)",
    "slice_of_broadcast": "out = sum(tanh(a[..., :1]) * full(b.shape, 2.0, dtype=a.dtype), [-1], True)",
    "matrix_norm": "out = c * a * rsqrt(mean(a * a + tanh(b) ** 2, [-2, -1], True) + 1)",
    "matrix_total": "out = sum(tanh(a) * b, [-2, -1]) * gain",
    "positive_dim": "out = softmax(a * b, 1) * sum(c, [1], True)",
    "gather_at_maximum": "out = gather(a * b, -1, argmax(a * b, -1, True)) * min(c, -1, True)[0]",
    "concatenated_empty": "out = tanh(cat([a, b], -1) * gain) * cat([c, c], -1)",
}
FORMULAS = EXAMPLE_FORMULAS | DRAWN_FORMULAS
OPS_WITH_WRITTEN_RULES = """
- op: clip_gradient
  args: (Tensor x)
  composite: out = x * 2
  backward: clip_gradient_grad

- backward_op: clip_gradient_grad
  surrogate: true
  composite: x_grad = clamp(out_grad, -0.5, 0.5) * 2 + 1

- op: clipped_factor
  args: (Tensor a, Tensor b)
  composite: out = a * clip_gradient(b)
"""


def merge_sources(package_directory):
    """Compile many ops in one source file, outside cpp/ops/ and so without optimization.

    Parsing the headers and optimizing take most of the time of a build.
    """
    sources = sorted((package_directory / "cpp/ops").glob("*.cpp"))
    for index, batch in enumerate(
        itertools.batched(sources, OPS_PER_SOURCE, strict=False)
    ):
        with open(package_directory / f"cpp/merged{index}.cpp", "w") as merged:
            for source in batch:
                text = source.read_text().replace('#include "', '#include "ops/')
                merged.write(
                    text.replace("namespace {", f"namespace {source.stem}_ {{")
                )
                source.unlink()


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    specs = "".join(itertools.starmap(formulas.format_spec, FORMULAS.items()))
    package_directory = write_package(
        tmp_path_factory.mktemp("drawn"), "drawn_ops", specs + OPS_WITH_WRITTEN_RULES
    )
    merge_sources(package_directory)
    build_library(package_directory)
    return import_package(package_directory)


class DegenerateShapeDetector(TorchFunctionMode):
    """Detects a 0-d or empty tensor, on which fused code may throw in place of declining."""

    is_degenerate = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for value in (*args, result):
            if isinstance(value, torch.Tensor):
                self.is_degenerate |= value.dim() == 0 or value.numel() == 0
        return result


def compute_gradients(outputs, inputs, cotangents):
    """`cotangents` maps the indices of the outputs that are used to their gradients."""
    return torch.autograd.grad(
        [outputs[index] for index in cotangents],
        [tensor for tensor in inputs if tensor.requires_grad],
        list(cotangents.values()),
        materialize_grads=True,
    )


def draw_cases(formula, generator):
    """Yield the inputs that eager PyTorch accepts, its outputs, and `is_degenerate`."""
    while True:
        inputs = formulas.draw_inputs(generator)
        try:
            with DegenerateShapeDetector() as detector:
                outputs = formulas.run_eager(formula, *inputs)
        except (RuntimeError, IndexError):
            continue
        is_degenerate = any(x.dim() == 0 or x.numel() == 0 for x in inputs)
        yield inputs, outputs, is_degenerate or detector.is_degenerate


def compare_with_eager(ops, name, inputs, expected, generator):
    """Return the kernel counts of the forward and of the backward."""
    with count_kernels(ops) as forward_counts:
        actual = getattr(ops, name)(*inputs)
    actual = actual if isinstance(actual, tuple) else (actual,)
    assert_close(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
    indices = [index for index, output in enumerate(expected) if output.requires_grad]
    if not indices:
        return {"forward": forward_counts}
    cotangents = {
        index: formulas.draw_tensor(generator, expected[index].shape, 0)
        for index in generator.sample(indices, generator.randint(1, len(indices)))
    }
    with count_kernels(ops) as backward_counts:
        gradients = compute_gradients(actual, inputs, cotangents)
    expected_gradients = compute_gradients(expected, inputs, cotangents)
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        # The mean of an empty tensor is NaN. Unlike ours, PyTorch's rules spread it as 0 * NaN.
        gradient = gradient.where(~expected_gradient.isnan(), torch.nan)
        assert_close(gradient, expected_gradient, rtol=1e-9, atol=1e-9, equal_nan=True)
    return {"forward": forward_counts, "backward": backward_counts}


@functools.cache
def check_formula(ops, name):
    """Compare an op on drawn inputs. Return the passes that ran fused for some of them."""
    generator, fused_passes = random.Random(name), set()
    torch.manual_seed(0)
    cases = draw_cases(FORMULAS[name], generator)
    for inputs, expected, is_degenerate in itertools.islice(cases, CASE_COUNT):
        try:
            counts = compare_with_eager(ops, name, inputs, expected, generator)
            if not is_degenerate:
                assert counts["forward"].errors == 0
                # With fewer gradients, fewer inputs are saved. A fused backward throws if
                # it computes a shape or a dtype from an input that was not saved.
                if all(tensor.requires_grad for tensor in inputs):
                    assert counts["backward"].errors == 0
        except Exception as error:
            shapes = [(tuple(x.shape), x.requires_grad) for x in inputs]
            error.add_note(f"{FORMULAS[name]}\n(shape, requires_grad): {shapes}")
            raise
        fused_passes.update(key for key in counts if counts[key].is_fused)
    return fused_passes


@pytest.mark.parametrize("name", EXAMPLE_FORMULAS)
def test_example_formula_matches_eager_pytorch(ops, name):
    assert check_formula(ops, name) == {"forward", "backward"}


@pytest.mark.parametrize("name", DRAWN_FORMULAS)
def test_drawn_formula_matches_eager_pytorch(ops, name):
    check_formula(ops, name)


@pytest.mark.parametrize("pass_name", ["forward", "backward"])
def test_most_drawn_formulas_run_fused(ops, pass_name):
    """The others always fall back, for example because they reduce a 0-d tensor."""
    fused_count = sum(pass_name in check_formula(ops, name) for name in DRAWN_FORMULAS)
    print(f"{fused_count} of {DRAWN_COUNT} drawn formulas ran a fused {pass_name}")
    assert fused_count >= 0.75 * DRAWN_COUNT


def test_cat_skips_an_empty_vector_beside_a_matrix(ops):
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((0,), (3, 4), (5, 1, 2))
    ]
    expected = formulas.run_eager(FORMULAS["concatenated_empty"], *inputs)
    compare_with_eager(ops, "concatenated_empty", inputs, expected, random.Random(0))


def test_cat_rejects_operands_with_different_rows(ops):
    with pytest.raises(RuntimeError, match="must match"):
        ops.concatenated_empty(torch.ones(1, 3), torch.ones(2, 3), torch.ones(3))


def test_sum_is_not_deferred_past_a_nonlinear_rule(ops):
    a, b = torch.linspace(-1, 2, 12).view(4, 3), torch.ones(3, requires_grad=True)
    with count_kernels(ops) as counts:
        ops.clipped_factor(a, b).sum().backward()
    assert counts.is_fused
    assert_close(b.grad, a.sum(0).clamp(-0.5, 0.5) * 2 + 1)
