"""Everything that a launch does, resolved once for its shapes, strides and dtypes."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsmith.gpu.counters import check_precondition, kernel_counters
from gradsmith.gpu.executors import (
    ALIGNMENT,
    Executor,
    KernelCall,
    Launcher,
    Pointer,
)
from gradsmith.gpu.geometry import IterationSpace, Operand, RowGroups, View
from gradsmith.gpu.tiling import (
    Tiling,
    divide_rounding_up,
    select_elementwise_tiling,
    select_row_tiling,
    select_wide_tiling,
)

#: Offsets below this limit use 32-bit arithmetic. The margin covers masked lanes.
_MAX_INT32_OFFSET = 2**30
_PARTIALS_TILE = Tiling(128, 32, 256, 1)


class SumMode(enum.IntEnum):
    """What a kernel writes for a gradient. language/tiles.py has the same values."""

    #: The gradient itself.
    NONE = 0
    #: One row of partial sums for each program.
    ROWS = 1
    #: One partial sum for each row and block of columns.
    COLUMNS = 2


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class FinalSum(NamedTuple):
    """Sums the tensor `source` over `dims` into the tensor `destination`."""

    source: int
    dims: list[int]
    destination: int


@dataclass(frozen=True, slots=True)
class Plan:
    """Its tensors are numbered: first `allocations`, then the inputs."""

    device: torch.device
    allocations: Sequence[Allocation]
    calls: Sequence[KernelCall]
    #: One for each of `calls`.
    launchers: Sequence[Launcher]
    final_sums: Sequence[FinalSum]
    #: The allocation of each result, or None if it is not requested.
    result_slots: Sequence[int | None]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        device = self.device
        tensors = [
            torch.empty(shape, dtype=dtype, device=device)
            for shape, dtype in self.allocations
        ]
        tensors += inputs
        for launch in self.launchers:
            launch(tensors)
        kernel_counters.launches += len(self.launchers)
        for source, dims, destination in self.final_sums:
            tensors[destination].view(-1).copy_(tensors[source].sum(dims).view(-1))
        return [None if slot is None else tensors[slot] for slot in self.result_slots]


@dataclass(frozen=True)
class KernelSet:
    """The generated functions of one fused region."""

    #: It holds a tile in registers. With reductions, that tile covers whole rows.
    kernel: Any
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    #: It loops over the columns. Only a region with reductions has one.
    wide_kernel: Any = None
    #: Takes the operands' widths and the scalars, and returns the bounds of the slices.
    compute_bounds: Callable[..., Sequence[Any]] | None = None
    #: The indices of the scalars that the kernels take. None means all.
    scalars: Sequence[int] | None = None


def select_types(space: IterationSpace, step_extent: int = 0) -> tuple[Any, Any]:
    """Return the Triton types of the arithmetic and of the offsets.

    `step_extent` is the largest offset that the steps of a loop add.
    """
    import triton.language as tl

    sizes = space.leading_sizes
    extents = [
        math.prod(sizes) * space.width,
        *(
            view.width * view.column_stride
            + sum(map(math.prod, zip(sizes, view.row_strides, strict=True)))
            for view in space.views
        ),
    ]
    return (
        tl.float64 if space.dtype == torch.float64 else tl.float32,
        tl.int32 if max(extents) + step_extent < _MAX_INT32_OFFSET else tl.int64,
    )


class PlanBuilder:
    """Divides each group of rows among its programs.

    Each program writes its partial sums across rows, and a second stage adds those in a
    fixed order, so results repeat exactly.
    """

    def __init__(
        self, kernels: KernelSet, space: IterationSpace, executor: Executor
    ) -> None:
        self.kernels, self.space, self.executor = kernels, space, executor
        self.allocations: list[Allocation] = []
        self.final_sums: list[FinalSum] = []
        #: The (partial sums, output, width) of each sum that `sum_partials` completes.
        self.partial_sums: list[tuple[Pointer, Pointer, int]] = []
        repeated_dims = [view.repeated_dims for view in space.outputs if view]
        self.sums_rows = any(repeated_dims)
        self.groups = RowGroups(space.leading_sizes, repeated_dims)

    def build_plan(self, inputs: Sequence[Any], scalars: Sequence[float]) -> Plan:
        kernels, space = self.kernels, self.space
        bounds = self._compute_bounds(scalars)
        width = max([space.width, *bounds])
        kernel = self._select_kernel(width)
        result_slots = [
            self._allocate(view.shape, view.dtype).slot if view else None
            for view in space.outputs
        ]
        outputs = list(map(self._plan_output, space.outputs, result_slots))
        pointers = [
            (
                Pointer(slot, view.dtype, tensor.data_ptr() % ALIGNMENT == 0)
                if view
                else None
            )
            for slot, (view, tensor) in enumerate(
                zip(space.inputs, inputs, strict=True), len(self.allocations)
            )
        ]
        if kernels.scalars is not None:
            scalars = [scalars[index] for index in kernels.scalars]
        sum_modes = [
            mode.value
            for (_, _, mode), flags in zip(outputs, kernels.outputs, strict=True)
            if Operand.GRADIENT in flags
        ]
        fixed_arguments = [
            *map(self.groups.order_strides, space.inputs),
            *(strides for _, strides, _ in outputs),
            *map(float, scalars),
            *bounds,
            self.groups.ordered_sizes,
            self.groups.row_count,
            self.split_count,
            width,
            *sum_modes,
            self.tiling.row_count,
            self.tiling.column_count,
            *select_types(space),
        ]
        call = KernelCall(
            kernel,
            [*pointers, *(pointer for pointer, _, _ in outputs)],
            fixed_arguments,
            space.dtype,
            self.groups.group_count * self.split_count * self.block_count,
            self.tiling.thread_count,
        )
        calls = [call, *self._plan_second_stage()]
        return Plan(
            next(tensor.device for tensor in inputs if isinstance(tensor, Tensor)),
            self.allocations,
            calls,
            list(map(self.executor.create_launcher, calls)),
            self.final_sums,
            [None if i is None else result_slots[i] for i in space.output_sources],
        )

    def _compute_bounds(self, scalars: Sequence[float]) -> list[int]:
        if self.kernels.compute_bounds is None:
            return []
        views = [*self.space.inputs, *self.space.outputs]
        bounds = self.kernels.compute_bounds(*(v and v.width for v in views), *scalars)
        return [int(bound or 0) for bound in bounds]

    def _select_kernel(self, width: int) -> Any:
        """Set the tiling and the numbers of programs, and return the kernel for them."""
        kernels, space = self.kernels, self.space
        kernel, word_count = kernels.kernel, space.dtype.itemsize // 4
        if kernels.wide_kernel is None:
            self.tiling = select_elementwise_tiling(width, self.sums_rows)
            # A slice reads other columns of its row, which are cached within a program.
            if kernels.compute_bounds and not self.sums_rows:
                self.tiling = (
                    select_row_tiling(width, len(space.views), word_count)
                    or self.tiling
                )
            self.block_count = divide_rounding_up(width, self.tiling.column_count)
        else:
            accumulators = [v for v in space.outputs if v and v.repeated_dims]
            views = [*space.inputs, *accumulators]
            tile_count = max(sum(v is not None and v.width > 1 for v in views), 1)
            tiling = select_row_tiling(width, tile_count, word_count)
            if tiling is None or self.executor.forces_wide_kernels:
                kernel = kernels.wide_kernel
                tiling = select_wide_tiling(width, word_count)
            self.tiling, self.block_count = tiling, 1
        self.split_count = divide_rounding_up(
            self.groups.row_count, self.tiling.row_count
        )
        if self.sums_rows:
            capacity = (
                self.executor.processor_count * self.tiling.programs_per_processor
            )
            max_split_count = capacity // (self.groups.group_count * self.block_count)
            self.split_count = min(self.split_count, max(max_split_count, 1))
        check_precondition(
            self.groups.group_count * self.split_count * self.block_count < 2**31
        )
        return kernel

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Pointer:
        self.allocations.append(Allocation(tuple(shape), dtype))
        return Pointer(len(self.allocations) - 1, dtype, is_output=True)

    def _plan_output(
        self, view: View | None, slot: int | None
    ) -> tuple[Pointer | None, tuple[int, ...] | None, SumMode]:
        """Return the pointer, the strides and the mode with which an output is written."""
        if view is None or slot is None:
            return None, None, SumMode.NONE
        output = Pointer(slot, view.dtype, is_output=True)
        sizes = self.space.leading_sizes
        if not view.is_broadcast:
            return output, self.groups.order_strides(view), SumMode.NONE
        if not view.repeated_dims:
            block_count = divide_rounding_up(view.width, self.tiling.column_count)
            if block_count > 1:
                output = self._allocate([*sizes, block_count], self.space.dtype)
                self.final_sums.append(FinalSum(output.slot, [-1], slot))
            row_strides = [
                view.row_strides[d] * block_count for d in self.groups.dim_order
            ]
            return output, (1, *(row_strides or [0])), SumMode.COLUMNS
        dims = [
            i for i, d in enumerate(self.groups.outer_dims) if d in view.repeated_dims
        ]
        if view.column_stride == 0:
            dims.append(-1)
        shape = [
            *(sizes[d] for d in self.groups.outer_dims),
            self.split_count,
            view.width,
        ]
        partials = self._allocate(shape, self.space.dtype)
        if dims:
            self.final_sums.append(FinalSum(partials.slot, [*dims, -2], slot))
        else:
            self.partial_sums.append((partials, output, view.width))
        return partials, None, SumMode.ROWS

    def _plan_second_stage(self) -> list[KernelCall]:
        """Return the launches that add partial sums: two outputs of one width in each."""
        from gradsmith.gpu.language.tiles import sum_partials

        calls = []
        pending = sorted(self.partial_sums, key=lambda entry: entry[2])
        while pending:
            partials, output, width = pending.pop()
            has_second = pending and pending[-1][2] == width
            second_pointers = pending.pop()[:2] if has_second else (None, None)
            tile = _PARTIALS_TILE if self.split_count > 8 else Tiling(8, 256, 128, 1)
            calls.append(
                KernelCall(
                    sum_partials,
                    [partials, output, *second_pointers],
                    [self.split_count, width, tile.row_count, tile.column_count],
                    self.space.dtype,
                    self.groups.group_count
                    * divide_rounding_up(width, tile.column_count),
                    tile.thread_count,
                )
            )
        return calls
