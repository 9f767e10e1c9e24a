# Elementwise functions, reductions and statistics that PyTorch composes from other ops.

- helper: torch_positive
  args: (Tensor input)
  composite: out = input

- helper: torch_conj_physical
  args: (Tensor input)
  composite: out = conj(input)

- helper: torch_true_divide
  args: (Tensor input, Tensor other)
  composite: out = input / other

- helper: torch_true_divide
  args: (Tensor input, Scalar other)
  composite: out = input / other

- helper: shared_cast_to_double
  args: (Tensor input)
  composite: out = cast(input, promote_types(input.dtype, float64))

- helper: torch_float_power
  args: (Tensor input, Tensor exponent)
  composite: out = shared.cast_to_double(input) ** shared.cast_to_double(exponent)

- helper: torch_float_power
  args: (Tensor input, Scalar exponent)
  composite: out = shared.cast_to_double(input) ** exponent

- helper: torch_float_power
  args: (Scalar input, Tensor exponent)
  composite: out = input ** shared.cast_to_double(exponent)

- helper: torch_heaviside
  args: (Tensor input, Tensor values)
  composite: out = detach(where(input == 0, values, cast(input > 0, input.dtype)))

- helper: torch_isposinf
  args: (Tensor input)
  composite: out = isinf(input) & (input > 0)

- helper: torch_isneginf
  args: (Tensor input)
  composite: out = isinf(input) & (input < 0)

- helper: torch_isreal
  args: (Tensor input)
  composite: out = imag(input) == 0 if is_complex(input) else ones_like(input, dtype=torch.bool)

- helper: torch_isclose
  args: (Tensor input, Tensor other, float rtol = 1e-5, float atol = 1e-8, bool equal_nan = False)
  composite: |
    error = abs(input - other)
    is_close = (input == other) | (isfinite(error) & (error <= atol + abs(rtol * other)))
    out = is_close | (isnan(input) & isnan(other)) if equal_nan else is_close

- helper: torch_isin
  args: (Tensor elements, Tensor test_elements, *, bool assume_unique = False, bool invert = False)
  composite: |
    is_member = any(elements[..., None] == torch.ravel(test_elements), -1)
    out = ~is_member if invert else is_member

- helper: torch_count_nonzero
  args: (Tensor input, int? dim = None)
  composite: out = sum(input != 0) if dim is None else sum(input != 0, [dim])

- helper: torch_logspace
  args: (Scalar start, Scalar end, int steps, float base = 10.0, *, ScalarType? dtype = None, Device? device = None)
  composite: |
    powers = base ** linspace(start, end, steps, dtype=float64, device=device)
    out = cast(powers, shared.resolve_dtype(dtype))

- helper: shared_resolve_dtype
  args: (ScalarType? dtype)
  output: ScalarType(out)
  composite: out = empty([0]).dtype if dtype is None else dtype

- helper: torch_nanmean
  args: (Tensor input, int[]? dim = None, bool keepdim = False, *, ScalarType? dtype = None)
  composite: out = nansum(input, dim, keepdim, dtype=dtype) / sum(~isnan(input), dim, keepdim)

- helper: torch_var_mean
  args: (Tensor input, int[]? dim, bool unbiased, bool keepdim = False)
  output: Tensor(variance), Tensor(average)
  composite: variance, average = var_mean(input, dim, correction=1 if unbiased else 0, keepdim=keepdim)

- helper: torch_var_mean
  args: (Tensor input, bool unbiased)
  output: Tensor(variance), Tensor(average)
  composite: variance, average = var_mean(input, correction=1 if unbiased else 0)

- helper: torch_std_mean
  args: (Tensor input, int[]? dim, bool unbiased, bool keepdim = False)
  output: Tensor(deviation), Tensor(average)
  composite: deviation, average = std_mean(input, dim, correction=1 if unbiased else 0, keepdim=keepdim)

- helper: torch_std_mean
  args: (Tensor input, bool unbiased)
  output: Tensor(deviation), Tensor(average)
  composite: deviation, average = std_mean(input, correction=1 if unbiased else 0)

- helper: shared_compute_quantile
  args: (Tensor input, Tensor q, int? dim, bool keepdim, str interpolation, bool ignores_nan)
  composite: |
    if interpolation not in ["linear", "lower", "higher", "midpoint", "nearest"]:
        unsupported("pass interpolation 'linear', 'lower', 'higher', 'midpoint' or 'nearest'")
    rows = sort(torch.ravel(input) if dim is None else movedim(torch.atleast_1d(input), dim, -1))[0]
    last = rows.shape[-1] - 1
    # NaN sorts last, so the last rank propagates it.
    nan_count = sum(isnan(rows), [-1], True)
    ranks = torch.ravel(q) * clamp_min(last - nan_count, 0) if ignores_nan else where(nan_count > 0, last, torch.ravel(q) * last)
    below = (ceil(ranks) if interpolation == "higher" else round(ranks) if interpolation == "nearest" else ranks).long()
    values = gather(rows, -1, below)
    if interpolation in ["linear", "midpoint"]:
        values = lerp(values, gather(rows, -1, ceil(ranks).long()), ranks - below if interpolation == "linear" else full_like(ranks, 0.5))
    shape = rows.shape[:-1] if not keepdim else [1] * input.ndim if dim is None else kept_shape(input, [dim])
    out = reshape(movedim(values, -1, 0), q.shape + shape)

