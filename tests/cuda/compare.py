"""Compares a training step through the graphs with an eager step, on the GPU."""

import copy
from contextlib import nullcontext

import torch
from torch import nn

from gradsmith import build_backward
from tests.support.compare import flatten_tensors, observe_step

#: The maximum norm of a tensor's error, relative to the norm of the expected tensor.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 2e-2}


def sample_cuda_tensor(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def assert_close_in_norm(actual, expected, dtype):
    """Assert that each tensor of `actual` is within `TOLERANCES[dtype]` of `expected`.

    Each norm counts as at least 1% of the largest, because some gradients, such as that of
    an attention key's bias, consist only of rounding error.
    """
    pairs = list(zip(flatten_tensors(actual), flatten_tensors(expected), strict=True))
    norms = [expected_tensor.double().norm().item() for _, expected_tensor in pairs]
    for index, (actual_tensor, expected_tensor) in enumerate(pairs):
        assert (actual_tensor.shape, actual_tensor.dtype) == (
            expected_tensor.shape,
            expected_tensor.dtype,
        ), index
        error = (actual_tensor.double() - expected_tensor.double()).norm().item()
        assert error <= TOLERANCES[dtype] * max(norms[index], max(norms) / 100), index


def assert_steps_match(
    call, model, reference_model, args, kwargs, dtype, context=nullcontext
):
    """Compare a step of `call`, which uses the state of `model`, with `reference_model`."""

    def run_step(function, owner):
        if isinstance(owner, nn.Module):
            owner.zero_grad()

        def forward(*args, **kwargs):
            with context():
                return function(*args, **kwargs)

        return observe_step(forward, owner, *copy.deepcopy((args, kwargs)))

    actual, expected = run_step(call, model), run_step(reference_model, reference_model)
    assert actual["requires_grad"] == expected["requires_grad"]
    for key in ("outputs", "gradients", "buffers"):
        assert_close_in_norm(actual[key], expected[key], dtype)


def assert_matches_eager(
    model, args=(), kwargs=None, dtype=torch.float32, context=nullcontext, **options
):
    """Compare the graphs of `model` with eager mode, and return the forward op names."""
    reference_model = copy.deepcopy(model)
    with context():
        graphs = build_backward(model, args, kwargs, strict=True, **options)
    assert_steps_match(
        graphs.module(), model, reference_model, args, kwargs or {}, dtype, context
    )
    return {str(node.target) for node in graphs.forward.graph.nodes}
