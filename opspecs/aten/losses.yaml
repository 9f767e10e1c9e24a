# Losses. `reduction` is 0 for none, 1 for the mean and 2 for the sum.

- op: nll_loss_forward
  args: (Tensor x, Tensor target, Tensor? weight, int reduction, int ignore_index)
  output: Tensor(out), Tensor(total_weight)
  kernel: {func: aten.nll_loss_forward}
  non_differentiable: target, total_weight
  composite: out, total_weight = compute_nll_loss(x, target, weight, reduction, ignore_index)
  backward: nll_loss_forward_grad

- backward_op: nll_loss_forward_grad
  invoke: x_grad = nll_loss_backward(out_grad, x, target, weight, reduction, ignore_index, total_weight)

- op: nll_loss_backward
  args: (Tensor grad_output, Tensor x, Tensor target, Tensor? weight, int reduction, int ignore_index, Tensor total_weight)
  output: Tensor(out)
  kernel: {func: aten.nll_loss_backward}
  non_differentiable: target
  composite: out = compute_nll_loss_grad(grad_output, x, target, weight, reduction, ignore_index, total_weight)

- op: mse_loss
  args: (Tensor x, Tensor target, int reduction = 1)
  output: Tensor(out)
  kernel: {func: aten.mse_loss}
  composite: out = reduce_loss(square(widen(x) - widen(target)), reduction, promote_types(x.dtype, target.dtype))
  backward: mse_loss_grad

- backward_op: mse_loss_grad
  invoke: |
    x_grad = mse_loss_backward(out_grad, broadcast_with(x, target), target, reduction)
    target_grad = mse_loss_backward(out_grad, broadcast_with(target, x), x, reduction)

- op: mse_loss_backward
  args: (Tensor grad_output, Tensor x, Tensor target, int reduction)
  output: Tensor(out)
  kernel: {func: aten.mse_loss_backward}
  composite: |
    error = widen(x) - widen(target)
    out = (2 * compute_loss_element_grad(grad_output, reduction, error.numel()) * error).to(x.dtype)

- helper: reduce_loss
  args: (Tensor losses, int reduction, ScalarType dtype)
  output: Tensor(out)
  composite: out = (losses if reduction == 0 else mean(losses) if reduction == 1 else sum(losses)).to(dtype)

# The gradient of each of `count` unreduced losses.
- helper: compute_loss_element_grad
  args: (Tensor grad, int reduction, int count)
  output: Tensor(out)
  composite: out = widen(grad) / count if reduction == 1 else widen(grad)

- op: nll_loss2d_forward
  args: (Tensor x, Tensor target, Tensor? weight, int reduction, int ignore_index)
  output: Tensor(out), Tensor(total_weight)
  kernel: {func: aten.nll_loss2d_forward}
  non_differentiable: target, total_weight
  composite: out, total_weight = compute_nll_loss(x, target, weight, reduction, ignore_index)
  backward: nll_loss2d_forward_grad

- backward_op: nll_loss2d_forward_grad
  invoke: x_grad = nll_loss2d_backward(out_grad, contiguous(x), target, weight, reduction, ignore_index, total_weight)

- op: nll_loss2d_backward
  args: (Tensor grad_output, Tensor x, Tensor target, Tensor? weight, int reduction, int ignore_index, Tensor total_weight)
  output: Tensor(out)
  kernel: {func: aten.nll_loss2d_backward}
  non_differentiable: target
  composite: out = compute_nll_loss_grad(grad_output, x, target, weight, reduction, ignore_index, total_weight)

- helper: nll_loss
  args: (Tensor input, Tensor target, Tensor? weight = None, *, int ignore_index = -100, str reduction = "mean")
  output: Tensor(out)
  composite: out = compute_nll_loss(input, target, weight, encode_reduction(reduction), ignore_index)[0]

