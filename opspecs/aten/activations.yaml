# Activations. Each backward kernel has a composite.

- op: relu
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.relu}
  traits: pointwise
  backward: relu_grad

- backward_op: relu_grad
  invoke: aten.threshold_backward(out_grad, out, 0)

- op: threshold_backward
  args: (Tensor grad_output, Tensor x, Scalar threshold)
  output: Tensor(out)
  kernel: {func: aten.threshold_backward}
  traits: pointwise
  composite: out = where(x <= threshold, 0, grad_output)

- op: sigmoid
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.sigmoid}
  traits: pointwise
  backward: sigmoid_grad

- backward_op: sigmoid_grad
  complex: true
  invoke: aten.sigmoid_backward(out_grad, out)

- op: sigmoid_backward
  args: (Tensor grad_output, Tensor output)
  output: Tensor(out)
  kernel: {func: aten.sigmoid_backward}
  traits: pointwise
  composite: out = grad_output * conj(output * (1 - output))

- op: silu
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.silu}
  traits: pointwise
  composite: out = x * sigmoid(x)
  backward: silu_grad

- backward_op: silu_grad
  invoke: aten.silu_backward(out_grad, x)

- op: silu_backward
  args: (Tensor grad_output, Tensor x)
  output: Tensor(out)
  kernel: {func: aten.silu_backward}
  traits: pointwise
  composite: |
    gate = sigmoid(x)
    out = grad_output * (gate * (1 + x * (1 - gate)))

- op: gelu
  args: (Tensor x, *, str approximate = "none")
  output: Tensor(out)
  kernel: {func: aten.gelu}
  traits: pointwise
  verify: {approximate: {values: [none, tanh]}}
  composite: |
    if approximate == "tanh":
        out = 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x * x * x)))
    else:
        out = 0.5 * x * (1 + erf(x * sqrt(0.5)))
  backward: gelu_grad

- backward_op: gelu_grad
  invoke: aten.gelu_backward(out_grad, x, approximate=approximate)

- op: gelu_backward
  args: (Tensor grad_output, Tensor x, *, str approximate = "none")
  output: Tensor(out)
  kernel: {func: aten.gelu_backward}
  traits: pointwise
  verify: {approximate: {values: [none, tanh]}}
  composite: |
    if approximate == "tanh":
        tanh_inner = tanh(sqrt(2 / pi) * (x + 0.044715 * x * x * x))
        inner_derivative = sqrt(2 / pi) * (1 + 3 * 0.044715 * x * x)
        derivative = 0.5 * (1 + tanh_inner) + 0.5 * x * (1 - tanh_inner * tanh_inner) * inner_derivative
    else:
        derivative = 0.5 * (1 + erf(x * sqrt(0.5))) + x * exp(-0.5 * x * x) * sqrt(0.5 / pi)
    out = grad_output * derivative

- op: hardtanh
  args: (Tensor x, Scalar min_val = -1, Scalar max_val = 1)
  output: Tensor(out)
  kernel: {func: aten.hardtanh}
  traits: pointwise
  backward: hardtanh_grad

- backward_op: hardtanh_grad
  invoke: aten.hardtanh_backward(out_grad, x, min_val, max_val)

- op: hardtanh_backward
  args: (Tensor grad_output, Tensor x, Scalar min_val, Scalar max_val)
  output: Tensor(out)
  kernel: {func: aten.hardtanh_backward}
  traits: pointwise
  composite: out = where((x > min_val) & (x < max_val), grad_output, 0)

- op: threshold
  args: (Tensor x, Scalar threshold, Scalar value)
  output: Tensor(out)
  kernel: {func: aten.threshold}
  traits: pointwise
  composite: out = where(x <= threshold, value, x)
  backward: threshold_grad

- backward_op: threshold_grad
  invoke: aten.threshold_backward(out_grad, x, threshold)

- op: leaky_relu
  args: (Tensor x, Scalar negative_slope = 0.01)
  output: Tensor(out)
  kernel: {func: aten.leaky_relu}
  traits: pointwise
  composite: out = where(x > 0, x, x * negative_slope)
  backward: leaky_relu_grad

- backward_op: leaky_relu_grad
  invoke: aten.leaky_relu_backward(out_grad, x, negative_slope, False)

- op: leaky_relu_backward
  args: (Tensor grad_output, Tensor x, Scalar negative_slope, bool self_is_result)
  output: Tensor(out)
  kernel: {func: aten.leaky_relu_backward}
  traits: pointwise
  composite: out = where(x > 0, grad_output, grad_output * negative_slope)

- op: elu
  args: (Tensor x, Scalar alpha = 1, Scalar scale = 1, Scalar input_scale = 1)
  output: Tensor(out)
  kernel: {func: aten.elu}
  traits: pointwise
  composite: out = where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))
  backward: elu_grad

