# torch.nn.functional, apart from the losses. `F_NAME` defines `F.NAME`, with its Python signature.
# A call that reaches `unsupported` for constant arguments is an error, with that text as the fix.

- helper: shared_require_out_of_place
  args: (Tensor result, bool inplace)
  composite: |
    if inplace:
        unsupported("remove inplace=True, since formulas do not mutate tensors")
    out = result

- helper: F_relu
  args: (Tensor input, bool inplace = False)
  composite: out = shared.require_out_of_place(relu(input), inplace)

- helper: F_relu6
  args: (Tensor input, bool inplace = False)
  composite: out = shared.require_out_of_place(relu6(input), inplace)

- helper: F_selu
  args: (Tensor input, bool inplace = False)
  composite: out = shared.require_out_of_place(selu(input), inplace)

- helper: F_silu
  args: (Tensor input, bool inplace = False)
  composite: out = shared.require_out_of_place(silu(input), inplace)

- helper: F_mish
  args: (Tensor input, bool inplace = False)
  composite: out = shared.require_out_of_place(mish(input), inplace)

- helper: F_hardsigmoid
  args: (Tensor input, bool inplace = False)
  composite: out = shared.require_out_of_place(hardsigmoid(input), inplace)

- helper: F_hardswish
  args: (Tensor input, bool inplace = False)
  composite: out = shared.require_out_of_place(hardswish(input), inplace)

- helper: F_elu
  args: (Tensor input, Scalar alpha = 1.0, bool inplace = False)
  composite: out = shared.require_out_of_place(elu(input, alpha), inplace)

- helper: F_celu
  args: (Tensor input, Scalar alpha = 1.0, bool inplace = False)
  composite: out = shared.require_out_of_place(celu(input, alpha), inplace)

- helper: F_leaky_relu
  args: (Tensor input, Scalar negative_slope = 0.01, bool inplace = False)
  composite: out = shared.require_out_of_place(leaky_relu(input, negative_slope), inplace)

- helper: F_hardtanh
  args: (Tensor input, Scalar min_val = -1.0, Scalar max_val = 1.0, bool inplace = False)
  composite: out = shared.require_out_of_place(hardtanh(input, min_val, max_val), inplace)

- helper: F_threshold
  args: (Tensor input, Scalar threshold, Scalar value, bool inplace = False)
  composite: out = shared.require_out_of_place(aten.threshold(input, threshold, value), inplace)

- helper: F_dropout
  args: (Tensor input, float p = 0.5, bool training = True, bool inplace = False)
  composite: out = shared.require_out_of_place(torch.dropout(input, p, training), inplace)

- helper: F_glu
  args: (Tensor input, int dim = -1)
  composite: out = glu(input, dim)

- helper: shared_get_softmax_dim
  args: (Tensor input, int? dim)
  output: int(out)
  composite: out = (0 if input.ndim in [0, 1, 3] else 1) if dim is None else dim

- helper: F_softmax
  args: (Tensor input, int? dim = None, int _stacklevel = 3, ScalarType? dtype = None)
  composite: out = torch.softmax(input, shared.get_softmax_dim(input, dim), dtype)

- helper: F_softmin
  args: (Tensor input, int? dim = None, int _stacklevel = 3, ScalarType? dtype = None)
  composite: out = F.softmax(-input, dim, dtype=dtype)

- helper: F_log_softmax
  args: (Tensor input, int? dim = None, int _stacklevel = 3, ScalarType? dtype = None)
  composite: out = torch.log_softmax(input, shared.get_softmax_dim(input, dim), dtype)

- helper: F_embedding
  args: (Tensor input, Tensor weight, int? padding_idx = None, float? max_norm = None, float norm_type = 2.0, bool scale_grad_by_freq = False, bool sparse = False)
  composite: |
    if max_norm is not None:
        unsupported("remove max_norm, which mutates weight")
    if sparse:
        unsupported("remove sparse=True, since gradients are dense")
    padding_row = -1 if padding_idx is None else padding_idx + weight.shape[0] if padding_idx < 0 else padding_idx
    out = embedding(weight, input, padding_row, scale_grad_by_freq)

- helper: F_one_hot
  args: (Tensor input, int num_classes = -1)
  composite: |
    if num_classes == -1:
        unsupported("pass num_classes, since a shape cannot depend on the values of a tensor")
    out = one_hot(input, num_classes)

