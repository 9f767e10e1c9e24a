# Scatter and segment reductions.

- op: scatter_reduce_two
  args: (Tensor x, int dim, Tensor index, Tensor src, str reduce, *, bool include_self = True)
  output: Tensor(out)
  kernel: {func: aten.scatter_reduce.two}
  non_differentiable: index
  verify: {reduce: {values: [sum, prod, mean, amax, amin]}}
  backward: scatter_reduce_two_grad

- backward_op: scatter_reduce_two_grad
  max_order: 2
  composite: x_grad, src_grad = compute_scatter_reduce_grads(out_grad, x, dim, index, src, out, reduce, include_self)

- op: index_reduce
  args: (Tensor x, int dim, Tensor index, Tensor source, str reduce, *, bool include_self = True)
  output: Tensor(out)
  kernel: {func: aten.index_reduce}
  non_differentiable: index
  verify: {reduce: {values: [prod, mean, amax, amin]}}
  composite: out = scatter_reduce(x, dim, expand_scatter_index(index, source, dim), source, reduce, include_self=include_self)
  backward: index_reduce_grad

- backward_op: index_reduce_grad
  max_order: 2
  composite: x_grad, source_grad = compute_scatter_reduce_grads(out_grad, x, dim, expand_scatter_index(index, source, dim), source, out, reduce, include_self)

- op: scatter_reduce
  args: (Tensor x, int dim, Tensor index, Tensor src, *, str reduce)
  output: Tensor(out)
  kernel: {func: aten.scatter.reduce}
  non_differentiable: index
  verify: {reduce: {values: [add, multiply]}}
  composite: out = scatter_reduce(x, dim, index, src, "sum" if reduce == "add" else "prod")

- op: scatter_value_reduce
  args: (Tensor x, int dim, Tensor index, Scalar value, *, str reduce)
  output: Tensor(out)
  kernel: {func: aten.scatter.value_reduce}
  non_differentiable: index
  verify: {reduce: {values: [add, multiply]}}
  composite: out = scatter_reduce(x, dim, index, full_like(index, value, dtype=x.dtype), "sum" if reduce == "add" else "prod")

- helper: compute_scatter_reduce_grads
  args: (Tensor grad, Tensor x, int dim, Tensor index, Tensor src, Tensor result, str reduce, bool include_self)
  output: Tensor(grad_x), Tensor(grad_src)
  composite: |
    # `includes_self` marks where `x` takes part in the reduction. An element that no index refers
    # to keeps its value.
    includes_self = ones_like(x, dtype=bool) if include_self else scatter(ones_like(x, dtype=bool), dim, index, False)
    scattered = crop_to(src, index)
    if reduce == "sum" or reduce == "mean":
        grad_split = grad if reduce == "sum" else grad / clamp_min(count_contributions(includes_self, dim, index, ones_like(index)), 1)
        grad_self, grad_scattered = grad_split, gather(grad_split, dim, index)
    elif reduce == "prod":
        grad_self, grad_scattered = compute_scatter_prod_grads(grad, where(includes_self, x, 1), dim, index, scattered)
    else:
        self_is_extremum, src_is_extremum = includes_self & is_equal_or_both_nan(x, result), is_equal_or_both_nan(scattered, gather(result, dim, index))
        grad_split = grad / clamp_min(count_contributions(self_is_extremum, dim, index, src_is_extremum), 1)
        grad_self, grad_scattered = where(self_is_extremum, grad_split, 0), where(src_is_extremum, gather(grad_split, dim, index), 0)
    grad_x = grad_self if include_self else where(includes_self, grad_self, 0)
    grad_src = pad_to(grad_scattered, src)

# The gradient of a factor is the product of the other factors with the same destination. It is
# computed by division, in float64 to avoid underflow. Zero factors are multiplied separately: with
# two zeros, each gets the other as a factor, which keeps the second order correct.
- helper: compute_scatter_prod_grads
  args: (Tensor grad, Tensor x, int dim, Tensor index, Tensor scattered)
  output: Tensor(grad_self), Tensor(grad_scattered)
  composite: |
    base, factors = x.double(), scattered.double()
    total = grad * scatter_reduce(where(base == 0, 1, base), dim, index, where(factors == 0, 1, factors), "prod")
    zero_count = count_contributions(base == 0, dim, index, factors == 0)
    zero_sum = scatter_add(where(base == 0, base, 0), dim, index, where(factors == 0, factors, 0))
    grad_self = divide_out_factor(base, total, zero_count, zero_sum)
    grad_scattered = divide_out_factor(factors, gather(total, dim, index), gather(zero_count, dim, index), gather(zero_sum, dim, index))

