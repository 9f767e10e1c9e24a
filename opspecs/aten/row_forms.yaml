# Decompositions for kernel fusion: a fused kernel computes `row_form_NAME` instead of the op NAME.
# The inputs are always non-empty, real floating-point tensors.

- helper: row_form_hardtanh
  args: (Tensor x, Scalar min_val, Scalar max_val)
  output: Tensor(out)
  composite: out = clamp(x, min_val, max_val)

- helper: row_form_var_correction
  args: (Tensor x, int[]? dim, Scalar? correction, bool keepdim)
  output: Tensor(out)
  composite: |
    degrees_of_freedom = reduced_count(x, dim) - (1.0 if correction is None else float(correction))
    centered = x - mean(x, dim, True)
    out = sum(centered * centered, dim, keepdim) / max(degrees_of_freedom, 0.0)

- helper: row_form_logsumexp
  args: (Tensor x, int[] dim, bool keepdim)
  output: Tensor(out)
  composite: |
    row_max = amax(x, dim, True)
    shift = where(abs(row_max) == inf, 0, row_max)
    total = log(sum(exp(x - shift), dim, True)) + shift
    out = total if keepdim else sum(total, dim)

- helper: row_form_linalg_vector_norm
  args: (Tensor x, Scalar ord, int[]? dim, bool keepdim, ScalarType? dtype)
  output: Tensor(out)
  composite: |
    if dtype is None and float(ord) == 2:
        out = sqrt(sum(x * x, dim, keepdim))
    elif dtype is None and float(ord) == 1:
        out = sum(abs(x), dim, keepdim)
    else:
        out = unsupported("only vector norms with ord=1 or ord=2 and no dtype can be fused")

- helper: row_form_nan_to_num
  args: (Tensor x, float? nan, float? posinf, float? neginf)
  output: Tensor(out)
  composite: |
    largest = finfo(widen(x.dtype)).max
    bounded = where(x == inf, largest if posinf is None else posinf, where(x == -inf, -largest if neginf is None else neginf, x))
    out = where(isnan(x), 0.0 if nan is None else nan, bounded)

- helper: row_form_asinh
  args: (Tensor x)
  output: Tensor(out)
  composite: |
    # Above 1e9, asinh(x) equals log(2 * x) in float64, and x * x may overflow.
    magnitude = abs(x)
    is_large = magnitude > 1e9
    logarithm = log1p(where(is_large, magnitude - 1, magnitude + x * x / (1 + sqrt(1 + x * x))))
    result = where(is_large, logarithm + 0.6931471805599453, logarithm)
    out = where(magnitude < 1e-20, x, where(x < 0, -result, result))