- backward_op: elu_grad
  invoke: aten.elu_backward(out_grad, alpha, scale, input_scale, False, x)

- op: elu_backward
  args: (Tensor grad_output, Scalar alpha, Scalar scale, Scalar input_scale, bool is_result, Tensor self_or_result)
  output: Tensor(out)
  kernel: {func: aten.elu_backward}
  traits: pointwise
  composite: |
    negative_input = where(self_or_result >= 0, 0, self_or_result)
    exp_term = negative_input + alpha * scale if is_result else exp(negative_input * input_scale) * (alpha * scale)
    out = where(self_or_result > 0, grad_output * scale, grad_output * exp_term * input_scale)

- op: celu
  args: (Tensor x, Scalar alpha = 1.0)
  output: Tensor(out)
  kernel: {func: aten.celu}
  traits: pointwise
  composite: out = elu(x, alpha, 1, 1 / alpha)
  backward: celu_grad

- backward_op: celu_grad
  invoke: aten.elu_backward(out_grad, alpha, 1, 1 / alpha, False, x)

- helper: selu
  args: (Tensor x)
  output: Tensor(out)
  composite: out = elu(x, 1.6732632423543772, 1.0507009873554805)

- helper: relu6
  args: (Tensor x)
  output: Tensor(out)
  composite: out = hardtanh(x, 0, 6)

- op: hardsigmoid
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.hardsigmoid}
  traits: pointwise
  composite: out = clamp(x + 3, 0, 6) / 6
  backward: hardsigmoid_grad

- backward_op: hardsigmoid_grad
  invoke: aten.hardsigmoid_backward(out_grad, x)

- op: hardsigmoid_backward
  args: (Tensor grad_output, Tensor x)
  output: Tensor(out)
  kernel: {func: aten.hardsigmoid_backward}
  traits: pointwise
  composite: out = where((x > -3) & (x < 3), grad_output / 6, 0)

- op: hardswish
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.hardswish}
  traits: pointwise
  composite: out = x * clamp(x + 3, 0, 6) / 6
  backward: hardswish_grad

- backward_op: hardswish_grad
  invoke: aten.hardswish_backward(out_grad, x)

- op: hardswish_backward
  args: (Tensor grad_output, Tensor x)
  output: Tensor(out)
  kernel: {func: aten.hardswish_backward}
  traits: pointwise
  composite: out = where(x <= -3, 0, where(x >= 3, grad_output, grad_output * (x / 3 + 0.5)))

- op: hardshrink
  args: (Tensor x, Scalar lambd = 0.5)
  output: Tensor(out)
  kernel: {func: aten.hardshrink}
  traits: pointwise
  composite: out = where(abs(x) <= lambd, 0, x)
  backward: hardshrink_grad

- backward_op: hardshrink_grad
  invoke: aten.hardshrink_backward(out_grad, x, lambd)

- op: hardshrink_backward
  args: (Tensor grad_out, Tensor x, Scalar lambd)
  output: Tensor(out)
  kernel: {func: aten.hardshrink_backward}
  traits: pointwise
  composite: out = where(abs(x) > lambd, grad_out, 0)

- op: softshrink
  args: (Tensor x, Scalar lambd = 0.5)
  output: Tensor(out)
  kernel: {func: aten.softshrink}
  traits: pointwise
  composite: out = x - clamp(x, -lambd, lambd)
  backward: softshrink_grad

- backward_op: softshrink_grad
  invoke: aten.softshrink_backward(out_grad, x, lambd)

- op: softshrink_backward
  args: (Tensor grad_output, Tensor x, Scalar lambd)
  output: Tensor(out)
  kernel: {func: aten.softshrink_backward}
  traits: pointwise
  composite: out = where(abs(x) > lambd, grad_output, 0)

- op: softplus
  args: (Tensor x, Scalar beta = 1, Scalar threshold = 20)
  output: Tensor(out)
  kernel: {func: aten.softplus}
  traits: pointwise
  composite: out = where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)
  backward: softplus_grad

- backward_op: softplus_grad
  invoke: aten.softplus_backward(out_grad, x, beta, threshold)

- op: softplus_backward
  args: (Tensor grad_output, Tensor x, Scalar beta, Scalar threshold)
  output: Tensor(out)
  kernel: {func: aten.softplus_backward}
  traits: pointwise
  composite: out = where(x * beta > threshold, grad_output, grad_output * sigmoid(x * beta))

- op: mish
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.mish}
  traits: pointwise
  composite: out = x * tanh(softplus(x))
  backward: mish_grad

- backward_op: mish_grad
  invoke: aten.mish_backward(out_grad, x)

