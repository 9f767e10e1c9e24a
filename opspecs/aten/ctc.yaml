# Connectionist temporal classification. As in PyTorch, the gradient is taken with respect to the
# logits of a preceding `log_softmax`, not `log_probs`, so the rules are surrogates.

- op: _ctc_loss
  args: (Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, int blank = 0, bool zero_infinity = False)
  output: Tensor(out), Tensor(log_alpha)
  kernel: {func: aten._ctc_loss}
  non_differentiable: targets, log_alpha
  composite: |
    frame_counts, label_counts = make_int_tensor(input_lengths, log_probs), make_int_tensor(target_lengths, log_probs)
    out, log_alpha = compute_ctc_loss(log_probs, extend_ctc_labels(targets, label_counts, max(target_lengths), blank), frame_counts, label_counts)
  backward: _ctc_loss_grad

- backward_op: _ctc_loss_grad
  surrogate: true
  invoke: log_probs_grad = _ctc_loss_backward(out_grad, log_probs, targets, input_lengths, target_lengths, out, log_alpha, blank, zero_infinity)

- op: _ctc_loss_tensor
  args: (Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank = 0, bool zero_infinity = False)
  output: Tensor(out), Tensor(log_alpha)
  kernel: {func: aten._ctc_loss.Tensor}
  non_differentiable: targets, input_lengths, target_lengths, log_alpha
  composite: |
    frame_counts, label_counts = input_lengths.long(), target_lengths.long()
    out, log_alpha = compute_ctc_loss(log_probs, extend_ctc_labels(targets, label_counts, targets.shape[-1], blank), frame_counts, label_counts)
  backward: _ctc_loss_tensor_grad

- backward_op: _ctc_loss_tensor_grad
  surrogate: true
  invoke: log_probs_grad = _ctc_loss_backward(out_grad, log_probs, targets, input_lengths, target_lengths, out, log_alpha, blank, zero_infinity)

- op: _ctc_loss_backward
  args: (Tensor grad, Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, Tensor neg_log_likelihood, Tensor log_alpha, int blank, bool zero_infinity = False)
  output: Tensor(out)
  kernel: {func: aten._ctc_loss_backward}
  non_differentiable: targets, log_alpha
  composite: |
    frame_counts, label_counts = make_int_tensor(input_lengths, log_probs), make_int_tensor(target_lengths, log_probs)
    labels = extend_ctc_labels(targets, label_counts, max(target_lengths), blank)
    out = compute_ctc_grad(grad, log_probs, labels, frame_counts, label_counts, zero_infinity)

- op: _ctc_loss_backward_tensor
  args: (Tensor grad, Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, Tensor neg_log_likelihood, Tensor log_alpha, int blank, bool zero_infinity = False)
  output: Tensor(out)
  kernel: {func: aten._ctc_loss_backward.Tensor}
  non_differentiable: targets, input_lengths, target_lengths, log_alpha
  composite: |
    frame_counts, label_counts = input_lengths.long(), target_lengths.long()
    labels = extend_ctc_labels(targets, label_counts, targets.shape[-1], blank)
    out = compute_ctc_grad(grad, log_probs, labels, frame_counts, label_counts, zero_infinity)

# cuDNN computes the gradient along with the loss.
- op: _cudnn_ctc_loss
  args: (Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, int blank, bool deterministic, bool zero_infinity)
  output: Tensor(out), Tensor(slopes)
  kernel: {func: aten._cudnn_ctc_loss}
  traits: cuda_only
  non_differentiable: targets, slopes
  backward: _cudnn_ctc_loss_grad

- backward_op: _cudnn_ctc_loss_grad
  surrogate: true
  max_order: 1
  composite: |
    grad = out_grad[:, None] * slopes
    log_probs_grad = where(out[:, None] == 0, 0, grad) if zero_infinity else grad

- op: _cudnn_ctc_loss_tensor
  args: (Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, bool deterministic, bool zero_infinity)
  output: Tensor(out), Tensor(slopes)
  kernel: {func: aten._cudnn_ctc_loss.Tensor}
  traits: cuda_only
  non_differentiable: targets, input_lengths, target_lengths, slopes
  backward: _cudnn_ctc_loss_grad

- helper: make_int_tensor
  args: (int[] values, Tensor reference)
  output: Tensor(out)
  composite: out = stack([full([], value, dtype=int64, device=reference.device) for value in values])

