# Diagonals, sliding windows and strided views.

- op: diagonal
  args: (Tensor x, int offset = 0, int dim1 = 0, int dim2 = 1)
  output: Tensor(out)
  kernel: {func: aten.diagonal}
  backward: diagonal_grad

- backward_op: diagonal_grad
  complex: true
  invoke: aten.diagonal_backward(out_grad, x.shape, offset, dim1, dim2)

- op: diagonal_backward
  args: (Tensor grad_output, int[] input_sizes, int offset, int dim1, int dim2)
  output: Tensor(out)
  kernel: {func: aten.diagonal_backward}
  composite: out = diagonal_scatter(zeros(input_sizes, dtype=grad_output.dtype, device=grad_output.device), grad_output, offset, dim1, dim2)

- op: diagonal_scatter
  args: (Tensor x, Tensor src, int offset = 0, int dim1 = 0, int dim2 = 1)
  output: Tensor(out)
  kernel: {func: aten.diagonal_scatter}
  composite: |
    indices = reshape(diagonal(reshape(arange(x.numel(), device=x.device), x.shape), offset, dim1, dim2), [src.numel()])
    out = reshape(scatter(flatten(x), 0, indices, flatten(src.to(x.dtype))), x.shape)
  backward: diagonal_scatter_grad

- backward_op: diagonal_scatter_grad
  complex: true
  composite: |
    x_grad = diagonal_scatter(out_grad, zeros_like(src, dtype=out_grad.dtype), offset, dim1, dim2)
    src_grad = diagonal(out_grad, offset, dim1, dim2)

- op: diag_embed
  args: (Tensor x, int offset = 0, int dim1 = -2, int dim2 = -1)
  output: Tensor(out)
  kernel: {func: aten.diag_embed}
  backward: diag_embed_grad

- backward_op: diag_embed_grad
  complex: true
  composite: x_grad = diagonal(out_grad, offset, dim1, dim2)

- op: trace
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.trace}
  verify: {x: {shape: [rows, columns]}}
  composite: out = sum(diagonal(x))
  backward: trace_grad

- backward_op: trace_grad
  complex: true
  composite: x_grad = where(make_diagonal_mask(x), out_grad, 0)

- op: unfold
  args: (Tensor x, int dimension, int size, int step)
  output: Tensor(out)
  kernel: {func: aten.unfold}
  composite: |
    if x.ndim:
        selected = index_select(x, dimension, compute_unfold_indices(x.shape[dimension], size, step, x.device))
        windows = unflatten(selected, dimension, [(x.shape[dimension] - size) // step + 1, size])
        out = movedim(windows, dimension % x.ndim + 1, -1)
    else:
        out = x[None][:size]
  backward: unfold_grad

- backward_op: unfold_grad
  complex: true
  invoke: aten.unfold_backward(widen(out_grad), x.shape, dimension, size, step)

- op: unfold_backward
  args: (Tensor grad_in, int[] input_sizes, int dim, int size, int step)
  output: Tensor(out)
  kernel: {func: aten.unfold_backward}
  composite: |
    if input_sizes:
        axis = dim % len(input_sizes)
        rows = flatten(movedim(grad_in, -1, axis + 1), axis, axis + 1)
        indices = compute_unfold_indices(input_sizes[axis], size, step, grad_in.device)
        out = index_add(zeros(input_sizes, dtype=grad_in.dtype, device=grad_in.device), axis, indices, rows)
    else:
        out = sum(grad_in)

- helper: compute_unfold_indices
  args: (int length, int size, int step, Device device)
  output: Tensor(out)
  composite: |
    starts = arange((length - size) // step + 1, device=device) * step
    out = flatten(starts[:, None] + arange(size, device=device))

- op: as_strided
  args: (Tensor x, int[] size, int[] stride, int? storage_offset = None)
  output: Tensor(out)
  kernel: {func: aten.as_strided}
  backward: as_strided_grad

- backward_op: as_strided_grad
  complex: true
  composite: |
    # The gradient is accumulated in flat storage. Elements of `x` that alias one location split its
    # gradient equally.
    offset = x.storage_offset() if storage_offset is None else storage_offset
    if x.numel() and out_grad.numel():
        base = min(offset, x.storage_offset())
        start = x.storage_offset() - base
        storage_size = max(compute_storage_size(size, stride, offset - base), compute_storage_size(x.shape, x.stride(), start))
        storage = accumulate_into_storage(widen(out_grad), stride, offset - base, storage_size)
        if may_overlap(x.shape, x.stride()):
            storage = storage / clamp_min(accumulate_into_storage(ones_like(x, dtype=int64), x.stride(), start, storage_size), 1)
        x_grad = as_strided(storage, x.shape, x.stride(), start)

- op: as_strided_scatter
  args: (Tensor x, Tensor src, int[] size, int[] stride, int? storage_offset = None)
  output: Tensor(out)
  kernel: {func: aten.as_strided_scatter}
  composite: |
    offset = x.storage_offset() if storage_offset is None else storage_offset
    storage = copy_to_storage(x, x, size, stride, offset)
    storage = scatter(storage, 0, compute_storage_indices(size, stride, offset, x.device), flatten(src.to(x.dtype)))
    out = as_strided(storage, x.shape, x.stride(), x.storage_offset())
  backward: as_strided_scatter_grad

- backward_op: as_strided_scatter_grad
  complex: true
  composite: |
    offset = x.storage_offset() if storage_offset is None else storage_offset
    storage = copy_to_storage(out_grad, x, size, stride, offset)
    src_grad = as_strided(storage, size, stride, offset)
    storage = scatter(storage, 0, compute_storage_indices(size, stride, offset, x.device), 0)
    x_grad = as_strided(storage, x.shape, x.stride(), x.storage_offset())

# Flat storage that holds `values` with the layout of `x`, and also covers the view (size, stride,
# offset).
- helper: copy_to_storage
  args: (Tensor values, Tensor x, int[] size, int[] stride, int offset)
  output: Tensor(out)
  composite: |
    if may_overlap(x.shape, x.stride()):
        unsupported("as_strided_scatter does not support an input with internal overlap")
    storage_size = max(compute_storage_size(size, stride, offset), compute_storage_size(x.shape, x.stride(), x.storage_offset()))
    out = accumulate_into_storage(values, x.stride(), x.storage_offset(), storage_size)

# Flat storage in which each element of `values` is added at its strided index.
- helper: accumulate_into_storage
  args: (Tensor values, int[] stride, int offset, int storage_size)
  output: Tensor(out)
  composite: |
    indices = compute_storage_indices(values.shape, stride, offset, values.device)
    out = scatter_add(zeros([storage_size], dtype=values.dtype, device=values.device), 0, indices, flatten(values))

- helper: compute_storage_indices
  args: (int[] size, int[] stride, int offset, Device device)
  output: Tensor(out)
  composite: out = flatten(as_strided(arange(compute_storage_size(size, stride, offset), device=device), size, stride, offset))

- helper: compute_storage_size
  args: (int[] size, int[] stride, int offset)
  output: int(out)
  composite: out = offset + 1 + sum([(n - 1) * step for n, step in zip(size, stride) if n > 0])

# False if each stride exceeds the extent of all dimensions with smaller strides.
- helper: may_overlap
  args: (int[] size, int[] stride)
  output: bool(out)
  composite: |
    dims = [d for d in range(len(size)) if size[d] > 1]
    inner_extents = [sum([(size[e] - 1) * stride[e] for e in dims if e != d and stride[e] <= stride[d]]) for d in dims]
    out = prod(size) > 0 and any([stride[d] <= inner_extent for d, inner_extent in zip(dims, inner_extents)])
