# Special functions.

- op: erfc
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.erfc}
  traits: pointwise
  backward: erfc_grad

- backward_op: erfc_grad
  composite: x_grad = out_grad * (-2 / sqrt(pi) * exp(-x * x))

- op: special_erfcx
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_erfcx}
  traits: pointwise
  backward: special_erfcx_grad

- backward_op: special_erfcx_grad
  composite: x_grad = out_grad * (2 * x * out - 2 / sqrt(pi))

- op: erfinv
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.erfinv}
  traits: pointwise
  verify: {x: {range: [-0.9, 0.9]}}
  backward: erfinv_grad

- backward_op: erfinv_grad
  composite: x_grad = out_grad * (sqrt(pi) / 2 * exp(out * out))

- op: special_ndtri
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_ndtri}
  traits: pointwise
  verify: {x: {range: [0.1, 0.9]}}
  backward: special_ndtri_grad

- backward_op: special_ndtri_grad
  composite: x_grad = out_grad * (sqrt(2 * pi) * exp(out * out / 2))

- op: special_log_ndtr
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_log_ndtr}
  traits: pointwise
  backward: special_log_ndtr_grad

- backward_op: special_log_ndtr_grad
  composite: |
    # For large negative `x` the density and the CDF both underflow, so erfcx computes their ratio.
    negative_derivative = sqrt(2 / pi) / special_erfcx(clamp_max(x, 0) * -sqrt(0.5))
    positive_derivative = exp(-square(clamp_min(x, 0)) / 2 - clamp_min(out, -1)) / sqrt(2 * pi)
    x_grad = out_grad * where(x < 0, negative_derivative, positive_derivative)

- op: logit
  args: (Tensor x, float? eps = None)
  output: Tensor(out)
  kernel: {func: aten.logit}
  traits: pointwise
  verify: {x: {range: [0.1, 0.9]}, eps: {values: [None, 0.2]}}
  composite: |
    clamped = x if eps is None else where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    out = log(clamped / (1 - clamped))
  backward: logit_grad

- backward_op: logit_grad
  composite: |
    if eps is None:
        x_grad = where((x >= 0) & (x <= 1), out_grad / (x * (1 - x)), nan)
    else:
        is_inside = (x >= eps) & (x <= 1 - eps)
        x_grad = where(is_inside, out_grad / where(is_inside, x * (1 - x), 1), 0)

- op: sinc
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.sinc}
  traits: pointwise
  composite: out = where(x == 0, 1, sin(pi * x) / where(x == 0, 1, pi * x))
  backward: sinc_grad

- backward_op: sinc_grad
  complex: true
  composite: |
    # Near 0 the closed form suffers cancellation, so a power series is used.
    is_small = abs(x) < 0.03
    t = pi * where(is_small, x, 0)
    series = pi * t * (-1 / 3 + t * t * (1 / 30 + t * t * (-1 / 840 + t * t / 45360)))
    x_grad = out_grad * conj(where(is_small, series, (cos(pi * x) - out) / where(is_small, 1, x)))

- op: lgamma
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.lgamma}
  traits: pointwise
  verify: {x: {range: [0.5, 3]}}
  backward: lgamma_grad

- backward_op: lgamma_grad
  composite: x_grad = out_grad * digamma(x)

- op: digamma
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.digamma}
  traits: pointwise
  verify: {x: {range: [0.5, 3]}}
  backward: digamma_grad

- backward_op: digamma_grad
  composite: x_grad = out_grad * polygamma(1, x)

- op: polygamma
  args: (int n, Tensor x)
  output: Tensor(out)
  kernel: {func: aten.polygamma}
  traits: pointwise
  verify: {x: {range: [0.5, 3]}, n: {values: [0, 2, 3]}}
  backward: polygamma_grad

- backward_op: polygamma_grad
  composite: x_grad = out_grad * polygamma(n + 1, x)

- op: mvlgamma
  args: (Tensor x, int p)
  output: Tensor(out)
  kernel: {func: aten.mvlgamma}
  verify: {x: {range: [2, 4]}, p: {values: [1, 3]}}
  composite: out = sum([lgamma(x - k / 2) for k in range(p)]) + p * (p - 1) / 4 * log(pi)
  backward: mvlgamma_grad

- backward_op: mvlgamma_grad
  composite: x_grad = out_grad * sum([digamma(x - k / 2) for k in range(p)])

# The derivative with respect to the shape parameter `x` has no closed form.
- op: igamma
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.igamma}
  traits: pointwise
  verify: {x: {range: [0.5, 3]}, other: {range: [0.5, 3]}}
  backward: igamma_grad

- backward_op: igamma_grad
  composite: other_grad = out_grad * compute_gamma_density(x, other)

- op: igammac
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.igammac}
  traits: pointwise
  verify: {x: {range: [0.5, 3]}, other: {range: [0.5, 3]}}
  backward: igammac_grad

- backward_op: igammac_grad
  composite: other_grad = -out_grad * compute_gamma_density(x, other)

- helper: compute_gamma_density
  args: (Tensor concentration, Tensor x)
  output: Tensor(out)
  composite: out = exp(xlogy(concentration - 1, x) - x - lgamma(concentration))

