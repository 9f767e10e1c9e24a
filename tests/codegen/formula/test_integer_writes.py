"""A write to a tensor whose dtype is known only at run time is right, or it raises."""

import textwrap

import pytest
import torch
from torch.testing import assert_close

from benchmarks.support.packages import make_package
from tests.support.specs import format_op_spec

LOOP = "for t in range(3):\n  z[t] = z.sum(0) * w + x[t]\nreturn z * w"
#: Each truncates if `x` holds integers.
TRUNCATING_FORMULAS = {
    "shared_input": "z = torch.zeros_like(x)\nz[0] = x[1] * w\nreturn z * w",
    "steps": "z = x.clone()\nfor t in range(3):\n  z[t] = x[t] * w\nreturn z * w",
    "state": f"z = torch.ones_like(x)\n{LOOP}",
    "detached_state": f"z = x.detach().clone()\n{LOOP}",
    "selected_state": f"z = x.clone() if x.ndim == 2 else x.sign()\n{LOOP}",
}
OTHER_FORMULAS = {
    "float_state": f"z = torch.ones(3, 4)\n{LOOP}",
    "cast_state": f"z = (x > 1).to(w.dtype)\n{LOOP}",
    "explicit_cast": "z = x.clone()\nz[0] = (x[1] * w).long()\nreturn z * w",
}
FORMULAS = TRUNCATING_FORMULAS | OTHER_FORMULAS


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    specs = "".join(
        format_op_spec(formula, "(Tensor x, Tensor w)", name)
        for name, formula in FORMULAS.items()
    )
    return make_package(tmp_path_factory.mktemp("writes"), "write_ops", specs)


def compute_gradient(function, dtype):
    x = torch.arange(12).view(3, 4).to(dtype)
    w = torch.tensor([0.5, 1.5, -0.25, 2.0], requires_grad=True)
    return torch.autograd.grad(function(x, w).sum(), w)


def define_function(formula):
    variables = {"torch": torch}
    exec("def f(x, w):\n" + textwrap.indent(formula, "  "), variables)
    return variables["f"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("name", FORMULAS)
def test_gradient_matches_eager_or_raises(package, name, dtype):
    op = getattr(package, name)
    if dtype == torch.int64 and name in TRUNCATING_FORMULAS:
        with pytest.raises(NotImplementedError, match="dtype from integer inputs"):
            compute_gradient(op, dtype)
    else:
        expected = compute_gradient(define_function(FORMULAS[name]), dtype)
        assert_close(compute_gradient(op, dtype), expected)


def test_dtype_of_a_factory_follows_its_fill_value(tmp_path):
    formulas = {
        name: f"z = torch.full((3, 4), {fill_value})\n{LOOP}"
        for name, fill_value in (("integer_fill", 1), ("float_fill", 0.5))
    }
    specs = "".join(
        format_op_spec(formula, "(Tensor x, Tensor w)", name)
        for name, formula in formulas.items()
    )
    package = make_package(tmp_path, "fill_ops", specs)
    expected = compute_gradient(define_function(formulas["float_fill"]), torch.float32)
    assert_close(compute_gradient(package.float_fill, torch.float32), expected)
    with pytest.raises(NotImplementedError, match="dtype from integer inputs"):
        compute_gradient(package.integer_fill, torch.float32)


def test_forward_mode_raises_too(package):
    x, w = torch.ones(3, 4, dtype=torch.int64), torch.ones(4)
    with pytest.raises(NotImplementedError, match="dtype from integer inputs"):
        torch.func.jvp(lambda w: package.shared_input(x, w), (w,), (w,))
