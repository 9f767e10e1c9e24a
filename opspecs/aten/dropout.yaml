# Dropout. On the CPU, PyTorch decomposes it into `bernoulli` and `mul`.

- op: native_dropout
  args: (Tensor input, float p, bool? train)
  output: Tensor(out), Tensor(mask)
  kernel: {func: aten.native_dropout}
  traits: random
  non_differentiable: mask
  backward: native_dropout_grad

- backward_op: native_dropout_grad
  invoke: aten.native_dropout_backward(out_grad, mask, 1.0 if train == False else 0.0 if p == 1 else 1 / (1 - p))

- op: native_dropout_backward
  args: (Tensor grad_output, Tensor mask, float scale)
  output: Tensor(out)
  kernel: {func: aten.native_dropout_backward}
  traits: pointwise
  non_differentiable: mask
  verify: {mask: {dtype: bool}}
  composite: out = grad_output * mask * scale

- op: _fused_dropout
  args: (Tensor x, float p, Generator? generator = None)
  output: Tensor(out), Tensor(mask)
  kernel: {func: aten._fused_dropout}
  traits: random, cuda_only
  non_differentiable: mask
  composite: |
    out, keep_mask = native_dropout(x, 1 - p, True)
    mask = keep_mask.to(uint8)
  backward: _fused_dropout_grad

- backward_op: _fused_dropout_grad
  invoke: aten.native_dropout_backward(out_grad, mask.bool(), 1 / p)

- helper: dropout
  args: (Tensor input, float p = 0.5, bool training = True)
  output: Tensor(out)
  composite: out = native_dropout(input, p, True)[0] if training else input
