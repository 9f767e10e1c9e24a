"""Programs that control autograd, register hooks or have a stateful backward match eager."""

import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradsmith import build_backward
from gradsmith.errors import UnsupportedError
from gradsmith.graph.backend import backend
from tests.graph.autodiff.functions import make_function
from tests.support.compare import make_sample

SCENARIOS = []
COMPILED_SCENARIOS = []


def register_scenario(function):
    """Register `function(wrap)`, which returns the values to compare with eager.

    `wrap(model, *args)` returns the callable to run in place of `model`.
    """
    SCENARIOS.append(function)
    return function


def register_compiled_scenario(function):
    """Register a scenario for the `torch.compile` backend."""
    COMPILED_SCENARIOS.append(function)
    return function


def run_step(wrap, model, *args):
    output = wrap(model, *args)(*args)
    output.square().sum().backward()
    return output, [argument.grad for argument in args], args


@register_scenario
def run_detach_in_place_through_each_entry_point(wrap):
    def run_model(x):
        a, b, c = x * 2, x * 3, x * 4
        torch.detach_(a), torch.Tensor.detach_(b), torch.ops.aten.detach_.default(c)
        return (a + b + c) * x

    return run_step(wrap, run_model, make_sample(3))


@register_scenario
def run_closure_parameter_frozen_and_clamped(wrap):
    weight = nn.Parameter(make_sample(3, phase=2).detach())

    def run_model(x):
        weight.requires_grad = False
        frozen = x * weight
        weight.requires_grad_(True)
        output = frozen * weight
        weight.data.clamp_(-0.5, 0.5)
        return output

    return run_step(wrap, run_model, make_sample(3)), weight, weight.grad


@register_scenario
def run_data_is_scaled_in_each_of_two_calls(wrap):
    linear = nn.Linear(3, 3, dtype=torch.float64)

    def run_model(x):
        linear.weight.data *= 0.9
        with torch.no_grad():
            row = x[0]
        return linear(x) * row, row

    x = make_sample(2, 3)
    call = wrap(run_model, x)
    (first, row), (second, _) = call(x), call(x)
    (first + second.square()).sum().backward()
    return x.grad, linear.weight, linear.weight.grad, row.requires_grad


@register_scenario
def run_input_starts_to_require_grad(wrap):
    def run_model(x, weight):
        before = x * weight
        x.requires_grad_()
        (gradient,) = torch.autograd.grad(
            (x * weight).sin().sum(), x, create_graph=True
        )
        return gradient + before

    x = make_sample(3).detach()
    return run_step(wrap, run_model, x, make_sample(3, phase=2)), x.requires_grad


@register_scenario
def run_saved_result_overwritten_through_data(wrap):
    def run_model(x):
        y = x.exp()
        y.data.mul_(2)
        return y + x

    return run_step(wrap, run_model, make_sample(3))


@register_scenario
def run_leaves_are_returned_with_hooks(wrap):
    def run_model(x):
        leaf = torch.ones(3, dtype=x.dtype, requires_grad=True)
        leaf.register_hook(lambda grad: grad * 3)
        hidden = (leaf * x).sin()
        hidden.retain_grad()
        return leaf, hidden, hidden.exp()

    x = make_sample(3)
    leaf, hidden, output = wrap(run_model, x)(x)
    output.sum().backward()
    return leaf.is_leaf, leaf.grad, hidden.grad, x.grad


@register_scenario
def run_outputs_and_their_views_stay_connected(wrap):
    def run_model(x):
        trunk = x.tanh()
        features = trunk * 2
        row = features[0]
        return features, row, (row.exp() * features).sum() + trunk.sum()

    x = make_sample(2, 3)
    features, row, loss = wrap(run_model, x)(x)
    features.register_hook(lambda grad: grad * 5)
    return torch.autograd.grad(loss, [features, row, x])


@register_scenario
def run_independent_outputs_have_separate_backwards(wrap):
    x, y = make_sample(3), make_sample(3, phase=2)
    first, second = wrap(lambda x, y: (x.exp(), y.sin()), x, y)(x, y)
    first.sum().backward()
    second.sum().backward()
    return x.grad, y.grad


@register_scenario
def run_second_order_through_connected_outputs(wrap):
    def run_model(x):
        hidden = x.sin()
        return hidden, (hidden * x).exp().sum()

    x = make_sample(3)
    hidden, loss = wrap(run_model, x)(x)
    grads = torch.autograd.grad(loss, [x, hidden], create_graph=True)
    return grads, torch.autograd.grad(sum(grad.square().sum() for grad in grads), x)


@register_scenario
def run_caller_mutates_cloned_output(wrap):
    def run_model(x):
        hidden = x * 2
        return hidden, hidden.clone().sin()

    x = make_sample(3)
    hidden, output = wrap(run_model, x)(x)
    hidden.mul_(3)
    (hidden + output).sum().backward()
    return x.grad


