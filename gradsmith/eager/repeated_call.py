"""A short path through autograd for a call that repeats an earlier one's launch.

On a GPU, the Python code around a small kernel takes longer than the kernel. This node
reuses what `GradNode` computed for the earlier call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.eager import utils
from gradsmith.eager.controller import should_use_composite
from gradsmith.eager.grad_node import BackwardPlan, CallState, GradNode
from gradsmith.gpu.fused_function import FusedFunction, Replay
from gradsmith.makers import GradMaker


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or bool(internals.dispatch.get_active_mode())


class RepeatedCall:
    """What all calls of an op with the same cache key and `requires_grad` flags share.

    Args:
        first_node: The `grad_fn` of the first such call.
        forward: The launch of the forward.
        backward: A cache for the launches of the backward.
        run_fused_maker: Takes a maker, and returns the gradients from fused code.
    """

    def __init__(
        self,
        first_node: Any,
        forward: Replay,
        backward: FusedFunction,
        run_fused_maker: Callable[[GradMaker], Sequence[Any]],
    ) -> None:
        self.forward, self.backward = forward, backward
        self.run_fused_maker = run_fused_maker
        self.state: CallState = first_node.call
        self.plan: BackwardPlan = first_node.backward_state[0]
        #: The arguments and results, with a count or metadata in place of each tensor.
        self.packed_values: list[Any] = first_node.backward_state[1]
        slots = (wrapper.slot for wrapper in self.plan.buffer_wrappers)
        self.saved_slots = [slot for slot in slots if self.packed_values[slot]]
        maker = self.state.node.maker
        self.constant_outputs = [
            index
            for index, name in enumerate(maker.outputs)
            if name in maker.non_differentiable
        ]

    def create_maker(self, tensors: Sequence[Any]) -> GradMaker:
        """`tensors` are the saved tensors, followed by the output gradients."""
        values, maker = self.packed_values.copy(), self.state.node.maker
        for slot, tensor in zip(self.saved_slots, tensors, strict=False):
            values[slot] = tensor
        input_count, grads = len(maker.inputs), tensors[len(self.saved_slots) :]
        needs = self.plan.needs_input_grad
        return maker(values[:input_count], values[input_count:], grads, needs)

    def run_fused_backward(self, tensors: Sequence[Any]) -> Sequence[Any]:
        maker = self.create_maker(tensors)
        gradients: Sequence[Any] = utils.call_without_autocast(
            self.run_fused_maker, (maker,)
        )
        return gradients


class RepeatedNode(GradNode):
    """It is applied only outside forward mode and `torch.func` transforms."""

    @staticmethod
    @override
    def forward(ctx: Any, call: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        results = call.forward.run(arguments)
        ctx.set_materialize_grads(False)
        if call.constant_outputs:
            ctx.mark_non_differentiable(*[results[i] for i in call.constant_outputs])
        values = *arguments, *results
        saved_tensors = [values[slot] for slot in call.saved_slots]
        ctx.save_for_backward(*saved_tensors)
        versions = internals.tensors.get_versions(saved_tensors)
        ctx.repeated_call, ctx.call = call, call.state
        ctx.backward_state = call.plan, call.packed_values, versions, False
        return tuple(results)

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: RepeatedCall = ctx.repeated_call
        if (
            is_tracing()
            or internals.autograd.may_differentiate()
            or should_use_composite(call.state.signature.op)
        ):
            return GradNode.backward(ctx, *grads)
        try:
            tensors = ctx.saved_tensors + grads
        except RuntimeError:  # `GradNode` raises it again, with the tensor's name.
            return GradNode.backward(ctx, *grads)
        gradients = call.backward.try_call(call.run_fused_backward, tensors, tensors)
        if gradients is None:
            run_maker = call.create_maker(tensors).run_unfused  # type: ignore[attr-defined]
            gradients = utils.call_without_autocast(run_maker, ())
        return None, *gradients
