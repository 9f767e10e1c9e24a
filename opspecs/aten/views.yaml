# Views, and ops that split and concatenate tensors.

- op: view
  args: (Tensor x, int[] size)
  output: Tensor(out)
  kernel: {func: aten.view}
  backward: view_grad

- backward_op: view_grad
  complex: true
  composite: x_grad = reshape(out_grad, x.shape)

- op: _unsafe_view
  args: (Tensor x, int[] size)
  output: Tensor(out)
  kernel: {func: aten._unsafe_view}
  backward: view_grad

- op: reshape
  args: (Tensor x, int[] shape)
  output: Tensor(out)
  kernel: {func: aten.reshape}
  backward: view_grad

- op: unsqueeze
  args: (Tensor x, int dim)
  output: Tensor(out)
  kernel: {func: aten.unsqueeze}
  backward: view_grad

- op: squeeze
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.squeeze}
  backward: view_grad

- op: squeeze_dim
  args: (Tensor x, int dim)
  output: Tensor(out)
  kernel: {func: aten.squeeze.dim}
  backward: view_grad

- op: squeeze_dims
  args: (Tensor x, int[] dim)
  output: Tensor(out)
  kernel: {func: aten.squeeze.dims}
  backward: view_grad

- op: expand
  args: (Tensor x, int[] size, *, bool implicit = False)
  output: Tensor(out)
  kernel: {func: aten.expand}
  backward: expand_grad

- backward_op: expand_grad
  complex: true
  composite: x_grad = out_grad

- op: t
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.t}
  backward: t_grad

- backward_op: t_grad
  complex: true
  composite: x_grad = t(out_grad)

- op: transpose_int
  args: (Tensor x, int dim0, int dim1)
  output: Tensor(out)
  kernel: {func: aten.transpose.int}
  backward: transpose_int_grad

- backward_op: transpose_int_grad
  complex: true
  composite: x_grad = transpose(out_grad, dim0, dim1)

- helper: mT
  args: (Tensor x)
  output: Tensor(out)
  composite: out = transpose(x, -2, -1)

- helper: mH
  args: (Tensor x)
  output: Tensor(out)
  composite: out = conj(transpose(x, -2, -1))

- op: permute
  args: (Tensor x, int[] dims)
  output: Tensor(out)
  kernel: {func: aten.permute}
  backward: permute_grad

- backward_op: permute_grad
  complex: true
  composite: |
    order = [d % x.ndim for d in dims]
    x_grad = permute(out_grad, [order.index(d) for d in range(x.ndim)])

- op: flip
  args: (Tensor x, int[] dims)
  output: Tensor(out)
  kernel: {func: aten.flip}
  backward: flip_grad

- backward_op: flip_grad
  complex: true
  composite: x_grad = flip(out_grad, dims)

- op: slice_tensor
  args: (Tensor x, int dim = 0, int? start = None, int? end = None, int step = 1)
  output: Tensor(out)
  kernel: {func: aten.slice.Tensor}
  backward: slice_tensor_grad

- backward_op: slice_tensor_grad
  complex: true
  invoke: aten.slice_backward(out_grad, x.shape, dim, 0 if start is None else start, x.shape[dim] if end is None else end, step)

- op: slice_backward
  args: (Tensor grad_output, int[] input_sizes, int dim, int start, int end, int step)
  output: Tensor(out)
  kernel: {func: aten.slice_backward}
  # The batching rule of slice_scatter needs bounds that are in range.
  composite: |
    size = input_sizes[dim]
    first = 0 if start == 0 else max(start + size, 0) if start < 0 else min(start, size)
    span = grad_output.shape[dim] * step
    last = first + span if step == 1 else min(first + span, size)
    out = slice_scatter(zeros(input_sizes, dtype=grad_output.dtype, device=grad_output.device), grad_output, dim, first, last, step)

- op: slice_scatter
  args: (Tensor x, Tensor src, int dim = 0, int? start = None, int? end = None, int step = 1)
  output: Tensor(out)
  kernel: {func: aten.slice_scatter}
  backward: slice_scatter_grad

- backward_op: slice_scatter_grad
  complex: true
  composite: |
    x_grad = slice_scatter(out_grad, zeros_like(src, dtype=out_grad.dtype), dim, start, end, step)
    src_grad = slice(out_grad, dim, start, end, step)

- op: select_int
  args: (Tensor x, int dim, int index)
  output: Tensor(out)
  kernel: {func: aten.select.int}
  backward: select_int_grad

- backward_op: select_int_grad
  complex: true
  invoke: aten.select_backward(out_grad, x.shape, dim, index)

