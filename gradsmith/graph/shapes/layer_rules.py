"""The shape rules of layers: embeddings, norms, convolutions, losses and attention."""

from collections.abc import Sequence
from typing import Any

import torch

from gradsmith.graph.ir.layout import (
    FULL_PRECISION_DTYPES,
    Layout,
    compute_dense_strides,
)
from gradsmith.graph.ir.strides import (
    is_channels_first,
    is_exactly_row_major,
    make_row_major_layout,
)
from gradsmith.graph.shapes.rules import infer_preserved_layout, register_rule


def _have_same_float_dtype(first: Layout, *others: Layout | None) -> bool:
    return first.dtype in FULL_PRECISION_DTYPES and all(
        other is None or other.dtype == first.dtype for other in others
    )


@register_rule("embedding")
def infer_embedding(weight: Layout, indices: Layout, *options: Any) -> Any:
    is_supported = len(weight.shape) == 2 and indices.dtype == torch.int64
    return (
        make_row_major_layout(weight, (*indices.shape, weight.shape[1]))
        if is_supported
        else None
    )


@register_rule("embedding_dense_backward")
def infer_embedding_backward(
    grad: Layout, indices: Layout, row_count: int, *options: Any
) -> Any:
    return make_row_major_layout(grad, (row_count, grad.shape[-1]))


