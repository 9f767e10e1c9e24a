# Fused attention kernels for CUDA. The flash kernels align a causal mask with the last key.

- op: _scaled_dot_product_flash_attention
  args: (Tensor query, Tensor key, Tensor value, float dropout_p = 0.0, bool is_causal = False, bool return_debug_mask = False, *, float? scale = None)
  output: Tensor(out), Tensor(logsumexp), Tensor(cum_seq_q), Tensor(cum_seq_k), int(max_q), int(max_k), Tensor(rng_state), Tensor(unused), Tensor(debug_attn_mask)
  kernel: {func: aten._scaled_dot_product_flash_attention}
  traits: cuda_only
  non_differentiable: logsumexp, cum_seq_q, cum_seq_k, rng_state, unused, debug_attn_mask
  composite: |
    diagonal = key.shape[2] - query.shape[2] if is_causal else None
    out, logsumexp = compute_attention(query, key, value, None, dropout_p, diagonal, scale)
    max_q, max_k = query.shape[2], key.shape[2]
    cum_seq_q = cum_seq_k = rng_state = unused = debug_attn_mask = zeros([0], device=query.device)
  backward: _scaled_dot_product_flash_attention_grad

- backward_op: _scaled_dot_product_flash_attention_grad
  invoke: |
    query_grad, key_grad, value_grad = _scaled_dot_product_flash_attention_backward(
        out_grad, query, key, value, out, logsumexp, cum_seq_q, cum_seq_k, query.shape[2], key.shape[2],
        dropout_p, is_causal, rng_state, unused, scale=scale)

- op: _scaled_dot_product_flash_attention_backward
  args: (Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, Tensor cum_seq_q, Tensor cum_seq_k, int max_q, int max_k, float dropout_p, bool is_causal, Tensor philox_seed, Tensor philox_offset, *, float? scale = None)
  output: Tensor(grad_query), Tensor(grad_key), Tensor(grad_value)
  kernel: {func: aten._scaled_dot_product_flash_attention_backward}
  traits: cuda_only
  composite: |
    diagonal = key.shape[2] - query.shape[2] if is_causal else None
    grad_query, grad_key, grad_value, _ = compute_attention_grads(grad_out, query, key, value, None, dropout_p, diagonal, scale)

- op: _scaled_dot_product_efficient_attention
  args: (Tensor query, Tensor key, Tensor value, Tensor? attn_bias, bool compute_log_sumexp, float dropout_p = 0.0, bool is_causal = False, *, float? scale = None)
  output: Tensor(out), Tensor(log_sumexp), Tensor(philox_seed), Tensor(philox_offset)
  kernel: {func: aten._scaled_dot_product_efficient_attention}
  traits: cuda_only
  non_differentiable: log_sumexp, philox_seed, philox_offset
  composite: |
    out, row_logsumexp = compute_attention(query, key, value, attn_bias, dropout_p, 0 if is_causal else None, scale)
    log_sumexp = constant_pad_nd(row_logsumexp, [0, -query.shape[2] % 32], inf) if compute_log_sumexp else row_logsumexp[..., :0]
    philox_seed = philox_offset = zeros([], dtype=int64, device=query.device)
  backward: _scaled_dot_product_efficient_attention_grad

- backward_op: _scaled_dot_product_efficient_attention_grad
  invoke: |
    query_grad, key_grad, value_grad, attn_bias_grad = _scaled_dot_product_efficient_attention_backward(
        out_grad, query, key, value, or_undefined(attn_bias), out, log_sumexp, philox_seed, philox_offset, dropout_p,
        [needs(query), needs(key), needs(value), needs(attn_bias)], is_causal, scale=scale)

- op: _scaled_dot_product_efficient_attention_backward
  args: (Tensor grad_out_, Tensor query, Tensor key, Tensor value, Tensor attn_bias, Tensor out, Tensor logsumexp, Tensor philox_seed, Tensor philox_offset, float dropout_p, bool[] grad_input_mask, bool is_causal = False, *, float? scale = None)
  output: Tensor(grad_query), Tensor(grad_key), Tensor(grad_value), Tensor(grad_bias)
  kernel: {func: aten._scaled_dot_product_efficient_attention_backward}
  traits: cuda_only
  composite: |
    bias = if_defined(attn_bias)
    grad_query, grad_key, grad_value, grad_scores = compute_attention_grads(
        grad_out_, query, key, value, bias, dropout_p, 0 if is_causal else None, scale)
    grad_bias = grad_scores if bias is None else fit(grad_scores, bias)

- op: _scaled_dot_product_cudnn_attention
  args: (Tensor query, Tensor key, Tensor value, Tensor? attn_bias, bool compute_log_sumexp, float dropout_p = 0.0, bool is_causal = False, bool return_debug_mask = False, *, float? scale = None)
  output: Tensor(out), Tensor(logsumexp), Tensor(cum_seq_q), Tensor(cum_seq_k), int(max_q), int(max_k), Tensor(philox_seed), Tensor(philox_offset), Tensor(debug_attn_mask)
  kernel: {func: aten._scaled_dot_product_cudnn_attention}
  traits: cuda_only
  non_differentiable: logsumexp, cum_seq_q, cum_seq_k, philox_seed, philox_offset, debug_attn_mask
  composite: |
    out, row_logsumexp = compute_attention(query, key, value, attn_bias, dropout_p, 0 if is_causal else None, scale)
    logsumexp, max_q, max_k = row_logsumexp[..., None], query.shape[2], key.shape[2]
    philox_seed = philox_offset = zeros([], dtype=int64, device=query.device)
    cum_seq_q = cum_seq_k = debug_attn_mask = zeros([0], device=query.device)
  backward: _scaled_dot_product_cudnn_attention_grad

