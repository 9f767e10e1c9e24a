"""Large formulas and long lists have correct gradients, at a linear cost."""

import random
import sys

import pytest
import torch

from tests.codegen.formula.test_lower_op import load_functions
from tests.support.spec_templates import render_fragments
from tests.support.specs import collect_diagnostics, format_op_spec

#: name -> (one step of the formula, the argument that each step adds)
STEPS = {
    "optional tensors": ("y = y if w{i} is None else sin(y * w{i})", "Tensor? w{i}"),
    "conditions": ("y = sin(y) * w if n % {j} else y + x", ""),
    "conditions on shapes": ("y = sin(y[1:]) * w if y.shape[0] > {j} else y", ""),
    "choices": ("y = sin(x * {j}) * w if n == {i} else y", ""),
    "chain": ("y = sin(y) + x", ""),
}


def repeat_step(name, count):
    step, argument = STEPS[name]
    lines = [step.format(i=i, j=i + 2) for i in range(count)]
    extra_args = "".join(f", {argument.format(i=i)}" for i in range(count) if argument)
    return (
        "\n".join(["y = x", *lines, "out = y"]),
        f"(Tensor x, Tensor w, int n{extra_args})",
    )


def render_python(formula, args):
    (fragment,), diagnostics = render_fragments(format_op_spec(formula, args))
    assert not diagnostics
    return fragment.code["python/op.py"]


def sample_tensor(*shape):
    return torch.rand(shape, dtype=torch.float64, requires_grad=True)


def flatten_lists(values):
    return [v for value in values for v in (value if type(value) is list else [value])]


def assert_vjp_and_jvp_match_eager(formula, code, inputs, wrt_names):
    composite, maker = load_functions(code)
    scope = {"sin": torch.sin, "cat": torch.cat, **inputs}
    exec(formula, scope)
    arguments, out = list(inputs.values()), scope["out"]
    torch.testing.assert_close(composite(*arguments), out)
    needs = [
        [name in wrt_names] * len(v) if type(v) is list else name in wrt_names
        for name, v in inputs.items()
    ]
    cotangent = torch.rand_like(out)
    grads = dict(
        zip(inputs, maker(arguments, [out], [cotangent], needs).run(), strict=True)
    )
    primals = flatten_lists(inputs[name] for name in wrt_names)
    expected_grads = torch.autograd.grad(
        out, primals, cotangent, materialize_grads=True
    )
    actual_grads = flatten_lists(grads[name] for name in wrt_names)
    for grad, expected in zip(actual_grads, expected_grads, strict=False):
        torch.testing.assert_close(expected * 0 if grad is None else grad, expected)
    # With each input as its own tangent, <jvp, cotangent> equals <vjp, input>.
    tangents = [inputs[name] if name in wrt_names else None for name in inputs]
    (tangent,) = maker(arguments, [out], [None], needs).run_forward_mode(tangents)
    product = sum(
        (grad * primal).sum()
        for grad, primal in zip(expected_grads, primals, strict=True)
    )
    torch.testing.assert_close((tangent * cotangent).sum(), product)


@pytest.mark.parametrize("name", STEPS)
def test_long_formula_has_linear_size_and_correct_derivatives(name, monkeypatch):
    monkeypatch.setattr("gradsmith.codegen.driver.fragments.fuse_op", lambda *_: {})
    count, rng = 400 if name == "chain" else 24, random.Random(0)
    formula, args = repeat_step(name, count)
    code = render_python(formula, args)
    half_code = render_python(*repeat_step(name, count // 2))
    assert len(code) < 2.1 * len(half_code)
    for _ in range(2 if name == "chain" else 6):
        inputs = {
            "x": sample_tensor(30),
            "w": sample_tensor(),
            "n": rng.randrange(count),
        }
        if "w0" in args:
            inputs |= {
                f"w{i}": rng.choice([None, sample_tensor()]) for i in range(count)
            }
        tensor_names = [
            name for name, value in inputs.items() if torch.is_tensor(value)
        ]
        wrt_names = [
            "x",
            *rng.sample(tensor_names[1:], rng.randrange(min(len(tensor_names), 4))),
        ]
        assert_vjp_and_jvp_match_eager(formula, code, inputs, wrt_names)


LIST_FORMULAS = [
    "out = cat([a * b * w for a, b in zip(xs, xs[1:])])",
    "out = cat([xs[i] * xs[-1 - i] * w for i in range(len(xs))])",
    "out = cat([xs[i + 1] * w if i + 1 < len(xs) else t for i, t in enumerate(xs)])",
    "out = cat([t * w for t in (xs * 2)[::-1] if t.ndim == 1]) + xs[-1]",
]


def count_calls(function):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("formula", LIST_FORMULAS)
def test_cost_is_linear_in_list_length(formula):
    code = render_python(formula, "(Tensor[] xs, Tensor w)")

    def measure_cost(count):
        inputs = {"xs": [sample_tensor(1) for _ in range(count)], "w": sample_tensor(1)}
        assert_vjp_and_jvp_match_eager(formula, code, inputs, list(inputs))
        composite, maker = load_functions(code)
        arguments = list(inputs.values())
        out = composite(*arguments)
        instance = maker(arguments, [out], [out], [[True] * count, True])
        return count_calls(
            lambda: (instance.run(), instance.run_forward_mode(arguments))
        )

    assert measure_cost(40) < 4.5 * measure_cost(10)


@pytest.mark.parametrize("count", [0, 2])
def test_an_empty_list_sums_to_zero(count):
    formula = "out = w * 2 + w * sum(xs) + sum([t * w for t in xs if t.ndim > 0])"
    code = render_python(formula, "(Tensor[] xs, Tensor w)")
    inputs = {"xs": [sample_tensor() for _ in range(count)], "w": sample_tensor(3)}
    assert_vjp_and_jvp_match_eager(formula, code, inputs, ["w"])


def test_pytorch_method_idioms_are_supported():
    formula = "out = x.max(0).values * w.clamp(min=float('-inf'))"
    code = render_python(formula, "(Tensor x, Tensor w)")
    inputs = {"x": sample_tensor(3, 2), "w": sample_tensor(2)}
    assert_vjp_and_jvp_match_eager(formula, code, inputs, ["x", "w"])


def test_excessive_loop_nesting_is_rejected(tmp_path):
    formula = "i0"
    for depth in range(21):
        formula = f"scan(lambda s, i{depth}: s + {formula}, 0, range(i{depth + 1}))[-1]"
    (diagnostic,) = collect_diagnostics(
        tmp_path, format_op_spec(f"out = x * {formula}", "(Tensor x, int i21)")
    )
    assert "nest more than 12 loops" in diagnostic.message
