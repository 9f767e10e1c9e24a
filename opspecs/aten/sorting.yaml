# Sorting, order statistics and cumulative ops.

- op: sort
  args: (Tensor x, int dim = -1, bool descending = False)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.sort}
  non_differentiable: indices
  backward: sort_grad

- backward_op: sort_grad
  composite: x_grad = scatter(zeros_like(x), dim, indices, values_grad)

- op: sort_stable
  args: (Tensor x, *, bool? stable, int dim = -1, bool descending = False)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.sort.stable}
  non_differentiable: indices
  backward: sort_grad

- op: topk
  args: (Tensor x, int k, int dim = -1, bool largest = True, bool sorted = True)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.topk}
  non_differentiable: indices
  backward: sort_grad

- op: kthvalue
  args: (Tensor x, int k, int dim = -1, bool keepdim = False)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.kthvalue}
  non_differentiable: indices
  backward: max_dim_grad

- op: mode
  args: (Tensor x, int dim = -1, bool keepdim = False)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.mode}
  non_differentiable: indices
  backward: max_dim_grad

- op: median_dim
  args: (Tensor x, int dim, bool keepdim = False)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.median.dim}
  non_differentiable: indices
  backward: max_dim_grad

- op: nanmedian_dim
  args: (Tensor x, int dim, bool keepdim = False)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.nanmedian.dim}
  non_differentiable: indices
  backward: max_dim_grad

- op: median
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.median}
  backward: max_grad

- op: nanmedian
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.nanmedian}
  backward: max_grad

- helper: argsort
  args: (Tensor x, int dim = -1, bool descending = False)
  output: Tensor(out)
  composite: out = sort(x, dim, descending)[1]

- op: searchsorted_tensor
  args: (Tensor sorted_sequence, Tensor x, *, bool out_int32 = False, bool right = False, str? side = None, Tensor? sorter = None)
  output: Tensor(out)
  kernel: {func: aten.searchsorted.Tensor}
  traits: discrete

- op: bucketize_tensor
  args: (Tensor x, Tensor boundaries, *, bool out_int32 = False, bool right = False)
  output: Tensor(out)
  kernel: {func: aten.bucketize.Tensor}
  traits: discrete

- op: cummax
  args: (Tensor x, int dim)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.cummax}
  non_differentiable: indices
  backward: cummax_grad

- backward_op: cummax_grad
  composite: |
    grad = widen(values_grad)
    x_grad = scatter_add(zeros_like(x, dtype=grad.dtype), dim, indices, grad)

- op: cummin
  args: (Tensor x, int dim)
  output: Tensor(values), Tensor(indices)
  kernel: {func: aten.cummin}
  non_differentiable: indices
  backward: cummax_grad

- helper: compute_reverse_cumsum
  args: (Tensor x, int dim)
  output: Tensor(out)
  composite: out = flip(cumsum(flip(x, [dim]), dim), [dim])

- op: cumprod
  args: (Tensor x, int dim, *, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten.cumprod}
  backward: cumprod_grad

- backward_op: cumprod_grad
  complex: true
  max_order: 2
  composite: |
    # The gradient of a factor sums the products that exclude it. They are computed by division, in
    # float64 to avoid underflow. For the first two factors that are too small to divide by, the
    # products are recomputed without the factor. A third such factor matters from order 3 on.
    factors = conj(x.to(promote_types(out.dtype, float64)))
    grad = out_grad.to(factors.dtype)
    is_small = abs(factors) < sqrt(finfo(float64).tiny)
    small_factor_rank = cumsum(is_small, dim) * is_small
    first_small_grad = compute_reverse_cumsum(grad * cumprod(where(small_factor_rank == 1, 1, factors), dim), dim)
    second_small_grad = compute_reverse_cumsum(grad * cumprod(where(small_factor_rank == 2, 1, factors), dim), dim)
    quotient_grad = compute_reverse_cumsum(grad * cumprod(factors, dim), dim) / where((factors == 0) | (small_factor_rank == 1) | (small_factor_rank == 2), 1, factors)
    x_grad = where(small_factor_rank == 1, first_small_grad, where(small_factor_rank == 2, second_small_grad, quotient_grad))

- op: logcumsumexp
  args: (Tensor x, int dim)
  output: Tensor(out)
  kernel: {func: aten.logcumsumexp}
  backward: logcumsumexp_grad

- backward_op: logcumsumexp_grad
  max_order: 2
  composite: |
    # The sums are computed in log space, so the gradient is written as the difference of two
    # positive terms. float64 limits the cancellation in that difference and the rounding of large
    # sums.
    grad, widened = out_grad.double(), x.double()
    log_sums = out if x.dtype == float64 else logcumsumexp(widened, dim)
    log_sums = where(log_sums == -inf, 0, log_sums)
    shift = 2 * abs(detach(grad)) + sqrt(finfo(float64).tiny)
    shifted_grad = exp(widened + compute_reverse_logcumsumexp(log(grad + shift) - log_sums, dim))
    x_grad = shifted_grad - exp(widened + compute_reverse_logcumsumexp(log(shift) - log_sums, dim))

- helper: compute_reverse_logcumsumexp
  args: (Tensor x, int dim)
  output: Tensor(out)
  composite: out = flip(logcumsumexp(flip(x, [dim]), dim), [dim])

- op: histc
  args: (Tensor x, int bins = 100, Scalar min = 0, Scalar max = 0)
  output: Tensor(out)
  kernel: {func: aten.histc}
  traits: discrete

- op: _unique2
  args: (Tensor x, bool sorted = True, bool return_inverse = False, bool return_counts = False)
  output: Tensor(out), Tensor(inverse), Tensor(counts)
  kernel: {func: aten._unique2}
  traits: discrete

- op: bincount
  args: (Tensor x, Tensor? weights = None, int minlength = 0)
  output: Tensor(out)
  kernel: {func: aten.bincount}
  traits: discrete
