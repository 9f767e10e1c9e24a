"""The runtime functions of loops and subscript assignment. loops.h is the C++ counterpart.

A region is a mode, then `dim, start, stop, step` for each subscript in turn. A step of 0
selects the index `start`. An empty region is skipped, and a value that is None is zero.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals

type Region = Sequence[int]

_ASSIGN, _ADD = 0, 1
_SUBSCRIPT_LENGTH = 4


def unbind(tensor: Tensor, dim: int) -> Sequence[Tensor]:
    return tensor.unbind(dim)


def make_step_regions(mode: int, dim: int, start: int, count: int) -> list[Region]:
    """Return the regions that select `count` consecutive indices of `dim`."""
    return [(mode, dim, index, 0, 0) for index in range(start, start + count)]


def accumulate_in_place(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    """Add `term` to `total`, which is None or an earlier result of this function."""
    if term is None:
        return total
    if total is None:
        return term.clone() if _can_mutate(term) else term
    is_compatible = total.dtype == term.dtype and _can_mutate(total, term)
    return total.add_(term) if is_compatible else total + term


def write_regions(
    tensor: Tensor, values: Sequence[Tensor | None], regions: Sequence[Region]
) -> Tensor:
    """Return a copy of `tensor` with each of `values` written to its region in turn."""
    writes = _list_writes(values, regions)
    if not writes:
        return tensor
    dim = _find_step_dim([region for _, region in writes])
    if dim is not None and len(writes) > 1:
        return _write_steps([*tensor.unbind(dim)], tensor, dim, writes)
    return _write_each(tensor.clone(), writes)


def sum_regions(
    values: Sequence[Tensor | None], reference: Any, regions: Sequence[Region]
) -> Tensor:
    """Apply `write_regions` to zeros like `reference`, which may be a `TensorMeta`."""
    writes = _list_writes(values, regions)
    dim = _find_step_dim([region for _, region in writes])
    if dim is not None:
        return _write_steps([None] * reference.shape[dim], reference, dim, writes)
    dtypes = {value.dtype for value, _ in writes if value is not None}
    dtype = functools.reduce(torch.promote_types, dtypes, reference.dtype)
    zeros = torch.zeros(reference.shape, dtype=dtype, device=reference.device)
    return _write_each(zeros, writes)


def read_regions(grad: Tensor, regions: Sequence[Region]) -> list[Tensor | None]:
    """Return the gradient of each value of `write_regions`, from that of its result."""
    grads: list[Tensor | None] = [None] * len(regions)
    reads = [(index, region) for index, region in enumerate(regions) if region][::-1]
    dim = _find_step_dim([region for _, region in reads])
    if dim is not None:
        steps: list[Tensor | None] = [*grad.unbind(dim)]
        for index, (mode, _, step_index, _, _) in reads:
            # A step that a loop reads only conditionally may be out of range.
            if -len(steps) <= step_index < len(steps):
                grads[index] = steps[step_index]
                if mode == _ASSIGN:
                    steps[step_index] = None
        return grads
    # An assignment hides the elements of its region from the writes before it.
    has_hidden_elements = any(region[0] == _ASSIGN for _, region in reads[:-1])
    grad = grad.clone() if has_hidden_elements else grad
    for index, region in reads:
        view = _make_region_view(grad, region[1:])
        grads[index] = view.clone() if has_hidden_elements else view
        if has_hidden_elements and region[0] == _ASSIGN:
            grad = _write_each(grad, [(None, region)])
    return grads


def _can_mutate(*tensors: Tensor | None) -> bool:
    """Return False under a trace or a function transform, which need functional ops."""
    return not any(
        tensor is not None and internals.tensors.is_subclass_like(tensor)
        for tensor in tensors
    )


def _list_writes(
    values: Sequence[Tensor | None], regions: Sequence[Region]
) -> list[tuple[Tensor | None, Region]]:
    return [
        (value, region)
        for value, region in zip(values, regions, strict=True)
        if region and (value is not None or region[0] == _ASSIGN)
    ]


def _find_step_dim(regions: Sequence[Region]) -> int | None:
    """Return `dim` if there are regions and each is one `select` of `dim`, else None."""
    is_uniform = all(
        len(region) == 1 + _SUBSCRIPT_LENGTH
        and region[4] == 0
        and region[1] == regions[0][1]
        for region in regions
    )
    return regions[0][1] if regions and is_uniform else None


def _expand_value(value: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast `value` as `tensor[...] = value` does, which drops leading ones."""
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    return value if value.shape == shape else value.expand(shape)


def _write_steps(
    steps: list[Tensor | None],
    reference: Any,
    dim: int,
    writes: Sequence[tuple[Tensor | None, Region]],
) -> Tensor:
    """Update `steps`, the slices of a tensor like `reference` along `dim`, and stack them."""
    sizes = [*reference.shape]
    del sizes[dim]
    shape = tuple(sizes)
    for value, (mode, _, index, _, _) in writes:
        previous = steps[index]
        if value is not None:
            value = _expand_value(value, shape)
            if mode == _ADD and previous is not None:
                value = previous + value
        steps[index] = value
    tensors = [step for step in steps if step is not None]
    if len(tensors) < len(steps):
        zeros = torch.zeros(shape, dtype=reference.dtype, device=reference.device)
        tensors = [zeros if step is None else step for step in steps]
    return torch.stack(tensors, dim)


def _make_region_view(tensor: Tensor, subscripts: Sequence[int]) -> Tensor:
    for offset in range(0, len(subscripts), _SUBSCRIPT_LENGTH):
        dim, start, stop, step = subscripts[offset : offset + _SUBSCRIPT_LENGTH]
        tensor = (
            torch.ops.aten.slice.Tensor(tensor, dim, start, stop, step)
            if step
            else tensor.select(dim, start)
        )
    return tensor


def _write_each(
    buffer: Tensor, writes: Sequence[tuple[Tensor | None, Region]]
) -> Tensor:
    """Write to `buffer`, which the caller owns, in place where that is possible."""
    for value, (mode, *subscripts) in writes:
        view = _make_region_view(buffer, subscripts)
        value = _expand_value(
            view.new_zeros(()) if value is None else value, view.shape
        )
        if not _can_mutate(buffer, value):
            value = view + value if mode == _ADD else value
            buffer = _scatter_region(buffer, value, subscripts)
        elif mode == _ADD:
            view.add_(value)
        else:
            view.copy_(value)
    return buffer


def _scatter_region(tensor: Tensor, value: Tensor, subscripts: Sequence[int]) -> Tensor:
    if not subscripts:
        return value
    dim, start, stop, step, *rest = subscripts
    if rest:
        view = _make_region_view(tensor, subscripts[:_SUBSCRIPT_LENGTH])
        value = _scatter_region(view, value, rest)
    if step:
        # The batching rule of `slice_scatter` needs bounds that are in range.
        size = tensor.shape[dim]
        start = _clamp_bound(start, size)
        stop = torch.sym_max(start, _clamp_bound(stop, size))
        return tensor.slice_scatter(value, dim, start, stop, step)
    return tensor.select_scatter(value, dim, start)


def _clamp_bound(bound: int, size: int) -> Any:
    return torch.sym_max(bound + size, 0) if bound < 0 else torch.sym_min(bound, size)
