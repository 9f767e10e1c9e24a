"""Runs generated Triton kernels: in the interpreter if it is enabled, else on the GPU."""

import contextlib
import dataclasses
import functools
import operator
import re

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.support.packages import import_package, write_package
from gradsmith.codegen.driver.output_directory import read_op_metadata
from gradsmith.gpu import selection
from gradsmith.gpu.counters import KernelCounters, kernel_counters

IS_INTERPRETED = selection.is_interpreter_requested()
DEVICE = "cpu" if IS_INTERPRETED else "cuda"


def make_triton_package(output_directory, name, specs):
    return import_with_triton(write_package(output_directory, name, specs))


def import_with_triton(path, backend="triton"):
    """Import a package, with its Triton kernels enabled without a check."""
    source = "".join(module.read_text() for module in path.glob("triton/*.py"))
    names = re.findall(r"def (\w+_kernel)\(", source)
    operators = [op["operator"] for op in read_op_metadata(path)["ops"]]
    selection.write_checked_kernels(path, dict.fromkeys(operators, names))
    package = import_package(path)
    assert package.backend == backend
    return package


@contextlib.contextmanager
def count_kernels():
    """Yield counters that cover the `with` block once it has ended."""
    counts, before = KernelCounters(), dataclasses.astuple(kernel_counters)
    yield counts
    counts.launches, counts.declines, counts.errors = map(
        operator.sub, dataclasses.astuple(kernel_counters), before
    )


def is_fused(counts):
    return counts.launches > 0 and counts.declines == counts.errors == 0


def widen_to_float64(value):
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value
    return value.detach().double().requires_grad_(value.requires_grad)


def assert_matches(actual, expected):
    """Compare with a float64 result, within the rounding error of `actual.dtype`."""
    epsilon = torch.finfo(actual.dtype).eps
    # The interpreter truncates to bfloat16, so half types may be off by one unit.
    rtol = {torch.float64: 1e-9, torch.float32: 2e-5}.get(actual.dtype, epsilon)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    atol = 1e-9 if actual.dtype == torch.float64 else 2e-5 * max(scale, 1e-2)
    assert_close(actual.double(), expected, rtol=rtol, atol=atol, equal_nan=True)


def compare_with_eager(op, reference, arguments):
    """Compare outputs and gradients. Return the counts of the forward and the backward."""
    wide_arguments = tree_map(widen_to_float64, arguments)
    with count_kernels() as forward_counts:
        outputs = op(*arguments)
    outputs, expected = tree_leaves(outputs), tree_leaves(reference(*wide_arguments))
    for output, expected_output in zip(outputs, expected, strict=True):
        if output.is_floating_point():
            assert_matches(output, expected_output)
        else:
            assert_close(output, expected_output)
    indices = [index for index, output in enumerate(expected) if output.requires_grad]
    if not indices:
        return forward_counts, None
    cotangents = [torch.randn_like(outputs[index]) for index in indices]
    compute_gradients = functools.partial(_compute_gradients, indices)
    with count_kernels() as backward_counts:
        gradients = compute_gradients(outputs, arguments, cotangents)
    expected_gradients = compute_gradients(
        expected, wide_arguments, list(map(widen_to_float64, cotangents))
    )
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        # PyTorch's rules spread 0 * NaN, where ours skip the product.
        is_nan = expected_gradient.isnan()
        assert_matches(gradient.masked_fill(is_nan, torch.nan), expected_gradient)
    return forward_counts, backward_counts


def _compute_gradients(indices, outputs, arguments, cotangents):
    return torch.autograd.grad(
        [outputs[index] for index in indices],
        [
            value
            for value in tree_leaves(arguments)
            if getattr(value, "requires_grad", False)
        ],
        cotangents,
        materialize_grads=True,
    )