- helper: encode_reduction
  args: (str reduction)
  output: int(code)
  composite: |
    if reduction not in ["none", "mean", "sum"]:
        unsupported("reduction must be 'none', 'mean' or 'sum'")
    code = 0 if reduction == "none" else 1 if reduction == "mean" else 2

# The labels, shaped to index `x`. Labels equal to `ignore_index` are replaced by class 0.
- helper: prepare_class_labels
  args: (Tensor x, Tensor target, Tensor? weight, int ignore_index)
  output: int(dim), Tensor(labels), Tensor(is_used), Tensor(weights)
  composite: |
    dim = min(x.ndim - 1, 1)
    raw_labels = reshape(target.long(), kept_shape(x, [dim]))
    is_used = raw_labels != ignore_index
    labels = where(is_used, raw_labels, 0)
    weights = is_used.to(widen(x.dtype)) if weight is None else where(is_used, index(widen(weight), [labels]), 0)

- helper: compute_nll_loss
  args: (Tensor x, Tensor target, Tensor? weight, int reduction, int ignore_index)
  output: Tensor(out), Tensor(total_weight)
  composite: |
    dim, labels, is_used, weights = prepare_class_labels(x, target, weight, ignore_index)
    losses = where(is_used, -gather(x, dim, labels) * weights, 0)
    weight_sum = sum(weights)
    out = (squeeze(losses, dim) if reduction == 0 else sum(losses) / weight_sum if reduction == 1 else sum(losses)).to(x.dtype)
    total_weight = (zeros_like(weight_sum) if reduction == 0 and x.ndim > 1 else weight_sum).to(x.dtype)

- helper: compute_nll_loss_grad
  args: (Tensor grad, Tensor x, Tensor target, Tensor? weight, int reduction, int ignore_index, Tensor total_weight)
  output: Tensor(out)
  composite: |
    dim, labels, is_used, weights = prepare_class_labels(x, target, weight, ignore_index)
    element_grad = reshape(widen(grad), labels.shape) if reduction == 0 else widen(grad)
    # If every label is ignored, `total_weight` is 0 and the gradient is 0 at every order.
    scale = weights / where(is_used, widen(total_weight), 1) if reduction == 1 else weights
    out = scatter(zeros_like(x), dim, labels, where(is_used, -element_grad * scale, 0).to(x.dtype))

- op: smooth_l1_loss
  args: (Tensor x, Tensor target, int reduction = 1, float beta = 1.0)
  output: Tensor(out)
  kernel: {func: aten.smooth_l1_loss}
  composite: |
    abs_error = abs(widen(x) - widen(target))
    losses = abs_error if beta == 0 else where(abs_error < beta, 0.5 * abs_error * abs_error / beta, abs_error - 0.5 * beta)
    out = reduce_loss(losses, reduction, promote_types(x.dtype, target.dtype))
  backward: smooth_l1_loss_grad

- backward_op: smooth_l1_loss_grad
  invoke: |
    x_grad = smooth_l1_loss_backward(out_grad, broadcast_with(x, target), target, reduction, beta)
    target_grad = smooth_l1_loss_backward(out_grad, broadcast_with(target, x), x, reduction, beta)

- op: smooth_l1_loss_backward
  args: (Tensor grad_output, Tensor x, Tensor target, int reduction, float beta)
  output: Tensor(out)
  kernel: {func: aten.smooth_l1_loss_backward}
  composite: |
    error = widen(x) - widen(target)
    derivative = sign(error) if beta == 0 else where(abs(error) >= beta, sign(error), error / beta)
    out = (compute_loss_element_grad(grad_output, reduction, error.numel()) * derivative).to(x.dtype)

- op: huber_loss
  args: (Tensor x, Tensor target, int reduction = 1, float delta = 1.0)
  output: Tensor(out)
  kernel: {func: aten.huber_loss}
  composite: |
    abs_error = abs(widen(x) - widen(target))
    losses = where(abs_error < delta, 0.5 * abs_error * abs_error, delta * (abs_error - 0.5 * delta))
    out = reduce_loss(losses, reduction, promote_types(x.dtype, target.dtype))
  backward: huber_loss_grad

