"""Memory format predicates, and the output strides that PyTorch's kernels choose."""

from collections.abc import Sequence
from typing import Any

from gradsmith import internals
from gradsmith.graph.ir.layout import Layout, compute_dense_strides

CHANNELS_LAST = (1, 3, 2, 0)


def make_row_major_layout(
    reference: Layout, shape: Sequence[int], dtype: Any = None
) -> Layout:
    """Return a row-major layout on the device of `reference`, by default with its dtype."""
    return Layout(
        tuple(shape),
        compute_dense_strides(shape),
        dtype or reference.dtype,
        reference.device,
    )


def is_dense(layout: Layout, order: Sequence[int] | None = None) -> bool:
    """Return whether `layout` is dense in `order` (innermost first; default row-major)."""
    stride = compute_dense_strides(layout.shape, order)
    return layout.stride == stride or layout.has_same_strides(
        layout._replace(stride=stride)
    )


def is_exactly_row_major(*layouts: Layout | None) -> bool:
    """Return whether all strides are row-major, including dimensions of size 1."""
    for layout in layouts:
        if layout and layout.stride != compute_dense_strides(layout.shape):
            return False
    return True


def is_non_overlapping_and_dense(layout: Layout) -> bool:
    return is_dense(
        layout, sorted(range(len(layout.shape)), key=layout.stride.__getitem__)
    )


def broadcast_shapes(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """Return the broadcast of `shapes`, or None if they are incompatible."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                return None
    return tuple(result)


def _compute_broadcast_strides(layout: Layout, shape: Sequence[int]) -> list[int]:
    missing_rank = len(shape) - len(layout.shape)
    dims = zip(layout.stride, layout.shape, shape[missing_rank:], strict=True)
    return [0] * missing_rank + [
        stride if size == full_size else 0 for stride, size, full_size in dims
    ]


def compute_loop_order(shape: Sequence[int], operands: Sequence[Layout]) -> list[int]:
    """Return the dimensions from innermost to outermost, as TensorIterator orders them."""
    rank = len(shape)
    operand_strides = [_compute_broadcast_strides(layout, shape) for layout in operands]

    def is_outer_dim(first: int, second: int) -> bool | None:
        for strides in operand_strides:
            if strides[first] and strides[second]:
                if strides[first] != strides[second]:
                    return strides[first] > strides[second]
                if shape[first] > shape[second]:
                    return True
        return None

    order = list(reversed(range(rank)))
    for start in range(1, rank):
        current_index = start
        for earlier_index in reversed(range(start)):
            should_swap = is_outer_dim(order[earlier_index], order[current_index])
            if should_swap:
                order[earlier_index], order[current_index] = (
                    order[current_index],
                    order[earlier_index],
                )
                current_index = earlier_index
            elif should_swap is not None:
                break
    return order


def compute_elementwise_strides(
    shape: Sequence[int], operands: Sequence[Layout]
) -> tuple[int, ...]:
    """Return the strides of the output that TensorIterator allocates for `operands`."""
    first = operands[0]
    if first.shape == shape and 1 not in shape and is_exactly_row_major(first):
        return first.stride  # its strides are distinct, so they decide the loop order
    if all(layout.shape == shape for layout in operands):
        if all(map(is_dense, operands)):
            return compute_dense_strides(shape)
        if len(shape) == 4 and all(
            is_dense(layout, CHANNELS_LAST) for layout in operands
        ):
            return compute_dense_strides(shape, CHANNELS_LAST)
        if is_non_overlapping_and_dense(first) and all(
            layout.stride == first.stride for layout in operands
        ):
            return first.stride
    return compute_dense_strides(shape, compute_loop_order(shape, operands))


def is_channels_first(*layouts: Layout) -> bool:
    """Return whether no kernel would treat any of `layouts` as channels-last."""
    return all(
        internals.fake_tensors.get_size_hint(layout.stride[1])
        > internals.fake_tensors.get_size_hint(layout.stride[-1])
        or is_exactly_row_major(layout)
        for layout in layouts
    )
