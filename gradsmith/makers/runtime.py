"""The built-in functions of the formula language. runtime.h is the C++ counterpart.

Generated packages call these as `rt.NAME`, so their names and parameters are stable.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradsmith.errors import UnsupportedError
from gradsmith.internals.version import torch_at_least as torch_at_least
from gradsmith.makers.checks import format_value as format_value
from gradsmith.makers.checks import get_truth_value as get_truth_value
from gradsmith.makers.loops import accumulate_in_place as accumulate_in_place
from gradsmith.makers.loops import make_step_regions as make_step_regions
from gradsmith.makers.loops import read_regions as read_regions
from gradsmith.makers.loops import sum_regions as sum_regions
from gradsmith.makers.loops import unbind as unbind
from gradsmith.makers.loops import write_regions as write_regions

aten: Any = torch.ops.aten

#: For `isinstance`, where `list | tuple` would construct a union on every call.
SEQUENCE_TYPES = (list, tuple)
#: Decorates a function without parameters, so that only its first call evaluates it.
once = functools.cache
_HALF_DTYPES = frozenset((torch.float16, torch.bfloat16))
_MAX_EXPONENT = math.log(sys.float_info.max)


@dataclasses.dataclass(slots=True)
class TensorMeta:
    """The metadata of a tensor, saved instead of it if the rule reads no values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def create(tensor: Tensor) -> TensorMeta:
        offset: Any = tensor.storage_offset()
        return TensorMeta(
            tensor.shape, tensor.dtype, tensor.device, tensor.stride(), offset
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def storage_offset(self) -> int:
        return self.offset


def fit(grad: Tensor, like: Any) -> Tensor:
    """Convert `grad` to the shape, dtype and device of the primal `like`."""
    dtype = like.dtype
    if grad.dtype is dtype and grad.device == like.device:
        return sum_to(grad, like.shape)
    if grad.dtype.is_complex and not dtype.is_complex:
        grad = aten.select.int(aten.view_as_real.default(grad), -1, 0)
    grad = sum_to(grad, like.shape)
    if grad.dtype != dtype or grad.device != like.device:
        grad = aten._to_copy.default(grad, dtype=dtype, device=like.device)
    return grad


def sum_to(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """Convert `grad` to `shape`: sum the broadcast dimensions, expand the reduced ones."""
    grad_shape, shape = grad.shape, tuple(shape)
    extra_rank = len(grad_shape) - len(shape)
    # Ranks are compared first, because comparing symbolic sizes adds guards.
    if not extra_rank and grad_shape == shape:
        return grad
    leading_dims = [*range(extra_rank)]
    broadcast_dims = [
        dim
        for dim in range(len(leading_dims), len(grad_shape))
        if shape[dim - extra_rank] == 1 and grad_shape[dim] != 1
    ]
    if broadcast_dims:
        grad = grad.sum(leading_dims + broadcast_dims, True)
        if leading_dims:
            grad = aten.squeeze.dims(grad, leading_dims)
    elif leading_dims:
        grad = grad.sum(leading_dims)
    return grad if extra_rank >= 0 and grad.shape == shape else grad.expand(shape)


def unsupported(why: str) -> NoReturn:
    """Raise UnsupportedError with the message `why`."""
    raise UnsupportedError(why)


def conj(value: Any) -> Any:
    """Return the complex conjugate of a tensor or number, or a real `value` unchanged."""
    if isinstance(value, Tensor):
        return aten._conj_physical.default(value) if value.dtype.is_complex else value
    return value.conjugate() if isinstance(value, complex) else value


def cast(tensor: Tensor, dtype: torch.dtype) -> Any:
    return (
        tensor if tensor.dtype == dtype else aten._to_copy.default(tensor, dtype=dtype)
    )


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the computation dtype: float32 for float16 and bfloat16, else `dtype`."""
    return torch.float32 if dtype in _HALF_DTYPES else dtype


def widen(value: Any) -> Any:
    """Cast a tensor, a TensorMeta or a list of them from half precision to float32."""
    if type(value) is not Tensor and isinstance(value, SEQUENCE_TYPES):
        return [widen(element) for element in value]
    if value is None or value.dtype not in _HALF_DTYPES:
        return value
    if isinstance(value, TensorMeta):
        return dataclasses.replace(value, dtype=torch.float32)
    return aten._to_copy.default(value, dtype=torch.float32)


def narrow(value: Any, *sources: Any) -> Any:
    """Cast a widened result to the dtype that the tensors and dtypes `sources` promote to."""
    if isinstance(value, SEQUENCE_TYPES):
        return [narrow(element, *sources) for element in value]
    if value is None or value.dtype is not torch.float32:
        return value
    first = sources[0] if sources else None
    if type(first) is Tensor and first.dtype is torch.float32 and first.ndim:
        return value
    if (dtype := result_dtype(*sources)) not in _HALF_DTYPES:
        return value
    return aten._to_copy.default(value, dtype=dtype)


def result_dtype(*sources: Any) -> torch.dtype:
    """Return the floating dtype that `sources` promote to, or float32 if they have none."""
    # As in PyTorch's type promotion, 0-d tensors count only if there are no others.
    dimensioned_dtypes: set[torch.dtype] = set()
    zero_dim_dtypes: set[torch.dtype] = set()
    for source in sources:
        for operand in source if isinstance(source, SEQUENCE_TYPES) else (source,):
            dtype = getattr(operand, "dtype", operand)
            if dtype is not None and dtype.is_floating_point:
                is_dimensioned = operand is dtype or operand.ndim > 0
                (dimensioned_dtypes if is_dimensioned else zero_dim_dtypes).add(dtype)
    dtypes = dimensioned_dtypes or zero_dim_dtypes
    if len(dtypes) == 1:
        return dtypes.pop()
    return torch.float64 if torch.float64 in dtypes else torch.float32


def to_tensor(number: Any, *sources: Any) -> Tensor:
    """Return a 0-d tensor in the floating compute dtype of the tensors and dtypes `sources`."""
    operands = [
        operand
        for source in sources
        for operand in (source if isinstance(source, SEQUENCE_TYPES) else (source,))
        if operand is not None
    ]
    dtypes = (getattr(operand, "dtype", operand) for operand in operands)
    floats = [wide_dtype(dtype) for dtype in dtypes if dtype.is_floating_point]
    dtype = functools.reduce(torch.promote_types, floats) if floats else None
    devices = [operand.device for operand in operands if hasattr(operand, "device")]
    device = max(devices, key=lambda device: device.type != "cpu", default=None)
    return torch.full((), number, dtype=dtype, device=device)


def shield(tensor: Tensor, taken: Tensor) -> Any:
    """Return the values of `tensor`, with its gradient masked where `taken` is false."""
    return aten.where.self(taken, tensor, aten.detach.default(tensor))


def accumulate(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Add two gradients, of which None represents zero."""
    return second if first is None else first if second is None else first + second


def add_all(tensors: Sequence[Tensor | None]) -> Tensor | None:
    """Add `tensors` as Python's `sum` does, whose initial 0 promotes a bool to int64."""
    if tensors and (first := tensors[0]) is not None and first.dtype is torch.bool:
        tensors = [first.long(), *tensors[1:]]
    return functools.reduce(accumulate, tensors, None)


def scatter(
    grads: Sequence[Tensor | None], positions: Sequence[int], length: int
) -> list[Tensor | None]:
    """Return the gradient of a list, from the `grads` of its elements at `positions`."""
    list_grad: list[Tensor | None] = [None] * length
    for grad, index in zip(grads, positions, strict=False):
        if grad is not None:
            list_grad[index] = accumulate(list_grad[index], grad)
    return list_grad


def exactly[T](values: Sequence[T], count: int) -> Sequence[T]:
    """Return `values`, or raise UnsupportedError if its length is not `count`."""
    if len(values) != count:
        unsupported(f"the formula unpacks {count} values, but there are {len(values)}")
    return values


def broadcast(first: Sequence[int], second: Sequence[int]) -> list[int]:
    """Return the broadcast of two shapes, which must be compatible."""
    size_pairs = itertools.zip_longest(first[::-1], second[::-1], fillvalue=1)
    return [right if left == 1 else left for left, right in size_pairs][::-1]


def reduced_dims(shape: Sequence[int], dims: Sequence[int] | None) -> list[int]:
    """Return the sorted, non-negative dimensions of a reduction. None or [] means all."""
    rank = len(shape)
    return sorted([dim % rank for dim in dims]) if dims and rank else [*range(rank)]


def reduced_count(shape: Sequence[int], dims: Sequence[int] | None) -> int:
    """Return the number of elements that a reduction over `dims` combines into one."""
    return math.prod([shape[dim] for dim in dims] if dims and shape else shape)


def kept_shape(shape: Sequence[int], dims: Sequence[int] | None) -> list[int]:
    """Return the result shape of a reduction over `dims` with `keepdim=True`."""
    result_shape = list(shape)
    for dim in dims if dims and shape else range(len(shape)):
        result_shape[dim] = 1
    return result_shape


def product_shape(left: Sequence[int], right: Sequence[int]) -> list[int]:
    """Return the result shape of `matmul`. A vector operand contributes no dimension."""
    columns = right[-1:] if len(right) > 1 else ()
    return [*broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns]


def slice_length(size: int, start: int | None, end: int | None) -> int:
    """Return the length of the slice `start:end` of a dimension of `size`."""

    def normalize_index(index: int) -> int:
        return max(index + size, 0) if index < 0 else min(index, size)

    end_index = normalize_index(size if end is None else end)
    return max(end_index - normalize_index(start or 0), 0)


def compact[T](values: Sequence[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def flatten[T](lists: Sequence[Sequence[T]]) -> list[T]:
    return [value for values in lists for value in values]


def divide(first: float, second: float) -> float:
    """Divide as IEEE 754 and C++ do: a zero divisor gives an infinity or NaN."""
    try:
        return first / second
    except ZeroDivisionError:
        return first * math.copysign(math.inf, second)


def maximum(first: Any, second: Any) -> Any:
    """`torch.sym_max`, without its microseconds of overhead for two integers."""
    if type(first) is type(second) is int:
        return max(first, second)
    return torch.sym_max(first, second)


def minimum(first: Any, second: Any) -> Any:
    """`torch.sym_min`, without its microseconds of overhead for two integers."""
    if type(first) is type(second) is int:
        return min(first, second)
    return torch.sym_min(first, second)


def sqrt(value: float) -> float:
    return power(value, 0.5)


def log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf if value == 0 else math.nan


def exp(value: float) -> float:
    return math.inf if value > _MAX_EXPONENT else math.exp(value)


def power(base: float, exponent: float) -> float:
    try:
        result = base**exponent
    except (ZeroDivisionError, OverflowError):
        return math.inf
    return math.nan if isinstance(result, complex) else result
