# Stateless random numbers. A result is a function of `key`, and `x` gives only its shape and dtype.

- op: _philox_key_split
  args: (Tensor key, int num_splits)
  output: Tensor(out)
  kernel: {func: aten._philox_key_split}
  traits: discrete

- op: _philox_key_fold_in
  args: (Tensor key, int data)
  output: Tensor(out)
  kernel: {func: aten._philox_key_fold_in}
  traits: discrete

- op: _philox_key_fold_in_tensor
  args: (Tensor key, Tensor data)
  output: Tensor(out)
  kernel: {func: aten._philox_key_fold_in.Tensor}
  traits: discrete

- op: _philox_randint
  args: (Tensor x, Tensor key, int? low = None, int? high = None)
  output: Tensor(out)
  kernel: {func: aten._philox_randint}
  traits: discrete

- op: _philox_normal
  args: (Tensor x, Tensor key, float mean = 0.0, float std = 1.0)
  output: Tensor(out)
  kernel: {func: aten._philox_normal}
  non_differentiable: key
  backward: bernoulli_grad

- op: _philox_uniform
  args: (Tensor x, Tensor key, float low = 0.0, float high = 1.0)
  output: Tensor(out)
  kernel: {func: aten._philox_uniform}
  non_differentiable: key
  backward: bernoulli_grad

- op: _philox_uniform_tensor
  args: (Tensor x, Tensor key, Tensor low, Tensor high)
  output: Tensor(out)
  kernel: {func: aten._philox_uniform.Tensor}
  non_differentiable: key
  backward: _philox_uniform_tensor_grad

# The sample is `low + (high - low) * unit_sample`, and `key` reproduces `unit_sample`.
- backward_op: _philox_uniform_tensor_grad
  composite: |
    unit_sample = _philox_uniform(zeros(out_grad.shape, dtype=out_grad.dtype, device=out_grad.device), key)
    x_grad = None
    low_grad = out_grad * (1 - unit_sample)
    high_grad = out_grad * unit_sample
