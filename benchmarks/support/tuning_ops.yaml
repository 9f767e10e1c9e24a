# With the built-in ops, these are what the kernels were tuned on.

- op: snake
  args: (Tensor x, Tensor alpha)
  composite: |
    sine = sin(alpha * x)
    out = x + sine * sine / (alpha * alpha + 0.1)

- op: dynamic_tanh
  args: (Tensor x, Tensor alpha, Tensor weight, Tensor bias)
  composite: out = tanh(alpha * x) * weight + bias

- op: cosine
  args: (Tensor a, Tensor b)
  composite: out = sum(a * b, [-1]) * rsqrt(sum(a * a, [-1]) * sum(b * b, [-1]) + 1e-8)

- op: gated_blend
  args: (Tensor gate, Tensor state, Tensor candidate)
  composite: |
    update_gate = sigmoid(gate)
    out = update_gate * state + (1 - update_gate) * tanh(candidate)

- op: divergence
  args: (Tensor student, Tensor teacher)
  composite: |
    target = log_softmax(teacher / 2, -1)
    out = sum(exp(target) * (target - log_softmax(student / 2, -1)), [-1])

- op: lstm_cell
  args: (Tensor input_gate, Tensor forget_gate, Tensor candidate, Tensor state)
  output: Tensor(hidden), Tensor(cell)
  composite: |
    cell = sigmoid(forget_gate) * state + sigmoid(input_gate) * tanh(candidate)
    hidden = tanh(cell)

- op: modulated_norm
  args: (Tensor x, Tensor scale, Tensor shift, Tensor gate)
  composite: |
    centered = x - mean(x, [-1], True)
    normalized = centered / sqrt(mean(centered**2, [-1], True) + 1e-6)
    out = x + tanh(gate) * (normalized * (1 + scale) + shift)

- op: gaussian_nll
  args: (Tensor center, Tensor raw_variance, Tensor target)
  composite: |
    variance = softplus(raw_variance) + 1e-3
    out = 0.5 * mean(log(variance) + (target - center) ** 2 / variance, [-1])

- op: star_relu
  args: (Tensor x, Tensor scale, Tensor bias)
  composite: out = scale * relu(x) ** 2 + bias

- op: entropy
  args: (Tensor logits)
  composite: |
    log_probability = logits - logsumexp(logits, [-1], True)
    out = -sum(exp(log_probability) * log_probability, [-1])
