"""A gradient that reaches an output without a rule matches eager mode, or is an error."""

import re
from importlib import resources

import pytest
import torch
import yaml

from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from gradsmith.codegen.spec.source_files import ATEN_SET, read_library
from tests.codegen.formula.test_lower_op import load_functions
from tests.support.spec_templates import render_fragments
from tests.support.specs import format_op_spec

GROUP_NORM = "native_group_norm(x, weight, None, 2, 4, 3, 2, 0.1)"
LAYER_NORM = "native_layer_norm(x, [3], None, None, 0.1)"


@pytest.mark.parametrize("use_kernels", [False, True])
@pytest.mark.parametrize(
    "formula",
    [
        f"out = {GROUP_NORM}[1]",
        f"out = {GROUP_NORM}[2]",
        f"y, center, scale = {GROUP_NORM}\nout = (y * y).sum() + center * scale",
        f"y, center, scale = {GROUP_NORM}\nout = y * y if flag else scale",
        f"y, center, scale = {GROUP_NORM}\nout = scale if flag else y * y",
        f"y, center, scale = {LAYER_NORM}\nout = y * scale + center",
        f"out = x * {LAYER_NORM}[2]",
    ],
)
def test_gradient_through_intermediate_matches_eager(formula, use_kernels):
    spec = format_op_spec(formula, "(Tensor x, Tensor weight, bool flag)")
    (fragment,), diagnostics = render_fragments(spec)
    assert not diagnostics
    _, maker = load_functions(fragment.code["python/op.py"])
    torch.manual_seed(0)
    x = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(4, dtype=torch.float64, requires_grad=True)
    scope = {**vars(torch), "x": x, "weight": weight, "flag": True}
    exec(formula, scope)
    out, cotangent = scope["out"], torch.randn_like(scope["out"])
    expected = torch.autograd.grad(out, [x, weight], cotangent, materialize_grads=True)
    with torch.no_grad():
        grads = maker([x, weight, True], [out], [cotangent], [True, True, False]).run(
            use_kernels
        )
    for grad, expected_grad in zip(grads[:2], expected, strict=True):
        actual = torch.zeros_like(expected_grad) if grad is None else grad
        torch.testing.assert_close(actual, expected_grad)


def test_gradient_of_uncovered_output_is_an_error():
    pair = (
        "- op: pair\n  args: (Tensor x)\n  output: Tensor(a), Tensor(b)\n"
        "  composite: a, b = x * 2, x * 3\n  backward: pair_grad\n"
        "- backward_op: pair_grad\n  composite: x_grad = a_grad * 2\n"
    )
    _, (diagnostic,) = render_fragments(pair + format_op_spec("out = pair(x)[1]"))
    assert "`pair_grad` has no rule for the gradient of output `b`" in diagnostic


def test_constant_outputs_of_aten_ops_match_autograd():
    path = resources.files("torchgen") / "packaged/autograd/derivatives.yaml"
    entries = yaml.load(path.read_text(), yaml.CSafeLoader)
    derivatives = {entry.pop("name").partition("(")[0]: entry for entry in entries}
    checked_count = 0
    for op in Catalog(
        read_library(ATEN_SET), ATEN_SET, DiagnosticEngine()
    ).ops.values():
        if not op.describes_kernel or len(op.signature.outputs) < 2:
            continue
        entry = derivatives.get(str(op.kernel).removeprefix("aten."))
        if entry is None:
            continue
        # A formula that reads `grad`, and not `grads`, differentiates only output 0.
        is_first_only = re.search(r"\bgrad\b", str(entry)) is not None
        default = [
            index == 0 or not is_first_only
            for index in range(len(op.signature.outputs))
        ]
        flags = entry.get("output_differentiability", default)
        for output, is_differentiable in zip(op.signature.outputs, flags, strict=True):
            if output.name in op.non_differentiable:
                assert not is_differentiable, (op.name, output.name)
            elif output.name in op.intermediates:
                has_trait = "differentiable_intermediates" in op.traits
                assert has_trait == is_differentiable, (op.name, output.name)
                checked_count += 1
    assert checked_count >= 10
