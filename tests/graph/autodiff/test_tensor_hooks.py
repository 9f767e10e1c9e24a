"""Hooks and backwards receive None exactly where eager passes an undefined gradient."""

import pytest
import torch
from torch.testing import assert_close

from gradsmith import build_backward
from tests.graph.autodiff.functions import make_function
from tests.support.compare import make_sample


def shift_if_defined(grad):
    return None if grad is None else grad + 1


def make_gate(state):
    """Return an identity Function whose backward returns None unless `state["open"]`."""
    return make_function(
        lambda ctx, x: x.clone(), lambda ctx, grad: grad if state["open"] else None
    )


def compute_gradients(make_model, wrap, create_graph=False):
    state, x = {"open": True}, make_sample(4)
    call = wrap(make_model(state), x)
    return [
        torch.autograd.grad(call(x).sum(), x, create_graph=create_graph)
        for state["open"] in (False, True, False)
    ]


def make_hook_before_gate(state):
    gate = make_gate(state)

    def run_model(x):
        hidden = x.sin()
        hidden.register_hook(shift_if_defined)
        hidden.register_hook(shift_if_defined)
        return gate.apply(hidden.exp()) + gate.apply(hidden * 2) + x * x

    return run_model


def make_hook_before_gate_and_other_use(state):
    gate = make_gate(state)

    def run_model(x):
        hidden = x.sin()
        hidden.register_hook(shift_if_defined)
        return gate.apply(hidden.exp()) + hidden * x

    return run_model


def make_non_materializing_function_before_gate(state):
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2

    gate = make_gate(state)
    function = make_function(
        forward, lambda ctx, grad: None if grad is None else grad + 1
    )
    return lambda x: gate.apply(function.apply(x.sin()).exp()) + x * x


def make_function_that_replaces_none(state):
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return x * 2

    gate = make_gate(state)
    function = make_function(
        forward, lambda ctx, grad: ctx.saved_tensors[0] if grad is None else grad
    )
    return lambda x: gate.apply(function.apply(x.sin()).exp())


def make_hook_with_side_effect(select_tensors):
    """Return a model factory in which one hook's result depends on another's calls."""

    def make_model(state):
        calls = []

        def run_model(x):
            hidden = x.sin()
            hidden.register_hook(lambda grad: grad * (1 + sum(calls)))
            used, unused = select_tensors(hidden)
            unused.register_hook(lambda grad: calls.append(grad is None))
            return used.exp()

        return run_model

    return make_model


def apply_function_with_none_gradient(x):
    function = make_function(lambda ctx, x, y: x + y, lambda ctx, grad: (grad, None))
    unused = x.cos()
    return function.apply(x, unused * 2), unused


MODEL_FACTORIES = {
    "hook": make_hook_before_gate,
    "hook_with_other_use": make_hook_before_gate_and_other_use,
    "function": make_non_materializing_function_before_gate,
    "function_replaces_none": make_function_that_replaces_none,
    "unused_chunk": make_hook_with_side_effect(lambda x: x.chunk(2)),
    "constant_none": make_hook_with_side_effect(apply_function_with_none_gradient),
}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_undefined_gradient_is_passed_as_none(name, create_graph):
    make_model = MODEL_FACTORIES[name]
    expected = compute_gradients(make_model, lambda model, x: model, create_graph)
    actual = compute_gradients(
        make_model, lambda model, x: build_backward(model, x).module(), create_graph
    )
    assert_close(actual, expected)


def test_hook_that_replaces_none_raises():
    def run_model(x):
        used, unused = x.sin().chunk(2)
        unused.register_hook(lambda grad: torch.ones(2, dtype=torch.float64))
        return used.sum()

    x = make_sample(4)
    for call in (run_model, build_backward(run_model, x).module()):
        with pytest.raises(RuntimeError, match="replace a None gradient"):
            call(x).backward()
