"""`kernel: {python: package.module:function}` on ops and on gradients."""

import os

import pytest
import torch
from torch._subclasses import FakeTensorMode

import gradsmith
from benchmarks.support.packages import make_package
from gradsmith.cli import main
from gradsmith.errors import GradsmithError, UnsupportedError
from tests.eager import python_kernels
from tests.support.specs import collect_diagnostics

MODULE = python_kernels.__name__
SPECS = f"""
- op: scale_sine
  args: (Tensor x, float factor = 2.0, *, float shift = 0.5)
  composite: out = sin(x + shift) * factor
  kernel: {{python: {MODULE}:scale_sine}}
  backward: scale_sine_grad
- backward_op: scale_sine_grad
  args: (Tensor x, Tensor out_grad, float factor, float shift)
  output: Tensor(x_grad)
  composite: x_grad = out_grad * cos(x + shift) * factor
  kernel: {{python: {MODULE}:scale_sine_grad}}
- op: opaque
  args: (Tensor x)
  kernel: {{python: {MODULE}:double_values}}
  backward: opaque_grad
- backward_op: opaque_grad
  args: (Tensor out_grad)
  output: Tensor(x_grad)
  kernel: {{python: {MODULE}:double_values}}
- op: split_signs
  args: (Tensor x)
  output: Tensor(positive), Tensor[](both)
  composite: positive, both = clamp_min(x, 0), [x, -x]
  kernel: {{python: {MODULE}:split_signs}}
""" + "".join(
    f"- op: {name}\n  args: (Tensor x)\n  composite: out = x * 3\n"
    f"  kernel: {{python: {reference}}}\n"
    for name, reference in {
        "wrong_value": f"{MODULE}:double_values",
        "wrong_type": f"{MODULE}:return_array",
        "wrong_count": f"{MODULE}:split_signs",
        "not_callable": f"{MODULE}:CALLS",
        "missing_function": f"{MODULE}:missing",
        "missing_module": "no_such_package.kernels:run",
    }.items()
)


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    backend = os.environ.get("GRADSMITH_PYTHON_KERNEL_BACKEND", "python")
    directory = tmp_path_factory.mktemp("python_kernels")
    return make_package(directory, "python_kernel_ops", SPECS, backend)


@pytest.fixture
def x():
    python_kernels.CALLS.clear()
    return torch.linspace(-2, 2, 6, dtype=torch.float64, requires_grad=True)


def check_scale_sine(function, x):
    out = function(x)
    torch.testing.assert_close(out, 2 * torch.sin(x + 0.5))
    (gradient,) = torch.autograd.grad(out.sum(), x)
    torch.testing.assert_close(gradient, 2 * torch.cos(x + 0.5))
    assert python_kernels.CALLS[-2:] == ["forward", "backward"]


def test_forward_and_backward_call_the_functions(ops, x):
    check_scale_sine(ops.scale_sine, x)


def test_second_order_and_forward_mode_use_the_composite(ops, x):
    assert torch.autograd.gradcheck(ops.scale_sine, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ops.scale_sine, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("tracer", ["compile", "export", "build_backward"])
def test_traced_programs_call_the_functions(ops, x, tracer):
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.scale_sine(x)

    if tracer == "compile":
        function = torch.compile(Model(), backend="aot_eager", fullgraph=True)
    elif tracer == "export":
        function = torch.export.export(Model(), (x,)).module()
    else:
        function = gradsmith.build_backward(Model(), (x,), strict=True).module()
    check_scale_sine(function, x)


def test_fake_tensors_need_the_composite(ops):
    with FakeTensorMode():
        assert ops.missing_module(torch.empty(2, 3)).shape == (2, 3)
        with pytest.raises(UnsupportedError, match="Add a `composite`"):
            ops.opaque(torch.empty(2, 3))


def test_without_a_composite_only_the_first_order_works(ops, x):
    (gradient,) = torch.autograd.grad(
        ops.opaque(x).square().sum(), x, create_graph=True
    )
    torch.testing.assert_close(gradient, 8 * x)
    with pytest.raises(NotImplementedError, match="opaque_grad"):
        gradient.sum().backward()
    with pytest.raises(NotImplementedError, match="opaque_grad"):
        torch.func.jvp(ops.opaque, (x,), (x,))


def test_several_results_do_not_alias_the_input(ops, x):
    positive, (same, negated) = ops.split_signs(x)
    torch.testing.assert_close([positive, same, negated], [x.relu(), x, -x])
    assert same.data_ptr() != x.data_ptr()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "wrong_type",
            r"return_array` of .*::wrong_type must return \(Tensor\), got \(ndarray\)",
        ),
        ("wrong_count", r"must return \(Tensor\), got \(list\)"),
        ("not_callable", "must be callable, got list"),
        ("missing_function", "cannot import the kernel .* has no attribute 'missing'"),
        (
            "missing_module",
            "cannot import the kernel .* No module named 'no_such_package'",
        ),
    ],
)
def test_a_wrong_function_raises_at_the_call(ops, x, name, message):
    with pytest.raises(GradsmithError, match=message):
        getattr(ops, name)(x)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("{python: kernels.run}", "cannot parse the function name"),
        ("{python: 'os:system(\"ls\")'}", "cannot parse the function name"),
        ("{python: .kernels:run}", "cannot parse the function name"),
        ("{python: a:b, func: aten.sin}", "both `func` and `python`"),
    ],
)
def test_an_invalid_name_is_a_located_error(tmp_path, kernel, message):
    specs = f"- op: f\n  args: (Tensor x)\n  kernel: {kernel}\n"
    (diagnostic,) = collect_diagnostics(tmp_path, specs)
    assert message in diagnostic.message
    assert diagnostic.location.line == 3


def test_a_gradient_kernel_needs_a_signature(tmp_path):
    specs = SPECS.replace("  args: (Tensor out_grad)\n", "")
    (diagnostic,) = collect_diagnostics(tmp_path, specs)
    assert "must declare its signature" in diagnostic.message


def test_verify_compares_the_function_with_the_composite(ops, capsys):
    directory = os.path.dirname(ops.__file__)
    assert main(["verify", directory, "--op", "scale_sine"]) == 0, capsys.readouterr()
    assert main(["verify", directory, "--op", "wrong_value"]) == 1
    assert "kernel against composite" in capsys.readouterr().out
