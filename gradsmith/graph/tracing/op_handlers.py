"""Handlers for the ATen operators that the tracer does not record unchanged.

A handler returns the operator's result, or NotImplemented to have the call recorded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.graph.ir.constant_eval import evaluate_constant
from gradsmith.graph.ir.operators import Operator, aten, get_operator
from gradsmith.graph.ir.traversal import map_leaves
from gradsmith.graph.tracing import foreach_ops, least_squares
from gradsmith.graph.tracing.context import TraceContext
from gradsmith.graph.tracing.functionalization import UNDECLARED_MUTATION_HANDLERS
from gradsmith.graph.tracing.traced_tensor import TracedTensor


def _lift_constant(tracer: TraceContext, op: Operator, args: Any, kwargs: Any) -> Any:
    if type(args[0]) is TracedTensor:
        return tracer.record_and_wrap(get_operator(aten.clone.default), args, {})
    return tracer.wrap_constant(args[0])


def _evaluate_on_constants(
    tracer: TraceContext, op: Operator, args: Any, kwargs: Any
) -> Any:
    """Run an operator that returns a Python value on the contents of constant tensors."""
    if op.short_name == "_local_scalar_dense":
        value = tracer.read_value(args[0])
        is_integer = not value.layout.is_differentiable and args[0].dtype != torch.bool
        if is_integer and evaluate_constant(value) is None:
            return NotImplemented  # an integer can be a symbolic size
    operation = "item()" if len(args) == 1 else f"{op.short_name}()"
    constant_args = map_leaves(
        Tensor, lambda tensor: tracer.read_constant(tensor, operation), args
    )
    with internals.dispatch.bypass_modes():
        return op.target(*constant_args, **kwargs)


def _check_dtype(tracer: TraceContext, op: Operator, args: Any, kwargs: Any) -> None:
    tensor, _, _, dtype, *_ = op.bind(args, kwargs)
    if dtype not in (None, tensor.dtype):
        tracer.raise_unsupported(
            f"the program was exported for {dtype}, not {tensor.dtype}"
        )


def _assume_condition(
    tracer: TraceContext, op: Operator, args: Any, kwargs: Any
) -> None:
    internals.fake_tensors.assume_true(args[0])


def _assume_range(tracer: TraceContext, op: Operator, args: Any, kwargs: Any) -> None:
    size, low, high = op.bind(args, kwargs)
    if low is not None or op.short_name.endswith("for_size"):
        internals.fake_tensors.assume_true(size >= (low or 0))
    if high is not None:
        internals.fake_tensors.assume_true(size <= high)


def _reject_sparse_embedding(
    tracer: TraceContext, op: Operator, args: Any, kwargs: Any
) -> Any:
    if op.bind(args, kwargs)[-1] and args[0].requires_grad:
        tracer.raise_unsupported(
            "sparse gradients are not supported; pass sparse=False"
        )
    return NotImplemented


def _reject_packed_sequence(
    tracer: TraceContext, op: Operator, args: Any, kwargs: Any
) -> Any:
    tracer.raise_unsupported(
        "a packed sequence has sizes that depend on values; pad and mask it"
    )


#: The handlers, by the operator's name without namespace and overload.
OP_HANDLERS: dict[str, Callable[[TraceContext, Operator, Any, Any], Any]] = {
    "lift_fresh": _lift_constant,
    "lift_fresh_copy": _lift_constant,
    "_assert_tensor_metadata": _check_dtype,
    "_assert_scalar": _assume_condition,
    "sym_constrain_range": _assume_range,
    "sym_constrain_range_for_size": _assume_range,
    "_pack_padded_sequence": _reject_packed_sequence,
    "embedding": _reject_sparse_embedding,
    "linalg_lstsq": least_squares.record_lstsq,
    **dict.fromkeys(
        ("_local_scalar_dense", "equal", "allclose"), _evaluate_on_constants
    ),
    **foreach_ops.HANDLERS,
    **UNDECLARED_MUTATION_HANDLERS,
}
