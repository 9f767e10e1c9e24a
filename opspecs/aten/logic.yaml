# Comparisons, masks and selection.

- op: eq_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.eq.Tensor}
  traits: pointwise, discrete

- op: eq_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.eq.Scalar}
  traits: pointwise, discrete

- op: ne_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.ne.Tensor}
  traits: pointwise, discrete

- op: ne_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.ne.Scalar}
  traits: pointwise, discrete

- op: lt_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.lt.Tensor}
  traits: pointwise, discrete

- op: lt_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.lt.Scalar}
  traits: pointwise, discrete

- op: le_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.le.Tensor}
  traits: pointwise, discrete

- op: le_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.le.Scalar}
  traits: pointwise, discrete

- op: gt_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.gt.Tensor}
  traits: pointwise, discrete

- op: gt_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.gt.Scalar}
  traits: pointwise, discrete

- op: ge_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.ge.Tensor}
  traits: pointwise, discrete

- op: ge_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.ge.Scalar}
  traits: pointwise, discrete

- op: bitwise_and_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.bitwise_and.Tensor}
  traits: pointwise, discrete

- op: bitwise_or_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.bitwise_or.Tensor}
  traits: pointwise, discrete

- op: bitwise_xor_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.bitwise_xor.Tensor}
  traits: pointwise, discrete

- op: bitwise_not
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.bitwise_not}
  traits: pointwise, discrete

- op: logical_and
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.logical_and}
  traits: pointwise, discrete

- op: logical_or
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.logical_or}
  traits: pointwise, discrete

- op: logical_not
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.logical_not}
  traits: pointwise, discrete

- op: isnan
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.isnan}
  traits: pointwise, discrete

- op: isinf
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.isinf}
  traits: pointwise, discrete

- op: any
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.any}
  traits: discrete

- op: any_dim
  args: (Tensor x, int dim, bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.any.dim}
  traits: discrete

- op: any_dims
  args: (Tensor x, int[]? dim = None, bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.any.dims}
  traits: discrete

- op: all
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.all}
  traits: discrete

- op: all_dim
  args: (Tensor x, int dim, bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.all.dim}
  traits: discrete

- op: all_dims
  args: (Tensor x, int[]? dim = None, bool keepdim = False)
  output: Tensor(out)
  kernel: {func: aten.all.dims}
  traits: discrete

- op: where_self
  args: (Tensor condition, Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.where.self}
  traits: pointwise
  non_differentiable: condition
  verify: {condition: {dtype: bool}}
  backward: where_self_grad

- backward_op: where_self_grad
  complex: true
  composite: |
    x_grad = where(condition, out_grad, 0)
    other_grad = where(condition, 0, out_grad)

- op: where_scalarother
  args: (Tensor condition, Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.where.ScalarOther}
  traits: pointwise
  non_differentiable: condition
  verify: {condition: {dtype: bool}}
  backward: where_scalarother_grad

- backward_op: where_scalarother_grad
  complex: true
  composite: x_grad = where(condition, out_grad, 0)

- op: where_scalarself
  args: (Tensor condition, Scalar x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.where.ScalarSelf}
  traits: pointwise
  non_differentiable: condition
  verify: {condition: {dtype: bool}}
  backward: where_scalarself_grad

- backward_op: where_scalarself_grad
  complex: true
  composite: other_grad = where(condition, 0, out_grad)

- op: where_scalar
  args: (Tensor condition, Scalar x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.where.Scalar}
  traits: pointwise, discrete

- op: masked_fill_scalar
  args: (Tensor x, Tensor mask, Scalar value)
  output: Tensor(out)
  kernel: {func: aten.masked_fill.Scalar}
  traits: pointwise
  non_differentiable: mask
  verify: {mask: {dtype: bool}}
  backward: masked_fill_scalar_grad

- backward_op: masked_fill_scalar_grad
  complex: true
  composite: x_grad = where(mask, 0, out_grad)

