"""Expresses small CPU convolutions as matrix products, for Inductor.

A call of oneDNN has a fixed cost that exceeds the arithmetic of such a convolution. Inductor
fuses the gathering of the patches with the neighbouring operators. The results round
differently, so only compiled graphs use this.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import Node
from gradsmith.graph.ir.operators import aten

#: The index of the input among the arguments. The weight follows it.
_INPUT_INDICES = {"aten::convolution": 0, "aten::convolution_backward": 1}
#: The limits on the multiplications of one product, and on the elements of its patches.
_MAX_MULTIPLICATIONS, _MAX_PATCH_ELEMENTS = 1 << 22, 1 << 16
_TO_CHANNELS_LAST, _TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def is_small_convolution(node: Node) -> bool:
    """Return whether `node` is a small, static, dense 2-D convolution or its backward."""
    if (index := _INPUT_INDICES.get(node.op.name)) is None:
        return False
    arguments = node.op.bind(node.args, node.kwargs)[index:]
    x, weight, _, stride, padding, dilation, is_transposed, _, groups, *_ = arguments
    x, weight = x.layout, weight.layout
    if len(x.shape) != 4 or x.device.type != "cpu" or x.dtype != torch.float32:
        return False
    sizes = *x.shape, *weight.shape, *stride, *padding, *dilation, groups
    if any(type(size) is not int for size in sizes) or 0 in (*x.shape, *weight.shape):
        return False
    if is_transposed or {*stride, *dilation, groups} != {1} or len(padding) != 2:
        return False
    batch, _, height, width = x.shape
    out_channels, in_channels, *window = weight.shape
    window_elements = batch * height * width * math.prod(window)
    return (
        all(2 * amount < size for amount, size in zip(padding, window, strict=True))
        and window_elements * max(in_channels, out_channels) <= _MAX_PATCH_ELEMENTS
        and window_elements * in_channels * out_channels <= _MAX_MULTIPLICATIONS
    )


def lower_small_convolution(node: Node, arguments: Sequence[Any]) -> list[Any]:
    """Return a tensor or proxy for each of `node.outputs`, from all the schema's `arguments`.

    The 4-D results are in channels-last layout.
    """
    index = _INPUT_INDICES[node.op.name]
    x, weight, bias, _, padding = arguments[index : index + 5]
    weight_shape = node.op.bind(node.args, node.kwargs)[index + 1].layout.shape
    if node.op.name == "aten::convolution":
        out = _compute_convolution(x, weight, weight_shape, padding, node.result.layout)
        out = out if bias is None else aten.add.Tensor(out, bias)
        return [aten.permute.default(out, _TO_CHANNELS_FIRST)]
    grad, results = arguments[0], []
    out_channels, in_channels, *window = weight_shape
    for value in node.outputs:
        if value.path == (0,):
            flipped = aten.transpose.int(weight, 0, 1)
            if window != [1, 1]:
                flipped = aten.flip.default(flipped, [2, 3])
            complement = [
                size - 1 - amount for size, amount in zip(window, padding, strict=True)
            ]
            flipped_shape = in_channels, out_channels, *window
            result = _compute_convolution(
                grad, flipped, flipped_shape, complement, value.layout
            )
            results.append(aten.permute.default(result, _TO_CHANNELS_FIRST))
        elif value.path == (1,):
            grad_rows = _gather_patches(grad, out_channels, [1, 1], [0, 0])
            patches = _gather_patches(x, in_channels, window, padding)
            result = aten.mm.default(aten.t.default(grad_rows), patches)
            result = aten.view.default(result, [out_channels, *window, in_channels])
            results.append(aten.permute.default(result, _TO_CHANNELS_FIRST))
        else:
            results.append(aten.sum.dim_IntList(grad, [0, 2, 3]))
    return results


def _compute_convolution(
    x: Any, weight: Any, weight_shape: Sequence[int], padding: Any, layout: Layout
) -> Any:
    """Return the convolution that has the shape of `layout`, with its channels last."""
    out_channels, in_channels, *window = weight_shape
    patches = _gather_patches(x, in_channels, window, padding)
    weight = aten.permute.default(weight, _TO_CHANNELS_LAST)
    weight = aten.reshape.default(weight, [out_channels, -1])
    product = aten.mm.default(patches, aten.t.default(weight))
    return aten.view.default(product, [layout.shape[dim] for dim in _TO_CHANNELS_LAST])


def _gather_patches(
    x: Any, channel_count: int, window: list[int], padding: Sequence[int]
) -> Any:
    """Return a matrix with a row for each position of `window`, and the channels innermost."""
    x = aten.permute.default(x, _TO_CHANNELS_LAST)
    if any(padding):
        rows, columns = padding
        x = aten.constant_pad_nd.default(x, [0, 0, columns, columns, rows, rows])
    if window != [1, 1]:
        for dim, size in enumerate(window, 1):
            x = aten.unfold.default(x, dim, size, 1)
        x = aten.permute.default(x, [0, 1, 2, 4, 5, 3])
    return aten.reshape.default(x, [-1, math.prod(window) * channel_count])
