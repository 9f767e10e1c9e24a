# Gathers and scatters.

- op: gather
  args: (Tensor x, int dim, Tensor index, *, bool sparse_grad = False)
  output: Tensor(out)
  kernel: {func: aten.gather}
  non_differentiable: index
  backward: gather_grad

- backward_op: gather_grad
  complex: true
  composite: |
    grad = widen(out_grad)
    x_grad = scatter_add(zeros_like(x, dtype=grad.dtype), dim, index, grad)

- op: scatter_add
  args: (Tensor x, int dim, Tensor index, Tensor src)
  output: Tensor(out)
  kernel: {func: aten.scatter_add}
  non_differentiable: index
  backward: scatter_add_grad

- backward_op: scatter_add_grad
  complex: true
  composite: |
    x_grad = out_grad
    src_grad = pad_to(gather(out_grad, dim, index), src)

- op: scatter_src
  args: (Tensor x, int dim, Tensor index, Tensor src)
  output: Tensor(out)
  kernel: {func: aten.scatter.src}
  non_differentiable: index
  backward: scatter_src_grad

- backward_op: scatter_src_grad
  complex: true
  composite: |
    x_grad = scatter(out_grad, dim, index, 0)
    src_grad = pad_to(gather(out_grad, dim, index), src)

- op: scatter_value
  args: (Tensor x, int dim, Tensor index, Scalar value)
  output: Tensor(out)
  kernel: {func: aten.scatter.value}
  non_differentiable: index
  backward: scatter_value_grad

- backward_op: scatter_value_grad
  complex: true
  composite: x_grad = scatter(out_grad, dim, index, 0)

# Zero-pads `x` to the shape of `reference`. A scatter reads only as much of its source as its index
# covers.
- helper: pad_to
  args: (Tensor x, Tensor reference)
  output: Tensor(out)
  composite: |
    if x.shape == reference.shape or x.ndim != reference.ndim:
        out = x
    else:
        out = constant_pad_nd(x, [n for d in reversed(range(x.ndim)) for n in [0, reference.shape[d] - x.shape[d]]])

- op: index_select
  args: (Tensor x, int dim, Tensor index)
  output: Tensor(out)
  kernel: {func: aten.index_select}
  non_differentiable: index
  backward: index_select_grad

- backward_op: index_select_grad
  complex: true
  composite: |
    grad = widen(out_grad)
    x_grad = index_add(zeros_like(x, dtype=grad.dtype), dim, index, grad)

- op: index_add
  args: (Tensor x, int dim, Tensor index, Tensor source, *, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.index_add}
  non_differentiable: index
  composite: out = scatter_add(x, dim, expand_scatter_index(index, source, dim), scale_by_conj(source, conj(alpha)))
  backward: index_add_grad

- backward_op: index_add_grad
  complex: true
  composite: |
    x_grad = out_grad
    source_grad = reshape(scale_by_conj(index_select(out_grad, dim, index), alpha), source.shape)

- op: index_tensor
  args: (Tensor x, Tensor?[] indices)
  output: Tensor(out)
  kernel: {func: aten.index.Tensor}
  non_differentiable: indices
  backward: index_tensor_grad

- backward_op: index_tensor_grad
  complex: true
  composite: |
    grad = widen(out_grad)
    x_grad = index_put(zeros_like(x, dtype=grad.dtype), indices, grad, True)

- op: index_put
  args: (Tensor x, Tensor?[] indices, Tensor values, bool accumulate = False)
  output: Tensor(out)
  kernel: {func: aten.index_put}
  non_differentiable: indices
  backward: index_put_grad

- backward_op: index_put_grad
  complex: true
  composite: |
    x_grad = out_grad if accumulate else index_put(out_grad, indices, zeros([], dtype=out_grad.dtype, device=out_grad.device))
    values_grad = index(out_grad, indices)

# Expands the 1-D `index` along `dim` to the shape of `source`, as `scatter` requires.
- helper: expand_scatter_index
  args: (Tensor index, Tensor source, int dim)
  output: Tensor(out)
  composite: |
    shape = [source.shape[d] if d == dim % source.ndim else 1 for d in range(source.ndim)]
    out = expand(reshape(index.long(), shape), source.shape)

- op: index_copy
  args: (Tensor x, int dim, Tensor index, Tensor source)
  output: Tensor(out)
  kernel: {func: aten.index_copy}
  non_differentiable: index
  composite: out = scatter(x, dim, expand_scatter_index(index, source, dim), source)
  backward: index_copy_grad

- backward_op: index_copy_grad
  complex: true
  composite: |
    x_grad = index_fill(out_grad, dim, index, 0)
    source_grad = reshape(index_select(out_grad, dim, index), source.shape)

- op: index_fill_int_scalar
  args: (Tensor x, int dim, Tensor index, Scalar value)
  output: Tensor(out)
  kernel: {func: aten.index_fill.int_Scalar}
  non_differentiable: index
  composite: out = masked_fill(x, make_index_mask(x, dim, index), value)
  backward: index_fill_int_scalar_grad

- backward_op: index_fill_int_scalar_grad
  complex: true
  composite: x_grad = index_fill(out_grad, dim, index, 0)

- op: index_fill_int_tensor
  args: (Tensor x, int dim, Tensor index, Tensor value)
  output: Tensor(out)
  kernel: {func: aten.index_fill.int_Tensor}
  non_differentiable: index
  composite: out = where(make_index_mask(x, dim, index), value.to(x.dtype), x)
  backward: index_fill_int_tensor_grad

- backward_op: index_fill_int_tensor_grad
  complex: true
  composite: |
    x_grad = index_fill(out_grad, dim, index, 0)
    value_grad = where(make_index_mask(x, dim, index), out_grad, 0)

