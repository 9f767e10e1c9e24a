"""The arguments, results and errors of `build_backward`."""

import copy
import ctypes
import pickle
import threading

import pytest
import torch
import yaml
from torch import fx, nn
from torch.testing import assert_close

from gradsmith import GradsmithError, build_backward
from gradsmith.errors import UnsupportedError
from tests.support.compare import (
    assert_matches_eager,
    make_cotangent,
    make_sample,
    run_joint,
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 5), nn.BatchNorm1d(5)

    def forward(self, x):
        return self.norm(self.linear(x)).tanh().t() * torch.tensor([1.0, 2.0, 3.0])


@pytest.fixture
def block():
    torch.manual_seed(0)
    return Block().double()


def test_graphs_run_by_their_signature(block):
    x = make_sample(3, 4)
    graphs = build_backward(block, (x,), strict=True)
    results = run_joint(graphs, {**block.state_dict(), "x": x})
    out = block(x)
    out.backward(make_cotangent(out))
    expected = {("output", 0): out, ("gradient", "x"): x.grad}
    expected |= {("gradient", name): p.grad for name, p in block.named_parameters()}
    expected |= {("mutation", name): b for name, b in block.named_buffers()}
    assert_close(results, expected)


def test_nodes_record_their_provenance(block):
    graphs = build_backward(block, (make_sample(3, 4),))
    joint = {node.name: node for node in graphs.joint.graph.nodes}
    for half in (graphs.forward, graphs.backward):
        assert all(
            node.name in joint and "val" in node.meta for node in half.graph.nodes
        )
    info = joint["tanh_backward"].meta["gradsmith"]
    assert (info.phase, info.forward) == ("backward", "tanh")
    assert info.rule.endswith("tanh_grad") and info.source[0] == __file__
    assert joint["tanh"].meta["gradsmith"].saved
    assert joint["addmm"].meta["gradsmith"].module == "linear"
    assert joint["addmm"].meta.get("val").shape == (3, 5)
    assert dict(joint["tanh"].meta).keys() == {"val", "gradsmith"}


def test_graph_modules_copy_pickle_and_recompile():
    x = make_sample(3)
    joint = build_backward(lambda x: x.clamp(max=float("inf")).max(0)[0], (x,)).joint
    inputs = x.detach(), x.new_ones(())
    for reference in (copy.deepcopy(joint), pickle.loads(pickle.dumps(joint))):
        reference.recompile()
        assert_close(reference(*inputs), joint(*inputs))


def test_graph_modules_accept_new_nodes():
    x = make_sample(3)
    forward = build_backward(lambda x: x.sin().sin(), (x,)).forward
    graph, sin = forward.graph, torch.ops.aten.sin.default
    first, second = graph.find_nodes(op="call_function", target=sin)
    with graph.inserting_after(first):
        second.args = (graph.create_node("call_function", sin, (first,), name="sin"),)
    graph.lint()
    forward.recompile()
    assert len(graph.nodes) == len({node.name for node in graph.nodes}) == 5
    assert_close(forward(x.detach())[0], x.sin().sin().sin())


def test_source_lines_of_a_long_function():
    namespace = {}
    source = "def model(x):\n" + "    x = x.sin()\n\n" * 300 + "    return x"
    exec(compile(source, "long.py", "exec"), namespace)
    graph = build_backward(namespace["model"], (make_sample(3),)).forward.graph
    calls = [node for node in graph.nodes if node.op == "call_function"]
    assert [node.meta["gradsmith"].source for node in calls] == [
        ("long.py", line) for line in range(2, 602, 2)
    ]


def test_any_parameter_name_makes_valid_code():
    names = ["0", "class", "torch", "a-b", "é", "x')\n"]
    table = nn.ParameterDict({name: make_sample(2) for name in names})
    graphs = build_backward(lambda: sum(p.sin() for p in table.values()))
    assert len(graphs.forward(*table.values())) == 1 + len(names)


def test_wrt_by_tensor_and_name(block):
    x = make_sample(3, 4).detach()
    graphs = build_backward(block, (x,), wrt=[x, "norm.bias"])
    assert [slot.target for slot in graphs.signature.backward_outputs] == [
        "x",
        "norm.bias",
    ]
    for wrong, message in (
        ("nothing", "not a parameter"),
        ("norm.num_batches_tracked", "floating"),
    ):
        with pytest.raises(GradsmithError, match=message):
            build_backward(block, (x,), wrt=wrong)


def test_traced_and_exported_models(block):
    x = make_sample(3, 4)
    assert_matches_eager(fx.symbolic_trace(copy.deepcopy(block)), (x,))
    graphs = build_backward(torch.export.export(block, (x,)), strict=True)
    info = {node.name: node.meta["gradsmith"] for node in graphs.forward.graph.nodes}
    assert (info["addmm"].module, info["addmm"].source[0]) == ("linear", __file__)
    reference = copy.deepcopy(block)
    for element in (graphs.module(), reference):
        element(x).square().sum().backward()
    assert_close(block.linear.weight.grad, reference.linear.weight.grad)
    assert_close(block.state_dict(), reference.state_dict())


def test_graphs_of_meta_weights_run_on_real_weights(block):
    x = make_sample(3, 4)
    empty = copy.deepcopy(block).to("meta")
    state = {**block.state_dict(), "x": x}
    assert_close(
        run_joint(build_backward(empty, (x,)), state),
        run_joint(build_backward(block, (x,)), state),
    )


