"""Traces a `torch.autograd.Function`, and keeps the backward that it defines."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, FunctionCtx

from gradsmith import internals
from gradsmith.errors import UnsupportedError
from gradsmith.graph.autodiff.callbacks import record_callback
from gradsmith.graph.autodiff.checkpoint_regions import mark_region
from gradsmith.graph.autodiff.closure import ClosureTemplate
from gradsmith.graph.autodiff.purity import is_pure
from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import CustomGradient, Gradients, Node, Value
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.tracing.allowlist import block_unlisted_attributes
from gradsmith.graph.tracing.tape import MATERIALIZE
from gradsmith.graph.tracing.traced_tensor import TracedTensor
from gradsmith.graph.tracing.tracer import Tracer
from gradsmith.makers.runtime import fit


class FunctionContext(FunctionCtx):
    """Replaces `ctx` in the traced forward and in each call of the backward."""

    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    output_grad_dtypes: Any = None
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors

    @property
    def input_grad_buffers(self) -> tuple[None, ...]:
        """None makes the backward return its gradient instead of accumulating it."""
        return (None,) * len(self.needs_input_grad)

    def maybe_clear_saved_tensors(self) -> None:
        """Do nothing, because the graph frees its saved values."""


block_unlisted_attributes(
    FunctionContext, BackwardCFunction, internals.tensor_attributes.CONTEXT, "ctx"
)


def trace_function(
    tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Any
) -> Any:
    """Trace `function.apply(*args, **kwargs)`, and return its traced results.

    The forward is recorded without gradients. A `CustomGradient` step connects its
    outputs to its inputs through the Function's backward.
    """
    if function.__module__ == "torch.utils.checkpoint":
        with mark_region(tracer):
            return args[0](*args[2:])
    if internals.function_interception.is_autograd_kernel(function):
        result = internals.function_interception.apply_function(
            function, *args, **kwargs
        )
        tracer.read_values([result])  # attaches the operator's node to its inputs
        return result
    provenance = tracer.update_provenance()
    arguments = (*args, *_order_keywords(function, kwargs))
    inputs = {
        index: tracer.read_value(item)
        for index, item in enumerate(arguments)
        if isinstance(item, Tensor)
    }
    ctx = FunctionContext()
    ctx.needs_input_grad = tuple(
        index in inputs and inputs[index].active for index in range(len(arguments))
    )
    with torch.no_grad():
        if internals.function_interception.has_setup_context(function):
            result = function.forward(*args, **kwargs)
            function.setup_context(ctx, arguments, result)
        else:
            result = function.forward(ctx, *args, **kwargs)
    if not torch.is_grad_enabled():
        return result
    for index in inputs:  # the gradient of a mutated view goes directly to its base
        if _is_in(arguments[index], ctx.dirty_tensors):
            inputs[index] = tracer.read_value(arguments[index])
    results = list(result) if isinstance(result, tuple) else [result]
    outputs = {
        index: tracer.read_value(item)
        for index, item in enumerate(results)
        if isinstance(item, Tensor)
    }
    differentiable_indices = [
        index
        for index, value in outputs.items()
        if value.layout.is_differentiable
        and not _is_in(results[index], ctx.non_differentiable)
    ]
    backward = _FunctionBackward(
        function, ctx, list(inputs), list(outputs), differentiable_indices, len(results)
    )
    name = f"{function.__module__}.{function.__qualname__}"
    differentiable_outputs = [outputs[index] for index in differentiable_indices]
    step = CustomGradient(
        list(inputs.values()),
        differentiable_outputs,
        provenance,
        backward,
        backward.saved,
        name,
    )
    redirected = dict(
        zip(differentiable_indices, tracer.tape.redirect_gradients(step), strict=True)
    )
    # For higher orders, a saved output is the Function's result, not the value that its
    # forward computed.
    output_values_by_id = {
        id(results[index]): value
        for index, value in redirected.items()
        if _is_in(results[index], ctx.dirty_tensors)
        or not _is_in(results[index], arguments)
    }
    backward.saved += [*inputs.values(), *outputs.values()]
    backward.saved += [
        output_values_by_id.get(id(tensor)) or tracer.read_value(tensor)
        for tensor in ctx.to_save
        if tensor is not None
    ]
    for index in outputs:
        tensor = results[index]
        if index not in redirected:
            results[index] = tensor.detach() if tensor.requires_grad else tensor
        elif _is_in(tensor, ctx.dirty_tensors):
            tensor.copy_(tracer.wrap_attached(redirected[index]))
        else:
            results[index] = tracer.wrap_attached(redirected[index])
            results[index].alias = tracer.get_alias(tensor).share_storage(
                redirected[index]
            )
    if any(ctx.needs_input_grad):
        backward.defer_context_read(tracer)
    return tuple(results) if isinstance(result, tuple) else results[0]


def _order_keywords(function: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the values of `kwargs` in signature order, in which autograd numbers them."""
    if not kwargs:
        return []
    names = dict.fromkeys([*inspect.signature(function.forward).parameters, *kwargs])
    return [kwargs[name] for name in names if name in kwargs]


