# The losses of torch.nn.functional. `F_NAME` defines `F.NAME`, with its Python signature.

- helper: shared_resolve_reduction
  args: (bool? size_average, bool? reduce, str reduction)
  output: str(out)
  composite: |
    # The deprecated flags override `reduction`.
    if size_average is None and reduce is None:
        out = reduction
    else:
        out = "none" if reduce == False else "sum" if size_average == False else "mean"

- helper: shared_reduce_loss
  args: (Tensor loss, str reduction)
  composite: |
    if reduction not in ["none", "mean", "sum"]:
        unsupported("pass reduction 'none', 'mean' or 'sum'")
    out = loss if reduction == "none" else mean(loss) if reduction == "mean" else sum(loss)

- helper: shared_reduce_weighted_loss
  args: (Tensor loss, Tensor weight, str reduction)
  composite: out = sum(loss * weight) / sum(weight) if reduction == "mean" else shared.reduce_loss(loss * weight, reduction)

- helper: F_mse_loss
  args: (Tensor input, Tensor target, bool? size_average = None, bool? reduce = None, str reduction = "mean", Tensor? weight = None)
  composite: |
    mode = shared.resolve_reduction(size_average, reduce, reduction)
    if weight is None:
        out = mse_loss(input, target, reduction=mode)
    else:
        out = shared.reduce_weighted_loss(square(input - target), weight, mode)

- helper: F_l1_loss
  args: (Tensor input, Tensor target, bool? size_average = None, bool? reduce = None, str reduction = "mean", Tensor? weight = None)
  composite: |
    mode = shared.resolve_reduction(size_average, reduce, reduction)
    if weight is None:
        out = l1_loss(input, target, reduction=mode)
    else:
        out = shared.reduce_weighted_loss(abs(input - target), weight, mode)

- helper: F_smooth_l1_loss
  args: (Tensor input, Tensor target, bool? size_average = None, bool? reduce = None, str reduction = "mean", float beta = 1.0)
  composite: |
    mode = shared.resolve_reduction(size_average, reduce, reduction)
    out = l1_loss(input, target, reduction=mode) if beta == 0 else smooth_l1_loss(input, target, encode_reduction(mode), beta)

- helper: F_huber_loss
  args: (Tensor input, Tensor target, str reduction = "mean", float delta = 1.0, Tensor? weight = None)
  composite: |
    if weight is None:
        out = huber_loss(input, target, encode_reduction(reduction), delta)
    else:
        out = shared.reduce_loss(huber_loss(input, target, 0, delta) * weight, reduction)

- helper: F_soft_margin_loss
  args: (Tensor input, Tensor target, bool? size_average = None, bool? reduce = None, str reduction = "mean")
  composite: out = soft_margin_loss(input, target, encode_reduction(shared.resolve_reduction(size_average, reduce, reduction)))

- helper: F_multi_margin_loss
  args: (Tensor input, Tensor target, Scalar p = 1, Scalar margin = 1.0, Tensor? weight = None, bool? size_average = None, bool? reduce = None, str reduction = "mean")
  composite: |
    mode = shared.resolve_reduction(size_average, reduce, reduction)
    if weight is None:
        out = multi_margin_loss(input, target, p, margin, None, encode_reduction(mode))
    else:
        loss = multi_margin_loss(input, target, p, margin, None, 0)
        out = shared.reduce_loss(loss * reshape(take(weight, target), loss.shape), mode)

- helper: F_binary_cross_entropy
  args: (Tensor input, Tensor target, Tensor? weight = None, bool? size_average = None, bool? reduce = None, str reduction = "mean")
  composite: out = binary_cross_entropy(input, target, weight, encode_reduction(shared.resolve_reduction(size_average, reduce, reduction)))

- helper: F_binary_cross_entropy_with_logits
  args: (Tensor input, Tensor target, Tensor? weight = None, bool? size_average = None, bool? reduce = None, str reduction = "mean", Tensor? pos_weight = None)
  composite: |
    mode = shared.resolve_reduction(size_average, reduce, reduction)
    if input.shape != target.shape:
        raise ValueError(f"binary_cross_entropy_with_logits: input and target must have the same shape, got {input.shape} and {target.shape}")
    out = binary_cross_entropy_with_logits(input, target, weight, pos_weight, encode_reduction(mode))

