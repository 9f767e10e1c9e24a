"""Real architectures, built without any fallback and compared with eager."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

from benchmarks.support.models import MODELS, OTHER_MODELS, SIZES, make_model
from gradsmith import build_backward
from tests.support.compare import assert_matches_eager, observe_step


def make_double_model(name, size="tiny", **options):
    model, inputs = make_model(name, size, **options)
    return model.double(), {
        k: x.double() if x.is_floating_point() else x for k, x in inputs.items()
    }


#: Some models compute their norms or their loss in float32, whatever their dtype.
FLOAT32 = 1e-5


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", MODELS)
def test_matches_eager(name, training):
    model, inputs = make_double_model(name)
    assert_matches_eager(model.train(training), (), inputs, FLOAT32, strict=True)


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_architectures(name):
    model, inputs = make_model(name)
    graphs = assert_matches_eager(model, (), inputs, 1e-4)
    assert not [op for op in graphs.fallbacks if op.startswith("aten::")]


@pytest.mark.parametrize("name", MODELS)
def test_primitives_are_core_aten(name):
    model, inputs = make_double_model(name)
    graphs = assert_matches_eager(
        model, (), inputs, FLOAT32, strict=True, primitives=True
    )
    ops = {
        node.target for node in graphs.joint.graph.nodes if hasattr(node.target, "tags")
    }
    assert not {
        op for op in ops if torch.Tag.core not in op.tags or "backward" in op.name()
    }


@pytest.mark.parametrize("name", MODELS)
def test_twenty_steps_follow_eager(name):
    def compute_losses(call, model):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
        for _ in range(20):
            optimizer.zero_grad()
            loss = call(**inputs).loss
            loss.backward()
            optimizer.step()
            yield loss.item()

    model, inputs = make_double_model(name, replace(SIZES["tiny"], batch=4))
    reference = copy.deepcopy(model)
    module = build_backward(model, (), inputs, strict=True).module()
    assert list(compute_losses(module, model)) == pytest.approx(
        list(compute_losses(reference, reference)), rel=FLOAT32
    )


def test_cache_in_the_output_and_no_mask():
    model, inputs = make_double_model("llama", padded=False, use_cache=True)
    assert_matches_eager(model, (), inputs, FLOAT32, strict=True)


def test_recomputing_saves_memory_and_changes_no_number():
    from benchmarks.training_step import measure_saved_bytes

    model, inputs = make_model("gpt2", replace(SIZES["small"], layers=2))
    module = assert_matches_eager(model, (), inputs, FLOAT32, strict=True).module()
    assert measure_saved_bytes(module, model, inputs) < 0.7 * measure_saved_bytes(
        model, model, inputs
    )


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_dynamic_batch_and_length(name):
    model, inputs = make_double_model(name)
    dims = {0: Dim("batch"), 1: Dim("length", max=64)}
    shapes = dict.fromkeys(inputs, dims)
    module = build_backward(
        model, (), inputs, strict=True, dynamic_shapes=shapes
    ).module()
    for batch, length in ((3, 3), (2, 16), (8, 11)):
        _, other = make_model(name, replace(SIZES["tiny"], batch=batch, length=length))
        results = []
        for call in (module, model):
            model.zero_grad()
            results.append(observe_step(call, model, (), other))
        assert_close(*results, rtol=FLOAT32, atol=FLOAT32)


def test_unallocated_weights():
    with torch.device("meta"):
        model, _ = make_model("llama", replace(SIZES["tiny"], width=1 << 20))
    graphs = build_backward(model, (), make_model("llama")[1], strict=True)
    assert len(graphs.signature.backward_outputs) == len(list(model.parameters()))