- backward_op: huber_loss_grad
  invoke: |
    x_grad = huber_loss_backward(out_grad, broadcast_with(x, target), target, reduction, delta)
    target_grad = huber_loss_backward(out_grad, broadcast_with(target, x), x, reduction, delta)

- op: huber_loss_backward
  args: (Tensor grad_output, Tensor x, Tensor target, int reduction, float delta)
  output: Tensor(out)
  kernel: {func: aten.huber_loss_backward}
  composite: |
    error = widen(x) - widen(target)
    derivative = where(abs(error) >= delta, delta * sign(error), error)
    out = (compute_loss_element_grad(grad_output, reduction, error.numel()) * derivative).to(x.dtype)

# The rule avoids the backward kernel, which computes z / (1 + z) for z = exp(-x * target) and
# returns NaN if z overflows.
- op: soft_margin_loss
  args: (Tensor x, Tensor target, int reduction = 1)
  output: Tensor(out)
  kernel: {func: aten.soft_margin_loss}
  composite: out = reduce_loss(-logsigmoid(widen(x) * target), reduction, x.dtype)
  backward: soft_margin_loss_grad

- backward_op: soft_margin_loss_grad
  composite: |
    element_grad = -compute_loss_element_grad(out_grad, reduction, x.numel()) * sigmoid(-widen(x) * target)
    x_grad = element_grad * target
    target_grad = element_grad * x

# The unqualified name resolves to this helper first. The kernel reads out of bounds if the shapes
# differ, and has no gradient for `weight`.
- helper: binary_cross_entropy
  args: (Tensor x, Tensor target, Tensor? weight = None, int reduction = 1)
  output: Tensor(out)
  composite: |
    if x.shape != target.shape:
        raise ValueError(f"binary_cross_entropy: input and target must have the same shape, got {x.shape} and {target.shape}")
    if weight is None:
        out = aten.binary_cross_entropy(x, target, None, reduction)
    else:
        out = reduce_loss(aten.binary_cross_entropy(x, target, None, 0) * expand(weight, x.shape), reduction, x.dtype)

- op: binary_cross_entropy
  args: (Tensor x, Tensor target, Tensor? weight = None, int reduction = 1)
  output: Tensor(out)
  kernel: {func: aten.binary_cross_entropy}
  verify: {x: {range: [0.1, 0.9]}, target: {range: [0, 1]}}
  composite: |
    log_p, log_complement = compute_clamped_logs(x)
    out = reduce_loss(apply_affine((widen(target) - 1) * log_complement - target * log_p, weight, None), reduction, x.dtype)
  backward: binary_cross_entropy_grad

- backward_op: binary_cross_entropy_grad
  invoke: |
    log_p, log_complement = compute_clamped_logs(x)
    x_grad = binary_cross_entropy_backward(out_grad, x, target, weight, reduction)
    target_grad = apply_affine(compute_loss_element_grad(out_grad, reduction, x.numel()) * (log_complement - log_p), weight, None)

- op: binary_cross_entropy_backward
  args: (Tensor grad_output, Tensor x, Tensor target, Tensor? weight = None, int reduction = 1)
  output: Tensor(out)
  kernel: {func: aten.binary_cross_entropy_backward}
  verify: {x: {range: [0.1, 0.9]}, target: {range: [0, 1]}}
  composite: |
    p = widen(x)
    derivative = (p - target) / clamp_min(p * (1 - p), 1e-12)
    out = apply_affine(compute_loss_element_grad(grad_output, reduction, x.numel()) * derivative, weight, None).to(x.dtype)

- helper: compute_clamped_logs
  args: (Tensor p)
  output: Tensor(log_p), Tensor(log_complement)
  composite: log_p, log_complement = clamp_min(log(widen(p)), -100), clamp_min(log1p(-widen(p)), -100)

