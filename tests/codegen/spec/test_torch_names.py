"""`torch.NAME`, `F.NAME` and `x.NAME` resolve to PyTorch's function, or give a located error."""

import inspect
import itertools
import os
import random
import re

import pytest
import torch

from benchmarks.support.packages import make_package
from gradsmith.codegen.driver.check import check_specs
from gradsmith.codegen.spec import torch_exports, torch_names
from gradsmith.codegen.spec.catalog import Catalog
from gradsmith.codegen.spec.diagnostics import DiagnosticEngine
from gradsmith.codegen.spec.source_files import TORCH_SET, read_library
from tests.codegen.spec.export_table import MODULES, list_exports
from tests.codegen.spec.torch_cases import CALLS, list_calls, make_tensors
from tests.codegen.spec.torch_oracle import (
    EAGER_SCOPE,
    RejectedCall,
    compare_call,
    compare_gradients,
    load_call,
)
from tests.codegen.spec.torch_samples import generate_calls, list_accepted_names
from tests.support.specs import collect_diagnostics, format_op_spec, write_file

SAMPLE_COUNT = int(os.environ.get("GRADSMITH_SAMPLES_PER_NAME", "1"))
#: Their OpInfo samples cannot be compared, so `CALLS` covers them.
UNSAMPLED = {
    *("empty", "empty_like", "new_empty"),  # Uninitialized values.
    "batch_norm",  # Inputs without a channel dimension.
    *("fractional_max_pool2d", "fractional_max_pool3d"),  # Empty samples draw nothing.
    "triplet_margin_with_distance_loss",  # A module is an argument.
    "eig",  # Several complex outputs.
    "cov",  # float32 weights, whose gradients cancel to rounding errors.
    "embedding_bag",  # The arguments are in a deprecated order.
    *("svd", "vander"),  # Eager's gradient is arbitrary, or raises.
    "as_strided_scatter",  # Eager's gradient is wrong: see docs/coverage.md.
}
#: These raise in eager mode.
REMOVED = ("torch.cholesky", "Tensor.cholesky")
#: Private and backend-specific bindings. tests/rules/ checks their specs against the schemas.
BACKEND_BINDING = re.compile(r"_|cudnn_|miopen_|mkldnn_")
#: Ops of the specs with the names of PyTorch's functions, and different semantics.
SHADOWING_SPECS = "".join(
    format_op_spec("out = x * 100", arguments, name)
    for name, arguments in {
        "softplus": "(Tensor x)",
        "softmax": "(Tensor x, int dim)",
        "cross_entropy": "(Tensor x, Tensor target)",
        "mT": "(Tensor x)",
        "t": "(Tensor x)",
        "erfinv": "(Tensor x)",
        "gcd": "(Tensor x, Tensor y)",
        "my_scale": "(Tensor x)",
    }.items()
)


def select_tensors(call):
    tensors = make_tensors()
    return {name: tensors[name] for name in tensors if re.search(rf"\b{name}\b", call)}


@pytest.mark.parametrize("module", MODULES)
def test_the_export_table_matches_the_installed_torch(module):
    bindings, others = list_exports(module)
    hint = "run `python -m tests.codegen.spec.export_table`"
    assert set(torch_exports.ATEN_BINDINGS[module].split()) == bindings, hint
    assert set(torch_exports.OTHER_CALLABLES[module].split()) == others, hint


def test_the_allowlists_name_only_exported_functions():
    names = {*torch_names.ATEN_HELPERS, *torch_names.ALIASES}
    assert names <= set(list_accepted_names())
    assert all(map(torch_names.is_exported, torch_names.FORMULA_BUILTINS))


def test_definitions_have_the_signatures_of_python_functions():
    catalog = Catalog(read_library(TORCH_SET), TORCH_SET, DiagnosticEngine())
    assert not catalog.diagnostics.get_all()
    compared_count = 0
    for helper in catalog.iter_entries():
        module, _, name = helper.name.partition("_")
        function = getattr(MODULES[module], name) if module != "shared" else None
        if module != "F" or not inspect.isfunction(function):
            continue
        parameters = dict(inspect.signature(function).parameters)
        if "kwargs" in parameters:  # A dispatcher on `return_indices`.
            continue
        for unsupported_name in ("out", "options", "distance_function"):
            parameters.pop(unsupported_name, None)
        assert [argument.name for argument in helper.signature.inputs] == list(
            parameters
        ), name
        for argument in helper.signature.inputs:
            expected = parameters[argument.name].default
            assert argument.has_default == (expected is not inspect.Parameter.empty)
            if argument.has_default:
                assert argument.default in (expected, (expected,)), name
        compared_count += 1
    assert compared_count > 30


