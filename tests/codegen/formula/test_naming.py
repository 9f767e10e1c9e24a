"""Generated variables are named after the formula, and never collide."""

import re

import pytest
import torch

from tests.codegen.formula.test_lower_op import load_functions
from tests.support.spec_templates import render_fragments
from tests.support.specs import format_op_spec

ARGS = "(Tensor x, Tensor? weight, Tensor? bias, int n, str mode)"


def render_code(formula, args=ARGS):
    (fragment,), diagnostics = render_fragments(format_op_spec(formula, args))
    assert not diagnostics
    cpp_code = fragment.code["cpp/op.h"] + fragment.code["cpp/op.cpp"]
    return {"python": fragment.code["python/op.py"], "cpp": cpp_code}


def format_double_use(condition):
    return f"out = (sin(x) if {condition} else x) * (cos(x) if {condition} else exp(x))"


@pytest.mark.parametrize(
    ("formula", "expected_name"),
    [
        (format_double_use("weight is None or bias is None"), "weight_or_bias_is_none"),
        (
            format_double_use("weight is not None and bias is not None"),
            "has_weight_and_bias",
        ),
        (format_double_use("mode == 'sum' or mode == 'mean'"), "mode_is_sum_or_mean"),
        (format_double_use("n > 0 and weight is None"), "n_gt_zero_and_weight_is_none"),
        ("out = roll(x, [n * 2], [0]) * roll(-x, [n * 2], [0])", "roll_shifts"),
        ("scale = n * 2 + 1\nout = x * scale + scale", "scale"),
    ],
)
def test_variable_is_named_after_its_meaning(formula, expected_name):
    code = render_code(formula)
    assert f" {expected_name} = " in code["python"]
    assert f" {expected_name} = " in code["cpp"]
    assert not re.search(r"\b(condition|value)(_\d+)? = ", code["python"])


def test_derived_name_does_not_shadow_an_argument():
    formula = format_double_use("n > 0 and flag") + " + n_gt_zero_and_flag"
    code = render_code(formula, "(Tensor x, int n, bool flag, int n_gt_zero_and_flag)")
    composite, _ = load_functions(code["python"])
    x = torch.tensor(0.5)
    torch.testing.assert_close(composite(x, 1, True, 7), x.sin() * x.cos() + 7)
    assert "bool n_gt_zero_and_flag_2 = " in code["cpp"]


def test_derived_name_avoids_reserved_words():
    code = render_code("out = x * int(a) + int(a)", "(Tensor x, float a)")
    assert " int_ = " in code["python"]
    assert " int_ = " in code["cpp"]
