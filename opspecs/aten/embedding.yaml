# Embeddings. Gradients accumulate in at least float32, because an index may occur many times.

- op: embedding
  args: (Tensor weight, Tensor indices, int padding_idx = -1, bool scale_grad_by_freq = False, bool sparse = False)
  output: Tensor(out)
  kernel: {func: aten.embedding}
  non_differentiable: indices
  backward: embedding_grad

- backward_op: embedding_grad
  invoke: aten.embedding_dense_backward(widen(out_grad), indices, weight.shape[0], padding_idx, scale_grad_by_freq)

- op: embedding_dense_backward
  args: (Tensor grad_output, Tensor indices, int num_weights, int padding_idx, bool scale_grad_by_freq)
  output: Tensor(out)
  kernel: {func: aten.embedding_dense_backward}
  non_differentiable: indices
  composite: |
    row_indices = reshape(indices, [indices.numel()])
    grad = reshape(widen(grad_output), [indices.numel(), grad_output.shape[-1]])
    masked_grad = grad if padding_idx < 0 else where(row_indices[:, None] == padding_idx, 0, grad)
    sums = accumulate_rows(masked_grad, row_indices, num_weights)
    out = (sums / count_row_occurrences(row_indices, num_weights) if scale_grad_by_freq else sums).to(grad_output.dtype)

- helper: accumulate_rows
  args: (Tensor values, Tensor row_indices, int row_count)
  output: Tensor(out)
  composite: out = index_put(zeros([row_count] + values.shape[1:], dtype=values.dtype, device=values.device), [row_indices], values, True)

# How often each row index occurs, as a column, clamped to at least 1 for use as a divisor.
- helper: count_row_occurrences
  args: (Tensor row_indices, int row_count)
  output: Tensor(out)
  composite: out = clamp_min(accumulate_rows(ones_like(row_indices, dtype=int64), row_indices, row_count), 1)[:, None]

- op: embedding_renorm
  args: (Tensor x, Tensor indices, float max_norm, float norm_type)
  output: Tensor(out)
  kernel: {func: aten.embedding_renorm}
  verify: {x: {shape: [4, 3], range: [-2, 2]}, indices: {shape: [2], dtype: int64}, max_norm: {values: [1.0]}, norm_type: {values: [2.0]}}
  non_differentiable: indices
  composite: |
    row_indices = reshape(indices, [indices.numel()])
    norms = linalg_vector_norm(widen(x), norm_type, [1], True)
    is_indexed = accumulate_rows(ones_like(row_indices), row_indices, x.shape[0])[:, None] > 0
    out = (x * where(is_indexed & (norms > max_norm), max_norm / (norms + 1e-7), 1)).to(x.dtype)

# `mode` is 0 for the sum, 1 for the mean and 2 for the maximum.
- op: _embedding_bag
  args: (Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq = False, int mode = 0, bool sparse = False, Tensor? per_sample_weights = None, bool include_last_offset = False, int padding_idx = -1)
  output: Tensor(out), Tensor(offset2bag), Tensor(bag_size), Tensor(max_indices)
  kernel: {func: aten._embedding_bag}
  non_differentiable: indices, offsets, offset2bag, bag_size, max_indices
  backward: _embedding_bag_grad

- backward_op: _embedding_bag_grad
  invoke: |
    if sparse and needs(weight):
        unsupported("sparse gradients are not supported; pass sparse=False")
    # The kernel's `scale_grad_by_freq` reads the counts of the wrong rows, so the rule applies it.
    sums = _embedding_bag_backward(
        widen(out_grad), indices, offsets, offset2bag, bag_size, max_indices, weight.shape[0],
        False, mode, False, widen(per_sample_weights), padding_idx)
    weight_grad = sums / count_row_occurrences(indices, weight.shape[0]) if scale_grad_by_freq and mode != 2 else sums
    per_sample_weights_grad = _embedding_bag_per_sample_weights_backward(
        out_grad, weight, indices, offsets, offset2bag, mode, padding_idx)

- op: _embedding_bag_forward_only
  args: (Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq = False, int mode = 0, bool sparse = False, Tensor? per_sample_weights = None, bool include_last_offset = False, int padding_idx = -1)
  output: Tensor(out), Tensor(offset2bag), Tensor(bag_size), Tensor(max_indices)
  kernel: {func: aten._embedding_bag_forward_only}
  non_differentiable: indices, offsets, offset2bag, bag_size, max_indices
  composite: |
    out, offset2bag, bag_size, max_indices = _embedding_bag(
        weight, indices, offsets, scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, padding_idx)

- op: _embedding_bag_backward
  args: (Tensor grad, Tensor indices, Tensor offsets, Tensor offset2bag, Tensor bag_size, Tensor maximum_indices, int num_weights, bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, int padding_idx = -1)
  output: Tensor(out)
  kernel: {func: aten._embedding_bag_backward}
  non_differentiable: indices, offsets, offset2bag, bag_size, maximum_indices
  composite: |
    bag_indices, is_used = compute_bag_indices(indices, offsets, grad.shape[0], padding_idx)
    bag_sizes = accumulate_rows(is_used.long(), bag_indices, grad.shape[0])[:, None]
    if mode == 2:
        table = zeros([num_weights, grad.shape[1]], dtype=widen(grad.dtype), device=grad.device)
        sums = scatter_add(table, 0, where(bag_sizes > 0, maximum_indices, 0).long(), where(bag_sizes > 0, widen(grad), 0))
    else:
        bag_grads = index_select(widen(grad) / clamp_min(bag_sizes, 1) if mode == 1 else widen(grad), 0, bag_indices)
        weighted = bag_grads if per_sample_weights is None else bag_grads * per_sample_weights[:, None]
        sums = accumulate_rows(where(is_used[:, None], weighted, 0), indices, num_weights)
    out = (sums / count_row_occurrences(indices, num_weights) if scale_grad_by_freq and mode != 2 else sums).to(grad.dtype)

- op: _embedding_bag_per_sample_weights_backward
  args: (Tensor grad, Tensor weight, Tensor indices, Tensor offsets, Tensor offset2bag, int mode, int padding_idx = -1)
  output: Tensor(out)
  kernel: {func: aten._embedding_bag_per_sample_weights_backward}
  non_differentiable: indices, offsets, offset2bag
  composite: |
    bag_indices, is_used = compute_bag_indices(indices, offsets, grad.shape[0], padding_idx)
    products = widen(index_select(grad, 0, bag_indices)) * index_select(weight, 0, indices)
    out = where(is_used, sum(products, [1]), 0).to(grad.dtype)

# The bag of each index. It is recomputed because the kernel's fast path returns an empty
# `offset2bag`.
- helper: compute_bag_indices
  args: (Tensor indices, Tensor offsets, int bag_count, int padding_idx)
  output: Tensor(bag_indices), Tensor(is_used)
  composite: |
    starts = accumulate_rows(ones_like(offsets, dtype=int64), offsets, indices.shape[0] + 1)
    bag_indices = clamp_max(cumsum(starts, 0)[:-1] - 1, bag_count - 1)
    is_used = indices != padding_idx
