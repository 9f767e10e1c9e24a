# Interpolation. Each mode resizes one axis at a time, with the helpers of taps.yaml.

- op: upsample_linear1d
  args: (Tensor x, int[] output_size, bool align_corners, float? scales = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_linear1d}
  composite: out = resize_axis(widen(x), -1, output_size[-1], align_corners, scales, "linear").to(x.dtype)
  backward: upsample_linear1d_grad

- backward_op: upsample_linear1d_grad
  invoke: aten.upsample_linear1d_backward(out_grad, output_size, x.shape, align_corners, scales)

- op: upsample_linear1d_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, bool align_corners, float? scales = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_linear1d_backward}
  composite: out = compute_resize_axis_grad(widen(grad_output), -1, input_size[-1], align_corners, scales, "linear").to(grad_output.dtype)

- op: upsample_bilinear2d
  args: (Tensor x, int[] output_size, bool align_corners, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_bilinear2d}
  composite: |
    result = resize_axis(widen(x), -1, output_size[-1], align_corners, scales_w, "linear")
    out = resize_axis(result, -2, output_size[-2], align_corners, scales_h, "linear").to(x.dtype)
  backward: upsample_bilinear2d_grad

- backward_op: upsample_bilinear2d_grad
  invoke: aten.upsample_bilinear2d_backward(out_grad, output_size, x.shape, align_corners, scales_h, scales_w)

- op: upsample_bilinear2d_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, bool align_corners, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_bilinear2d_backward}
  composite: |
    grad = compute_resize_axis_grad(widen(grad_output), -1, input_size[-1], align_corners, scales_w, "linear")
    out = compute_resize_axis_grad(grad, -2, input_size[-2], align_corners, scales_h, "linear").to(grad_output.dtype)

- op: upsample_trilinear3d
  args: (Tensor x, int[] output_size, bool align_corners, float? scales_d = None, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_trilinear3d}
  composite: |
    result = resize_axis(widen(x), -1, output_size[-1], align_corners, scales_w, "linear")
    result = resize_axis(result, -2, output_size[-2], align_corners, scales_h, "linear")
    out = resize_axis(result, -3, output_size[-3], align_corners, scales_d, "linear").to(x.dtype)
  backward: upsample_trilinear3d_grad

- backward_op: upsample_trilinear3d_grad
  invoke: aten.upsample_trilinear3d_backward(out_grad, output_size, x.shape, align_corners, scales_d, scales_h, scales_w)

- op: upsample_trilinear3d_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, bool align_corners, float? scales_d = None, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_trilinear3d_backward}
  composite: |
    grad = compute_resize_axis_grad(widen(grad_output), -1, input_size[-1], align_corners, scales_w, "linear")
    grad = compute_resize_axis_grad(grad, -2, input_size[-2], align_corners, scales_h, "linear")
    out = compute_resize_axis_grad(grad, -3, input_size[-3], align_corners, scales_d, "linear").to(grad_output.dtype)

- op: upsample_bicubic2d
  args: (Tensor x, int[] output_size, bool align_corners, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_bicubic2d}
  composite: |
    result = resize_axis(widen(x), -1, output_size[-1], align_corners, scales_w, "cubic")
    out = resize_axis(result, -2, output_size[-2], align_corners, scales_h, "cubic").to(x.dtype)
  backward: upsample_bicubic2d_grad

- backward_op: upsample_bicubic2d_grad
  invoke: |
    if x.device == cpu and max(get_scale_or_zero(scales_h), get_scale_or_zero(scales_w)) > 1 and output_size == x.shape[2:]:
        # For equal sizes the backward kernel copies the gradient, although the forward kernel
        # applied the scales.
        grad = compute_resize_axis_grad(widen(out_grad), -1, x.shape[-1], align_corners, scales_w, "cubic")
        x_grad = compute_resize_axis_grad(grad, -2, x.shape[-2], align_corners, scales_h, "cubic")
    else:
        x_grad = upsample_bicubic2d_backward(out_grad, output_size, x.shape, align_corners, scales_h, scales_w)

