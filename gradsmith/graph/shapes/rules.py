"""Shape rules for the most common operators, about 100 times faster than fake tensors.

A rule takes the operator's arguments with Layouts in place of tensors. It handles only
common, valid calls. Otherwise it returns None, and inference uses fake tensors.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from gradsmith.graph.ir.layout import Layout, compute_dense_strides
from gradsmith.graph.ir.operators import Operator, parse_op_names
from gradsmith.graph.ir.strides import (
    broadcast_shapes,
    compute_elementwise_strides,
    compute_loop_order,
    is_exactly_row_major,
    is_non_overlapping_and_dense,
    make_row_major_layout,
)

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}

# Each of these is one TensorIterator loop, whatever the overload.
ELEMENTWISE = parse_op_names("""
    abs add addcdiv addcmul bitwise_and bitwise_not bitwise_or clamp clamp_min cos div
    elu elu_backward eq erf exp ge gelu gelu_backward gt hardswish hardswish_backward le
    leaky_relu leaky_relu_backward log log1p logical_and logical_not logical_or lt
    maximum minimum mul ne neg reciprocal relu rsqrt sigmoid sigmoid_backward silu
    silu_backward sin sqrt sub tanh tanh_backward threshold_backward where
    """)


def register_rule(*names: str) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a shape rule for the ATen overloads `names`."""

    def register(function: Rule) -> Rule:
        RULES.update({f"aten::{name}": function for name in names})
        return function

    return register


