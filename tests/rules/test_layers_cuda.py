"""Checks the rules of CUDA-only ops on the CPU: shapes by kernel, values by composite."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import gradsmith.generated.aten  # noqa: F401
from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.operators import get_operator
from gradsmith.makers.registry import find_rule
from tests.rules.samples import compute_derivatives
from tests.support.compare import make_cotangent, make_sample, observe_step, run_joint

aten = torch.ops.aten
ATTENTION_SHAPES = [(2, 2, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8)]
BIASED_ATTENTION_SHAPES = [*ATTENTION_SHAPES, (2, 2, 3, 5)]


def compute_attention(query, key, value, bias=0.0, diagonal=5):
    is_masked = ~torch.ones(3, 5, dtype=torch.bool).tril(diagonal)
    scores = (query @ key.mT / 8**0.5 + bias).masked_fill(is_masked, -torch.inf)
    return [scores.softmax(-1) @ value]


def compute_lstm_cell(input_gates, hidden_gates, cell, input_bias, hidden_bias):
    gates = input_gates + hidden_gates + input_bias + hidden_bias
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return [output_gate.sigmoid() * cell.tanh(), cell]


def compute_gru_cell(input_gates, hidden_gates, hidden, input_bias, hidden_bias):
    input_reset, input_update, input_new = (input_gates + input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = (hidden_gates + hidden_bias).chunk(3, 1)
    candidate = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return [candidate.lerp(hidden, (input_update + hidden_update).sigmoid())]


#: name -> (op, input shapes, function from inputs to the op's arguments, eager reference)
CASES = {
    "flash": (
        aten._scaled_dot_product_flash_attention,
        ATTENTION_SHAPES,
        lambda *x: (*x, 0.0, True),
        lambda *x: compute_attention(*x, diagonal=2),
    ),
    "efficient": (
        aten._scaled_dot_product_efficient_attention,
        ATTENTION_SHAPES,
        lambda *x: (*x, None, True, 0.0, True),
        lambda *x: compute_attention(*x, diagonal=0),
    ),
    "efficient_with_bias": (
        aten._scaled_dot_product_efficient_attention,
        BIASED_ATTENTION_SHAPES,
        lambda *x: (*x, True),
        compute_attention,
    ),
    "cudnn": (
        aten._scaled_dot_product_cudnn_attention,
        ATTENTION_SHAPES,
        lambda *x: (*x, None, True, 0.0, True),
        lambda *x: compute_attention(*x, diagonal=0),
    ),
    "cudnn_with_bias": (
        aten._scaled_dot_product_cudnn_attention,
        BIASED_ATTENTION_SHAPES,
        lambda *x: (*x[:3], x[3].detach(), True),
        lambda *x: compute_attention(*x[:3], x[3].detach()),
    ),
    "batch_norm": (
        aten.cudnn_batch_norm,
        [(4, 2, 3), (2,), (2,)],
        lambda *x: (*x, None, None, True, 0.1, 1e-5),
        lambda x, *affine: [F.batch_norm(x, None, None, *affine, True)],
    ),
    "rms_norm": (
        aten._fused_rms_norm,
        [(4, 2, 3), (2, 3)],
        lambda x, weight: (x, [2, 3], weight, None),
        lambda x, weight: [F.rms_norm(x, [2, 3], weight)],
    ),
    "lstm_cell": (
        aten._thnn_fused_lstm_cell,
        [(3, 8), (3, 8), (3, 2), (8,), (8,)],
        lambda *x: x,
        compute_lstm_cell,
    ),
    "gru_cell": (
        aten._thnn_fused_gru_cell,
        [(3, 6), (3, 6), (3, 2), (6,), (6,)],
        lambda *x: x,
        compute_gru_cell,
    ),
}


def make_program(name):
    packet, shapes, make_arguments, reference = CASES[name]
    output_count = 2 if name == "lstm_cell" else 1
    inputs = [make_sample(*shape, phase=index) for index, shape in enumerate(shapes)]
    return (
        lambda *x: list(packet(*make_arguments(*x))[:output_count]),
        inputs,
        reference,
    )


@pytest.mark.parametrize("name", CASES)
def test_primitive_graphs_run_on_the_cpu(name):
    function, inputs, reference = make_program(name)
    graphs = gradsmith.build_backward(function, inputs, strict=True, primitives=True)
    actual = compute_derivatives(graphs.module(), inputs, 2)
    assert_close(actual, compute_derivatives(reference, inputs, 2))


@pytest.mark.parametrize("name", CASES)
def test_default_graphs_call_a_backward_kernel(name):
    function, inputs, _ = make_program(name)
    graph = gradsmith.build_backward(function, inputs, strict=True).backward.graph
    kernels = [node for node in graph.nodes if "backward" in str(node.target)]
    # On the CPU, PyTorch decomposes RMS norm before it reaches the tracer.
    assert len(kernels) == (name != "rms_norm")


@pytest.mark.parametrize("name", [name for name in CASES if name != "gru_cell"])
def test_gradients_of_fake_cuda_tensors_have_input_shapes(name):
    packet, shapes, make_arguments, _ = CASES[name]
    op = get_operator(packet.default)
    with FakeTensorMode():
        inputs = [torch.empty(shape, device="cuda:0") for shape in shapes]
        arguments, results = op.bind(make_arguments(*inputs), {}), packet(
            *make_arguments(*inputs)
        )
        cotangents = [results[0]] + [None] * (len(results) - 1)
        needs_input_grad = [torch.is_tensor(x) for x in arguments]
        grads = (
            find_rule(op.name)
            .maker(arguments, results, cotangents, needs_input_grad)
            .run()
        )
    grads = [
        grad for grad, needed in zip(grads, needs_input_grad, strict=True) if needed
    ]
    assert [(x.shape, x.device) for x in grads] == [(x.shape, x.device) for x in inputs]


def test_fused_rms_norm_composite_matches_eager():
    x, weight = make_sample(4, 2, 3), make_sample(2, 3, phase=2)
    rule, arguments = find_rule("aten::_fused_rms_norm"), [x, [2, 3], weight, None]
    results, expected = rule.composite(*arguments), F.rms_norm(x, [2, 3], weight)
    cotangent = make_cotangent(expected)
    maker = rule.maker(
        arguments, results, [cotangent, None], [True, False, True, False]
    )
    assert_close(results[0], expected)
    assert_close(
        maker.run(True)[::2], torch.autograd.grad(expected, [x, weight], cotangent)
    )


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a CPU-only PyTorch")
def test_fake_cuda_input_raises_without_cuda_build():
    with FakeTensorMode():
        x = torch.empty(3, device="cuda:0", requires_grad=True)
    with pytest.raises(UnsupportedError, match="built without"):
        gradsmith.build_backward(torch.sin, [x])


def test_attention_composite_raises_for_dropout():
    op = get_operator(aten._scaled_dot_product_flash_attention.default)
    arguments = op.bind([*(make_sample(*shape) for shape in ATTENTION_SHAPES), 0.5], {})
    with pytest.raises(UnsupportedError, match="dropout mask"):
        find_rule(op.name).composite(*arguments)


def _call_cudnn_lstm(x, hidden, cell, *weights):
    options = 2, 4, 0, 1, False, 0.0, True, False, [], None
    return aten._cudnn_rnn(x, weights, 4, None, hidden, cell, *options)[0]


#: These have no composite, so only their shapes can be checked without a GPU.
KERNELS_WITHOUT_COMPOSITE = {
    "flash": (
        lambda *x: aten._flash_attention_forward(
            *x, None, None, 3, 3, 0.0, True, False
        )[0],
        [(2, 3, 2, 8)] * 3,
    ),
    "efficient": (
        lambda *x: aten._efficient_attention_forward(*x, *[None] * 5, 0.0, 2, True)[0],
        [(2, 3, 2, 8)] * 3,
    ),
    "lstm": (
        _call_cudnn_lstm,
        [(5, 2, 3), *[(1, 2, 4)] * 2, (16, 3), (16, 4), (16,), (16,)],
    ),
}


@pytest.mark.parametrize("name", KERNELS_WITHOUT_COMPOSITE)
def test_kernel_without_composite_builds_but_cannot_be_lowered(name):
    function, shapes = KERNELS_WITHOUT_COMPOSITE[name]
    inputs = [make_sample(*shape, dtype=torch.float32) for shape in shapes]
    graph = gradsmith.build_backward(function, inputs, strict=True).backward.graph
    grads = graph.output_node().args[0]
    assert [node.meta["val"].shape for node in grads] == shapes
    with pytest.raises(UnsupportedError, match="cannot be lowered"):
        gradsmith.build_backward(function, inputs, strict=True, primitives=True)


#: name -> (layer factory, input shape, the op that the layer dispatches to on CUDA)
LAYERS = {
    "lstm": (lambda: nn.LSTM(8, 6, 2, bidirectional=True), (5, 4, 8), "lstm_cell"),
    "projected": (lambda: nn.LSTM(8, 6, proj_size=3), (5, 4, 8), "lstm_cell"),
    "gru": (lambda: nn.GRU(8, 6, bias=False), (5, 4, 8), "gru_cell"),
    "rms_norm": (lambda: nn.RMSNorm(6), (4, 5, 6), "_fused_rms_norm"),
    "batch_norm": (lambda: nn.BatchNorm2d(3).eval(), (4, 3, 5, 6), "cudnn_batch_norm"),
}


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")
@pytest.mark.parametrize("name", LAYERS)
def test_layer_captured_for_cuda_matches_cpu_gradients(name, monkeypatch):
    if not torch.cuda.is_available():  # Lazy initialization would load the driver.
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    make_layer, shape, kernel = LAYERS[name]
    layer, x = make_layer().double(), make_sample(*shape)
    with FakeTensorMode():
        fake = torch.empty(shape, dtype=x.dtype, device="cuda:0", requires_grad=True)
    build = partial(gradsmith.build_backward, deepcopy(layer).to("meta"), (fake,))
    assert kernel in build(strict=True).forward.code
    graphs = build(strict=True, primitives=True)
    for module in (graphs.joint, graphs.forward, graphs.backward):
        for node in module.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", x.device)
        module.recompile()
    joint_results = run_joint(graphs, {**layer.state_dict(), "input": x, "x": x})
    expected = observe_step(layer, layer, (x,), {})["gradients"]
    gradients = [
        grad for (kind, _), grad in joint_results.items() if kind == "gradient"
    ]
    assert_close(gradients, list(expected.values()))
