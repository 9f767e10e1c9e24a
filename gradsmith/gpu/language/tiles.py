"""Addressing, reductions and sums across rows.

Every value is two-dimensional: (ROWS, BLOCK), or (ROWS, 1) if it has one value per row.
`strides` holds a tensor's column stride, then its stride in each dimension of `sizes`.
The pointer of an absent input or a disabled output is None.
"""

import triton
import triton.language as tl

# The values of `plan.SumMode`.
SUM_NONE = tl.constexpr(0)
SUM_ROWS = tl.constexpr(1)
SUM_COLUMNS = tl.constexpr(2)


@triton.jit
def select_columns(start, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    return start + tl.arange(0, BLOCK)[None, :].to(INDEX)


@triton.jit
def split_program_id(width, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    """Return the partition of the rows that this program computes, and its columns."""
    program, block_count = tl.program_id(0).to(INDEX), tl.cdiv(width, BLOCK)
    columns = select_columns(program % block_count * BLOCK, BLOCK, INDEX)
    return program // block_count, columns


@triton.jit
def select_rows(group, start, row_count, sizes, ROWS: tl.constexpr):
    """Return the indices of ROWS rows of `group` in each dimension, and their mask."""
    rows_in_group = start + tl.arange(0, ROWS)[:, None]
    remainder = group * row_count + rows_in_group
    indices = ()
    for dim in tl.static_range(len(sizes) - 1):
        indices = indices + (remainder % sizes[dim],)
        remainder = remainder // sizes[dim]
    return indices + (remainder,), rows_in_group < row_count


@triton.jit
def mask_range(columns, width):
    return (columns >= 0) & (columns < width)


@triton.jit
def compute_row_offsets(strides, rows):
    offsets = rows[0] * strides[1]
    for dim in tl.static_range(1, len(rows)):
        offsets += rows[dim] * strides[dim + 1]
    return offsets


@triton.jit
def load(pointer, strides, rows, columns, mask, DTYPE: tl.constexpr):
    """Load a tile as DTYPE. With `columns=None`, load one value for each row."""
    if pointer is None:
        values = tl.zeros(mask.shape, DTYPE)
    else:
        offsets = compute_row_offsets(strides, rows)
        if columns is not None:
            offsets = offsets + columns * strides[0]
        values = tl.load(pointer + offsets, mask, other=0).to(DTYPE)
    return values


@triton.jit
def load_exact(pointer, strides, rows, columns, mask, DTYPE: tl.constexpr):
    """Like `load`, but load integers as int64, so that comparisons of them are exact."""
    if pointer is None:
        values = tl.zeros(mask.shape, DTYPE)
    elif pointer.dtype.element_ty.is_floating():
        values = load(pointer, strides, rows, columns, mask, DTYPE)
    else:
        values = load(pointer, strides, rows, columns, mask, tl.int64)
    return values


@triton.jit
def store(pointer, strides, rows, columns, mask, values):
    """Store a tile. With `columns=None`, store one value for each row."""
    if pointer is not None:
        offsets = compute_row_offsets(strides, rows)
        if columns is not None:
            offsets = offsets + columns * strides[0]
        tl.store(pointer + offsets, tl.broadcast_to(values, mask.shape), mask)


@triton.jit
def store_gradient(pointer, strides, rows, columns, mask, values, SUM: tl.constexpr):
    """Store a gradient unless it is summed across rows. Return the terms of that sum."""
    if SUM == SUM_NONE:
        store(pointer, strides, rows, columns, mask, values)
    elif SUM == SUM_COLUMNS:
        block = tl.min(columns, 1, keep_dims=True) // columns.shape[1]
        row_mask = tl.max(mask.to(tl.int32), 1, keep_dims=True) != 0
        store(pointer, strides, rows, block, row_mask, reduce_sum(values, mask))
    return tl.where(mask, values, 0.0)


@triton.jit
def store_partial_sum(pointer, partition, columns, width, terms, SUM: tl.constexpr):
    """Store the sum of `terms` across rows, as row `partition` of the partial sums."""
    if SUM == SUM_ROWS:
        total = tl.sum(terms, 0, keep_dims=True)
        tl.store(pointer + partition * width + columns, total, columns < width)


@triton.jit
def add_partial_sum(pointer, partition, columns, width, terms, step, SUM: tl.constexpr):
    """Like `store_partial_sum`, but add to the stored row unless `step` is 0."""
    if SUM == SUM_ROWS:
        pointers, mask = pointer + partition * width + columns, columns < width
        previous = tl.load(pointers, columns < width * tl.minimum(step, 1), other=0)
        # The threads that load and store an element may differ.
        tl.debug_barrier()
        tl.store(pointers, previous + tl.sum(terms, 0, keep_dims=True), mask)


@triton.jit
def sum_partials(
    first_partials,
    first_output,
    second_partials,
    second_output,
    split_count,
    width,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The second stage: sum (groups, split_count, width) to (groups, width)."""
    group, columns = split_program_id(width, BLOCK, tl.int64)
    first_total = tl.zeros((ROWS, BLOCK), first_partials.dtype.element_ty)
    second_total = tl.zeros((ROWS, BLOCK), first_partials.dtype.element_ty)
    for start in range(0, split_count, ROWS):
        splits = start + tl.arange(0, ROWS)[:, None]
        offsets = (group * split_count + splits) * width + columns
        mask = (splits < split_count) & (columns < width)
        first_total += tl.load(first_partials + offsets, mask, other=0)
        if second_partials is not None:
            second_total += tl.load(second_partials + offsets, mask, other=0)
    store_partial_sum(first_output, group, columns, width, first_total, SUM_ROWS)
    if second_output is not None:
        store_partial_sum(second_output, group, columns, width, second_total, SUM_ROWS)


@triton.jit
def reduce_sum(values, mask):
    return tl.sum(tl.where(mask, values, 0.0), 1, keep_dims=True)


@triton.jit
def _flip_negatives(bits):
    """Map the bits of floats to integers of the same order, or the reverse."""
    WIDTH: tl.constexpr = bits.dtype.primitive_bitwidth
    return bits ^ ((bits >> (WIDTH - 1)) & ((1 << (WIDTH - 1)) - 1))


@triton.jit
def reduce_amax(values, mask):
    """The maximum of each row. `tl.max` drops NaN, so this reduces ordered integers."""
    values = tl.where(mask, values, -float("inf"))
    BITS: tl.constexpr = tl.int64 if values.dtype.is_fp64() else tl.int32
    LARGEST: tl.constexpr = (1 << (BITS.primitive_bitwidth - 1)) - 1
    keys = _flip_negatives(values.to(BITS, bitcast=True))
    largest = tl.max(tl.where(values != values, LARGEST, keys), 1, keep_dims=True)
    return _flip_negatives(largest).to(values.dtype, bitcast=True)


@triton.jit
def reduce_amin(values, mask):
    return -1.0 * reduce_amax(-1.0 * values, mask)
