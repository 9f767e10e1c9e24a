"""`memory_report()` predicts the peak of a step, and `memory_budget` limits it."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.support.models import Size, make_model
from benchmarks.training_memory import make_step, measure_peak_bytes
from gradsmith import build_backward
from gradsmith.errors import GradsmithError, MemoryBudgetError
from tests.graph.training.test_checkpointing import sample_layer
from tests.support.compare import make_sample, observe_step

SIZE = Size(width=32, layers=3, heads=2, batch=4, length=48, vocabulary=200, image=48)


def find_minimum_budget(*arguments):
    with pytest.raises(MemoryBudgetError, match="least possible budget is") as info:
        build_backward(*arguments, memory_budget=0)
    return info.value.minimum_bytes


def make_mlp():
    layers = [x for _ in range(12) for x in (nn.Linear(32, 32), nn.Tanh())]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("name", ["llama", "bert", "resnet"])
def test_step_fits_prediction_and_budget(name):
    model, inputs = make_model(name, SIZE)
    minimum_bytes = find_minimum_budget(model, (), inputs)
    default_graphs = build_backward(model, (), inputs)
    default_bytes = default_graphs.memory_report().peak_bytes
    actual_bytes = measure_peak_bytes(make_step(default_graphs.module(), inputs))
    assert default_bytes == pytest.approx(actual_bytes, rel=0.1)
    assert minimum_bytes < 0.8 * default_bytes
    for budget in (minimum_bytes, (minimum_bytes + default_bytes) // 2):
        module = build_backward(model, (), inputs, memory_budget=budget).module()
        assert measure_peak_bytes(make_step(module, inputs)) <= budget


def test_larger_budget_recomputes_less():
    model, x = make_mlp(), torch.randn(512, 32)
    minimum_bytes = find_minimum_budget(model, (x,))
    with pytest.raises(MemoryBudgetError):
        build_backward(model, (x,), memory_budget=minimum_bytes - 1)
    counts = [
        build_backward(model, (x,), memory_budget=budget).backward.code.count(
            "aten.addmm."
        )
        for budget in (minimum_bytes, 1.4 * minimum_bytes, 1e9)
    ]
    assert counts[0] > counts[1] > counts[2] == 0


@pytest.mark.parametrize("seed", range(8))
def test_random_budget_changes_no_bit(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*[sample_layer(generator, 1) for _ in range(8)]).double()

    def observe_copy(**options):
        duplicate, x = copy.deepcopy(model), make_sample(256, 8)
        graphs = build_backward(duplicate, (x,), **options)
        assert graphs.memory_report().peak_bytes <= options.get("memory_budget", 1e9)
        return observe_step(graphs.module(), duplicate, (x,), {})

    budget = find_minimum_budget(model, (make_sample(256, 8),)) * generator.uniform(
        1, 1.3
    )
    assert_close(observe_copy(memory_budget=budget), observe_copy(), rtol=0, atol=0)


class TwoHeads(nn.Module):
    def __init__(self, returns_loss):
        super().__init__()
        self.trunk, self.returns_loss = make_mlp(), returns_loss
        self.heads = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))

    def forward(self, x):
        hidden = self.trunk(x)
        outputs = [head(hidden).tanh() for head in self.heads]
        return [x.square().mean() for x in outputs] if self.returns_loss else outputs


@pytest.mark.parametrize("returns_loss", [False, True])
def test_budget_holds_across_autograd_nodes(returns_loss):
    model, x = TwoHeads(returns_loss), torch.randn(1024, 32)
    budget = find_minimum_budget(model, (x,))
    module = build_backward(model, (x,), memory_budget=budget).module()
    assert (
        measure_peak_bytes(lambda: sum(map(torch.sum, module(x))).backward()) <= budget
    )


def test_budget_applies_to_rebuilt_training_graphs():
    model, x, larger_x = make_mlp(), torch.randn(64, 32), torch.randn(512, 32)
    budget = find_minimum_budget(model, (x,))
    module = build_backward(model, (x,), memory_budget=budget).module()
    with torch.no_grad():
        assert_close(module(larger_x), model(larger_x))
    with pytest.raises(MemoryBudgetError) as info:
        module(larger_x)
    assert pickle.loads(pickle.dumps(info.value)).minimum_bytes > budget


@pytest.mark.parametrize("budget", [-1, "1GB", True, float("nan")])
def test_invalid_budget_raises(budget):
    with pytest.raises(GradsmithError, match="memory_budget must be a non-negative"):
        build_backward(torch.sin, (make_sample(3),), memory_budget=budget)


class Expander(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return self.down(self.up(x).exp())


def test_report_of_meta_weights_names_module_and_line():
    width = 1 << 16
    with torch.device("meta"):
        model, x = nn.Sequential(Expander(width)), torch.empty(width, width)
    graphs = build_backward(model, (x,))
    report, byte_count = graphs.memory_report(), 16 * width**2
    source = __file__, Expander.forward.__code__.co_firstlineno + 1
    assert report.saved_bytes_by_module == {"0": byte_count}
    assert report.saved_bytes_by_source == {source: byte_count}
    assert (
        report.parameter_bytes == report.gradient_bytes == 2 * byte_count + 20 * width
    )
    assert report.peak_bytes > byte_count
    assert f"64.0 GiB  exp float32[{width}, {4 * width}]  0  {__file__}" in str(report)


def test_report_of_data_dependent_sizes_uses_their_bounds():
    graphs = build_backward(lambda x: x[x > 0].exp().sum(), (make_sample(1000),))
    assert graphs.memory_report().saved_values[0].byte_count == 8000


def test_report_without_gradients():
    report = build_backward(torch.sin, (torch.ones(100),)).memory_report()
    assert (report.peak_bytes, report.saved_values) == (400, ())
