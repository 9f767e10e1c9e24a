"""Selects the fastest way to call each common operator from Python."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.graph.ir.layout import FULL_PRECISION_DTYPES
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import Operator, aten, parse_op_names
from gradsmith.graph.ir.strides import is_non_overlapping_and_dense
from gradsmith.graph.passes.storage_reuse import (
    GRAD_INPUT_OPS,
    INPLACE_OPS,
    SOFTMAX_BACKWARD_OPS,
)
from gradsmith.graph.shapes.inference import make_symbolic_key

type Kernel = Callable[..., Any]

# Their bindings take the schema's arguments, at a third of the cost of `torch.ops`.
_OPS_WITH_BINDINGS = parse_op_names(
    """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data add.Scalar
    add.Tensor addmm bmm cat clone constant_pad_nd convolution cos div.Scalar div.Tensor
    embedding empty_like exp expand gelu hardtanh mean.dim mm mul.Scalar mul.Tensor
    native_layer_norm neg permute pow.Tensor_Scalar relu rsqrt select.int sigmoid silu
    sin squeeze.dim squeeze.dims sub.Scalar sub.Tensor sum.dim_IntList t tanh
    transpose.int unsqueeze view where.self zeros_like
    add_.Tensor addcdiv addcdiv_ addcmul addcmul_ lerp_.Scalar mul_.Tensor sqrt
    """,
    "aten::",
)
_SCATTER_VIEWS = {
    "aten::slice_scatter": aten.slice.Tensor,
    "aten::select_scatter": aten.select.int,
    "aten::diagonal_scatter": aten.diagonal.default,
}


def get_kernel(op: Operator) -> Kernel:
    if op.name in _OPS_WITH_BINDINGS:
        return internals.dispatch.get_binding(op.short_name)
    return internals.dispatch.unwrap_operator(op.target)


@cache
def get_inplace_kernel(op: Operator) -> Kernel:
    """Return the kernel for a node that `StorageReuse` lets overwrite its first argument."""
    if op.name in INPLACE_OPS:
        return internals.dispatch.get_binding(f"{op.short_name}_")
    if op.name in GRAD_INPUT_OPS:
        out_kernel = internals.dispatch.unwrap_operator(
            getattr(aten, op.short_name).grad_input
        )
        return lambda grad, *args, **kwargs: out_kernel(
            grad, *args, **kwargs, grad_input=grad
        )
    if op.name in SOFTMAX_BACKWARD_OPS:
        binding = internals.dispatch.get_binding(op.short_name)
        keyword = "out" if op.short_name.startswith("_log") else "grad_input"
        return lambda grad, *args: binding(grad, *args, **{keyword: grad})
    if op.name in _SCATTER_VIEWS:
        view = internals.dispatch.unwrap_operator(_SCATTER_VIEWS[op.name])

        def scatter(
            base: Tensor, source: Tensor, *indices: Any, **options: Any
        ) -> Tensor:
            view(base, *indices, **options).copy_(source)
            return base

        return scatter
    return internals.dispatch.unwrap_operator(
        getattr(aten, f"{op.short_name}_").default
    )


def select_fast_kernel(node: Node) -> Kernel | None:
    """Return a CPU kernel that computes `node` faster than its operator, or None."""
    name, args = node.op.name, node.args
    if is_onednn_matmul(node):
        return _MATMUL_KERNELS[name]
    if not args or type(args[0]) is not Value or (x := args[0].layout) is None:
        return None
    if x.device.type != "cpu" or not x.shape:
        return None
    if name == "aten::_safe_softmax":
        is_plain = (
            len(args) == 2 and not node.kwargs and 0 not in make_symbolic_key(x.shape)
        )
        return run_safe_softmax if is_plain else None
    if name == "aten::_to_copy":
        to_float = node.result.layout.dtype.is_floating_point
        is_mask = x.dtype == torch.bool and node.kwargs.keys() == {"dtype"}
        return convert_mask if is_mask and to_float else None
    if name == "aten::max_pool2d_with_indices" and len(x.shape) == 4:
        sizes = *x.shape[1:], *node.outputs[0].layout.shape[2:]
        if all(type(size) is int and size > 1 for size in sizes) and x.shape[1] >= 16:
            is_plain = x.dtype in FULL_PRECISION_DTYPES and not node.kwargs
            row_major = make_symbolic_key(x.stride) == make_symbolic_key(
                x.contiguous().stride
            )
            return run_max_pool if is_plain and row_major else None
    return None


def is_onednn_matmul(node: Node) -> bool:
    """Return whether `node` is a large, dense, static matmul: oneDNN compiles per shape."""
    if node.op.name not in _MATMUL_KERNELS:
        return False
    *bias, a, b = (value.layout for value in node.inputs if value.layout)
    sizes = *a.shape, b.shape[1]
    if node.kwargs or a.dtype != torch.float32 or a.device.type != "cpu":
        return False
    if any(type(size) is not int or size < 128 for size in sizes):
        return False
    if any((layout.shape, layout.stride) != (sizes[2:], (1,)) for layout in bias):
        return False
    is_dense = all(map(is_non_overlapping_and_dense, (a, b)))
    return is_dense and math.prod(sizes) >= 1 << 24 and is_onednn_faster()


def run_safe_softmax(x: Tensor, dim: int) -> Any:
    """Run a plain softmax, and `_safe_softmax` only if a fully masked row gave NaN."""
    result = x.softmax(dim)
    if result.select(dim, 0).sum().item() >= 0:
        return result
    return aten._safe_softmax.default(x, dim)


def run_max_pool(x: Tensor, *window: Any) -> Any:
    """Pool in channels-last layout, which on the CPU is faster despite the copies."""
    channels_last_input = x.contiguous(memory_format=torch.channels_last)
    out, indices = aten.max_pool2d_with_indices.default(channels_last_input, *window)
    return out.contiguous(), indices.contiguous()


def convert_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert `mask` through uint8, which on the CPU is much faster than from bool."""
    return mask.view(torch.uint8).to(dtype)


def run_inplace_batch_norm(x: Tensor, weight: Any, bias: Any, *other_args: Any) -> Any:
    """Update the running statistics in place, and return them after the results."""
    return *torch.native_batch_norm(x, weight, bias, *other_args), *other_args[:2]


def run_lstm_with_workspace(*args: Any) -> Any:
    """Enable grad mode, without which the kernel returns no workspace. Call below autograd."""
    with torch.enable_grad():
        return aten.mkldnn_rnn_layer.default(*args)


@cache
def is_onednn_faster() -> bool:
    """Return whether the CPU is an AMD one with AVX-512, which only oneDNN uses there."""
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    )


def run_onednn_mm(a: Tensor, b: Tensor) -> Any:
    return run_onednn_addmm(None, a, b)


def run_onednn_addmm(bias: Tensor | None, a: Tensor, b: Tensor) -> Any:
    if not torch.backends.mkldnn.enabled:
        return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    return internals.dispatch.call_onednn_linear(a, b.t(), bias)


_MATMUL_KERNELS: dict[str, Kernel] = {
    "aten::mm": run_onednn_mm,
    "aten::addmm": run_onednn_addmm,
}