- helper: F_rms_norm
  args: (Tensor input, int[] normalized_shape, Tensor? weight = None, float? eps = None)
  composite: out = torch.rms_norm(input, normalized_shape, weight, eps)

- helper: F_normalize
  args: (Tensor input, Scalar p = 2.0, int[] dim = [1], float eps = 1e-12)
  composite: out = input / clamp_min(linalg_vector_norm(input, p, dim, True), eps)

- helper: F_pairwise_distance
  args: (Tensor x1, Tensor x2, Scalar p = 2.0, float eps = 1e-6, bool keepdim = False)
  composite: out = linalg_vector_norm(x1 - x2 + eps, p, [-1], keepdim)

- helper: F_pad
  args: (Tensor input, int[] pad, str mode = "constant", Scalar? value = None)
  composite: |
    if mode not in ["constant", "reflect", "replicate", "circular"]:
        unsupported("pass mode 'constant', 'reflect', 'replicate' or 'circular'")
    if mode == "circular":
        out = shared.pad_circular(shared.pad_circular(shared.pad_circular(input, pad[4:], -3), pad[2:4], -2), pad[:2], -1)
    else:
        out = pad(input, pad, mode, 0 if value is None else value)

- helper: F_unfold
  args: (Tensor input, int[] kernel_size, int[] dilation = [1], int[] padding = [0], int[] stride = [1])
  composite: out = im2col(input, expand_to_rank(kernel_size, 2), expand_to_rank(dilation, 2), expand_to_rank(padding, 2), expand_to_rank(stride, 2))

- helper: shared_require_no_indices
  args: (Tensor result, bool return_indices)
  composite: |
    if return_indices:
        unsupported("pass a constant as return_indices")
    out = result

- helper: F_max_pool2d_with_indices
  args: (Tensor input, int[] kernel_size, int[]? stride = None, int[] padding = [0], int[] dilation = [1], bool ceil_mode = False, bool return_indices = False)
  output: Tensor(out), Tensor(indices)
  composite: out, indices = max_pool2d_with_indices(input, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode)

- helper: F_max_pool3d_with_indices
  args: (Tensor input, int[] kernel_size, int[]? stride = None, int[] padding = [0], int[] dilation = [1], bool ceil_mode = False, bool return_indices = False)
  output: Tensor(out), Tensor(indices)
  composite: out, indices = max_pool3d_with_indices(input, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode)

- helper: F_max_pool2d
  args: (Tensor input, int[] kernel_size, int[]? stride = None, int[] padding = [0], int[] dilation = [1], bool ceil_mode = False, bool return_indices = False)
  composite: out = shared.require_no_indices(F.max_pool2d_with_indices(input, kernel_size, stride, padding, dilation, ceil_mode)[0], return_indices)

- helper: F_max_pool3d
  args: (Tensor input, int[] kernel_size, int[]? stride = None, int[] padding = [0], int[] dilation = [1], bool ceil_mode = False, bool return_indices = False)
  composite: out = shared.require_no_indices(F.max_pool3d_with_indices(input, kernel_size, stride, padding, dilation, ceil_mode)[0], return_indices)

- helper: F_adaptive_max_pool2d
  args: (Tensor input, int[] output_size, bool return_indices = False)
  composite: out = shared.require_no_indices(adaptive_max_pool2d(input, expand_to_rank(output_size, 2))[0], return_indices)

- helper: F_adaptive_max_pool3d
  args: (Tensor input, int[] output_size, bool return_indices = False)
  composite: out = shared.require_no_indices(adaptive_max_pool3d(input, expand_to_rank(output_size, 3))[0], return_indices)

- helper: F_scaled_dot_product_attention
  args: (Tensor query, Tensor key, Tensor value, Tensor? attn_mask = None, float dropout_p = 0.0, bool is_causal = False, *, float? scale = None, bool enable_gqa = False)
  composite: |
    if dropout_p == 0:
        out = scaled_dot_product_attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale)
    else:
        scores = compute_attention_scores(query, key, attn_mask, 0.0, 0 if is_causal else None, scale)
        out = cast(dropout(_safe_softmax(scores, -1), dropout_p) @ repeat_kv_heads(value, query), query.dtype)

# `pad` is empty, or the two widths for `dim`. A negative width crops before the other one wraps.
- helper: shared_pad_circular
  args: (Tensor input, int[] pad, int dim)
  composite: |
    if len(pad) == 0:
        out = input
    else:
        kept = slice(input, dim, max(-pad[0], 0), input.shape[dim] + min(pad[1], 0))
        before, after = max(pad[0], 0), max(pad[1], 0)
        out = cat([narrow(kept, dim, kept.shape[dim] - before, before), kept, narrow(kept, dim, 0, after)], dim)