- op: select_backward
  args: (Tensor grad_output, int[] input_sizes, int dim, int index)
  output: Tensor(out)
  kernel: {func: aten.select_backward}
  composite: out = select_scatter(zeros(input_sizes, dtype=grad_output.dtype, device=grad_output.device), grad_output, dim, index)

- op: select_scatter
  args: (Tensor x, Tensor src, int dim, int index)
  output: Tensor(out)
  kernel: {func: aten.select_scatter}
  backward: select_scatter_grad

- backward_op: select_scatter_grad
  complex: true
  composite: |
    x_grad = select_scatter(out_grad, zeros_like(src, dtype=out_grad.dtype), dim, index)
    src_grad = select(out_grad, dim, index)

- op: split_tensor
  args: (Tensor x, int split_size, int dim = 0)
  output: Tensor[](out)
  kernel: {func: aten.split.Tensor}
  backward: split_tensor_grad

- backward_op: split_tensor_grad
  complex: true
  composite: x_grad = cat(out_grad, dim)

- op: split_with_sizes
  args: (Tensor x, int[] split_sizes, int dim = 0)
  output: Tensor[](out)
  kernel: {func: aten.split_with_sizes}
  backward: split_tensor_grad

- op: unbind_int
  args: (Tensor x, int dim = 0)
  output: Tensor[](out)
  kernel: {func: aten.unbind.int}
  backward: unbind_int_grad

- backward_op: unbind_int_grad
  complex: true
  composite: x_grad = stack(out_grad, dim)

- op: cat
  args: (Tensor[] tensors, int dim = 0)
  output: Tensor(out)
  kernel: {func: aten.cat}
  backward: cat_grad

- backward_op: cat_grad
  complex: true
  composite: |
    # An empty 1-D tensor may be concatenated with tensors of any rank, and is skipped.
    sizes = [t.shape[dim] if t.ndim == out.ndim else 0 for t in tensors]
    tensors_grad = [
        slice(out_grad, dim, sum(sizes[:i]), sum(sizes[:i + 1])) if t.ndim == out.ndim else zeros_like(t)
        for i, t in enumerate(tensors)]

# `cat_grad` for a long or variable list. It does not fuse, but its own gradient is linear in the length.
- helper: split_cat_gradient
  args: (Tensor grad, Tensor[] tensors, int dim)
  output: Tensor[](grads)
  composite: |
    segments = split_with_sizes(grad, [t.shape[dim] if t.ndim == grad.ndim else 0 for t in tensors], dim)
    grads = [segment if t.ndim == grad.ndim else zeros_like(t) for segment, t in zip(segments, tensors)]

- op: stack
  args: (Tensor[] tensors, int dim = 0)
  output: Tensor(out)
  kernel: {func: aten.stack}
  backward: stack_grad

- backward_op: stack_grad
  complex: true
  composite: tensors_grad = unbind(out_grad, dim)

- op: repeat
  args: (Tensor x, int[] repeats)
  output: Tensor(out)
  kernel: {func: aten.repeat}
  backward: repeat_grad

- backward_op: repeat_grad
  complex: true
  composite: |
    shape = [1] * (len(repeats) - x.ndim) + x.shape
    tiled_shape = [size for count, length in zip(repeats, shape) for size in [count, length]]
    x_grad = out_grad if not repeats else sum(reshape(out_grad, tiled_shape), range(0, len(tiled_shape), 2))

- op: constant_pad_nd
  args: (Tensor x, int[] pad, Scalar value = 0)
  output: Tensor(out)
  kernel: {func: aten.constant_pad_nd}
  backward: constant_pad_nd_grad

- backward_op: constant_pad_nd_grad
  complex: true
  composite: x_grad = constant_pad_nd(out_grad, [-amount for amount in pad])

- op: tril
  args: (Tensor x, int diagonal = 0)
  output: Tensor(out)
  kernel: {func: aten.tril}
  backward: tril_grad

- backward_op: tril_grad
  complex: true
  composite: x_grad = tril(out_grad, diagonal)

- op: triu
  args: (Tensor x, int diagonal = 0)
  output: Tensor(out)
  kernel: {func: aten.triu}
  backward: triu_grad

- backward_op: triu_grad
  complex: true
  composite: x_grad = triu(out_grad, diagonal)

- op: _reshape_alias
  args: (Tensor x, int[] size, int[] stride)
  output: Tensor(out)
  kernel: {func: aten._reshape_alias}
  composite: out = reshape(x, size)
  backward: view_grad

- op: unsafe_split_tensor
  args: (Tensor x, int split_size, int dim = 0)
  output: Tensor[](out)
  kernel: {func: aten.unsafe_split.Tensor}
  composite: out = split(x, split_size, dim)
  backward: split_tensor_grad