- helper: torch_quantile
  args: (Tensor input, Tensor q, int? dim = None, bool keepdim = False, *, str interpolation = "linear")
  composite: out = shared.compute_quantile(input, q, dim, keepdim, interpolation, False)

- helper: torch_quantile
  args: (Tensor input, float q, int? dim = None, bool keepdim = False, *, str interpolation = "linear")
  composite: out = shared.compute_quantile(input, new_full(input, [], q), dim, keepdim, interpolation, False)

- helper: torch_nanquantile
  args: (Tensor input, Tensor q, int? dim = None, bool keepdim = False, *, str interpolation = "linear")
  composite: out = shared.compute_quantile(input, q, dim, keepdim, interpolation, True)

- helper: torch_nanquantile
  args: (Tensor input, float q, int? dim = None, bool keepdim = False, *, str interpolation = "linear")
  composite: out = shared.compute_quantile(input, new_full(input, [], q), dim, keepdim, interpolation, True)

- helper: torch_cov
  args: (Tensor input, *, int correction = 1, Tensor? fweights = None, Tensor? aweights = None)
  composite: |
    samples = torch.atleast_2d(input)
    if aweights is not None:
        weights = apply_affine(aweights, fweights, None)
    else:
        weights = new_ones(samples, samples.shape[1:]) if fweights is None else cast(fweights, samples.dtype)
    total = sum(weights)
    centered = samples - sum(samples * weights, [1], True) / total
    degrees_of_freedom = total - correction if aweights is None else total - correction * sum(weights * aweights) / total
    out = squeeze(centered @ mH(centered * weights) / clamp_min(degrees_of_freedom, 0))

- helper: torch_corrcoef
  args: (Tensor input)
  composite: |
    covariance = torch.cov(input)
    if covariance.ndim == 0:
        out = covariance / covariance
    else:
        deviations = sqrt(diagonal(covariance))
        out = clamp(covariance / deviations[:, None] / deviations, -1, 1)

- helper: shared_average_neighbors
  args: (Tensor y, int dim)
  composite: out = (slice(y, dim, 1) + slice(y, dim, 0, -1)) / 2

- helper: shared_compute_spacing
  args: (Tensor y, Tensor x, int dim)
  composite: |
    points = reshape(x, [x.numel()] + [1] * (y.ndim - dim % y.ndim - 1)) if x.ndim == 1 else x
    out = torch.diff(points, 1, dim % y.ndim - y.ndim)

- helper: torch_trapezoid
  args: (Tensor y, Tensor x, *, int dim = -1)
  composite: out = sum(shared.average_neighbors(y, dim) * shared.compute_spacing(y, x, dim), [dim])

- helper: torch_trapezoid
  args: (Tensor y, *, float dx = 1, int dim = -1)
  composite: out = sum(shared.average_neighbors(y, dim), [dim]) * dx

- helper: torch_cumulative_trapezoid
  args: (Tensor y, Tensor x, *, int dim = -1)
  composite: out = cumsum(shared.average_neighbors(y, dim) * shared.compute_spacing(y, x, dim), dim)

- helper: torch_cumulative_trapezoid
  args: (Tensor y, *, float dx = 1, int dim = -1)
  composite: out = cumsum(shared.average_neighbors(y, dim) * dx, dim)

- helper: torch_cdist
  args: (Tensor x1, Tensor x2, float p = 2.0, str compute_mode = "use_mm_for_euclid_dist_if_necessary")
  composite: |
    is_large = x1.shape[-2] > 25 or x2.shape[-2] > 25
    batch_shape = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    left, right = contiguous(expand(x1, batch_shape + x1.shape[-2:])), contiguous(expand(x2, batch_shape + x2.shape[-2:]))
    if p == 2 and (compute_mode == "use_mm_for_euclid_dist" or compute_mode == "use_mm_for_euclid_dist_if_necessary" and is_large):
        out = _euclidean_dist(left, right)
    else:
        out = _cdist_forward(left, right, p, 2)

- helper: torch_pdist
  args: (Tensor input, float p = 2)
  composite: out = _pdist_forward(contiguous(input), p)

# First-order differences at the two ends of `dim`, and central differences between them.
- helper: shared_estimate_derivative
  args: (Tensor input, int dim, float spacing)
  composite: |
    first, last = narrow(input, dim, 1, 1) - narrow(input, dim, 0, 1), slice(input, dim, -1) - slice(input, dim, -2, -1)
    out = cat([first, (slice(input, dim, 2) - slice(input, dim, 0, -2)) / 2, last], dim) / spacing

- helper: torch_gradient
  args: (Tensor input, *, float spacing = 1, int[]? dim = None, int edge_order = 1)
  output: Tensor[](out)
  composite: |
    if edge_order != 1:
        unsupported("pass edge_order=1")
    out = [shared.estimate_derivative(input, axis, spacing) for axis in (range(input.ndim) if dim is None else dim)]
