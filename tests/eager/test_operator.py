"""Generated ops under every transform, on both backends.

All tests that use the C++ build of ops.yaml are here, so that one worker compiles it.
"""

import gc
import os
import threading
import weakref
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import gradsmith
from gradsmith.eager import Controller
from gradsmith.verify import Status, Verification
from tests.eager.cases import (
    OP_NAMES,
    get_op_and_reference,
    make_inputs,
    multiply_optional,
)
from tests.eager.transforms import FIRST_ORDER_TRANSFORMS, TRANSFORMS, run_backward


@pytest.mark.parametrize("transform", TRANSFORMS, ids=attrgetter("__name__"))
@pytest.mark.parametrize("name", OP_NAMES)
def test_transform_matches_plain_pytorch(ops, name, transform):
    op, reference = get_op_and_reference(ops, name)
    expected = TRANSFORMS[transform](reference, *make_inputs())
    assert_close(transform(op, *make_inputs()), expected)


@pytest.mark.parametrize(
    "transform", FIRST_ORDER_TRANSFORMS, ids=attrgetter("__name__")
)
def test_transform_uses_written_rule(ops, transform):
    written = ops.written
    actual = transform(lambda x, w: written(x, w, factor=2.0), *make_inputs())
    expected = TRANSFORMS[transform](
        lambda x, w: 2 * multiply_optional(x.exp(), w), *make_inputs()
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("name", OP_NAMES)
def test_op_passes_opcheck(ops, name):
    x, w = (tensor.requires_grad_() for tensor in make_inputs())
    first_argument = [x, x.detach() * 2] if name == "listed" else x
    op = getattr(getattr(torch.ops, ops.__name__), name)
    assert set(torch.library.opcheck(op, (first_argument, w)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("makers", ["python", "cpp"])
@pytest.mark.parametrize("name", OP_NAMES)
def test_build_backward_uses_registered_rule(ops, name, makers):
    if makers == "cpp" and ops.backend != "cpp":
        pytest.skip("the package has no native build")
    op, reference = get_op_and_reference(ops, name)
    example_inputs = tuple(tensor.requires_grad_() for tensor in make_inputs())
    graphs = gradsmith.build_backward(op, example_inputs, strict=True, makers=makers)
    assert_close(
        run_backward(graphs.module(), *make_inputs()),
        run_backward(reference, *make_inputs()),
    )


def test_list_element_without_requires_grad_gets_no_gradient(ops):
    variable, constant = torch.ones(3, requires_grad=True), torch.ones(3)
    out, _ = ops.listed([constant, variable])
    out.sum().backward()
    assert_close(variable.grad, torch.ones(3).cos())
    assert constant.grad is None


def test_gradient_has_shape_and_dtype_of_its_input(ops):
    x = torch.randn(3, 1, dtype=torch.bfloat16, requires_grad=True)
    w = torch.randn(4, dtype=torch.float64, requires_grad=True)
    out = ops.derived(x, w)
    out.sum().backward()
    assert (out.shape, out.dtype) == ((3, 4), torch.float64)
    expected = (x.float().tanh() * x * 1.5).sum().double().expand(4).detach()
    assert_close(w.grad, expected, rtol=1e-6, atol=1e-6)
    assert (x.grad.shape, x.grad.dtype) == (x.shape, x.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_once(ops, dtype):
    x = torch.linspace(-3, 3, 999).to(dtype).requires_grad_()
    w = torch.tensor([1.37]).to(dtype)
    x_double = x.detach().double().requires_grad_()
    out, expected = ops.derived(x, w), x_double.tanh() * x_double * 1.5 * w.double()
    out.sum().backward()
    expected.sum().backward()
    # A float32 result may be exactly halfway between two half-precision values.
    assert (out != expected.to(dtype)).sum() <= 1
    assert (x.grad != x_double.grad.to(dtype)).sum() <= 1


def test_autocast_follows_policy_of_op(ops):
    x = torch.ones(2)
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.shifted(x, x).dtype == torch.bfloat16
        assert ops.derived(x).dtype == torch.float32
        assert Controller.autocast_dtype() == torch.bfloat16


def test_gradient_of_complex_input_raises(ops):
    x = torch.ones(2, dtype=torch.complex64, requires_grad=True)
    with pytest.raises(NotImplementedError, match="complex"):
        ops.derived(x).real.sum().backward()


def test_untaken_branch_contributes_zero(ops):
    x = torch.tensor([-1.0, 0.0, 4.0], requires_grad=True)
    (x_grad,) = torch.autograd.grad(ops.guarded(x).sum(), x, create_graph=True)
    assert x_grad.tolist() == [-2, 0, 0.25]
    assert torch.autograd.grad(x_grad.sum(), x)[0].tolist() == [2, 2, -1 / 32]
    vmap_grad = torch.func.grad(lambda x: torch.vmap(ops.guarded)(x).sum())(x.detach())
    assert vmap_grad.tolist() == [-2, 0, 0.25]


def test_nonlinear_surrogate_has_no_forward_mode(ops):
    x = torch.zeros(3, requires_grad=True)
    ops.clipped(x).backward(torch.tensor([-3.0, 0.5, 3.0]))
    assert x.grad.tolist() == [-1, 0.5, 1]
    with pytest.raises(NotImplementedError, match="not linear"):
        torch.func.jvp(ops.clipped, (x,), (x,))


def test_surrogate_that_ignores_the_output_gradient_has_no_forward_mode(ops):
    x = torch.ones(3)
    with pytest.raises(NotImplementedError, match="not linear"):
        torch.func.jvp(ops.pulled_to_zero, (x,), (x,))


def test_output_never_aliases_input(ops):
    x = torch.zeros(3)
    for _ in range(32):
        ops.clipped(x).add_(1)
    assert x.tolist() == [0, 0, 0]


def test_output_of_transposed_input_is_contiguous(ops):
    x = torch.arange(6.0).view(2, 3).T
    out = ops.written(x)
    assert out.is_contiguous()
    assert_close(out, x.exp())


def differentiate_by_autograd(function):
    return lambda x: torch.autograd.grad(function(x), x, create_graph=True)[0]


def differentiate_by_jvp(function):
    return lambda x: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]


@pytest.mark.parametrize(
    "differentiate", [differentiate_by_autograd, torch.func.grad, differentiate_by_jvp]
)
def test_derivative_above_max_order_raises(ops, differentiate):
    x = torch.tensor(2.0, requires_grad=differentiate is differentiate_by_autograd)
    second_derivative = differentiate(differentiate(lambda x: ops.first_order(x, 0)))
    assert second_derivative(x).item() == 160
    with pytest.raises(NotImplementedError, match="first_order_grad.*max_order"):
        differentiate(second_derivative)(x)


def test_mutated_saved_input_is_named_in_error(ops):
    x, w = torch.ones(3, requires_grad=True), torch.ones(3)
    out = ops.derived(x, w)
    w[:1].add_(1)
    with pytest.raises(RuntimeError, match=r"`w` of \w+::derived .* inplace"):
        out.sum().backward()


def test_mutated_saved_output_is_named_in_error(ops):
    out = ops.written(torch.ones(3, requires_grad=True), torch.ones(3).requires_grad_())
    with pytest.raises(RuntimeError, match=r"`out` of \w+::written .* inplace"):
        out.add_(1).sum().backward()


def test_tensor_read_only_for_metadata_is_freed_and_may_be_mutated(ops):
    leaf = torch.ones(1000, requires_grad=True)
    x = leaf + 1
    storage = StorageWeakRef(x.untyped_storage())
    out = ops.shifted(x, torch.ones(2, 1))
    x.add_(1)
    del x
    assert storage.expired()
    out.sum().backward()
    assert leaf.grad.unique().tolist() == [4]


def test_backward_frees_saved_tensors_without_garbage_collection(ops):
    gc.disable()
    try:
        x = torch.ones(3, requires_grad=True) + 1
        storage = StorageWeakRef(x.untyped_storage())
        out = ops.derived(x)
        del x
        assert not storage.expired()
        out.sum().backward()
        assert storage.expired()
        with pytest.raises(RuntimeError, match="second time"):
            out.sum().backward()
        saved_output = weakref.ref(ops.written(torch.ones(3, requires_grad=True)))
        assert saved_output() is None
    finally:
        gc.enable()


def test_saved_tensor_hooks_receive_only_residuals(ops):
    x, w, packed_shapes = torch.ones(2, 3, requires_grad=True), torch.ones(3), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: packed_shapes.append(tensor.shape) or tensor,
        lambda tensor: tensor,
    ):
        ops.written(x, w).sum().backward()
    assert packed_shapes == [(2, 3)]


def get_resident_bytes():
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs /proc")
def test_repeated_steps_do_not_leak_memory(ops):
    x, w = torch.ones(256, requires_grad=True), torch.ones(256, requires_grad=True)
    out_grad = torch.ones(256)

    def measure_memory_after(step_count):
        for _ in range(step_count):
            ops.written(x, w).backward(out_grad)
        return get_resident_bytes()

    baseline_bytes = measure_memory_after(500)
    assert measure_memory_after(10_000) - baseline_bytes < 1 << 20


class OpLoggingMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.op_names = []

    def __torch_dispatch__(self, op, types, args, kwargs):
        self.op_names.append(op.name())
        return op(*args, **kwargs)


def uses_backward_kernel(ops):
    out = ops.derived(torch.ones(2, requires_grad=True)).sum()
    with OpLoggingMode() as mode:
        out.backward()
    return "aten::tanh_backward" in mode.op_names


def test_composite_mode_is_thread_local_and_nests(ops):
    assert uses_backward_kernel(ops)
    with Controller.composite():
        assert not uses_backward_kernel(ops)
        thread_results = []
        thread = threading.Thread(
            target=lambda: thread_results.append(uses_backward_kernel(ops))
        )
        thread.start()
        thread.join()
        assert thread_results == [True]
        with Controller.composite(skip=["derived"]):
            assert uses_backward_kernel(ops)
        assert not uses_backward_kernel(ops)
    assert uses_backward_kernel(ops)


def test_ops_pass_verification(ops):
    for result in Verification(Path(ops.__file__).parent).verify_ops():
        assert result.status == Status.PASSED, f"{result.op}: {result.format_summary()}"
        has_cpp_check = any("C++" in check for check in result.check_counts)
        assert has_cpp_check == (ops.backend == "cpp")