@register_scenario
@register_compiled_scenario
def run_backward_reads_values_and_python_state(wrap):
    log, config = [], {"limit": 0.5}

    def backward(ctx, grad):
        log.append((grad.norm().item(), random.random(), ctx.stack.pop()))
        return grad.clamp(max=config["limit"]) + torch.rand(3), None

    def forward(ctx, x, y):
        ctx.stack = [1, 2]
        return x * y

    function = make_function(forward, backward)
    x, y = make_sample(3), make_sample(3, phase=2)
    call = wrap(lambda x, y: function.apply(x.sin(), y.cos()), x, y)
    for config["limit"] in (0.1, 2.0):
        call(x, y).sum().backward()
    return log, x.grad, y.grad


@register_scenario
def run_backward_runs_only_where_eager_runs_it(wrap):
    calls = []
    function = make_function(lambda ctx, x: x * 2, lambda ctx, g: calls.append(1) or g)
    x, y = make_sample(3), make_sample(3, phase=2)
    output = wrap(lambda x, y: function.apply(x) * y, x, y)(x, y)
    return torch.autograd.grad(output.sum(), y), calls


@register_scenario
def run_second_order_through_a_python_backward(wrap):
    config = {"scale": 3.0}

    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].square() * config["scale"]

    function = make_function(lambda ctx, x: ctx.save_for_backward(x) or x**3, backward)
    x = make_sample(3)
    output = wrap(lambda x: function.apply(x.sin()).exp(), x)(x)
    (gradient,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return gradient, torch.autograd.grad(gradient.square().sum(), x)


@register_scenario
@register_compiled_scenario
def run_backward_accumulates_into_a_buffer_over_two_calls(wrap):
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    def backward(ctx, grad):
        ctx.total.add_(grad.sum())
        return grad, None

    function = make_function(forward, backward)
    x, totals = make_sample(3), torch.zeros(2, dtype=torch.float64)
    call = wrap(lambda x, totals: function.apply(x, totals[1]).sin(), x, totals)
    first, second = call(x, totals), call(x, totals)
    first.sum().backward()
    second.square().sum().backward()
    return totals, x.grad


@register_scenario
def run_boxed_gradients_buffers_and_dtypes(wrap):
    def forward(ctx, x, scale):
        ctx.set_output_grad_dtype(torch.float32, None)
        ctx.shape = x.shape
        return x * 2, x * scale

    def backward(ctx, grads):
        assert grads[0].dtype == torch.float32
        if (buffer := ctx.input_grad_buffers[0]) is not None:
            buffer.add_(grads[0])
            return None, grads[1]
        return grads[0].double(), grads[1] * ctx.shape.numel() / 3

    function = make_function(forward, backward, boxed_grads_call=True)
    return run_step(
        wrap,
        lambda x, y: sum(function.apply(x, scale=y)),
        make_sample(3),
        make_sample(3, phase=2),
    )


@register_scenario
def run_custom_op_backward_reads_python_state(wrap):
    config = {"scale": 1.0}

    @torch.library.custom_op("autograd_control::double", mutates_args=())
    def multiply_by_two(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    multiply_by_two.register_fake(torch.empty_like)
    multiply_by_two.register_autograd(lambda ctx, grad: grad * config["scale"])
    x = make_sample(3)
    call = wrap(lambda x: multiply_by_two(x.sin()).exp(), x)
    return [torch.autograd.grad(call(x).sum(), x) for config["scale"] in (1.0, 5.0)]


@register_scenario
@register_compiled_scenario
def run_custom_op_writes_a_view_and_returns(wrap):
    @torch.library.custom_op("autograd_control::advance", mutates_args=("state",))
    def advance(state: torch.Tensor, step: float = 1.0) -> torch.Tensor:
        state.add_(step)
        return state * 2

    advance.register_fake(lambda state, step=1.0: torch.empty_like(state))

    def run_model(state, weight):
        return advance(state[1:], step=0.5).sum() * state * weight

    return run_step(wrap, run_model, make_sample(3).detach(), make_sample(3, phase=2))


@register_scenario
@register_compiled_scenario
def run_hooks_run_in_order_on_the_whole_gradient(wrap):
    def run_model(x):
        hidden = x.sin()
        early, mask = hidden * 2, x > 0
        hidden.register_hook(lambda grad: grad * mask)
        hidden.register_hook(lambda grad: grad + 1)
        return early * hidden

    return run_step(wrap, run_model, make_sample(4))


@register_scenario
def run_subclass_parameter_and_output(wrap):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return result * 2 if function is torch.sin else result

    class Tagged(nn.Parameter):
        def scale(self):
            return self * 3

    leaf, weight = make_sample(3), Tagged(make_sample(3, phase=2).detach())
    x = leaf.as_subclass(Doubling)
    output = wrap(lambda x, w: torch.sin(x * w.scale()), x, weight)(x, weight)
    output.sum().backward()
    return type(output) is Doubling, output.tolist(), leaf.grad, weight.grad


@register_scenario
def run_function_mode_inside_and_around_the_model(wrap):
    class Shifting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result + 1 if function is torch.sin else result

    def run_model(x):
        with Shifting():
            return torch.sin(x) * x

    x = make_sample(3)
    with Shifting():
        output = wrap(run_model, x)(x)
    return output, torch.autograd.grad(output.sum(), x)


@register_scenario
@register_compiled_scenario
def run_overwritten_input_gets_zeros_not_none(wrap):
    def run_model(x, y):
        return torch.copysign(x, y.sin()) + (y * 2).fill_(1)

    return run_step(wrap, run_model, make_sample(3), make_sample(3, phase=2))


@register_scenario
@register_compiled_scenario
def run_foreach_operators(wrap):
    def run_model(x, y):
        tensors = torch._foreach_addcmul([x, y], [y, x], [x, x], 0.5)
        torch._foreach_mul_(tensors, [2.0, 3.0])
        return torch.stack(torch._foreach_norm(torch._foreach_maximum(tensors, 0.1)))

    return run_step(wrap, run_model, make_sample(3), make_sample(3, phase=2))


@register_scenario
@register_compiled_scenario
def run_checkpoint_inside_and_around(wrap):
    def run_model(x):
        return checkpoint(lambda y: y.sin().exp(), x * x, use_reentrant=False).tanh()

    x = make_sample(3)
    checkpoint(wrap(run_model, x), x, use_reentrant=False).sum().backward()
    return x.grad


@register_compiled_scenario
def run_control_flow_operator(wrap):
    def run_model(x):
        y = x.sin()
        return torch.cond(y.sum() > 0, torch.cos, torch.tanh, (y,)).exp()

    return run_step(wrap, run_model, make_sample(3))


@register_compiled_scenario
def run_unsupported_operator(wrap):
    def run_model(weight):
        rows = nn.functional.embedding(torch.tensor([0, 2]), weight * 2, sparse=True)
        return rows.sin()

    weight = make_sample(3, 2)
    wrap(run_model, weight)(weight).sum().backward()
    return weight.grad.to_dense()


def assert_scenario_matches_eager(function, wrap):
    results = []
    for wrapper in (lambda model, *args: model, wrap):
        torch.manual_seed(0)
        random.seed(0)
        results.append(function(wrapper))
    assert_close(*reversed(results))


@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize("function", SCENARIOS, ids=lambda function: function.__name__)
def test_module_matches_eager(function, primitives):
    def wrap(model, *args):
        return build_backward(model, args, primitives=primitives).module()

    assert_scenario_matches_eager(function, wrap)


@pytest.mark.filterwarnings("ignore:gradsmith falls back")
@pytest.mark.parametrize(
    "function", COMPILED_SCENARIOS, ids=lambda function: function.__name__
)
def test_backend_matches_eager(function):
    torch.compiler.reset()
    assert_scenario_matches_eager(
        function, lambda model, *args: torch.compile(model, backend=backend)
    )


def test_python_backwards_and_hooks_are_fallbacks():
    function = make_function(
        lambda ctx, x: x * 2, lambda ctx, grad: grad * random.random()
    )

    def run_model(x):
        hidden = function.apply(x)
        hidden.register_hook(torch.neg)
        return hidden.sin()

    graphs = build_backward(run_model, make_sample(3))
    assert [name.split(".")[-1] for name in graphs.fallbacks] == ["neg", "Custom"]
    assert graphs.backward.code.count("gradsmith_python.call") == 2
    with pytest.raises(UnsupportedError, match="hook .* strict=True"):
        build_backward(run_model, make_sample(3), strict=True)


def test_pure_backward_is_traced():
    function = make_function(
        lambda ctx, x: x * 2, lambda ctx, grad: torch.sin(grad) * 3
    )
    assert "aten.sin" in build_backward(function.apply, make_sample(3)).backward.code


def observe_outputs(call, row_count):
    x = make_sample(row_count, 2)
    outputs = call(x)
    sum(output.square().sum() for output in outputs).backward()
    return outputs, x.grad


def test_views_and_hooks_follow_dynamic_sizes():
    def run_model(x):
        hidden = x.sin()
        hidden.register_hook(lambda grad: grad / x.shape[0])
        return hidden.view(x.shape[0], -1), hidden[1:], hidden.exp().sum()

    sizes = [{0: torch.export.Dim("rows", min=3)}]
    graphs = build_backward(run_model, make_sample(4, 2), dynamic_shapes=sizes)
    assert_close(
        observe_outputs(graphs.module(rebuild=False), 6), observe_outputs(run_model, 6)
    )


def test_connected_outputs_run_through_an_edited_backward():
    def run_model(x):
        hidden = x.sin()
        return hidden, hidden.exp().sum(), hidden[1:], x[0], hidden

    graphs, calls = build_backward(run_model, make_sample(3, 2)), []
    graphs.backward.register_forward_hook(lambda *args: calls.append(args))
    assert_close(observe_outputs(graphs.module(), 3), observe_outputs(run_model, 3))
    assert len(calls) == 1
