# Fused attention on the CPU, and its decomposition into matrix products.

- op: _scaled_dot_product_flash_attention_for_cpu
  args: (Tensor query, Tensor key, Tensor value, float dropout_p = 0.0, bool is_causal = False, *, Tensor? attn_mask = None, float? scale = None)
  output: Tensor(out), Tensor(logsumexp)
  kernel: {func: aten._scaled_dot_product_flash_attention_for_cpu}
  verify: {query: {shape: [2, 2, 3, 4]}, key: {shape: [2, 2, 5, 4]}, value: {shape: [2, 2, 5, 4]}, attn_mask: {shape: [3, 5]}, dropout_p: {values: [0.0]}}
  non_differentiable: logsumexp
  composite: out, logsumexp = compute_attention(query, key, value, attn_mask, dropout_p, 0 if is_causal else None, scale)
  backward: _scaled_dot_product_flash_attention_for_cpu_grad

- backward_op: _scaled_dot_product_flash_attention_for_cpu_grad
  invoke: |
    diagonal = 0 if is_causal else None
    grad = out_grad if attn_mask is None else (out_grad / count_fully_masked_keys(query, key, attn_mask, diagonal)).to(out_grad.dtype)
    query_grad, key_grad, value_grad = _scaled_dot_product_flash_attention_for_cpu_backward(
        grad, query, key, value, out, logsumexp, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
    attn_mask_grad = compute_attention_grads(out_grad, query, key, value, attn_mask, dropout_p, diagonal, scale)[3]
  composite: |
    query_grad, key_grad, value_grad, attn_mask_grad = compute_attention_grads(
        out_grad, query, key, value, attn_mask, dropout_p, 0 if is_causal else None, scale)

- op: _scaled_dot_product_flash_attention_for_cpu_backward
  args: (Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, float dropout_p, bool is_causal, *, Tensor? attn_mask = None, float? scale = None)
  output: Tensor(grad_query), Tensor(grad_key), Tensor(grad_value)
  kernel: {func: aten._scaled_dot_product_flash_attention_for_cpu_backward}
  composite: |
    diagonal = 0 if is_causal else None
    grad = grad_out if attn_mask is None else widen(grad_out) * count_fully_masked_keys(query, key, attn_mask, diagonal)
    grad_query, grad_key, grad_value, _ = compute_attention_grads(grad, query, key, value, attn_mask, dropout_p, diagonal, scale)

# If a large finite mask covers a whole row, log(key count) is lost to rounding in the saved
# logsumexp, and the backward kernel gives each key the weight 1. Returns the key count for such
# rows, and 1 for the others.
- helper: count_fully_masked_keys
  args: (Tensor query, Tensor key, Tensor mask, int? diagonal)
  output: Tensor(out)
  composite: |
    full_mask = apply_causal_mask(expand(detach(mask), mask.shape[:-1] + [key.shape[-2]]), query, key, diagonal)
    row_max = amax(full_mask, [-1], True)
    is_fully_masked = (row_max < -100 / finfo(widen(query.dtype)).eps) & (row_max > -inf)
    out = where(is_fully_masked, sum(full_mask == row_max, [-1], True), 1)

- helper: scaled_dot_product_attention
  args: (Tensor query, Tensor key, Tensor value, Tensor? attn_mask = None, *, bool is_causal = False, float? scale = None)
  output: Tensor(out)
  composite: out = compute_attention(query, key, value, attn_mask, 0.0, 0 if is_causal else None, scale)[0]

- helper: compute_attention
  args: (Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout_p, int? diagonal, float? scale)
  output: Tensor(out), Tensor(row_logsumexp)
  composite: |
    scores = compute_attention_scores(query, key, mask, dropout_p, diagonal, scale)
    out = (_safe_softmax(scores, -1) @ repeat_kv_heads(value, query)).to(query.dtype)
    raw_logsumexp = logsumexp(scores, [-1])
    row_logsumexp = where(raw_logsumexp == -inf, 0, raw_logsumexp)

# Recomputes the attention weights, because the saved logsumexp is inaccurate under a large finite
# mask.
- helper: compute_attention_grads
  args: (Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout_p, int? diagonal, float? scale)
  output: Tensor(grad_query), Tensor(grad_key), Tensor(grad_value), Tensor(grad_scores)
  composite: |
    weights = _safe_softmax(compute_attention_scores(query, key, mask, dropout_p, diagonal, scale), -1)
    weighted_grad = weights * (widen(grad) @ repeat_kv_heads(value, query).mT)
    grad_scores = weighted_grad - weights * sum(weighted_grad, [-1], True)
    factor = get_attention_scale(query, scale)
    grad_query = (grad_scores @ repeat_kv_heads(key, query) * factor).to(query.dtype)
    grad_key = sum_kv_heads(grad_scores.mT @ widen(query) * factor, key)
    grad_value = sum_kv_heads(weights.mT @ widen(grad), value)

- helper: compute_attention_scores
  args: (Tensor query, Tensor key, Tensor? mask, float dropout_p, int? diagonal, float? scale)
  output: Tensor(out)
  composite: |
    if dropout_p != 0:
        unsupported("a composite rule cannot reproduce the dropout mask of a fused attention kernel (dropout_p != 0); run the model under sdpa_kernel(SDPBackend.MATH)")
    scores = widen(query) * get_attention_scale(query, scale) @ repeat_kv_heads(key, query).mT
    if mask is not None:
        scores = scores + mask if is_floating_point(mask) else where(mask, scores, -inf)
    out = apply_causal_mask(scores, query, key, diagonal)

# Query i attends to the keys up to i + diagonal, or to all keys if `diagonal` is None.
- helper: apply_causal_mask
  args: (Tensor scores, Tensor query, Tensor key, int? diagonal)
  output: Tensor(out)
  composite: |
    out = scores
    if diagonal is not None:
        last_key_index = arange(query.shape[-2], device=query.device)[:, None] + diagonal
        out = where(arange(key.shape[-2], device=query.device) <= last_key_index, scores, -inf)

- helper: get_attention_scale
  args: (Tensor query, float? scale)
  output: float(factor)
  composite: factor = 1 / sqrt(query.shape[-1]) if scale is None else scale

# Grouped-query attention: each head of `x` is shared by several consecutive heads of `query`.
- helper: repeat_kv_heads
  args: (Tensor x, Tensor query)
  output: Tensor(out)
  composite: |
    if x.ndim < 4 or query.ndim < 4 or x.shape[-3] >= query.shape[-3]:
        out = widen(x)
    else:
        repeated = expand(unsqueeze(widen(x), -3), x.shape[:-2] + [query.shape[-3] // x.shape[-3]] + x.shape[-2:])
        out = reshape(repeated, x.shape[:-3] + [query.shape[-3]] + x.shape[-2:])

- helper: sum_kv_heads
  args: (Tensor grad, Tensor reference)
  output: Tensor(out)
  composite: |
    head_count = reference.shape[-3]
    if head_count == grad.shape[-3]:
        out = fit(grad, reference)
    else:
        out = fit(sum(reshape(grad, grad.shape[:-3] + [head_count, grad.shape[-3] // head_count] + grad.shape[-2:]), [-3]), reference)
