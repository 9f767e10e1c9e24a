"""The metadata of a tensor: shape, strides, dtype, device and storage offset."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from gradsmith import internals

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
FULL_PRECISION_DTYPES = (torch.float32, torch.float64)


class Layout(NamedTuple):
    """The metadata of a strided tensor. A dynamic size is a `SymInt`."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0

    @staticmethod
    def from_tensor(tensor: torch.Tensor) -> Layout:
        offset: Any = tensor.storage_offset()
        return Layout(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, offset
        )

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def contiguous(self) -> Layout:
        """Return the row-major layout of the same shape, with offset 0."""
        return Layout(
            self.shape, compute_dense_strides(self.shape), self.dtype, self.device
        )

    def is_expanded(self) -> bool:
        """Return whether some stride is statically 0."""
        return any(type(stride) is int and stride == 0 for stride in self.stride)

    def is_row_major(self) -> bool:
        return self.has_same_strides(self.contiguous())

    def get_dim_order(self) -> list[int]:
        """Return the dimensions from outermost to innermost, by decreasing stride."""
        dims = range(len(self.shape))
        if self.is_row_major():
            return list(dims)
        return sorted(
            dims,
            key=lambda dim: -internals.fake_tensors.get_size_hint(self.stride[dim]),
        )

    def get_storage_size(self) -> int:
        """Return the number of storage elements that the layout needs, including `offset`."""
        dims = zip(self.shape, self.stride, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in dims)

    def has_internal_overlap(self) -> bool:
        """Return whether two elements may have the same address."""
        max_offset = 0
        for stride, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size > 1 and stride <= max_offset:
                return 0 not in self.shape
            max_offset += stride * (size - 1)
        return False

    def has_same_strides(self, other: Layout) -> bool:
        """Return whether the strides equal those of `other` in dimensions of size > 1."""
        return all(
            own_stride == other_stride or size <= 1
            for size, own_stride, other_stride in zip(
                self.shape, self.stride, other.stride, strict=True
            )
        )


def compute_dense_strides(
    shape: Sequence[int], innermost_first: Iterable[int] | None = None
) -> tuple[int, ...]:
    """Return dense strides for `shape`: row-major unless `innermost_first` is given."""
    strides, stride = [1] * len(shape), 1
    for dim in innermost_first or reversed(range(len(shape))):
        strides[dim] = stride
        size = shape[dim]
        stride = stride * ((size or 1) if type(size) is int else size)
    return tuple(strides)


def invert_permutation(order: Sequence[int]) -> list[int]:
    """Return the inverse of the permutation `order`."""
    return sorted(range(len(order)), key=order.__getitem__)
