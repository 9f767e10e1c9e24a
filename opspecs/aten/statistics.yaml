# Variances, norms and distances.

- op: var_correction
  args: (Tensor x, int[]? dim = None, *, Scalar? correction = None, bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.var.correction}
  backward: var_correction_grad

- backward_op: var_correction_grad
  complex: true
  composite: x_grad = compute_variance_grad(out_grad, x, dim, correction, keepdim)

- op: std_correction
  args: (Tensor x, int[]? dim = None, *, Scalar? correction = None, bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.std.correction}
  composite: out = sqrt(var(x, dim, correction=correction, keepdim=keepdim))
  backward: std_correction_grad

- backward_op: std_correction_grad
  complex: true
  composite: x_grad = compute_variance_grad(divide_or_zero(out_grad, 2 * out), x, dim, correction, keepdim)

- op: var_mean_correction
  args: (Tensor x, int[]? dim = None, *, Scalar? correction = None, bool keepdim = False)
  output: Tensor(variance), Tensor(average)
  kernel: {func: aten.var_mean.correction}
  composite: |
    variance = var(x, dim, correction=correction, keepdim=keepdim)
    average = mean(x, dim, keepdim)
  backward: var_mean_correction_grad

- backward_op: var_mean_correction_grad
  complex: true
  composite: |
    dispersion_grad = None if variance_grad is None else compute_variance_grad(variance_grad, x, dim, correction, keepdim)
    x_grad = add_mean_grad(dispersion_grad, average_grad, x, dim, keepdim) if average_grad is not None else dispersion_grad

- op: std_mean_correction
  args: (Tensor x, int[]? dim = None, *, Scalar? correction = None, bool keepdim = False)
  output: Tensor(deviation), Tensor(average)
  kernel: {func: aten.std_mean.correction}
  composite: |
    deviation = std(x, dim, correction=correction, keepdim=keepdim)
    average = mean(x, dim, keepdim)
  backward: std_mean_correction_grad

- backward_op: std_mean_correction_grad
  complex: true
  composite: |
    dispersion_grad = None if deviation_grad is None else compute_variance_grad(divide_or_zero(deviation_grad, 2 * deviation), x, dim, correction, keepdim)
    x_grad = add_mean_grad(dispersion_grad, average_grad, x, dim, keepdim) if average_grad is not None else dispersion_grad

- helper: compute_variance_grad
  args: (Tensor grad, Tensor x, int[]? dim, Scalar? correction, bool keepdim)
  output: Tensor(out)
  composite: |
    degrees_of_freedom = reduced_count(x, dim) - (1.0 if correction is None else float(correction))
    widened = widen(x)
    out = restore_reduced_dims(widen(grad), x, dim, keepdim) * 2 / degrees_of_freedom * (widened - mean(widened, dim, True))

- helper: add_mean_grad
  args: (Tensor? dispersion_grad, Tensor grad, Tensor x, int[]? dim, bool keepdim)
  output: Tensor(out)
  composite: |
    mean_grad = restore_reduced_dims(grad, x, dim, keepdim) / reduced_count(x, dim)
    out = mean_grad if dispersion_grad is None else dispersion_grad + mean_grad

- helper: var
  args: (Tensor x, int[]? dim = None, bool unbiased = True, bool keepdim = False)
  output: Tensor(out)
  composite: out = aten.var.correction(x, dim, correction=1 if unbiased else 0, keepdim=keepdim)

- helper: std
  args: (Tensor x, int[]? dim = None, bool unbiased = True, bool keepdim = False)
  output: Tensor(out)
  composite: out = aten.std.correction(x, dim, correction=1 if unbiased else 0, keepdim=keepdim)

- op: linalg_vector_norm
  args: (Tensor x, Scalar ord = 2, int[]? dim = None, bool keepdim = False, *, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten.linalg_vector_norm}
  verify: {ord: {values: [2, 1, 3, 0.5, inf]}}
  backward: linalg_vector_norm_grad