- helper: divide_out_factor
  args: (Tensor factor, Tensor total, Tensor zero_count, Tensor zero_sum)
  output: Tensor(out)
  composite: |
    is_zero = factor == 0
    other_zeros = zero_count - is_zero.long()
    zeros_product = where(other_zeros == 0, 1, where(other_zeros == 1, zero_sum - where(is_zero, factor, 0), 0))
    out = total / where(is_zero, 1, factor) * zeros_product

- helper: count_contributions
  args: (Tensor self_mask, int dim, Tensor index, Tensor src_mask)
  output: Tensor(out)
  composite: out = scatter_add(self_mask.long(), dim, index, src_mask.long())

- helper: is_equal_or_both_nan
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  composite: out = (x == other) | (isnan(x) & isnan(other))

- helper: crop_to
  args: (Tensor x, Tensor reference)
  output: Tensor(out)
  composite: out = reshape(pad_to(x, reference), reference.shape)

- op: segment_reduce
  args: (Tensor data, str reduce, *, Tensor? lengths = None, Tensor? indices = None, Tensor? offsets = None, int axis = 0, bool unsafe = False, Scalar? initial = None)
  output: Tensor(out)
  kernel: {func: aten.segment_reduce}
  non_differentiable: lengths, indices, offsets
  composite: |
    dim = axis % data.ndim
    index, count = compute_segment_indices(data, dim, lengths, offsets)
    shape = data.shape[:dim] + [count + 2] + data.shape[dim + 1 :]
    identity = -inf if reduce == "max" else inf if reduce == "min" else 1.0 if reduce == "prod" else 0.0
    initial_values = full(shape, identity if initial is None else initial, dtype=data.dtype, device=data.device)
    total = scatter_reduce(initial_values, dim, index, data, "sum" if reduce == "mean" else get_scatter_reduction(reduce))
    if reduce == "mean":
        sizes = scatter_add(zeros_like(initial_values), dim, index, ones_like(data))
        total = total / (sizes if initial is None else clamp_min(sizes, 1))
    out = slice(total, dim, 1, -1)
  backward: segment_reduce_grad

- backward_op: segment_reduce_grad
  max_order: 2
  composite: |
    dim = axis % data.ndim
    index, _ = compute_segment_indices(data, dim, lengths, offsets)
    padding = [0, 0] * (data.ndim - 1 - dim) + [1, 1]
    result = constant_pad_nd(out, padding)
    initial_values = full_like(result, 1 if initial is None else initial)
    _, data_grad = compute_scatter_reduce_grads(
        constant_pad_nd(out_grad, padding), initial_values, dim, index, data, result, get_scatter_reduction(reduce), reduce == "prod")

# The 1-based segment index of each element. Indices 0 and count + 1 mark elements outside all
# segments.
- helper: compute_segment_indices
  args: (Tensor data, int dim, Tensor? lengths, Tensor? offsets)
  output: Tensor(index), int(count)
  composite: |
    if offsets is not None:
        bounds = offsets
    elif lengths is not None:
        bounds = cumsum(constant_pad_nd(lengths, [1, 0]), -1)
    else:
        unsupported("segment_reduce requires lengths or offsets")
    rows = expand(arange(data.shape[dim], device=data.device), data.shape[: dim + 1])
    segment_indices = searchsorted(contiguous(bounds), contiguous(rows), right=True)
    index = expand(reshape(segment_indices, segment_indices.shape + [1] * (data.ndim - segment_indices.ndim)), data.shape)
    count = bounds.shape[-1] - 1

- helper: get_scatter_reduction
  args: (str reduce)
  output: str(out)
  composite: out = "amax" if reduce == "max" else "amin" if reduce == "min" else reduce
