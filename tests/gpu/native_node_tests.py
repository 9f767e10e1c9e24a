"""Launches from the C++ node: on a GPU, or in the interpreter through a mock driver."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.support.packages import write_package
from gradsmith.eager import Controller
from gradsmith.eager.native_launch import try_connect_node
from gradsmith.eager.registration import get_operator
from gradsmith.eager.triton_kernels import find_triton_kernels
from gradsmith.gpu.executors import InterpreterExecutor
from gradsmith.native.build import build_library
from gradsmith.native.library import load_library
from tests.gpu.mock_driver import MockDriver
from tests.gpu.support import (
    DEVICE,
    IS_INTERPRETED,
    compare_with_eager,
    count_kernels,
    import_with_triton,
)
from tests.native import kernel_counters
from tests.support.backends import needs_compiler

pytestmark = needs_compiler

SPECS = """
- op: shifted_norm
  args: (Tensor x, Tensor shift, Tensor? weight = None, double eps = 1e-6)
  output: Tensor(out), Tensor(y)
  composite: |
    y = x * rsqrt(mean(x * x, dim=[-1], keepdim=True) + eps)
    out = (y if weight is None else y * weight) + shift
"""


def shifted_norm(x, shift, weight=None, eps=1e-6):
    y = F.rms_norm(x, x.shape[-1:], eps=eps)
    return (y if weight is None else y * weight) + shift, y


@pytest.fixture(scope="module")
def mock_driver():
    driver = MockDriver()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpreterExecutor, "describe_launch", driver.describe_launch)
        yield driver


@pytest.fixture(scope="module")
def native_ops(tmp_path_factory, mock_driver):
    path = write_package(tmp_path_factory.mktemp("node"), "native_node_ops", SPECS)
    library_path = build_library(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GRADSMITH_BACKEND", raising=False)
        package = import_with_triton(path, backend="cpp")
    if IS_INTERPRETED:
        kernels = find_triton_kernels(get_operator("native_node_ops::shifted_norm"))
        assert try_connect_node(load_library(library_path), kernels, "cpu")
    return package


def make_leaves(*shapes, dtype=torch.float32):
    return [
        torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)
        for shape in shapes
    ]


def count_launches(ops, *arguments):
    """Compare with eager, and return the numbers of launches from Python and from C++."""
    with count_kernels() as python, kernel_counters.count_kernels(ops) as native:
        compare_with_eager(ops.shifted_norm, shifted_norm, arguments)
    return python.launches, native.launches


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_only_the_first_call_launches_from_python(native_ops, dtype):
    counts = [
        count_launches(native_ops, *make_leaves((5, 24), (24,), (24,), dtype=dtype))
        for _ in range(3)
    ]
    assert counts == [(3, 0), (0, 3), (0, 3)]


def test_each_layout_and_attribute_has_its_own_launch(native_ops):
    x, shift, weight, wide = make_leaves((4, 4), (4,), (4,), (17,))
    variants = [
        (x, shift, weight),
        (x, shift, weight, 0.5),
        (x, shift, None),
        (x.T, shift, weight),
        (x[:3], shift, weight),
        (wide[1:].view(4, 4), shift, weight),
        (x, shift, weight.detach()),
    ]
    for arguments in variants:
        assert count_launches(native_ops, *arguments)[0] > 0
    for arguments in variants:
        assert count_launches(native_ops, *arguments)[0] == 0


def test_absent_output_gradient_has_its_own_launch(native_ops):
    leaves = make_leaves((3, 8), (8,), (8,))
    for index in (0, 1, 0, 1):
        actual, expected = (
            torch.autograd.grad(
                function(*leaves)[index].sin().sum(), leaves, materialize_grads=True
            )
            for function in (native_ops.shifted_norm, shifted_norm)
        )
        assert_close(actual, expected)


def test_composite_runs_where_a_launch_would_be_wrong(native_ops):
    leaves = make_leaves((2, 6), (6,), (6,), dtype=torch.float64)
    for _ in range(2):
        count_launches(native_ops, *leaves)
    with Controller.composite():
        assert count_launches(native_ops, *leaves) == (0, 0)
    assert torch.autograd.gradgradcheck(native_ops.shifted_norm, leaves, fast_mode=True)
    empty = make_leaves((0, 6), (6,), (6,))
    assert [count_launches(native_ops, *empty) for _ in range(2)] == [(0, 0)] * 2


def test_new_thread_gets_the_same_results(native_ops):
    leaves, results = make_leaves((7, 8), (8,), (8,)), []
    expected = native_ops.shifted_norm(*leaves)
    thread = threading.Thread(
        target=lambda: results.extend(native_ops.shifted_norm(*leaves))
    )
    thread.start()
    thread.join()
    assert_close(tuple(results), expected, rtol=0, atol=0)


@pytest.mark.skipif(not IS_INTERPRETED, reason="needs the mock driver")
def test_python_repeats_a_launch_that_the_driver_rejects(
    native_ops, mock_driver, monkeypatch
):
    leaves = make_leaves((9, 8), (8,), (8,))
    count_launches(native_ops, *leaves)
    monkeypatch.setattr(mock_driver, "status", 1)
    assert count_launches(native_ops, *leaves) == (3, 0)
