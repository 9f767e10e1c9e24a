# Sums, products and powers. The maker reduces each gradient to its input's shape.

- op: add_tensor
  args: (Tensor x, Tensor other, *, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.add.Tensor}
  traits: pointwise
  backward: add_tensor_grad

- backward_op: add_tensor_grad
  complex: true
  composite: |
    x_grad = out_grad
    other_grad = scale_by_conj(out_grad, alpha)

- op: add_scalar
  args: (Tensor x, Scalar other, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.add.Scalar}
  traits: pointwise
  backward: add_scalar_grad

- backward_op: add_scalar_grad
  complex: true
  composite: x_grad = out_grad

- op: sub_scalar
  args: (Tensor x, Scalar other, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.sub.Scalar}
  traits: pointwise
  backward: add_scalar_grad

- op: sub_tensor
  args: (Tensor x, Tensor other, *, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.sub.Tensor}
  traits: pointwise
  backward: sub_tensor_grad

- backward_op: sub_tensor_grad
  complex: true
  composite: |
    x_grad = out_grad
    other_grad = -scale_by_conj(out_grad, alpha)

- op: rsub_tensor
  args: (Tensor x, Tensor other, *, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.rsub.Tensor}
  traits: pointwise
  backward: rsub_tensor_grad

- backward_op: rsub_tensor_grad
  complex: true
  composite: |
    x_grad = -scale_by_conj(out_grad, alpha)
    other_grad = out_grad

- op: rsub_scalar
  args: (Tensor x, Scalar other, Scalar alpha = 1)
  output: Tensor(out)
  kernel: {func: aten.rsub.Scalar}
  traits: pointwise
  backward: rsub_scalar_grad

- backward_op: rsub_scalar_grad
  complex: true
  composite: x_grad = -scale_by_conj(out_grad, alpha)

- helper: scale_by_conj
  args: (Tensor x, Scalar factor)
  output: Tensor(out)
  composite: out = x if factor == 1 else x * conj(factor)

- op: neg
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.neg}
  traits: pointwise
  backward: neg_grad

- backward_op: neg_grad
  complex: true
  composite: x_grad = -out_grad

- op: mul_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.mul.Tensor}
  traits: pointwise
  backward: mul_tensor_grad

- backward_op: mul_tensor_grad
  complex: true
  composite: |
    x_grad = out_grad * conj(other)
    other_grad = out_grad * conj(x)

- op: mul_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.mul.Scalar}
  traits: pointwise
  backward: mul_scalar_grad

- backward_op: mul_scalar_grad
  complex: true
  composite: x_grad = out_grad * conj(other)

- op: div_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.div.Tensor}
  traits: pointwise
  verify: {other: {range: [0.5, 2]}}
  backward: div_tensor_grad

- backward_op: div_tensor_grad
  complex: true
  composite: |
    x_grad = out_grad / conj(other)
    other_grad = -out_grad * conj(x / other / other)

- op: div_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.div.Scalar}
  traits: pointwise
  backward: div_scalar_grad

- backward_op: div_scalar_grad
  complex: true
  composite: x_grad = out_grad / conj(other)

- op: div_tensor_mode
  args: (Tensor x, Tensor other, *, str? rounding_mode)
  output: Tensor(out)
  kernel: {func: aten.div.Tensor_mode}
  traits: pointwise
  verify: {other: {range: [0.5, 2]}, rounding_mode: {values: [None, floor, trunc]}}
  backward: div_tensor_mode_grad

- backward_op: div_tensor_mode_grad
  composite: |
    if rounding_mode is None:
        x_grad = out_grad / other
        other_grad = -out_grad * (x / other / other)

- op: div_scalar_mode
  args: (Tensor x, Scalar other, *, str? rounding_mode)
  output: Tensor(out)
  kernel: {func: aten.div.Scalar_mode}
  traits: pointwise
  verify: {rounding_mode: {values: [None, floor, trunc]}}
  backward: div_scalar_mode_grad

- backward_op: div_scalar_mode_grad
  composite: x_grad = out_grad / other if rounding_mode is None else None

- op: reciprocal
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.reciprocal}
  traits: pointwise
  verify: {x: {range: [0.5, 2]}}
  backward: reciprocal_grad

- backward_op: reciprocal_grad
  complex: true
  composite: x_grad = -out_grad * conj(out * out)

