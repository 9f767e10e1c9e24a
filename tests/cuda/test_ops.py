"""Generated ops on the GPU, where they run as composites."""

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.testing import assert_close

import gradsmith
from tests.cuda.compare import (
    assert_close_in_norm,
    assert_matches_eager,
    sample_cuda_tensor,
)
from tests.eager.cases import OP_NAMES, get_op_and_reference, make_inputs
from tests.eager.transforms import TRANSFORMS
from tests.rules.samples import compute_derivatives


def apply_rotary_embedding(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def make_labels(x):
    return torch.arange(len(x), device=x.device) % x.shape[-1]


def make_mask(x):
    return make_labels(x)[:, None] < torch.arange(x.shape[-1], device=x.device)


#: name -> (function from a matrix and a vector to the op's arguments, eager reference)
BUILT_IN = {
    "swiglu": (lambda x, w: (x, w), lambda x, w: F.silu(x) * w),
    "geglu": (lambda x, w: (x, w), lambda x, w: F.gelu(x) * w),
    "bias_gelu": (lambda x, w: (x, w), lambda x, w: F.gelu(x + w)),
    "softcap": (lambda x, w: (x, 2.0), lambda x, cap: (x / cap).tanh() * cap),
    "round_ste": (
        lambda x, w: (x,),
        lambda x: x.round().detach() + (x - x.detach()) * (x.abs() <= 1),
    ),
    "rotary_embedding": (lambda x, w: (x, w, w * 2), apply_rotary_embedding),
    "scaled_masked_softmax": (
        lambda x, w: (x, make_mask(x), 0.5),
        lambda x, mask, scale: (x * scale).masked_fill(mask, -torch.inf).softmax(-1),
    ),
    "cross_entropy": (
        lambda x, w: (x, make_labels(x)),
        lambda x, target: F.cross_entropy(x, target, reduction="none"),
    ),
    "rms_norm": (lambda x, w: (x, w), lambda x, w: F.rms_norm(x, [16], w, 1e-6)),
    "add_rms_norm": (
        lambda x, w: (x, x.flip(0), w),
        lambda x, y, w: (F.rms_norm(x + y, [16], w, 1e-6), x + y),
    ),
    "layer_norm": (lambda x, w: (x, w), lambda x, w: F.layer_norm(x, [16], w)),
}


def make_op_and_reference(name):
    """Return both as functions from a matrix and a vector to a list of outputs."""
    make_arguments, reference = BUILT_IN[name]

    def wrap(op):
        def call(x, w):
            outputs = op(*make_arguments(x, w))
            return list(outputs) if isinstance(outputs, tuple) else [outputs]

        return call

    return wrap(getattr(gradsmith.ops, name)), wrap(reference)


def make_matrix_and_vector(dtype):
    torch.manual_seed(0)
    return sample_cuda_tensor(6, 16, dtype=dtype), sample_cuda_tensor(16, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", BUILT_IN)
def test_derivatives_and_graphs_match_reference(name, dtype):
    inputs, functions = make_matrix_and_vector(dtype), make_op_and_reference(name)
    order = 2 if dtype == torch.float64 else 1
    assert_close_in_norm(
        *[compute_derivatives(function, inputs, order) for function in functions], dtype
    )
    for primitives in (False, True):
        assert_matches_eager(functions[0], inputs, {}, dtype, primitives=primitives)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "round_ste"])
def test_function_transforms_match_reference(name):
    x, w = (tensor.detach() for tensor in make_matrix_and_vector(torch.float64))

    def apply_transforms(function):
        def compute_loss(x, w):
            return function(x, w)[0].sin().sum()

        batched = func.vmap(func.grad(compute_loss, (0, 1)), (0, None))
        tangents = func.jvp(function, (x, w), (x.cos(), w.sin()))[1]
        return (
            batched(torch.stack([x, 2 * x]), w),
            tangents,
            func.hessian(compute_loss)(x, w),
        )

    assert_close_in_norm(
        *map(apply_transforms, make_op_and_reference(name)), torch.float64
    )


@pytest.mark.parametrize("check", TRANSFORMS, ids=lambda check: check.__name__)
@pytest.mark.parametrize("name", OP_NAMES)
def test_user_op_matches_reference_under_transform(ops, name, check):
    op, reference = get_op_and_reference(ops, name)
    inputs = [tensor.cuda() for tensor in make_inputs()]
    assert_close(check(op, *inputs), TRANSFORMS[check](reference, *inputs))
