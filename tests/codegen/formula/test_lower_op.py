"""Random formulas, lowered to Python, match direct evaluation and eager autograd."""

import math
import random
import re

import black
import pytest
import torch

from gradsmith.codegen.driver.formatting import format_python
from gradsmith.makers import GradMaker, runtime
from tests.support.spec_templates import render_fragments
from tests.support.specs import format_op_spec

ARGS = (
    "(Tensor x, Tensor y, Tensor? w, Tensor[] xs, int n, float a, bool flag, int[] ns)"
)
#: kind -> (leaves, forms). A capital letter stands for an expression of that kind:
#: a Tensor that broadcasts to [3, 3], an Int, a Float, a Bool, or a List of ints.
GRAMMAR = {
    "T": (
        ["x", "y", "xs[0]", "xs[-1]"],
        [
            *("(T + T)", "(T - T)", "(T * T)", "(T / (2 + sin(T)))", "(-T)", "T ** 2"),
            *("(T * F)", "(F - T)", "(I + T)", "tanh(T)", "cos(T)", "sigmoid(T)"),
            *("(T if B else T)", "(T if w is None else w * T)", "xs[I % len(xs)]"),
            *("where(T > 0.123, T, T)", "mean(T, dim=[-1], keepdim=True)"),
            *("(T + x)[..., :1]", "(T + x)[I % 3]", "((T + x) @ (T * x))"),
            "stack([t * T for t in xs], 0).sum(0)",
            "stack([t + x * i for i, t in enumerate(xs[::-1] + [y])], 0)[I % 3]",
        ],
    ),
    "I": (
        ["n", "-2", "3", "x.ndim", "y.shape[-1]"],
        [
            *("(I + I)", "(I - I)", "(I * I % 7)", "(I // 2)", "(I % -3)", "(-I)"),
            *("(I // (abs(I) + 1))", "min(I, I)", "max(I, I)", "(I if B else I)"),
            *("len(L)", "sum(L)", "(L + [1])[-1]", "(L + [I])[0]"),
        ],
    ),
    "F": (["a", "0.5", "-1.25"], ["(F * F)", "(F - I)", "(I / 4)", "(F if B else F)"]),
    "B": (
        ["flag", "(w is None)", "(n > 0)"],
        [
            *("(not B)", "(B and B)", "(B or B)", "(I < I <= I)", "(I == I)"),
            *("(F >= I)", "(I in L)", "(L != L)", "any([i > I for i in L])"),
        ],
    ),
    "L": (
        ["ns", "[1, 2]", "list(x.shape)"],
        [
            *("(L + L)", "L[I:]", "L[:I]", "L[::-1]", "sorted(L)", "[I, *L]"),
            *("[i * I for i in L]", "[i for i in L if i != I]", "list(range(I % 4))"),
            "[i - j for i, j in zip(L, L)]",
        ],
    ),
}
FUNCTIONS = "sin cos tanh sigmoid where mean stack"


def sample_expression(rng, kind, depth, names):
    leaves, forms = GRAMMAR[kind]
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(leaves + names[kind] * 2)
    form = rng.choice(forms)
    text = re.sub(
        r"\b[TIFBL]\b", lambda m: sample_expression(rng, m[0], depth - 1, names), form
    )
    return f"({text})"


def sample_formula(rng):
    names, lines = {kind: [] for kind in GRAMMAR}, []
    for index in range(rng.randrange(4)):
        kind, name = rng.choice("TTTIBL"), f"v{index}"
        lines.append(f"{name} = {sample_expression(rng, kind, 2, names)}")
        names[kind].append(name)
        if rng.random() < 0.4:
            lines.append(f"if {sample_expression(rng, 'B', 2, names)}:")
            lines.append(f"    {name} = {sample_expression(rng, kind, 2, names)}")
    return "\n".join([*lines, f"out = x * {sample_expression(rng, 'T', 3, names)}"])


def sample_inputs(rng):
    def sample_tensor(*shape):
        values = [rng.uniform(-1, 1) for _ in range(math.prod(shape))]
        return torch.tensor(values, dtype=torch.float64).view(shape).requires_grad_()

    return {
        "x": sample_tensor(3, 3),
        "y": sample_tensor(3),
        "w": rng.choice([None, sample_tensor(3, 1)]),
        "xs": [sample_tensor(1, 3) for _ in range(rng.randint(2, 3))],
        "n": rng.randint(-4, 4),
        "a": rng.uniform(-2, 2),
        "flag": rng.random() < 0.5,
        "ns": [rng.randint(-3, 3) for _ in range(rng.randrange(4))],
    }


def load_functions(code):
    """Return the composite and the grad maker in `code`, without registering the op."""
    scope = {"torch": torch, "aten": torch.ops.aten, "rt": runtime, "math": math}
    scope["GradMaker"] = GradMaker
    exec("from __future__ import annotations\n" + code.split("class FNode")[0], scope)
    return scope["f_composite"], scope["FGrad"]


def assert_matches_eager(text, composite, maker, rng):
    named_inputs = sample_inputs(rng)
    scope = {name: getattr(torch, name) for name in FUNCTIONS.split()} | named_inputs
    exec(text, scope)
    arguments, expected = list(named_inputs.values()), scope["out"]
    torch.testing.assert_close(composite(*arguments), expected)

    needs_y, needs_w = rng.random() < 0.7, named_inputs["w"] is not None
    needs = [True, needs_y, needs_w, [True] * len(named_inputs["xs"]), *[False] * 4]
    cotangent = sample_inputs(rng)["x"].detach()
    grads = maker(arguments, [expected], [cotangent], needs).run(rng.random() < 0.5)
    pairs = [(arguments[i], grads[i]) for i in range(3) if needs[i]]
    pairs += zip(named_inputs["xs"], grads[3] or [None] * 3, strict=False)
    for source, grad in pairs:
        (expected_grad,) = torch.autograd.grad(
            expected, source, cotangent, retain_graph=True, materialize_grads=True
        )
        torch.testing.assert_close(
            expected_grad * 0 if grad is None else grad, expected_grad
        )


@pytest.mark.parametrize("seed", range(70))
def test_values_and_gradients_match_direct_evaluation(seed):
    rng = random.Random(seed)
    text = sample_formula(rng)
    (fragment,), diagnostics = render_fragments(format_op_spec(text, ARGS))
    assert not diagnostics
    unformatted_source = fragment.code["python/op.py"]
    (code,) = format_python([unformatted_source])
    if seed % 5 == 0:
        assert code == black.format_str(unformatted_source, mode=black.Mode()).strip()
    composite, maker = load_functions(code)
    for _ in range(4):
        assert_matches_eager(text, composite, maker, rng)
