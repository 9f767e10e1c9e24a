"""Raises when a program reads a gradient that edited graphs cannot provide.

Edited graphs run as one autograd node. If an output feeds another output, that part of its
gradient stays inside the node. The gradient that autograd holds for it is then incomplete:
it is right as a tangent of the node, and wrong for a hook, `retain_grad` or `autograd.grad`.
"""

from collections.abc import Sequence
from typing import Any, override

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.operators import aten


class IncompleteGradient(Tensor):
    """A gradient that can be accumulated, and raises `UnsupportedError` when it is read."""

    __torch_function__ = internals.tensors.DISABLED_TORCH_FUNCTION
    #: The sum of the contributions from outside the graphs, or None without any.
    partial_sum: Tensor | None

    @classmethod
    @override
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (
            func is aten.add.Tensor
            and not kwargs
            and all(isinstance(operand, Tensor) for operand in args)
        ):
            terms = [
                term.partial_sum if isinstance(term, cls) else term for term in args
            ]
            first, *others = [term for term in terms if term is not None] or [None]
            total = first + others[0] if others else first
            return _make_incomplete(args[0].shape, args[0].dtype, args[0].device, total)
        if func is aten.isnan.default:  # anomaly mode checks each gradient
            return torch.zeros(args[0].shape, dtype=torch.bool, device=args[0].device)
        raise UnsupportedError(
            "module() cannot provide the gradient of an output that feeds another output, "
            "because an edited graph runs as one autograd node. Remove the hook, "
            "retain_grad() or autograd.grad() on that output, or use unedited graphs."
        )


def _make_incomplete(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, partial_sum: Any
) -> IncompleteGradient:
    gradient: IncompleteGradient = internals.tensors.make_wrapper(
        IncompleteGradient, shape, dtype=dtype, device=device
    )
    gradient.partial_sum = partial_sum
    return gradient


class _Dependency(torch.autograd.Function):
    """Returns `output`, and sends an `IncompleteGradient` to each of `ancestors`."""

    @staticmethod
    @override
    def forward(ctx: Any, output: Tensor, *ancestors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layouts = [
            (tensor.shape, tensor.dtype, tensor.device) for tensor in ancestors
        ]
        return output.detach()

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Any) -> Any:
        if grads[0] is None:
            return (None,) * (1 + len(ctx.layouts))
        return *grads, *[
            _make_incomplete(shape, dtype, device, None)
            for shape, dtype, device in ctx.layouts
        ]


class _PartialSum(torch.autograd.Function):
    """Unwraps an `IncompleteGradient`, and keeps its history for `create_graph=True`."""

    @staticmethod
    @override
    def forward(ctx: Any, gradient: Any) -> Any:
        return gradient.partial_sum.detach()

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads


def _unwrap_gradients(grads: Sequence[Any]) -> tuple[Any, ...]:
    unwrapped = list(grads)
    for index, grad in enumerate(grads):
        if isinstance(grad, IncompleteGradient):
            is_absent = grad.partial_sum is None
            unwrapped[index] = None if is_absent else _PartialSum.apply(grad)
    return tuple(unwrapped)


def mark_dependency(output: Tensor, ancestors: Sequence[Tensor]) -> Tensor:
    """Return `output`, whose backward marks the gradients of `ancestors` as incomplete."""
    ancestors = [tensor for tensor in ancestors if tensor.grad_fn is not None]
    if not ancestors or not output.requires_grad:
        return output
    for node in {tensor.grad_fn for tensor in ancestors}:
        assert node is not None
        node.register_prehook(_unwrap_gradients)  # runs after the hooks of the tensor
    marked_output: Tensor = _Dependency.apply(output, *ancestors)
    return marked_output
