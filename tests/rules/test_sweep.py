"""A seeded subset of the OpInfo sweep. `make sweep` runs all of it."""

import random

import pytest
import torch

from gradsmith.makers.registry import find_rule
from tests.rules.sweep import WRONG, find_differentiable_ops, make_programs, run_mode

#: docs/coverage.md says why these raise on some samples.
UNSUPPORTED_OPS = {
    "cov",
    "narrow",
    "tensor_split",
    "to_sparse",
    "sparse.mm.reduce",
    "sparse.sampled_addmm",
    "nn.functional.linear_cross_entropy.chunked",
    "nn.functional.linear_cross_entropy.chunked_none",
}
COMPLEX_OP_PATTERNS = [
    "abs",
    "div.no_*",
    "fft.fft",
    "linalg.[cq]*",
    "linalg.solve",
    "pow",
    "sgn",
]


def find_unexpected_failures(ops, mode, dtype=torch.float64):
    return {
        op.full_name: str(failure)
        for op in ops
        for failure in run_mode(make_programs(op, 1, dtype), mode)[0]
        if failure.kind == WRONG or op.full_name not in UNSUPPORTED_OPS
    }


@pytest.mark.parametrize(
    "mode", ["strict", "primitives", pytest.param("second", marks=pytest.mark.slow)]
)
def test_sampled_ops_have_no_unexpected_failure(mode):
    ops = random.Random(mode).sample(find_differentiable_ops(), 80)
    assert find_unexpected_failures(ops, mode) == {}


def test_complex_rules_match_eager():
    ops = find_differentiable_ops(COMPLEX_OP_PATTERNS, torch.complex128)
    assert find_unexpected_failures(ops, "strict", torch.complex128) == {}


@pytest.mark.parametrize("mode", ["strict", "second"])
def test_sweep_detects_wrong_rule(mode, monkeypatch):
    (op,) = find_differentiable_ops(["sin"])
    programs = make_programs(op, 1)
    assert run_mode(programs, mode)[0] == []
    maker = find_rule("aten::sin").maker
    bind = maker.bind
    monkeypatch.setattr(
        maker, "bind", lambda self, name, grad: bind(self, name, 2 * grad)
    )
    assert [failure.kind for failure in run_mode(programs, mode)[0]] == [WRONG]