- helper: make_index_mask
  args: (Tensor x, int dim, Tensor index)
  output: Tensor(out)
  composite: |
    index_mask = index_put(zeros([x.shape[dim] if x.ndim else 1], dtype=bool, device=x.device), [flatten(index)], ones([], dtype=bool, device=x.device))
    out = reshape(index_mask, [x.shape[d] if d == dim % x.ndim else 1 for d in range(x.ndim)])

- op: _unsafe_index_tensor
  args: (Tensor x, Tensor?[] indices)
  output: Tensor(out)
  kernel: {func: aten._unsafe_index.Tensor}
  non_differentiable: indices
  composite: out = index(x, indices)
  backward: index_tensor_grad

- op: _unsafe_index_put
  args: (Tensor x, Tensor?[] indices, Tensor values, bool accumulate = False)
  output: Tensor(out)
  kernel: {func: aten._unsafe_index_put}
  non_differentiable: indices
  composite: out = index_put(x, indices, values, accumulate)
  backward: index_put_grad

- op: _index_put_impl
  args: (Tensor x, Tensor?[] indices, Tensor values, bool accumulate = False, bool unsafe = False)
  output: Tensor(out)
  kernel: {func: aten._index_put_impl}
  non_differentiable: indices
  composite: out = index_put(x, indices, values, accumulate)
  backward: index_put_grad

- op: _unsafe_masked_index
  args: (Tensor x, Tensor mask, Tensor?[] indices, Scalar fill)
  output: Tensor(out)
  kernel: {func: aten._unsafe_masked_index}
  non_differentiable: mask, indices
  backward: _unsafe_masked_index_grad

- backward_op: _unsafe_masked_index_grad
  complex: true
  composite: |
    grad = widen(out_grad)
    x_grad = _unsafe_masked_index_put_accumulate(zeros_like(x, dtype=grad.dtype), mask, indices, grad)

- op: _unsafe_masked_index_put_accumulate
  args: (Tensor x, Tensor mask, Tensor?[] indices, Tensor values)
  output: Tensor(out)
  kernel: {func: aten._unsafe_masked_index_put_accumulate}
  non_differentiable: mask, indices
  backward: _unsafe_masked_index_put_accumulate_grad

- backward_op: _unsafe_masked_index_put_accumulate_grad
  complex: true
  composite: |
    x_grad = out_grad
    values_grad = _unsafe_masked_index(out_grad, mask, indices, 0)

- op: take
  args: (Tensor x, Tensor index)
  output: Tensor(out)
  kernel: {func: aten.take}
  non_differentiable: index
  composite: out = reshape(aten.index(flatten(x), [flatten(index)]), index.shape)
  backward: take_grad

- backward_op: take_grad
  complex: true
  composite: |
    grad = widen(out_grad)
    x_grad = put(zeros_like(x, dtype=grad.dtype), index, grad, True)

- op: put
  args: (Tensor x, Tensor index, Tensor source, bool accumulate = False)
  output: Tensor(out)
  kernel: {func: aten.put}
  non_differentiable: index
  composite: out = reshape(index_put(flatten(x), [flatten(index)], flatten(source), accumulate), x.shape)
  backward: put_grad

- backward_op: put_grad
  complex: true
  composite: |
    x_grad = out_grad if accumulate else put(out_grad, index, zeros_like(source))
    source_grad = reshape(take(out_grad, index), source.shape)

- op: masked_select
  args: (Tensor x, Tensor mask)
  output: Tensor(out)
  kernel: {func: aten.masked_select}
  non_differentiable: mask
  verify: {mask: {dtype: bool}}
  composite: |
    shape = broadcast_shapes(x.shape, mask.shape)
    out = index(flatten(expand(x, shape)), [flatten(expand(mask, shape))])
  backward: masked_select_grad

- backward_op: masked_select_grad
  complex: true
  composite: x_grad = masked_scatter(zeros(broadcast_shapes(x.shape, mask.shape), dtype=x.dtype, device=x.device), mask, out_grad)

- op: masked_scatter
  args: (Tensor x, Tensor mask, Tensor source)
  output: Tensor(out)
  kernel: {func: aten.masked_scatter}
  non_differentiable: mask
  backward: masked_scatter_grad

- backward_op: masked_scatter_grad
  complex: true
  composite: |
    x_grad = where(mask, 0, out_grad)
    # A cumulative sum of the mask keeps all shapes static. Index 0 receives the unselected
    # elements.
    flat_mask = flatten(expand(mask, out_grad.shape))
    padded_grad = zeros([source.numel() + 1], dtype=source.dtype, device=source.device)
    source_grad = reshape(scatter(padded_grad, 0, cumsum(flat_mask, 0) * flat_mask, flatten(out_grad))[1:], source.shape)

- op: nonzero
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.nonzero}
  traits: discrete

- op: nonzero_static
  args: (Tensor x, *, int size, int fill_value = -1)
  output: Tensor(out)
  kernel: {func: aten.nonzero_static}
  traits: discrete
  verify: {size: {values: [1, 3, 40]}}
  composite: |
    # The k-th nonzero element is at the first index where the cumulative count reaches k.
    flat_indices = searchsorted(cumsum(flatten(x != 0), 0), arange(size, device=x.device) + 1)[:, None]
    coordinates = [flat_indices // max(prod(x.shape[d + 1 :]), 1) % max(x.shape[d], 1) for d in range(x.ndim)]
    out = where(flat_indices < x.numel(), cat([flat_indices[:, :0]] + coordinates, 1), fill_value)

- op: repeat_interleave_tensor
  args: (Tensor repeats, *, int? output_size = None)
  output: Tensor(out)
  kernel: {func: aten.repeat_interleave.Tensor}
  traits: discrete
