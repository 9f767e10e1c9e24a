"""Lowers one call as a formula, and compares it with the same text in eager PyTorch."""

import math
import warnings

import torch
from torch.utils._pytree import tree_leaves

from gradsmith.codegen.driver.rendering import render_template
from gradsmith.codegen.formula.lowering.lower_op import lower_op
from gradsmith.codegen.spec.diagnostics import SpecError
from gradsmith.codegen.targets.python.context import PythonOpContext
from gradsmith.gc_control import throttle_gc
from gradsmith.makers import GradMaker, runtime
from tests.support.spec_templates import read_catalog

EAGER_SCOPE = {
    "torch": torch,
    "F": torch.nn.functional,
    "inf": math.inf,
    "nan": math.nan,
}


class RejectedCall(Exception):
    """The generator reported errors for the call."""


def compare_call(call, tensors, specs=""):
    """Assert that `call` on `tensors` gives eager's values and gradients.

    Return False, without comparing, if eager raises for the call.
    """
    initial_rng_state = torch.default_generator.manual_seed(0).get_state()
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = eval(call, EAGER_SCOPE | tensors)
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False
    if torch.is_tensor(expected) and expected.is_complex() and expected.requires_grad:
        # An op has gradients only if its inputs and outputs are real.
        torch.set_rng_state(initial_rng_state)
        return compare_call(f"torch.view_as_real(({call}).clone())", tensors, specs)
    is_random = not torch.equal(torch.get_rng_state(), initial_rng_state)
    torch.set_rng_state(initial_rng_state)
    expected_outputs = tree_leaves(expected)
    composite, maker = load_call(call, tensors, expected, specs, is_random)
    arguments = list(tensors.values())
    actual_outputs = tree_leaves(composite(*arguments))
    torch.testing.assert_close(actual_outputs, expected_outputs, equal_nan=True)
    if not is_random and any(output.requires_grad for output in expected_outputs):
        compare_gradients(maker, arguments, expected_outputs)
    return True


@throttle_gc()
def load_call(call, tensors, expected, specs, is_random):
    count = 1 if isinstance(expected, torch.Tensor) else len(expected)
    outputs = [f"out{index}" for index in range(count)]
    targets = ", ".join(outputs) + "," * (not isinstance(expected, torch.Tensor))
    has_gradient = not is_random and any(t.requires_grad for t in tree_leaves(expected))
    constants = [name for name, tensor in tensors.items() if not tensor.requires_grad]
    catalog = read_catalog(
        f"{specs}- op: f\n"
        f"  args: ({', '.join(f'Tensor {name}' for name in tensors)})\n"
        f"  output: {', '.join(f'Tensor({name})' for name in outputs)}\n"
        f"  non_differentiable: [{', '.join(constants)}]\n"
        f"  traits: [{'' if has_gradient else 'discrete'}]\n"
        f"  composite: |\n    {targets} = {call}\n"
    )
    assert not catalog.diagnostics.get_all()
    try:
        lowered = lower_op(catalog.ops["f"], catalog)
    except SpecError:
        raise RejectedCall(*map(str, catalog.diagnostics.get_all())) from None
    scope = {"torch": torch, "aten": torch.ops.aten, "rt": runtime, "math": math}
    scope["GradMaker"] = GradMaker
    code = render_template(
        "python/op.py", context=PythonOpContext(lowered, catalog, "F")
    )
    code = code.split("class FNode")[0].split("\nregister(")[0]
    exec(f"from __future__ import annotations\n{code}", scope)
    return scope["f_composite"], scope.get("FGrad")


def compare_gradients(maker, arguments, outputs):
    cotangents = [torch.randn_like(o) if o.requires_grad else None for o in outputs]
    needs_input_grad = [argument.requires_grad for argument in arguments]
    expected = torch.autograd.grad(
        [output for output in outputs if output.requires_grad],
        [argument for argument in arguments if argument.requires_grad],
        [cotangent for cotangent in cotangents if cotangent is not None],
        materialize_grads=True,
    )
    gradients = maker(arguments, outputs, cotangents, needs_input_grad).run()
    actual = [
        torch.zeros_like(argument) if gradient is None else gradient
        for argument, gradient in zip(arguments, gradients, strict=True)
        if argument.requires_grad
    ]
    torch.testing.assert_close(actual, list(expected), equal_nan=True)
