"""Peephole rewrites of common nodes. Each gives bitwise identical results."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.passes.cost_model import count_storage_bytes
from gradsmith.graph.tracing.tape import Tape


class RewriteContext(Protocol):
    """The state of the simplifier that a rewrite may use."""

    #: Receives the replacement nodes.
    tape: Tape
    #: The result of each `hardtanh`, by its arguments.
    clamped: dict[tuple[Any, ...], Value]
    #: Smaller dropout masks keep their dtype.
    min_mask_bytes: int

    def is_same_layout(self, first: Layout, second: Layout) -> bool:
        """Return whether two layouts are equal, without adding a guard."""


#: Takes a node and its new arguments. Returns the new result, or None to keep the node.
type Rewrite = Callable[[RewriteContext, Node, list[Any]], Any]


def _use_boolean_mask(context: RewriteContext, node: Node, args: list[Any]) -> Any:
    """Generate a dropout mask as booleans, so that the backward saves less memory."""
    tape, (reference, probability) = context.tape, args
    dtype = reference.layout.dtype
    if dtype == torch.bool or reference.layout.device.type != "cpu":
        return None
    if (
        context.min_mask_bytes
        and count_storage_bytes(reference) < context.min_mask_bytes
    ):
        return None
    if reference.node is not None and reference.node.op.name == "aten::empty_like":
        reference = reference.node.args[0]
    options = {"dtype": torch.bool, "memory_format": torch.contiguous_format}
    mask = tape.call(
        aten.bernoulli.p,
        tape.call(aten.empty_like.default, reference, **options),
        probability,
    )
    return tape.call(aten._to_copy.default, mask, dtype=dtype)


def _record_clamp(context: RewriteContext, node: Node, args: list[Any]) -> Any:
    result = context.tape.copy(node, args, node.kwargs).result
    context.clamped[tuple(node.op.bind(args, node.kwargs))] = result
    return result


def _mask_by_result(context: RewriteContext, node: Node, args: list[Any]) -> Any:
    """Make `hardtanh_backward` read the result, which the next layer saves anyway."""
    grad, x, *bounds = node.op.bind(args, node.kwargs)
    result = context.clamped.get((x, *bounds))
    is_exact = all(
        bound in range(-256, 257) for bound in bounds
    )  # exact in every dtype
    if (
        result is None
        or not is_exact
        or not context.is_same_layout(result.layout, x.layout)
    ):
        return None
    return context.tape.copy(node, [grad, result, *bounds], {}).result


def _accumulate_into_slice(context: RewriteContext, node: Node, args: list[Any]) -> Any:
    """Rewrite `x + slice_backward(grad)` to add `grad` to that slice of `x` only."""
    if len(args) != 2 or node.kwargs or type(args[1]) is not Value:
        return None
    accumulator, padded = args
    if (
        padded.node is None
        or padded.node.op.name not in _SLICE_OPS
        or type(accumulator) is not Value
    ):
        return None
    layout = node.result.layout
    if not (
        context.is_same_layout(accumulator.layout, layout)
        and context.is_same_layout(padded.layout, layout)
    ):
        return None
    tape, (view, scatter) = context.tape, _SLICE_OPS[padded.node.op.name]
    slice_grad, _, *slice_arguments = padded.node.op.bind(
        padded.node.args, padded.node.kwargs
    )
    slice_grad = tape.call(
        aten.add.Tensor, tape.call(view, accumulator, *slice_arguments), slice_grad
    )
    return tape.call(scatter, accumulator, slice_grad, *slice_arguments)


_SLICE_OPS = {
    "aten::slice_backward": (aten.slice.Tensor, aten.slice_scatter.default),
    "aten::select_backward": (aten.select.int, aten.select_scatter.default),
}
REWRITES: dict[str, Rewrite] = {
    "aten::bernoulli.p": _use_boolean_mask,
    "aten::hardtanh": _record_clamp,
    "aten::hardtanh_backward": _mask_by_result,
    "aten::add.Tensor": _accumulate_into_slice,
}
