"""`module()` passes each group of gradients to autograd as soon as it is ready."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.training_memory import measure_peak_bytes
from gradsmith import build_backward
from gradsmith.errors import UnsupportedError
from tests.support.compare import assert_matches_eager, make_sample

WIDTH = 192  # a float64 weight of this width is a group of its own
WEIGHT_BYTES = 8 * WIDTH**2


class Stack(nn.Module):
    def __init__(self, layer_count=4):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Linear(WIDTH, WIDTH, dtype=torch.float64) for _ in range(layer_count)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.square().mean(), x


def assert_program_matches_eager(run_program, model=None):
    model = model or Stack()
    reference = copy.deepcopy(model)
    module = build_backward(model, (make_sample(2, WIDTH),)).module()
    actual, expected = (
        run_program(x, make_sample(2, WIDTH)) for x in (module, reference)
    )
    assert_close(actual, expected)


def get_gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def test_accumulation_holds_one_weight_gradient():
    model, x = Stack(8), make_sample(2, WIDTH)
    module = assert_matches_eager(model, (x,), tolerance=0).module()
    assert measure_peak_bytes(lambda: module(x)[0].backward()) < 1.2 * WEIGHT_BYTES


def test_first_gradients_are_not_copied():
    model, x = Stack(), make_sample(2, WIDTH)
    module, addresses = build_backward(model, (x,)).module(), {}
    weights = [layer.weight for layer in model.layers]
    for index, weight in enumerate(weights):
        weight.register_hook(
            lambda grad, key=index: addresses.update({key: grad.data_ptr()})
        )
    module(x)[0].backward()
    assert addresses == {i: weight.grad.data_ptr() for i, weight in enumerate(weights)}


def test_small_model_has_one_autograd_node():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    nodes = build_backward(model, (x,)).module()(x).grad_fn.next_functions
    assert all(hasattr(node, "variable") for node, _ in nodes if node)


def run_retained_backwards(model, x):
    loss, output = model(x)
    loss.backward(retain_graph=True)
    output.sum().backward(retain_graph=True)
    (loss + output.sum()).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    return get_gradients(model), x.grad


def run_partial_gradients(model, x):
    loss, _ = model(x)
    inputs = model.layers[3].weight, x, model.layers[1].bias
    gradients = [torch.autograd.grad(loss, item, retain_graph=True) for item in inputs]
    loss.backward(inputs=[model.layers[2].weight])
    return gradients, get_gradients(model)


def run_second_order(model, x):
    gradients = torch.autograd.grad(
        model(x)[0], list(model.parameters()), create_graph=True
    )
    sum(gradient.square().sum() for gradient in gradients).backward()
    return get_gradients(model), x.grad


def run_optimizer_in_backward(model, x):
    def update_parameter(parameter):
        parameter.data.sub_(parameter.grad, alpha=100)
        parameter.grad.zero_()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update_parameter)
    model(x)[0].backward()
    return model.state_dict(), x.grad


def run_backward_inside_hook(model, x):
    """The hook runs while the backward is suspended, and needs autograd's dispatch keys."""
    results = []

    def differentiate_again(grad):
        with torch.enable_grad():
            results.append(torch.autograd.grad(model(x)[0], x))

    model.layers[2].weight.register_post_accumulate_grad_hook(differentiate_again)
    model(x)[0].backward()
    return results, get_gradients(model)


def run_under_autocast(model, x):
    loss, _ = model(x)
    with torch.autocast("cpu"):
        loss.backward()
    return get_gradients(model)


@pytest.mark.parametrize(
    "run_program",
    [
        run_retained_backwards,
        run_partial_gradients,
        run_second_order,
        run_optimizer_in_backward,
        run_backward_inside_hook,
        run_under_autocast,
    ],
)
def test_autograd_feature_matches_eager(run_program):
    assert_program_matches_eager(run_program)


class StopGradient(torch.autograd.Function):
    calls = []

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        StopGradient.calls.append(grad.sum().item())


def test_callback_runs_only_where_eager_runs_it():
    def run_program(model, x):
        StopGradient.calls.clear()
        torch.autograd.grad(model(x)[0], model.layers[2].weight)
        model(x)[0].backward()
        return list(StopGradient.calls), get_gradients(model)

    model = Stack(5)
    model.layers[1].register_forward_hook(lambda _, args, y: StopGradient.apply(y))
    assert_program_matches_eager(run_program, model)


def test_backward_releases_inputs_while_the_loss_is_alive():
    model, x = Stack(), make_sample(2, WIDTH)
    module, hidden = build_backward(model, (x,)).module(), x * 2
    loss, reference = module(hidden)[0], weakref.ref(hidden.untyped_storage())
    del hidden
    assert reference() is not None
    loss.backward()
    assert reference() is None


def test_no_grad_call_saves_nothing():
    model, x = Stack(8), make_sample(64, WIDTH)
    module = build_backward(model, (x,)).module()
    with torch.no_grad():
        assert_close(module(x), model(x))
        assert measure_peak_bytes(lambda: module(x)) <= measure_peak_bytes(
            lambda: model(x)
        )


def test_retained_input_is_rejected_before_any_effect():
    def run_model(x, counter):
        counter += 1
        return x.detach_().mul_(weight)

    weight, counter = make_sample(3), torch.zeros(())
    module = build_backward(run_model, (make_sample(3) * 1, counter)).module()
    x = make_sample(3) * 1
    x.retain_grad()
    with pytest.raises(UnsupportedError, match="`x`, on which retain_grad"):
        module(x, counter)
    assert counter == 0
