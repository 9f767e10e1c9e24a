# The pointwise and row-wise steps of attention.

- op: rotary_embedding
  description: |
    Rotates element i of each row of `x` with element i + width / 2, as Llama does.
    `cos` and `sin` have the width of `x`, and broadcast against it.
  args: (Tensor x, Tensor cos, Tensor sin)
  output: Tensor(out)
  verify: {x: {shape: [..., 6]}, cos: {shape: [6]}, sin: {shape: [6]}}
  composite: |
    half = x.shape[-1] // 2
    rotated = cat([-x[..., half:], x[..., :half]], -1)
    out = x * cos + rotated * sin

- op: scaled_masked_softmax
  description: |
    Softmax of `x * scale` over the last dimension. Where the boolean `mask` is true the
    result is 0, and a fully masked row is all zeros.
  args: (Tensor x, Tensor? mask = None, double scale = 1.0)
  output: Tensor(out)
  non_differentiable: mask
  verify: {x: {shape: [..., width]}, mask: {shape: [..., width], dtype: bool}}
  composite: |
    scores = x * scale if mask is None else where(mask, -inf, x * scale)
    row_max = detach(amax(scores, [-1], True))
    weights = exp(scores - where(row_max == -inf, 0, row_max))
    weight_sum = sum(weights, [-1], True)
    out = weights * reciprocal(where(weight_sum == 0, 1, weight_sum))
