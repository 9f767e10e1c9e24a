"""Spec helpers that are named after PyTorch functions have the same semantics."""

import importlib

import pytest
import torch
from torch.testing import assert_close

from gradsmith.cli import main
from gradsmith.errors import UnsupportedError

FORMULAS = [
    "x.narrow(1, -3, 2) * x.chunk(2, -1)[1]",
    "x.split([1, 3], 1)[1].flatten()",
    "x.unflatten(-1, [2, 2]).movedim(0, -1)",
    "x.repeat_interleave(2, dim=1)",
    "x.flatten().view_as(x) + x[0].expand_as(x)",
    "x.clip(0.3, 0.8) + torch.max(x, 1 - x)",
    "x.var(-1, unbiased=False) + x.std(-1) + x.var()",
    "x.norm(dim=-1) + x.norm(p=1)",
    "torch.outer(x[0], x[1])",
    "x * F.one_hot(x.argsort(-1)[:, 0], 4)",
    "torch.special.ndtr(x) + torch.special.log_ndtr(x) + torch.special.ndtri(x)",
    "torch.special.erfcx(x) + torch.special.expit(x) + torch.special.gammaln(x)",
    "torch.special.entr(x) + torch.special.xlog1py(x, x)",
    "torch.special.i0e(x) + torch.special.i1(x) + torch.special.i1e(x)",
    "torch.view_as_real(torch.polar(x, x * x) * torch.complex(x, 1 - x))",
    "torch.complex(x, x * x).exp().abs() + torch.complex(x, x * x).angle()",
    "torch.inverse(x[:, :3]) + torch.linalg.solve(x[:, 1:], x[:, :3])",
    "torch.linalg.vector_norm(x, 3, dim=0) + x.cumprod(0).prod(0)",
]
UNSUPPORTED_FORMULA = "torch.complex(x, x).logsumexp([0]).abs()"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    directory = tmp_path_factory.mktemp("names")
    entries = [
        f"- op: formula_{index}\n  args: (Tensor x)\n  composite: out = {formula}\n"
        for index, formula in enumerate([*FORMULAS, UNSUPPORTED_FORMULA])
    ]
    spec = directory / "names.yaml"
    spec.write_text("".join(entries))
    assert main(["generate", str(spec), "-o", str(directory / "torch_names")]) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        return importlib.import_module("torch_names")


def test_complex_intermediate_raises_in_real_only_rule(package):
    op, x = getattr(package, f"formula_{len(FORMULAS)}"), torch.ones(
        2, requires_grad=True
    )
    with pytest.raises(UnsupportedError, match="complex"):
        op(x).sum().backward()
    with pytest.raises(UnsupportedError, match="complex"):
        torch.func.jvp(op, (x,), (x,))


def test_formulas_match_eager(package):
    torch.manual_seed(0)
    x = torch.rand(3, 4, dtype=torch.float64, requires_grad=True)
    for index, formula in enumerate(FORMULAS):
        expected = eval(formula, {"torch": torch, "F": torch.nn.functional, "x": x})
        actual = getattr(package, f"formula_{index}")(x)
        weights = torch.rand_like(expected)
        grads = [
            torch.autograd.grad(output, x, weights) for output in (actual, expected)
        ]
        assert_close((actual, grads[0]), (expected, grads[1]), msg=formula)
