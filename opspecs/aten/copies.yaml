# The copying variants of view ops, which occur in functionalized programs.

- op: alias_copy
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.alias_copy}
  composite: out = clone(x)
  backward: clone_grad

- op: detach_copy
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.detach_copy}
  traits: discrete
  composite: out = clone(detach(x))

- op: view_copy
  args: (Tensor x, int[] size)
  output: Tensor(out)
  kernel: {func: aten.view_copy}
  composite: out = contiguous(reshape(x, size))
  backward: view_grad

- op: _reshape_copy
  args: (Tensor x, int[] size)
  output: Tensor(out)
  kernel: {func: aten._reshape_copy}
  composite: out = contiguous(reshape(x, size))
  backward: view_grad

- op: _reshape_alias_copy
  args: (Tensor x, int[] size, int[] stride)
  output: Tensor(out)
  kernel: {func: aten._reshape_alias_copy}
  composite: out = contiguous(reshape(x, size))
  backward: view_grad

- op: unsqueeze_copy
  args: (Tensor x, int dim)
  output: Tensor(out)
  kernel: {func: aten.unsqueeze_copy}
  composite: out = contiguous(unsqueeze(x, dim))
  backward: view_grad

- op: squeeze_copy
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.squeeze_copy}
  composite: out = contiguous(squeeze(x))
  backward: view_grad

- op: squeeze_copy_dim
  args: (Tensor x, int dim)
  output: Tensor(out)
  kernel: {func: aten.squeeze_copy.dim}
  composite: out = contiguous(squeeze(x, dim))
  backward: view_grad

- op: squeeze_copy_dims
  args: (Tensor x, int[] dim)
  output: Tensor(out)
  kernel: {func: aten.squeeze_copy.dims}
  composite: out = contiguous(squeeze(x, dim))
  backward: view_grad

- op: expand_copy
  args: (Tensor x, int[] size, *, bool implicit = False)
  output: Tensor(out)
  kernel: {func: aten.expand_copy}
  composite: out = contiguous(expand(x, size))
  backward: expand_grad

- op: t_copy
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.t_copy}
  composite: out = contiguous(t(x))
  backward: t_grad

- op: transpose_copy_int
  args: (Tensor x, int dim0, int dim1)
  output: Tensor(out)
  kernel: {func: aten.transpose_copy.int}
  composite: out = contiguous(transpose(x, dim0, dim1))
  backward: transpose_int_grad

- op: permute_copy
  args: (Tensor x, int[] dims)
  output: Tensor(out)
  kernel: {func: aten.permute_copy}
  composite: out = contiguous(permute(x, dims))
  backward: permute_grad

- op: slice_copy_tensor
  args: (Tensor x, int dim = 0, int? start = None, int? end = None, int step = 1)
  output: Tensor(out)
  kernel: {func: aten.slice_copy.Tensor}
  composite: out = contiguous(slice(x, dim, start, end, step))
  backward: slice_tensor_grad

- op: select_copy_int
  args: (Tensor x, int dim, int index)
  output: Tensor(out)
  kernel: {func: aten.select_copy.int}
  composite: out = contiguous(select(x, dim, index))
  backward: select_int_grad

- op: narrow_copy
  args: (Tensor x, int dim, int start, int length)
  output: Tensor(out)
  kernel: {func: aten.narrow_copy}
  composite: out = contiguous(narrow(x, dim, start, length))
  backward: narrow_copy_grad

- backward_op: narrow_copy_grad
  complex: true
  composite: |
    start_index = start + x.shape[dim] if start < 0 else start
    x_grad = slice_backward(out_grad, x.shape, dim, start_index, start_index + length, 1)

- op: split_copy_tensor
  args: (Tensor x, int split_size, int dim = 0)
  output: Tensor[](out)
  kernel: {func: aten.split_copy.Tensor}
  composite: out = [contiguous(segment) for segment in split(x, split_size, dim)]
  backward: split_tensor_grad

- op: split_with_sizes_copy
  args: (Tensor x, int[] split_sizes, int dim = 0)
  output: Tensor[](out)
  kernel: {func: aten.split_with_sizes_copy}
  composite: out = [contiguous(segment) for segment in split_with_sizes(x, split_sizes, dim)]
  backward: split_tensor_grad

- op: unbind_copy_int
  args: (Tensor x, int dim = 0)
  output: Tensor[](out)
  kernel: {func: aten.unbind_copy.int}
  composite: out = [contiguous(segment) for segment in unbind(x, dim)]
  backward: unbind_int_grad

- op: diagonal_copy
  args: (Tensor x, int offset = 0, int dim1 = 0, int dim2 = 1)
  output: Tensor(out)
  kernel: {func: aten.diagonal_copy}
  composite: out = contiguous(diagonal(x, offset, dim1, dim2))
  backward: diagonal_grad

- op: unfold_copy
  args: (Tensor x, int dimension, int size, int step)
  output: Tensor(out)
  kernel: {func: aten.unfold_copy}
  composite: out = contiguous(unfold(x, dimension, size, step))
  backward: unfold_grad

- op: as_strided_copy
  args: (Tensor x, int[] size, int[] stride, int? storage_offset = None)
  output: Tensor(out)
  kernel: {func: aten.as_strided_copy}
  composite: out = contiguous(as_strided(x, size, stride, storage_offset))
  backward: as_strided_grad

- op: view_as_real_copy
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.view_as_real_copy}
  composite: out = contiguous(view_as_real(x))
  backward: view_as_real_grad

- op: view_as_complex_copy
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.view_as_complex_copy}
  verify: {x: {shape: [rows, 2]}}
  composite: out = view_as_complex(contiguous(x))
  backward: view_as_complex_grad

- op: _conj_copy
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten._conj_copy}
  composite: out = contiguous(conj(x))
  backward: _conj_grad

- op: _neg_view_copy
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten._neg_view_copy}
  composite: out = -x
  backward: neg_grad
