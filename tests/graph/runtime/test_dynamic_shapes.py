"""Sizes that vary from call to call."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from gradsmith import GradsmithError, build_backward
from gradsmith.errors import GuardError
from tests.support.compare import make_sample, observe_step, run_joint


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 6).double()

    def forward(self, x):
        batch, length, _ = x.shape
        y = self.linear(x).view(batch, length, 2, 3).transpose(1, 2)
        scores = (y @ y.mT / length**0.5).softmax(-1)
        return (scores @ y).mean(2) + torch.arange(batch)[:, None, None], x[:, 1:].sum(
            1
        )


def assert_same_step(module, model, *args):
    def run_step(call):
        model.zero_grad()
        fresh = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in args]
        return observe_step(call, model, fresh, {})

    assert_close(run_step(module), run_step(model))


def test_index_tensors_broadcast_at_other_sizes():
    def gather_rows(table, rows):
        columns = torch.arange(table.shape[1])
        return table[rows[:, None], columns].sin()

    shapes = {0: Dim("height"), 1: Dim("width")}, {0: Dim("count")}
    example = make_sample(3, 4), torch.tensor([2, 0])
    graphs = build_backward(gather_rows, example, dynamic_shapes=shapes)
    module = graphs.module(rebuild=False)
    table, rows = make_sample(5, 2), torch.tensor([4, 0, 4])
    actual, expected = module(table, rows), gather_rows(table, rows)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sum(), table) for y in (actual, expected)))


def test_size_guard_causes_no_heap_scan(monkeypatch):
    scanned_objects = []
    monkeypatch.setattr(gc, "get_referrers", lambda x: scanned_objects.append(x) or [])
    shapes, example = [{0: Dim.DYNAMIC}] * 2, (make_sample(3), make_sample(3))
    build_backward(lambda x, y: x * y, example, dynamic_shapes=shapes)
    assert not scanned_objects


SHAPES = {"x": {0: Dim("batch", max=9), 1: Dim("length", min=3)}}


@pytest.mark.parametrize("how", ["spec", "primitives", "exported"])
def test_one_build_accepts_other_sizes(how):
    model, x = Mixer(), make_sample(2, 5, 4)
    if how == "exported":
        graphs = build_backward(torch.export.export(model, (x,), dynamic_shapes=SHAPES))
    else:
        options = {"primitives": how == "primitives", "strict": True}
        graphs = build_backward(model, (x,), dynamic_shapes=SHAPES, **options)
    module = graphs.module(rebuild=False)
    for shape in ((3, 3, 4), (4, 4, 4), (9, 17, 4), (1, 6, 4)):
        assert_same_step(module, model, make_sample(*shape))
    run_joint(graphs, {**model.state_dict(), "x": make_sample(6, 7, 4)})
    assert isinstance(
        next(reversed(graphs.forward.graph.nodes)).meta["val"][0].shape[0], torch.SymInt
    )
    for shape in ((10, 5, 4), (2, 2, 4), (2, 5, 5), (2, 5)):
        with pytest.raises(GuardError, match="`x"):
            module(make_sample(*shape))


def test_a_branch_on_a_size_becomes_a_guard():
    def run_model(x):
        return x.sin() if len(x.shape) and x.shape[0] % 2 == 0 else x.cos()

    module = build_backward(
        run_model, (make_sample(4),), dynamic_shapes=[[Dim.AUTO]]
    ).module(rebuild=False)
    assert_close(module(make_sample(6)), make_sample(6).sin())
    with pytest.raises(GuardError, match=r"`x.shape\[0\]` is 5"):
        module(make_sample(5))


def test_related_sizes_and_integer_arguments():
    class Pairs(nn.Module):
        def forward(self, x, y, repeats):
            return (x.view(-1, 2).sum(1) * y[1:]).expand(repeats, -1)

    half = Dim("half")
    shapes = [2 * half], [half + 1], Dim.DYNAMIC
    module = build_backward(
        Pairs(), (make_sample(6), make_sample(4), 2), dynamic_shapes=shapes
    ).module(rebuild=False)
    assert_same_step(module, Pairs(), make_sample(10), make_sample(6), 7)
    for x, y in ((make_sample(9), make_sample(6)), (make_sample(10), make_sample(7))):
        with pytest.raises(GuardError):
            module(x, y, 2)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": {1: Dim("width")}}, "works only when it is 4"),
        ({"x": {2: Dim.AUTO}}, "names dimension 2 of a 2-D tensor"),
        ({"y": None}, r"entries among \['x'\]"),
        ({"x": {0: "batch"}}, "must be a torch.export.Dim"),
    ],
)
def test_invalid_dynamic_shapes_raise(shapes, message):
    with pytest.raises(GradsmithError, match=message):
        build_backward(
            lambda x: x @ x.new_ones(4), (make_sample(3, 4),), dynamic_shapes=shapes
        )


@pytest.mark.parametrize("hits", [0, 1, 3])
def test_mask_may_select_any_element_count(hits):
    class Masked(nn.Module):
        def forward(self, x, mask):
            return (x[mask.detach() > 0] * x[0]).tanh().sum(0)

    module = build_backward(Masked(), (make_sample(4, 2), make_sample(4))).module(
        rebuild=False
    )
    assert_same_step(
        module, Masked(), make_sample(4, 2), (torch.arange(4) < hits).double()
    )


def test_an_assumption_about_a_mask_is_checked():
    def run_model(x, first, second):
        return x[first] * x[second]

    x, two, one = (
        make_sample(3),
        torch.tensor([True, True, False]),
        torch.tensor([True, False, False]),
    )
    module = build_backward(run_model, (x, two, two)).module(rebuild=False)
    assert_close(module(x, two, two), run_model(x, two, two))
    with pytest.raises(RuntimeError, match="The graph assumes"):
        module(x, two, one)


@pytest.mark.parametrize("primitives", [False, True])
def test_image_size_may_be_dynamic(primitives):
    layers = nn.Conv2d(2, 3, 3, stride=2), nn.BatchNorm2d(3), nn.MaxPool2d(2)
    model = nn.Sequential(
        *layers, nn.Upsample(scale_factor=1.5, mode="bilinear")
    ).double()
    shapes = [dict.fromkeys((0, 2, 3), Dim.DYNAMIC)]
    graphs = build_backward(
        model,
        (make_sample(2, 2, 16, 20),),
        dynamic_shapes=shapes,
        primitives=primitives,
    )
    module = graphs.module(rebuild=False)
    for shape in ((17, 2, 11, 14), (3, 2, 6, 9)):
        torch.manual_seed(0)
        x, reference = torch.randn(shape, dtype=torch.float64), copy.deepcopy(model)
        model.zero_grad()
        assert_close(
            observe_step(module, model, [x], {}),
            observe_step(reference, reference, [x], {}),
        )