def apply_rule(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result layouts of `op`, or None if no rule handles the call."""
    if op.name in RULES:
        return RULES[op.name](*op.bind(args, kwargs))
    if op.is_aten and op.short_name in ELEMENTWISE:
        return infer_elementwise(op, args, kwargs)
    return None


@cache
def get_dtype_probe(dtype: torch.dtype, is_scalar: bool) -> torch.Tensor:
    """Return a one-element tensor, on which a kernel shows its type promotion."""
    return torch.ones(() if is_scalar else (1,), dtype=dtype, device="cpu")


def infer_elementwise(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = [x for x in args if isinstance(x, Layout)]
    shape = broadcast_shapes([x.shape for x in tensors]) if tensors else None
    if shape is None or len(op.returns) != 1:
        return None
    probes = [
        get_dtype_probe(x.dtype, not x.shape) if isinstance(x, Layout) else x
        for x in args
    ]
    dtype = op.target(*probes, **kwargs).dtype
    # An operand of another dtype is converted first, which makes it dense.
    has_mixed_dtypes = len({x.dtype for x in tensors} | {dtype}) > 1
    if has_mixed_dtypes and not all(map(is_non_overlapping_and_dense, tensors)):
        return None
    operands = tensors[::-1] if op.short_name == "threshold_backward" else tensors
    if len(op.tensor_indices) > len(tensors) or op.name.endswith(("Scalar", "_mode")):
        operands = [*operands, make_row_major_layout(tensors[0], ())]
    return Layout(
        shape, compute_elementwise_strides(shape, operands), dtype, tensors[0].device
    )


def infer_preserved_layout(
    x: Layout, dtype: Any = None, memory_format: Any = None
) -> Any:
    """Return the layout of a copy of `x`. The default format is `preserve_format`."""
    if memory_format == torch.contiguous_format:
        return make_row_major_layout(x, x.shape, dtype)
    if memory_format not in (None, torch.preserve_format):
        return None
    stride = x.stride
    if not is_non_overlapping_and_dense(x):
        stride = compute_dense_strides(x.shape, compute_loop_order(x.shape, [x]))
    return Layout(x.shape, stride, dtype or x.dtype, x.device)


@register_rule("clone")
def infer_clone(x: Layout, memory_format: Any) -> Any:
    return infer_preserved_layout(x, None, memory_format)


@register_rule("_to_copy", "empty_like", "zeros_like", "ones_like")
def infer_conversion(
    x: Layout, dtype: Any, layout: Any, device: Any, *rest: Any
) -> Any:
    if layout not in (None, torch.strided) or device not in (None, x.device):
        return None
    return infer_preserved_layout(x, dtype, rest[-1])


@register_rule("full_like")
def infer_full_like(x: Layout, value: Any, *options: Any) -> Any:
    return infer_conversion(x, *options)


@register_rule("pow.Tensor_Scalar", "hardtanh", "rsub.Scalar")
def infer_unary(x: Layout, *numbers: Any) -> Any:
    is_real = not any(isinstance(number, complex) for number in numbers)
    is_supported = x.dtype.is_floating_point and is_real and is_exactly_row_major(x)
    return make_row_major_layout(x, x.shape) if is_supported else None


@register_rule("hardtanh_backward")
def infer_unary_backward(grad: Layout, x: Layout, *numbers: Any) -> Any:
    return infer_unary(x) if grad[:4] == x[:4] else None


@register_rule("bernoulli.p")
def infer_bernoulli(x: Layout, p: float, generator: Any) -> Any:
    return make_row_major_layout(x, x.shape) if 0 <= p <= 1 else None


@register_rule("_softmax", "_log_softmax")
def infer_softmax(x: Layout, dim: int, half_to_float: bool) -> Any:
    is_supported = x.dtype.is_floating_point and -len(x.shape) <= dim < len(x.shape)
    return (
        make_row_major_layout(x, x.shape)
        if is_supported and not half_to_float
        else None
    )


@register_rule("_safe_softmax")
def infer_safe_softmax(x: Layout, dim: int, dtype: Any) -> Any:
    return (
        infer_softmax(x, dim, False)
        if dtype is None and is_exactly_row_major(x)
        else None
    )


@register_rule("_softmax_backward_data", "_log_softmax_backward_data")
def infer_softmax_backward(grad: Layout, out: Layout, dim: int, dtype: Any) -> Any:
    is_supported = grad.shape == out.shape and grad.dtype == out.dtype == dtype
    return infer_softmax(grad, dim, False) if is_supported else None


@register_rule("sum.dim_IntList", "mean.dim")
def infer_reduction(x: Layout, dims: Any, keepdim: bool, dtype: Any) -> Any:
    rank = len(x.shape)
    if not dims or dtype is not None or not x.dtype.is_floating_point:
        return None
    reduced_dims = {dim % rank for dim in dims if -rank <= dim < rank}
    if len(reduced_dims) != len(dims):
        return None
    if keepdim:
        return make_row_major_layout(
            x, [1 if dim in reduced_dims else size for dim, size in enumerate(x.shape)]
        )
    return make_row_major_layout(
        x, [size for dim, size in enumerate(x.shape) if dim not in reduced_dims]
    )


def _infer_matmul(a: Layout, b: Layout, rank: int) -> Any:
    if not len(a.shape) == len(b.shape) == rank or a.dtype != b.dtype:
        return None
    if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        return None
    return make_row_major_layout(a, (*a.shape[:-1], b.shape[-1]))


@register_rule("mm")
def infer_mm(a: Layout, b: Layout) -> Any:
    return _infer_matmul(a, b, 2)


@register_rule("bmm")
def infer_bmm(a: Layout, b: Layout) -> Any:
    return _infer_matmul(a, b, 3)


@register_rule("addmm")
def infer_addmm(bias: Layout, a: Layout, b: Layout, beta: Any, alpha: Any) -> Any:
    out = infer_mm(a, b)
    if out is None or bias.dtype != a.dtype:
        return None
    return out if broadcast_shapes([bias.shape, out.shape]) == out.shape else None


@register_rule("cat")
def infer_cat(tensors: Sequence[Layout], dim: int) -> Any:
    first = tensors[0]
    rank = len(first.shape)
    if not -rank <= dim < rank:
        return None
    dim %= rank
    other_properties = {
        (x.shape[:dim], x.shape[dim + 1 :], len(x.shape), x.dtype) for x in tensors
    }
    maybe_channels_last = rank > 3 and all(x.stride[1] <= x.stride[-1] for x in tensors)
    if len(other_properties) > 1 or maybe_channels_last:
        return None
    shape = list(first.shape)
    shape[dim] = sum(x.shape[dim] for x in tensors)
    return make_row_major_layout(first, shape)


@register_rule("slice_backward", "select_backward")
def infer_slice_backward(
    grad: Layout, shape: Sequence[int], *slice_arguments: int
) -> Any:
    return make_row_major_layout(grad, shape)


@register_rule("constant_pad_nd")
def infer_constant_pad(x: Layout, pad: Sequence[int], value: Any) -> Any:
    if len(pad) % 2 or len(pad) > 2 * len(x.shape) or not is_exactly_row_major(x):
        return None
    if min(pad, default=0) < 0 < max(pad):
        return None
    shape = list(x.shape)
    for pair in range(len(pad) // 2):
        shape[-1 - pair] += pad[2 * pair] + pad[2 * pair + 1]
    return make_row_major_layout(x, shape) if min(shape, default=1) > 0 else None


@register_rule("zeros", "ones", "empty.memory_format")
def infer_factory(shape: Sequence[int], dtype: Any, layout: Any, *rest: Any) -> Any:
    is_supported = layout in (None, torch.strided) and rest[2:] in ((), (None,))
    if not is_supported or min(shape, default=0) < 0:
        return None
    dtype = dtype or torch.get_default_dtype()
    return Layout(
        tuple(shape), compute_dense_strides(shape), dtype, torch.device("cpu")
    )


@register_rule("scalar_tensor")
def infer_scalar_tensor(value: Any, *options: Any) -> Any:
    return None if isinstance(value, complex) else infer_factory((), *options)


@register_rule("full")
def infer_full(shape: Sequence[int], value: Any, dtype: Any, *rest: Any) -> Any:
    return infer_factory(shape, dtype or torch.tensor(value, device="cpu").dtype, *rest)


@register_rule("new_zeros", "new_ones", "new_empty")
def infer_new_tensor(x: Layout, shape: Sequence[int], dtype: Any, *rest: Any) -> Any:
    return infer_factory(shape, dtype or x.dtype, *rest)


@register_rule("arange")
def infer_arange(end: Any, *options: Any) -> Any:
    return infer_arange_start_step(0, end, 1, *options)


@register_rule("arange.start")
def infer_arange_start(start: Any, end: Any, *options: Any) -> Any:
    return infer_arange_start_step(start, end, 1, *options)


@register_rule("arange.start_step")
def infer_arange_start_step(
    start: Any, end: Any, step: Any, dtype: Any, *rest: Any
) -> Any:
    if not all(type(number) is int for number in (start, end, step)) or not step:
        return None
    return infer_factory([len(range(start, end, step))], dtype or torch.int64, *rest)


@register_rule("index.Tensor")
def infer_index(x: Layout, indices: Sequence[Layout | None]) -> Any:
    """Handle only int64 indices into the leading dimensions."""
    tensors = [index for index in indices if index and index.dtype == torch.int64]
    if not len(tensors) == len(indices) <= len(x.shape) or not is_exactly_row_major(
        x, *tensors
    ):
        return None
    shape = broadcast_shapes([index.shape for index in tensors])
    return (
        None
        if shape is None
        else make_row_major_layout(x, shape + x.shape[len(tensors) :])
    )