def _is_in(tensor: Tensor, candidates: Sequence[Any]) -> bool:
    """Return whether `tensor` is one of `candidates`, by identity."""
    return any(tensor is candidate for candidate in candidates)


class _FunctionBackward:
    """Records the backward of one Function call, on this tape or a later one.

    A pure backward is traced. Any other becomes a callback node.
    """

    closure: ClosureTemplate

    def __init__(
        self,
        function: Any,
        ctx: FunctionContext,
        input_indices: list[int],
        output_indices: list[int],
        differentiable_indices: list[int],
        result_count: int,
    ) -> None:
        self.function, self.ctx = function, ctx
        #: Eager skips the backward of a write to a view if its gradient is undefined.
        self.writes_view = any(map(internals.tensors.is_view, ctx.dirty_tensors))
        #: Whether eager calls the backward with zeros when no gradient arrives.
        self.materializes_grads = ctx.materialize_grads and not self.writes_view
        self.input_indices, self.output_indices = input_indices, output_indices
        self.differentiable_indices = differentiable_indices
        self.result_count = result_count
        #: The inputs, the outputs, the saved tensors and the closure's slots.
        self.saved: list[Value] = []
        self.is_saved = [tensor is not None for tensor in ctx.to_save]
        method = function.backward
        if method is torch.autograd.Function.backward:
            method = function.vjp
        filename = getattr(getattr(method, "__code__", None), "co_filename", None)
        self.is_once_differentiable = (
            filename == torch.autograd.function.__file__
            and hasattr(method, "__wrapped__")
        )
        self.method = method.__wrapped__ if self.is_once_differentiable else method
        #: Two captures can share their graphs only if their states are equal.
        self.state: Any = None

    def defer_context_read(self, tracer: Tracer) -> None:
        """Schedule the read of the tensors in `ctx` for after the forward's last write."""
        for name in (
            "to_save",
            "dirty_tensors",
            "non_differentiable",
            "saved_for_forward",
        ):
            vars(self.ctx).pop(name, None)
        dynamo_saved_tensors = internals.function_interception.get_dynamo_saved_tensors(
            self.function
        )
        snapshots = (
            None
            if dynamo_saved_tensors is None
            else {
                id(tensor): tracer.read_value(tensor) for tensor in dynamo_saved_tensors
            }
        )
        read = partial(self._read_closure, tracer, len(self.saved), snapshots)
        tracer.deferred_reads.append(read)

    def _read_closure(
        self, tracer: Tracer, start: int, snapshots: dict[int, Value] | None
    ) -> None:
        """Store the closure's values in `saved[start:]`, and decide `is_traceable`.

        A Function from Dynamo is pure, and `snapshots` has the values that it saved.
        """
        attributes = vars(self.ctx)
        self.closure = closure = ClosureTemplate(self.method, attributes)
        values = zip(closure.slots, closure.read_slots(tracer), strict=True)
        self.saved[start:] = [
            (snapshots or {}).get(id(traced), value) for traced, value in values
        ]
        self.is_traceable = snapshots is not None or (
            closure.is_constant and is_pure(self.method, attributes)
        )
        self.state = attributes, self.saved, None if self.is_traceable else self.method

    def __call__(
        self, tracer: Tracer, saved: list[Value], grads: Gradients
    ) -> Gradients:
        tape, remaining = tracer.tape, iter(saved)
        inputs = {index: next(remaining) for index in self.input_indices}
        outputs = {index: next(remaining) for index in self.output_indices}
        needed_layouts = {
            index: value.layout for index, value in inputs.items() if value.active
        }
        if self.is_once_differentiable:
            rule = f"{self.function.__name__}.backward"
            tape.provenance = tape.provenance._replace(orders_left=0, rule=rule)
        arguments = [*self._complete_grads(tracer, outputs, grads), *remaining]
        run_backward = partial(self._run, list(needed_layouts))
        results = None
        # Only a callback can receive None for a gradient that is undefined at run time.
        may_be_none = any(value in tracer.optional_grads for value in arguments)
        if self.is_traceable and not may_be_none:
            results = _try_trace_backward(
                tracer, run_backward, arguments, self.result_count, needed_layouts
            )
        if results is None:
            results = record_callback(
                tracer, run_backward, arguments, list(needed_layouts.values())
            )
        return list(map(dict(zip(needed_layouts, results, strict=True)).get, inputs))

    def _complete_grads(
        self, tracer: Tracer, outputs: dict[int, Value], grads: Gradients
    ) -> Gradients:
        """Return a gradient for each result, materialized and cast as `ctx` specifies."""
        incoming = dict(zip(self.differentiable_indices, grads, strict=True))
        dtypes = self.ctx.output_grad_dtypes or [None] * self.result_count
        for index, output in outputs.items():
            shape, _, dtype, device, _ = output.layout
            grad, dtype = incoming.get(index), dtypes[index] or dtype
            if grad is None and self.ctx.materialize_grads:
                incoming[index] = tracer.tape.call(
                    aten.full.default, list(shape), 0, dtype=dtype, device=device
                )
            elif grad is not None and grad.layout.dtype != dtype:
                incoming[index] = tracer.tape.call(
                    aten._to_copy.default, grad, dtype=dtype
                )
                tracer.propagate_optional([grad], [incoming[index]])
        if self.materializes_grads and tracer.tape.annotations.callbacks:
            for index, grad in incoming.items():
                node = tracer.tape.record(MATERIALIZE, (grad,), {})
                tracer.tape.activate(node)
                incoming[index] = node.result
        return list(map(incoming.get, range(self.result_count)))

    def _run(self, needed_indices: list[int], arguments: list[Any]) -> list[Any]:
        """Call the backward on gradients, saved tensors and slot values, in that order."""
        remaining = iter(arguments)
        grads = [next(remaining) for _ in range(self.result_count)]
        if self.writes_view and all(grad is None for grad in grads):
            return [None] * len(needed_indices)
        saved_tensors = [
            next(remaining) if is_saved else None for is_saved in self.is_saved
        ]
        arity = len(self.ctx.needs_input_grad)
        needs_input_grad = tuple(index in needed_indices for index in range(arity))

        def call_backward(method: Any, attributes: dict[str, Any]) -> Any:
            ctx = FunctionContext()
            vars(ctx).update(
                attributes, to_save=saved_tensors, needs_input_grad=needs_input_grad
            )
            if self.function.boxed_grads_call:
                return method(ctx, grads)
            return method(ctx, *grads)

        result = self.closure.call(list(remaining), call_backward)
        result = result if isinstance(result, (tuple, list)) else (result,)
        if len(result) < arity:
            raise UnsupportedError(
                f"{self.function.__name__}.backward returned {len(result)} gradients "
                f"for {arity} arguments."
            )
        return [result[index] for index in needed_indices]


