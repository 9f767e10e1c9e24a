# Batch normalization. All variants share one formula and one backward kernel.

- op: native_batch_norm
  args: (Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool training, float momentum, float eps)
  output: Tensor(out), Tensor(save_mean), Tensor(save_invstd)
  kernel: {func: aten.native_batch_norm}
  non_differentiable: running_var
  intermediate: save_mean, save_invstd
  composite: out, save_mean, save_invstd = apply_batch_norm(input, weight, bias, running_mean, running_var, training, eps)
  backward: native_batch_norm_grad

- backward_op: native_batch_norm_grad
  invoke: |
    output_mask = [needs(input), needs(weight), needs(bias)]
    input_grad, weight_grad, bias_grad = native_batch_norm_backward(
        out_grad, input, weight, running_mean, running_var, save_mean, save_invstd, training, eps, output_mask)
    # A backward pass that recomputes the normalization passes the batch mean as `running_mean`.
    if not training and running_var is not None:
        grad_sum = sum(widen(out_grad), [0] + range(2, input.ndim))
        running_mean_grad = -apply_affine(grad_sum * rsqrt(running_var + eps), weight, None)
    else:
        running_mean_grad = None

- op: _native_batch_norm_legit_functional
  args: (Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, Tensor running_var, bool training, float momentum, float eps)
  output: Tensor(out), Tensor(save_mean), Tensor(save_invstd), Tensor(running_mean_out), Tensor(running_var_out)
  kernel: {func: aten._native_batch_norm_legit_functional}
  verify: {input: {shape: [4, 3, 2]}, weight: {shape: [3]}, bias: {shape: [3]}, running_mean: {shape: [3]}, running_var: {shape: [3], range: [0.5, 2]}}
  non_differentiable: running_mean, running_var, running_mean_out, running_var_out
  intermediate: save_mean, save_invstd
  composite: |
    out, save_mean, save_invstd = apply_batch_norm(input, weight, bias, running_mean, running_var, training, eps)
    if training:
        running_mean_out, running_var_out = update_running_stats(input, running_mean, running_var, momentum)
    else:
        running_mean_out, running_var_out = clone(running_mean), clone(running_var)
  backward: _native_batch_norm_legit_functional_grad

- backward_op: _native_batch_norm_legit_functional_grad
  invoke: |
    output_mask = [needs(input), needs(weight), needs(bias)]
    input_grad, weight_grad, bias_grad = native_batch_norm_backward(
        out_grad, input, weight, None if training else running_mean, None if training else running_var,
        save_mean, save_invstd, training, eps, output_mask)

- op: _native_batch_norm_legit_no_training
  args: (Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, Tensor running_var, float momentum, float eps)
  output: Tensor(out), Tensor(save_mean), Tensor(save_invstd)
  kernel: {func: aten._native_batch_norm_legit_no_training}
  verify: {input: {shape: [4, 3, 2]}, weight: {shape: [3]}, bias: {shape: [3]}, running_mean: {shape: [3]}, running_var: {shape: [3], range: [0.5, 2]}}
  non_differentiable: running_mean, running_var, save_mean, save_invstd
  backward: _native_batch_norm_legit_no_training_grad

- backward_op: _native_batch_norm_legit_no_training_grad
  invoke: |
    output_mask = [needs(input), needs(weight), needs(bias)]
    input_grad, weight_grad, bias_grad = native_batch_norm_backward(
        out_grad, input, weight, running_mean, running_var, save_mean, save_invstd, False, eps, output_mask)

- op: native_batch_norm_backward
  args: (Tensor grad_out, Tensor input, Tensor? weight, Tensor? running_mean, Tensor? running_var, Tensor? save_mean, Tensor? save_invstd, bool train, float eps, bool[] output_mask)
  output: Tensor(grad_input), Tensor(grad_weight), Tensor(grad_bias)
  kernel: {func: aten.native_batch_norm_backward}
  composite: |
    dims, channel_shape = [0] + range(2, input.ndim), get_channel_shape(input)
    if not train:
        channel_mean, rstd = get_running_moments(running_mean, running_var, channel_shape, eps)
    elif save_mean is None or save_invstd is None:
        channel_mean, rstd = compute_moments(input, dims, eps)
    else:
        channel_mean, rstd = reshape(widen(save_mean), channel_shape), reshape(widen(save_invstd), channel_shape)
    grad, normalized = widen(grad_out), (widen(input) - channel_mean) * rstd
    grad_sum, grad_dot = sum(grad, dims, True), sum(grad * normalized, dims, True)
    count = reduced_count(input, dims)
    projected_grad = grad - grad_sum / count - normalized * (grad_dot / count) if train else grad
    dtype = input.dtype if weight is None else weight.dtype
    grad_input = (projected_grad * apply_affine(rstd, reshape_optional(weight, channel_shape), None)).to(input.dtype)
    grad_weight = reshape(grad_dot, [input.shape[1]]).to(dtype)
    grad_bias = reshape(grad_sum, [input.shape[1]]).to(dtype)

- op: _native_batch_norm_legit_no_stats
  args: (Tensor input, Tensor? weight, Tensor? bias, bool training, float momentum, float eps)
  output: Tensor(out), Tensor(save_mean), Tensor(save_invstd)
  kernel: {func: aten._native_batch_norm_legit.no_stats}
  verify: {input: {shape: [4, 3, 2]}, weight: {shape: [3]}, bias: {shape: [3]}, training: {values: [true]}}
  intermediate: save_mean, save_invstd
  composite: out, save_mean, save_invstd = apply_batch_norm(input, weight, bias, None, None, True, eps)
  backward: _native_batch_norm_legit_no_stats_grad

