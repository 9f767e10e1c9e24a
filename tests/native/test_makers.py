"""The C++ makers of PyTorch's ops."""

from pathlib import Path

import pytest
import torch

from benchmarks.support.models import MODELS
from gradsmith import build_backward, generated
from gradsmith.errors import UnsupportedError
from gradsmith.makers import find_rule
from gradsmith.native import makers
from gradsmith.native.build import build_library
from gradsmith.native.library import find_library
from gradsmith.native.makers import run_cpp_maker
from tests.integration.test_models import FLOAT32, make_double_model
from tests.support.backends import needs_compiler
from tests.support.compare import assert_matches_eager

pytestmark = [needs_compiler, pytest.mark.slow]
PACKAGE = Path(generated.__path__[0], "aten")


@pytest.fixture(scope="module", autouse=True)
def full_library():
    """Compile every maker. tests/verify compares each with the Python maker."""
    return build_library(PACKAGE)


def test_a_maker_needs_only_its_own_unit(full_library, monkeypatch):
    def find_unit_library(package, unit=None):
        return unit and find_library(package, unit)

    monkeypatch.setattr(makers, "find_library", find_unit_library)
    for cached in ("_load_module_library", "_register_maker_operator"):
        monkeypatch.setattr(makers, cached, getattr(makers, cached).__wrapped__)
    x = torch.tensor([0.0])
    rule = find_rule("aten::sin")
    assert run_cpp_maker(rule, [x], [x], [x + 2], [True])[0].tolist() == [2]
    library = find_library(PACKAGE, rule.package.rpartition(".")[2]).read_bytes()
    assert b"SinGrad" in library and b"ConvolutionGrad" not in library
    assert full_library.is_file()


@pytest.mark.parametrize("name", MODELS)
def test_models_match_eager(name):
    model, inputs = make_double_model(name)
    assert_matches_eager(model, (), inputs, FLOAT32, strict=True, makers="cpp")


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_composites_match_eager(name):
    model, inputs = make_double_model(name)
    assert_matches_eager(
        model, (), inputs, FLOAT32, strict=True, makers="cpp", primitives=True
    )


def test_sizes_stay_symbolic():
    def compute_loss(x):
        return torch.cat([x.mean(0, keepdim=True), x.tanh()]).reshape(-1)[1:].sum()

    example, shapes = torch.randn(4, 3, requires_grad=True), [
        {0: torch.export.Dim("rows")}
    ]
    graphs = build_backward(
        compute_loss, (example,), dynamic_shapes=shapes, makers="cpp"
    )
    x = torch.randn(7, 3, requires_grad=True)
    _, *saved = graphs.forward(x)
    torch.testing.assert_close(
        graphs.backward(*saved, torch.ones(())), torch.autograd.grad(compute_loss(x), x)
    )


def test_unneeded_list_gradients_are_none_and_unsupported_dtypes_raise():
    tensors = [torch.ones(1), torch.ones(2)]
    call = (
        [tensors, 0],
        [torch.cat(tensors)],
        [torch.arange(3.0)],
        [[False, True], False],
    )
    (first, second), _ = run_cpp_maker(find_rule("aten::cat"), *call)
    assert first is None and second.tolist() == [1, 2]
    z = torch.ones(2, dtype=torch.complex64)
    with pytest.raises(UnsupportedError, match="complex"):
        run_cpp_maker(find_rule("aten::relu"), [z], [z], [z], [True])
