"""Formulas whose meaning in Python is easy to miss match eager PyTorch, in every mode."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.support.packages import make_package
from tests.codegen.formula.python_functions import make_arguments
from tests.codegen.formula.test_python_syntax import BACKEND, assert_same_function
from tests.support.specs import format_op_spec

ARGS = "(Tensor x, Tensor y, Tensor index, int n, bool flag)"
CALLS = [
    [(3, 4), (3, 4), torch.tensor([2, 0, 1]), count, flag]
    for count, flag in ((2, True), (0, False))
]
FORMULAS = {
    "bool_times_one": "return ((x > 0) * 1 + 1 * (y > 0)) * x",
    "sum_of_masks": "return sum([x > 0, y > 0, x > y]) * x",
    "or_of_numbers": "return x * (n // 2 or 3) + y * ((flag and 0.5) or 4.0)",
    "enumerate_start": "return sum([t * i for i, t in enumerate(x, start=n)])",
    "mixed_tuple": "def g():\n  return x, n + 4, 0.5\na, b, c = g()\nreturn a[:, :b] * c",
    "int_beside_float": "pair = (n, 0.5)\nreturn index * pair[0]",
    "slice_object": "s = slice(1, None)\nz = x * x\nz[:, s] = y[:, slice(3)]\nreturn z[s]",
    "returned_closure": (
        "def make():\n  if flag:\n    k = 2\n    return lambda t: t * k\n"
        "  k = 3\n  return lambda t: t * k\nreturn make()(x)"
    ),
    "draw_after_loop": (
        "for i in range(n):\n  x = x * y\nreturn torch.bernoulli(x.sigmoid()) * y"
    ),
    "write_to_integers": "z = index.clone()\nz[0] = x[0, 0] * 5\nreturn z * x[:, 1]",
    "write_in_loop": (
        "z = torch.zeros_like(index)\nfor t in range(3):\n"
        "  z[t] = x[t, 0] * 5\nreturn z * x[:, 1]"
    ),
    "copy_to_integers": "z = torch.zeros_like(x, dtype=torch.long)\nz[:] = x * 5\nreturn z * y",
    "unpack_without_grad": (
        "a, b, c = x\nwith torch.no_grad():\n  d, e, g = x\nreturn a * d * e"
    ),
    "write_to_mask": "z = x > 0\nz[0] = y[0]\nreturn z * y",
    "long_cat": "return torch.cat([x, y, x * y] * 2 + [y[:, :n], x, x.exp()], 1).sin()",
    "cat_of_two_dtypes": "return torch.cat([x.float() @ y.float().T, x], 1).float()",
    "avg_pool": "return F.avg_pool2d(x[None], 2).abs().mean()",
    "convolution": "return F.conv1d(x[None], y[None, :, :3], y[0, :1]).sin()",
    "empty_batch_norm": "return F.batch_norm(x[:n], None, None, y[0], training=True)",
}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    specs = "".join(format_op_spec(text, ARGS, name) for name, text in FORMULAS.items())
    return make_package(
        tmp_path_factory.mktemp("semantics"), "semantics_ops", specs, BACKEND
    )


def define_function(formula):
    scope = {"torch": torch, "F": F}
    exec(f"def f(x, y, index, n, flag):\n{textwrap.indent(formula, '  ')}", scope)
    return scope["f"]


@pytest.mark.parametrize("name", FORMULAS)
def test_op_matches_eager(package, name):
    function = define_function(FORMULAS[name])
    for call in CALLS:
        assert_same_function(getattr(package, name), function, make_arguments(call))


@pytest.mark.parametrize("name", ["long_cat", "avg_pool", "convolution"])
def test_forward_mode_matches_eager(package, name):
    x, y, *attributes = make_arguments(CALLS[0])
    actual, expected = (
        torch.func.jvp(lambda *xs, f=f: f(*xs, *attributes), (x, y), (y, x))
        for f in (getattr(package, name), define_function(FORMULAS[name]))
    )
    assert_close(actual, expected)


def test_unselected_branches_have_no_gradient(tmp_path):
    terms = " + ".join(f"where(x > {bound}, root, 0)" for bound in range(1, 7))
    formulas = {
        "nested": "out = where(x > 1, 2 * root, where(x > 0, log(root), x))",
        "terms": f"out = {terms}",
        "calls_op": "out = scale(where(x > 0, root, x), x)",
    }
    specs = format_op_spec(
        "out = where(x > 1, x * x, 0) * gain",
        "(Tensor x, Tensor gain)",
        "scale",
        "  non_differentiable: gain\n",
    )
    for name, formula in formulas.items():
        specs += format_op_spec(f"root = sqrt(x)\n{formula}", name=name)
    package = make_package(tmp_path, "branch_ops", specs)
    x = torch.tensor([-1.0, 0.0, 0.25, 4.0], requires_grad=True)
    for name, expected in {
        "nested": [1, 1, 2, 0.5],
        "terms": [0, 0, 0, 0.75],
        "calls_op": [0, 0, 0, 4.0],
    }.items():
        (grad,) = torch.autograd.grad(getattr(package, name)(x).sum(), x)
        assert_close(grad, torch.tensor(expected))
