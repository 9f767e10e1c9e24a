"""The shape rules of the most common views, which hold on every device.

Other views, and invalid calls, run on meta tensors.
"""

import math
from collections.abc import Sequence
from typing import Any

from gradsmith.graph.ir.layout import Layout, compute_dense_strides
from gradsmith.graph.ir.strides import is_exactly_row_major
from gradsmith.graph.shapes.rules import register_rule


def _make_view_layout(x: Layout, shape: Sequence[int], stride: Sequence[int]) -> Layout:
    return Layout(tuple(shape), tuple(stride), x.dtype, x.device, x.offset)


@register_rule("alias", "detach")
def infer_alias(x: Layout) -> Any:
    return x


@register_rule("view", "_unsafe_view")
def infer_view(x: Layout, shape: Sequence[int]) -> Any:
    numel, shape = math.prod(x.shape), list(shape)
    if shape.count(-1) == 1 and 0 not in shape:
        shape[shape.index(-1)] = numel // -math.prod(shape)
    if math.prod(shape) != numel or min(shape, default=1) < 1:
        return None
    if not is_exactly_row_major(x):
        return None
    return _make_view_layout(x, shape, compute_dense_strides(shape))


@register_rule("t")
def infer_t(x: Layout) -> Any:
    if len(x.shape) != 2:
        return None
    return _make_view_layout(x, x.shape[::-1], x.stride[::-1])


@register_rule("transpose.int")
def infer_transpose(x: Layout, first_dim: int, second_dim: int) -> Any:
    shape, stride, rank = list(x.shape), list(x.stride), len(x.shape)
    if not (-rank <= first_dim < rank and -rank <= second_dim < rank):
        return None
    for sizes in (shape, stride):
        sizes[first_dim], sizes[second_dim] = sizes[second_dim], sizes[first_dim]
    return _make_view_layout(x, shape, stride)


@register_rule("expand")
def infer_expand(x: Layout, shape: Sequence[int], implicit: bool) -> Any:
    return x if tuple(shape) == x.shape else None