def test_definitions_lower_with_arguments_that_are_not_constant(tmp_path):
    specs = ""
    for index, helper in enumerate(
        Catalog(read_library(TORCH_SET), "all", DiagnosticEngine()).iter_entries()
    ):
        module, _, name = helper.name.partition("_")
        if module == "shared" or helper.signature.result_type.kind != "Tensor":
            continue
        first, *others = (argument.name for argument in helper.signature.inputs)
        arguments = [f"{argument}={argument}" for argument in others]
        prefix = {"Tensor": first, "linalg": "torch.linalg", "fft": "torch.fft"}.get(
            module, module
        )
        call = (
            f"{prefix}.{name}({', '.join([first] * (module != 'Tensor') + arguments)})"
        )
        specs += format_op_spec(
            f"out = {call}", helper.signature.args_text, f"f{index}"
        ).replace("- op:", "- helper:")
    assert not check_specs([write_file(tmp_path, specs)]).diagnostics.get_all()


@pytest.mark.parametrize("call", list_calls())
def test_a_call_matches_eager(call):
    assert compare_call(call, select_tensors(call))


@pytest.mark.parametrize("prefix", ["F.", ""])
def test_binary_cross_entropy_rejects_unequal_shapes(prefix):
    tensors = {"x": torch.rand(3, 1), "y": torch.rand(3, 4)}
    call = f"{prefix}binary_cross_entropy(x, y)"
    composite, _ = load_call(call, tensors, tensors["x"], "", is_random=False)
    with pytest.raises(ValueError, match="must have the same shape"):
        composite(*tensors.values())


@pytest.mark.parametrize(
    "name", ["binary_cross_entropy", "binary_cross_entropy_with_logits"]
)
def test_binary_cross_entropy_differentiates_its_weight(name):
    tensors = select_tensors("prob y")
    call = f"F.{name}(prob, prob * prob, y)"
    prob, y = tensors["prob"], tensors["y"]
    loss = getattr(EAGER_SCOPE["F"], name)(prob, prob * prob, reduction="none")
    expected = (loss * y).mean()
    _, maker = load_call(call, tensors, expected, "", is_random=False)
    compare_gradients(maker, list(tensors.values()), [expected])


@pytest.mark.parametrize("module", MODULES)
def test_every_accepted_name_matches_eager_on_opinfo_samples(module, subtests):
    for canonical_name in list_accepted_names():
        name = canonical_name.removeprefix(f"{module}.")
        if name == canonical_name or canonical_name in REMOVED:
            continue
        calls = [] if name in UNSAMPLED else generate_calls(canonical_name)
        calls = list(itertools.islice(calls, 6 * SAMPLE_COUNT))
        random.Random(canonical_name).shuffle(calls)
        compared_count = 0
        for call, tensors in calls:
            try:
                compared_count += compare_call(call, tensors)
            except RejectedCall:
                continue
            except Exception as error:
                shapes = [tuple(tensor.shape) for tensor in tensors.values()]
                error.add_note(f"in {call}, with shapes {shapes}")
                with subtests.test(call):
                    raise
            if compared_count == SAMPLE_COUNT:
                break
        if not (compared_count or BACKEND_BINDING.match(name)):
            prefix = r"(?<!torch)(?<!F)" if module == "Tensor" else module
            with subtests.test(canonical_name):
                assert re.search(rf"{prefix}\.{name}\(", CALLS), "no call compares it"


@pytest.mark.parametrize(
    "call",
    [
        *("F.softplus(x)", "F.cross_entropy(x, label)", "torch.softmax(x, 0)"),
        *("x.softmax(0)", "x.T", "x.mT", "x.t()", "torch.special.erfinv(prob)"),
    ],
)
def test_an_op_of_the_specs_does_not_shadow_pytorch(call):
    assert compare_call(call, select_tensors(call), SHADOWING_SPECS)


@pytest.mark.parametrize(
    "call",
    [
        "softplus(x)",
        "x.softplus()",
        "torch.my_scale(x)",
        "F.my_scale(x)",
        "x.my_scale()",
    ],
)
def test_name_that_pytorch_lacks_resolves_to_the_specs(call):
    x = torch.arange(3.0)
    composite, _ = load_call(call, {"x": x}, x, SHADOWING_SPECS, is_random=False)
    assert composite(x).tolist() == [0, 100, 200]


