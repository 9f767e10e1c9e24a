# Layer, group, RMS and weight normalization.

- op: native_layer_norm
  args: (Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias, float eps)
  output: Tensor(out), Tensor(mean), Tensor(rstd)
  kernel: {func: aten.native_layer_norm}
  intermediate: mean, rstd
  composite: |
    mean, rstd = compute_moments(input, range(-len(normalized_shape), 0), eps)
    out = apply_affine((widen(input) - mean) * rstd, weight, bias).to(input.dtype)
  backward: native_layer_norm_grad

- backward_op: native_layer_norm_grad
  invoke: |
    grad, values, input_mean, input_rstd, kernel_weight, kernel_bias = out_grad, input, mean, rstd, weight, bias
    if mean.dtype != widen(mean.dtype):
        # Only the CPU kernel rounds its statistics to half precision. It also accumulates in half
        # precision.
        grad, values, kernel_weight, kernel_bias = widen(grad), widen(values), widen(kernel_weight), widen(kernel_bias)
        input_mean, input_rstd = compute_moments(input, range(-len(normalized_shape), 0), eps)
    input_grad, weight_grad, bias_grad = native_layer_norm_backward(
        grad, values, normalized_shape, input_mean, input_rstd, kernel_weight, kernel_bias, [needs(input), needs(weight), needs(bias)])

- op: native_layer_norm_backward
  args: (Tensor grad_out, Tensor input, int[] normalized_shape, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, bool[] output_mask)
  output: Tensor(grad_input), Tensor(grad_weight), Tensor(grad_bias)
  kernel: {func: aten.native_layer_norm_backward}
  composite: |
    grad = widen(grad_out)
    normalized = (widen(input) - mean) * rstd
    dims = range(-len(normalized_shape), 0)
    dtype = input.dtype if weight is None else weight.dtype
    grad_input = (project_norm_grad(apply_affine(grad, weight, None), normalized, dims) * rstd).to(input.dtype)
    grad_weight = sum_to(grad * normalized, normalized_shape).to(dtype)
    grad_bias = sum_to(grad, normalized_shape).to(dtype)

