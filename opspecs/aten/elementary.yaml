# Elementary functions of one tensor.

- op: exp
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.exp}
  traits: pointwise
  backward: exp_grad

- backward_op: exp_grad
  complex: true
  composite: x_grad = out_grad * conj(out)

- op: expm1
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.expm1}
  traits: pointwise
  backward: expm1_grad

- backward_op: expm1_grad
  complex: true
  composite: x_grad = out_grad * conj(exp(x))

- op: log
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.log}
  traits: pointwise
  verify: {x: {range: [0.5, 2]}}
  backward: log_grad

- backward_op: log_grad
  complex: true
  composite: x_grad = out_grad / conj(x)

- op: log1p
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.log1p}
  traits: pointwise
  verify: {x: {range: [-0.5, 2]}}
  backward: log1p_grad

- backward_op: log1p_grad
  complex: true
  composite: x_grad = out_grad / conj(x + 1)

- op: sqrt
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.sqrt}
  traits: pointwise
  verify: {x: {range: [0.5, 2]}}
  backward: sqrt_grad

- backward_op: sqrt_grad
  complex: true
  composite: x_grad = out_grad / (2 * conj(out))

- op: rsqrt
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.rsqrt}
  traits: pointwise
  verify: {x: {range: [0.5, 2]}}
  backward: rsqrt_grad

- backward_op: rsqrt_grad
  complex: true
  composite: x_grad = -0.5 * out_grad * conj(out * out * out)

- op: sin
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.sin}
  traits: pointwise
  backward: sin_grad

- backward_op: sin_grad
  complex: true
  composite: x_grad = out_grad * conj(cos(x))

- op: cos
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.cos}
  traits: pointwise
  backward: cos_grad

- backward_op: cos_grad
  complex: true
  composite: x_grad = -out_grad * conj(sin(x))

- op: tan
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.tan}
  traits: pointwise
  verify: {x: {range: [-1, 1]}}
  backward: tan_grad

- backward_op: tan_grad
  complex: true
  composite: x_grad = out_grad * conj(1 + out * out)

- op: tanh
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.tanh}
  traits: pointwise
  backward: tanh_grad

- backward_op: tanh_grad
  complex: true
  invoke: aten.tanh_backward(out_grad, out)

- op: tanh_backward
  args: (Tensor grad_output, Tensor output)
  output: Tensor(out)
  kernel: {func: aten.tanh_backward}
  traits: pointwise
  composite: out = grad_output * conj(1 - output * output)

- op: erf
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.erf}
  traits: pointwise
  backward: erf_grad

- backward_op: erf_grad
  composite: x_grad = out_grad * (2 / sqrt(pi) * exp(-x * x))

- op: abs
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.abs}
  traits: pointwise
  backward: abs_grad

- backward_op: abs_grad
  complex: true
  composite: x_grad = out_grad * compute_sgn(x)

- op: sign
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.sign}
  traits: pointwise
  backward: sign_grad

- backward_op: sign_grad
  composite: x_grad = zeros_like(out_grad)

- op: floor
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.floor}
  traits: pointwise
  backward: sign_grad

- op: ceil
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.ceil}
  traits: pointwise
  backward: sign_grad

- op: round
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.round}
  traits: pointwise
  backward: sign_grad

- op: trunc
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.trunc}
  traits: pointwise
  backward: sign_grad

- op: exp2
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.exp2}
  traits: pointwise
  composite: out = 2.0 ** x
  backward: exp2_grad

- backward_op: exp2_grad
  complex: true
  composite: x_grad = out_grad * conj(out * log(2.0))

- op: log2
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.log2}
  traits: pointwise
  verify: {x: {range: [0.5, 2]}}
  backward: log2_grad

- backward_op: log2_grad
  complex: true
  composite: x_grad = out_grad / conj(x * log(2.0))

- op: log10
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.log10}
  traits: pointwise
  verify: {x: {range: [0.5, 2]}}
  backward: log10_grad

- backward_op: log10_grad
  complex: true
  composite: x_grad = out_grad / conj(x * log(10.0))

- op: logaddexp
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.logaddexp}
  traits: pointwise
  composite: out = maximum(x, other) + log1p(exp(-abs(subtract_logs(x, other))))
  backward: logaddexp_grad