- backward_op: linalg_vector_norm_grad
  complex: true
  composite: x_grad = compute_norm_grad(out_grad, x, out, ord, dim, keepdim)

- op: norm_scalar
  args: (Tensor x, Scalar p = 2)
  output: Tensor(out)
  kernel: {func: aten.norm.Scalar}
  composite: out = linalg_vector_norm(x, p)
  backward: norm_scalar_grad

- backward_op: norm_scalar_grad
  complex: true
  composite: x_grad = compute_norm_grad(out_grad, x, out, p, None, False)

- op: norm_scalaropt_dim
  args: (Tensor x, Scalar? p, int[] dim, bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.norm.ScalarOpt_dim}
  composite: out = linalg_vector_norm(x, 2 if p is None else p, dim, keepdim)
  backward: norm_scalaropt_dim_grad

- backward_op: norm_scalaropt_dim_grad
  complex: true
  composite: x_grad = compute_norm_grad(out_grad, x, out, 2 if p is None else p, dim, keepdim)

- op: norm_scalaropt_dtype
  args: (Tensor x, Scalar? p, *, ScalarType dtype)
  output: Tensor(out)
  kernel: {func: aten.norm.ScalarOpt_dtype}
  composite: out = linalg_vector_norm(x, 2 if p is None else p, dtype=dtype)
  backward: norm_scalaropt_dtype_grad

- backward_op: norm_scalaropt_dtype_grad
  complex: true
  composite: x_grad = compute_norm_grad(out_grad, x, out, 2 if p is None else p, None, False)

- op: norm_scalaropt_dim_dtype
  args: (Tensor x, Scalar? p, int[] dim, bool keepdim, *, ScalarType dtype)
  output: Tensor(out)
  kernel: {func: aten.norm.ScalarOpt_dim_dtype}
  composite: out = linalg_vector_norm(x, 2 if p is None else p, dim, keepdim, dtype=dtype)
  backward: norm_scalaropt_dim_grad

- helper: norm
  args: (Tensor x, Scalar p = 2, int[]? dim = None, bool keepdim = False)
  output: Tensor(out)
  composite: out = linalg_vector_norm(x, p, dim, keepdim)

- helper: vector_norm
  args: (Tensor x, Scalar ord = 2, int[]? dim = None, bool keepdim = False)
  output: Tensor(out)
  composite: out = linalg_vector_norm(x, ord, dim, keepdim)

- helper: compute_norm_grad
  args: (Tensor grad, Tensor x, Tensor norm, float p, int[]? dim, bool keepdim)
  output: Tensor(out)
  composite: |
    derivative = compute_norm_derivative(x.to(promote_types(x.dtype, norm.dtype)), restore_reduced_dims(norm, x, dim, keepdim), p)
    if abs(p) == inf:
        derivative = derivative / clamp_min(sum(derivative != 0, dim, True), 1)
    out = restore_reduced_dims(grad, x, dim, keepdim) * derivative

# The subgradient at zero is 0. For infinite `p`, each extremal element gets the full derivative,
# and the caller divides by their count.
- helper: compute_norm_derivative
  args: (Tensor x, Tensor norm, float p)
  output: Tensor(out)
  composite: |
    if p == 2:
        out = divide_or_zero(x, norm)
    elif p == 1:
        out = compute_sgn(x)
    elif p == 0:
        out = zeros_like(x)
    elif abs(p) == inf:
        out = where((abs(x) == norm) | isnan(x), compute_sgn(x), 0)
    else:
        is_zero = (x == 0) | (norm == 0)
        ratio = where(is_zero, 1, abs(x)) / where(is_zero, 1, norm)
        out = where(is_zero, 0, compute_sgn(x) * ratio ** (p - 1))

- op: dist
  args: (Tensor x, Tensor other, Scalar p = 2)
  output: Tensor(out)
  kernel: {func: aten.dist}
  composite: out = linalg_vector_norm(x - other, p)
  backward: dist_grad

- backward_op: dist_grad
  complex: true
  composite: |
    x_grad = compute_norm_grad(out_grad, x - other, out, p, None, False)
    other_grad = -x_grad