- op: native_group_norm
  args: (Tensor input, Tensor? weight, Tensor? bias, int N, int C, int HxW, int group, float eps)
  output: Tensor(out), Tensor(mean), Tensor(rstd)
  kernel: {func: aten.native_group_norm}
  traits: differentiable_intermediates
  intermediate: mean, rstd
  composite: |
    grouped, channel_shape = reshape(input, [N, group, C // group, HxW]), [group, C // group, 1]
    input_mean, input_rstd = compute_moments(grouped, [2, 3], eps)
    normalized = (widen(grouped) - input_mean) * input_rstd
    result = apply_affine(normalized, reshape_optional(weight, channel_shape), reshape_optional(bias, channel_shape))
    out = reshape(result, input.shape).to(input.dtype)
    mean, rstd = reshape(input_mean, [N, group]), reshape(input_rstd, [N, group])
  backward: native_group_norm_grad

- backward_op: native_group_norm_grad
  invoke: |
    output_mask = [needs(input), needs(weight), needs(bias)]
    # The kernel takes the shape of the bias gradient from the weight, so it requires a weight.
    kernel_weight = ones_like(bias) if weight is None and bias is not None else weight
    input_grad, weight_grad, bias_grad = native_group_norm_backward(
        contiguous(out_grad), contiguous(input), mean, rstd, kernel_weight, N, C, HxW, group, output_mask)

- op: native_group_norm_backward
  args: (Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? weight, int N, int C, int HxW, int group, bool[] output_mask)
  output: Tensor(grad_input), Tensor(grad_weight), Tensor(grad_bias)
  kernel: {func: aten.native_group_norm_backward}
  composite: |
    shape = [N, group, C // group, HxW]
    grad, input_rstd = reshape(widen(grad_out), shape), rstd[..., None, None]
    normalized = (reshape(widen(input), shape) - mean[..., None, None]) * input_rstd
    normalized_grad = apply_affine(grad, reshape_optional(weight, [group, C // group, 1]), None)
    dtype = input.dtype if weight is None else weight.dtype
    grad_input = reshape(project_norm_grad(normalized_grad, normalized, [2, 3]) * input_rstd, input.shape).to(input.dtype)
    grad_weight = reshape(sum(grad * normalized, [0, 3]), [C]).to(dtype)
    grad_bias = reshape(sum(grad, [0, 3]), [C]).to(dtype)

- helper: layer_norm
  args: (Tensor input, int[] normalized_shape, Tensor? weight = None, Tensor? bias = None, float eps = 1e-5)
  output: Tensor(out)
  composite: |
    input_mean, rstd = compute_moments(input, range(-len(normalized_shape), 0), eps)
    out = apply_affine((widen(input) - input_mean) * rstd, weight, bias).to(input.dtype)

- helper: compute_moments
  args: (Tensor x, int[] dims, float eps)
  output: Tensor(input_mean), Tensor(rstd)
  composite: |
    input_mean = mean(widen(x), dims, True)
    rstd = rsqrt(mean(square(widen(x) - input_mean), dims, True) + eps)

# Subtracts from `grad`, the gradient of `normalized`, the terms that flow through the mean and the
# variance.
- helper: project_norm_grad
  args: (Tensor grad, Tensor normalized, int[] dims)
  output: Tensor(out)
  composite: out = grad - mean(grad, dims, True) - normalized * mean(grad * normalized, dims, True)

- helper: apply_affine
  args: (Tensor x, Tensor? weight, Tensor? bias)
  output: Tensor(out)
  composite: |
    scaled = x if weight is None else x * weight
    out = scaled if bias is None else scaled + bias

- helper: widen
  args: (Tensor? x)
  output: Tensor?(out)
  composite: out = None if x is None else widen(x)

- helper: reshape_optional
  args: (Tensor? x, int[] shape)
  output: Tensor?(out)
  composite: out = None if x is None else reshape(x, shape)

- op: _fused_rms_norm
  args: (Tensor input, int[] normalized_shape, Tensor? weight, float? eps)
  output: Tensor(out), Tensor(rstd)
  kernel: {func: aten._fused_rms_norm}
  traits: cuda_only, differentiable_intermediates
  intermediate: rstd
  composite: |
    widened = widen(input)
    mean_square = mean(square(widened), range(-len(normalized_shape), 0), True)
    rstd = rsqrt(mean_square + (finfo(widened.dtype).eps if eps is None else eps))
    out = apply_affine(widened * rstd, weight, None).to(input.dtype)
  backward: _fused_rms_norm_grad

- backward_op: _fused_rms_norm_grad
  invoke: |
    input_grad, weight_grad = _fused_rms_norm_backward(
        out_grad, input, normalized_shape, rstd, weight, [needs(input), needs(weight)])

- op: _fused_rms_norm_backward
  args: (Tensor grad_out, Tensor input, int[] normalized_shape, Tensor rstd, Tensor? weight, bool[] output_mask)
  output: Tensor(grad_input), Tensor(grad_weight)
  kernel: {func: aten._fused_rms_norm_backward}
  traits: cuda_only
  composite: |
    grad, normalized = widen(grad_out), widen(input) * rstd
    normalized_grad = apply_affine(grad, weight, None)
    projection = mean(normalized_grad * normalized, range(-len(normalized_shape), 0), True)
    grad_input = ((normalized_grad - normalized * projection) * rstd).to(input.dtype)
    grad_weight = sum_to(grad * normalized, normalized_shape).to(input.dtype if weight is None else weight.dtype)

- op: _weight_norm_interface
  args: (Tensor v, Tensor g, int dim = 0)
  output: Tensor(out), Tensor(norms)
  kernel: {func: aten._weight_norm_interface}
  intermediate: norms
  verify: {v: {shape: [3, 4]}, g: {shape: [3, 1]}, dim: {values: [0]}}
  composite: |
    norms = sqrt(sum_to(square(widen(v)), g.shape))
    out = (widen(v) * (g / norms)).to(v.dtype)
  backward: _weight_norm_interface_grad

- backward_op: _weight_norm_interface_grad
  invoke: v_grad, g_grad = _weight_norm_interface_backward(contiguous(out_grad), v, g, norms, dim)

- op: _weight_norm_interface_backward
  args: (Tensor grad_w, Tensor saved_v, Tensor saved_g, Tensor saved_norms, int dim)
  output: Tensor(grad_v), Tensor(grad_g)
  kernel: {func: aten._weight_norm_interface_backward}
  composite: |
    grad, direction = widen(grad_w), widen(saved_v) / saved_norms
    projection = sum_to(grad * direction, saved_g.shape)
    grad_v = ((grad - direction * projection) * (saved_g / saved_norms)).to(saved_v.dtype)
    grad_g = projection.to(saved_g.dtype)

- helper: group_norm
  args: (Tensor input, int num_groups, Tensor? weight = None, Tensor? bias = None, float eps = 1e-5)
  output: Tensor(out)
  composite: |
    grouped, channel_shape = reshape(input, [input.shape[0], num_groups, prod(input.shape[1:]) // num_groups]), get_channel_shape(input)
    normalized = reshape(layer_norm(widen(grouped), grouped.shape[2:], eps=eps), input.shape)
    out = apply_affine(normalized, reshape_optional(weight, channel_shape), reshape_optional(bias, channel_shape)).to(input.dtype)
