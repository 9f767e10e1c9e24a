"""`torch.utils.checkpoint` inside a model decides what the graphs save."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from benchmarks.support.models import Size, make_model
from benchmarks.training_memory import make_step, measure_peak_bytes
from gradsmith import build_backward
from tests.support.compare import assert_matches_eager, make_sample, observe_step

aten = torch.ops.aten


class Checkpointed(nn.Sequential):
    def __init__(self, *layers, **options):
        super().__init__(*layers)
        self.options = {"use_reentrant": False} | options

    def forward(self, x):
        return checkpoint(super().forward, x, **self.options)


def make_layers(probability=0.3):
    layers = nn.Linear(8, 32), nn.GELU(), nn.Dropout(probability), nn.Linear(32, 8)
    return [layer.double() for layer in layers]


def list_saved_shapes(graphs):
    values = graphs.memory_report().saved_values
    return [value.shape for value in values if value.dtype != torch.uint8]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_only_region_inputs_are_saved(use_reentrant):
    blocks = [Checkpointed(*make_layers(), use_reentrant=use_reentrant) for _ in "abc"]
    model, x = nn.Sequential(*blocks), make_sample(5, 8)
    graphs = assert_matches_eager(model, (x,), tolerance=0, strict=True)
    assert list_saved_shapes(graphs) == [(5, 8)] * 2


def test_replay_leaves_the_generator_as_eager_does():
    model, x = Checkpointed(*make_layers()), make_sample(5, 8)
    states = []
    for call in (model, build_backward(model, (x,)).module()):
        torch.manual_seed(0)
        output = call(x)
        torch.rand(3)
        output.sum().backward()
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_nested_regions_need_less_memory_than_one():
    def measure_peak(make_block):
        model = Checkpointed(*[make_block(*make_layers(0)) for _ in range(6)])
        x = make_sample(64, 8)
        module = assert_matches_eager(model, (x,), tolerance=0).module()
        return [
            measure_peak_bytes(lambda f=f: f(x).sum().backward())
            for f in (module, model)
        ]

    nested_bytes, eager_bytes = measure_peak(Checkpointed)
    assert nested_bytes <= eager_bytes
    assert nested_bytes < 0.5 * measure_peak(nn.Sequential)[0]


def save_matmuls(context, op, *args, **kwargs):
    if op is aten.addmm.default:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    "policy", [save_matmuls, [aten.addmm.default]], ids=["function", "list"]
)
def test_selective_policy_saves_its_operators(policy):
    context_fn = partial(create_selective_checkpoint_contexts, policy)
    model = Checkpointed(*make_layers(), context_fn=context_fn)
    graphs = assert_matches_eager(model, (make_sample(5, 8),), tolerance=0)
    assert list_saved_shapes(graphs) == [(5, 32)]
    assert (
        "aten.addmm." not in graphs.backward.code
        and "aten.gelu." in graphs.backward.code
    )


@pytest.mark.parametrize(
    "options", [{"primitives": True}, {"dynamic_shapes": [{0: Dim("batch")}]}], ids=str
)
def test_build_options_keep_the_regions(options):
    model = nn.Sequential(Checkpointed(*make_layers()), Checkpointed(*make_layers()))
    graphs = assert_matches_eager(model, (make_sample(5, 8),), **options)
    assert graphs.backward.code.count("aten.addmm.") == 2
    assert ("gradsmith_replay" in graphs.joint.code) != ("primitives" in options)


def test_second_order_gradients_match_eager():
    def run_step(call):
        torch.manual_seed(0)
        (gradient,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), (x, model[0].weight))

    model, x = Checkpointed(*make_layers()), make_sample(5, 8)
    assert_close(run_step(build_backward(model, (x,)).module()), run_step(model))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_checkpointing_enabled_after_the_build_is_honoured():
    size = Size(width=32, layers=3, heads=2, batch=2, length=32, vocabulary=50, image=0)
    model, inputs = make_model("bert", size)
    module = build_backward(model, (), inputs, strict=True).module()
    plain_bytes = measure_peak_bytes(make_step(module, inputs))
    module.gradient_checkpointing_enable()
    reference = copy.deepcopy(model)
    model.zero_grad()
    assert_close(
        observe_step(module, model, (), inputs),
        observe_step(reference, reference, (), inputs),
    )
    actual_bytes, eager_bytes = (
        measure_peak_bytes(make_step(call, inputs)) for call in (module, model)
    )
    assert actual_bytes <= eager_bytes < plain_bytes


class Residual(nn.Sequential):
    def forward(self, x):
        first, second = super().forward(x).chunk(2, 1)
        return x + torch.cat([second.sort(1).values, first * torch.rand_like(first)], 1)


def sample_layer(generator, depth):
    """Return a random layer of width 8, with up to `depth` levels of containers."""
    if not depth or generator.random() < 0.25:
        factories = (
            partial(nn.Linear, 8, 8),
            partial(nn.LayerNorm, 8),
            partial(nn.BatchNorm1d, 8, track_running_stats=False),
            partial(nn.Softmax, 1),
            nn.Dropout,
            nn.Tanh,
        )
        return generator.choice(factories)()
    context_fn = partial(create_selective_checkpoint_contexts, save_matmuls)
    containers = Residual, Checkpointed, partial(Checkpointed, context_fn=context_fn)
    layers = [
        sample_layer(generator, depth - 1) for _ in range(generator.randint(1, 3))
    ]
    return generator.choice(containers)(*layers)


@pytest.mark.parametrize("seed", range(20))
def test_random_regions_change_no_bit(seed, monkeypatch):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*[sample_layer(generator, 3) for _ in range(2)]).double()

    def observe_copy():
        duplicate, x = copy.deepcopy(model), make_sample(5, 8)
        return observe_step(
            build_backward(duplicate, (x,)).module(), duplicate, (x,), {}
        )

    actual = observe_copy()
    monkeypatch.setattr(Checkpointed, "forward", nn.Sequential.forward)
    assert_close(actual, observe_copy(), rtol=0, atol=0)