- op: unsafe_split_with_sizes
  args: (Tensor x, int[] split_sizes, int dim = 0)
  output: Tensor[](out)
  kernel: {func: aten.unsafe_split_with_sizes}
  verify: {x: {shape: [3, 4]}, split_sizes: {values: [[1, 2]]}, dim: {values: [0]}}
  composite: out = split_with_sizes(x, split_sizes, dim)
  backward: split_tensor_grad

- op: roll
  args: (Tensor x, int[] shifts, int[] dims = [])
  output: Tensor(out)
  kernel: {func: aten.roll}
  composite: |
    if not x.numel() or not x.ndim:
        out = clone(x)
    elif not dims:
        out = reshape(roll_axis(flatten(x), shifts[0], 0), x.shape)
    elif len(dims) <= 2:
        rolled_once = roll_axis(x, shifts[0], dims[0])
        out = rolled_once if len(dims) == 1 else roll_axis(rolled_once, shifts[1], dims[1])
    else:
        total_shifts = [sum([shift for shift, dim in zip(shifts, dims) if dim % x.ndim == d]) for d in range(x.ndim)]
        out = index(x, [(make_indices_along(x, d) - total_shift) % x.shape[d] for d, total_shift in enumerate(total_shifts)])
  backward: roll_grad

- backward_op: roll_grad
  complex: true
  composite: x_grad = roll(out_grad, [-shift for shift in shifts], dims)

- op: rot90
  args: (Tensor x, int k = 1, int[] dims = [0, 1])
  output: Tensor(out)
  kernel: {func: aten.rot90}
  backward: rot90_grad

- backward_op: rot90_grad
  complex: true
  composite: x_grad = rot90(out_grad, -k, dims)

- op: block_diag
  args: (Tensor[] tensors)
  output: Tensor(out)
  kernel: {func: aten.block_diag}
  backward: block_diag_grad

- backward_op: block_diag_grad
  complex: true
  composite: |
    heights = [t.shape[0] if t.ndim == 2 else 1 for t in tensors]
    widths = [t.shape[-1] if t.ndim else 1 for t in tensors]
    row_blocks = split_with_sizes(out_grad, heights, 0)
    tensors_grad = [reshape(narrow(row_block, 1, sum(widths[:i]), widths[i]), tensors[i].shape) for i, row_block in enumerate(row_blocks)]

- helper: narrow
  args: (Tensor x, int dim, int start, int length)
  output: Tensor(out)
  composite: |
    start_index = start + x.shape[dim] if start < 0 else start
    out = slice(x, dim, start_index, start_index + length)

- helper: chunk
  args: (Tensor x, int chunks, int dim = 0)
  output: Tensor[](out)
  composite: out = split(x, (x.shape[dim] + chunks - 1) // chunks, dim) if x.shape[dim] else [x] * chunks

- helper: split
  args: (Tensor x, int[] split_sizes, int dim = 0)
  output: Tensor[](out)
  composite: out = split_with_sizes(x, split_sizes, dim)

- helper: flatten
  args: (Tensor x, int start_dim = 0, int end_dim = -1)
  output: Tensor(out)
  composite: |
    shape = x.shape if x.ndim else [1]
    first, last = start_dim % len(shape), end_dim % len(shape)
    out = reshape(x, shape[:first] + [prod(shape[first : last + 1])] + shape[last + 1 :])

- helper: unflatten
  args: (Tensor x, int dim, int[] sizes)
  output: Tensor(out)
  composite: |
    out = reshape(x, x.shape[: dim % x.ndim] + sizes + x.shape[dim % x.ndim + 1 :])

- helper: movedim
  args: (Tensor x, int source, int destination)
  output: Tensor(out)
  composite: |
    other_dims = list_dims_except(x, source)
    out = permute(x, other_dims[: destination % x.ndim] + [source % x.ndim] + other_dims[destination % x.ndim :])

- helper: expand_as
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  composite: out = expand(x, other.shape)

- helper: broadcast_to
  args: (Tensor x, int[] size)
  output: Tensor(out)
  composite: out = expand(x, size)

- helper: view_as
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  composite: out = reshape(x, other.shape)

- helper: reshape_as
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  composite: out = reshape(x, other.shape)

- helper: repeat_interleave
  args: (Tensor x, int repeats, int dim)
  output: Tensor(out)
  composite: |
    new_dim = dim % x.ndim + 1
    out = flatten(expand(unsqueeze(x, new_dim), x.shape[:new_dim] + [repeats] + x.shape[new_dim:]), new_dim - 1, new_dim)

- helper: roll_axis
  args: (Tensor x, int shift, int dim)
  output: Tensor(out)
  composite: |
    split_index = -shift % x.shape[dim]
    out = cat([slice(x, dim, split_index), slice(x, dim, 0, split_index)], dim)