- op: floor_divide
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.floor_divide}
  traits: pointwise, discrete

- op: floor_divide_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.floor_divide.Scalar}
  traits: pointwise, discrete

- op: remainder_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.remainder.Tensor}
  traits: pointwise
  verify: {other: {range: [0.5, 2]}}
  backward: remainder_tensor_grad

- backward_op: remainder_tensor_grad
  composite: |
    x_grad = out_grad
    other_grad = -out_grad * div(x, other, rounding_mode="floor")

- op: remainder_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.remainder.Scalar}
  traits: pointwise
  backward: remainder_scalar_grad

- backward_op: remainder_scalar_grad
  composite: x_grad = out_grad

- op: pow_tensor_scalar
  args: (Tensor x, Scalar exponent)
  output: Tensor(out)
  kernel: {func: aten.pow.Tensor_Scalar}
  traits: pointwise
  verify: {x: {range: [0.5, 2]}}
  backward: pow_tensor_scalar_grad

- backward_op: pow_tensor_scalar_grad
  complex: true
  composite: |
    if exponent == 1:
        x_grad = out_grad
    elif exponent == 2:
        x_grad = out_grad * conj(2 * x)
    elif exponent != 0:
        x_grad = out_grad * conj(exponent * x ** (exponent - 1))

- op: pow_tensor_tensor
  args: (Tensor x, Tensor exponent)
  output: Tensor(out)
  kernel: {func: aten.pow.Tensor_Tensor}
  traits: pointwise
  verify: {x: {range: [0.5, 2]}}
  backward: pow_tensor_tensor_grad

- backward_op: pow_tensor_tensor_grad
  complex: true
  composite: |
    # The base is replaced by 1 where the derivative is 0, so that higher orders stay finite.
    cast_exponent = exponent.to(out.dtype)
    x_grad = out_grad * conj(cast_exponent * where((cast_exponent == 0) & (x == 0), 1, x) ** (cast_exponent - 1))
    exponent_grad = out_grad * conj(out * log(where((x == 0) & (real(cast_exponent) >= 0), 1, x.to(out.dtype))))

- op: pow_scalar
  args: (Scalar x, Tensor exponent)
  output: Tensor(out)
  kernel: {func: aten.pow.Scalar}
  traits: pointwise
  verify: {x: {values: [0.5, 2]}}
  backward: pow_scalar_grad

- backward_op: pow_scalar_grad
  composite: |
    if x == 0:
        exponent_grad = where(exponent >= 0, 0, out_grad * out * -inf)
    else:
        exponent_grad = out_grad * (out * log(x))

- helper: square
  args: (Tensor x)
  output: Tensor(out)
  composite: out = x * x

- op: addcmul
  args: (Tensor x, Tensor tensor1, Tensor tensor2, *, Scalar value = 1)
  output: Tensor(out)
  kernel: {func: aten.addcmul}
  traits: pointwise
  composite: out = x + value * tensor1 * tensor2
  backward: addcmul_grad

- backward_op: addcmul_grad
  complex: true
  composite: |
    x_grad = out_grad
    tensor1_grad = scale_by_conj(out_grad, value) * conj(tensor2)
    tensor2_grad = scale_by_conj(out_grad, value) * conj(tensor1)

- op: addcdiv
  args: (Tensor x, Tensor tensor1, Tensor tensor2, *, Scalar value = 1)
  output: Tensor(out)
  kernel: {func: aten.addcdiv}
  traits: pointwise
  verify: {tensor2: {range: [0.5, 2]}}
  composite: out = x + value * tensor1 / tensor2
  backward: addcdiv_grad

- backward_op: addcdiv_grad
  complex: true
  composite: |
    x_grad = out_grad
    tensor1_grad = scale_by_conj(out_grad, value) / conj(tensor2)
    tensor2_grad = -scale_by_conj(out_grad, value) * conj(tensor1 / tensor2 / tensor2)

- op: remainder_scalar_tensor
  args: (Scalar x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.remainder.Scalar_Tensor}
  traits: pointwise
  verify: {other: {range: [0.5, 2]}}
  composite: out = remainder(full_like(other, x), other)
  backward: remainder_scalar_tensor_grad

