# Written after the kernels were tuned, and never used to tune them.

- op: token_shift
  args: (Tensor x, Tensor previous, Tensor mix, Tensor decay)
  verify: {decay: {range: [-20, 20]}}  # Far beyond, exp overflows.
  composite: |
    mix_weight = sigmoid(mix)
    out = (x * mix_weight + previous * (1 - mix_weight)) * exp(-exp(decay))

- op: gated_norm
  args: (Tensor x, Tensor gate, Tensor weight)
  composite: |
    y = x * silu(gate)
    out = y * rsqrt(mean(y * y, [-1], True) + 1e-5) * weight

- op: soft_dice
  args: (Tensor logits, Tensor target)
  composite: |
    prediction, label = sigmoid(logits), abs(target)
    out = 1 - (2 * sum(prediction * label, [-1]) + 1) / (sum(prediction + label, [-1]) + 1)

- op: clipped_policy
  args: (Tensor log_probability, Tensor old_log_probability, Tensor advantage)
  verify: {log_probability: {range: [-20, 0]}, old_log_probability: {range: [-20, 0]}}
  composite: |
    ratio = exp(log_probability - old_log_probability)
    out = -minimum(ratio * advantage, clamp(ratio, 0.8, 1.2) * advantage)

- op: capped_softmax
  args: (Tensor scores, Tensor bias)
  composite: out = softmax(tanh(scores / 50) * 50 + bias, -1)
