"""Validates a launch and describes its tensors as rows. Mirrors fusion/plan.h."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsmith.gpu.counters import check_precondition
from gradsmith.makers.runtime import wide_dtype

_INTEGRAL_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64)


class Layout(enum.Enum):
    #: Rows may be coalesced.
    ELEMENTWISE = enum.auto()
    #: All rows have one width, to which a single column broadcasts.
    ROWS = enum.auto()
    #: Operands may have different widths.
    SLICES = enum.auto()


class Operand(enum.Flag):
    """What a kernel requires of an input or an output."""

    FLOATS = 0
    #: The input must be boolean.
    MASK = enum.auto()
    #: The input may also be integral or boolean.
    ANY_NUMBERS = enum.auto()
    #: The operand has one value per row.
    PER_ROW = enum.auto()
    #: An input depends on an output gradient; an output is summed to its shape.
    GRADIENT = enum.auto()


class OutputRequest(NamedTuple):
    shape: Sequence[int]
    #: float16 or bfloat16. Any other value selects the compute dtype.
    dtype: torch.dtype
    is_enabled: bool
    #: The index of an earlier output with the same values.
    duplicate_of: int | None = None


@dataclass
class View:
    """A tensor in the iteration space of a launch. A broadcast dimension has stride 0."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    width: int
    column_stride: int
    row_strides: list[int]
    is_broadcast: bool

    @property
    def repeated_dims(self) -> set[int]:
        return {dim for dim, stride in enumerate(self.row_strides) if stride == 0}


class IterationSpace:
    """The rows of a launch. Its constructor raises KernelPreconditionError."""

    def __init__(
        self,
        layout: Layout,
        inputs: Sequence[tuple[Any, Operand]],
        outputs: Sequence[tuple[OutputRequest, Operand]],
        row_widths: Sequence[int],
        compute_dtypes: Sequence[torch.dtype],
    ) -> None:
        self.layout = layout
        present_inputs = [pair for pair in inputs if isinstance(pair[0], Tensor)]
        self.dtype = infer_compute_dtype(inputs, compute_dtypes)
        self.leading_sizes: list[int] = []
        self.width = 1
        for tensor, _ in present_inputs:
            self._extend_to(tensor.shape)
        for request, _ in outputs:
            if request.is_enabled:
                self._extend_to(request.shape)
        check_precondition(all(w < 0 or w == self.width for w in row_widths))
        #: None for an input that no enabled output uses.
        self.inputs = [
            self._make_view(tensor, flags) if isinstance(tensor, Tensor) else None
            for tensor, flags in inputs
        ]
        #: None for a disabled output, and for one that shares an earlier one's tensor.
        self.outputs: list[View | None] = []
        #: For each output, the index of the output whose tensor it receives.
        self.output_sources: list[int | None] = []
        for request, flags in outputs:
            self._add_output(request, flags)
        # A sum across rows would count a broadcast gradient more than once.
        if any(view and view.is_broadcast for view in self.outputs):
            for view, (_, flags) in zip(self.inputs, inputs, strict=True):
                is_gradient = Operand.GRADIENT in flags
                check_precondition(not (view and view.is_broadcast and is_gradient))
        self.leading_sizes = [size for size in self.leading_sizes if size > 1]
        if layout is Layout.ELEMENTWISE:
            self._coalesce_into_width()
        self._coalesce_leading_dims()

    @property
    def views(self) -> list[View]:
        return [view for view in (*self.inputs, *self.outputs) if view]

    def _extend_to(self, shape: Sequence[int]) -> None:
        """Extend the iteration space so that `shape` broadcasts to it."""
        if not shape:
            return
        check_precondition(math.prod(shape) > 0)
        self.width = max(self.width, shape[-1])
        sizes = self.leading_sizes
        sizes[:0] = [1] * (len(shape) - 1 - len(sizes))
        for dim, size in enumerate(shape[:-1], len(sizes) - len(shape) + 1):
            check_precondition(size == 1 or sizes[dim] in (1, size))
            sizes[dim] = max(sizes[dim], size)

    def _make_view(self, tensor: Tensor, flags: Operand) -> View:
        padding_count = len(self.leading_sizes) + 1 - tensor.ndim
        *sizes, tensor_width = *[1] * padding_count, *tensor.shape
        *strides, column_stride = *[0] * padding_count, *tensor.stride()
        if Operand.PER_ROW in flags:
            width = 1
        else:
            width = tensor_width if self.layout is Layout.SLICES else self.width
        check_precondition(tensor_width in (width, 1))
        dims = [dim for dim, size in enumerate(self.leading_sizes) if size > 1]
        return View(
            tuple(tensor.shape),
            tensor.dtype,
            width,
            int(width == 1) if tensor_width == 1 else column_stride,
            [strides[dim] if sizes[dim] > 1 else 0 for dim in dims],
            tensor_width != width or any(sizes[dim] == 1 for dim in dims),
        )

    def _add_output(self, request: OutputRequest, flags: Operand) -> None:
        view, source = None, None
        if request.is_enabled:
            is_widened = wide_dtype(request.dtype) == self.dtype
            dtype = request.dtype if is_widened else self.dtype
            tensor = torch.empty(request.shape, dtype=dtype, device="meta")
            view, source = self._make_view(tensor, flags), len(self.outputs)
            check_precondition(not view.is_broadcast or Operand.GRADIENT in flags)
            index = request.duplicate_of
            if index is not None and self.outputs[index] == view:
                view, source = None, index
        self.outputs.append(view)
        self.output_sources.append(source)

    def _coalesce_into_width(self) -> None:
        """Merge the last leading dimension into the width while no operand has a gap."""
        while self.leading_sizes and all(
            view.row_strides[-1] == view.column_stride * self.width
            for view in self.views
        ):
            self.width *= self.leading_sizes.pop()
            for view in self.views:
                view.width = self.width
                view.row_strides.pop()

    def _coalesce_leading_dims(self) -> None:
        sizes = self.leading_sizes
        for dim in reversed(range(len(sizes) - 1)):
            all_strides = [view.row_strides for view in self.views]
            if all(s[dim] == s[dim + 1] * sizes[dim + 1] for s in all_strides):
                sizes[dim : dim + 2] = [sizes[dim] * sizes[dim + 1]]
                for strides in all_strides:
                    del strides[dim]


