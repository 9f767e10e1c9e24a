# Bessel functions of orders 0 and 1.

- op: i0
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.i0}
  traits: pointwise
  backward: i0_grad

- backward_op: i0_grad
  composite: x_grad = out_grad * special_i1(x)

- op: special_i0e
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_i0e}
  traits: pointwise
  backward: special_i0e_grad

- backward_op: special_i0e_grad
  composite: x_grad = out_grad * (special_i1e(x) - sign(x) * out)

- op: special_i1
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_i1}
  traits: pointwise
  backward: special_i1_grad

- backward_op: special_i1_grad
  composite: x_grad = out_grad * (i0(x) - compute_bessel_quotient(out, x, 1))

- op: special_i1e
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_i1e}
  traits: pointwise
  backward: special_i1e_grad

- backward_op: special_i1e_grad
  composite: x_grad = out_grad * (special_i0e(x) - sign(x) * out - where(x == 0, 0.5, out / where(x == 0, 1, x)))

- op: special_modified_bessel_i0
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_modified_bessel_i0}
  traits: pointwise
  composite: out = i0(x)
  backward: i0_grad

- op: special_modified_bessel_i1
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_modified_bessel_i1}
  traits: pointwise
  composite: out = special_i1(x)
  backward: special_i1_grad

- op: special_modified_bessel_k0
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_modified_bessel_k0}
  traits: pointwise
  verify: {x: {range: [0.5, 3]}}
  backward: special_modified_bessel_k0_grad

- backward_op: special_modified_bessel_k0_grad
  composite: x_grad = -out_grad * special_modified_bessel_k1(x)

- op: special_modified_bessel_k1
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_modified_bessel_k1}
  traits: pointwise
  verify: {x: {range: [0.5, 3]}}
  backward: special_modified_bessel_k1_grad

- backward_op: special_modified_bessel_k1_grad
  composite: x_grad = -out_grad * (special_modified_bessel_k0(x) + out / x)

- op: special_bessel_j0
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_bessel_j0}
  traits: pointwise
  backward: special_bessel_j0_grad

- backward_op: special_bessel_j0_grad
  composite: x_grad = -out_grad * special_bessel_j1(x)

- op: special_bessel_j1
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_bessel_j1}
  traits: pointwise
  backward: special_bessel_j1_grad

- backward_op: special_bessel_j1_grad
  composite: x_grad = out_grad * (special_bessel_j0(x) - compute_bessel_quotient(out, x, -1))

- op: special_bessel_y0
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_bessel_y0}
  traits: pointwise
  verify: {x: {range: [0.5, 3]}}
  backward: special_bessel_y0_grad

- backward_op: special_bessel_y0_grad
  composite: x_grad = -out_grad * special_bessel_y1(x)

- op: special_bessel_y1
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.special_bessel_y1}
  traits: pointwise
  verify: {x: {range: [0.5, 3]}}
  backward: special_bessel_y1_grad

- backward_op: special_bessel_y1_grad
  composite: x_grad = out_grad * where(x == 0, inf, special_bessel_y0(x) - out / x)

# `value / x`, where `value` is I1(x) for `square_sign = 1` and J1(x) for `square_sign = -1`. Near 0
# the quotient's derivatives suffer cancellation, so its power series is used.
- helper: compute_bessel_quotient
  args: (Tensor value, Tensor x, int square_sign)
  output: Tensor(out)
  composite: |
    is_small = abs(x) < 0.03
    t = square_sign * square(where(is_small, x, 0))
    series = 1 / 2 + t * (1 / 16 + t * (1 / 384 + t / 18432))
    out = where(is_small, series, value / where(is_small, 1, x))
