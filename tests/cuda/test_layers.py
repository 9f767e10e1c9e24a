"""CUDA-only kernels, and the layers that dispatch to them."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from gradsmith import build_backward
from gradsmith.errors import UnsupportedError
from tests.cuda.compare import (
    assert_close_in_norm,
    assert_matches_eager,
    assert_steps_match,
    sample_cuda_tensor,
)
from tests.rules.samples import compute_derivatives

aten = torch.ops.aten
BFLOAT16 = torch.bfloat16
ATTENTION_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
with_and_without_primitives = pytest.mark.parametrize(
    "primitives", [False, True], ids=["kernel", "primitives"]
)


@pytest.fixture(autouse=True)
def seed_generators():
    torch.manual_seed(0)


def make_attention_inputs(query_count=24, key_count=24, groups=4, width=16):
    sizes = (query_count, 4), (key_count, groups), (key_count, groups)
    tensors = [
        sample_cuda_tensor(2, *size, width, dtype=BFLOAT16).transpose(1, 2)
        for size in sizes
    ]
    return [x.detach().requires_grad_() for x in tensors]


#: name -> (input factory, keyword arguments, kernels that do not support the call)
ATTENTION_CALLS = {
    "plain": (lambda: make_attention_inputs(13, 27), {}, ()),
    "causal": (make_attention_inputs, {"is_causal": True, "scale": 0.4}, ()),
    "dropout": (make_attention_inputs, {"dropout_p": 0.3}, ()),
    "grouped": (
        lambda: make_attention_inputs(groups=2),
        {"enable_gqa": True},
        ("efficient",),
    ),
    "narrow": (lambda: make_attention_inputs(width=12), {}, ("efficient", "cudnn")),
    "mask": (
        lambda: [*make_attention_inputs(13, 27), sample_cuda_tensor(2, 1, 13, 27) > -1],
        {},
        ("flash",),
    ),
    "bias": (
        lambda: [
            *make_attention_inputs(13, 27),
            sample_cuda_tensor(1, 4, 13, 27, dtype=BFLOAT16),
        ],
        {},
        ("flash", "cudnn"),
    ),
}


@pytest.mark.parametrize(
    ("kernel", "call", "primitives"),
    [
        (kernel, call, primitives)
        for call, (_, _, unsupported_kernels) in ATTENTION_CALLS.items()
        for kernel in ATTENTION_BACKENDS
        for primitives in (False, True)
        if kernel not in unsupported_kernels and not (primitives and call == "dropout")
    ],
)
def test_attention_matches_eager(kernel, call, primitives):
    make_inputs, options, _ = ATTENTION_CALLS[call]

    def compute_attention(*tensors):
        return F.scaled_dot_product_attention(*tensors, **options)

    with sdpa_kernel(ATTENTION_BACKENDS[kernel]):
        ops = assert_matches_eager(
            compute_attention, make_inputs(), {}, BFLOAT16, primitives=primitives
        )
    name = f"aten._scaled_dot_product_{kernel}_attention.default"
    assert (name in ops) != primitives


@pytest.mark.parametrize("kernel", ATTENTION_BACKENDS)
def test_attention_supports_dynamic_length(kernel):
    def compute_attention(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, None, 0.2, True)

    shapes = [{2: Dim("length", max=256)}] * 3
    with sdpa_kernel(ATTENTION_BACKENDS[kernel]):
        graphs = build_backward(
            compute_attention,
            make_attention_inputs(),
            strict=True,
            dynamic_shapes=shapes,
        )
        for length in (7, 64, 130):
            inputs = make_attention_inputs(length, length)
            assert_steps_match(
                graphs.module(),
                compute_attention,
                compute_attention,
                inputs,
                {},
                BFLOAT16,
            )


@pytest.mark.parametrize("kernel", ATTENTION_BACKENDS)
def test_attention_second_order_matches_math_backend(kernel):
    def compute_attention(*tensors):
        return [F.scaled_dot_product_attention(*tensors, is_causal=True)]

    inputs = make_attention_inputs()
    with sdpa_kernel(ATTENTION_BACKENDS[kernel]):
        module = build_backward(compute_attention, inputs, strict=True).module()
    with sdpa_kernel(SDPBackend.MATH):
        expected = compute_derivatives(compute_attention, inputs, 2)
    assert_close_in_norm(compute_derivatives(module, inputs, 2), expected, BFLOAT16)


def test_causal_bias_matches_eager():
    bias = causal_lower_right(13, 27)

    def compute_attention(*tensors):
        return F.scaled_dot_product_attention(*tensors, bias)

    assert_matches_eager(compute_attention, make_attention_inputs(13, 27), {}, BFLOAT16)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_low_level_attention_kernel_matches_eager(kernel, dropout):
    def compute_attention(*x):
        if kernel == "flash":
            options = None, None, 24, 24, dropout, True, False
            return aten._flash_attention_forward(*x, *options)[0]
        return aten._efficient_attention_forward(*x, *[None] * 5, dropout, 2, True)[0]

    inputs = [sample_cuda_tensor(2, 24, 4, 16, dtype=BFLOAT16) for _ in range(3)]
    assert_matches_eager(compute_attention, inputs, {}, BFLOAT16)


#: name -> (layer factory, input shape)
LAYERS = {
    "batch_norm_1d": (lambda: nn.BatchNorm1d(8), (6, 8)),
    "batch_norm": (lambda: nn.BatchNorm2d(8), (4, 8, 5, 6)),
    "no_statistics": (lambda: nn.BatchNorm2d(8, 1e-5, 0.1, True, False), (4, 8, 5, 6)),
    "instance_norm": (
        lambda: nn.InstanceNorm2d(8, 1e-5, 0.1, True, True),
        (4, 8, 5, 6),
    ),
    "group_norm": (lambda: nn.GroupNorm(2, 8), (4, 8, 5, 6)),
    "layer_norm": (lambda: nn.LayerNorm([5, 6]), (4, 8, 5, 6)),
    "rms_norm": (lambda: nn.RMSNorm([5, 6]), (4, 8, 5, 6)),
    "convolution": (lambda: nn.Conv2d(8, 16, 3, 2, 1), (4, 8, 5, 6)),
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, groups=8), (4, 8, 5, 6)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 4, 3, 2), (4, 8, 5, 6)),
    "weight_norm": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 3)),
        (4, 8, 5, 6),
    ),
    "max_pool": (lambda: nn.MaxPool2d(2), (4, 8, 5, 6)),
    "resize": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), (4, 8, 5, 6)),
    "dropout": (nn.Dropout, (4, 8, 5, 6)),
    "dropout_in_place": (
        lambda: nn.Sequential(nn.GELU(), nn.Dropout(inplace=True)),
        (4, 8, 5, 6),
    ),
    "channel_dropout": (nn.Dropout2d, (4, 8, 5, 6)),
    "log_sigmoid": (nn.LogSigmoid, (4, 8, 5, 6)),
    "lstm_cell": (lambda: nn.LSTMCell(8, 6), (4, 8)),
    "gru_cell": (lambda: nn.GRUCell(8, 6), (4, 8)),
    "gru_cell_without_bias": (lambda: nn.GRUCell(8, 6, False), (4, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 2, 64, 0.0), (6, 4, 32)),
}


@with_and_without_primitives
@pytest.mark.parametrize("mode", ["train", "eval", "channels_last", "autocast"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_eager(name, mode, primitives):
    make_layer, shape = LAYERS[name]
    layer, x = make_layer().cuda().train(mode != "eval"), sample_cuda_tensor(*shape)
    if mode == "channels_last":
        x = x.movedim(1, -1).contiguous().movedim(-1, 1).detach().requires_grad_()
    dtype = BFLOAT16 if mode == "autocast" else torch.float32
    context = partial(torch.autocast, "cuda", BFLOAT16, enabled=dtype == BFLOAT16)
    assert_matches_eager(layer, (x,), {}, dtype, context, primitives=primitives)


RECURRENT_LAYERS = {
    "lstm": lambda: nn.LSTM(8, 6, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(8, 6, proj_size=3),
    "gru": lambda: nn.GRU(8, 6, 2, bias=False),
    "plain": lambda: nn.RNN(8, 6),
}


@pytest.mark.parametrize("cudnn", [True, False], ids=["cudnn", "cells"])
@pytest.mark.parametrize("name", RECURRENT_LAYERS)
def test_recurrent_layer_matches_eager(name, cudnn):
    with torch.backends.cudnn.flags(enabled=cudnn, allow_tf32=False):
        assert_matches_eager(
            RECURRENT_LAYERS[name]().cuda(), (sample_cuda_tensor(5, 4, 8),)
        )


def test_recurrent_layer_matches_eager_under_autocast():
    context = partial(torch.autocast, "cuda", BFLOAT16)
    layer = RECURRENT_LAYERS["lstm"]().cuda()
    assert_matches_eager(layer, (sample_cuda_tensor(5, 4, 8),), {}, BFLOAT16, context)


def test_dropout_between_recurrent_layers_matches_eager():
    """The dropout masks equal those of eager mode without cuDNN, which has its own RNG."""
    layer, x = nn.LSTM(8, 6, 2, dropout=0.5).cuda(), sample_cuda_tensor(5, 4, 8)
    reference_model, module = copy.deepcopy(layer), build_backward(layer, (x,)).module()
    without_cudnn = partial(torch.backends.cudnn.flags, enabled=False)
    assert_steps_match(
        module, layer, reference_model, (x,), {}, torch.float32, without_cudnn
    )
    assert reference_model(x)[0].isfinite().all()


def test_exported_recurrent_layer_matches_eager():
    layer, x = RECURRENT_LAYERS["gru"]().cuda(), sample_cuda_tensor(5, 4, 8)
    module = build_backward(torch.export.export(layer, (x,)), strict=True).module()
    assert_close_in_norm(
        compute_derivatives(module, [x], 1),
        compute_derivatives(layer, [x], 1),
        torch.float32,
    )


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_cudnn_rnn_kernel_matches_eager():
    def call_cudnn_lstm(x, hidden, cell, *weights):
        options = 2, 4, 0, 1, False, 0.0, True, False, [], None
        return aten._cudnn_rnn(x, weights, 4, None, hidden, cell, *options)[:3]

    shapes = (5, 2, 3), (1, 2, 4), (1, 2, 4), (16, 3), (16, 4), (16,), (16,)
    assert_matches_eager(
        call_cudnn_lstm, [sample_cuda_tensor(*shape) for shape in shapes]
    )


def test_recurrent_layer_uses_updated_weights():
    layer, x = RECURRENT_LAYERS["lstm"]().cuda(), sample_cuda_tensor(5, 4, 8)
    reference_model, module = copy.deepcopy(layer), build_backward(layer, (x,)).module()
    for _ in range(3):
        assert_steps_match(module, layer, reference_model, (x,), {}, torch.float32)
        for model in (layer, reference_model):
            torch.optim.SGD(model.parameters(), lr=0.1).step()


#: Kernels that are deprecated or called only below autograd: name -> (function, shapes)
LOW_LEVEL_KERNELS = {
    "depthwise_2d": (
        lambda x, w, b: aten._conv_depthwise2d(x, w, [3, 3], b, *[[1, 1]] * 3),
        [(2, 4, 5, 6), (4, 1, 3, 3), (4,)],
    ),
    "depthwise_3d": (
        lambda x, w, b: aten.conv_depthwise3d(x, w, [2] * 3, b, *[[1] * 3] * 3),
        [(2, 4, 3, 5, 6), (4, 1, 2, 2, 2), (4,)],
    ),
    "convolution": (
        lambda *x: aten.cudnn_convolution(*x, *[[1, 1]] * 3, 2, False, True, False),
        [(2, 4, 5, 6), (6, 2, 3, 3)],
    ),
    "transposed": (
        lambda *x: aten.cudnn_convolution_transpose(
            *x, [1, 1], [1, 0], [2, 2], [1, 1], 1, False, True, False
        ),
        [(2, 4, 5, 6), (4, 2, 3, 3)],
    ),
    "grid_sampler": (aten.cudnn_grid_sampler, [(2, 3, 5, 6), (2, 4, 3, 2)]),
    "affine_grid": (
        lambda x: aten.cudnn_affine_grid_generator(x, 2, 3, 4, 5),
        [(2, 2, 3)],
    ),
    "grid_sample": (
        lambda *x: F.grid_sample(*x, align_corners=True),
        [(2, 3, 5, 6), (2, 4, 3, 2)],
    ),
    "dropout": (lambda x: aten._fused_dropout(x, 0.7)[0], [(8, 16)]),
}


@with_and_without_primitives
@pytest.mark.parametrize("name", LOW_LEVEL_KERNELS)
def test_low_level_kernel_matches_eager(name, primitives):
    call_kernel, shapes = LOW_LEVEL_KERNELS[name]
    inputs = [sample_cuda_tensor(*shape) for shape in shapes]
    assert_matches_eager(lambda *x: call_kernel(*x), inputs, primitives=primitives)


@pytest.mark.parametrize("variant", ["layer", "lists", "tensors"])
def test_cudnn_ctc_loss_matches_eager(variant):
    targets = torch.tensor([1, 2, 2, 3, 1], dtype=torch.int32)
    lengths = [9, 9], [3, 2]
    if variant == "tensors":
        targets = targets.cuda()
        lengths = [targets.new_tensor(values) for values in lengths]

    def compute_loss(logits):
        arguments = logits.log_softmax(-1), targets, *lengths
        if variant == "layer":
            return F.ctc_loss(*arguments)
        return torch._cudnn_ctc_loss(*arguments, 0, True, False)[0]

    assert_matches_eager(compute_loss, (sample_cuda_tensor(9, 2, 4),))


def test_program_on_cpu_and_cuda_matches_eager():
    def run_program(x, scale, rows):
        y = (x * scale)[rows] + torch.tensor([1.0, 2.0, 3.0], device=x.device)
        y[0, [0, 2]] = 1.5
        return y.cpu().sin().cuda() * scale.exp(), y.sum().cpu()

    scale = torch.tensor(0.7, requires_grad=True)
    assert_matches_eager(
        run_program, (sample_cuda_tensor(4, 3), scale, torch.tensor([2, 0, 2]))
    )


def test_fork_rng_matches_eager():
    def run_program(x):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            y = F.dropout(x)
        return y + F.dropout(x)

    assert_matches_eager(run_program, (sample_cuda_tensor(8, 16),))


@pytest.mark.parametrize("seed_function", ["manual_seed", "manual_seed_all"])
def test_seeding_cuda_generator_matches_eager(seed_function):
    def run_program(x):
        getattr(torch.cuda, seed_function)(5)
        return F.dropout(x)

    assert_matches_eager(run_program, (sample_cuda_tensor(8, 16),))


def test_restoring_only_cuda_rng_state_raises():
    def run_program(x):
        state = torch.cuda.get_rng_state()
        y = F.dropout(x)
        torch.cuda.set_rng_state(state)
        return y + F.dropout(x)

    with pytest.raises(UnsupportedError, match="fork_rng"):
        build_backward(run_program, (sample_cuda_tensor(8, 16),))


def test_second_order_reuses_dropout_mask():
    def run_program(x):
        return [F.dropout(x.sin()).square()]

    inputs = [sample_cuda_tensor(8, 16)]
    module = build_backward(run_program, inputs, strict=True).module()
    actual = compute_derivatives(module, inputs, 2)
    assert_close_in_norm(
        actual, compute_derivatives(run_program, inputs, 2), torch.float32
    )
