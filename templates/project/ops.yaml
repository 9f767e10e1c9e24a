- op: snake
  description: A periodic activation with a learned frequency.
  args: (Tensor x, Tensor alpha, double eps = 1e-9)
  output: Tensor(out)
  verify: {alpha: {range: [0.5, 2]}}
  composite: |
    wave = sin(alpha * x)
    out = x + wave * wave / (alpha + eps)
