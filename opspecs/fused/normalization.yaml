# Normalizations over the last dimension.

- op: rms_norm
  description: Scales each row of `x` to a root mean square of 1, then by `weight`.
  args: (Tensor x, Tensor? weight = None, double eps = 1e-6)
  output: Tensor(out)
  verify: {x: {shape: [..., width]}, weight: {shape: [width]}}
  composite: |
    y = x * rsqrt(mean(x * x, dim=[-1], keepdim=True) + eps)
    out = y if weight is None else y * weight

- op: add_rms_norm
  description: Returns `rms_norm(x + residual, weight, eps)`, and the sum for the next block.
  args: (Tensor x, Tensor residual, Tensor? weight = None, double eps = 1e-6)
  output: Tensor(out), Tensor(total)
  verify: {x: {shape: [..., width]}, residual: {shape: [..., width]}, weight: {shape: [width]}}
  composite: |
    total = x + residual
    out = rms_norm(total, weight, eps)

- op: layer_norm
  description: Normalizes each row of `x` to mean 0 and variance 1, then scales and shifts it.
  args: (Tensor x, Tensor? weight = None, Tensor? bias = None, double eps = 1e-5)
  output: Tensor(out)
  verify: {x: {shape: [..., width]}, weight: {shape: [width]}, bias: {shape: [width]}}
  composite: |
    centered = x - mean(x, dim=[-1], keepdim=True)
    y = centered * rsqrt(mean(centered * centered, dim=[-1], keepdim=True) + eps)
    scaled = y if weight is None else y * weight
    out = scaled if bias is None else scaled + bias
