# Nearest-neighbor interpolation.

- op: upsample_nearest1d
  args: (Tensor x, int[] output_size, float? scales = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_nearest1d}
  composite: out = index_select(x, -1, compute_forward_source_indices(x, -1, output_size, get_scale_or_zero(scales), False))
  backward: upsample_nearest1d_grad

- backward_op: upsample_nearest1d_grad
  invoke: |
    if do_kernel_indices_match(x, output_size, [get_scale_or_zero(scales)], False):
        x_grad = upsample_nearest1d_backward(out_grad, output_size, x.shape, scales)
    else:
        x_grad = scatter_to_sources(out_grad, x, upsample_nearest1d(make_index_image(x), output_size, scales))

- op: upsample_nearest1d_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, float? scales = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_nearest1d_backward}
  composite: out = compute_nearest_grad(widen(grad_output), -1, input_size[-1], scales, False).to(grad_output.dtype)

- op: upsample_nearest2d
  args: (Tensor x, int[] output_size, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_nearest2d}
  composite: |
    result = index_select(x, -1, compute_forward_source_indices(x, -1, output_size, get_scale_or_zero(scales_w), False))
    out = index_select(result, -2, compute_forward_source_indices(x, -2, output_size, get_scale_or_zero(scales_h), False))
  backward: upsample_nearest2d_grad

- backward_op: upsample_nearest2d_grad
  invoke: |
    if do_kernel_indices_match(x, output_size, [get_scale_or_zero(scales_h), get_scale_or_zero(scales_w)], False):
        x_grad = upsample_nearest2d_backward(out_grad, output_size, x.shape, scales_h, scales_w)
    else:
        x_grad = scatter_to_sources(out_grad, x, upsample_nearest2d(make_index_image(x), output_size, scales_h, scales_w))

- op: upsample_nearest2d_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_nearest2d_backward}
  composite: |
    grad = compute_nearest_grad(widen(grad_output), -1, input_size[-1], scales_w, False)
    out = compute_nearest_grad(grad, -2, input_size[-2], scales_h, False).to(grad_output.dtype)

- op: upsample_nearest3d
  args: (Tensor x, int[] output_size, float? scales_d = None, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_nearest3d}
  composite: |
    result = index_select(x, -1, compute_forward_source_indices(x, -1, output_size, get_scale_or_zero(scales_w), False))
    result = index_select(result, -2, compute_forward_source_indices(x, -2, output_size, get_scale_or_zero(scales_h), False))
    out = index_select(result, -3, compute_forward_source_indices(x, -3, output_size, get_scale_or_zero(scales_d), False))
  backward: upsample_nearest3d_grad

- backward_op: upsample_nearest3d_grad
  invoke: |
    if do_kernel_indices_match(x, output_size, [get_scale_or_zero(scales_d), get_scale_or_zero(scales_h), get_scale_or_zero(scales_w)], False):
        x_grad = upsample_nearest3d_backward(out_grad, output_size, x.shape, scales_d, scales_h, scales_w)
    else:
        x_grad = scatter_to_sources(out_grad, x, upsample_nearest3d(make_index_image(x), output_size, scales_d, scales_h, scales_w))

- op: upsample_nearest3d_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, float? scales_d = None, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten.upsample_nearest3d_backward}
  composite: |
    grad = compute_nearest_grad(widen(grad_output), -1, input_size[-1], scales_w, False)
    grad = compute_nearest_grad(grad, -2, input_size[-2], scales_h, False)
    out = compute_nearest_grad(grad, -3, input_size[-3], scales_d, False).to(grad_output.dtype)

- op: _upsample_nearest_exact1d
  args: (Tensor x, int[] output_size, float? scales = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_nearest_exact1d}
  composite: out = index_select(x, -1, compute_forward_source_indices(x, -1, output_size, get_scale_or_zero(scales), True))
  backward: _upsample_nearest_exact1d_grad

