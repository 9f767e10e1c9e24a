"""Inferred layouts equal the ones that the kernels produce."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx

from benchmarks.support.models import MODELS, make_model
from gradsmith import build_backward
from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.ir.traversal import collect_leaves, map_leaves
from gradsmith.graph.tracing.tape import Tape


def normalize_layout(layout):
    """Return the shape, dtype and strides, without the strides of size-1 dimensions."""
    strides = [
        stride
        for stride, size in zip(layout.stride, layout.shape, strict=True)
        if size > 1
    ]
    return layout.shape, strides, layout.dtype


def assert_inferred(op, *args, **kwargs):
    values = map_leaves(torch.Tensor, lambda x: Value(Layout.from_tensor(x)), args)
    inferred_values = collect_leaves(Value, Tape().call(op, *values, **kwargs))
    actual_tensors = collect_leaves(torch.Tensor, op(*args, **kwargs))
    assert [normalize_layout(value.layout) for value in inferred_values] == [
        normalize_layout(Layout.from_tensor(x)) for x in actual_tensors
    ]


@st.composite
def draw_tensor(draw, shape, dtypes=(torch.float32,), broadcasts=False):
    """Draw a tensor with permuted strides, possibly non-dense or expanded."""
    if broadcasts:
        shape = [
            draw(st.sampled_from([size, 1]))
            for size in shape[draw(st.integers(0, 1)) :]
        ]
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, 0])) for _ in shape]
    strides, storage_size = [0] * len(shape), 1
    for dim in order:
        strides[dim] = storage_size * steps[dim]
        storage_size *= max(shape[dim] * steps[dim], 1)
    return torch.ones(storage_size, dtype=draw(st.sampled_from(dtypes))).as_strided(
        shape, strides
    )


SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=4)
QUICK_SETTINGS = settings(max_examples=120, derandomize=True, deadline=None)


@QUICK_SETTINGS
@given(st.data(), SHAPES)
def test_elementwise_layouts_match_kernels(data, shape):
    dtypes = torch.float32, torch.float64, torch.int64
    a, b = (data.draw(draw_tensor(shape, dtypes, True)) for _ in range(2))
    x, y = (data.draw(draw_tensor(shape)) for _ in range(2))
    for op in (aten.add.Tensor, aten.div.Tensor, aten.lt.Tensor):
        assert_inferred(op, a, b)
    assert_inferred(aten.add.Tensor, a, 2.5)
    assert_inferred(aten.where.self, a > 0, x, b)
    assert_inferred(aten.mul.Scalar, a, 2)
    assert_inferred(aten.threshold_backward.default, x, y, 0)
    assert_inferred(aten.tanh_backward.default, x, y)
    assert_inferred(aten.hardswish_backward.default, x, y)
    activations = aten.tanh, aten.relu, aten.gelu, aten.silu, aten.hardswish
    for op in (*activations, aten.clone, aten.zeros_like):
        assert_inferred(op.default, x)
    assert_inferred(aten._to_copy.default, a, dtype=torch.bfloat16)


@QUICK_SETTINGS
@given(st.data(), SHAPES)
def test_dimension_op_layouts_match_kernels(data, shape):
    x, y = (data.draw(draw_tensor(shape)) for _ in range(2))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    assert_inferred(aten.sum.dim_IntList, x, [dim], data.draw(st.booleans()))
    assert_inferred(aten._softmax.default, x, dim, False)
    assert_inferred(aten.cat.default, [x, y], dim)
    assert_inferred(aten.native_layer_norm.default, x, shape[-1:], None, None, 1e-5)
    assert_inferred(aten.constant_pad_nd.default, x, [1, 2])


@QUICK_SETTINGS
@given(st.permutations(range(3)), st.lists(st.integers(1, 3), min_size=3, max_size=3))
def test_attention_layouts_match_kernels(order, shape):
    query = torch.ones(*shape, 4).permute(*order, 3)
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    assert_inferred(forward, query, query, query)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    assert_inferred(
        backward, query, query, query, query, *forward(query, query, query), 0.0, False
    )


@QUICK_SETTINGS
@given(st.data(), st.lists(st.integers(1, 3), min_size=4, max_size=4), st.booleans())
def test_convolution_layout_matches_kernel(data, sizes, transposed):
    batch, channels, out_channels, kernel_size = sizes
    x = data.draw(draw_tensor([batch, channels, 3, kernel_size]))
    channel_sizes = [channels, out_channels] if transposed else [out_channels, channels]
    weight = data.draw(draw_tensor([*channel_sizes, kernel_size, 1]))
    options = [2, 1], [1, 0], [1, 1], transposed, [0, 0], 1
    assert_inferred(aten.convolution.default, x, weight, None, *options)


@QUICK_SETTINGS
@given(st.data(), SHAPES)
def test_view_layouts_equal_kernels_or_both_raise(data, shape):
    dims, sizes = st.integers(-5, 4), st.sampled_from([-2, -1, 0, 1, 2, 3, 4, 6])
    dense = torch.ones(2, *shape)[1]
    for x in (dense, dense[:0], dense.flatten()[0], data.draw(draw_tensor(shape))):
        for op, *args in (
            (aten.view.default, data.draw(st.lists(sizes, max_size=3))),
            (aten._unsafe_view.default, [1, -1, shape[-1], 1]),
            (aten.transpose.int, data.draw(dims), data.draw(dims)),
            (aten.expand.default, shape),
            (aten.t.default,),
            (aten.alias.default,),
        ):
            value = Value(Layout.from_tensor(x))
            try:
                expected = Layout.from_tensor(op(x, *args))
            except (RuntimeError, IndexError) as error:
                with pytest.raises(type(error)):
                    Tape().call(op, value, *args)
            else:
                assert Tape().call(op, value, *args).layout == expected


@QUICK_SETTINGS
@given(st.data(), st.lists(st.integers(1, 3), min_size=4, max_size=4))
def test_image_op_layouts_match_kernels(data, shape):
    x, weight, empty = torch.ones(shape), torch.ones(shape[1]), torch.ones(0)
    assert_inferred(aten.upsample_nearest2d.default, x, [2, 3])
    assert_inferred(aten.upsample_bilinear2d.default, x, [2, 3], False)
    assert_inferred(aten.upsample_bicubic2d.default, x, [2, 3], True)
    mask = data.draw(st.lists(st.booleans(), min_size=3, max_size=3))
    grad = data.draw(draw_tensor(shape))
    vectors = weight, weight, weight, empty, empty
    assert_inferred(
        aten.native_batch_norm_backward.default, grad, x, *vectors, False, 1e-5, mask
    )
    statistic, sizes = torch.ones(shape[0], 1), (*shape[:2], shape[2] * shape[3], 1)
    assert_inferred(
        aten.native_group_norm_backward.default,
        *(x, x, statistic, statistic, weight, *sizes, mask),
    )


@pytest.mark.parametrize("name", MODELS)
def test_all_node_layouts_of_model_match_kernels(name):
    class LayoutChecker(fx.Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            if isinstance(result, torch.Tensor):
                assert normalize_layout(Layout.from_tensor(result)) == normalize_layout(
                    Layout.from_tensor(node.meta["val"])
                )
            return result

    model, inputs = make_model(name)
    graphs = build_backward(model, (), inputs)
    tensors_by_name = dict(model.named_buffers()) | model.state_dict() | inputs
    signature = graphs.signature
    values = [
        (
            graphs.constants[slot.name]
            if slot.kind == "constant"
            else tensors_by_name[slot.target]
        )
        for slot in signature.forward_inputs
    ]
    tangents = graphs.joint.graph.find_nodes(op="placeholder")[len(values) :]
    LayoutChecker(graphs.joint).run(
        *values, *[torch.ones(x.meta["val"].shape) for x in tangents]
    )
