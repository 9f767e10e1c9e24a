# Sums, means, products and extrema.

# Reinserts the dimensions of `x` that the reduction removed, with size 1.
- helper: restore_reduced_dims
  args: (Tensor reduced, Tensor x, int[]? dim, bool keepdim)
  output: Tensor(out)
  composite: out = reduced if keepdim else reshape(reduced, kept_shape(x, dim))

- op: sum
  args: (Tensor x, *, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten.sum}
  backward: sum_grad

- backward_op: sum_grad
  complex: true
  composite: x_grad = out_grad

- op: sum_dim_intlist
  args: (Tensor x, int[]? dim, bool keepdim = False, *, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten.sum.dim_IntList}
  backward: sum_dim_intlist_grad

- backward_op: sum_dim_intlist_grad
  complex: true
  composite: x_grad = restore_reduced_dims(out_grad, x, dim, keepdim)

# The divisor is at least 1, so the second derivative of an empty mean is finite.
- op: mean
  args: (Tensor x, *, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten.mean}
  backward: mean_grad

- backward_op: mean_grad
  complex: true
  composite: x_grad = out_grad / max(x.numel(), 1)

- op: mean_dim
  args: (Tensor x, int[]? dim, bool keepdim = False, *, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten.mean.dim}
  backward: mean_dim_grad

- backward_op: mean_dim_grad
  complex: true
  composite: x_grad = restore_reduced_dims(out_grad, x, dim, keepdim) / max(reduced_count(x, dim), 1)

# Ties share the gradient equally.
- op: amax
  args: (Tensor x, int[] dim = [], bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.amax}
  backward: amax_grad

- backward_op: amax_grad
  composite: x_grad = distribute_grad_over_ties(out_grad, x, out, dim, keepdim)

- op: amin
  args: (Tensor x, int[] dim = [], bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.amin}
  backward: amax_grad

- op: max
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.max}
  composite: out = amax(x, range(x.ndim))
  backward: max_grad

- backward_op: max_grad
  composite: |
    is_tie = is_equal_or_both_nan(x, out)
    x_grad = where(is_tie, out_grad / sum(is_tie), 0)

- op: min
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.min}
  composite: out = amin(x, range(x.ndim))
  backward: max_grad

- op: max_dim
  args: (Tensor x, int dim, bool keepdim = False)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.max.dim}
  non_differentiable: indices
  backward: max_dim_grad

- backward_op: max_dim_grad
  composite: |
    selected_indices = restore_reduced_dims(indices, x, [dim], keepdim)
    x_grad = scatter(zeros_like(x), dim, selected_indices, restore_reduced_dims(values_grad, x, [dim], keepdim))

- op: min_dim
  args: (Tensor x, int dim, bool keepdim = False)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.min.dim}
  non_differentiable: indices
  backward: max_dim_grad

- op: argmax
  args: (Tensor x, int? dim = None, bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.argmax}
  traits: discrete

- op: argmin
  args: (Tensor x, int? dim = None, bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.argmin}
  traits: discrete

- op: logsumexp
  args: (Tensor x, int[] dim, bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.logsumexp}
  backward: logsumexp_grad

- backward_op: logsumexp_grad
  composite: |
    # A row of -inf has gradient 0. `out` is inexact for large values, so the weights are
    # renormalized to sum to 1.
    row_logsumexp = restore_reduced_dims(out, x, dim, keepdim)
    weights = exp(widen(x) - where(row_logsumexp == -inf, 0, detach(row_logsumexp)))
    x_grad = weights * divide_or_zero(restore_reduced_dims(out_grad, x, dim, keepdim), sum(weights, dim, True))

- op: cumsum
  args: (Tensor x, int dim, *, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten.cumsum}
  backward: cumsum_grad

- backward_op: cumsum_grad
  complex: true
  composite: x_grad = flip(cumsum(flip(out_grad, [dim]), dim), [dim])

- op: nansum
  args: (Tensor x, int[]? dim = None, bool keepdim = False, *, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten.nansum}
  backward: nansum_grad

- backward_op: nansum_grad
  composite: x_grad = where(isnan(x), 0, restore_reduced_dims(out_grad, x, dim, keepdim))

- op: aminmax
  args: (Tensor x, *, int? dim = None, bool keepdim = False)
  output: Tensor(min), Tensor(max)
  kernel: {func: aten.aminmax}
  composite: |
    dims = [] if dim is None else [dim]
    min = amin(x, dims, keepdim)
    max = amax(x, dims, keepdim)
  backward: aminmax_grad

- backward_op: aminmax_grad
  composite: |
    dims = [] if dim is None else [dim]
    x_grad = distribute_grad_over_ties(min_grad, x, min, dims, keepdim) + distribute_grad_over_ties(max_grad, x, max, dims, keepdim)

- helper: distribute_grad_over_ties
  args: (Tensor grad, Tensor x, Tensor extremum, int[]? dim, bool keepdim)
  output: Tensor(out)
  composite: |
    is_tie = x == restore_reduced_dims(extremum, x, dim, keepdim)
    out = restore_reduced_dims(grad, x, dim, keepdim) / sum(is_tie, dim, True) * is_tie

- op: prod
  args: (Tensor x, *, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten.prod}
  backward: prod_grad

- backward_op: prod_grad
  complex: true
  composite: x_grad = out_grad * conj(reshape(compute_leave_one_out_product(flatten(x.to(out.dtype)), 0), x.shape))

- op: prod_dim_int
  args: (Tensor x, int dim, bool keepdim = False, *, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten.prod.dim_int}
  backward: prod_dim_int_grad

- backward_op: prod_dim_int_grad
  complex: true
  composite: |
    leave_one_out = compute_leave_one_out_product(x.to(out.dtype), dim) if x.ndim else ones_like(out)
    x_grad = restore_reduced_dims(out_grad, x, [dim], keepdim) * conj(leave_one_out)

# The product of all other elements along `dim`. Dividing the full product would fail at zeros and
# on underflow.
- helper: compute_leave_one_out_product
  args: (Tensor x, int dim)
  output: Tensor(out)
  composite: |
    widened = widen(x)
    out = compute_exclusive_cumprod(widened, dim) * flip(compute_exclusive_cumprod(flip(widened, [dim]), dim), [dim])

- helper: compute_exclusive_cumprod
  args: (Tensor x, int dim)
  output: Tensor(out)
  composite: |
    one = ones(kept_shape(x, [dim]), dtype=x.dtype, device=x.device)
    out = cumprod(slice(cat([one, x], dim), dim, 0, -1), dim)

- op: count_nonzero_dim_intlist
  args: (Tensor x, int[] dim)
  output: Tensor(out)
  kernel: {func: aten.count_nonzero.dim_IntList}
  traits: discrete

- helper: max
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  composite: out = maximum(x, other)

- helper: min
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  composite: out = minimum(x, other)