def _try_trace_backward(
    tracer: Tracer,
    run_backward: Any,
    arguments: Gradients,
    grad_count: int,
    needed_layouts: dict[int, Layout],
) -> Gradients | None:
    """Trace `run_backward`, and return the gradients.

    Returns None if it reads tensor values, has a side effect or mutates a saved tensor.
    """
    steps, start = tracer.tape.steps, len(tracer.tape.steps)
    tensors = [value and tracer.wrap_value(value) for value in arguments]
    saved_aliases = [
        (tensor, tensor.alias)
        for tensor in tensors[grad_count:]
        if isinstance(tensor, TracedTensor)
    ]
    results: Gradients | None
    try:
        results = tracer.read_values(
            None if grad is None else fit(grad, layout)
            for grad, layout in zip(
                run_backward(tensors), needed_layouts.values(), strict=True
            )
        )
    except RuntimeError as error:
        if not (
            isinstance(error, UnsupportedError)
            or internals.fake_tensors.is_data_dependent_guard_error(error)
        ):
            raise
        results = None
    effects = [step for step in steps[start:] if type(step) is Node and step.has_effect]
    is_written = any(
        tensor.alias is not alias or alias.version for tensor, alias in saved_aliases
    )
    if results is not None and not effects and not is_written:
        return results
    for node in effects:
        node.has_effect = False  # so that all nodes of the discarded trace are dead
    return None
