"""Records an operator that mutates its arguments as one that returns new values."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.graph.ir.layout import invert_permutation
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.operators import Operator, aten, get_operator
from gradsmith.graph.ir.traversal import collect_leaves, map_leaves
from gradsmith.graph.tracing import autograd_control
from gradsmith.graph.tracing.context import TraceContext
from gradsmith.graph.tracing.mutable_ops import define_functional
from gradsmith.graph.tracing.tape import DETACH, Tape
from gradsmith.graph.tracing.traced_tensor import TracedTensor

_BERNOULLI = get_operator(aten.bernoulli.p)


def functionalize(
    tracer: TraceContext, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Record the functional form of `op`, and write its results to the mutated aliases.

    Returns what `op` returns. Raises `UnsupportedError` if it has no functional form.
    """
    if op.name in ("aten::shallow_copy_data_", "aten::set_.source_Tensor"):
        return _replace_storage(tracer, op, *args)
    if op.changes_layout:
        return _change_layout(tracer, op, args, kwargs)
    functional = op.functional
    if functional is None and not op.is_aten:
        return _call_custom_op(tracer, op, op.bind(args, kwargs))
    if functional is None:
        tracer.raise_unsupported(
            f"{op.name} writes to its arguments and has no functional form"
        )
    arguments = op.bind(args, kwargs)
    written = [arguments[index] for index in op.mutated_indices]
    if tracer.tape.annotations.observed and torch.is_grad_enabled():
        for tensor in collect_leaves(Tensor, written):
            tracer.get_alias(tensor).bypass_view_nodes(tracer.tape)
    out_names = {parameter.name for parameter in op.parameters if parameter.is_out}
    kwargs = {name: item for name, item in kwargs.items() if name not in out_names}
    if out_names and any(
        parameter.name == "dtype" for parameter in functional.parameters
    ):
        kwargs.setdefault("dtype", written[0].dtype)
    if op.name == "aten::bernoulli_.float" and arguments[2] is None:
        result = _record_bernoulli(
            tracer.tape, tracer.read_value(args[0]), arguments[1]
        )
    elif functional.is_composite:
        with tracer:
            result = internals.dispatch.expand_composite(
                functional.target, args, kwargs
            )
        (result,) = tracer.read_values([result])
    else:
        node = tracer.record(functional, args, kwargs)
        if torch.is_grad_enabled():
            tracer.tape.activate(node)
        result = node.result
    results = list(result) if len(functional.returns) > 1 else [result]
    new_values = collect_leaves(Value, results[-len(written) :])
    for tensor, new_value in zip(
        collect_leaves(Tensor, written), new_values, strict=True
    ):
        _write_result(tracer, op, tensor, new_value)
    returned = [
        (
            written[0 if len(written) == 1 else index]
            if schema_return.alias_info
            else tracer.wrap_value(new_value)
        )
        for index, (schema_return, new_value) in enumerate(
            zip(op.returns, results, strict=False)
        )
    ]
    return tuple(returned) if len(returned) > 1 else returned[0] if returned else None


def _replace_storage(
    tracer: TraceContext, op: Operator, tensor: Tensor, source: Tensor
) -> Tensor:
    """Make `tensor` use the storage of `source`, for `set_` and assignments to `.data`."""
    traced = tensor if isinstance(tensor, TracedTensor) else tracer.lift_tensor(tensor)
    if op.short_name == "set_":
        if torch.is_grad_enabled() and (tensor.requires_grad or source.requires_grad):
            tracer.raise_unsupported("set_() has no derivative")
        if (tensor.shape, tensor.dtype) != (source.shape, source.dtype):
            _rebind_tensor(
                tracer, op, tensor, tracer.record_view(DETACH, (source,), {})
            )
            return tensor
    rebound_count = len(tracer.rebound_tensors)
    autograd_control.set_data(tracer, traced, source)
    if op.short_name == "set_":  # unlike `.data =`, it increments the version
        del tracer.rebound_tensors[rebound_count:]
    return tensor


def _call_custom_op(tracer: TraceContext, op: Operator, arguments: list[Any]) -> Any:
    """Record a mutating custom operator. As in autograd, it is not differentiable."""
    written = collect_leaves(Tensor, [arguments[index] for index in op.mutated_indices])
    tensors = collect_leaves(Tensor, arguments)
    owners = [alias.owner or alias for alias in map(tracer.get_alias, tensors)]
    for alias in map(tracer.get_alias, written):
        if owners.count(alias.owner or alias) > 1:
            tracer.raise_unsupported(
                f"{op.name} writes to storage that another argument shares"
            )
    if any(result.alias_info for result in op.returns):
        tracer.raise_unsupported(
            f"{op.name} returns an argument and has no functional form"
        )
    functional = define_functional(op)
    result = tracer.record(functional, arguments, {}).result
    results = list(result) if len(functional.returns) > 1 else [result]
    return_count = len(op.returns)
    for tensor, new_value in zip(
        written, collect_leaves(Value, results[return_count:]), strict=True
    ):
        tracer.get_alias(tensor).write(tracer.tape, new_value, False)
    returned = map_leaves(Value, tracer.wrap_value, results[:return_count])
    tracer.non_differentiable.update(
        dict.fromkeys(collect_leaves(Value, results[:return_count]), op.name)
    )
    return (
        tuple(returned) if return_count > 1 else returned[0] if return_count else None
    )