# The unqualified name resolves to this helper first. The op's rule assumes equal shapes, and has no
# gradients for the weights.
- helper: binary_cross_entropy_with_logits
  args: (Tensor x, Tensor target, Tensor? weight = None, Tensor? pos_weight = None, int reduction = 1)
  output: Tensor(out)
  composite: |
    logits, labels = broadcast_with(x, target), broadcast_with(target, x)
    if weight is None and pos_weight is None:
        out = aten.binary_cross_entropy_with_logits(logits, labels, None, None, reduction)
    else:
        out = compute_logit_loss(logits, labels, weight, pos_weight, reduction)

- helper: compute_logit_loss
  args: (Tensor x, Tensor target, Tensor? weight, Tensor? pos_weight, int reduction)
  output: Tensor(out)
  composite: |
    logits, labels = widen(x), widen(target)
    losses = (labels - 1) * logsigmoid(-logits) - apply_affine(labels, pos_weight, None) * logsigmoid(logits)
    out = reduce_loss(apply_affine(losses, weight, None), reduction, target.dtype)

- op: binary_cross_entropy_with_logits
  args: (Tensor x, Tensor target, Tensor? weight = None, Tensor? pos_weight = None, int reduction = 1)
  output: Tensor(out)
  kernel: {func: aten.binary_cross_entropy_with_logits}
  composite: out = compute_logit_loss(x, target, weight, pos_weight, reduction)
  backward: binary_cross_entropy_with_logits_grad

- backward_op: binary_cross_entropy_with_logits_grad
  composite: |
    logits, labels = widen(x), widen(target)
    element_grad = apply_affine(compute_loss_element_grad(out_grad, reduction, x.numel()), weight, None)
    if pos_weight is None:
        x_grad = element_grad * (sigmoid(logits) - labels)
        target_grad = -element_grad * logits
    else:
        x_grad = element_grad * ((1 - labels) * sigmoid(logits) - pos_weight * labels * sigmoid(-logits))
        target_grad = element_grad * (logsigmoid(-logits) - pos_weight * logsigmoid(logits))

- op: multi_margin_loss
  args: (Tensor x, Tensor target, Scalar p = 1, Scalar margin = 1, Tensor? weight = None, int reduction = 1)
  output: Tensor(out)
  kernel: {func: aten.multi_margin_loss}
  verify: {p: {values: [1, 2]}}
  non_differentiable: target
  composite: |
    _, violations, scale = compute_class_margins(x, target, margin, weight)
    losses = sum((violations if p == 1 else square(violations)) * scale, [1])
    out = reduce_loss(losses if x.ndim == 2 else reshape(losses, target.shape), reduction, x.dtype)
  backward: multi_margin_loss_grad

- backward_op: multi_margin_loss_grad
  invoke: x_grad = multi_margin_loss_backward(out_grad, x, target, p, margin, weight, reduction)

- op: multi_margin_loss_backward
  args: (Tensor grad_output, Tensor x, Tensor target, Scalar p, Scalar margin, Tensor? weight = None, int reduction = 1)
  output: Tensor(out)
  kernel: {func: aten.multi_margin_loss_backward}
  non_differentiable: target
  composite: |
    labels, violations, scale = compute_class_margins(x, target, margin, weight)
    element_grad = reshape(compute_loss_element_grad(grad_output, reduction, labels.shape[0]), [grad_output.numel(), 1]) * scale
    class_grads = where(violations > 0, element_grad if p == 1 else 2 * violations * element_grad, 0)
    out = reshape(scatter(class_grads, 1, labels, -sum(class_grads, [1], True)), x.shape).to(x.dtype)

