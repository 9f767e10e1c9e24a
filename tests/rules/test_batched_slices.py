"""Per-sample gradients of a formula that slices with bounds that are out of range."""

import itertools

import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from benchmarks.support.packages import make_package

SPECS = """
- op: sum_slice
  args: (Tensor x, int start, int end, int step)
  composite: out = x[..., start:end:step].sin().sum()
"""


def test_batched_gradient_of_a_slice_matches_eager(tmp_path):
    op = make_package(tmp_path, "batched_slice_ops", SPECS).sum_slice
    x = torch.randn(
        2, 5, generator=torch.Generator().manual_seed(0), requires_grad=True
    )
    for start, end, step in itertools.product(
        (-9, -2, 0, 3, 9), (-9, -1, 2, 9), (1, 2)
    ):
        (expected,) = torch.autograd.grad(x[..., start:end:step].sin().sum(), x)
        assert_close(
            vmap(grad(op), (0, None, None, None))(x, start, end, step), expected
        )
