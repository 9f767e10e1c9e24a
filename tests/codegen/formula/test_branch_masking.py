"""The gradient of drawn `where` formulas is that of the branches which each element takes."""

import os
import random

import torch
from torch.testing import assert_close

from benchmarks.support.packages import make_package
from tests.support.specs import format_op_spec

FORMULA_COUNT = int(os.environ.get("GRADSMITH_WHERE_DRAWS", "4"))
#: Each has an infinite or NaN derivative for some operands, or shares its operands.
FORMS = (
    *("sqrt({0})", "log({0})", "{0} * {1}", "{0} + {1}"),
    *["where({2} > {3}, {0}, {1})"] * 3,
)


def sample_statements(rng):
    """Return the expression of each variable. The last one is the result."""
    names, statements = ["x", "y"], {}
    for index in range(7):
        form = FORMS[-1] if index == 6 else rng.choice(FORMS)
        operands = names[-1], rng.choice(names), rng.choice(names)
        statements[f"v{index}"] = form, (*operands, rng.choice([0, 1]))
        names.append(f"v{index}")
    return statements


def evaluate_element(statements, values, name):
    """Evaluate `name` on 0-d tensors, without evaluating the unselected branches."""
    if name in values:
        return values[name]
    form, (first, second, tested, bound) = statements[name]
    if form.startswith("where"):
        is_then = evaluate_element(statements, values, tested) > bound
        return evaluate_element(statements, values, first if is_then else second)
    operands = {
        operand: evaluate_element(statements, values, operand)
        for operand in (first, second)
    }
    return eval(form.format(first, second), vars(torch).copy(), operands)


def compute_two_orders(result, inputs):
    options = {"create_graph": True, "materialize_grads": True}
    grads = torch.autograd.grad(result.sum(), inputs, **options)
    total = sum(grad.sum() for grad in grads) + 0 * inputs[0].sum()
    return torch.stack([*grads, *torch.autograd.grad(total, inputs, **options)])


def test_drawn_branches_match_lazy_evaluation(tmp_path):
    rng = random.Random(0)
    formulas = [sample_statements(rng) for _ in range(FORMULA_COUNT)]
    specs = "".join(
        format_op_spec(
            "".join(f"{n} = {form.format(*args)}\n" for n, (form, args) in f.items())
            + "out = v6",
            "(Tensor x, Tensor y)",
            f"f{index}",
        )
        for index, f in enumerate(formulas)
    )
    package = make_package(tmp_path, "where_ops", specs)
    grid = torch.tensor([-1.0, 0.0, 0.5, 3.0], dtype=torch.float64)
    x, y = (t.requires_grad_() for t in torch.cartesian_prod(grid, grid).T.clone())
    for index, statements in enumerate(formulas):
        actual = compute_two_orders(getattr(package, f"f{index}")(x, y), (x, y))
        for element in range(len(x)):
            values = {"x": x[element], "y": y[element]}
            result = evaluate_element(statements, values, "v6")
            expected = compute_two_orders(result, (*values.values(),))
            if result.isfinite() and expected.isfinite().all():
                assert_close(actual[:, element], expected, msg=f"{statements} {values}")
