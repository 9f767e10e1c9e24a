# Normalization with batch statistics, and the variants of dropout.

- helper: torch_batch_norm
  args: (Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool training, float momentum, float eps, bool cudnn_enabled)
  composite: |
    if training and (running_mean is not None or running_var is not None):
        unsupported("pass None as running_mean and running_var in training, since formulas do not mutate their inputs")
    if training and input.numel() == 0:
        # The moments of an empty batch are NaN, and would reach the gradient of `weight`.
        shape = get_channel_shape(input)
        out = apply_affine(input, reshape_optional(weight, shape), reshape_optional(bias, shape)).to(input.dtype)
    else:
        out = apply_batch_norm(input, weight, bias, running_mean, running_var, training, eps)[0]

- helper: F_batch_norm
  args: (Tensor input, Tensor? running_mean, Tensor? running_var, Tensor? weight = None, Tensor? bias = None, bool training = False, float momentum = 0.1, float eps = 1e-5)
  composite: out = torch.batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, False)

- helper: torch_instance_norm
  args: (Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool use_input_stats, float momentum, float eps, bool cudnn_enabled)
  composite: |
    if not use_input_stats:
        out = torch.batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps, False)
    elif running_mean is not None or running_var is not None:
        unsupported("pass None as running_mean and running_var with use_input_stats, since formulas do not mutate their inputs")
    else:
        shape = get_channel_shape(input)
        instance_mean, rstd = compute_moments(input, range(2, input.ndim), eps)
        out = cast(apply_affine((input - instance_mean) * rstd, reshape_optional(weight, shape), reshape_optional(bias, shape)), input.dtype)

- helper: F_instance_norm
  args: (Tensor input, Tensor? running_mean = None, Tensor? running_var = None, Tensor? weight = None, Tensor? bias = None, bool use_input_stats = True, float momentum = 0.1, float eps = 1e-5)
  composite: out = torch.instance_norm(input, weight, bias, running_mean, running_var, use_input_stats, momentum, eps, False)

- helper: F_local_response_norm
  args: (Tensor input, int size, float alpha = 1e-4, float beta = 0.75, float k = 1.0)
  composite: |
    squares = constant_pad_nd(input * input, [0, 0] * (input.ndim - 2) + [size // 2, (size - 1) // 2])
    out = input / (mean(unfold(squares, 1, size, 1), [-1]) * alpha + k) ** beta

- helper: torch_norm_except_dim
  args: (Tensor v, int pow = 2, int dim = 0)
  composite: out = linalg_vector_norm(v, pow) if dim == -1 else linalg_vector_norm(v[None], pow, [0] + [d + 1 for d in list_dims_except(v, dim)], True)[0]

- helper: shared_get_channel_noise_shape
  args: (Tensor input, int leading_count)
  output: int[](out)
  composite: out = input.shape[:leading_count] + [1] * (input.ndim - leading_count)

# Zeroes whole channels, which the first `leading_count` dimensions index.
- helper: shared_drop_channels
  args: (Tensor input, float p, bool train, int leading_count)
  composite: |
    if not train or p == 0:
        out = input
    elif p == 1:
        out = input * 0
    else:
        out = input * (bernoulli(new_ones(input, shared.get_channel_noise_shape(input, leading_count)), 1 - p) / (1 - p))

- helper: torch_feature_dropout
  args: (Tensor input, float p, bool train)
  composite: out = shared.drop_channels(input, p, train, 2)

- helper: F_dropout1d
  args: (Tensor input, float p = 0.5, bool training = True, bool inplace = False)
  composite: out = shared.require_out_of_place(shared.drop_channels(input, p, training, 2 if input.ndim == 3 else 1), inplace)

- helper: F_dropout2d
  args: (Tensor input, float p = 0.5, bool training = True, bool inplace = False)
  composite: out = shared.require_out_of_place(shared.drop_channels(input, p, training, 2), inplace)

- helper: F_dropout3d
  args: (Tensor input, float p = 0.5, bool training = True, bool inplace = False)
  composite: out = shared.require_out_of_place(shared.drop_channels(input, p, training, 2 if input.ndim == 5 else 1), inplace)

- helper: shared_apply_alpha_dropout
  args: (Tensor input, float p, bool train, int[] noise_shape)
  composite: |
    if not train or p == 0:
        out = input
    elif p == 1:
        out = input * 0
    else:
        # The negated limit of SELU at minus infinity.
        saturation = 1.7580993408473766
        scale = 1 / sqrt((saturation * saturation * p + 1) * (1 - p))
        is_kept = bernoulli(new_ones(input, noise_shape), 1 - p)
        out = input * (is_kept * scale) + (is_kept - 1 + p) * (saturation * scale)

- helper: torch_alpha_dropout
  args: (Tensor input, float p, bool train)
  composite: out = shared.apply_alpha_dropout(input, p, train, input.shape)

- helper: torch_feature_alpha_dropout
  args: (Tensor input, float p, bool train)
  composite: out = shared.apply_alpha_dropout(input, p, train, shared.get_channel_noise_shape(input, 2))

- helper: F_alpha_dropout
  args: (Tensor input, float p = 0.5, bool training = False, bool inplace = False)
  composite: out = shared.require_out_of_place(torch.alpha_dropout(input, p, training), inplace)

- helper: F_feature_alpha_dropout
  args: (Tensor input, float p = 0.5, bool training = False, bool inplace = False)
  composite: out = shared.require_out_of_place(torch.feature_alpha_dropout(input, p, training), inplace)