- backward_op: logaddexp_grad
  composite: |
    grad = where(out == -inf, 0, out_grad)
    x_grad = grad * sigmoid(subtract_logs(x, other))
    other_grad = grad * sigmoid(-subtract_logs(x, other))

- op: logaddexp2
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.logaddexp2}
  traits: pointwise
  composite: out = maximum(x, other) + log1p(exp2(-abs(subtract_logs(x, other)))) / log(2.0)
  backward: logaddexp2_grad

- backward_op: logaddexp2_grad
  composite: |
    grad = where(out == -inf, 0, out_grad)
    x_grad = grad * sigmoid(subtract_logs(x, other) * log(2.0))
    other_grad = grad * sigmoid(subtract_logs(x, other) * -log(2.0))

# `x - other`, or 0 where both are the same infinity.
- helper: subtract_logs
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  composite: out = where(isinf(x) & (x == other), 0, x - other)

- op: asin
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.asin}
  traits: pointwise
  verify: {x: {range: [-0.9, 0.9]}}
  backward: asin_grad

- backward_op: asin_grad
  complex: true
  composite: x_grad = out_grad * conj(rsqrt((1 - x) * (1 + x)))

- op: acos
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.acos}
  traits: pointwise
  verify: {x: {range: [-0.9, 0.9]}}
  backward: acos_grad

- backward_op: acos_grad
  complex: true
  composite: x_grad = -out_grad * conj(rsqrt((1 - x) * (1 + x)))

- op: atan
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.atan}
  traits: pointwise
  backward: atan_grad

- backward_op: atan_grad
  complex: true
  composite: x_grad = out_grad / conj(1 + square(widen(x)))

- op: atan2
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.atan2}
  traits: pointwise
  backward: atan2_grad

- backward_op: atan2_grad
  composite: |
    # `hypot` avoids the squares, which overflow or underflow where the gradient is still
    # representable.
    radius = hypot(x, other)
    grad_over_radius = divide_or_zero(out_grad, radius)
    x_grad = grad_over_radius * divide_or_zero(other, radius)
    other_grad = -grad_over_radius * divide_or_zero(x, radius)

- op: sinh
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.sinh}
  traits: pointwise
  backward: sinh_grad

- backward_op: sinh_grad
  complex: true
  composite: x_grad = out_grad * conj(cosh(x))

- op: cosh
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.cosh}
  traits: pointwise
  backward: cosh_grad

- backward_op: cosh_grad
  complex: true
  composite: x_grad = out_grad * conj(sinh(x))

- op: asinh
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.asinh}
  traits: pointwise
  backward: asinh_grad

- backward_op: asinh_grad
  complex: true
  composite: x_grad = out_grad * conj(rsqrt(1 + square(widen(x))))

- op: acosh
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.acosh}
  traits: pointwise
  verify: {x: {range: [1.2, 3]}}
  backward: acosh_grad

- backward_op: acosh_grad
  complex: true
  composite: x_grad = out_grad * conj(rsqrt(x - 1) * rsqrt(x + 1))

- op: atanh
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.atanh}
  traits: pointwise
  verify: {x: {range: [-0.9, 0.9]}}
  backward: atanh_grad

- backward_op: atanh_grad
  complex: true
  composite: x_grad = out_grad / conj((1 - x) * (1 + x))

- op: deg2rad
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.deg2rad}
  traits: pointwise
  composite: out = x * (pi / 180)
  backward: deg2rad_grad

- backward_op: deg2rad_grad
  composite: x_grad = out_grad * (pi / 180)

- op: rad2deg
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.rad2deg}
  traits: pointwise
  composite: out = x * (180 / pi)
  backward: rad2deg_grad

- backward_op: rad2deg_grad
  composite: x_grad = out_grad * (180 / pi)

- op: round_decimals
  args: (Tensor x, *, int decimals)
  output: Tensor(out)
  kernel: {func: aten.round.decimals}
  traits: pointwise
  composite: out = round(x * 10.0 ** decimals) / 10.0 ** decimals if decimals >= 0 else round(x / 10.0 ** -decimals) * 10.0 ** -decimals
  backward: sign_grad

- op: frac
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.frac}
  traits: pointwise
  composite: out = x - trunc(x)
  backward: frac_grad

- backward_op: frac_grad
  composite: x_grad = out_grad
