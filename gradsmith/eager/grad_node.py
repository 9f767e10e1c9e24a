"""The base class of generated grad nodes. eager/engine_node.h is the C++ counterpart.

Every Python call in `forward` and `backward` is measurable on small tensors, so the
handling of tensor lists and other rare cases is behind conditions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, override

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.eager import utils
from gradsmith.eager.controller import should_use_composite
from gradsmith.eager.tensor_wrapper import TensorWrapper
from gradsmith.errors import GradsmithError
from gradsmith.makers import GradMaker
from gradsmith.makers.base import NeedsInputGrad


@dataclass(frozen=True, eq=False, slots=True)
class TensorSignature:
    """The indices of an op's arguments and outputs that hold tensors."""

    op: str
    #: Arguments of any type that contains tensors, including tensor lists.
    tensor_inputs: Sequence[int]
    list_inputs: Sequence[int]
    list_outputs: Sequence[int]


@dataclass(slots=True)
class CallState:
    """One call of an op.

    The caller clears `arguments` and `results` after the forward, because the grad node
    references this object and would form a reference cycle with its outputs.
    """

    node: type[GradNode]
    signature: TensorSignature
    #: Takes `arguments`, and returns one value for each output.
    compute_results: Callable[[Sequence[Any]], Sequence[Any]]
    is_grad_enabled: bool
    arguments: Sequence[Any]
    results: Sequence[Any] = ()


@dataclass(frozen=True, slots=True)
class BackwardPlan:
    """What the backward needs from each call of an op with these `needs_input_grad`."""

    needs_input_grad: NeedsInputGrad
    #: One wrapper for each argument and result that holds tensors.
    wrappers: Sequence[TensorWrapper]
    #: The subset of `wrappers` that saves tensors, not only metadata.
    buffer_wrappers: Sequence[TensorWrapper]


class GradNode(internals.autograd.SingleLevelFunction):
    """The autograd function of a generated op. Subclasses set `maker` and `reads`."""

    maker: ClassVar[type[GradMaker]]
    #: For each gradient, the inputs and outputs whose values it reads.
    reads: ClassVar[Mapping[str, Sequence[str]]]

    @staticmethod
    @override
    def forward(ctx: Any, call: CallState, *_: Any) -> tuple[Tensor | None, ...]:
        maker, signature, ctx.call = call.node.maker, call.signature, call
        results = call.results = call.compute_results(call.arguments)
        ctx.set_materialize_grads(False)
        if maker.non_differentiable:
            constant_results = (
                result
                for name, result in zip(maker.outputs, results, strict=True)
                if name in maker.non_differentiable
            )
            ctx.mark_non_differentiable(*utils.collect_tensors(constant_results))
        if call.is_grad_enabled and True in (needs := ctx.needs_input_grad[1:]):
            if signature.list_inputs:
                needs = tuple(
                    flags if type(flags) is bool else tuple(flags)
                    for flags in utils.unflatten_lists(
                        needs, call.arguments, signature.list_inputs
                    )
                )
            plan = _plan_backward(call.node, signature, needs)
            packed_values = [*call.arguments, *results]
            saved_tensors: list[Tensor] = []
            for wrapper in plan.wrappers:
                wrapper.save(packed_values, saved_tensors)
            ctx.save_for_backward(*saved_tensors)
            versions = internals.tensors.get_versions(saved_tensors)
            use_composite = should_use_composite(signature.op)
            ctx.backward_state = plan, packed_values, versions, use_composite
        if signature.list_outputs:
            results = utils.flatten_lists(results, results, signature.list_outputs)
        return tuple(results)

    @staticmethod
    @override
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: CallState = ctx.call
        maker, signature = call.node.maker, call.signature
        plan, packed_values, _, use_composite = ctx.backward_state
        try:
            saved_tensors = ctx.saved_tensors
        except RuntimeError as error:
            if "inplace operation" in str(error):
                _check_saved_versions(ctx)
            raise
        values, remaining_tensors = packed_values.copy(), iter(saved_tensors)
        for wrapper in plan.buffer_wrappers:
            wrapper.recover(values, remaining_tensors)
        input_count = len(maker.inputs)
        arguments, results = values[:input_count], values[input_count:]
        result_grads: Sequence[Any] = grads
        if signature.list_outputs:
            result_grads = utils.drop_undefined_lists(
                utils.unflatten_lists(grads, results, signature.list_outputs)
            )
        # A backward kernel may have no derivative, so higher orders use the composite.
        use_composite = (
            use_composite
            or internals.autograd.may_differentiate()
            or should_use_composite(signature.op)
        )
        run_maker = maker(arguments, results, result_grads, plan.needs_input_grad).run
        input_grads: Sequence[Any] = utils.call_without_autocast(
            run_maker, (use_composite,)
        )
        if maker.max_order:
            input_grads = _limit_order(maker, input_grads, [*saved_tensors, *grads])
        if signature.list_inputs:
            input_grads = utils.flatten_lists(
                input_grads, arguments, signature.list_inputs
            )
        return None, *input_grads

    @staticmethod
    @override
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call: CallState = ctx.call
        maker, duals, results = call.node.maker, call.arguments, call.results
        list_inputs = call.signature.list_inputs
        has_tangent = [tangent is not None for tangent in tangents]
        needs = utils.unflatten_lists(has_tangent, duals, list_inputs)
        input_tangents = utils.unflatten_lists(tangents, duals, list_inputs)
        # Forward mode stays enabled so that an outer `jvp` can differentiate this one.
        with internals.autograd.set_forward_mode_enabled():
            primals = utils.map_tensors(
                lambda dual: internals.autograd.unpack_dual(dual)[0], duals
            )
            instance = maker(primals, results, [None] * len(results), needs)
            output_tangents = utils.call_without_autocast(
                instance.run_forward_mode, (input_tangents,)
            )
            if maker.max_order:
                output_tangents = _limit_order(
                    maker, output_tangents, [primals, input_tangents]
                )
            # An in-place op on the output must not modify the tangent of an input.
            output_tangents = utils.map_tensors(torch.clone, output_tangents)
            for index, name in enumerate(maker.outputs):
                if name not in maker.non_differentiable:
                    output_tangents[index] = _materialize_tangent(
                        output_tangents[index], results[index]
                    )
        list_outputs = call.signature.list_outputs
        return tuple(utils.flatten_lists(output_tangents, results, list_outputs))


