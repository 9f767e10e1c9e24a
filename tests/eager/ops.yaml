- op: derived
  args: (Tensor x, Tensor? w = None, double gain = 1.5)
  composite: |
    y = tanh(x) * x * gain
    out = y if w is None else y * w

- op: written
  args: (Tensor x, Tensor? w = None, *, double factor = 1.0)
  composite: out = exp(x) if w is None else exp(x) * w
  verify: {factor: {values: [1.0]}}
  backward: written_grad

# With `factor` set to 2 the rule is twice the true gradient, which shows whether it ran.
- backward_op: written_grad
  composite: |
    x_grad = factor * out_grad * out
    if needs(w):
        w_grad = factor * out_grad * exp(x)

- op: listed
  args: (Tensor[] tensors, Tensor? w = None)
  output: Tensor(out), Tensor[](squares)
  composite: |
    squares = [tensor * tensor for tensor in tensors]
    total = sum([sin(tensor) for tensor in tensors])
    out = total if w is None else total * w

- op: paired
  args: (Tensor x, Tensor? w = None)
  output: Tensor(out), Tensor(spread), Tensor(center)
  intermediate: center
  composite: |
    center = mean(x, [-1], True)
    spread = (x - center) * (x - center)
    out = sin(x - center) if w is None else sin(x - center) * w

- op: shifted
  args: (Tensor x, Tensor offset)
  autocast: lower
  composite: out = x * 2 + offset

- op: first_order
  args: (Tensor x, int orders)
  composite: out = x * x * x * x * x
  backward: first_order_grad

- backward_op: first_order_grad
  max_order: 2
  composite: x_grad = out_grad * 5 * x * x * x * x

- op: clipped
  args: (Tensor x)
  composite: out = x
  backward: clipped_grad

- backward_op: clipped_grad
  surrogate: true
  composite: x_grad = clamp(out_grad, -1, 1)

- op: pulled_to_zero
  args: (Tensor x)
  composite: out = x
  backward: pulled_to_zero_grad

- backward_op: pulled_to_zero_grad
  surrogate: true
  composite: x_grad = 0.5 * x

- op: guarded
  args: (Tensor x)
  composite: out = where(x > 0, sqrt(x), x * x)