def _record_bernoulli(tape: Tape, target: Value, probability: float) -> Any:
    """Record `bernoulli_` so that each element of `target` gets the same sample as in eager."""
    layout = target.layout
    if layout.is_row_major() or not _is_bernoulli_in_memory_order(layout.device):
        return tape.record(_BERNOULLI, (target, probability), {}).result
    order = layout.get_dim_order()
    ordered = tape.call(aten.permute.default, target, order)
    samples = tape.record(_BERNOULLI, (ordered, probability), {}).result
    return tape.call(aten.permute.default, samples, invert_permutation(order))


@cache
def _is_bernoulli_in_memory_order(device: torch.device) -> bool:
    """Return whether `bernoulli_` fills a tensor in memory order, not in index order.

    On the CPU this depends on the processor and on the build of PyTorch.
    """
    if device.type != "cpu":
        return True
    with internals.dispatch.bypass_modes():
        row_major, column_major = torch.empty(2, 8, 8, device=device)
        for tensor in (row_major, column_major.t()):
            tensor.bernoulli_(generator=torch.Generator().manual_seed(0))
        return torch.equal(row_major, column_major)


def _write_result(
    tracer: TraceContext, op: Operator, tensor: Tensor, new_value: Value
) -> None:
    """Write `new_value` to `tensor`, with eager's checks of shape, overlap and dtype."""
    alias, tape = tracer.get_alias(tensor), tracer.tape
    old_layout, new_layout = alias.value.layout, new_value.layout
    if new_layout.shape != old_layout.shape:
        if 0 in old_layout.shape and op.parameters[op.mutated_indices[0]].is_out:
            return _rebind_tensor(tracer, op, tensor, tracer.wrap_value(new_value))
        tracer.raise_unsupported(
            f"{op.name} cannot write a result of shape {new_layout.shape} "
            f"into a tensor of shape {old_layout.shape}"
        )
    if any(
        stride == 0 and size > 1
        for size, stride in zip(old_layout.shape, old_layout.stride, strict=True)
    ):
        tracer.raise_unsupported(
            f"{op.name} writes to an expanded tensor; clone it first"
        )
    if new_layout.dtype != old_layout.dtype:
        if not torch.can_cast(new_layout.dtype, old_layout.dtype):
            tracer.raise_unsupported(
                f"{op.name} cannot store {new_layout.dtype} as {old_layout.dtype}"
            )
        new_value = tape.call(aten._to_copy.default, new_value, dtype=old_layout.dtype)
    return alias.write(tape, new_value, torch.is_grad_enabled())


def _change_layout(
    tracer: TraceContext, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    """Record an in-place view operator, such as `squeeze_`, by rebinding `args[0]`."""
    tensor: Tensor = args[0]
    view = op.functional
    if op.short_name == "resize_" and tuple(args[1]) == tensor.shape and not kwargs:
        return tensor
    if op.short_name == "resize_" and tensor.numel() == 0:
        resized = tracer.record_and_wrap(get_operator(aten.new_empty.default), args, {})
        _rebind_tensor(tracer, op, tensor, resized)
    elif view is None or not view.is_view:
        tracer.raise_unsupported(f"cannot capture {op.name}")
    else:
        _rebind_tensor(tracer, op, tensor, tracer.record_view(view, args, kwargs))
    return tensor


def _rebind_tensor(
    tracer: TraceContext, op: Operator, tensor: Tensor, replacement: TracedTensor
) -> None:
    """Give `tensor` the alias and layout of `replacement`. Raise if it is a graph input."""
    alias = tracer.get_alias(tensor)
    is_input = not alias.owner and not alias.value.node and alias.value.literal is None
    if is_input or not isinstance(tensor, TracedTensor):
        tracer.raise_unsupported(f"{op.name} changes the shape or strides of an input")
    tensor.alias = replacement.alias
    internals.tensors.set_wrapper_layout(tensor, replacement)


def _record_batch_norm(
    tracer: TraceContext, op: Operator, args: Any, kwargs: Any
) -> Any:
    """Record a batch norm in training mode, with its update of the running statistics."""
    _, _, _, mean, variance, training, *_ = args
    if not training or mean is None:
        return NotImplemented
    functional = get_operator(aten._native_batch_norm_legit_functional.default)
    *results, new_mean, new_variance = tracer.record_and_wrap(functional, args, kwargs)
    tracer.discard_pending_activity()
    for tensor, updated in ((mean, new_mean), (variance, new_variance)):
        value = tracer.read_value(updated)
        value.active = False
        tracer.get_alias(tensor).write(tracer.tape, value, False)
    if op.short_name == "cudnn_batch_norm":
        empty = get_operator(aten.new_empty.default)
        results.append(
            tracer.record_and_wrap(empty, (mean, [0]), {"dtype": torch.uint8})
        )
    return tuple(results)


def _reject_statistics_update(
    tracer: TraceContext, op: Operator, args: Any, kwargs: Any
) -> Any:
    if args[1] is not None:
        tracer.raise_unsupported(f"cannot capture the running statistics of {op.name}")
    return NotImplemented


#: Handlers for the operators that mutate an argument without saying so in their schema.
UNDECLARED_MUTATION_HANDLERS: dict[
    str, Callable[[TraceContext, Operator, Any, Any], Any]
] = {
    "native_batch_norm": _record_batch_norm,
    "cudnn_batch_norm": _record_batch_norm,
    "miopen_batch_norm": _record_batch_norm,
    "batch_norm_update_stats": _reject_statistics_update,
}
