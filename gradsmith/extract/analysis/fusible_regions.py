"""Finds the regions of a program that a compiler can fuse into one kernel.

A kernel is one loop over the elements of a tensor. It may reduce one set of dimensions.
It may broadcast the result back to the full shape only if those are the trailing
dimensions.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from gradsmith.extract.format.program import POINTWISE, VIEW, Call, Program

#: Views that preserve the iteration order of the elements.
_ORDER_PRESERVING_VIEWS = frozenset(
    ["view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach", "expand"]
)
#: Elementwise ops without `torch.Tag.pointwise`.
_UNTAGGED_POINTWISE_OPS = frozenset(
    [
        "_to_copy",
        "clone",
        "masked_fill",
        "hardtanh",
        "hardtanh_backward",
        "hardswish",
        "hardswish_backward",
        "hardsigmoid",
        "hardsigmoid_backward",
        "leaky_relu",
        "leaky_relu_backward",
        "elu",
        "elu_backward",
        "gelu",
        "mish",
        "softplus",
        "softplus_backward",
        "_prelu_kernel",
        "rsub",
        "floor_divide",
        "full",
        "full_like",
        "zeros",
        "zeros_like",
        "new_zeros",
        "ones",
        "ones_like",
        "scalar_tensor",
    ]
)
#: Maps each reduction to the position of its `dim` argument.
_REDUCTION_DIM_INDICES = {
    **dict.fromkeys(
        ["sum", "mean", "amax", "amin", "prod", "var", "std", "var_mean", "logsumexp"],
        1,
    ),
    **dict.fromkeys(["_softmax", "_safe_softmax", "_log_softmax"], 1),
    **dict.fromkeys(["_softmax_backward_data", "_log_softmax_backward_data"], 2),
    "linalg_vector_norm": 2,
}
type _Shape = tuple[int, ...]


def _get_reduced_dims(call: Call, program: Program) -> Sequence[int] | None:
    """Return the reduced dims of `call`: empty if elementwise, None if unfusible."""
    op, args = call.op, call.args
    if call.kind == POINTWISE or op in _UNTAGGED_POINTWISE_OPS:
        return ()
    if op == "native_batch_norm":
        return None if args[5] else ()
    if op == "native_batch_norm_backward":
        return None if args[7] or any(args[9][1:]) else ()
    if op not in _REDUCTION_DIM_INDICES and not op.startswith("native_layer_norm"):
        return None
    rank = len(program.values[args[0]].shape)
    dims: Any
    if op == "native_layer_norm":
        dims = range(-len(args[1]), 0)
    elif op == "native_layer_norm_backward":
        if any(args[7][1:]):
            return None
        dims = range(-len(args[2]), 0)
    else:
        position = _REDUCTION_DIM_INDICES[op]
        dims = call.kwargs.get("dim", args[position] if position < len(args) else None)
        dims = [dims] if type(dims) is int else dims if type(dims) is list else None
    return sorted({dim % rank for dim in dims or range(rank)}) if rank else ()


class _KernelBuilder:
    def __init__(self, program: Program, size: int) -> None:
        self.program, self.size = program, size
        #: The row length of a trailing reduction, or else its input shape and dims.
        self.reduction: int | tuple[_Shape, tuple[int, ...]] | None = None
        self.reduced_size = 0
        #: Maps each value of the kernel to whether it is in the loop's iteration order.
        self.in_loop_order: dict[str, bool] = {}

    def track_view(self, view: Call) -> None:
        """Track the results of `view` if its input is a value of the kernel."""
        source, metas = view.inputs[0], self.program.values
        if source in self.in_loop_order:
            for name in filter(None, view.results):
                preserves_order = view.op in _ORDER_PRESERVING_VIEWS and (
                    metas[name].numel == metas[source].numel
                    or self._is_row_broadcast(metas[source].shape, metas[name].shape)
                )
                self.in_loop_order[name] = (
                    self.in_loop_order[source] and preserves_order
                )

    def try_add_call(self, call: Call) -> bool:
        """Add `call` if it fits the loop, and return whether it was added."""
        dims, metas = _get_reduced_dims(call, self.program), self.program.values
        internal_inputs = [name for name in call.inputs if name in self.in_loop_order]
        if dims is None or not all(
            self.in_loop_order[name] for name in internal_inputs
        ):
            return False
        shape = _get_loop_shape(call, self.program)
        size = math.prod(shape)
        if size != self.size and (dims or size != self.reduced_size):
            return False
        for name in internal_inputs:
            if metas[name].numel != size and not self._is_row_broadcast(
                metas[name].shape, shape
            ):
                return False
        if dims:
            length = math.prod(shape[dim] for dim in dims)
            is_row_reduction = math.prod(shape[dims[0] :]) == length
            reduction = length if is_row_reduction else (shape, tuple(dims))
            broadcasts_result = (
                metas[call.results[0] or call.args[0]].numel == size and length > 1
            )
            if self.reduction not in (None, reduction) or (
                broadcasts_result and not is_row_reduction
            ):
                return False
            self.reduction, self.reduced_size = reduction, size // max(length, 1)
        self.in_loop_order.update(dict.fromkeys(filter(None, call.results), True))
        return True

    def _is_row_broadcast(self, shape: _Shape, full_shape: _Shape) -> bool:
        """Return whether `shape` broadcasts to `full_shape` only along the row."""
        shape = (1,) * (len(full_shape) - len(shape)) + shape
        return any(
            shape == full_shape[:split_dim] + (1,) * (len(full_shape) - split_dim)
            and math.prod(full_shape[split_dim:]) == self.reduction
            for split_dim in range(len(full_shape))
        )


def _get_loop_shape(call: Call, program: Program) -> _Shape:
    name = call.args[0] if _get_reduced_dims(call, program) else call.results[0]
    return program.values[name].shape if name else ()


def _start_kernel(call: Call, program: Program) -> _KernelBuilder | None:
    if _get_reduced_dims(call, program) is None:
        return None
    kernel = _KernelBuilder(program, math.prod(_get_loop_shape(call, program)))
    return kernel if kernel.size and kernel.try_add_call(call) else None


def find_fusible_regions(program: Program, max_length: int) -> Iterator[list[int]]:
    """Yield the call indices of each fusible region of at most `max_length` calls.

    A region has two or more connected non-view calls, and the views that connect them.
    """
    kernel: _KernelBuilder | None = None
    call_indices: list[int] = []
    for index, call in enumerate(program.calls):
        if call.kind == VIEW:
            if kernel is not None:
                kernel.track_view(call)
        elif (
            kernel is not None
            and index - call_indices[0] < max_length
            and any(name in kernel.in_loop_order for name in call.inputs)
            and kernel.try_add_call(call)
        ):
            call_indices.append(index)
        else:
            if len(call_indices) > 1:
                yield _include_views(program, call_indices)
            kernel, call_indices = _start_kernel(call, program), [index]
    if len(call_indices) > 1:
        yield _include_views(program, call_indices)


def _include_views(program: Program, call_indices: list[int]) -> list[int]:
    """Return `call_indices` together with the views on paths between those calls."""
    defined_values: set[str | None] = set()
    candidate_calls = []
    for index in range(call_indices[0], call_indices[-1] + 1):
        call = program.calls[index]
        if call.kind != VIEW or call.inputs[0] in defined_values:
            defined_values.update(call.results)
            candidate_calls.append((index, call))
    live_values: set[str] = set()
    live_indices = []
    for index, call in reversed(candidate_calls):
        if call.kind != VIEW or not live_values.isdisjoint(call.results):
            live_values.update(call.inputs)
            live_indices.append(index)
    return live_indices[::-1]


def is_single_kernel(program: Program) -> bool:
    """Return whether all of `program` fuses into at most one kernel."""
    compute_calls = [call for call in program.calls if call.kind != VIEW]
    if any(_get_reduced_dims(call, program) is None for call in compute_calls):
        return False
    sizes = [math.prod(_get_loop_shape(call, program)) for call in compute_calls]
    kernel = _KernelBuilder(program, max(sizes, default=0))
    stored_values = set(program.outputs)
    for call in reversed(program.calls):
        if call.kind == VIEW and not stored_values.isdisjoint(call.results):
            stored_values.update(call.inputs)
    for call in program.calls:
        if call.kind == VIEW:
            kernel.track_view(call)
            continue
        # A smaller elementwise result that is not stored is inlined into its uses.
        is_inlined = (
            not _get_reduced_dims(call, program)
            and math.prod(_get_loop_shape(call, program)) < kernel.size
            and stored_values.isdisjoint(call.results)
            and kernel.in_loop_order.keys().isdisjoint(call.inputs)
        )
        if not is_inlined and not kernel.try_add_call(call):
            return False
    return True
