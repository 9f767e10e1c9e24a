"""Adapts a program to contiguous inputs, which is what sample loaders create."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gradsmith.extract.format.program import VIEW, Call, Program
from gradsmith.extract.format.tensor_meta import TensorMeta

_STRIDE_DEPENDENT_OPS = frozenset(
    [
        "view",
        "_unsafe_view",
        "view_as_complex",
        "_reshape_alias",
        "as_strided",
        "as_strided_scatter",
        "sym_stride",
    ]
)
_STRIDE_INDEPENDENT_OPS = frozenset(
    [
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
    ]
)


def insert_stride_restoration(
    program: Program, preserve_output_strides: bool = False
) -> Program:
    """Prepend calls that restore the recorded strides of the inputs that need them.

    The calls do not copy an input that already has those strides. With
    `preserve_output_strides`, the inputs that determine an output's strides are
    restored too.
    """
    stride_dependent_values = set(program.outputs if preserve_output_strides else ())
    for call in reversed(program.calls):
        if call.op in _STRIDE_DEPENDENT_OPS or (
            not stride_dependent_values.isdisjoint(call.results)
            and not _is_stride_independent(call)
        ):
            stride_dependent_values.update(call.inputs)
    restoration_calls = [
        Call(
            f"torch.ops.aten.{op}.default",
            op,
            VIEW,
            [name, *arguments],
            {},
            [name],
            [name],
        )
        for name in program.inputs
        if name in stride_dependent_values
        for op, *arguments in _iter_restoration_ops(program.values[name])
    ]
    return replace(program, calls=restoration_calls + program.calls)


def _is_stride_independent(call: Call) -> bool:
    is_contiguous_copy = call.kwargs.get("memory_format") == "torch.contiguous_format"
    return is_contiguous_copy or call.op in _STRIDE_INDEPENDENT_OPS


def _iter_restoration_ops(meta: TensorMeta) -> Iterator[list[Any]]:
    """Yield `[op, *arguments]` for each call that restores `meta.stride`.

    Padding is not restored, because a view that is valid with padding is valid without
    it.
    """
    shape, stride = meta.shape, meta.stride
    if not stride or 0 in shape:
        return
    dims = range(len(shape))
    broadcast_dims = [dim for dim in dims if shape[dim] > 1 and stride[dim] == 0]
    stored_dims = [dim for dim in dims if shape[dim] > 1 and stride[dim] > 0]
    outermost_first = iter(sorted(stored_dims, key=lambda dim: -stride[dim]))
    order = [next(outermost_first) if dim in stored_dims else dim for dim in dims]
    for dim in broadcast_dims:
        yield ["narrow", dim, 0, 1]
    if order != list(dims):
        yield ["permute", order]
        yield ["contiguous"]
        yield ["permute", [order.index(dim) for dim in dims]]
    elif broadcast_dims and stored_dims:
        yield ["contiguous"]
    if broadcast_dims:
        yield ["expand", list(shape)]