# The margin violation of each non-target class, and the factor that scales it.
- helper: compute_class_margins
  args: (Tensor x, Tensor target, Scalar margin, Tensor? weight)
  output: Tensor(labels), Tensor(violations), Tensor(scale)
  composite: |
    scores = reshape_to_2d(widen(x))
    labels = reshape(target, [scores.shape[0], 1])
    violations = scatter(relu(margin - gather(scores, 1, labels) + scores), 1, labels, 0)
    weights = ones_like(labels, dtype=scores.dtype) if weight is None else index(reshape_to_2d(widen(weight))[0], [labels])
    scale = weights / scores.shape[1]

- helper: reshape_to_2d
  args: (Tensor x)
  output: Tensor(out)
  composite: out = x if x.ndim == 2 else reshape(x, [1, x.numel()])

- op: multilabel_margin_loss_forward
  args: (Tensor x, Tensor target, int reduction)
  output: Tensor(out), Tensor(is_target)
  kernel: {func: aten.multilabel_margin_loss_forward}
  non_differentiable: target, is_target
  composite: |
    _, is_label, violations = compute_label_margins(x, target)
    losses = sum(violations, [1, 2]) / violations.shape[2]
    out = reduce_loss(losses if x.ndim == 2 else losses[0], reduction, x.dtype)
    is_target = reshape(is_label, target.shape).to(x.dtype)
  backward: multilabel_margin_loss_forward_grad

- backward_op: multilabel_margin_loss_forward_grad
  invoke: aten.multilabel_margin_loss_backward(out_grad, x, target, reduction, is_target)

- op: multilabel_margin_loss_backward
  args: (Tensor grad_output, Tensor x, Tensor target, int reduction, Tensor is_target)
  output: Tensor(out)
  kernel: {func: aten.multilabel_margin_loss_backward}
  non_differentiable: target, is_target
  composite: |
    labels, _, violations = compute_label_margins(x, target)
    element_grad = reshape(compute_loss_element_grad(grad_output, reduction, labels.shape[0]), [grad_output.numel(), 1])
    is_violated = violations > 0
    counts = scatter_add(sum(is_violated, [1]), 1, labels, -sum(is_violated, [2]))
    out = reshape(element_grad * counts / violations.shape[2], x.shape).to(x.dtype)

# `violations` has the shape [sample, label, class]. The labels of a sample end at the first -1.
- helper: compute_label_margins
  args: (Tensor x, Tensor target)
  output: Tensor(labels), Tensor(is_label), Tensor(violations)
  composite: |
    scores = reshape_to_2d(widen(x))
    is_used = cumsum(reshape_to_2d(target) < 0, 1) == 0
    labels = where(is_used, reshape_to_2d(target), 0)
    is_label = scatter_add(zeros_like(labels), 1, labels, is_used.long()) > 0
    margins = 1 - gather(scores, 1, labels)[:, :, None] + scores[:, None]
    violations = where(is_used[:, :, None] & ~is_label[:, None], relu(margins), 0)

# Overloads that take `reduction` as a string, as `torch.nn.functional` does.
- helper: mse_loss
  args: (Tensor input, Tensor target, *, str reduction)
  output: Tensor(out)
  composite: out = aten.mse_loss(input, target, encode_reduction(reduction))

- helper: l1_loss
  args: (Tensor input, Tensor target, *, str reduction = "mean")
  output: Tensor(out)
  composite: out = reduce_loss(abs(widen(input) - target), encode_reduction(reduction), input.dtype)

- helper: binary_cross_entropy_with_logits
  args: (Tensor input, Tensor target, Tensor? weight = None, *, str reduction, Tensor? pos_weight = None)
  output: Tensor(out)
  composite: out = binary_cross_entropy_with_logits(input, target, weight, pos_weight, encode_reduction(reduction))

# Broadcasts `x` with `other`. For the mean, a backward kernel divides by the size of its first
# operand before broadcasting.
- helper: broadcast_with
  args: (Tensor x, Tensor other)
  output: Tensor(out)
  composite: out = x if x.shape == other.shape else expand(x, broadcast_shapes(x.shape, other.shape))
