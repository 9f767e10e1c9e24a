# A substitute for Paddle's spec files, used if those are absent. The signatures are Paddle's.

- op: tanh
  args: (Tensor x)
  kernel: {func: tanh}
  backward: tanh_grad

- backward_op: tanh_grad
  args: (Tensor out, Tensor out_grad)
  output: Tensor(x_grad)
  composite: tanh_grad(out, out_grad, x_grad)
  backward: tanh_double_grad

- backward_op: tanh_double_grad
  forward: tanh_grad(Tensor y, Tensor dy) -> Tensor(dx)
  composite: tanh_double_grad(y, dy, dx_grad, y_grad, dy_grad)

- op: concat
  args: (Tensor[] x, Scalar axis = 0)
  kernel: {func: concat}
  backward: concat_grad

- backward_op: concat_grad
  composite: concat_grad(x, out_grad, axis, x_grad)
  no_need_buffer: x

- op: tile
  args: (Tensor x, IntArray repeat_times = {})
  kernel: {func: tile}
  backward: tile_grad

- backward_op: tile_grad
  composite: tile_grad(x, out_grad, repeat_times, x_grad)

- op: layer_norm
  args: (Tensor x, Tensor? scale, Tensor? bias, float epsilon, int begin_norm_axis)
  output: Tensor(out), Tensor(mean), Tensor(variance)
  kernel: {func: layer_norm}
  backward: layer_norm_grad

- backward_op: layer_norm_grad
  composite: layer_norm_grad(x, scale, bias, mean, variance, out_grad, epsilon,
    begin_norm_axis, x_grad, scale_grad, bias_grad)

- op: erf
  args: (Tensor x)
  kernel: {func: erf}
  backward: erf_grad

- backward_op: erf_grad
  composite: erf_grad(x, out_grad, x_grad)