# This binding does not reduce by default, unlike its ATen schema.
- helper: torch_binary_cross_entropy_with_logits
  args: (Tensor input, Tensor target, Tensor? weight = None, Tensor? pos_weight = None, int reduction = 0)
  composite: out = binary_cross_entropy_with_logits(input, target, weight, pos_weight, reduction)

- helper: F_nll_loss
  args: (Tensor input, Tensor target, Tensor? weight = None, bool? size_average = None, int ignore_index = -100, bool? reduce = None, str reduction = "mean")
  composite: |
    mode = shared.resolve_reduction(size_average, reduce, reduction)
    out = nll_loss(input, target, weight, ignore_index=ignore_index, reduction=mode)

- helper: F_cross_entropy
  args: (Tensor input, Tensor target, Tensor? weight = None, bool? size_average = None, int ignore_index = -100, bool? reduce = None, str reduction = "mean", float label_smoothing = 0.0)
  composite: |
    mode = shared.resolve_reduction(size_average, reduce, reduction)
    class_dim = 0 if input.ndim == 1 else 1
    class_count = input.shape[class_dim]
    log_probs = log_softmax(input, class_dim)
    weighted = log_probs if weight is None else log_probs * reshape(weight, [class_count] + [1] * (input.ndim - class_dim - 1))
    if target.ndim == input.ndim and is_floating_point(target):
        probs = target if label_smoothing == 0 else target * (1 - label_smoothing) + label_smoothing / class_count
        out = shared.reduce_loss(-sum(weighted * probs, [class_dim]), mode)
    else:
        out = nll_loss(log_probs, target, weight, ignore_index=ignore_index, reduction=mode)
        if label_smoothing != 0:
            is_counted = target != ignore_index
            smoothing = where(is_counted, -sum(weighted, [class_dim]), 0)
            if mode != "mean":
                smoothing = shared.reduce_loss(smoothing, mode)
            elif weight is None:
                smoothing = sum(smoothing) / sum(is_counted)
            else:
                target_weight = take(weight, where(is_counted, target, 0))
                smoothing = sum(smoothing) / sum(where(is_counted, target_weight, 0))
            out = out * (1 - label_smoothing) + smoothing * (label_smoothing / class_count)

- helper: F_kl_div
  args: (Tensor input, Tensor target, bool? size_average = None, bool? reduce = None, str reduction = "mean", bool log_target = False)
  composite: |
    mode = shared.resolve_reduction(size_average, reduce, reduction)
    loss = exp(target) * (target - input) if log_target else xlogy(target, target) - target * input
    if mode == "batchmean":
        out = sum(loss) / (input.shape[0] if input.ndim else 1)
    else:
        out = shared.reduce_loss(loss, mode)

- helper: F_margin_ranking_loss
  args: (Tensor input1, Tensor input2, Tensor target, float margin = 0, bool? size_average = None, bool? reduce = None, str reduction = "mean")
  composite: |
    loss = clamp_min(-target * (input1 - input2) + margin, 0)
    out = shared.reduce_loss(loss, shared.resolve_reduction(size_average, reduce, reduction))

- helper: F_hinge_embedding_loss
  args: (Tensor input, Tensor target, float margin = 1.0, bool? size_average = None, bool? reduce = None, str reduction = "mean")
  composite: |
    loss = where(target != 1, clamp_min(margin - input, 0), 0) + where(target != -1, input, 0)
    out = shared.reduce_loss(loss, shared.resolve_reduction(size_average, reduce, reduction))

- helper: F_cosine_embedding_loss
  args: (Tensor input1, Tensor input2, Tensor target, float margin = 0, bool? size_average = None, bool? reduce = None, str reduction = "mean")
  composite: |
    squared_lengths = (sum(input1 * input1, [-1]) + 1e-12) * (sum(input2 * input2, [-1]) + 1e-12)
    cosine = sum(input1 * input2, [-1]) / sqrt(squared_lengths)
    loss = where(target == 1, 1 - cosine, 0) + where(target == -1, clamp_min(cosine - margin, 0), 0)
    out = shared.reduce_loss(loss, shared.resolve_reduction(size_average, reduce, reduction))