- op: mish_backward
  args: (Tensor grad_output, Tensor x)
  output: Tensor(out)
  kernel: {func: aten.mish_backward}
  traits: pointwise
  composite: |
    gate = tanh(softplus(x))
    out = grad_output * (gate + x * sigmoid(x) * (1 - gate * gate))

- op: log_sigmoid_forward
  args: (Tensor x)
  output: Tensor(out), Tensor(buffer)
  kernel: {func: aten.log_sigmoid_forward}
  non_differentiable: buffer
  composite: |
    buffer = exp(-abs(x))
    out = clamp_max(x, 0) - log1p(buffer)
  backward: log_sigmoid_forward_grad

- backward_op: log_sigmoid_forward_grad
  invoke: aten.log_sigmoid_backward(out_grad, x, buffer)

- op: log_sigmoid_backward
  args: (Tensor grad_output, Tensor x, Tensor buffer)
  output: Tensor(out)
  kernel: {func: aten.log_sigmoid_backward}
  non_differentiable: buffer
  composite: out = grad_output * sigmoid(-x)

- helper: logsigmoid
  args: (Tensor x)
  output: Tensor(out)
  composite: out = log_sigmoid_forward(x)[0]

- helper: softsign
  args: (Tensor x)
  output: Tensor(out)
  composite: out = x / (1 + abs(x))

- helper: tanhshrink
  args: (Tensor x)
  output: Tensor(out)
  composite: out = x - tanh(x)

- op: glu
  args: (Tensor x, int dim = -1)
  output: Tensor(out)
  kernel: {func: aten.glu}
  verify: {x: {shape: [4, 6]}}
  composite: |
    half_size = x.shape[dim] // 2
    out = slice(x, dim, 0, half_size) * sigmoid(slice(x, dim, half_size))
  backward: glu_grad

- backward_op: glu_grad
  invoke: aten.glu_backward(out_grad, x, dim)

- op: glu_backward
  args: (Tensor grad_output, Tensor x, int dim)
  output: Tensor(out)
  kernel: {func: aten.glu_backward}
  composite: |
    half_size = x.shape[dim] // 2
    gate = sigmoid(slice(x, dim, half_size))
    value_grad = grad_output * gate
    out = cat([value_grad, value_grad * slice(x, dim, 0, half_size) * (1 - gate)], dim)

- op: _prelu_kernel
  args: (Tensor x, Tensor weight)
  output: Tensor(out)
  kernel: {func: aten._prelu_kernel}
  traits: pointwise
  composite: out = where(x > 0, x, x * weight)
  backward: _prelu_kernel_grad

- backward_op: _prelu_kernel_grad
  invoke: aten._prelu_kernel_backward(out_grad, x, weight)

- op: _prelu_kernel_backward
  args: (Tensor grad_output, Tensor x, Tensor weight)
  output: Tensor(grad_input), Tensor(grad_weight)
  kernel: {func: aten._prelu_kernel_backward}
  composite: |
    grad_input = where(x > 0, grad_output, grad_output * weight)
    grad_weight = where(x > 0, 0, grad_output * x)

- op: rrelu_with_noise_functional
  args: (Tensor x, Tensor noise, Scalar lower = 0.125, Scalar upper = 0.3333333333333333, bool training = False, Generator? generator = None)
  output: Tensor(out), Tensor(noise_out)
  kernel: {func: aten.rrelu_with_noise_functional}
  traits: random
  non_differentiable: noise, noise_out
  composite: |
    if training:
        # As in the CPU kernel, only elements with x <= 0 consume a random sample.
        is_leaky = reshape(x <= 0, [x.numel()])
        samples = rand([x.numel()], dtype=float64, device=x.device) * (upper - lower) + lower
        slopes = index_select(samples, 0, clamp_min(cumsum(is_leaky, 0) - 1, 0))
        noise_out = reshape(where(is_leaky, slopes, 1), x.shape).to(x.dtype)
        out = x * noise_out
    else:
        noise_out = clone(noise)
        out = leaky_relu(x, (lower + upper) / 2)
  backward: rrelu_with_noise_functional_grad

- backward_op: rrelu_with_noise_functional_grad
  invoke: x_grad = rrelu_with_noise_backward(out_grad, x, noise_out, lower, upper, training, False)

- op: rrelu_with_noise_backward
  args: (Tensor grad_output, Tensor x, Tensor noise, Scalar lower, Scalar upper, bool training, bool self_is_result)
  output: Tensor(out)
  kernel: {func: aten.rrelu_with_noise_backward}
  traits: pointwise
  composite: out = grad_output * noise if training else where(x > 0, grad_output, grad_output * ((lower + upper) / 2))

- helper: prelu
  args: (Tensor input, Tensor weight)
  output: Tensor(out)
  composite: out = _prelu_kernel(input, reshape(weight, [weight.numel()] + [1] * (input.ndim - 2) if input.ndim > 1 else []))
