"""`torch.cond` and `scan` against Python's `if` and `for` under eager autograd."""

import random

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import gradsmith
from gradsmith.errors import UnsupportedError

COND, SCAN = torch.ops.higher_order.cond, torch.ops.higher_order.scan


def run_python_cond(pred, true_fn, false_fn, operands=()):
    return (true_fn if pred else false_fn)(*operands)


def run_python_scan(combine_fn, init, xs, dim=0, reverse=False):
    """Eager's own `scan` compiles with Dynamo, which takes seconds for each call."""
    indices = range(pytree.tree_leaves(xs)[0].shape[dim])
    carry, outputs = init, {}
    for index in reversed(indices) if reverse else indices:
        slices = pytree.tree_map(lambda x, i=index: x.select(dim, i), xs)
        carry, outputs[index] = combine_fn(carry, slices)
    ordered = [outputs[index] for index in indices]
    return carry, pytree.tree_map(
        lambda *ys: None if ys[0] is None else torch.stack(ys, dim), *ordered
    )


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.function, self.scale = function, 2.0
        self.cond, self.scan = torch.cond, scan
        self.double()

    def forward(self, x):
        return self.function(self, x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 7 * ctx.saved_tensors[0]


def branch_on_parameters(m, x):
    return m.cond(
        x.sum() > 0,
        lambda y: m.first(y).tanh() * m.scale,
        lambda y: m.second(y).sin(),
        (x,),
    ).exp()


def branch_on_pytrees(m, x):
    hidden = m.first(x)

    def run_true(tree, unused):
        return {"a": tree["x"].t().sin().t(), "b": (hidden.argmax(0), hidden.sum())}

    def run_false(tree, unused):
        product = tree["x"] * tree["rest"][0] * torch.tensor([1.0, 2.0, 3.0])
        return {"a": product, "b": (hidden.argmin(0), product.detach().mean())}

    operands = {"x": x, "rest": [x]}, m.second(x)
    return m.cond(x.sum() > 0, run_true, run_false, operands)


def branch_without_operands(m, x):
    hidden = m.first(x)
    view = hidden[1:]
    hidden.mul_(2)
    result = m.cond(x.sum() > 0, lambda: view.sin(), lambda: (view * view).add_(1))
    return result.mul_(3) + view


def branch_on_sizes(m, x):
    scale = x.shape[0] ** 0.5
    return m.cond(
        x.shape[0] > 4,
        lambda y: y.reshape(-1).cumsum(0).view(y.shape) / scale,
        lambda y: m.first(y) * y.mean(0),
        (x,),
    )


def branch_around_infinite_gradient(m, x):
    return m.cond(x.min() > 0, torch.log, lambda y: run_checkpointed_layer(m, y), (x,))


def run_checkpointed_layer(m, x):
    return checkpoint(m.first, x.sin(), use_reentrant=False)


def scan_recurrent_cell(m, x):
    def run_cell(h, row):
        h = (m.first(h) + m.second(row)).tanh()
        return h, h * m.scale

    return m.scan(run_cell, x.new_zeros(3), x)


def scan_pytrees_in_reverse(m, x):
    def run_cell(carry, slices):
        h = carry["h"] * slices[0].sigmoid() + slices[1] * m.first.bias.sum()
        return {"h": h, "count": carry["count"] + 1}, (h * carry["count"]).outer(h)

    init = {"h": x[:, 0], "count": torch.tensor(1)}
    return m.scan(run_cell, init, [x, m.second(x)], dim=1, reverse=True)


def scan_without_outputs(m, x):
    return m.scan(lambda h, row: (h.sin() * row, None), x[0], x)[0]


def scan_with_unused_carry(m, x):
    return m.scan(lambda h, row: (h + row, m.first(h * row)), m.second.bias, x)[1]


def nest_operators(m, x):
    def run_cell(h, row):
        def run_inner_scan(y):
            return m.scan(lambda c, v: (c.cos() * v, c + h.sum()), y[0], y)[1]

        h = m.cond(row[0] > 0, run_inner_scan, lambda y: m.first(y * h), (row,))
        return h, h.tanh()

    return m.cond(
        x[0, 1] > 0,
        lambda y: m.scan(run_cell, y[0], y)[1],
        lambda y: m.second(y),
        (x,),
    )


FUNCTIONS = [
    branch_on_parameters,
    branch_on_pytrees,
    branch_without_operands,
    branch_around_infinite_gradient,
    scan_recurrent_cell,
    scan_pytrees_in_reverse,
    scan_without_outputs,
    scan_with_unused_carry,
    nest_operators,
]


def make_input(row_count=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(row_count, 3, generator=generator).double().requires_grad_()


def compute_results(function, model, x, order=1):
    """Return the outputs, and the gradients of `order` for `x` and the parameters."""
    outputs = results = pytree.tree_leaves(function(x))
    for remaining_orders in reversed(range(order)):
        loss = sum(y.sin().sum() for y in results if y.requires_grad)
        results = torch.autograd.grad(
            loss,
            [x, *model.parameters()],
            create_graph=remaining_orders > 0,
            materialize_grads=True,
        )
    return outputs, results


def assert_matches_python(function, model, x, order=1):
    actual = compute_results(function, model, x, order)
    model.cond, model.scan = run_python_cond, run_python_scan
    expected = compute_results(model, model, x, order)
    model.cond, model.scan = torch.cond, scan
    torch.testing.assert_close(actual, expected)


def list_inputs(row_count=4):
    x = make_input(row_count)
    return [y.detach().requires_grad_() for y in (x, -x, x.abs(), x * 0)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_module_matches_python_control_flow(function):
    model = Model(function)
    graphs = gradsmith.build_backward(model, (make_input(),), strict=True)
    module = graphs.module()
    for x in list_inputs():
        assert_matches_python(module, model, x)
    with torch.no_grad():
        outputs = module(x)
    torch.testing.assert_close(outputs, module(x))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_second_order_matches_python_control_flow(function):
    model = Model(function)
    module = gradsmith.build_backward(model, (make_input(),), strict=True).module()
    for x in list_inputs()[:3]:
        assert_matches_python(module, model, x, order=2)


@pytest.mark.parametrize("function", [*FUNCTIONS, branch_on_sizes])
def test_dynamic_sizes_use_one_pair_of_graphs(function):
    model, shapes = Model(function), [{0: torch.export.Dim("rows", min=3)}]
    graphs = gradsmith.build_backward(
        model, (make_input(),), strict=True, dynamic_shapes=shapes
    )
    module = graphs.module(rebuild=False)
    for x in list_inputs(4)[:2] + list_inputs(7)[:2]:
        assert_matches_python(module, model, x)


@pytest.mark.parametrize(
    ("function", "target"),
    [(branch_on_parameters, COND), (scan_recurrent_cell, SCAN), (nest_operators, COND)],
)
def test_graph_modules_call_higher_order_operators(function, target):
    model = Model(function)
    graphs = gradsmith.build_backward(model, (make_input(),), strict=True)
    for graph in graphs.forward, graphs.backward:
        graph.graph.lint()
        assert len(graph.graph.find_nodes(op="call_function", target=target)) == 1
        assert not any("addmm" in node.name for node in graph.graph.nodes)
        graph.recompile()  # so that module() runs the GraphModule
    rules = {
        node.meta["gradsmith"].rule
        for body in graphs.backward.children()
        for node in body.graph.nodes
    }
    assert any(rule and "addmm" in rule for rule in rules)
    for x in list_inputs()[:2]:
        assert_matches_python(graphs.module(), model, x)


@pytest.mark.parametrize("function", [branch_on_parameters, scan_recurrent_cell])
def test_state_that_only_a_body_reads_is_guarded(function):
    model, x = Model(function), list_inputs()[2]
    module = gradsmith.build_backward(model, (x,), strict=True).module()
    module(x)
    model.scale = 5.0
    assert_matches_python(module, model, x)


@pytest.mark.parametrize("seed", range(8))
def test_random_nesting_matches_python_control_flow(seed):
    generator = random.Random(seed)

    def make_function(depth):
        if not depth:
            return generator.choice(
                [
                    lambda m, x: m.first(x).tanh(),
                    lambda m, x: x * m.second.bias,
                    lambda m, x: x.softmax(-1),
                    lambda m, x: x.flip(0).sin(),
                ]
            )
        left, right = make_function(depth - 1), make_function(depth - 1)
        reverse = generator.random() < 0.5

        def run_cond(m, x):
            branches = lambda y: left(m, y), lambda y: right(m, y) * x
            return m.cond(x.sum() > 0, *branches, (x,))

        def run_scan(m, x):
            def run_cell(h, y):
                return left(m, h) + y, right(m, h * x)

            carry, ys = m.scan(run_cell, x, torch.stack([x, -x]), reverse=reverse)
            return carry * ys[0] + ys[1]

        return generator.choice([run_cond, run_scan])

    model = Model(make_function(3))
    module = gradsmith.build_backward(model, (make_input(),), strict=True).module()
    for index in range(3):
        assert_matches_python(module, model, make_input(seed=index))


def test_function_in_a_body_keeps_its_backward():
    model = Model(lambda m, x: m.cond(x.sum() > 0, Cube.apply, torch.sin, (x,)))
    graphs = gradsmith.build_backward(model, (make_input(),))
    assert graphs.fallbacks == [f"{__name__}.Cube"]
    for x in list_inputs():
        assert_matches_python(graphs.module(), model, x)


def test_assertion_runs_only_in_its_branch():
    def invert(x):
        return torch.cond(x.sum() > 0, torch.linalg.inv, torch.sin, (x,))

    ones = torch.ones(2, 2, requires_grad=True)
    module = gradsmith.build_backward(invert, (ones,), strict=True).module()
    torch.testing.assert_close(module(-ones), (-ones).sin())
    with pytest.raises(torch.linalg.LinAlgError):
        module(ones)


def test_empty_scan_returns_its_initial_carry():
    def run_scan(h, xs):
        return scan(lambda c, x: (c * x, c + x), h, xs)

    h, xs = torch.ones(3, requires_grad=True), torch.ones(0, 3, requires_grad=True)
    carry, ys = gradsmith.build_backward(run_scan, (h, xs)).module()(h, xs)
    carry.sum().backward()
    torch.testing.assert_close((carry, h.grad, ys), (h, torch.ones(3), xs))


def test_only_operands_that_a_branch_reads_get_gradients():
    def run_cond(x, weight, unused):
        branches = lambda a, b, _: a * b, lambda a, b, _: a.sin()
        return torch.cond(x.sum() > 0, *branches, (x, weight, unused))

    x, weight, unused = (torch.full([2], -1.0, requires_grad=True) for _ in range(3))
    inputs = x, weight, unused
    gradsmith.build_backward(run_cond, inputs).module()(*inputs).sum().backward()
    assert weight.grad.tolist() == [0, 0]
    assert unused.grad is None


def test_operators_run_inside_a_checkpoint_with_a_memory_budget():
    def combine_operators(m, x):
        return scan_recurrent_cell(m, branch_on_parameters(m, x))[1]

    model = Model(lambda m, x: checkpoint(combine_operators, m, x, use_reentrant=False))
    module = gradsmith.build_backward(
        model, (make_input(),), memory_budget=1 << 20
    ).module()
    for x in list_inputs()[:2]:
        assert_matches_python(module, model, x)


@pytest.mark.slow
@pytest.mark.parametrize("frontend", ["module", "export", "compile"])
def test_frontends_match_eager_operators(frontend):
    def run_model(m, x):
        def run_cell(h, row):
            h = m.first(h).tanh() + row
            return h, h.sin()

        y = torch.cond(
            x.sum() > 0, lambda a, _: m.second(a), lambda a, _: a.cos(), (x, m.unused)
        )
        return scan(run_cell, x.new_zeros(3), y, reverse=True)

    model, example = Model(run_model), (make_input(),)
    model.unused = nn.Parameter(torch.ones(2))
    if frontend == "compile":
        function = torch.compile(
            model, backend="gradsmith", options={"strict": True}, fullgraph=True
        )
    else:
        source = torch.export.export(model, example) if frontend == "export" else model
        function = gradsmith.build_backward(source, example, strict=True).module()
    for x in list_inputs()[:2]:
        results = []
        for candidate in function, model:
            outputs = candidate(x)
            loss = outputs[0].sum() + outputs[1].square().sum()
            wrt = [x, *model.parameters()]
            results.append((outputs, torch.autograd.grad(loss, wrt, allow_unused=True)))
        torch.testing.assert_close(*results)


@pytest.mark.slow
def test_inductor_compiles_the_nodes_around_an_operator():
    model = Model(branch_on_parameters)
    graphs = gradsmith.build_backward(model, (make_input(),), strict=True)
    module = graphs.module(compiler="inductor")
    for x in list_inputs()[:2]:
        assert_matches_python(module, model, x)


def wrap_in_cond(branch):
    return lambda x: torch.cond(x.sum() > 0, branch, torch.sin, (x * 2,))


def store_tensor(x):
    stored = []
    scan(lambda h, row: (stored.append(h * 2) or h + row, None), x[0], x)
    return stored[0]


def register_hook(x):
    y = x.sin()
    y.register_hook(torch.neg)
    return y


def overwrite_operand(x):
    y = x * 2
    result = torch.cond(x.sum() > 0, torch.cos, torch.sin, (y,))
    y.data.mul_(3)
    return result


def permute_carry(x):
    init = {"a": x[0], "b": x[1]}
    return scan(lambda c, row: ({"b": c["b"] + row, "a": -c["a"]}, None), init, x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (wrap_in_cond(nn.Dropout()), "draws random numbers"),
        (wrap_in_cond(lambda y: y.mul_(2)), "writes to an operand"),
        (wrap_in_cond(nn.BatchNorm1d(3).double()), "writes to an operand"),
        (wrap_in_cond(lambda y: y * y[y > 0].sum()), "depends on tensor values"),
        (wrap_in_cond(lambda y: y[1:].sin()), "equal shapes"),
        (wrap_in_cond(lambda y: (y.sin(),)), "differently nested"),
        (wrap_in_cond(register_hook), "tensor hooks"),
        (store_tensor, "stored or used outside"),
        (overwrite_operand, "write through .data"),
        (permute_carry, "nested like init"),
        (lambda x: scan(lambda h, y: (h + y, None), x[0, 0], x), "keep the shapes"),
        (
            lambda x: while_loop(lambda y: y.sum() < 9, lambda y: (y + 1,), (x,)),
            "only control flow",
        ),
    ],
)
def test_unsupported_body_raises(function, message):
    with pytest.raises(UnsupportedError, match=message):
        gradsmith.build_backward(function, (make_input(),))


def test_unsupported_uses_of_graphs_raise(tmp_path):
    function, x = wrap_in_cond(torch.cos), make_input()
    with pytest.raises(UnsupportedError, match="no control flow"):
        gradsmith.build_backward(function, (x,), primitives=True)
    graphs = gradsmith.build_backward(function, (x,))
    with pytest.raises(UnsupportedError, match="graphs.joint"):
        gradsmith.build_backward(graphs.joint, (x, make_input()))
    with pytest.raises(UnsupportedError, match="torch.cond"):
        graphs.save(tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:Error detected")
def test_anomaly_detection_reports_the_operator():
    x = torch.zeros(2, requires_grad=True)
    function = wrap_in_cond(lambda y: (y - 2).sqrt() * 0)
    module = gradsmith.build_backward(function, (x,)).module()
    with torch.autograd.set_detect_anomaly(True):
        module(x).sum().backward()
        with pytest.raises(RuntimeError, match="cond"):
            module(x + 1).sum().backward()
