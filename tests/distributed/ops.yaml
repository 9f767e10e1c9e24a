- op: row_distance
  args: (Tensor a, Tensor b)
  composite: out = sqrt(sum((a - b) * (a - b), [-1]) + 1)

- op: center_columns
  args: (Tensor x)
  composite: out = x - mean(x, [0], True)

- op: divide_by_batch_size
  args: (Tensor x)
  composite: out = x * x / x.shape[0]

- op: scale_and_square
  args: (Tensor x, Tensor w)
  output: Tensor(out), Tensor(square)
  composite: |
    out = x * w
    square = w * w

- op: clipped_product
  args: (Tensor x, Tensor w)
  composite: out = x * w
  backward: clipped_product_grad

- backward_op: clipped_product_grad
  surrogate: true
  composite: |
    x_grad = out_grad * w
    w_grad = w * 0.5

- op: saved_exp
  args: (Tensor x)
  composite: out = exp(x)
  backward: saved_exp_grad

- backward_op: saved_exp_grad
  composite: x_grad = out_grad * out

- op: total
  args: (Tensor x, bool keepdim)
  composite: out = sum(x * x, [0], keepdim)

- op: squares
  args: (Tensor[] xs)
  output: Tensor[](out)
  composite: out = [x * x for x in xs]

- op: add_noise
  args: (Tensor x)
  composite: out = x + randn_like(x)