@pytest.mark.parametrize("call", ["torch.cholesky(x, True)", "x.cholesky(upper=True)"])
def test_removed_function_keeps_its_semantics(call):
    x = torch.tensor([[4.0, 2.0], [2.0, 10.0]])
    composite, _ = load_call(call, {"x": x}, x, "", is_random=False)
    assert composite(x).tolist() == [[2, 1], [0, 3]]


def test_a_rule_for_an_aten_op_makes_its_binding_available():
    specs = "- op: gcd\n  args: (Tensor x, Tensor other)\n"
    specs += "  kernel: {func: aten.gcd}\n  traits: discrete\n"
    call = "torch.gcd(label, other=label * 2)"
    assert compare_call(call, select_tensors(call), specs)


@pytest.mark.parametrize(
    ("call", "message", "fix"),
    [
        ("torch.gcd(x, x)", "not supported", "write `gcd(...)`"),
        ("x.gcd(x)", "not supported", "write `gcd(...)`"),
        ("torch.sum([x, x])", "does not take (Tensor[])", "write `sum(...)`"),
        ("torch.sqrt(2.0)", "does not take (float)", "write `sqrt(...)`"),
        ("torch.range(0, 3)", "not supported", "write `range(...)`"),
        ("F.rms_norm(x, x)", "does not take", "write `rms_norm(...)`"),
        ("F.layer_norm(x)", "`normalized_shape` is missing", "write `layer_norm(...)`"),
        ("F.mse_loss(x, x, 1)", "`size_average` must be bool", "reduction"),
        ("F.relu(x, inplace=True)", "these arguments", "remove inplace=True"),
        ("F.embedding(x, x, max_norm=1.0)", "these arguments", "remove max_norm"),
        ("F.one_hot(x)", "these arguments", "pass num_classes"),
        ("F.batch_norm(x, x, x, training=True)", "these arguments", "pass None"),
        ("torch.norm(x, 'max')", "these arguments", "'fro'"),
        ("torch.linalg.polar(x, x)", "does not take", "call it as"),
    ],
)
def test_an_unsupported_call_is_a_located_error(tmp_path, call, message, fix):
    (diagnostic,) = collect_diagnostics(
        tmp_path, format_op_spec(f"out = {call}") + SHADOWING_SPECS
    )
    assert (diagnostic.location.line, diagnostic.location.column) == (4, 11)
    assert diagnostic.severity == "error"
    assert message in diagnostic.message
    assert fix in diagnostic.fix


def test_a_generated_op_matches_eager_with_runtime_attributes(tmp_path):
    formula = (
        "hidden = F.rms_norm(F.softplus(F.embedding(label, x), beta), [4])\n"
        "loss = F.cross_entropy(hidden, label, reduction=mode, label_smoothing=smoothing)\n"
        "out = loss * torch.linalg.norm(x[0], 2)"
    )
    arguments = "(Tensor x, Tensor label, float beta, str mode, float smoothing)"
    specs = format_op_spec(formula, arguments, extra="  non_differentiable: label\n")
    package = make_package(tmp_path, "qualified_ops", specs)
    for mode, smoothing in itertools.product(("none", "mean", "sum"), (0.0, 0.2)):
        inputs = select_tensors("x label")
        inputs |= {"beta": 2.0, "mode": mode, "smoothing": smoothing}
        scope = EAGER_SCOPE | inputs
        exec(formula, scope)
        torch.testing.assert_close(package.f(**inputs), scope["out"])
        values = tuple(inputs.values())
        assert torch.autograd.gradcheck(package.f, values, fast_mode=True)
        assert torch.autograd.gradgradcheck(package.f, values, fast_mode=True)


def test_random_functions_match_eager_under_one_seed(tmp_path):
    calls = [
        *("F.dropout1d(cube)", "F.alpha_dropout(cube, 0.3, True)"),
        *("F.gumbel_softmax(cube, hard=True)", "F.rrelu(cube, training=True)"),
        "F.scaled_dot_product_attention(cube, cube, cube, dropout_p=0.5)",
    ]
    specs = "".join(
        format_op_spec(f"out = {call}", "(Tensor cube)", f"f{index}")
        for index, call in enumerate(calls)
    )
    package = make_package(tmp_path, "random_function_ops", specs)
    cube = make_tensors()["cube"]

    def compute_results(function):
        torch.manual_seed(0)
        out = function(cube)
        return out, torch.autograd.grad(out, cube, cube.cos())

    for index, call in enumerate(calls):
        torch.testing.assert_close(
            compute_results(getattr(package, f"f{index}")),
            compute_results(eval(f"lambda cube: {call}", EAGER_SCOPE)),
        )