class RowGroups:
    """Divides rows into groups, whose rows add to the same row of every summed output.

    `repeated_dims` has the leading dimensions across which each output is summed.
    """

    def __init__(self, sizes: Sequence[int], repeated_dims: Iterable[set[int]]) -> None:
        inner_dims = set(range(len(sizes))).intersection(*filter(None, repeated_dims))
        self.outer_dims = [dim for dim in range(len(sizes)) if dim not in inner_dims]
        #: The leading dimensions, from the fastest varying to the slowest.
        self.dim_order = [*self.outer_dims, *sorted(inner_dims)][::-1]
        self.ordered_sizes = tuple(sizes[dim] for dim in self.dim_order) or (1,)
        #: The number of rows in each group.
        self.row_count = math.prod(sizes[dim] for dim in inner_dims)
        self.group_count = math.prod(sizes) // self.row_count

    def order_strides(self, view: View | None) -> tuple[int, ...] | None:
        """Return the column stride of `view`, followed by its strides in `dim_order`."""
        if view is None:
            return None
        row_strides = [view.row_strides[dim] for dim in self.dim_order]
        return view.column_stride, *(row_strides or [0])


def infer_compute_dtype(
    inputs: Iterable[tuple[Any, Operand]], expected_dtypes: Iterable[torch.dtype]
) -> torch.dtype:
    """Return the one dtype that the floating-point `inputs` and `expected_dtypes` imply."""
    dtypes = set(expected_dtypes)
    for tensor, flags in inputs:
        if not isinstance(tensor, Tensor):
            continue
        if Operand.MASK in flags:
            check_precondition(tensor.dtype == torch.bool)
        elif tensor.dtype in _INTEGRAL_DTYPES:
            check_precondition(Operand.ANY_NUMBERS in flags)
        else:
            dtypes.add(wide_dtype(tensor.dtype))
    check_precondition(dtypes in ({torch.float32}, {torch.float64}))
    return dtypes.pop()