# The extended label sequence: each target with a blank around every label, padded with blanks.
- helper: extend_ctc_labels
  args: (Tensor targets, Tensor label_counts, int max_label_count, int blank)
  output: Tensor(out)
  composite: |
    states = arange(2 * max_label_count + 1, device=targets.device)
    lengths = _to_copy(label_counts, device=targets.device)
    starts = cumsum(lengths, 0) - lengths if targets.ndim == 1 else arange(targets.shape[0], device=targets.device) * targets.shape[1]
    is_label = (states % 2 == 1) & (states < 2 * lengths[:, None])
    padded_targets = constant_pad_nd(reshape(targets.long(), [targets.numel()]), [1, 0], blank)
    out = index(padded_targets, [where(is_label, starts[:, None] + states // 2 + 1, 0)])

# A finite substitute for log(0), which keeps NaN out of higher-order derivatives.
- helper: get_ctc_log_zero
  args: ()
  output: float(value)
  composite: value = -1e30

- helper: prepare_ctc_inputs
  args: (Tensor log_probs, Tensor labels, Tensor frame_counts, Tensor label_counts)
  output: Tensor(emissions), Tensor(is_valid_frame), Tensor(remaining_states)
  composite: |
    device, max_frames = log_probs.device, log_probs.shape[0]
    emissions = clamp_min(gather(log_probs, 2, expand(labels, [max_frames] + labels.shape)), get_ctc_log_zero())
    is_valid_frame = arange(max_frames, device=device)[:, None, None] < _to_copy(frame_counts, device=device)[:, None]
    remaining_states = 2 * _to_copy(label_counts, device=device)[:, None] - arange(labels.shape[1], device=device)

# The log-probability of each state, initially and after each frame.
- helper: compute_ctc_log_alpha
  args: (Tensor emissions, Tensor labels, Tensor is_valid_frame, Tensor is_start)
  output: Tensor(out)
  composite: |
    may_skip = labels != constant_pad_nd(labels, [2, 0], -1)[:, :-2]
    initial_log_probs = where(is_start, 0, full(labels.shape, get_ctc_log_zero(), dtype=emissions.dtype, device=emissions.device))
    frame_emissions, frame_masks = unbind(emissions), unbind(is_valid_frame)
    out = stack(scan(
        lambda state_log_probs, t: where(frame_masks[t], apply_ctc_transitions(state_log_probs, may_skip) + frame_emissions[t], state_log_probs),
        initial_log_probs, range(len(frame_masks))))

- helper: apply_ctc_transitions
  args: (Tensor state_log_probs, Tensor may_skip)
  output: Tensor(out)
  composite: |
    padded = constant_pad_nd(state_log_probs, [2, 0], get_ctc_log_zero())
    out = compute_finite_logsumexp(stack([state_log_probs, padded[:, 1:-1], where(may_skip, padded[:, :-2], get_ctc_log_zero())]), 0)

- helper: compute_finite_logsumexp
  args: (Tensor x, int dim)
  output: Tensor(out)
  composite: |
    max_value = amax(detach(x), [dim], True)
    out = log(sum(exp(x - max_value), [dim])) + squeeze(max_value, dim)

- helper: compute_ctc_nll
  args: (Tensor state_log_probs, Tensor remaining_states)
  output: Tensor(out)
  composite: |
    log_likelihood = compute_finite_logsumexp(where((remaining_states == 0) | (remaining_states == 1), state_log_probs[-1], get_ctc_log_zero()), 1)
    out = where(log_likelihood <= get_ctc_log_zero() / 2, inf, -log_likelihood)

- helper: compute_ctc_loss
  args: (Tensor log_probs, Tensor labels, Tensor frame_counts, Tensor label_counts)
  output: Tensor(out), Tensor(log_alpha)
  composite: |
    emissions, is_valid_frame, remaining_states = prepare_ctc_inputs(log_probs, labels, frame_counts, label_counts)
    state_log_probs = compute_ctc_log_alpha(emissions, labels, is_valid_frame, arange(labels.shape[1], device=labels.device) == 0)
    out = compute_ctc_nll(state_log_probs, remaining_states)
    log_alpha = contiguous(transpose(where(state_log_probs <= get_ctc_log_zero() / 2, -inf, state_log_probs)[1:], 0, 1))

# Like the kernel, adds exp(log_probs) to the derivative. The gradient of `log_softmax` cancels that
# term.
- helper: compute_ctc_grad
  args: (Tensor grad, Tensor log_probs, Tensor labels, Tensor frame_counts, Tensor label_counts, bool zero_infinity)
  output: Tensor(out)
  composite: |
    emissions, is_valid_frame, remaining_states = prepare_ctc_inputs(log_probs, labels, frame_counts, label_counts)
    forward_log_probs = compute_ctc_log_alpha(emissions, labels, is_valid_frame, arange(labels.shape[1], device=labels.device) == 0)
    backward_log_probs = compute_ctc_log_alpha(
        flip(emissions, [0, 2]), flip(labels, [1]), flip(is_valid_frame, [0]), flip(remaining_states == 0, [1]))
    # The losses are recomputed: higher orders would differentiate the saved ones with the surrogate
    # rule.
    losses = compute_ctc_nll(forward_log_probs, remaining_states)
    is_feasible = losses[:, None] != inf
    is_counted = is_valid_frame & is_feasible
    occupancy = exp(where(is_counted, forward_log_probs[1:] + flip(backward_log_probs[1:], [0, 2]) - emissions + losses[:, None], -inf))
    derivatives = exp(where(is_counted, log_probs, -inf)) - scatter_add(zeros_like(log_probs), 2, expand(labels, occupancy.shape), occupancy)
    result = where(is_counted, derivatives * grad[:, None], 0)
    out = result if zero_infinity else where(is_valid_frame & ~is_feasible, nan, result)