- op: special_zeta
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.special_zeta}
  traits: pointwise
  verify: {x: {range: [1.5, 3]}, other: {range: [0.5, 3]}}
  backward: special_zeta_grad

- backward_op: special_zeta_grad
  composite: other_grad = out_grad * (-x * special_zeta(x + 1, other))

- op: special_zeta_self_scalar
  args: (Scalar x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.special_zeta.self_scalar}
  traits: pointwise
  verify: {x: {values: [2.5]}, other: {range: [0.5, 3]}}
  backward: special_zeta_grad

- op: special_entr
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_entr}
  traits: pointwise
  verify: {x: {range: [0.1, 2]}}
  composite: out = where(x < 0, -inf, -xlogy(x, x))
  backward: special_entr_grad

- backward_op: special_entr_grad
  composite: x_grad = -out_grad * (1 + log(x))

# These products are 0 where `x` is 0, even if the logarithm is infinite.
- op: xlogy_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.xlogy.Tensor}
  traits: pointwise
  verify: {other: {range: [0.5, 2]}}
  composite: out = x * log(where((x == 0) & ((other <= 0) | isinf(other)), 1, other))
  backward: xlogy_tensor_grad

- backward_op: xlogy_tensor_grad
  composite: |
    x_grad = out_grad * log(where((x == 0) & (other <= 0), 1, other))
    other_grad = out_grad * (x / where((x == 0) & (other == 0), 1, other))

- op: xlogy_scalar_self
  args: (Scalar x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.xlogy.Scalar_Self}
  traits: pointwise
  verify: {other: {range: [0.5, 2]}}
  composite: out = xlogy(full_like(other, x), other)
  backward: xlogy_scalar_self_grad

- backward_op: xlogy_scalar_self_grad
  composite: other_grad = None if x == 0 else out_grad * (x / other)

- op: xlogy_scalar_other
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.xlogy.Scalar_Other}
  traits: pointwise
  verify: {other: {values: [0.5, 2]}}
  composite: out = xlogy(x, full_like(x, other))
  backward: xlogy_scalar_other_grad

- backward_op: xlogy_scalar_other_grad
  composite: x_grad = where(x == 0, 0, out_grad * log(other)) if other <= 0 else out_grad * log(other)

- op: special_xlog1py
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.special_xlog1py}
  traits: pointwise
  verify: {other: {range: [-0.5, 2]}}
  composite: out = x * log1p(where((x == 0) & ((other <= -1) | isinf(other)), 0, other))
  backward: special_xlog1py_grad

- backward_op: special_xlog1py_grad
  composite: |
    x_grad = out_grad * log1p(where((x == 0) & (other <= -1), 0, other))
    other_grad = out_grad * (x / where((x == 0) & (other == -1), 1, 1 + other))

- op: special_xlog1py_self_scalar
  args: (Scalar x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.special_xlog1py.self_scalar}
  traits: pointwise
  verify: {other: {range: [-0.5, 2]}}
  composite: out = special_xlog1py(full_like(other, x), other)
  backward: special_xlog1py_self_scalar_grad

- backward_op: special_xlog1py_self_scalar_grad
  composite: other_grad = None if x == 0 else out_grad * (x / (1 + other))

- op: special_xlog1py_other_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.special_xlog1py.other_scalar}
  traits: pointwise
  verify: {other: {values: [0.5, 2]}}
  composite: out = special_xlog1py(x, full_like(x, other))
  backward: special_xlog1py_other_scalar_grad

- backward_op: special_xlog1py_other_scalar_grad
  composite: |
    grad = out_grad * log1p(full([], other, dtype=out_grad.dtype, device=out_grad.device))
    x_grad = where(x == 0, 0, grad) if other <= -1 else grad

# The names of these ops in `torch.special`.
- helper: erfcx
  args: (Tensor x)
  output: Tensor(out)
  composite: out = special_erfcx(x)

- helper: ndtr
  args: (Tensor x)
  output: Tensor(out)
  composite: out = erfc(x * -sqrt(0.5)) / 2

- helper: ndtri
  args: (Tensor x)
  output: Tensor(out)
  composite: out = special_ndtri(x)

- helper: log_ndtr
  args: (Tensor x)
  output: Tensor(out)
  composite: out = special_log_ndtr(x)

- helper: expit
  args: (Tensor x)
  output: Tensor(out)
  composite: out = sigmoid(x)

- helper: gammaln
  args: (Tensor x)
  output: Tensor(out)
  composite: out = lgamma(x)

- helper: entr
  args: (Tensor x)
  output: Tensor(out)
  composite: out = special_entr(x)

- helper: xlog1py
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  composite: out = special_xlog1py(x, other)

- helper: i0e
  args: (Tensor x)
  output: Tensor(out)
  composite: out = special_i0e(x)

- helper: i1
  args: (Tensor x)
  output: Tensor(out)
  composite: out = special_i1(x)

- helper: i1e
  args: (Tensor x)
  output: Tensor(out)
  composite: out = special_i1e(x)