- helper: F_fold
  args: (Tensor input, int[] output_size, int[] kernel_size, int[] dilation = [1], int[] padding = [0], int[] stride = [1])
  composite: out = col2im(input, expand_to_rank(output_size, 2), expand_to_rank(kernel_size, 2), expand_to_rank(dilation, 2), expand_to_rank(padding, 2), expand_to_rank(stride, 2))

- helper: torch_bilinear
  args: (Tensor input1, Tensor input2, Tensor weight, Tensor? bias = None)
  composite: |
    products = flatten(input1[..., :, None] * input2[..., None, :], -2)
    out = linear(products, flatten(weight, 1), bias)

- helper: F_gumbel_softmax
  args: (Tensor logits, float tau = 1, bool hard = False, float eps = 1e-10, int dim = -1)
  composite: |
    soft = softmax((logits - log(exponential(new_ones(logits, logits.shape)))) / tau, dim)
    out = scatter(zeros_like(soft), dim, argmax(soft, dim, True), 1.0) - detach(soft) + soft if hard else soft

- helper: torch_rrelu
  args: (Tensor input, Scalar lower = 0.125, Scalar upper = 0.3333333333333333, bool training = False)
  composite: |
    if training:
        # As in the CPU kernel, the elements that are not positive take consecutive samples.
        is_scaled = input <= 0
        slopes = uniform(new_ones(input, [input.numel()]), lower, upper)
        out = input * masked_scatter(ones_like(input), is_scaled, slopes)
    else:
        out = leaky_relu(input, (lower + upper) / 2)

- helper: F_rrelu
  args: (Tensor input, Scalar lower = 0.125, Scalar upper = 0.3333333333333333, bool training = False, bool inplace = False)
  composite: out = shared.require_out_of_place(torch.rrelu(input, lower, upper, training), inplace)

- helper: F_embedding_bag
  args: (Tensor input, Tensor weight, Tensor? offsets = None, float? max_norm = None, float norm_type = 2, bool scale_grad_by_freq = False, str mode = "mean", bool sparse = False, Tensor? per_sample_weights = None, bool include_last_offset = False, int? padding_idx = None)
  composite: |
    if max_norm is not None:
        unsupported("remove max_norm, which mutates weight")
    if sparse:
        unsupported("remove sparse=True, since gradients are dense")
    if mode not in ["sum", "mean", "max"]:
        unsupported("pass mode 'sum', 'mean' or 'max'")
    starts = arange(0, input.numel(), input.shape[1], dtype=input.dtype, device=input.device) if offsets is None else offsets
    padding_row = -1 if padding_idx is None else padding_idx % weight.shape[0]
    sample_weights = reshape_optional(per_sample_weights, [-1])
    mode_code = 0 if mode == "sum" else 1 if mode == "mean" else 2
    out = _embedding_bag(weight, flatten(input), starts, scale_grad_by_freq, mode_code, False, sample_weights, include_last_offset and offsets is not None, padding_row)[0]

- helper: F_grouped_mm
  args: (Tensor mat_a, Tensor mat_b, *, Tensor? offs = None, Tensor? bias = None, ScalarType? out_dtype = None)
  composite: out = _grouped_mm(mat_a, mat_b, offs, bias, out_dtype)

- helper: torch_fake_quantize_per_tensor_affine
  args: (Tensor input, float scale, int zero_point, int quant_min, int quant_max)
  composite: out = fake_quantize_per_tensor_affine_cachemask(input, scale, zero_point, quant_min, quant_max)[0]

- helper: torch_fake_quantize_per_tensor_affine
  args: (Tensor input, Tensor scale, Tensor zero_point, int quant_min, int quant_max)
  composite: out = _fake_quantize_per_tensor_affine_cachemask_tensor_qparams(input, detach(scale), detach(zero_point), new_ones(input, [1], dtype=int64), quant_min, quant_max)[0]

- helper: torch_fake_quantize_per_channel_affine
  args: (Tensor input, Tensor scale, Tensor zero_point, int axis, int quant_min, int quant_max)
  composite: out = fake_quantize_per_channel_affine_cachemask(input, detach(scale), detach(zero_point), axis, quant_min, quant_max)[0]