def test_strict_build_never_runs_the_autograd_engine(block, monkeypatch):
    def raise_on_call(*args, **kwargs):
        raise AssertionError("the engine ran")

    monkeypatch.setattr(torch.autograd.graph, "_engine_run_backward", raise_on_call)
    assert build_backward(block, (make_sample(3, 4),), strict=True).fallbacks == []
    with pytest.raises(AssertionError, match="the engine ran"):
        build_backward(cube, (make_sample(3),))


@torch.library.custom_op("graph_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 7
    * grad
    * ctx.saved_tensors[0],  # not the true derivative, so the test can detect it
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0] * 2),
)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength, ctx.x = strength, x
        out = x.exp()
        ctx.save_for_backward(out)
        return out, x.sin(), x.argmax()

    @staticmethod
    def backward(ctx, first, second, index):
        return -ctx.strength * first * ctx.saved_tensors[0] + second * ctx.x, None


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


FALLBACKS = {
    "cube": lambda x: cube(x.sin()) * x,
    "Reversed": lambda x: Reversed.apply(x * 2, 3.0)[0] * x,
    "Doubled": lambda x: Doubled.apply(x + 1).sin(),
}


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_dirty(x)
        constant = x.cos()
        ctx.mark_non_differentiable(constant)
        return x.mul_(3), y, constant

    @staticmethod
    def backward(ctx, first, second, _):
        return first * 7, -second


def test_apply_may_be_looked_up_before_the_build():
    reverse, double, triple = Reversed.apply, Doubled.apply, Tripled.apply

    def run_model(x):
        with torch.no_grad():
            constant = reverse(x, 2.0)[0]
        y, z = x + 1, x * x
        double(y)
        _, same, cosine = triple(z, x)
        return reverse(y, 3.0)[1] * constant, z.sin(), same * cosine, cosine

    assert len(assert_matches_eager(run_model, (make_sample(3),)).fallbacks) == 3


def test_function_defined_during_build_keeps_its_backward():
    def run_model(x):
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(x, factor=3.0):
                return x.sin()

            @staticmethod
            def setup_context(ctx, inputs, output):
                _, ctx.factor = inputs

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.factor, None

        return Scaled.apply(x)

    assert_matches_eager(run_model, (make_sample(3),))


@pytest.mark.parametrize("name", FALLBACKS)
def test_fallback_is_listed_and_rejected_by_strict(name):
    graphs = assert_matches_eager(FALLBACKS[name], (make_sample(3),))
    (fallback,) = graphs.fallbacks
    assert fallback.endswith(name)
    assert fallback in {
        node.meta["gradsmith"].fallback for node in graphs.backward.graph.nodes
    }
    with pytest.raises(UnsupportedError, match="test_api.py.*has no rule") as caught:
        build_backward(FALLBACKS[name], (make_sample(3),), strict=True)
    forward, backward = yaml.safe_load(str(caught.value).partition("\n\n")[2])
    assert forward["backward"] == backward["backward_op"] == f"{name.lower()}_grad"


def store_result(x, cache):
    cache.append(x * 2)
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: x if x.sum() > 0 else -x, "test_api.py.*a branch on a tensor"),
        (lambda x, _: x * x.max().item(), r"test_api.py.*item\(\)"),
        (lambda x, _: x if (x > 0).sum().item() else -x, "test_api.py.*branches"),
        (lambda x, _: x.detach().numpy(), "test_api.py.*numpy"),
        (lambda x, _: x.sin().grad_fn.register_hook(print), "test_api.py.*hook"),
        (lambda x, _: x.sum().backward(), "test_api.py.*backward"),
        (
            lambda x, _: torch.set_rng_state(torch.zeros(8, dtype=torch.uint8)),
            "test_api.py.*saved state",
        ),
        (store_result, "stores tensors in one of its arguments"),
    ],
)
def test_unsupported_program_raises(function, message):
    with pytest.raises(UnsupportedError, match=message):
        build_backward(function, (make_sample(3), []))


def test_failed_build_restores_state(block):
    weight, call = block.linear.weight, nn.Module._call_impl
    with pytest.raises(RuntimeError):
        build_backward(block, (make_sample(3, 7),))
    assert block.linear.weight is weight and nn.Module._call_impl is call
    assert not torch.compiler.is_compiling()
    assert_matches_eager(block, (make_sample(3, 4),))


def test_other_threads_train_during_a_build(block):
    def train_in_thread():
        Doubled.apply(block(make_sample(3, 4))).sum().backward()

    def run_model(x):
        thread = threading.Thread(target=train_in_thread)
        thread.start()
        thread.join()
        return x.sin()

    assert build_backward(run_model, (make_sample(3),)).fallbacks == []
    assert type(block.linear.weight.grad) is torch.Tensor


def test_tables_of_functions_work_during_and_after_a_capture():
    """PyTorch fills such tables on import, and a first dynamic size imports much of it."""
    before = {torch.ops.aten.lstm.input}

    def run_model(x):
        assert torch.ops.aten.lstm.input in before
        return x * 2, {torch.tensor}

    _, during = build_backward(run_model, make_sample(3)).module()(make_sample(3))
    assert torch.tensor in during


def test_tensor_indexing_does_not_affect_later_captures():
    x = torch.randn(3, 4, requires_grad=True)
    build_backward(lambda x: x[x[:, 0].argmax()], (x,))

    def run_model(x):
        # PyTorch's argument parsers would take a sequence for a list of numbers.
        assert not ctypes.pythonapi.PySequence_Check(ctypes.py_object(x))
        return x * 2

    build_backward(run_model, (x,))
