"""`module(compiler="inductor")`. Each compilation takes seconds, so few graphs are used."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from benchmarks.support.models import make_model
from gradsmith import build_backward, build_train_step
from gradsmith.errors import GradsmithError
from gradsmith.graph import compile_with_inductor
from gradsmith.graph.runtime import inductor
from tests.support.compare import observe_step


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3))
        self.second = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3), nn.Tanh())

    def forward(self, x):
        hidden = self.first(x)
        hidden.register_hook(lambda grad: grad * 2)
        return checkpoint(self.second, hidden, use_reentrant=False).t()


def assert_steps_match_eager(model, calls, **options):
    reference = copy.deepcopy(model)
    module = build_backward(model, (), calls[0], **options).module(compiler="inductor")
    for inputs in calls:
        assert_close(
            observe_step(module, model, (), inputs),
            observe_step(reference, reference, (), inputs),
            rtol=1e-4,
            atol=1e-4,
        )


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Replace Inductor with FX's own code, and return the list of graphs that it gets."""
    graphs = []
    monkeypatch.setattr(inductor, "MIN_GROUP_BYTES", 1)
    monkeypatch.setattr(
        inductor,
        "compile_with_inductor",
        lambda graph, *_: graphs.append(graph) or graph,
    )
    return graphs


def test_stage_is_split_at_callbacks_and_gradients(compiled_graphs):
    assert_steps_match_eager(Network(), [{"x": torch.randn(5, 4)}])
    assert len(compiled_graphs) > 3
    assert not any("gradsmith_python" in graph.code for graph in compiled_graphs)


def test_other_strides_compile_again(compiled_graphs):
    model, x = nn.Linear(4, 6, bias=False), torch.randn(5, 4)
    module = build_backward(model, (x,)).module(compiler="inductor")
    counts = []
    for unpack in (torch.clone, torch.detach, lambda saved: saved.t().contiguous().t()):
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
            module(x).sum().backward()
        counts.append(len(compiled_graphs))
    assert counts == [2, 2, 3]


class ConvolutionalNetwork(nn.Module):
    """Random convolutions, with operators between them that depend on strides."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        rng = random.Random(seed)
        channels = [3, *rng.choices([1, 2, 4], k=3)]
        self.layers = nn.Sequential()
        for in_channels, out_channels in zip(channels, channels[1:], strict=False):
            window = rng.choices([1, 2, 3], k=2)
            options = {
                "padding": [rng.randrange(size) for size in window],
                "stride": rng.choice([1, 1, 1, (1, 2)]),
                "bias": rng.random() < 0.5,
            }
            self.layers.append(nn.Conv2d(in_channels, out_channels, window, **options))
            # Before a batch norm, the gradient of a bias is only rounding error.
            norm = nn.Identity if options["bias"] else nn.BatchNorm2d
            self.layers.append(norm(out_channels))
            self.layers.append(rng.choice([nn.Tanh, nn.SiLU, nn.Dropout])())
        self.has_hook = rng.random() < 0.3

    def forward(self, x):
        hidden = self.layers[:4](x)
        if self.has_hook:
            hidden.register_hook(lambda grad: grad.view(-1).flip(0).view_as(grad))
        out = self.layers[4:](hidden)
        return out, hidden.view(-1).sin(), out.as_strided([3], [2]) * 2


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_match_eager(seed, compiled_graphs):
    x = torch.randn(2, 3, 9, 24, generator=torch.Generator().manual_seed(seed))
    with torch.autograd.set_detect_anomaly(seed % 4 == 3):
        assert_steps_match_eager(ConvolutionalNetwork(seed), [{"x": x}])


def test_train_step_of_convolutions_updates_each_parameter(compiled_graphs):
    x, states = torch.randn(2, 3, 9, 24), []
    for compiler in (None, "inductor"):
        model = ConvolutionalNetwork(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        step = build_train_step(
            lambda x, model=model: model(x)[0].square().mean(),
            optimizer,
            x,
            compiler=compiler,
        )
        states.append([step(x), step(x), model.state_dict()])
    assert compiled_graphs
    assert_close(*states)


def test_small_convolution_is_a_matmul_and_saves_channels_last(compiled_graphs):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1))
    x, saved = torch.randn(2, 2, 5, 5), []
    module = build_backward(model, (x,)).module(compiler="inductor")
    with torch.autograd.graph.saved_tensors_hooks(saved.append, saved.pop):
        assert module(x).is_contiguous()
    (activation,) = [tensor for tensor in saved if tensor.shape == (2, 4, 3, 3)]
    assert activation.is_contiguous(memory_format=torch.channels_last)
    assert "aten.convolution" not in compiled_graphs[0].code


def test_small_values_are_saved_in_floating_point_and_not_recomputed(compiled_graphs):
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 8))
    assert_steps_match_eager(model, [{"input": torch.randn(64, 8)}])
    forward, *backwards = (graph.code for graph in compiled_graphs)
    assert "torch.bool" not in forward
    assert not any("addmm" in code or "gelu.default" in code for code in backwards)


def test_edited_backward_is_called(compiled_graphs):
    model, x = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh()), torch.randn(2, 2, 5, 5)
    graphs = build_backward(model, (x,))
    module = graphs.module(compiler="inductor")
    (expected,) = torch.autograd.grad(module(x).sum(), model[0].weight)
    graphs.backward.register_forward_hook(lambda _, __, grads: [-x for x in grads])
    assert_close(torch.autograd.grad(module(x).sum(), model[0].weight)[0], -expected)


def test_lstm_runs_between_compiled_graphs(compiled_graphs):
    assert_steps_match_eager(nn.LSTM(3, 4, 2), [{"input": torch.randn(5, 2, 3)}])
    assert not any("rnn" in graph.code for graph in compiled_graphs)


def test_graph_module_compiles_without_being_modified():
    model, x = nn.Linear(4, 6, bias=False), torch.randn(5, 4)
    forward = build_backward(model, (x,)).forward
    code = str(forward.graph)
    output, *_ = compile_with_inductor(forward, [model.weight, x])(model.weight, x)
    assert_close(output, model(x))
    assert str(forward.graph) == code


def test_unknown_compiler_raises():
    with pytest.raises(GradsmithError, match="compiler must be None or"):
        build_backward(torch.sin, (torch.ones(3),)).module(compiler="xla")


@pytest.mark.slow
def test_static_graphs_match_eager():
    assert_steps_match_eager(Network(), [{"x": torch.randn(5, 4)} for _ in range(2)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_compiled_convolutions_match_eager(seed):
    assert_steps_match_eager(
        ConvolutionalNetwork(seed), [{"x": torch.randn(2, 3, 9, 24)}]
    )


@pytest.mark.slow
def test_dynamic_graphs_match_eager():
    calls = [{"x": torch.randn(batch, 4)} for batch in (5, 9)]
    assert_steps_match_eager(Network(), calls, dynamic_shapes={"x": {0: Dim("batch")}})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_architecture_matches_eager(name):
    model, inputs = make_model(name)
    assert_steps_match_eager(model, [inputs])