- op: renorm
  args: (Tensor x, Scalar p, int dim, Scalar maxnorm)
  output: Tensor(out)
  kernel: {func: aten.renorm}
  verify: {p: {values: [2, 1]}, maxnorm: {values: [1.0]}}
  composite: |
    norms = linalg_vector_norm(widen(x), p, list_dims_except(x, dim), True)
    out = (x * where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)).to(x.dtype)
  backward: renorm_grad

- backward_op: renorm_grad
  composite: |
    dims, widened, grad = list_dims_except(x, dim), widen(x), widen(out_grad)
    norms = linalg_vector_norm(widened, p, dims, True)
    scale = 1 / (norms + 1e-7)
    norm_grad = compute_norm_grad(sum(grad * widened, dims, True), widened, norms, p, dims, True)
    x_grad = where(norms > maxnorm, maxnorm * scale * (grad - scale * norm_grad), grad)

- op: _euclidean_dist
  args: (Tensor x1, Tensor x2)
  output: Tensor(out)
  kernel: {func: aten._euclidean_dist}
  verify: {x1: {shape: [rows, width]}, x2: {shape: [others, width]}}
  composite: out = _cdist_forward(x1, x2, 2.0, None)
  backward: _euclidean_dist_grad

- backward_op: _euclidean_dist_grad
  composite: |
    grad_over_distance = divide_or_zero(out_grad, out)
    x1_grad = x1 * sum(grad_over_distance, [-1], True) - grad_over_distance @ x2
    x2_grad = x2 * sum(grad_over_distance.mT, [-1], True) - grad_over_distance.mT @ x1

- op: _cdist_forward
  args: (Tensor x1, Tensor x2, float p, int? compute_mode)
  output: Tensor(out)
  kernel: {func: aten._cdist_forward}
  verify: {x1: {shape: [rows, width]}, x2: {shape: [others, width]}, p: {values: [2.0, 1.0, 3.0]}, compute_mode: {values: [None]}}
  backward: _cdist_forward_grad

- backward_op: _cdist_forward_grad
  invoke: |
    x1_grad = _cdist_backward(contiguous(out_grad), x1, x2, p, out)
    x2_grad = _cdist_backward(contiguous(out_grad.mT), x2, x1, p, contiguous(out.mT))

- op: _cdist_backward
  args: (Tensor grad_output, Tensor x1, Tensor x2, float p, Tensor cdist)
  output: Tensor(out)
  kernel: {func: aten._cdist_backward}
  composite: out = sum(grad_output[..., None] * compute_norm_derivative(x1[..., None, :] - x2[..., None, :, :], cdist[..., None], p), [-2])

- op: _pdist_forward
  args: (Tensor x, float p = 2.0)
  output: Tensor(out)
  kernel: {func: aten._pdist_forward}
  verify: {x: {shape: [rows, width]}, p: {values: [2.0, 1.0, 3.0]}}
  backward: _pdist_forward_grad

- backward_op: _pdist_forward_grad
  invoke: aten._pdist_backward(out_grad, x, p, out)

- op: _pdist_backward
  args: (Tensor grad_output, Tensor x, float p, Tensor pdist)
  output: Tensor(out)
  kernel: {func: aten._pdist_backward}
  composite: |
    # `pair_index` maps each ordered pair of rows to its 1-based index in `pdist`. Index 0, the zero
    # padding, is for a row paired with itself.
    rows = arange(x.shape[0], device=x.device)
    low, high = minimum(rows[:, None], rows), maximum(rows[:, None], rows)
    pair_index = where(low == high, 0, low * (2 * x.shape[0] - 3 - low) // 2 + high)
    out = _cdist_backward(take(constant_pad_nd(grad_output, [1, 0]), pair_index), x, x, p, take(constant_pad_nd(pdist, [1, 0]), pair_index))

- helper: list_dims_except
  args: (Tensor x, int dim)
  output: int[](out)
  composite: out = [d for d in range(x.ndim) if d != dim % x.ndim]