- helper: F_triplet_margin_loss
  args: (Tensor anchor, Tensor positive, Tensor negative, float margin = 1.0, Scalar p = 2, float eps = 1e-6, bool swap = False, bool? size_average = None, bool? reduce = None, str reduction = "mean")
  composite: |
    negative_distance = F.pairwise_distance(anchor, negative, p, eps)
    if swap:
        negative_distance = minimum(negative_distance, F.pairwise_distance(positive, negative, p, eps))
    loss = clamp_min(margin + F.pairwise_distance(anchor, positive, p, eps) - negative_distance, 0)
    out = shared.reduce_loss(loss, shared.resolve_reduction(size_average, reduce, reduction))

- helper: F_poisson_nll_loss
  args: (Tensor input, Tensor target, bool log_input = True, bool full = False, bool? size_average = None, float eps = 1e-8, bool? reduce = None, str reduction = "mean")
  composite: |
    loss = exp(input) - target * input if log_input else input - target * log(input + eps)
    if full:
        loss = loss + where(target <= 1, 0, target * log(target) - target + 0.5 * log(2 * pi * target))
    out = shared.reduce_loss(loss, shared.resolve_reduction(size_average, reduce, reduction))

- helper: F_gaussian_nll_loss
  args: (Tensor input, Tensor target, Tensor var, bool full = False, float eps = 1e-6, str reduction = "mean")
  composite: |
    variance = var[..., None] if var.shape == input.shape[:-1] else var
    # PyTorch clamps the value of the variance, and keeps the gradient of the unclamped variance.
    variance = clamp_min(detach(variance), eps) + (variance - detach(variance))
    loss = 0.5 * (log(variance) + square(input - target) / variance)
    out = shared.reduce_loss(loss + 0.5 * log(2 * pi) if full else loss, reduction)

- helper: F_gaussian_nll_loss
  args: (Tensor input, Tensor target, float var, bool full = False, float eps = 1e-6, str reduction = "mean")
  composite: out = F.gaussian_nll_loss(input, target, full_like(input, var), full, eps, reduction)

- helper: F_multilabel_margin_loss
  args: (Tensor input, Tensor target, bool? size_average = None, bool? reduce = None, str reduction = "mean")
  composite: out = multilabel_margin_loss_forward(input, target, encode_reduction(shared.resolve_reduction(size_average, reduce, reduction)))[0]

- helper: F_multilabel_soft_margin_loss
  args: (Tensor input, Tensor target, Tensor? weight = None, bool? size_average = None, bool? reduce = None, str reduction = "mean")
  composite: |
    loss = -(target * logsigmoid(input) + (1 - target) * logsigmoid(-input))
    out = shared.reduce_loss(mean(apply_affine(loss, weight, None), [-1]), shared.resolve_reduction(size_average, reduce, reduction))

- helper: F_ctc_loss
  args: (Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank = 0, str reduction = "mean", bool zero_infinity = False)
  composite: |
    is_batched = log_probs.ndim == 3
    label_counts = flatten(target_lengths)
    loss = _ctc_loss(log_probs if is_batched else log_probs[:, None], targets, flatten(input_lengths), label_counts, blank, zero_infinity)[0]
    if zero_infinity:
        loss = where(loss == inf, 0, loss)
    if reduction == "mean":
        loss = loss / clamp_min(_to_copy(label_counts, device=loss.device), 1)
    out = shared.reduce_loss(loss if is_batched else loss[0], reduction)

- helper: F_ctc_loss
  args: (Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, int blank = 0, str reduction = "mean", bool zero_infinity = False)
  composite: out = F.ctc_loss(log_probs, targets, make_int_tensor(input_lengths, log_probs), make_int_tensor(target_lengths, log_probs), blank, reduction, zero_infinity)

- helper: F_linear_cross_entropy
  args: (Tensor input, Tensor linear_weight, Tensor target, *, Tensor? linear_bias = None, Tensor? weight = None, str reduction = "mean", int? ignore_index = None, float label_smoothing = 0.0)
  composite: |
    logits = linear(input, flatten(linear_weight, 0, -2), reshape_optional(linear_bias, [-1]))
    logits = reshape(logits, input.shape[:-1] + linear_weight.shape[:-1])
    out = F.cross_entropy(logits, target, weight, ignore_index=-100 if ignore_index is None else ignore_index, reduction=reduction, label_smoothing=label_smoothing)

- helper: F_triplet_margin_with_distance_loss
  args: (Tensor anchor, Tensor positive, Tensor negative, *, float margin = 1.0, bool swap = False, str reduction = "mean")
  composite: out = F.triplet_margin_loss(anchor, positive, negative, margin, swap=swap, reduction=reduction)
