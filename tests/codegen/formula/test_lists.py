"""`scan`, the loop that is an expression. The LSTM and CTC rules run it."""

import pytest

from tests.support.spec_templates import check_template


def test_backward_formula_accepts_scan():
    formula = "x_grad = scan(lambda total, part: total * (y + part), out_grad, xs)[-1]"
    assert check_template("gradient", formula) == []


@pytest.mark.parametrize(
    ("formula", "expected_message"),
    [
        ("out = scan(lambda a: a, x, xs)[-1]", "cannot read this `scan`"),
        ("out = scan(lambda a, b: n, x, xs)[-1]", "must be Tensor"),
        ("out = scan(lambda a, b: a, x, n)[-1]", "must be a list"),
    ],
)
def test_invalid_scan_reports_its_cause(formula, expected_message):
    (diagnostic,) = check_template("formula", formula)
    assert expected_message in diagnostic
