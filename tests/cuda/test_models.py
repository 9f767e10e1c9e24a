"""Compares the graphs of transformers models with eager mode, on the GPU."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.support.models import MODELS, OTHER_MODELS, SIZES, Loss, make_model
from gradsmith import build_backward
from gradsmith.graph.backend import backend
from tests.cuda.compare import assert_matches_eager, assert_steps_match
from tests.support.backends import needs_compiler

SIZE = replace(SIZES["small"], layers=2)
CONTEXTS = {
    torch.float32: nullcontext,
    torch.bfloat16: partial(torch.autocast, "cuda", torch.bfloat16),
}
with_and_without_autocast = pytest.mark.parametrize(
    "dtype", CONTEXTS, ids=["float32", "autocast"]
)


def make_cuda_model(name, size=SIZE, dtype=torch.float32, **config_overrides):
    model, inputs = make_model(name, size, **config_overrides)
    return model.to("cuda", dtype), {
        key: x.to("cuda", dtype if x.is_floating_point() else None)
        for key, x in inputs.items()
    }


@with_and_without_autocast
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", MODELS)
def test_model_matches_eager(name, training, dtype):
    model, inputs = make_cuda_model(name)
    assert_matches_eager(model.train(training), (), inputs, dtype, CONTEXTS[dtype])


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_architecture_matches_eager_without_aten_fallback(name):
    model, inputs = make_cuda_model(name)
    reference_model, graphs = copy.deepcopy(model), build_backward(model, (), inputs)
    assert_steps_match(
        graphs.module(), model, reference_model, (), inputs, torch.float32
    )
    assert not [op for op in graphs.fallbacks if op.startswith("aten::")]


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", MODELS)
def test_primitive_graphs_match_eager(name, training):
    # Dropout inside an attention kernel has no composite.
    context = partial(sdpa_kernel, SDPBackend.MATH) if training else nullcontext
    # In float32, MobileNet's batch norms amplify rounding differences beyond the tolerance.
    dtype = torch.float64 if name == "mobilenet_v2" else torch.float32
    model, inputs = make_cuda_model(name, dtype=dtype)
    model.train(training)
    assert_matches_eager(model, (), inputs, context=context, primitives=True)


@needs_compiler
@with_and_without_autocast
@pytest.mark.parametrize("name", MODELS)
def test_cpp_makers_match_eager(name, dtype):
    model, inputs = make_cuda_model(name)
    assert_matches_eager(model, (), inputs, dtype, CONTEXTS[dtype], makers="cpp")


@with_and_without_autocast
@pytest.mark.parametrize("name", MODELS)
def test_dynamic_shapes_match_eager(name, dtype):
    model, inputs = make_cuda_model(name)
    dims = {0: Dim("batch", max=64)}
    if "input_ids" in inputs:
        dims[1] = Dim("length", max=64)
    reference_model, shapes = copy.deepcopy(model), dict.fromkeys(inputs, dims)
    with CONTEXTS[dtype]():
        graphs = build_backward(model, (), inputs, strict=True, dynamic_shapes=shapes)
    for batch, length in ((3, 8), (5, 24), (8, 11)):
        _, resized_inputs = make_cuda_model(
            name, replace(SIZE, batch=batch, length=length)
        )
        module = graphs.module()
        assert_steps_match(
            module, model, reference_model, (), resized_inputs, dtype, CONTEXTS[dtype]
        )


@with_and_without_autocast
@pytest.mark.parametrize("name", MODELS)
def test_compile_backend_matches_eager(name, dtype):
    torch.compiler.reset()
    inner, inputs = make_cuda_model(name)
    model = Loss(inner)
    reference_model = copy.deepcopy(model)
    compiled = torch.compile(model, backend=backend, options={"strict": True})
    assert_steps_match(
        compiled, model, reference_model, (inputs,), {}, dtype, CONTEXTS[dtype]
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_reuses_dropout_masks(reentrant):
    model, inputs = make_cuda_model("gpt2")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    reference_model, graphs = copy.deepcopy(model), build_backward(model, (), inputs)
    assert_steps_match(
        graphs.module(), model, reference_model, (), inputs, torch.float32
    )
