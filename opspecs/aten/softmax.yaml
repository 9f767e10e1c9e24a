# Softmax, log-softmax and their masked variants.

- op: _softmax
  args: (Tensor x, int dim, bool half_to_float)
  output: Tensor(out)
  kernel: {func: aten._softmax}
  composite: |
    widened = widen(x)
    weights = exp(subtract_max(widened, dim))
    out = (weights / sum(weights, [dim], True)).to(float32 if half_to_float else x.dtype)
  backward: _softmax_grad

- backward_op: _softmax_grad
  invoke: aten._softmax_backward_data(out_grad, out, dim, x.dtype)

- op: _softmax_backward_data
  args: (Tensor grad_output, Tensor output, int dim, ScalarType input_dtype)
  output: Tensor(out)
  kernel: {func: aten._softmax_backward_data}
  composite: |
    weighted = widen(grad_output) * widen(output)
    out = (weighted - widen(output) * sum(weighted, [dim], True)).to(input_dtype)

- op: _safe_softmax
  args: (Tensor x, int dim, ScalarType? dtype = None)
  output: Tensor(out)
  kernel: {func: aten._safe_softmax}
  composite: |
    scores = x if dtype is None else x.to(dtype)
    has_unmasked = any(scores != -inf, dim, True)
    out = where(has_unmasked, softmax(where(has_unmasked, scores, 0), dim), 0)
  backward: _safe_softmax_grad

- backward_op: _safe_softmax_grad
  invoke: aten._softmax_backward_data(out_grad, out, dim, out.dtype)

- op: _log_softmax
  args: (Tensor x, int dim, bool half_to_float)
  output: Tensor(out)
  kernel: {func: aten._log_softmax}
  composite: |
    widened = widen(x)
    shifted = subtract_max(widened, dim)
    out = (shifted - log(sum(exp(shifted), [dim], True))).to(float32 if half_to_float else x.dtype)
  backward: _log_softmax_grad

- backward_op: _log_softmax_grad
  invoke: aten._log_softmax_backward_data(out_grad, out, dim, x.dtype)

- op: _log_softmax_backward_data
  args: (Tensor grad_output, Tensor output, int dim, ScalarType input_dtype)
  output: Tensor(out)
  kernel: {func: aten._log_softmax_backward_data}
  composite: |
    grad = widen(grad_output)
    out = (grad - exp(widen(output)) * sum(grad, [dim], True)).to(input_dtype)

- helper: softmax
  args: (Tensor x, int dim)
  output: Tensor(out)
  composite: out = _softmax(x, dim, False)

- helper: log_softmax
  args: (Tensor x, int dim)
  output: Tensor(out)
  composite: out = _log_softmax(x, dim, False)

- op: _masked_softmax
  args: (Tensor x, Tensor mask, int? dim = None, int? mask_type = None)
  output: Tensor(out)
  kernel: {func: aten._masked_softmax}
  non_differentiable: mask
  verify: {x: {shape: [3, 4]}, mask: {shape: [3, 4], dtype: bool}, dim: {values: [1]}, mask_type: {values: [2]}}
  composite: out = softmax(where(reshape_softmax_mask(x, mask, mask_type), -inf, x), -1 if dim is None else dim)
  backward: _masked_softmax_grad

- backward_op: _masked_softmax_grad
  invoke: |
    full_mask = expand(reshape_softmax_mask(x, mask, mask_type), x.shape)
    x_grad = _masked_softmax_backward(out_grad, out, full_mask, dim)

- op: _masked_softmax_backward
  args: (Tensor grad_output, Tensor output, Tensor mask, int? dim = None)
  output: Tensor(out)
  kernel: {func: aten._masked_softmax_backward}
  non_differentiable: mask
  composite: |
    weights = where(mask, 0, output)
    out = _softmax_backward_data(where(mask, 0, grad_output), weights, -1 if dim is None else dim, output.dtype)

# A mask of type 1 has one row for each batch element. The other types broadcast without reshaping.
- helper: reshape_softmax_mask
  args: (Tensor x, Tensor mask, int? mask_type)
  output: Tensor(out)
  composite: out = mask[:, None, None] if mask_type == 1 and mask.ndim == 2 and x.ndim == 4 else mask

- helper: subtract_max
  args: (Tensor x, int dim)
  output: Tensor(out)
  composite: out = x if x.ndim and x.shape[dim] == 0 else x - detach(amax(x, [dim], True))
