"""Layer gradients in cases that the float64 OpInfo sweep does not cover."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gradsmith
from gradsmith.errors import UnsupportedError
from tests.rules.samples import compute_derivatives, matches_finite_differences
from tests.support.compare import (
    assert_matches_eager,
    flatten_tensors,
    make_cotangent,
    make_sample,
    observe_step,
    run_joint,
)

aten = torch.ops.aten
sample_float32 = partial(make_sample, dtype=torch.float32)
with_and_without_primitives = pytest.mark.parametrize("primitives", [False, True])


def build_module(function, inputs, primitives=False):
    graphs = gradsmith.build_backward(
        function, inputs, strict=True, primitives=primitives
    )
    return graphs.module()


def compute_sum_gradients(function, inputs, primitives):
    out = build_module(function, inputs, primitives)(*inputs)
    return torch.autograd.grad(out, inputs, torch.ones_like(out))


@with_and_without_primitives
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_embedding_bag_scales_gradient_by_index_frequency(mode, primitives):
    def apply_embedding_bag(weight):
        indices = torch.tensor([[0, 0, 0, 2]])
        return F.embedding_bag(indices, weight, mode=mode, scale_grad_by_freq=True)

    (grad,) = compute_sum_gradients(
        apply_embedding_bag, [make_sample(3, 1)], primitives
    )
    scale = 1.0 if mode == "sum" else 0.25
    assert grad.flatten().tolist() == [scale, 0.0, scale]


def _make_zero_indices(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def _make_ones_batch(reference_tensor):
    return torch.ones(1024, 2, 1, 1, dtype=reference_tensor.dtype)


#: name -> (input shape, function). Each input element contributes to 1024 output elements.
FAN_OUTS = {
    "embedding": ((1, 2), lambda w: F.embedding(_make_zero_indices(1024), w)),
    "embedding_bag": (
        (1, 2),
        lambda w: F.embedding_bag(_make_zero_indices(1024, 1), w),
    ),
    "max_bag": (
        (1, 2),
        lambda w: F.embedding_bag(_make_zero_indices(1024, 1), w, mode="max"),
    ),
    "layer_norm": (
        (2,),
        lambda b: F.layer_norm(_make_ones_batch(b)[..., 0, 0], (2,), b.detach(), b),
    ),
    "group_norm": ((2,), lambda b: F.group_norm(_make_ones_batch(b), 1, b.detach(), b)),
    "batch_norm": (
        (2,),
        lambda b: F.batch_norm(_make_ones_batch(b), None, None, b.detach(), b, True),
    ),
    "conv_bias": (
        (2,),
        lambda b: F.conv2d(_make_ones_batch(b), _make_ones_batch(b)[:2], b),
    ),
    "conv_weight": ((1, 2, 1, 1), lambda w: F.conv2d(_make_ones_batch(w), w)),
    "transposed_conv": (
        (2, 1, 1, 1),
        lambda w: F.conv_transpose2d(_make_ones_batch(w), w),
    ),
    "prelu": ((2,), lambda w: -F.prelu(-_make_ones_batch(w), w)),
    "replicate": ((1, 1), lambda x: F.pad(x, (0, 1023), "replicate")),
    "nearest": ((1, 1, 1, 1), lambda x: F.interpolate(x, 32)),
    "nearest_exact": (
        (1, 1, 1),
        lambda x: F.interpolate(x, 1024, mode="nearest-exact"),
    ),
    "bilinear": ((1, 1, 1, 1), lambda x: F.interpolate(x, 32, mode="bilinear")),
    "bicubic": ((1, 1, 1, 1), lambda x: F.interpolate(x, 32, mode="bicubic")),
    "adaptive_avg": ((1, 1, 1), lambda x: F.adaptive_avg_pool2d(x, 32)),
    "adaptive_avg_3d": ((1, 1, 1, 1), lambda x: F.adaptive_avg_pool3d(x, (4, 16, 16))),
    "adaptive_max": ((1, 1, 1), lambda x: F.adaptive_max_pool2d(x, 32)),
    "adaptive_max_3d": ((1, 1, 1, 1), lambda x: F.adaptive_max_pool3d(x, (4, 16, 16))),
    "max_pool": ((1, 1, 1), lambda x: F.max_pool2d(F.pad(x, [31] * 4), 32, 1)),
    "avg_pool": (
        (1, 1, 1),
        lambda x: F.avg_pool2d(F.pad(x, [31] * 4), 32, 1, divisor_override=1),
    ),
    "unfold": ((1, 1, 1, 1), lambda x: F.unfold(x, 32, padding=31)),
    "grid_sample": (
        (1, 1, 1, 1),
        lambda x: F.grid_sample(x, x.new_zeros(1, 32, 32, 2), align_corners=True),
    ),
}


@with_and_without_primitives
@pytest.mark.parametrize("name", FAN_OUTS)
def test_bfloat16_sums_do_not_saturate_at_256(name, primitives):
    shape, function = FAN_OUTS[name]
    x = torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)
    (grad,) = compute_sum_gradients(function, [x], primitives)
    assert_close(grad, torch.full_like(x, 1024), rtol=0, atol=0)


@with_and_without_primitives
def test_soft_margin_loss_gradient_is_finite_for_large_margins(primitives):
    x = torch.tensor([-200.0, 200.0], requires_grad=True)
    loss = partial(F.soft_margin_loss, target=torch.ones(2), reduction="sum")
    assert compute_sum_gradients(loss, [x], primitives)[0].tolist() == [-1.0, 0.0]


def test_layer_norm_third_derivative_matches_analytical_value():
    x = torch.tensor([0.3, -1.0, 2.0], dtype=torch.float64, requires_grad=True)
    value = build_module(lambda x: F.layer_norm(x, (3,), eps=0.1), [x])(x)
    for _ in range(3):
        (value,) = torch.autograd.grad(value[0], x, create_graph=True)
    assert value[0].item() == pytest.approx(-0.211, abs=5e-4)


def _compute_ctc_loss(x):
    targets = torch.tensor([[1, 1], [2, 0]])
    return F.ctc_loss(x.log_softmax(-1), targets, [4, 3], [2, 1])


#: Each saves a statistic for backward, which higher orders must not treat as a constant.
LAYERS_WITH_SAVED_STATISTICS = {
    "layer_norm": (lambda x, w: F.layer_norm(x, (3,), w, w), [(2, 3), (3,)]),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w, w), [(2, 4, 2), (4,)]),
    "batch_norm": (
        lambda x, w: F.batch_norm(x, None, None, w, w, True),
        [(4, 2), (2,)],
    ),
    "weight_norm": (torch._weight_norm, [(2, 3), (2, 1)]),
    "log_sigmoid": (F.logsigmoid, [(4,)]),
    "attention": (
        partial(F.scaled_dot_product_attention, is_causal=True),
        [(1, 1, 3, 2)] * 3,
    ),
    "ctc": (_compute_ctc_loss, [(4, 2, 3)]),
}


@pytest.mark.parametrize("name", LAYERS_WITH_SAVED_STATISTICS)
def test_three_orders_agree_with_finite_differences(name):
    function, shapes = LAYERS_WITH_SAVED_STATISTICS[name]
    inputs = [make_sample(*shape, phase=index) for index, shape in enumerate(shapes, 1)]
    module = build_module(lambda *tensors: [function(*tensors)], inputs)
    assert matches_finite_differences(
        module, inputs, compute_derivatives(module, inputs, 3)
    )


@with_and_without_primitives
def test_ctc_loss_reads_lengths_at_run_time(primitives):
    def compute_loss(x, input_lengths, target_lengths):
        targets = torch.tensor([[1, 1, 2], [2, 1, 2]])
        return F.ctc_loss(x.log_softmax(-1), targets, input_lengths, target_lengths)

    x, example_lengths = sample_float32(6, 2, 3), torch.tensor([[6, 6], [1, 1]])
    module = build_module(compute_loss, [x, *example_lengths], primitives)
    lengths = torch.tensor([[5, 4], [3, 2]])
    grads = [
        torch.autograd.grad(call(x, *lengths), x) for call in (module, compute_loss)
    ]
    assert_close(*grads)


RECURRENT_LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "lstm_without_bias": lambda: nn.LSTM(3, 4, bias=False, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, batch_first=True),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@with_and_without_primitives
@pytest.mark.parametrize("name", RECURRENT_LAYERS)
def test_float32_recurrent_layer_matches_eager(name, primitives):
    torch.manual_seed(0)
    inputs = [sample_float32(3, 2, 3)]
    if name == "lstm":
        inputs.append(
            (sample_float32(4, 2, 4, phase=2), sample_float32(4, 2, 4, phase=3))
        )
    assert_matches_eager(
        RECURRENT_LAYERS[name](), inputs, strict=True, primitives=primitives
    )


def test_lstm_uses_backward_kernel_only_where_it_has_a_workspace():
    torch.manual_seed(0)
    lstm, x = nn.LSTM(3, 4, 2, bidirectional=True), sample_float32(3, 2, 3)
    graphs = gradsmith.build_backward(lstm, [x], strict=True)
    with torch.profiler.profile() as profile:
        actual = observe_step(graphs.module(), lstm, [x], {})["gradients"]
    assert "aten::mkldnn_rnn_layer_backward" in {e.name for e in profile.events()}
    results = run_joint(graphs, lstm.state_dict() | {"input": x})  # under no_grad
    for name, _ in lstm.named_parameters():
        assert_close(results["gradient", name], actual[name])


def test_fused_lstm_second_order_matches_unfused():
    torch.manual_seed(0)
    lstm, x = nn.LSTM(3, 4, bidirectional=True), sample_float32(3, 2, 3)
    graphs = gradsmith.build_backward(lstm, [x], strict=True)
    assert aten.mkldnn_rnn_layer.default in [
        n.target for n in graphs.forward.graph.nodes
    ]

    def compute_penalty_gradients(call, model, x):
        total = sum(
            (out * make_cotangent(out)).sum() for out in flatten_tensors(call(x))
        )
        (x_grad,) = torch.autograd.grad(total, x, create_graph=True)
        grads = torch.autograd.grad(x_grad.square().sum(), [x, *model.parameters()])
        return [grad.float() for grad in grads]

    unfused = copy.deepcopy(lstm).double()
    expected = compute_penalty_gradients(
        unfused, unfused, x.detach().double().requires_grad_()
    )
    assert_close(compute_penalty_gradients(graphs.module(), lstm, x), expected)


ATTENTION_MASK = torch.tensor([[True, False, True, True], [False] * 4, [True] * 4])
ATTENTION_CASES = {
    "causal": (4, {"is_causal": True, "scale": 0.3}),
    "grouped": (2, {"enable_gqa": True}),
    "masked_row": (4, {"attn_mask": ATTENTION_MASK}),
    "grouped_and_biased": (
        1,
        {"enable_gqa": True, "attn_mask": sample_float32(3, 4).detach()},
    ),
}


@with_and_without_primitives
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ATTENTION_CASES)
def test_flash_attention_matches_eager(name, dtype, primitives):
    head_count, options = ATTENTION_CASES[name]
    shapes = (2, 3, 4, 8), (2, 4, head_count, 8), (2, 4, head_count, 8)
    inputs = [
        make_sample(*s, phase=index, dtype=dtype) for index, s in enumerate(shapes)
    ]

    def compute_attention(*tensors):
        transposed = [x.transpose(1, 2) for x in tensors]
        out = F.scaled_dot_product_attention(*transposed, **options)
        return out.transpose(1, 2).flatten(2)

    tolerance = 5e-2 if dtype == torch.bfloat16 else None
    assert_matches_eager(
        compute_attention, inputs, None, tolerance, strict=True, primitives=primitives
    )


@with_and_without_primitives
def test_attention_is_uniform_on_row_with_finite_mask(primitives):
    query, key, value = (sample_float32(1, 1, 3, 4, phase=index) for index in range(3))
    mask = torch.zeros(3, 3).index_fill(0, torch.tensor(0), torch.finfo().min)

    def compute_masked_row(value):
        return F.scaled_dot_product_attention(query, key, value, mask)[0, 0, 0]

    (grad,) = compute_sum_gradients(compute_masked_row, [value], primitives)
    assert_close(grad, torch.full_like(value, 1 / 3))


@with_and_without_primitives
def test_float_attention_mask_receives_gradient(primitives):
    inputs = [sample_float32(1, 2, 3, 4, phase=index) for index in range(3)] + [
        sample_float32(3, 3)
    ]
    attention = F.scaled_dot_product_attention
    assert_matches_eager(attention, inputs, strict=True, primitives=primitives)


@with_and_without_primitives
def test_channels_last_model_matches_eager(primitives):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8)),
        *(
            nn.Hardswish(),
            nn.MaxPool2d(3, 2, 1),
            nn.GroupNorm(2, 8),
            nn.PixelShuffle(2),
        ),
        *(nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.AvgPool2d(2)),
        *(
            nn.ConvTranspose2d(2, 4, 2, 2, groups=2),
            nn.AdaptiveAvgPool2d(5),
            nn.Flatten(),
        ),
    ).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    inputs = [x.requires_grad_()]
    assert_matches_eager(model, inputs, None, 1e-4, strict=True, primitives=primitives)


OPS_WITHOUT_OPINFO = {
    "conv_tbc": (lambda x, w, b: F.conv_tbc(x, w, b, 1), [(5, 2, 3), (2, 3, 4), (4,)]),
    "slow_conv2d": (
        lambda x, w, b: aten.thnn_conv2d(x, w, [2, 2], b, [2, 1], [1, 0]),
        [(2, 2, 4, 4), (3, 2, 2, 2), (3,)],
    ),
    "dilated": (
        lambda x, w: aten.slow_conv_dilated2d(x, w, [2, 2], dilation=[2, 1]),
        [(2, 2, 4, 4), (3, 2, 2, 2)],
    ),
    "transposed": (
        lambda x, w: aten.slow_conv_transpose2d(
            x, w, [2, 2], None, [2, 2], [1, 0], [1, 0]
        ),
        [(2, 2, 3, 3), (2, 3, 2, 2)],
    ),
    "masked_softmax": (
        lambda x: torch._masked_softmax(x, ATTENTION_MASK[:1].repeat(3, 1), 1, 2),
        [(3, 4)],
    ),
    "affine_grid": (lambda t: F.affine_grid(t, (2, 1, 2, 3, 4), False), [(2, 3, 4)]),
    "renormed_embedding": (
        lambda w: F.embedding(torch.tensor([2, 0, 2]), w * 1, max_norm=1.0),
        [(4, 3)],
    ),
}


@with_and_without_primitives
@pytest.mark.parametrize("name", OPS_WITHOUT_OPINFO)
def test_op_without_opinfo_matches_eager(name, primitives):
    function, shapes = OPS_WITHOUT_OPINFO[name]
    inputs = [make_sample(*shape, phase=index) for index, shape in enumerate(shapes)]
    assert_matches_eager(function, inputs, strict=True, primitives=primitives)


def test_packed_sequence_raises():
    with pytest.raises(UnsupportedError, match="packed sequence"):
        build_module(
            lambda x: nn.utils.rnn.pack_padded_sequence(x, [3, 2]),
            [make_sample(3, 2, 1)],
        )


def test_sparse_embedding_bag_raises():
    with pytest.raises(UnsupportedError, match="sparse"):
        build_module(
            lambda w: F.embedding_bag(_make_zero_indices(2, 2), w, sparse=True),
            [make_sample(3, 2)],
        )


@with_and_without_primitives
def test_loss_input_validation_runs_in_graph(primitives):
    inputs = [
        make_sample(3),
        make_sample(3, phase=2),
        make_sample(3).detach().exp().requires_grad_(),
    ]
    loss = F.gaussian_nll_loss
    graphs = assert_matches_eager(loss, inputs, strict=True, primitives=primitives)
    with pytest.raises(RuntimeError, match="failed a check in gaussian_nll_loss"):
        graphs.module()(*inputs[:2], -inputs[2])


def test_ctc_loss_matches_eager_after_capture_of_tensor_indexing():
    build_module(lambda x: x[x.argmax()], [make_sample(3)])
    assert_matches_eager(_compute_ctc_loss, [make_sample(4, 2, 3)], strict=True)


def test_data_dependent_branch_that_returns_is_unsupported():
    def branch_on_sum(x):
        if x.sum() > 0:
            return x
        if x.ndim > 1:
            raise ValueError
        return -x

    with pytest.raises(UnsupportedError, match="a branch on a tensor"):
        build_module(branch_on_sum, [make_sample(3)])


@with_and_without_primitives
def test_dynamic_image_sizes_match_eager(primitives):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(
            nn.Conv2d(2, 4, 3, 2, 1),
            nn.BatchNorm2d(4),
            nn.MaxPool2d(2),
            nn.GroupNorm(2, 4),
        ),
        *(nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.AvgPool2d(3, 2, 1)),
        *(nn.Upsample(size=7, mode="bilinear"), nn.AdaptiveAvgPool2d(2)),
    ).double()
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    module = gradsmith.build_backward(
        model,
        [make_sample(3, 2, 20, 28)],
        primitives=primitives,
        dynamic_shapes=[sizes],
    ).module()
    for shape in (2, 2, 17, 19), (4, 2, 22, 16):
        x = make_sample(*shape)
        grads = [
            torch.autograd.grad(call(x).square().sum(), [x, model[0].weight])
            for call in (module, model)
        ]
        assert_close(*grads)
