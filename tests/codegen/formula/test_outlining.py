"""A large helper is outlined as a function, and computes the same as when inlined."""

import importlib

import black
import pytest
import torch

from gradsmith.makers import registry
from tests.support.specs import generate_files

LARGE_FORMULA = " + ".join(f"g * {n}.5" for n in range(12))
COEFFICIENT_SUM = sum(n + 0.5 for n in range(12))


def format_helper(name, formula=LARGE_FORMULA, args="(Tensor g)"):
    return f"- helper: {name}\n  args: {args}\n  composite: out = {formula}\n"


def format_rule(formula, op="sin", output="Tensor(out)"):
    return (
        f"- op: {op}\n  args: (Tensor x)\n  output: {output}\n"
        f"  kernel: {{func: aten.{op}}}\n  backward: {op}_grad\n"
        f"- backward_op: {op}_grad\n  description: Beside rules. And helpers.\n"
        f"  composite: x_grad = {formula}\n"
    )


@pytest.fixture
def load_maker(tmp_path, monkeypatch):
    """Return a function that generates and imports specs into an empty rule registry."""
    importlib.import_module("gradsmith.generated.fused")
    monkeypatch.setattr(registry, "_rules", {})
    monkeypatch.syspath_prepend(tmp_path.parent)

    def load(specs):
        files = generate_files(tmp_path, specs)
        for text in (t.decode() for name, t in files.items() if name.endswith(".py")):
            assert text.strip() == black.format_str(text, mode=black.Mode()).strip()
        importlib.import_module(f"{tmp_path.name}.pkg.python")
        (registered_rule,) = registry.get_all_rules()
        return registered_rule.maker, files

    return load


def test_outlined_helpers_may_have_reserved_names(load_maker):
    outer = format_helper("outer", f"{LARGE_FORMULA} + switch(g) * switch(g) + zip(g)")
    specs = (
        format_helper("switch") + format_helper("zip") + format_helper("idle") + outer
    )
    maker, files = load_maker(specs + format_rule("outer(out_grad)"))
    x = torch.ones(())
    assert maker([x], [x], [x], [True]).run() == [
        COEFFICIENT_SUM * (COEFFICIENT_SUM + 2)
    ]
    assert files["python/helpers.py"].count(b"def ") == 3
    assert b"helpers::switch_(g)" in files["cpp/helpers/outer.h"]
    assert "cpp/helpers/idle.h" not in files


def test_unused_argument_is_not_evaluated(load_maker):
    scaled = format_helper(
        "scaled", f"({LARGE_FORMULA}) * n if g.ndim else g", "(Tensor g, int n)"
    )
    maker, files = load_maker(scaled + format_rule("scaled(out_grad, x.shape[0])"))
    x = torch.ones(())
    assert maker([x], [x], [x], [True]).run() == [1]
    assert "python/helpers.py" not in files


def test_absent_gradient_is_not_multiplied_by_infinity(load_maker):
    both = format_helper(
        "both", f"{LARGE_FORMULA} + h / x", "(Tensor g, Tensor h, Tensor x)"
    )
    specs = format_rule("both(a_grad, b_grad, x)", "linalg_eig", "Tensor(a), Tensor(b)")
    maker, _ = load_maker(both + specs)
    x = torch.zeros(())
    assert maker([x], [x, x], [x + 1, None], [True]).run() == [COEFFICIENT_SUM]


def test_equal_random_calls_are_not_merged(load_maker):
    noisy = format_helper("noisy", f"{LARGE_FORMULA} + rand_like(g)")
    maker, _ = load_maker(noisy + format_rule("noisy(out_grad) - noisy(out_grad)"))
    x = torch.zeros(9)
    assert maker([x], [x], [x], [True]).run()[0].any()


def test_editing_a_helper_regenerates_its_callers(tmp_path):
    specs = format_helper("outer", "inner(g) * 2") + format_rule("outer(out_grad)")
    generate_files(tmp_path, specs + format_helper("inner"))
    edited = specs + format_helper("inner", "-g")
    assert generate_files(tmp_path, edited) == generate_files(tmp_path / "cold", edited)