@functools.lru_cache(maxsize=4096)
def _plan_backward(
    node: type[GradNode], signature: TensorSignature, needs_input_grad: NeedsInputGrad
) -> BackwardPlan:
    """Plan to save the tensors that the needed gradients read, and metadata of the rest."""
    maker = node.maker
    names, input_count = (*maker.inputs, *maker.outputs), len(maker.inputs)
    residual_names = {
        name
        for input_name, flags in zip(maker.inputs, needs_input_grad, strict=True)
        if (flags if isinstance(flags, bool) else any(flags))
        for name in node.reads.get(input_name, ())
    }
    list_indices = {
        *signature.list_inputs,
        *(input_count + index for index in signature.list_outputs),
    }
    wrappers = [
        TensorWrapper(
            names[index],
            index,
            no_need_buffer=names[index] not in residual_names,
            is_list=index in list_indices,
        )
        for index in (*signature.tensor_inputs, *range(input_count, len(names)))
    ]
    buffer_wrappers = [wrapper for wrapper in wrappers if not wrapper.no_need_buffer]
    return BackwardPlan(needs_input_grad, wrappers, buffer_wrappers)


def _materialize_tangent(tangent: Any, result: Any) -> Any:
    """Replace a missing tangent with zeros. An integer or bool `result` has no tangent."""
    if not isinstance(result, Tensor):
        tangents = tangent or [None] * len(result)
        return list(map(_materialize_tangent, tangents, result))
    if not (result.is_floating_point() or result.is_complex()):
        return None
    return torch.zeros_like(result) if tangent is None else tangent


def _check_saved_versions(ctx: Any) -> None:
    """Raise GradsmithError with the op and name of a saved tensor modified in place."""
    plan, packed_values, saved_versions, _ = ctx.backward_state
    names = [
        wrapper.name
        for wrapper in plan.buffer_wrappers
        for _ in range(packed_values[wrapper.slot] or 0)
    ]
    saved_tensors = internals.autograd.get_unchecked_saved_tensors(ctx)
    current_versions = internals.tensors.get_versions(saved_tensors)
    for name, saved_version, current_version in zip(
        names, saved_versions, current_versions, strict=True
    ):
        if saved_version != current_version:
            raise GradsmithError(
                f"`{name}` of {ctx.call.signature.op} is needed for the gradient, but "
                "was modified by an inplace operation after the call."
            ) from None


def _limit_order(
    maker: type[GradMaker], derivatives: Any, dependencies: Sequence[Any]
) -> Any:
    """Wrap `derivatives` so that differentiating them past `maker.max_order` raises."""
    tensors = utils.collect_tensors(dependencies)
    is_tracked = (
        (
            torch.is_grad_enabled()
            and internals.autograd.has_input_requiring_grad(*tensors)
        )
        or any(map(_has_tangent, tensors))
        or internals.autograd.is_in_function_transform()
    )
    if maker.max_order is None or not is_tracked:
        return derivatives
    limit_order = torch.ops.gradsmith_eager.limit_order
    orders_left = maker.max_order - 1
    return utils.map_tensors(
        lambda derivative: limit_order(derivative, tensors, orders_left, maker.rule),
        derivatives,
    )


def _has_tangent(tensor: Tensor) -> bool:
    return internals.autograd.unpack_dual(tensor)[1] is not None