- op: masked_fill_tensor
  args: (Tensor x, Tensor mask, Tensor value)
  output: Tensor(out)
  kernel: {func: aten.masked_fill.Tensor}
  traits: pointwise
  non_differentiable: mask
  verify: {mask: {dtype: bool}, value: {shape: []}}
  backward: masked_fill_tensor_grad

- backward_op: masked_fill_tensor_grad
  complex: true
  composite: |
    x_grad = where(mask, 0, out_grad)
    value_grad = where(mask, out_grad, 0)

- op: maximum
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.maximum}
  traits: pointwise
  backward: maximum_grad

- backward_op: maximum_grad
  composite: x_grad, other_grad = compute_maximum_grads(out_grad, x, other)

# A tie splits `grad` equally, and a NaN passes all of it to both operands. For a minimum, swap the outputs.
- helper: compute_maximum_grads
  args: (Tensor grad, Tensor x, Tensor other)
  output: Tensor(x_grad), Tensor(other_grad)
  composite: |
    split_grad = where(x == other, grad / 2, grad)
    x_grad = where(x < other, 0, split_grad)
    other_grad = where(x > other, 0, split_grad)

- op: minimum
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.minimum}
  traits: pointwise
  backward: minimum_grad

- backward_op: minimum_grad
  composite: other_grad, x_grad = compute_maximum_grads(out_grad, x, other)

# A value equal to a scalar bound has gradient 0. A tensor bound takes half of the gradient.
- op: clamp
  args: (Tensor x, Scalar? min = None, Scalar? max = None)
  output: Tensor(out)
  kernel: {func: aten.clamp}
  traits: pointwise
  backward: clamp_grad

- backward_op: clamp_grad
  composite: |
    grad = out_grad
    if min is not None:
        grad = where(x > min, grad, 0)
    if max is not None:
        grad = where(x < max, grad, 0)
    x_grad = grad

- helper: halve_grad_at_ties
  args: (Tensor selected_grad, Tensor is_tie, Tensor grad)
  output: Tensor(out)
  composite: out = where(is_tie, grad / 2, selected_grad)

- op: clamp_min
  args: (Tensor x, Scalar min)
  output: Tensor(out)
  kernel: {func: aten.clamp_min}
  traits: pointwise
  backward: clamp_min_grad

- backward_op: clamp_min_grad
  composite: x_grad = where(x > min, out_grad, 0)

- op: clamp_max
  args: (Tensor x, Scalar max)
  output: Tensor(out)
  kernel: {func: aten.clamp_max}
  traits: pointwise
  backward: clamp_max_grad

- backward_op: clamp_max_grad
  composite: x_grad = where(x < max, out_grad, 0)

- op: bitwise_and_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.bitwise_and.Scalar}
  traits: pointwise, discrete

- op: bitwise_or_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.bitwise_or.Scalar}
  traits: pointwise, discrete

- op: bitwise_xor_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.bitwise_xor.Scalar}
  traits: pointwise, discrete

- op: logical_xor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.logical_xor}
  traits: pointwise, discrete

- op: signbit
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten.signbit}
  traits: pointwise, discrete

- helper: isfinite
  args: (Tensor x)
  output: Tensor(out)
  composite: out = abs(x) < inf

- op: fmax
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.fmax}
  traits: pointwise
  composite: out = where((x >= other) | isnan(other), x, other)
  backward: fmax_grad

- backward_op: fmax_grad
  composite: |
    selects_x = (x >= other) | isnan(other)
    x_grad = halve_grad_at_ties(where(selects_x, out_grad, 0), x == other, out_grad)
    other_grad = halve_grad_at_ties(where(selects_x, 0, out_grad), x == other, out_grad)

- op: fmin
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.fmin}
  traits: pointwise
  composite: out = where((x <= other) | isnan(other), x, other)
  backward: fmin_grad

- backward_op: fmin_grad
  composite: |
    selects_x = (x <= other) | isnan(other)
    x_grad = halve_grad_at_ties(where(selects_x, out_grad, 0), x == other, out_grad)
    other_grad = halve_grad_at_ties(where(selects_x, 0, out_grad), x == other, out_grad)