- backward_op: _upsample_nearest_exact1d_grad
  invoke: |
    if do_kernel_indices_match(x, output_size, [get_scale_or_zero(scales)], True):
        x_grad = _upsample_nearest_exact1d_backward(out_grad, output_size, x.shape, scales)
    else:
        x_grad = scatter_to_sources(out_grad, x, _upsample_nearest_exact1d(make_index_image(x), output_size, scales))

- op: _upsample_nearest_exact1d_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, float? scales = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_nearest_exact1d_backward}
  composite: out = compute_nearest_grad(widen(grad_output), -1, input_size[-1], scales, True).to(grad_output.dtype)

- op: _upsample_nearest_exact2d
  args: (Tensor x, int[] output_size, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_nearest_exact2d}
  composite: |
    result = index_select(x, -1, compute_forward_source_indices(x, -1, output_size, get_scale_or_zero(scales_w), True))
    out = index_select(result, -2, compute_forward_source_indices(x, -2, output_size, get_scale_or_zero(scales_h), True))
  backward: _upsample_nearest_exact2d_grad

- backward_op: _upsample_nearest_exact2d_grad
  invoke: |
    if do_kernel_indices_match(x, output_size, [get_scale_or_zero(scales_h), get_scale_or_zero(scales_w)], True):
        x_grad = _upsample_nearest_exact2d_backward(out_grad, output_size, x.shape, scales_h, scales_w)
    else:
        x_grad = scatter_to_sources(out_grad, x, _upsample_nearest_exact2d(make_index_image(x), output_size, scales_h, scales_w))

- op: _upsample_nearest_exact2d_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_nearest_exact2d_backward}
  composite: |
    grad = compute_nearest_grad(widen(grad_output), -1, input_size[-1], scales_w, True)
    out = compute_nearest_grad(grad, -2, input_size[-2], scales_h, True).to(grad_output.dtype)

- op: _upsample_nearest_exact3d
  args: (Tensor x, int[] output_size, float? scales_d = None, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_nearest_exact3d}
  composite: |
    result = index_select(x, -1, compute_forward_source_indices(x, -1, output_size, get_scale_or_zero(scales_w), True))
    result = index_select(result, -2, compute_forward_source_indices(x, -2, output_size, get_scale_or_zero(scales_h), True))
    out = index_select(result, -3, compute_forward_source_indices(x, -3, output_size, get_scale_or_zero(scales_d), True))
  backward: _upsample_nearest_exact3d_grad

- backward_op: _upsample_nearest_exact3d_grad
  invoke: |
    if do_kernel_indices_match(x, output_size, [get_scale_or_zero(scales_d), get_scale_or_zero(scales_h), get_scale_or_zero(scales_w)], True):
        x_grad = _upsample_nearest_exact3d_backward(out_grad, output_size, x.shape, scales_d, scales_h, scales_w)
    else:
        x_grad = scatter_to_sources(out_grad, x, _upsample_nearest_exact3d(make_index_image(x), output_size, scales_d, scales_h, scales_w))

- op: _upsample_nearest_exact3d_backward
  args: (Tensor grad_output, int[] output_size, int[] input_size, float? scales_d = None, float? scales_h = None, float? scales_w = None)
  output: Tensor(out)
  kernel: {func: aten._upsample_nearest_exact3d_backward}
  composite: |
    grad = compute_nearest_grad(widen(grad_output), -1, input_size[-1], scales_w, True)
    grad = compute_nearest_grad(grad, -2, input_size[-2], scales_h, True)
    out = compute_nearest_grad(grad, -3, input_size[-3], scales_d, True).to(grad_output.dtype)

# An image whose values are its flat indices. It has the memory format of `x`, so the same kernel
# resizes it.
- helper: make_index_image
  args: (Tensor x)
  output: Tensor(out)
  composite: |
    spatial_shape = x.shape[2:]
    dtype = float64 if x.dtype == float64 or prod(spatial_shape) > 16777216 else float32
    plane = reshape(arange(prod(spatial_shape), dtype=dtype, device=x.device), [1] + spatial_shape)
    if uses_channels_last_kernel(x):
        out = permute(stack([plane] * 4, -1), [0, x.ndim - 1] + range(1, x.ndim - 1))
    else:
        out = plane[None]