- backward_op: remainder_scalar_tensor_grad
  composite: other_grad = -out_grad * div(full_like(other, x), other, rounding_mode="floor")

- op: fmod_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.fmod.Tensor}
  traits: pointwise
  verify: {other: {range: [0.5, 2]}}
  backward: fmod_tensor_grad

- backward_op: fmod_tensor_grad
  composite: |
    x_grad = out_grad
    other_grad = -out_grad * div(x, other, rounding_mode="trunc")

- op: fmod_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.fmod.Scalar}
  traits: pointwise
  backward: remainder_scalar_grad

- op: lerp_scalar
  args: (Tensor x, Tensor end, Scalar weight)
  output: Tensor(out)
  kernel: {func: aten.lerp.Scalar}
  traits: pointwise
  composite: out = x + weight * (end - x) if abs(weight) < 0.5 else end - (1 - weight) * (end - x)
  backward: lerp_scalar_grad

- backward_op: lerp_scalar_grad
  composite: |
    x_grad = out_grad * (1 - weight)
    end_grad = out_grad * weight

- op: lerp_tensor
  args: (Tensor x, Tensor end, Tensor weight)
  output: Tensor(out)
  kernel: {func: aten.lerp.Tensor}
  traits: pointwise
  composite: out = where(abs(weight) < 0.5, x + weight * (end - x), end - (1 - weight) * (end - x))
  backward: lerp_tensor_grad

- backward_op: lerp_tensor_grad
  complex: true
  composite: |
    x_grad = out_grad * conj(1 - weight)
    end_grad = out_grad * conj(weight)
    weight_grad = out_grad * conj(end - x)

- op: ldexp_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.ldexp.Tensor}
  traits: pointwise
  backward: ldexp_tensor_grad

- backward_op: ldexp_tensor_grad
  composite: |
    x_grad = ldexp(out_grad, other)
    other_grad = out_grad * (out * log(2.0))

- op: frexp_tensor
  args: (Tensor x)
  output: Tensor(mantissa), Tensor(exponent)
  kernel: {func: aten.frexp.Tensor}
  non_differentiable: exponent
  backward: frexp_tensor_grad

- backward_op: frexp_tensor_grad
  composite: |
    # The scale is applied in two steps, because 2 ** -exponent overflows for subnormal numbers.
    half_exponent = exponent // 2
    x_grad = mantissa_grad * 2.0 ** (-half_exponent).to(x.dtype) * 2.0 ** (half_exponent - exponent).to(x.dtype)

- op: copysign_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.copysign.Tensor}
  traits: pointwise
  composite: out = where(has_sign_bit(other), -abs(x), abs(x))
  backward: copysign_tensor_grad

- backward_op: copysign_tensor_grad
  composite: |
    x_grad = out_grad * (sign(x) * sign(out))
    other_grad = None

- op: copysign_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.copysign.Scalar}
  traits: pointwise
  composite: out = copysign(x, full([], other, dtype=float64, device=x.device))
  backward: copysign_scalar_grad

- backward_op: copysign_scalar_grad
  composite: x_grad = out_grad * (sign(x) * sign(out))

- op: hypot
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.hypot}
  traits: pointwise
  composite: |
    max_abs, min_abs = maximum(abs(x), abs(other)), minimum(abs(x), abs(other))
    out = where(isinf(x) | isinf(other), inf, max_abs * sqrt(1 + square(divide_or_zero(min_abs, max_abs))))
  backward: hypot_grad

- backward_op: hypot_grad
  composite: |
    # The subgradient at the origin is 0, as for every norm.
    x_grad = out_grad * divide_or_zero(x, out)
    other_grad = out_grad * divide_or_zero(other, out)

# `x / divisor`, or 0 where `divisor` is 0. Its derivatives are finite there at every order.
- helper: divide_or_zero
  args: (Tensor x, Tensor divisor)
  output: Tensor(out)
  composite: out = where(divisor == 0, 0, x / where(divisor == 0, 1, divisor))

# Whether `x` is negative or -0.0.
- helper: has_sign_bit
  args: (Tensor x)
  output: Tensor(out)
  composite: out = (x < 0) | (reciprocal(x) < 0)

- op: nextafter
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.nextafter}
  traits: pointwise
  backward: nextafter_grad

- backward_op: nextafter_grad
  composite: |
    x_grad = out_grad
    other_grad = None
