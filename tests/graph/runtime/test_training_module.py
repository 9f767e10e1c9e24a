"""Training with `graphs.module()`, and the calls that fail its guards."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradsmith import build_backward, internals
from gradsmith.errors import GuardError, UnsupportedError
from gradsmith.graph.runtime import kernel_selection
from tests.support.compare import assert_matches_eager, make_sample


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = (
        nn.Linear(4, 5),
        nn.BatchNorm1d(5),
        nn.Dropout(0.2),
        nn.Tanh(),
        nn.Linear(5, 2),
    )
    return nn.Sequential(*layers).double()


def test_shares_the_models_state(model):
    module = build_backward(model, (make_sample(3, 4),)).module()
    assert list(module.state_dict()) == list(model.state_dict())
    assert all(
        a is b for a, b in zip(module.parameters(), model.parameters(), strict=True)
    )
    module.eval()
    assert not model.training


def test_building_changes_nothing(model):
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    build_backward(model, (make_sample(3, 4),))
    assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_follows_replaced_parameters(model):
    x = make_sample(3, 4)
    module = build_backward(model.eval(), (x,)).module()
    model.load_state_dict(
        {k: v + 1 for k, v in model.state_dict().items()}, assign=True
    )
    assert_close(module(x), model(x))


def test_function_that_calls_a_module(model):
    x, extra = make_sample(3, 4), nn.Parameter(make_sample(2).detach())
    graphs = build_backward(lambda x: (model(x) * extra).sum(), (x,))
    targets = [slot.target for slot in graphs.signature.backward_outputs]
    assert targets[0] == "model.0.weight" and "extra" in targets
    module = graphs.module()
    module(x).backward()
    assert len(list(module.parameters())) == 7
    assert all(parameter.grad is not None for parameter in module.parameters())
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.eval(), "is in eval mode"),
        (lambda model: setattr(model[2], "p", 0.5), "`2` has p=0.5"),
        (lambda model: model.float(), "`0.weight` has dtype torch.float32"),
        (lambda model: setattr(model[0], "bias", None), "`0.bias` is None"),
        (lambda model: model.requires_grad_(), "`4.weight` requires grad"),
        (lambda model: model.__setitem__(3, nn.ReLU()), "`3` was replaced"),
    ],
)
def test_changed_model_fails_guard(model, change, message):
    model[4].requires_grad_(False)
    module = build_backward(model, (make_sample(3, 4),)).module(rebuild=False)
    change(model)
    with pytest.raises(GuardError, match=message):
        module(make_sample(3, 4))


def scale_input(x, factor, shift=None):
    return x * factor


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((make_sample(4), 2), r"`x` has shape \(4,\)"),
        ((make_sample(3).float(), 2), "`x` has dtype"),
        ((make_sample(3), 3), "`factor` is 3"),
        ((make_sample(3), 2.0), "`factor` is 2.0"),
        ((1.0, 2), "`x` is a float"),
        ((make_sample(3), 2, 1), "the arguments are"),
    ],
)
def test_other_arguments_fail_guard(args, message):
    module = build_backward(scale_input, (make_sample(3), 2)).module(rebuild=False)
    with pytest.raises(GuardError, match=message):
        module(*args)


def test_other_autocast_fails_guard():
    module = build_backward(scale_input, (make_sample(3), 2)).module(rebuild=False)
    with torch.autocast("cpu"), pytest.raises(GuardError, match="autocast"):
        module(make_sample(3), 2)


def test_overlapping_written_inputs_fail_guard():
    module = build_backward(
        lambda a, b: a.add_(1) * b, (torch.ones(3), torch.ones(3))
    ).module()
    both = torch.ones(6)
    assert_close(module(both[:3], both[3:]), torch.full((3,), 2.0))
    with pytest.raises(GuardError, match="shares memory"):
        module(both[:3], both[2:5])


def test_takes_keywords_and_other_strides():
    graphs = build_backward(lambda x, k: x.view(-1) * k, (make_sample(2, 3), 2))
    module = graphs.module(rebuild=False)
    x = make_sample(3, 2)
    module(k=2, x=x.t()).sum().backward()
    assert_close(x.grad, torch.full_like(x, 2))


Pair = namedtuple("Pair", "left right")


@dataclass
class Batch:
    pair: Pair
    name: str


def test_custom_containers():
    def swap(batch):
        return Batch(Pair(batch.pair.right * 2, batch.pair.left * 3), batch.name)

    module = build_backward(
        swap, (Batch(Pair(make_sample(2), make_sample(2)), "a"),)
    ).module()
    batch = Batch(Pair(make_sample(2, phase=3), make_sample(2, phase=4)), "a")
    result = module(batch)
    assert result.name == "a"
    assert_close(result.pair, swap(batch).pair)


def test_unused_output_sends_no_gradient():
    x, y = torch.zeros(2, requires_grad=True), make_sample(2)
    module = build_backward(lambda x, y: (x * 2, x.sqrt() * y), (x, y)).module()
    module(x, y)[0].sum().backward()
    assert_close(x.grad, torch.full((2,), 2.0))
    assert y.grad is None


def test_gradients_share_no_memory():
    a, b = make_sample(4), make_sample(2, 2)
    module = build_backward(lambda a, b: (a + b.view(4)).sin(), (a, b)).module()
    module(a, b).sum().backward()
    a.grad.zero_()
    assert b.grad.abs().min() > 0


def test_outputs_that_are_views_can_be_written():
    def split_output(x):
        y = x * 2
        return y, y[1:], x[0]

    def run(function):
        leaf = make_sample(3, 2)
        x = leaf * 1
        y, tail, head = function(x)
        tail.mul_(3), head.mul_(5)
        (y.sum() + x.sum()).backward()
        return y, x, leaf.grad

    assert_close(
        run(build_backward(split_output, (make_sample(3, 2),)).module()),
        run(split_output),
    )


def test_written_input_keeps_its_gradient():
    def run(function):
        leaf, weight = make_sample(3), make_sample(3, phase=2)
        x = leaf * 1
        (function(x, weight) + x.sin()).sum().backward()
        return leaf.grad, weight.grad

    def run_step(x, weight):
        return x.add_(weight * weight) * 2

    assert_close(
        run(build_backward(run_step, (make_sample(3) * 1, make_sample(3))).module()),
        run(run_step),
    )


def test_saved_tensors_are_hooked_and_checked(model):
    x = make_sample(3, 4)
    module = build_backward(model, (x,)).module()
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: packed.append(t) or t, lambda t: t
    ):
        module(x)
    assert packed
    loss = module(x).sum()
    with torch.no_grad():
        model[4].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_write_to_view_of_saved_output_fails_version_check():
    x = make_sample(2, 3)
    y = build_backward(lambda x: x.exp().t(), (x,)).module()(x)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_backward_twice_with_retain_graph(model):
    x = make_sample(3, 4)
    loss = build_backward(model, (x,)).module()(x).square().sum()
    first = torch.autograd.grad(loss, [x, *model.parameters()], retain_graph=True)
    assert_close(torch.autograd.grad(loss, [x, *model.parameters()]), first)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_runs_without_gradients(model, mode):
    x = make_sample(3, 4)
    with mode():
        graphs = build_backward(model.eval(), (x,))
        assert_close(graphs.module()(x), model(x))
    assert len(graphs.signature.backward_outputs) == 7


def test_runs_an_edited_backward():
    x = make_sample(3)
    graphs = build_backward(torch.sin, (x,))
    module = graphs.module()
    (cosine,) = graphs.backward.graph.find_nodes(
        op="call_function", target=torch.ops.aten.cos.default
    )
    cosine.target = torch.ops.aten.exp.default
    graphs.backward.recompile()
    module(x).sum().backward()
    assert_close(x.grad, x.detach().exp())


def test_a_copy_has_its_own_parameters(model):
    module = build_backward(model, (make_sample(3, 4),)).module()
    reference = copy.deepcopy(module)
    reference(make_sample(3, 4)).sum().backward()
    assert all(parameter.grad is not None for parameter in reference.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_forward_mode_raises():
    x = torch.ones(3)
    module = build_backward(torch.sin, (x,)).module()
    with pytest.raises(UnsupportedError, match="forward-mode"):
        torch.func.jvp(module, (x,), (x,))


def test_hooks_on_inputs_still_run():
    x = make_sample(3)
    x.register_hook(lambda grad: grad * 2)
    build_backward(torch.sin, (x,)).module()(x).sum().backward()
    assert_close(x.grad, 2 * x.detach().cos())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_large_products_through_onednn(monkeypatch):
    calls, linear = [], internals.dispatch.call_onednn_linear
    monkeypatch.setattr(kernel_selection, "is_onednn_faster", lambda: True)
    monkeypatch.setattr(
        internals.dispatch,
        "call_onednn_linear",
        lambda *a: calls.append(a) or linear(*a),
    )
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(256, 320), nn.Tanh(), nn.Linear(320, 256, bias=False)
    )
    x = torch.randn(300, 256, requires_grad=True)
    assert_matches_eager(model, (x,), tolerance=1e-4)
    assert len(calls) == 6