- backward_op: _scaled_dot_product_cudnn_attention_grad
  invoke: |
    query_grad, key_grad, value_grad = _scaled_dot_product_cudnn_attention_backward(
        out_grad, query, key, value, out, logsumexp, philox_seed, philox_offset, or_undefined(attn_bias),
        cum_seq_q, cum_seq_k, query.shape[2], key.shape[2], dropout_p, is_causal, scale=scale)
    attn_bias_grad = compute_attention_grads(out_grad, query, key, value, attn_bias, dropout_p, 0 if is_causal else None, scale)[3]

- op: _scaled_dot_product_cudnn_attention_backward
  args: (Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, Tensor philox_seed, Tensor philox_offset, Tensor attn_bias, Tensor cum_seq_q, Tensor cum_seq_k, int max_q, int max_k, float dropout_p, bool is_causal, *, float? scale = None)
  output: Tensor(grad_query), Tensor(grad_key), Tensor(grad_value)
  kernel: {func: aten._scaled_dot_product_cudnn_attention_backward}
  traits: cuda_only
  composite: |
    grad_query, grad_key, grad_value, _ = compute_attention_grads(
        grad_out, query, key, value, if_defined(attn_bias), dropout_p, 0 if is_causal else None, scale)

# The entry points for `CausalBias` and variable-length sequences. Their layout is [batch, sequence,
# heads, features].
- op: _flash_attention_forward
  args: (Tensor query, Tensor key, Tensor value, Tensor? cum_seq_q, Tensor? cum_seq_k, int max_q, int max_k, float dropout_p, bool is_causal, bool return_debug_mask, *, float? scale = None, int? window_size_left = None, int? window_size_right = None, Tensor? seqused_k = None, Tensor? alibi_slopes = None, Tensor? block_table = None, int? num_splits = None)
  output: Tensor(out), Tensor(logsumexp), Tensor(rng_state), Tensor(unused), Tensor(debug_attn_mask)
  kernel: {func: aten._flash_attention_forward}
  traits: cuda_only
  non_differentiable: cum_seq_q, cum_seq_k, logsumexp, rng_state, unused, debug_attn_mask
  backward: _flash_attention_forward_grad

- backward_op: _flash_attention_forward_grad
  max_order: 1
  invoke: |
    if seqused_k is not None or alibi_slopes is not None or block_table is not None:
        unsupported("the flash attention backward kernel does not support seqused_k, alibi_slopes or block_table")
    query_grad, key_grad, value_grad = _flash_attention_backward(
        out_grad, query, key, value, out, logsumexp, or_undefined(cum_seq_q), or_undefined(cum_seq_k), max_q, max_k,
        dropout_p, is_causal, rng_state, unused, scale=scale, window_size_left=window_size_left, window_size_right=window_size_right)

- op: _flash_attention_backward
  args: (Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, Tensor cum_seq_q, Tensor cum_seq_k, int max_q, int max_k, float dropout_p, bool is_causal, Tensor rng_state, Tensor unused, *, float? scale = None, int? window_size_left = None, int? window_size_right = None, Tensor? grad_logsumexp = None)
  output: Tensor(grad_query), Tensor(grad_key), Tensor(grad_value)
  kernel: {func: aten._flash_attention_backward}
  traits: cuda_only

- op: _efficient_attention_forward
  args: (Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, int? max_seqlen_q, int? max_seqlen_k, float dropout_p, int custom_mask_type, bool compute_log_sumexp = False, *, float? scale = None, Tensor? seqlen_k = None, int? window_size = None)
  output: Tensor(out), Tensor(logsumexp), Tensor(philox_seed), Tensor(philox_offset), int(longest_query), int(longest_key)
  kernel: {func: aten._efficient_attention_forward}
  traits: cuda_only
  non_differentiable: cu_seqlens_q, cu_seqlens_k, seqlen_k, logsumexp, philox_seed, philox_offset
  backward: _efficient_attention_forward_grad

- backward_op: _efficient_attention_forward_grad
  max_order: 1
  invoke: |
    query_grad, key_grad, value_grad, bias_grad = _efficient_attention_backward(
        out_grad, query, key, value, bias, out, cu_seqlens_q, cu_seqlens_k, longest_query, longest_key, logsumexp,
        dropout_p, philox_seed, philox_offset, custom_mask_type, needs(bias), scale=scale, window_size=window_size)

- op: _efficient_attention_backward
  args: (Tensor grad_out_, Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor out, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, int max_seqlen_q, int max_seqlen_k, Tensor logsumexp, float dropout_p, Tensor philox_seed, Tensor philox_offset, int custom_mask_type, bool bias_requires_grad, *, float? scale = None, int? num_splits_key = None, int? window_size = None, bool shared_storage_dqdkdv = False)
  output: Tensor(grad_query), Tensor(grad_key), Tensor(grad_value), Tensor(grad_bias)
  kernel: {func: aten._efficient_attention_backward}
  traits: cuda_only
