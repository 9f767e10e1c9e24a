"""`module()` as a replacement for the model: rebuilds, and attribute forwarding."""

import copy
import inspect
import os
import random

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradsmith import build_backward
from gradsmith.errors import GuardError
from gradsmith.graph.runtime import dispatcher as calls
from tests.graph.python_state.test_guards import CALL_COUNT, Formula
from tests.support.compare import make_sample, observe_step

SEQUENCE_COUNT = int(os.environ.get("GRADSMITH_STATE_SEQUENCES", 4))


def make_network():
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.LeakyReLU()
    return nn.Sequential(*layers).double()


CHANGES = [
    lambda model: model.train(not model.training),
    lambda model: setattr(model[2], "p", 0.7 - model[2].p),
    lambda model: setattr(model[1], "eps", model[1].eps * 10),
    lambda model: model[0].weight.requires_grad_(not model[0].weight.requires_grad),
    lambda model: model.__setitem__(3, nn.Tanh()),
    lambda model: model.append(nn.Softplus()),
    lambda model: model[0].register_forward_hook(lambda module, args, y: y.sin()),
    lambda model: model[3].register_forward_pre_hook(lambda module, args: -args[0]),
    lambda model: setattr(model[0], "bias", None),
    lambda model: setattr(model[1], "weight", model[1].bias),
]


@pytest.mark.parametrize("seed", range(SEQUENCE_COUNT))
def test_random_changes_match_eager(seed):
    generator, model = random.Random(seed), make_network()
    reference = copy.deepcopy(model)
    module = build_backward(model, (make_sample(3, 4),)).module()
    for _ in range(12):
        if generator.random() < 0.5:
            change = generator.choice(CHANGES)
            change(module), change(reference)
        row_count, is_transposed = generator.choice([3, 5]), generator.random() < 0.3
        x = (
            make_sample(4, row_count).t()
            if is_transposed
            else make_sample(row_count, 4)
        )
        assert_close(
            observe_step(module, module, (x.detach().requires_grad_(),), {}),
            observe_step(reference, reference, (x.detach().requires_grad_(),), {}),
        )


def test_traces_are_cached_up_to_a_limit(count_traces, monkeypatch):
    monkeypatch.setattr(calls, "MAX_CACHED_TRACES", 3)
    module = build_backward(torch.sin, (make_sample(2),)).module()
    for length in (2, 3, 4) * CALL_COUNT:
        module(make_sample(length))
    assert count_traces() == 2
    module(make_sample(5)), module(make_sample(2))
    assert count_traces() == 4


def test_rebuild_keeps_dynamic_sizes(count_traces):
    model, sizes = make_network(), [{0: Dim("batch", max=8)}]
    module = (
        build_backward(model, (make_sample(3, 4),), dynamic_shapes=sizes)
        .module()
        .eval()
    )
    for row_count in (4, 5, 6, 20):
        assert_close(
            module(make_sample(row_count, 4)), model(make_sample(row_count, 4))
        )
    assert count_traces() == 2


@pytest.mark.parametrize("dynamic_shapes", [None, [{0: Dim.DYNAMIC}]])
def test_counter_needs_no_rebuild_until_it_changes_the_operators(dynamic_shapes):
    def apply_formula(self, y):
        self.step += 1
        return y.sin() if self.step > 3 else y.cos()

    model = Formula(apply_formula, step=0)
    model.weight = nn.Parameter(torch.ones(1))
    graphs = build_backward(model, (make_sample(3),), dynamic_shapes=dynamic_shapes)
    module = graphs.module(rebuild=False)
    for length in (3, 4, 5) if dynamic_shapes else (3, 3, 3):
        assert_close(module(make_sample(length)), make_sample(length).cos())
    with pytest.raises(GuardError, match="step=3"):
        module(make_sample(3))


def test_edited_graph_disables_rebuilds():
    graphs = build_backward(torch.sin, (make_sample(3),))
    module = graphs.module()
    module(make_sample(4))
    graphs.backward.recompile()
    with pytest.raises(GuardError, match="shape"):
        module(make_sample(4))


@pytest.mark.parametrize("rebuild", [False, True])
def test_repeated_argument_and_no_grad(rebuild):
    def run_model(x, y):
        return x * y if torch.is_grad_enabled() or x.ndim else x

    x = make_sample(3)
    module = build_backward(run_model, (x, x)).module(rebuild=rebuild)
    assert_close(torch.autograd.grad(module(x, x).sum(), x)[0], 2 * x)
    with torch.no_grad():
        assert_close(module(x, x), x * x)


def test_model_that_enables_grad_mode():
    @torch.enable_grad()
    def run_model(x):
        return x.sin()

    module = build_backward(run_model, (make_sample(3),)).module()
    with torch.no_grad():
        assert module(make_sample(3)).requires_grad


def test_module_inside_another_build():
    model = make_network().eval()
    inner = build_backward(model, (make_sample(3, 4),)).module()
    outer = build_backward(lambda x: inner(x).sin(), (make_sample(3, 4),)).module()
    model[3].negative_slope = 0.5
    assert_close(outer(make_sample(3, 4)), model(make_sample(3, 4)).sin())


def test_rebuild_under_checkpoint():
    model, x = make_network().eval(), make_sample(5, 4)
    module = build_backward(model, (make_sample(3, 4),)).module()
    output = checkpoint(module, x, use_reentrant=False)
    assert_close(
        torch.autograd.grad(output.sum(), x), torch.autograd.grad(model(x).sum(), x)
    )


def test_many_parameters_need_no_deep_recursion():
    weights = nn.ParameterList(torch.ones(1) for _ in range(1200))
    module = build_backward(lambda x: x * weights[0], (make_sample(3),)).module()
    assert_close(module(make_sample(3)), make_sample(3))


def test_attributes_and_methods_pass_through():
    class Scaled(nn.Linear):
        def forward(self, features, *, scale=1.0):
            return super().forward(features) * scale

        def describe(self):
            return f"{self.note} {self.out_features}"

    model = Scaled(3, 2).double()
    module = build_backward(model, (make_sample(3),)).module()
    module.note = "width"
    assert module.describe() == "width 2"
    assert inspect.signature(module.forward) == inspect.signature(model.forward)
    del module.note
    assert not hasattr(model, "note")
    model.eval()
    assert not module.training
