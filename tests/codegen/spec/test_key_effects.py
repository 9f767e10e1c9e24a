"""Every key of a new op or its backward op either has an effect or is reported."""

import pytest
import torch

from benchmarks.support.packages import make_package
from gradsmith.codegen.spec import keys
from tests.support.spec_templates import render_fragments
from tests.support.specs import collect_diagnostics, format_op_spec

OP = {
    "op": "f",
    "args": "(Tensor x, Tensor y, Tensor z, int n = 1)",
    "output": "Tensor(out), Tensor(extra)",
    "composite": "out, extra = x * y, x + y",
    "backward": "g",
}
BACKWARD_OP = {"backward_op": "g", "composite": "x_grad = out_grad * y"}
SIGNATURE = {"args": "(Tensor y, Tensor out_grad)", "output": "Tensor(x_grad)"}
SECOND_ORDER = "- backward_op: h\n  forward: g(Tensor y, Tensor dy) -> Tensor(dx)\n  composite: dy_grad = dx_grad * y\n"
#: A value for each key, which differs from the entries above.
VALUES = {
    "op": "f2",
    "backward_op": "g2",
    "description": "Text.",
    "args": "(Tensor x, Tensor y, Tensor w)",
    "output": "Tensor(extra), Tensor(out)",
    "optional": "z",
    "composite": "out, extra, x_grad = x, y, None",
    "kernel": "{func: other.kernel}",
    "invoke": "x_grad = y * out_grad",
    "backward": "missing",
    "intermediate": "extra",
    "no_need_buffer": "y",
    "traits": "discrete",
    "non_differentiable": "y",
    "autocast": "float32",
    "verify": "{x: {shape: [2]}}",
    "forward": "f(Tensor y, Tensor x, Tensor z, int n) -> Tensor(out), Tensor(extra)",
    "surrogate": "true",
    "complex": "true",
    "max_order": "1",
    "inplace": "(x -> out)",
    "view": "(x -> out)",
    "infer_meta": "{func: UnchangedInferMeta}",
    "data_transform": "{skip_transform: y}",
    "interfaces": "paddle::dialect::InferSymbolicShapeInterface",
    "support_dygraph_mode": "true",
    "support_tensor": "[n]",
    "python_api": "{name: [paddle.f]}",
}


def format_spec(op_keys=None, backward_keys=None):
    entries = (OP | (op_keys or {}), BACKWARD_OP | (backward_keys or {}))
    return "".join(
        "- " + "  ".join(f"{key}: {value}\n" for key, value in entry.items())
        for entry in entries
    )


def render_spec(spec):
    fragments, diagnostics = render_fragments(spec)
    return [vars(fragment) for fragment in fragments], diagnostics


@pytest.mark.parametrize(
    ("kind", "key"),
    [(kind, key) for kind in (keys.OP, keys.BACKWARD_OP) for key in keys.KEYS[kind]],
)
def test_each_key_changes_the_output_or_is_reported(kind, key):
    change = {key: VALUES[key]}
    spec = format_spec(change) if kind == keys.OP else format_spec(None, change)
    baseline, baseline_diagnostics = render_spec(format_spec())
    output, diagnostics = render_spec(spec)
    assert not baseline_diagnostics
    effect = keys.KEYS[kind][key].effect
    if effect in ("used", f"used_on_{kind}"):
        assert diagnostics or output != baseline
    else:
        (diagnostic,) = diagnostics
        is_error = effect == "aliasing" and kind == keys.OP
        assert f"{'error' if is_error else 'warning'}: in " in diagnostic
        assert f": `{key}` " in diagnostic


@pytest.mark.parametrize("key", sorted(set(keys.KERNEL_KEYS) - {"func", "python"}))
def test_each_kernel_key_is_reported(tmp_path, key):
    kernel = f"{{func: aten.sub.Tensor, {key}: [y, x]}}"
    spec = f"- op: f\n  args: (Tensor x, Tensor y)\n  kernel: {kernel}\n"
    (diagnostic,) = collect_diagnostics(tmp_path, spec)
    assert diagnostic.message.startswith(f"`{key}` ")
    assert diagnostic.severity == ("error" if key == "param" else "warning")


def test_param_may_repeat_args(tmp_path):
    kernel = "{func: aten.sub.Tensor, param: [x, y]}"
    spec = f"- op: f\n  args: (Tensor x, Tensor y)\n  kernel: {kernel}\n"
    assert not collect_diagnostics(tmp_path, spec)


@pytest.mark.parametrize(
    ("op_keys", "backward_keys", "expected_text"),
    [
        ({"invoke": "other.kernel(x, y)"}, {}, "`invoke`"),
        ({"traits": "[pointwise, pir::SideEffectTrait]"}, {}, "`pir::SideEffectTrait`"),
        ({"traits": "discrete"}, {}, "`backward`"),
        ({"non_differentiable": "n"}, {}, "`non_differentiable`"),
        ({"verify": "{x: {dtype: [float32, float64]}}"}, {}, "`dtype`"),
        ({"verify": "{n: {values: []}}"}, {}, "`values`"),
        ({}, {"kernel": "{func: paddle_kernel}"}, "`kernel`"),
        ({}, {"kernel": "{func: other.kernel}"}, "`kernel`"),
        ({}, SIGNATURE | {"kernel": "a.b", "invoke": "mul(out_grad, y)"}, "`kernel`"),
        ({}, {"no_need_buffer": "out_grad"}, "`no_need_buffer`"),
        ({}, {"optional": "y"}, "`optional`"),
        ({}, SIGNATURE | {"backward": "h", "invoke": "mul(out_grad, y)"}, "`invoke`"),
        (
            {},
            SIGNATURE | {"backward": "h", "composite": "r(y, out_grad)"},
            "`backward`",
        ),
    ],
)
def test_an_overridden_key_is_a_warning(
    tmp_path, op_keys, backward_keys, expected_text
):
    spec = format_spec(op_keys, backward_keys)
    (diagnostic,) = collect_diagnostics(
        tmp_path, spec + SECOND_ORDER * ("backward" in backward_keys)
    )
    assert diagnostic.severity == "warning"
    assert expected_text in diagnostic.message and "has no effect" in diagnostic.message


def test_discrete_stops_the_gradient_in_a_caller(tmp_path):
    specs = format_op_spec("out = x * 2", name="stopped", extra="  traits: discrete\n")
    package = make_package(
        tmp_path, "discrete_ops", specs + format_op_spec("out = x * stopped(x)")
    )
    x = torch.tensor([1.0, 3.0], requires_grad=True)
    assert not package.stopped(x).requires_grad
    assert torch.autograd.grad(package.f(x).sum(), x)[0].tolist() == [2.0, 6.0]


def test_random_keeps_equal_calls_of_an_invoked_kernel_apart():
    noise = "- op: noise\n  args: (Tensor x)\n  invoke: other.noise(x)\n"
    noise += "  traits: [random]\n"
    caller = format_op_spec("out = noise(x.detach()) - noise(x.detach())")
    fragments, _ = render_fragments(noise + caller)
    assert fragments[-1].code["python/op.py"].count(".noise.default(") == 2
