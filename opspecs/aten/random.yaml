# Random sampling. As in PyTorch, only the gamma distribution is reparameterized.

- op: randint_low
  args: (int low, int high, int[] size, *, ScalarType? dtype = int64, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.randint.low}
  traits: discrete, random

- op: randperm
  args: (int n, *, ScalarType? dtype = int64, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.randperm}
  traits: discrete, random

- op: multinomial
  args: (Tensor x, int num_samples, bool replacement = False, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.multinomial}
  traits: discrete, random

- op: bernoulli
  args: (Tensor x, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.bernoulli}
  traits: random
  verify: {x: {range: [0.1, 0.9]}}
  composite: out = (rand(x.shape, dtype=widen(x.dtype), device=x.device) < x).to(x.dtype)
  backward: bernoulli_grad

- backward_op: bernoulli_grad
  composite: x_grad = None

- op: poisson
  args: (Tensor x, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.poisson}
  traits: random
  backward: bernoulli_grad

- op: uniform
  args: (Tensor x, float from = 0.0, float to = 1.0, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.uniform}
  traits: random
  backward: bernoulli_grad

- op: normal_functional
  args: (Tensor x, float mean = 0.0, float std = 1.0, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.normal_functional}
  traits: random
  composite: out = mean + std * randn(x.shape, dtype=x.dtype, device=x.device)
  backward: bernoulli_grad

- op: exponential
  args: (Tensor x, float lambd = 1.0, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.exponential}
  traits: random
  backward: bernoulli_grad

- op: cauchy
  args: (Tensor x, float median = 0.0, float sigma = 1.0, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.cauchy}
  traits: random
  backward: bernoulli_grad

- op: log_normal
  args: (Tensor x, float mean = 1.0, float std = 2.0, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.log_normal}
  traits: random
  backward: bernoulli_grad

- op: geometric
  args: (Tensor x, float p, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.geometric}
  traits: random
  backward: bernoulli_grad

- op: random
  args: (Tensor x, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.random}
  traits: random
  backward: bernoulli_grad

- op: random_to
  args: (Tensor x, int to, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.random.to}
  traits: random
  backward: bernoulli_grad

- op: random_from
  args: (Tensor x, int from, int? to, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.random.from}
  traits: random
  backward: bernoulli_grad

- op: bernoulli_tensor
  args: (Tensor x, Tensor p, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.bernoulli.Tensor}
  traits: random
  verify: {p: {range: [0.1, 0.9]}}
  backward: bernoulli_tensor_grad

- backward_op: bernoulli_tensor_grad
  composite: |
    x_grad = None
    p_grad = None

- op: normal_tensor_float
  args: (Tensor mean, float std = 1.0, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.normal.Tensor_float}
  traits: random
  composite: out = mean + std * randn(mean.shape, dtype=mean.dtype, device=mean.device)
  backward: normal_tensor_float_grad

- backward_op: normal_tensor_float_grad
  composite: mean_grad = None

- op: normal_float_tensor
  args: (float mean, Tensor std, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.normal.float_Tensor}
  traits: random
  verify: {std: {range: [0.5, 2]}}
  composite: out = mean + std * randn(std.shape, dtype=std.dtype, device=std.device)
  backward: normal_float_tensor_grad

- backward_op: normal_float_tensor_grad
  composite: std_grad = None

- op: normal_tensor_tensor
  args: (Tensor mean, Tensor std, *, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten.normal.Tensor_Tensor}
  traits: random
  verify: {std: {range: [0.5, 2]}}
  composite: out = mean + std * randn(broadcast_shapes(mean.shape, std.shape), dtype=mean.dtype, device=mean.device)
  backward: normal_tensor_tensor_grad

- backward_op: normal_tensor_tensor_grad
  composite: |
    mean_grad = None
    std_grad = None

- op: _standard_gamma
  args: (Tensor x, Generator? generator = None)
  output: Tensor(out)
  kernel: {func: aten._standard_gamma}
  traits: random
  verify: {x: {range: [0.5, 3]}}
  backward: _standard_gamma_grad

- backward_op: _standard_gamma_grad
  max_order: 1
  composite: x_grad = out_grad * _standard_gamma_grad(x, out)

- op: _standard_gamma_grad
  args: (Tensor x, Tensor output)
  output: Tensor(out)
  kernel: {func: aten._standard_gamma_grad}

- op: normal_float_float
  args: (float mean, float std, int[] size, *, Generator? generator = None, ScalarType? dtype = None, Layout? layout = None, Device? device = None, bool? pin_memory = None)
  output: Tensor(out)
  kernel: {func: aten.normal.float_float}
  traits: discrete, random
  composite: out = mean + std * randn(size, dtype=dtype, device=device)
