"""Grad nodes of ops that call other ops, wrap kernels, or declare a double backward."""

import pytest
import torch
from torch.testing import assert_close

import gradsmith
from benchmarks.support.packages import make_package, write_package
from gradsmith.codegen.spec.diagnostics import SpecError

SPECS = """
- op: normalized
  args: (Tensor x, double eps = 0.1)
  output: Tensor(out), Tensor(scale)
  intermediate: scale
  composite: |
    scale = rsqrt(mean(x * x, [-1], True) + eps)
    out = x * scale
  backward: normalized_grad

- backward_op: normalized_grad
  composite: x_grad = scale * (out_grad - out * mean(out_grad * out, [-1], True))

- op: stepped
  args: (Tensor x)
  composite: out = round(x) + 1
  backward: stepped_grad

- backward_op: stepped_grad
  surrogate: true
  composite: x_grad = out_grad * out

- op: layered
  args: (Tensor x, Tensor w)
  composite: out = rms_norm(round_ste(x, 5.0) @ w) + stepped(x)

- op: cube
  args: (Tensor x)
  composite: out = x * x * x
  backward: cube_grad

- backward_op: cube_grad
  args: (Tensor x, Tensor out_grad)
  output: Tensor(x_grad)
  composite: x_grad = out_grad * 3 * x * x
  backward: cube_double_grad

# Ten times the true second derivative, to show which rule ran.
- backward_op: cube_double_grad
  forward: cube_grad(Tensor x, Tensor grad_out) -> Tensor(grad_x)
  composite: |
    x_grad = grad_x_grad * grad_out * 60 * x
    grad_out_grad = grad_x_grad * 3 * x * x

- op: wrapped
  args: (Tensor x, double power)
  kernel: {func: user_kernels.raised}
  backward: wrapped_grad

- backward_op: wrapped_grad
  composite: x_grad = out_grad * power * x ** (power - 1)

- op: ruleless
  args: (Tensor x, double power)
  kernel: {func: user_kernels.raised}

- op: scaled_dropout
  args: (Tensor x)
  output: Tensor(out), Tensor(mask)
  intermediate: mask
  composite: |
    dropout_out, mask = native_dropout(x * 2, 0.5, True)
    out = dropout_out * 3

- op: lookup
  args: (Tensor table, Tensor rows, int[] dims = {0}, str mode = "a\\"b")
  composite: out = sum(index_select(table, 0, rows), dims)
"""


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    library = torch.library.Library("user_kernels", "FRAGMENT")
    library.define("raised(Tensor x, float power) -> Tensor")
    library.impl(
        "raised", lambda x, power: torch.from_numpy(x.detach().numpy() ** power), "CPU"
    )
    library.impl("raised", lambda x, power: torch.empty_like(x), "Meta")
    yield make_package(tmp_path_factory.mktemp("rules"), "rule_ops", SPECS)
    library._destroy()


def differentiate(function, order):
    for _ in range(order):
        function = torch.func.jacrev(function)
    return function


def test_higher_orders_differentiate_through_intermediate(ops):
    def normalize(x):
        return x * ((x * x).mean() + 0.1).rsqrt()

    x = torch.tensor([0.3, -1, 2], dtype=torch.float64)
    for order in (1, 2, 3):
        expected = differentiate(normalize, order)(x)
        assert_close(differentiate(ops.normalized, order)(x), expected)


def test_higher_orders_use_surrogate_gradient_of_saved_output(ops):
    assert differentiate(ops.stepped, 2)(torch.tensor(2.2)).item() == 3


def test_derived_rule_uses_rules_of_called_ops(ops):
    x = torch.tensor([[0.4, 1.7], [2.2, -0.9]], requires_grad=True)
    w, out_grad = torch.randn(2, 2), torch.randn(2, 2)
    rounded = gradsmith.ops.round_ste(x, 5.0)
    expected_out = gradsmith.ops.rms_norm(rounded @ w) + ops.stepped(x)
    assert_close(
        torch.autograd.grad(ops.layered(x, w), x, out_grad),
        torch.autograd.grad(expected_out, x, out_grad),
    )


def test_second_order_uses_declared_double_backward(ops):
    x = torch.tensor(2.0)
    assert [differentiate(ops.cube, order)(x).item() for order in (1, 2)] == [12, 120]
    graphs = gradsmith.build_backward(ops.cube, (x.requires_grad_(),), strict=True)
    (x_grad,) = torch.autograd.grad(graphs.module()(x), x, create_graph=True)
    assert torch.autograd.grad(x_grad, x)[0].item() == 120


def test_wrapped_kernel_uses_rule_from_spec(ops):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    module = gradsmith.build_backward(ops.wrapped, (x, 3.0), strict=True).module()
    for op in (ops.wrapped, module):
        assert torch.autograd.grad(op(x, 3.0).sum(), x)[0].tolist() == [3, 12]
    _, tangent = torch.func.jvp(lambda x: ops.wrapped(x, 3.0), (x,), (x,))
    assert tangent.tolist() == [3, 24]


def test_wrapped_kernel_without_rule_raises(ops):
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no rule for `x`"):
        ops.ruleless(x, 2.0).sum().backward()
    with pytest.raises(NotImplementedError, match="no rule for `x`"):
        torch.func.jvp(lambda x: ops.ruleless(x, 2.0), (x,), (x,))


def test_op_accepts_integer_tensors_and_default_attributes(ops):
    table = torch.ones(3, 2, requires_grad=True)
    ops.lookup(table, torch.tensor([2, 2, 0])).sum().backward()
    assert table.grad[:, 0].tolist() == [1, 0, 2]


def test_nonlinear_rule_without_surrogate_key_is_spec_error(tmp_path):
    specs = SPECS.replace(
        "x_grad = out_grad * out\n", "x_grad = clamp(out_grad, -1, 1)\n"
    )
    with pytest.raises(SpecError, match="not linear"):
        write_package(tmp_path, "unmarked", specs.replace("  surrogate: true\n", ""))


def test_derived_gradient_reuses_random_mask_of_forward(ops):
    x = torch.ones(64, requires_grad=True)
    out = ops.scaled_dropout(x)
    assert_close(torch.autograd.grad(out.sum(), x)[0], out.detach())
    assert out.unique().tolist() == [0, 12]