- op: upsample_bicubic2d_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, bool align_corners, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_bicubic2d_backward}
  composite: |
    grad = compute_resize_axis_grad(widen(grad_output), -1, input_size[-1], align_corners, scales_w, "cubic")
    out = compute_resize_axis_grad(grad, -2, input_size[-2], align_corners, scales_h, "cubic").to(grad_output.dtype)

- op: _upsample_bilinear2d_aa
  args: (Tensor x, int[] output_size, bool align_corners, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_bilinear2d_aa}
  composite: |
    result = resize_axis(widen(x), -1, output_size[-1], align_corners, scales_w, "linear-aa")
    out = resize_axis(result, -2, output_size[-2], align_corners, scales_h, "linear-aa").to(x.dtype)
  backward: _upsample_bilinear2d_aa_grad

- backward_op: _upsample_bilinear2d_aa_grad
  invoke: |
    x_grad = _upsample_bilinear2d_aa_backward(
        out_grad, output_size, x.shape, align_corners,
        get_effective_scale(x, -2, output_size, scales_h), get_effective_scale(x, -1, output_size, scales_w))

- op: _upsample_bilinear2d_aa_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, bool align_corners, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_bilinear2d_aa_backward}
  composite: |
    grad = compute_resize_axis_grad(widen(grad_output), -1, input_size[-1], align_corners, scales_w, "linear-aa")
    out = compute_resize_axis_grad(grad, -2, input_size[-2], align_corners, scales_h, "linear-aa").to(grad_output.dtype)

- op: _upsample_bicubic2d_aa
  args: (Tensor x, int[] output_size, bool align_corners, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_bicubic2d_aa}
  composite: |
    result = resize_axis(widen(x), -1, output_size[-1], align_corners, scales_w, "cubic-aa")
    out = resize_axis(result, -2, output_size[-2], align_corners, scales_h, "cubic-aa").to(x.dtype)
  backward: _upsample_bicubic2d_aa_grad

- backward_op: _upsample_bicubic2d_aa_grad
  invoke: |
    x_grad = _upsample_bicubic2d_aa_backward(
        out_grad, output_size, x.shape, align_corners,
        get_effective_scale(x, -2, output_size, scales_h), get_effective_scale(x, -1, output_size, scales_w))

- op: _upsample_bicubic2d_aa_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, bool align_corners, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_bicubic2d_aa_backward}
  composite: |
    grad = compute_resize_axis_grad(widen(grad_output), -1, input_size[-1], align_corners, scales_w, "cubic-aa")
    out = compute_resize_axis_grad(grad, -2, input_size[-2], align_corners, scales_h, "cubic-aa").to(grad_output.dtype)

- op: _upsample_lanczos2d_aa
  args: (Tensor x, int[] output_size, bool align_corners, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_lanczos2d_aa}
  composite: |
    result = resize_axis(widen(x), -1, output_size[-1], align_corners, scales_w, "lanczos-aa")
    out = resize_axis(result, -2, output_size[-2], align_corners, scales_h, "lanczos-aa").to(x.dtype)
  backward: _upsample_lanczos2d_aa_grad

- backward_op: _upsample_lanczos2d_aa_grad
  invoke: |
    x_grad = _upsample_lanczos2d_aa_backward(
        out_grad, output_size, x.shape, align_corners,
        get_effective_scale(x, -2, output_size, scales_h), get_effective_scale(x, -1, output_size, scales_w))

- op: _upsample_lanczos2d_aa_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, bool align_corners, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_lanczos2d_aa_backward}
  composite: |
    grad = compute_resize_axis_grad(widen(grad_output), -1, input_size[-1], align_corners, scales_w, "lanczos-aa")
    out = compute_resize_axis_grad(grad, -2, input_size[-2], align_corners, scales_h, "lanczos-aa").to(grad_output.dtype)

# On the CPU, an antialiased forward kernel skips an axis whose size is unchanged, and the backward
# kernel does not.
- helper: get_effective_scale
  args: (Tensor x, int dim, int[] output_size, float? scale)
  output: float?(effective_scale)
  composite: effective_scale = None if x.device == cpu and get_scale_or_zero(scale) > 1 and x.shape[dim] == output_size[dim] else scale