- op: clamp_tensor
  args: (Tensor x, Tensor? min = None, Tensor? max = None)
  output: Tensor(out)
  kernel: {func: aten.clamp.Tensor}
  traits: pointwise
  backward: clamp_tensor_grad

- backward_op: clamp_tensor_grad
  composite: |
    if min is not None and max is not None:
        ties_min, ties_max = (x == min) & (min < max), (x == max) & (min < max)
        x_grad = halve_grad_at_ties(where((x < min) | (x > max), 0, out_grad), ties_min | ties_max, out_grad)
        min_grad = halve_grad_at_ties(where((x < min) & (min <= max), out_grad, 0), ties_min, out_grad)
        max_grad = halve_grad_at_ties(where(((x > max) & (min <= max)) | (min > max), out_grad, 0), ties_max, out_grad)
    elif min is not None:
        x_grad, min_grad = compute_maximum_grads(out_grad, x, min)
    elif max is not None:
        max_grad, x_grad = compute_maximum_grads(out_grad, x, max)

- op: clamp_min_tensor
  args: (Tensor x, Tensor min)
  output: Tensor(out)
  kernel: {func: aten.clamp_min.Tensor}
  traits: pointwise
  composite: out = clamp(x, min, None)
  backward: clamp_min_tensor_grad

- backward_op: clamp_min_tensor_grad
  composite: x_grad, min_grad = compute_maximum_grads(out_grad, x, min)

- op: clamp_max_tensor
  args: (Tensor x, Tensor max)
  output: Tensor(out)
  kernel: {func: aten.clamp_max.Tensor}
  traits: pointwise
  composite: out = clamp(x, None, max)
  backward: clamp_max_tensor_grad

- backward_op: clamp_max_tensor_grad
  composite: max_grad, x_grad = compute_maximum_grads(out_grad, x, max)

- helper: clip
  args: (Tensor x, Scalar? min = None, Scalar? max = None)
  output: Tensor(out)
  composite: out = clamp(x, min, max)

- helper: clip
  args: (Tensor x, Tensor? min = None, Tensor? max = None)
  output: Tensor(out)
  composite: out = clamp(x, min, max)

- op: nan_to_num
  args: (Tensor x, float? nan = None, float? posinf = None, float? neginf = None)
  output: Tensor(out)
  kernel: {func: aten.nan_to_num}
  traits: pointwise
  backward: nan_to_num_grad

- backward_op: nan_to_num_grad
  composite: x_grad = where(isfinite(x), out_grad, 0)

- op: _is_all_true
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten._is_all_true}
  traits: discrete
  verify: {x: {dtype: bool}}
  composite: out = all(x)

- op: _is_any_true
  args: (Tensor x)
  output: Tensor(out)
  kernel: {func: aten._is_any_true}
  traits: discrete
  verify: {x: {dtype: bool}}
  composite: out = any(x)

- op: _functional_assert_async_msg
  args: (Tensor x, str assert_msg, Tensor dep_token)
  output: Tensor(out)
  kernel: {func: aten._functional_assert_async.msg}
  traits: discrete

# Returns `x`. Raises `message` at run time unless every element of `condition` is true.
- helper: assert_all
  args: (Tensor x, Tensor condition, str message)
  output: Tensor(out)
  composite: out = x * _functional_assert_async(_to_copy(all(condition), device=cpu), message, ones([], dtype=x.dtype, device=cpu))

- op: bitwise_left_shift_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.bitwise_left_shift.Tensor}
  traits: discrete

- op: bitwise_left_shift_tensor_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.bitwise_left_shift.Tensor_Scalar}
  traits: discrete

- op: bitwise_right_shift_tensor
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  kernel: {func: aten.bitwise_right_shift.Tensor}
  traits: discrete

- op: bitwise_right_shift_tensor_scalar
  args: (Tensor x, Scalar other)
  output: Tensor(out)
  kernel: {func: aten.bitwise_right_shift.Tensor_Scalar}
  traits: discrete
