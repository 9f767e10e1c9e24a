"""The launch of a loop kernel. Mirrors fusion/loop_launch.h and fusion/loop_plan.h."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.gpu.counters import (
    KernelPreconditionError,
    check_precondition,
    kernel_counters,
)
from gradsmith.gpu.executors import ALIGNMENT, KernelCall, Launcher, Pointer
from gradsmith.gpu.geometry import (
    IterationSpace,
    Layout,
    Operand,
    RowGroups,
    View,
    infer_compute_dtype,
)
from gradsmith.gpu.plan import SumMode, select_types
from gradsmith.gpu.program import (
    BaseProgram,
    PlanCache,
    get_executor_override,
    make_cache_key,
)
from gradsmith.gpu.tiling import divide_rounding_up, select_loop_tiling


class Role(enum.Enum):
    """How an operand of the step relates to the steps. See `codegen.kernel.loop_ir`."""

    INVARIANT = enum.auto()
    SEQUENCE = enum.auto()
    STATE = enum.auto()
    HISTORY = enum.auto()


class LoopOutput(NamedTuple):
    #: The shape to which the values of a step are written or summed.
    shape: Sequence[int]
    is_enabled: bool
    #: A final state or a sum is viewed as `shape`. So is each step of a sequence.
    result_shape: Sequence[int]
    step_dim: int = 0
    start: int = 0
    #: The elements of a sequence that no step writes. None means zeros.
    base: Tensor | None = None


class _Buffer(NamedTuple):
    """Memory that the kernel writes in place of an output, which is its sum over `dims`."""

    operand: int
    shape: list[int]
    dims: list[int]


def get_first_step(sequence: Any, dim: int, start: int, count: int) -> Tensor:
    """Return `sequence.select(dim, start)`, if `count` steps from `start` exist."""
    check_precondition(-sequence.ndim <= dim < sequence.ndim)
    check_precondition(count > 0 and 0 <= start <= sequence.shape[dim] - count)
    if not isinstance(sequence, Tensor):  # No requested gradient reads it.
        zero = torch.zeros((), dtype=sequence.dtype, device=sequence.device)
        sequence = zero.expand(sequence.shape)
    first_step: Tensor = sequence.select(dim, start)
    return first_step


class LoopProgram(BaseProgram):
    """A kernel that runs all steps of a loop.

    Args:
        inputs: The role and flags of each input of the step, then of its replay.
        outputs: The role and flags of each output of the step.
        replay_input_count: The number of `inputs` that belong to the replay.
        has_reductions: Whether a program must own whole rows.
        declines_on_nan: Whether a NaN may come from the zeros of an absent state.
    """

    def __init__(
        self,
        kernel: Any,
        layout: Layout,
        inputs: Sequence[tuple[Role, Operand]],
        outputs: Sequence[tuple[Role, Operand]],
        replay_input_count: int = 0,
        has_reductions: bool = False,
        declines_on_nan: bool = False,
    ) -> None:
        super().__init__(kernel, layout)
        self.kernel, self.inputs, self.outputs = kernel, inputs, outputs
        self.has_reductions, self.declines_on_nan = has_reductions, declines_on_nan
        self.step_input_count = len(inputs) - replay_input_count
        self._plans = PlanCache[tuple[Launcher, list[_Buffer]]]()

    def launch(
        self,
        count: int,
        inputs: Sequence[Any],
        scalars: Sequence[float],
        outputs: Sequence[tuple[Any, ...]],
        row_widths: Sequence[int] = (),
        compute_dtypes: Sequence[torch.dtype] = (),
        shape_conditions: Sequence[bool] = (),
    ) -> list[Tensor | None]:
        """Run `count` steps, and return a tensor of the compute dtype for each output.

        A sequence in `inputs` is (its first step, the tensor, the dimension of the
        steps). The preconditions are those of `Program.launch`.
        """
        check_precondition(self.is_enabled and count > 0 and all(shape_conditions))
        # In `operands`, dimension 0 of each tensor is that of the steps.
        operands = [_add_step_dim(value, count) for value in inputs]
        flags = [flags for _, flags in self.inputs]
        dtype = infer_compute_dtype(zip(operands, flags, strict=True), compute_dtypes)
        device = next(tensor.device for tensor in operands if tensor is not None)
        checks_nan = self.declines_on_nan and any(
            role is Role.STATE and tensor is None
            for (role, _), tensor in zip(
                self.inputs, operands[: self.step_input_count], strict=False
            )
        )
        if checks_nan and device.type == "cuda":  # The check synchronizes.
            check_precondition(not torch.cuda.is_current_stream_capturing())
        results = []
        for (role, _), output in zip(self.outputs, outputs, strict=True):
            request, result, steps = LoopOutput(*output), None, None
            if request.is_enabled:
                result = torch.empty(request.result_shape, dtype=dtype, device=device)
                steps = _prepare_output(result, role, request, count)
            results.append(result)
            operands.append(steps)
        self._allocate_histories(operands, count, dtype, device)
        key = (
            make_cache_key(operands),
            repr((count, scalars, row_widths)),
            get_executor_override(),
        )
        if (plan := self._plans.get(key)) is None:
            plan = self._build_plan(count, operands, scalars, row_widths)
            self._plans.insert(key, plan)
        launch, buffers = plan
        tensors = list(operands)
        for buffer in buffers:
            tensors[buffer.operand] = torch.empty(
                buffer.shape, dtype=dtype, device=device
            )
        launch(tensors)
        for index, _, dims in buffers:
            operands[index].copy_(tensors[index].sum(dims).view(operands[index].shape))
        if checks_nan:
            sums = [result.sum() for result in results if result is not None]
            check_precondition(not (sums and torch.stack(sums).isnan().any()))
        kernel_counters.launches += 1
        return results

    def _allocate_histories(
        self, operands: list[Any], count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        shapes = [tensor.shape[1:] for tensor in operands if tensor is not None]
        for index, (role, flags) in enumerate(self.inputs):
            if role is Role.HISTORY:
                *sizes, width = torch.broadcast_shapes((1,), *shapes)
                shape = count, *sizes, 1 if Operand.PER_ROW in flags else width
                operands[index] = torch.empty(shape, dtype=dtype, device=device)

    def _build_plan(
        self,
        count: int,
        operands: Sequence[Any],
        scalars: Sequence[float],
        row_widths: Sequence[int],
    ) -> tuple[Launcher, list[_Buffer]]:
        declarations = [*self.inputs, *self.outputs]
        first_steps = [
            (None if tensor is None else tensor[0], flags)
            for tensor, (_, flags) in zip(operands, declarations, strict=True)
        ]
        space = IterationSpace(self.layout, first_steps, [], row_widths, [])
        views, outputs = space.inputs, range(len(self.inputs), len(operands))
        is_broadcast = [view is not None and view.is_broadcast for view in views]
        is_gradient = [Operand.GRADIENT in flags for _, flags in declarations]
        check_precondition(all(is_gradient[i] for i in outputs if is_broadcast[i]))
        # A sum across rows would count a broadcast gradient more than once.
        if any(is_broadcast[i] for i in outputs):
            check_precondition(
                not any(
                    is_broadcast[i] and is_gradient[i]
                    for i in range(self.step_input_count)
                )
            )
        # Only sequences are large enough for sums within a tile to matter.
        summed_dims = {
            index: view.repeated_dims if (view := views[index]) else set()
            for index in outputs
            if declarations[index][0] is Role.SEQUENCE and is_gradient[index]
        }
        groups = RowGroups(space.leading_sizes, summed_dims.values())
        if groups.row_count == 1:
            summed_dims = {index: set() for index in summed_dims}
            groups = RowGroups(space.leading_sizes, [])
        tiling = select_loop_tiling(space.width, self.has_reductions)
        if tiling is None:
            raise KernelPreconditionError
        split_count = divide_rounding_up(groups.row_count, tiling.row_count)
        buffers: list[_Buffer] = []
        pointers: list[Pointer | None] = []
        strides: list[tuple[int, ...] | None] = []
        step_extent = 0
        for index, (tensor, view) in enumerate(zip(operands, views, strict=True)):
            if view is None:
                pointers.append(None)
                strides.append(None)
                continue
            if index in outputs and view.is_broadcast:
                dims, sizes = list(range(len(space.leading_sizes))), space.leading_sizes
                if summed_dims.get(index):
                    dims = groups.outer_dims
                    sizes = [*(sizes[dim] for dim in dims), split_count]
                buffers.append(_describe_buffer(index, view, len(tensor), dims, sizes))
                tensor = torch.empty(
                    buffers[-1].shape, dtype=space.dtype, device="meta"
                )
                view = replace(
                    view, column_stride=1, row_strides=list(tensor.stride()[1:-1])
                )
            is_aligned = tensor.data_ptr() % ALIGNMENT == 0
            is_output = index in outputs
            pointers.append(Pointer(index, view.dtype, is_aligned, is_output))
            step_extent = max(step_extent, len(tensor) * tensor.stride(0))
            row_strides = None if summed_dims.get(index) else groups.order_strides(view)
            strides.append(row_strides and (*row_strides, tensor.stride(0)))
        # The kernel takes the inputs of the replay last.
        order = [
            *range(self.step_input_count),
            *outputs,
            *range(self.step_input_count, len(self.inputs)),
        ]
        partition_count = groups.group_count * split_count
        fixed_arguments = [
            *(strides[index] for index in order),
            *map(float, scalars),
            groups.ordered_sizes,
            groups.row_count,
            split_count,
            partition_count,
            count,
            space.width,
            *(
                int(SumMode.ROWS if dims else SumMode.NONE)
                for dims in summed_dims.values()
            ),
            tiling.row_count,
            tiling.column_count,
            *select_types(space, step_extent),
        ]
        call = KernelCall(
            self.kernel,
            [pointers[index] for index in order],
            fixed_arguments,
            space.dtype,
            partition_count * divide_rounding_up(space.width, tiling.column_count),
            tiling.thread_count,
        )
        with self.prepare_executor(operands, scalars) as executor:
            return executor.create_launcher(call), buffers


def _add_step_dim(value: Any, count: int) -> Any:
    """Return an input with a leading dimension of steps, or None if it is absent."""
    if not isinstance(value, tuple):
        return value[None] if isinstance(value, Tensor) else None
    first_step, sequence, dim = value
    step_stride: Any = 0
    if isinstance(sequence, Tensor):
        # `reshape` may have copied the first step.
        check_precondition(internals.tensors.is_alias_of(first_step, sequence))
        step_stride = sequence.stride(dim)
    return first_step.as_strided(
        (count, *first_step.shape), (step_stride, *first_step.stride())
    )


def _prepare_output(
    result: Tensor, role: Role, request: LoopOutput, count: int
) -> Tensor:
    """Fill the part of `result` that no step writes, and return a view of the rest."""
    if role is not Role.SEQUENCE:
        check_precondition(result.numel() == math.prod(request.shape))
        return result.view(1, *request.shape)
    dim, base = request.step_dim, request.base
    step_size = get_first_step(result, dim, request.start, count).numel()
    check_precondition(step_size == math.prod(request.shape))
    check_precondition(
        base is None or (base.dtype, base.device) == (result.dtype, result.device)
    )
    if result.shape[dim] > count:
        result.zero_() if base is None else result.copy_(base)
    steps = result.narrow(dim, request.start, count).movedim(dim, 0)
    return steps.view(count, *request.shape)


def _describe_buffer(
    operand: int, view: View, step_count: int, dims: Sequence[int], sizes: Sequence[int]
) -> _Buffer:
    """`sizes` are those of the leading dimensions `dims`, and then that of any splits."""
    summed_dims = [
        index + 1
        for index in range(len(sizes))
        if index >= len(dims) or dims[index] in view.repeated_dims
    ]
    if view.column_stride == 0:
        summed_dims.append(-1)
    return _Buffer(operand, [step_count, *sizes, view.width], summed_dims)