@register_rule("native_layer_norm")
def infer_layer_norm(x: Layout, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    shape = tuple(shape)
    shapes = {
        x.shape[-len(shape) :],
        *(parameter.shape for parameter in (weight, bias) if parameter),
    }
    if shapes != {shape} or not _have_same_float_dtype(x, weight, bias):
        return None
    statistic = make_row_major_layout(x, x.shape[: -len(shape)] + (1,) * len(shape))
    return make_row_major_layout(x, x.shape), statistic, statistic


def _apply_output_mask(mask: Sequence[bool], *grads: Layout) -> Any:
    return tuple(
        grad if needs_grad else None
        for grad, needs_grad in zip(grads, mask, strict=True)
    )


@register_rule("native_layer_norm_backward")
def infer_layer_norm_backward(grad: Layout, x: Layout, shape: Any, *rest: Any) -> Any:
    *tensors, mask = rest
    if not _have_same_float_dtype(x, grad, *tensors):
        return None
    return _apply_output_mask(
        mask,
        make_row_major_layout(x, x.shape),
        make_row_major_layout(x, shape),
        make_row_major_layout(x, shape),
    )


@register_rule("native_batch_norm")
def infer_batch_norm(x: Layout, *rest: Any) -> Any:
    *vectors, training, _, _ = rest
    if len(x.shape) < 2 or not (
        is_exactly_row_major(x) and _have_same_float_dtype(x, *vectors)
    ):
        return None
    if any(vector and vector.shape != x.shape[1:2] for vector in vectors):
        return None
    statistic = make_row_major_layout(x, x.shape[1:2] if training else (0,))
    return make_row_major_layout(x, x.shape), statistic, statistic


@register_rule("_native_batch_norm_legit_functional")
def infer_batch_norm_with_update(x: Layout, *rest: Any) -> Any:
    results = infer_batch_norm(x, *rest)
    return results and (*results, *[make_row_major_layout(x, x.shape[1:2])] * 2)


@register_rule("native_batch_norm_backward")
def infer_batch_norm_backward(grad: Layout, x: Layout, *rest: Any) -> Any:
    *vectors, _, _, mask = rest
    if 0 in x.shape or not is_exactly_row_major(x):
        return None
    if not _have_same_float_dtype(x, grad, *vectors):
        return None
    channels = make_row_major_layout(x, x.shape[1:2])
    return _apply_output_mask(
        mask, make_row_major_layout(x, x.shape), channels, channels
    )


@register_rule("native_group_norm_backward")
def infer_group_norm_backward(grad: Layout, x: Layout, *rest: Any) -> Any:
    mean, rstd, weight, *_, mask = rest
    if weight is None or not is_exactly_row_major(x, grad, weight):
        return None
    if not _have_same_float_dtype(x, grad, mean, rstd, weight):
        return None
    channels = make_row_major_layout(x, weight.shape)
    return _apply_output_mask(
        mask, make_row_major_layout(x, x.shape), channels, channels
    )


@register_rule("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d")
def infer_upsample(x: Layout, size: Sequence[int], *options: Any) -> Any:
    if len(x.shape) != 4 or len(size) != 2 or min(size) < 1:
        return None
    if not (is_exactly_row_major(x) and _have_same_float_dtype(x)):
        return None
    return make_row_major_layout(x, (*x.shape[:2], *size))


@register_rule("convolution")
def infer_convolution(x: Layout, weight: Layout, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = options
    rank = len(x.shape) - 2
    if {len(stride), len(padding), len(dilation), len(weight.shape) - 2} != {rank}:
        return None
    if not (is_channels_first(x, weight) and _have_same_float_dtype(x, weight, bias)):
        return None
    weight_dim0, weight_dim1, *kernel_size = weight.shape
    in_channels, out_channels = (
        (weight_dim0, weight_dim1 * groups)
        if transposed
        else (weight_dim1 * groups, weight_dim0)
    )
    if (
        x.shape[1] != in_channels
        or weight_dim0 % groups
        or (transposed and len(output_padding) != rank)
    ):
        return None
    if any(step < 1 for step in (*stride, *dilation)) or (
        bias and bias.shape != (out_channels,)
    ):
        return None
    sizes = []
    for dim, length in enumerate(x.shape[2:]):
        effective_kernel_size = (
            dilation[dim] * (kernel_size[dim] - 1) + 1 - 2 * padding[dim]
        )
        if transposed:
            sizes.append(
                (length - 1) * stride[dim] + effective_kernel_size + output_padding[dim]
            )
        else:
            sizes.append((length - effective_kernel_size) // stride[dim] + 1)
    if any(size < 1 for size in sizes):
        return None
    return make_row_major_layout(x, (x.shape[0], out_channels, *sizes))


@register_rule("convolution_backward")
def infer_convolution_backward(
    grad: Layout, x: Layout, weight: Layout, *rest: Any
) -> Any:
    if not (is_channels_first(x, weight) and _have_same_float_dtype(x, weight, grad)):
        return None
    shapes = x.shape, weight.shape, grad.shape[1:2]
    return _apply_output_mask(
        rest[-1], *(make_row_major_layout(x, shape) for shape in shapes)
    )


@register_rule("nll_loss_forward")
def infer_nll_loss(
    x: Layout, target: Layout, weight: Any, reduction: int, ignore_index: int
) -> Any:
    if len(x.shape) != 2 or target.shape != x.shape[:1] or target.dtype != torch.int64:
        return None
    if not _have_same_float_dtype(x, weight) or (
        weight and weight.shape != x.shape[1:]
    ):
        return None
    return make_row_major_layout(
        x, () if reduction else target.shape
    ), make_row_major_layout(x, ())


@register_rule("nll_loss_backward")
def infer_nll_loss_backward(grad: Layout, x: Layout, *rest: Any) -> Any:
    return make_row_major_layout(x, x.shape)


def _make_attention_layout(x: Layout) -> Layout:
    """Return the shape (batch, heads, length, ...) stored as (batch, length, heads, ...)."""
    order = [*range(len(x.shape) - 1, 2, -1), 1, 2, 0]
    return Layout(x.shape, compute_dense_strides(x.shape, order), x.dtype, x.device)


@register_rule("_scaled_dot_product_flash_attention_for_cpu")
def infer_attention(query: Layout, key: Layout, value: Layout, *options: Any) -> Any:
    if len(query.shape) != 4 or not _have_same_float_dtype(query, key, value):
        return None
    return infer_preserved_layout(query), _make_attention_layout(
        query._replace(shape=query.shape[:3])
    )


@register_rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def infer_attention_backward(grad: Layout, *rest: Any) -> Any:
    return tuple(map(_make_attention_layout, rest[:3]))
