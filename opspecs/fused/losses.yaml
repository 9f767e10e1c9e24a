# Unreduced losses: one value for each token, so that callers can weight the tokens.

- op: cross_entropy
  description: |
    The loss of each row of `logits` against the class in `target`. It is 0 where `target`
    is `ignore_index`, and NaN for any other out-of-range class index.
  args: (Tensor logits, Tensor target, int ignore_index = -100)
  output: Tensor(loss), Tensor(log_total)
  intermediate: log_total
  non_differentiable: target
  verify: {logits: {shape: [..., classes]}, target: {shape: [...], dtype: int64, range: [0, classes]}}
  composite: |
    class_count = logits.shape[-1]
    row_max = detach(amax(logits, [-1], True))
    log_total = log(sum(exp(logits - row_max), [-1], True)) + row_max
    label = target[..., None]
    target_logit = sum(where(arange(class_count, device=logits.device) == label, logits, 0), [-1], True)
    validated_loss = where((label >= 0) & (label < class_count), log_total - target_logit, nan)
    loss = where(label == ignore_index, 0, validated_loss)[..., 0]
  backward: cross_entropy_grad

- backward_op: cross_entropy_grad
  composite: |
    label = target[..., None]
    probability = exp(logits - log_total)
    is_target = arange(logits.shape[-1], device=logits.device) == label
    derivative = where(is_target, probability - 1, probability)
    logits_grad = where(label == ignore_index, 0, loss_grad[..., None] * derivative)

- op: linear_cross_entropy
  description: |
    The cross entropy of each row of `linear(x, weight, bias)` against the class in `target`, or 0
    where `target` is `ignore_index`. It holds the logits of only `chunk_size` rows at a time.
  args: (Tensor x, Tensor weight, Tensor target, Tensor? bias = None, int ignore_index = -100, int chunk_size = 256)
  output: Tensor(loss)
  non_differentiable: target
  verify:
    x: {shape: [..., width]}
    weight: {shape: [classes, width]}
    target: {shape: [...], dtype: int64, range: [0, classes]}
    bias: {shape: [classes]}
    chunk_size: {values: [1, 3, 256]}
  composite: |
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be positive, got {chunk_size}")
    if target.shape != x.shape[:-1]:
        raise ValueError(f"target must have the shape {x.shape[:-1]}, got {target.shape}")
    rows, labels, is_used = flatten_tokens(x, target, ignore_index)
    label_log_probs = []
    for chunk, chunk_labels in zip(rows.split(chunk_size), labels.split(chunk_size)):
        log_probs = F.linear(chunk, weight, bias).log_softmax(-1)
        label_log_probs.append(log_probs.gather(-1, chunk_labels[:, None]))
    loss = where(is_used, -cat(label_log_probs)[:, 0], 0).reshape(target.shape)
  backward: linear_cross_entropy_grad

# The gradient of the logits is `scale * (probs - one_hot)`. The scale and the one-hot term are
# applied to the small operand of each product, so a chunk's only other pass is its softmax.
- backward_op: linear_cross_entropy_grad
  composite: |
    rows, labels, is_used = flatten_tokens(x, target, ignore_index)
    scale = where(is_used, loss_grad.reshape(labels.shape), 0)[:, None]
    scaled_rows = scale * rows
    expected_weights = torch.zeros_like(rows)
    weight_sum = rows.new_zeros([]).expand(weight.shape)
    bias_sum = rows.new_zeros([weight.shape[0], 1])
    for start in range(0, rows.shape[0], chunk_size):
        end = start + chunk_size
        probs = F.linear(rows[start:end], weight, bias).softmax(-1)
        if needs(x):
            expected_weights[start:end] = probs @ weight
        if needs(weight):
            weight_sum = addmm(weight_sum, probs.T, scaled_rows[start:end])
        if needs(bias):
            bias_sum = addmm(bias_sum, probs.T, scale[start:end])
    x_grad = (scale * (expected_weights - index_select(weight, 0, labels))).reshape(x.shape)
    weight_grad = index_add(weight_sum, 0, labels, scaled_rows, alpha=-1)
    bias_grad = index_add(bias_sum, 0, labels, scale, alpha=-1)[:, 0]

# One row and one label for each token. An ignored label is replaced by class 0.
- helper: flatten_tokens
  args: (Tensor x, Tensor target, int ignore_index)
  output: Tensor(rows), Tensor(labels), Tensor(is_used)
  composite: |
    rows = x.reshape([target.numel(), x.shape[-1]])
    flat_target = target.reshape([target.numel()]).long()
    is_used = flat_target != ignore_index
    labels = where(is_used, flat_target, 0)
