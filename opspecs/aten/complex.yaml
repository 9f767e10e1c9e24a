# Ops between real and complex tensors, and Fourier transforms.

- op: view_as_real
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.view_as_real}
  backward: view_as_real_grad

- backward_op: view_as_real_grad
  complex: true
  composite: x_grad = view_as_complex(contiguous(out_grad))

- op: view_as_complex
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.view_as_complex}
  verify: {x: {shape: [rows, 2]}}
  backward: view_as_complex_grad

- backward_op: view_as_complex_grad
  complex: true
  composite: x_grad = view_as_real(out_grad)

- helper: real
  args: (Tensor x)
  output: Tensor(out)
  composite: out = view_as_real(x)[..., 0] if is_complex(x) else x

- helper: imag
  args: (Tensor x)
  output: Tensor(out)
  composite: out = view_as_real(x)[..., 1] if is_complex(x) else zeros_like(x)

- op: complex
  args: (Tensor real, Tensor imag)
  output: Tensor(out)
  kernel: {func: aten.complex}
  composite: |
    shape = broadcast_shapes(real.shape, imag.shape)
    out = view_as_complex(contiguous(stack([expand(real, shape), expand(imag, shape)], -1)))
  backward: complex_grad

- backward_op: complex_grad
  complex: true
  composite: |
    real_grad = view_as_real(out_grad)[..., 0]
    imag_grad = view_as_real(out_grad)[..., 1]

- op: polar
  args: (Tensor abs, Tensor angle)
  output: Tensor(out)
  kernel: {func: aten.polar}
  composite: out = complex(abs * cos(angle), abs * sin(angle))
  backward: polar_grad

- backward_op: polar_grad
  complex: true
  composite: |
    abs_grad = real(out_grad) * cos(angle) + imag(out_grad) * sin(angle)
    angle_grad = imag(out_grad * conj(out))

- op: _conj
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten._conj}
  backward: _conj_grad

- backward_op: _conj_grad
  complex: true
  composite: x_grad = conj(out_grad)

- op: _conj_physical
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten._conj_physical}
  composite: out = complex(real(x), -imag(x)) if is_complex(x) else clone(x)
  backward: _conj_grad

- op: _neg_view
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten._neg_view}
  composite: out = -x
  backward: neg_grad

- op: angle
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.angle}
  composite: out = atan2(imag(x), real(x)) if is_complex(x) else where(isnan(x), x, (x < 0).to(x.dtype if is_floating_point(x) else float32) * pi)
  backward: angle_grad

- backward_op: angle_grad
  complex: true
  composite: |
    if is_complex(x):
        x_grad = complex(-imag(x), real(x)) * divide_or_zero(out_grad, square(abs(x)))

- op: sgn
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.sgn}
  traits: pointwise
  composite: out = divide_or_zero(x, abs(x)) if is_complex(x) else sign(x)
  backward: sgn_grad

- backward_op: sgn_grad
  complex: true
  composite: |
    if is_complex(x):
        x_grad = divide_or_zero(out_grad - out * out * conj(out_grad), 2 * abs(x))

- helper: compute_sgn
  args: (Tensor x)
  output: Tensor(out)
  composite: out = sgn(x) if is_complex(x) else sign(x)

# `normalization` selects a scale factor. The adjoint transform uses the same one.
- op: _fft_c2c
  args: (Tensor x, int[] dim, int normalization, bool forward)
  output: Tensor(out)
  kernel: {func: aten._fft_c2c}
  backward: _fft_c2c_grad

- backward_op: _fft_c2c_grad
  complex: true
  composite: x_grad = _fft_c2c(out_grad, dim, normalization, not forward)

- op: _fft_r2c
  args: (Tensor x, int[] dim, int normalization, bool onesided)
  output: Tensor(out)
  kernel: {func: aten._fft_r2c}
  backward: _fft_r2c_grad

- backward_op: _fft_r2c_grad
  complex: true
  composite: x_grad = real(_fft_c2c(pad_to(out_grad, x), dim, normalization, False))

- op: _fft_c2r
  args: (Tensor x, int[] dim, int normalization, int last_dim_size)
  output: Tensor(out)
  kernel: {func: aten._fft_c2r}
  backward: _fft_c2r_grad

- backward_op: _fft_c2r_grad
  complex: true
  composite: |
    # The transform reads each frequency twice, as itself and as its conjugate, except for 0 and the
    # Nyquist frequency.
    spectrum = _fft_r2c(out_grad, dim, normalization, True)
    frequency = make_indices_along(spectrum, dim[-1])
    has_conjugate = (frequency > 0) & (2 * frequency < last_dim_size)
    x_grad = pad_to(where(has_conjugate, 2 * spectrum, spectrum), x)