- helper: scatter_to_sources
  args: (Tensor grad, Tensor x, Tensor source_indices)
  output: Tensor(out)
  composite: out = scatter_to_argmax(grad, x, expand(source_indices[0, 0].long(), grad.shape), x.ndim - 2)

- helper: compute_nearest_grad
  args: (Tensor grad, int dim, int input_length, float? scale, bool is_exact)
  output: Tensor(out)
  composite: out = accumulate_along(grad, dim, input_length, compute_backward_source_indices(grad, input_length, grad.shape[dim], get_scale_or_zero(scale), is_exact))

# On the CPU, the forward and backward kernels may round to different source indices. If they can,
# the rule resizes an index image to recover the indices of the forward kernel.
- helper: do_kernel_indices_match
  args: (Tensor x, int[] output_size, float[] scales, bool is_exact)
  output: bool(do_match)
  composite: |
    is_doubled = all([scale == 2 for scale in scales])
    is_snapped = [
        snap_scale(input_length, output_length, scale) != scale
        for input_length, output_length, scale in zip(x.shape[2:], output_size, scales)]
    do_match = any([is_doubled, x.device != cpu, not any([is_exact, x.dtype == float64] + is_snapped)])

# The kernels use the scale 1 or 2 for an axis whose size is unchanged or doubled.
- helper: snap_scale
  args: (int input_length, int output_length, float scale)
  output: float(snapped_scale)
  composite: |
    is_snappable = all([scale > 1, scale < 3, scale != 2])
    snapped_scale = float(int(scale)) if is_snappable and output_length == int(scale) * input_length else scale

- helper: uses_channels_last_kernel
  args: (Tensor x)
  output: bool(is_channels_last)
  composite: is_channels_last = all([x.ndim > 3, x.stride(1) == 1, x.shape[1] > 3])

# The source indices that the backward kernels use. They compute them in float32 for every dtype.
- helper: compute_backward_source_indices
  args: (Tensor reference, int input_length, int output_length, float scale, bool is_exact)
  output: Tensor(out)
  composite: |
    source_scale = compute_source_scale(
        input_length, output_length, False, scale if is_exact else snap_scale(input_length, output_length, scale), float32, reference.device)
    output_indices = arange(output_length, dtype=float32, device=reference.device)
    out = clamp_max(((output_indices + 0.5 if is_exact else output_indices) * source_scale).long(), input_length - 1)

# The source indices of the forward kernels. On the CPU they equal those of the backward kernels for
# small images and channels-last inputs, and may differ otherwise.
- helper: compute_forward_source_indices
  args: (Tensor x, int dim, int[] output_size, float scale, bool is_exact)
  output: Tensor(out)
  composite: |
    input_length, output_length, dtype = x.shape[dim], output_size[dim], float64 if x.dtype == float64 else float32
    backward_indices = compute_backward_source_indices(x, input_length, output_length, scale, is_exact)
    source_scale, output_indices = compute_source_scale(input_length, output_length, False, scale, dtype, x.device), arange(output_length, dtype=dtype, device=x.device)
    coordinates = ((output_indices.double() + 0.5) * source_scale - 0.5).to(dtype).double() + 0.5 if is_exact else output_indices * source_scale
    generic_indices = clamp_max(coordinates.float().long(), input_length - 1)
    is_small = full([], sum(output_size), dtype=int64, device=x.device) <= (128 if x.ndim == 4 else 0)
    may_differ = any([is_exact, x.dtype == float64, snap_scale(input_length, output_length, scale) != scale])
    matches_backward = any([uses_channels_last_kernel(x), scale == 2, x.device != cpu, not may_differ])
    out = backward_indices if matches_backward else where(is_small, backward_indices, generic_indices)
