"""The ops of ops.yaml as functions of (x, w), with references in plain PyTorch."""

import torch

OP_NAMES = ["derived", "written", "listed", "paired"]


def multiply_optional(tensor, weight):
    return tensor if weight is None else tensor * weight


def get_op_and_reference(ops, name):
    """Return the op `name` of the package `ops`, and its reference implementation."""
    derived, written, listed, paired = ops.derived, ops.written, ops.listed, ops.paired

    def call_listed(x, w):
        out, squares = listed([x, x * 0.5], w)
        return out + squares[1]

    def compute_paired_reference(x, w):
        centered = x - x.mean(-1, keepdim=True)
        return multiply_optional(centered.sin(), w) + centered.square()

    return {
        "derived": (
            lambda x, w: derived(x, w),
            lambda x, w: multiply_optional(x.tanh() * x * 1.5, w),
        ),
        "written": (
            lambda x, w: written(x, w),
            lambda x, w: multiply_optional(x.exp(), w),
        ),
        "listed": (
            call_listed,
            lambda x, w: multiply_optional(x.sin() + (x / 2).sin(), w) + x * x / 4,
        ),
        "paired": (lambda x, w: torch.add(*paired(x, w)), compute_paired_reference),
    }[name]


def make_inputs():
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, dtype=torch.float64, generator=generator)
        for shape in ((2, 5), (5,))
    ]
