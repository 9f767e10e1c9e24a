"""The Triton kernels on a GPU: the interpreter's tests, and what only a GPU can show."""

import pytest
import torch

from tests.gpu.built_in_cases import CASES, make_arguments
from tests.gpu.formula_tests import *  # noqa: F403
from tests.gpu.kernel_tests import *  # noqa: F403
from tests.gpu.kernel_tests import check_built_in
from tests.gpu.native_node_tests import *  # noqa: F403
from tests.gpu.support import count_kernels, is_fused


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 700, 4096), torch.bfloat16),
        ((1300, 1002), torch.float32),
        ((600, 50_258), torch.float16),
    ],
)
def test_built_in_op_matches_eager_on_many_rows(built_in_ops, name, shape, dtype):
    check_built_in(built_in_ops, name, shape, dtype)


def run_layer_norm(ops, arguments, cotangent):
    return torch.autograd.grad(ops.layer_norm(*arguments), arguments, cotangent)


@pytest.mark.parametrize("width", [1024, 20_000])
def test_sums_across_rows_repeat_exactly(built_in_ops, width):
    arguments = make_arguments("layer_norm", (3000, width), torch.float32, "cuda")
    cotangent = torch.randn_like(arguments[0])
    expected = run_layer_norm(built_in_ops, arguments, cotangent)
    for _ in range(5):
        actual = run_layer_norm(built_in_ops, arguments, cotangent)
        assert all(map(torch.equal, actual, expected))


def test_cuda_graph_captures_the_kernels_of_its_stream(built_in_ops):
    arguments = make_arguments("layer_norm", (301, 512), torch.float32, "cuda")
    cotangent, graph = torch.randn_like(arguments[0]), torch.cuda.CUDAGraph()
    with count_kernels() as counts, torch.cuda.graph(graph):
        captured = run_layer_norm(built_in_ops, arguments, cotangent)
    assert is_fused(counts)
    cotangent.normal_()
    graph.replay()
    expected = run_layer_norm(built_in_ops, arguments, cotangent)
    assert all(map(torch.equal, captured, expected))


@pytest.mark.parametrize("name", ["softcap", "rms_norm"])
def test_offsets_beyond_32_bits(built_in_ops, name):
    if torch.cuda.mem_get_info()[0] < 2**34:
        pytest.skip("needs 16 GiB of free GPU memory")
    op = getattr(built_in_ops, name)
    x = torch.randn(2**19 + 3, 4096, dtype=torch.bfloat16, device="cuda")
    with count_kernels() as counts:
        torch.testing.assert_close(op(x)[-5:], op(x[-5:].clone()))
    assert is_fused(counts)


def test_compiled_model_runs_the_kernels(built_in_ops):
    arguments = make_arguments("rms_norm", (8, 64), torch.float32, "cuda")
    compiled = torch.compile(built_in_ops.rms_norm, backend="aot_eager", fullgraph=True)
    with count_kernels() as counts:
        out = compiled(*arguments)
    assert is_fused(counts)
    expected = CASES["rms_norm"][0](*arguments)
    torch.testing.assert_close(
        torch.autograd.grad(out.sum(), arguments),
        torch.autograd.grad(expected.sum(), arguments),
    )
