"""Paddle's spec files, and makers that call hand-written rules."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from torch.nn.functional import layer_norm
from torch.utils._pytree import tree_leaves

from benchmarks.support.packages import import_package, make_package
from gradsmith.codegen.driver.check import check_specs
from gradsmith.codegen.driver.generate import generate_package
from gradsmith.errors import GradsmithError, UnsupportedError
from gradsmith.makers import find_rule
from gradsmith.makers.registry import get_all_rules
from gradsmith.native import toolchain
from tests.support.backends import needs_compiler
from tests.support.specs import (
    CUBE,
    collect_diagnostics,
    format_gradient_spec,
    format_op_spec,
    write_file,
)

TEST_DIRECTORY = Path(__file__).parent
PADDLE_DIRECTORY = Path(
    os.environ.get("PADDLE_YAML") or TEST_DIRECTORY.parents[3] / "shared/paddle_yaml"
)
EAGER_SPECS = [
    PADDLE_DIRECTORY / "ops.yaml",
    PADDLE_DIRECTORY / "backward.yaml",
    PADDLE_DIRECTORY / "inconsistent",
]
needs_paddle = pytest.mark.skipif(
    not PADDLE_DIRECTORY.is_dir(), reason="no Paddle files"
)


@needs_paddle
def test_eager_set_reports_only_its_known_defects():
    catalog = check_specs(EAGER_SPECS)
    assert len(list(catalog.iter_entries())) == 869
    actual = [
        (diagnostic.severity, diagnostic.entry, diagnostic.message.split("`")[-2])
        for diagnostic in catalog.diagnostics.get_all()
    ]
    assert sorted(actual) == [
        ("error", "add_n", "add_n_grad"),
        ("error", "global_gather_grad", "global_gather"),
        ("error", "global_scatter_grad", "global_scatter"),
        ("error", "matmul_double_grad", "transpose_x=false"),
        ("error", "matmul_double_grad", "transpose_y=false"),
        ("error", "minimum_grad", "axis"),
        ("error", "pull_sparse_v2_grad", "pull_sparse_v2"),
        ("error", "push_gpups_sparse", "pull_gpups_sparse"),
        ("warning", "pow_grad", "pow"),
    ]


@needs_paddle
@pytest.mark.parametrize(("name", "entry_count"), [("fused", 89), ("sparse", 96)])
def test_fused_and_sparse_sets_have_no_diagnostics(name, entry_count):
    catalog = check_specs(PADDLE_DIRECTORY.glob(f"{name}_*.yaml"))
    assert len(list(catalog.iter_entries())) == entry_count
    assert catalog.diagnostics.get_all() == []


def test_legacy_paddle_syntax_is_accepted(tmp_path):
    assert not collect_diagnostics(
        tmp_path,
        "- api : f_\n  args : (Tensor x, bool flip = false, bool use_cudnn = true)\n"
        "  output : Tensor(out@SparseCooTensor), Tensor[]{x.size()}\n"
        "  kernel :\n    func : f\n    use_gpudnn : true\n  backward : f_grad\n"
        "- backward_api : f_grad\n"
        "  forward : f (Tensor x, bool flip) -> Tensor(y), Tensor[](rest)\n"
        "  args : (Tensor y_grad, bool flip)\n  output : Tensor(x_grad)\n"
        "  invoke : f_(y_grad, !flip)\n",
    )


def test_gradient_chain_of_invoked_paddle_function_is_external(tmp_path):
    assert not collect_diagnostics(
        tmp_path,
        "- op : f\n  args : (Tensor x)\n  invoke : f_impl(x)\n  backward : g\n"
        "- backward_op : g\n  args : (Tensor out_grad)\n  output : Tensor(x_grad)\n"
        "  invoke : g_impl(out_grad, x_grad)\n  backward : h\n"
        "- backward_op : h\n  kernel : {func : h}\n",
    )


@pytest.fixture(scope="module")
def package_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("paddle") / "paddle_ops"
    specs = (
        EAGER_SPECS
        if PADDLE_DIRECTORY.is_dir()
        else [TEST_DIRECTORY / "paddle_style.yaml"]
    )
    generate_package(specs, path, skip_invalid=True)
    return path


@pytest.fixture(scope="module")
def package(package_directory):
    package = import_package(package_directory)
    rules = package.rules
    rules.tanh_grad.define(lambda out, out_grad, _: out_grad * (1 - out * out))

    @rules.tanh_double_grad.define
    def compute_tanh_double_grad(y, dy, ddx, needs_y, needs_dy):
        return -2 * y * dy * ddx, ddx * (1 - y * y)

    @rules.concat_grad.define
    def compute_concat_grad(x, out_grad, axis, needs_x):
        assert needs_x == [True, False, True]
        return out_grad.split([tensor.shape[axis] for tensor in x], axis)

    @rules.tile_grad.define
    def compute_tile_grad(x, out_grad, repeat_times, needs_x):
        return out_grad.view(repeat_times[0], len(x), repeat_times[1], -1).sum([0, 2])

    @rules.layer_norm_grad.define
    def compute_layer_norm_grad(
        x, scale, bias, mean, variance, out_grad, epsilon, axis, *needs
    ):
        rstd = (variance + epsilon).rsqrt()
        y, g = (x - mean) * rstd, out_grad if scale is None else out_grad * scale
        x_grad = (g - g.mean(-1, True) - y * (g * y).mean(-1, True)) * rstd
        return x_grad, out_grad * y, out_grad

    return package


def make_sample(phase, *shape):
    return (torch.arange(shape[0] * shape[1]).double() + phase).sin().view(shape)


X, G, H = (make_sample(phase, 2, 3) for phase in range(3))


def compute_expected_gradients():
    def compute_vjp(function, cotangent, *inputs):
        return torch.func.vjp(function, *inputs)[1](cotangent)

    return [
        *compute_vjp(torch.tanh, G, X),
        *compute_vjp(lambda y, g: g * (1 - y * y), H, X.tanh(), G),
        *compute_vjp(lambda x, h: torch.cat([x, G, h], 1), make_sample(3, 2, 9), X, H),
        *compute_vjp(lambda x: x.tile(1, 2), make_sample(3, 2, 6), X),
        *compute_vjp(lambda x, scale: layer_norm(x, [3], scale), G, X, H[0]),
        *compute_vjp(lambda x: layer_norm(x, [3]), G, X),
    ]


def run_maker(op, *call):
    grads = find_rule(f"paddle_ops::{op}").maker(*call).run()
    return [grad for grad in tree_leaves(grads) if grad is not None]


def test_python_rule_bodies_match_eager_gradients(package):
    norm_outputs_and_grads = [None, X.mean(-1, True), X.var(-1, False, True)], [
        G,
        None,
        None,
    ]
    axis, repeat_times, needs_concat_grads = (
        torch.tensor([1]),
        torch.tensor([1, 2]),
        [True, False, True],
    )
    actual = [
        *run_maker("tanh", [X], [X.tanh()], [G], [True]),
        *run_maker("tanh_grad", [X.tanh(), G], [None], [H], [True, True]),
        *run_maker(
            "concat",
            [[X, G, H], axis],
            [None],
            [make_sample(3, 2, 9)],
            [needs_concat_grads, False],
        ),
        *run_maker(
            "tile", [X, repeat_times], [None], [make_sample(3, 2, 6)], [True, False]
        ),
        *run_maker(
            "layer_norm",
            [X, H[0], None, 1e-5, 1],
            *norm_outputs_and_grads,
            [True, True, False, False, False],
        ),
        *run_maker(
            "layer_norm",
            [X, None, None, 1e-5, 1],
            *norm_outputs_and_grads,
            [True, False, False, False, False],
        ),
    ]
    torch.testing.assert_close(actual, compute_expected_gradients())


@needs_compiler
@pytest.mark.slow
def test_cpp_rule_bodies_compile_and_match_eager_gradients(package_directory, tmp_path):
    includes = [
        *sorted(package_directory.glob("cpp/*.h")),
        TEST_DIRECTORY / "paddle_bodies.cpp",
    ]
    main = write_file(
        tmp_path, "".join(f'#include "{path}"\n' for path in includes), "main.cpp"
    )
    sources = [main, package_directory / "cpp/rules.cpp"]
    flags = [*toolchain.get_compile_flags(), *toolchain.get_link_flags()]
    program = tmp_path / "program"
    command = [*toolchain.get_compiler_command(), *sources, *flags, "-o", program]
    subprocess.run(command, check=True)
    result = subprocess.run([program], capture_output=True, text=True, check=True)
    actual = [list(map(float, line.split())) for line in result.stdout.splitlines()]
    expected = [grad.flatten().tolist() for grad in compute_expected_gradients()]
    torch.testing.assert_close(actual, expected)
    assert "`erf_grad` has no C++ body" in result.stderr


@needs_paddle
def test_every_valid_composite_has_a_maker_and_no_operator(package):
    makers = {
        rule.maker.rule
        for rule in get_all_rules()
        if rule.op.startswith("paddle_ops::")
    }
    composites = {
        rule.name
        for rule in check_specs(EAGER_SPECS).backward_ops.values()
        if rule.composite
    }
    assert len(composites) == 69
    assert makers == composites - {"matmul_double_grad", "minimum_grad"}
    assert not hasattr(torch.ops.paddle_ops, "tanh")


def test_missing_or_mismatched_rule_body_raises(package):
    call = ("erf", [X], [None], [G], [True])
    with pytest.raises(UnsupportedError, match=r"@paddle_ops.rules.erf_grad.define"):
        run_maker(*call)
    with pytest.raises(GradsmithError, match=r"must take \(x, out_grad, needs_x\)"):
        package.rules.erf_grad.define(lambda x: x)
    package.rules.erf_grad.define(lambda *_: (G, G))
    with pytest.raises(GradsmithError, match=r"must return \(x_grad: Tensor\)"):
        run_maker(*call)


def test_calls_of_one_rule_must_have_equal_types(tmp_path):
    other_spec = CUBE.replace(
        "x_grad = out_grad * x * x * 3", "by_hand(out_grad, x_grad)"
    )
    (diagnostic,) = collect_diagnostics(
        tmp_path, format_gradient_spec("by_hand(x, out_grad, x_grad)") + other_spec
    )
    assert "`by_hand` is called with other types" in diagnostic.message


@pytest.fixture(scope="module")
def hand_written_package(tmp_path_factory):
    specs = format_gradient_spec(
        "square_grad(x, reference, out_grad, x_grad)",
        "(Tensor x, Tensor reference)",
        "  no_need_buffer: reference\n",
    )
    specs += format_op_spec("out = sin(f(x, x.detach()))", name="caller")
    reserved_arguments = "(Tensor new, Scalar self, IntArray rt, float aten = 2)"
    specs += format_op_spec(
        "out = reshape(new, rt) * self * aten", reserved_arguments, "delete"
    )
    package = make_package(tmp_path_factory.mktemp("by_hand"), "by_hand", specs)
    package.rules.square_grad.define(lambda x, reference, grad, _: 2 * x * grad)
    return package


def test_a_new_op_may_have_a_hand_written_gradient(hand_written_package):
    x, reference = X.clone().requires_grad_(), G.clone()
    assert torch.autograd.gradcheck(hand_written_package.caller, x)
    assert torch.autograd.gradgradcheck(
        lambda x: hand_written_package.f(x, reference), x
    )
    out = hand_written_package.f(x, reference)
    reference.zero_()  # Its values were not saved, so this is allowed.
    torch.testing.assert_close(torch.autograd.grad(out, x, G)[0], 2 * X * G)


def test_attributes_of_a_new_op_may_be_tensors(hand_written_package):
    scale = torch.tensor(3.0)
    for shape in ([3, 2], torch.tensor([3, 2]), [3, torch.tensor(2)]):
        torch.testing.assert_close(
            hand_written_package.delete(X, scale, shape), X.view(3, 2) * 6
        )
    with pytest.raises(UnsupportedError, match="`self` is an attribute"):
        hand_written_package.delete(X, scale.requires_grad_(), [6])
    with pytest.raises(GradsmithError, match="`self` is one number"):
        hand_written_package.delete(X, X, [6])