- backward_op: _native_batch_norm_legit_no_stats_grad
  invoke: |
    output_mask = [needs(input), needs(weight), needs(bias)]
    input_grad, weight_grad, bias_grad = native_batch_norm_backward(
        out_grad, input, weight, None, None, save_mean, save_invstd, training, eps, output_mask)

- op: _batch_norm_with_update_functional
  args: (Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, Tensor running_var, float momentum, float eps)
  output: Tensor(out), Tensor(save_mean), Tensor(save_invstd), Tensor(reserve), Tensor(running_mean_out), Tensor(running_var_out)
  kernel: {func: aten._batch_norm_with_update_functional}
  verify: {input: {shape: [4, 3, 2]}, weight: {shape: [3]}, bias: {shape: [3]}, running_mean: {shape: [3]}, running_var: {shape: [3], range: [0.5, 2]}}
  non_differentiable: running_mean, running_var, reserve, running_mean_out, running_var_out
  intermediate: save_mean, save_invstd
  composite: |
    out, save_mean, save_invstd = apply_batch_norm(input, weight, bias, None, None, True, eps)
    reserve = zeros([0], dtype=uint8, device=input.device)
    running_mean_out, running_var_out = update_running_stats(input, running_mean, running_var, momentum)
  backward: _batch_norm_with_update_functional_grad

- backward_op: _batch_norm_with_update_functional_grad
  invoke: |
    output_mask = [needs(input), needs(weight), needs(bias)]
    input_grad, weight_grad, bias_grad = native_batch_norm_backward(
        out_grad, input, weight, None, None, save_mean, save_invstd, True, eps, output_mask)

- op: _batch_norm_no_update
  args: (Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, float momentum, float eps)
  output: Tensor(out), Tensor(save_mean), Tensor(save_invstd), Tensor(reserve)
  kernel: {func: aten._batch_norm_no_update}
  non_differentiable: running_mean, running_var, save_mean, save_invstd, reserve
  composite: |
    out, save_mean, save_invstd = apply_batch_norm(input, weight, bias, running_mean, running_var, False, eps)
    reserve = zeros([0], dtype=uint8, device=input.device)
  backward: _native_batch_norm_legit_no_training_grad

- op: cudnn_batch_norm
  args: (Tensor input, Tensor weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool training, float exponential_average_factor, float epsilon)
  output: Tensor(out), Tensor(save_mean), Tensor(save_invstd), Tensor(reserve)
  kernel: {func: aten.cudnn_batch_norm}
  traits: cuda_only
  non_differentiable: running_mean, running_var, reserve
  intermediate: save_mean, save_invstd
  composite: |
    out, save_mean, save_invstd = apply_batch_norm(input, weight, bias, running_mean, running_var, training, epsilon)
    reserve = zeros([0], dtype=uint8, device=input.device)
  backward: cudnn_batch_norm_grad

- backward_op: cudnn_batch_norm_grad
  invoke: |
    output_mask = [needs(input), needs(weight), needs(bias)]
    input_grad, weight_grad, bias_grad = native_batch_norm_backward(
        out_grad, input, weight, running_mean, running_var, save_mean, save_invstd, training, epsilon, output_mask)

- op: miopen_batch_norm
  args: (Tensor input, Tensor weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool training, float exponential_average_factor, float epsilon)
  output: Tensor(out), Tensor(save_mean), Tensor(save_invstd)
  kernel: {func: aten.miopen_batch_norm}
  traits: cuda_only
  non_differentiable: running_mean, running_var
  intermediate: save_mean, save_invstd
  composite: out, save_mean, save_invstd = apply_batch_norm(input, weight, bias, running_mean, running_var, training, epsilon)
  backward: cudnn_batch_norm_grad

- helper: apply_batch_norm
  args: (Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool training, float eps)
  output: Tensor(out), Tensor(save_mean), Tensor(save_invstd)
  composite: |
    channel_shape = get_channel_shape(input)
    if training:
        channel_mean, rstd = compute_moments(input, [0] + range(2, input.ndim), eps)
        save_mean, save_invstd = reshape(channel_mean, [input.shape[1]]), reshape(rstd, [input.shape[1]])
    else:
        channel_mean, rstd = get_running_moments(running_mean, running_var, channel_shape, eps)
        save_mean = save_invstd = zeros([0], dtype=widen(input.dtype), device=input.device)
    scale = apply_affine(rstd, reshape_optional(weight, channel_shape), None)
    out = apply_affine(widen(input) - channel_mean, scale, reshape_optional(bias, channel_shape)).to(input.dtype)

- helper: get_running_moments
  args: (Tensor? running_mean, Tensor? running_var, int[] shape, float eps)
  output: Tensor(channel_mean), Tensor(rstd)
  composite: |
    if running_mean is None or running_var is None:
        unsupported("batch norm requires running_mean and running_var when training=False")
    channel_mean, rstd = reshape(widen(running_mean), shape), reshape(rsqrt(widen(running_var) + eps), shape)

- helper: update_running_stats
  args: (Tensor input, Tensor running_mean, Tensor running_var, float momentum)
  output: Tensor(new_mean), Tensor(new_var)
  composite: |
    dims = [0] + range(2, input.ndim)
    count = reduced_count(input, dims)
    channel_mean = mean(widen(input), dims, True)
    variance = mean(square(widen(input) - channel_mean), dims, True) * count / (count - 1)
    new_mean = (widen(running_mean) * (1 - momentum) + reshape(channel_mean, running_mean.shape) * momentum).to(running_mean.dtype)
    new_var = (widen(running_var) * (1 - momentum) + reshape(variance, running_var.shape) * momentum).to(running_var.dtype)

- helper: get_channel_shape
  args: (Tensor x)
  output: int[](shape)
  composite: shape = [1, x.shape[1]] + [1] * (x.ndim - 2)
