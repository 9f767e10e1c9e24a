# Convolution, pooling and resampling. A 1-d pool is the 2-d pool of an image with one row.

- helper: shared_convolve_with_padding_mode
  args: (Tensor input, Tensor weight, Tensor? bias, int[] stride, str padding, int[] dilation, int groups)
  composite: |
    if padding not in ["same", "valid"]:
        unsupported("pass padding 'same', 'valid' or a list of ints")
    padded = input
    if padding == "same":
        if any([step != 1 for step in stride]):
            unsupported("pass stride=1 with padding='same'")
        totals = [spacing * (size - 1) for spacing, size in zip(expand_to_rank(dilation, weight.ndim - 2), weight.shape[2:])]
        padded = constant_pad_nd(input, [(total + side) // 2 for total in reversed(totals) for side in range(2)])
    out = conv1d(padded, weight, bias, stride, [0], dilation, groups)

- helper: torch_conv1d
  args: (Tensor input, Tensor weight, Tensor? bias = None, int[] stride = [1], str padding = "valid", int[] dilation = [1], int groups = 1)
  composite: out = shared.convolve_with_padding_mode(input, weight, bias, stride, padding, dilation, groups)

- helper: torch_conv2d
  args: (Tensor input, Tensor weight, Tensor? bias = None, int[] stride = [1], str padding = "valid", int[] dilation = [1], int groups = 1)
  composite: out = shared.convolve_with_padding_mode(input, weight, bias, stride, padding, dilation, groups)

- helper: torch_conv3d
  args: (Tensor input, Tensor weight, Tensor? bias = None, int[] stride = [1], str padding = "valid", int[] dilation = [1], int groups = 1)
  composite: out = shared.convolve_with_padding_mode(input, weight, bias, stride, padding, dilation, groups)

- helper: torch_conv_transpose1d
  args: (Tensor input, Tensor weight, Tensor? bias = None, int[] stride = [1], int[] padding = [0], int[] output_padding = [0], int groups = 1, int[] dilation = [1])
  composite: |
    rank = weight.ndim - 2
    out = convolve_with_optional_batch(input, weight, bias, expand_to_rank(stride, rank), expand_to_rank(padding, rank), expand_to_rank(dilation, rank), True, expand_to_rank(output_padding, rank), groups)

- helper: torch_avg_pool1d
  args: (Tensor input, int[] kernel_size, int[] stride = [], int[] padding = [0], bool ceil_mode = False, bool count_include_pad = True)
  composite: out = squeeze(avg_pool2d(unsqueeze(input, -2), [1] + kernel_size, [1] + (stride if len(stride) else kernel_size), [0] + padding, ceil_mode, count_include_pad), -2)

- helper: torch_max_pool1d_with_indices
  args: (Tensor input, int[] kernel_size, int[] stride = [], int[] padding = [0], int[] dilation = [1], bool ceil_mode = False)
  output: Tensor(out), Tensor(indices)
  composite: |
    maxima, positions = max_pool2d_with_indices(unsqueeze(input, -2), [1] + kernel_size, [1] + (stride if len(stride) else kernel_size), [0] + padding, [1] + dilation, ceil_mode)
    out, indices = squeeze(maxima, -2), squeeze(positions, -2)

- helper: torch_max_pool1d
  args: (Tensor input, int[] kernel_size, int[] stride = [], int[] padding = [0], int[] dilation = [1], bool ceil_mode = False)
  composite: out = torch.max_pool1d_with_indices(input, kernel_size, stride, padding, dilation, ceil_mode)[0]

- helper: torch_max_pool3d
  args: (Tensor input, int[] kernel_size, int[] stride = [], int[] padding = [0], int[] dilation = [1], bool ceil_mode = False)
  composite: out = max_pool3d_with_indices(input, kernel_size, stride, padding, dilation, ceil_mode)[0]

- helper: F_max_pool1d_with_indices
  args: (Tensor input, int[] kernel_size, int[]? stride = None, int[] padding = [0], int[] dilation = [1], bool ceil_mode = False, bool return_indices = False)
  output: Tensor(out), Tensor(indices)
  composite: out, indices = torch.max_pool1d_with_indices(input, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode)

- helper: F_max_pool1d
  args: (Tensor input, int[] kernel_size, int[]? stride = None, int[] padding = [0], int[] dilation = [1], bool ceil_mode = False, bool return_indices = False)
  composite: out = shared.require_no_indices(F.max_pool1d_with_indices(input, kernel_size, stride, padding, dilation, ceil_mode)[0], return_indices)

- helper: torch_adaptive_avg_pool1d
  args: (Tensor input, int[] output_size)
  composite: out = squeeze(adaptive_avg_pool2d(unsqueeze(input, -2), [1] + output_size), -2)

- helper: F_adaptive_avg_pool3d
  args: (Tensor input, int[] output_size)
  composite: out = _adaptive_avg_pool3d(input, expand_to_rank(output_size, 3))

- helper: torch_adaptive_max_pool1d
  args: (Tensor input, int[] output_size)
  output: Tensor(out), Tensor(indices)
  composite: |
    maxima, positions = adaptive_max_pool2d(unsqueeze(input, -2), [1] + output_size)
    out, indices = squeeze(maxima, -2), squeeze(positions, -2)

- helper: F_adaptive_max_pool1d
  args: (Tensor input, int[] output_size, bool return_indices = False)
  composite: out = shared.require_no_indices(torch.adaptive_max_pool1d(input, output_size)[0], return_indices)

- helper: F_adaptive_max_pool1d_with_indices
  args: (Tensor input, int[] output_size, bool return_indices = False)
  output: Tensor(out), Tensor(indices)
  composite: out, indices = torch.adaptive_max_pool1d(input, output_size)

- helper: F_adaptive_max_pool2d_with_indices
  args: (Tensor input, int[] output_size, bool return_indices = False)
  output: Tensor(out), Tensor(indices)
  composite: out, indices = adaptive_max_pool2d(input, expand_to_rank(output_size, 2))

- helper: F_adaptive_max_pool3d_with_indices
  args: (Tensor input, int[] output_size, bool return_indices = False)
  output: Tensor(out), Tensor(indices)
  composite: out, indices = adaptive_max_pool3d(input, expand_to_rank(output_size, 3))

- helper: shared_compute_window_norms
  args: (Tensor mean_powers, float norm_type, int window_size)
  composite: out = (sign(mean_powers) * relu(abs(mean_powers)) * window_size) ** (1 / norm_type)

- helper: F_lp_pool1d
  args: (Tensor input, float norm_type, int kernel_size, int[]? stride = None, bool ceil_mode = False)
  composite: out = squeeze(F.lp_pool2d(unsqueeze(input, -2), norm_type, [1, kernel_size], [1] + ([kernel_size] if stride is None else stride), ceil_mode), -2)

- helper: F_lp_pool2d
  args: (Tensor input, float norm_type, int[] kernel_size, int[]? stride = None, bool ceil_mode = False)
  composite: |
    if abs(norm_type) == inf:
        out = max_pool2d(abs(input) * (1 if norm_type > 0 else -1), kernel_size, kernel_size if stride is None else stride, ceil_mode=ceil_mode) * (1 if norm_type > 0 else -1)
    else:
        mean_powers = avg_pool2d(input**norm_type, kernel_size, kernel_size if stride is None else stride, [0], ceil_mode)
        out = shared.compute_window_norms(mean_powers, norm_type, prod(expand_to_rank(kernel_size, 2)))

- helper: F_lp_pool3d
  args: (Tensor input, float norm_type, int[] kernel_size, int[]? stride = None, bool ceil_mode = False)
  composite: |
    if abs(norm_type) == inf:
        out = F.max_pool3d(abs(input) * (1 if norm_type > 0 else -1), kernel_size, stride, ceil_mode=ceil_mode) * (1 if norm_type > 0 else -1)
    else:
        mean_powers = avg_pool3d(input**norm_type, kernel_size, kernel_size if stride is None else stride, [0], ceil_mode)
        out = shared.compute_window_norms(mean_powers, norm_type, prod(expand_to_rank(kernel_size, 3)))

- helper: shared_get_unpooled_size
  args: (Tensor input, int rank, int[] kernel_size, int[]? stride, int[] padding, int[]? output_size)
  output: int[](out)
  composite: |
    if output_size is None:
        steps = expand_to_rank(kernel_size if stride is None else stride, rank)
        out = [(size - 1) * step + width - 2 * margin for size, step, width, margin in zip(input.shape[-rank:], steps, expand_to_rank(kernel_size, rank), expand_to_rank(padding, rank))]
    else:
        out = output_size[-rank:]

- helper: F_max_unpool1d
  args: (Tensor input, Tensor indices, int[] kernel_size, int[]? stride = None, int[] padding = [0], int[]? output_size = None)
  composite: out = max_unpool2d(input[..., None], indices[..., None], shared.get_unpooled_size(input, 1, kernel_size, stride, padding, output_size) + [1])[..., 0]

- helper: F_max_unpool2d
  args: (Tensor input, Tensor indices, int[] kernel_size, int[]? stride = None, int[] padding = [0], int[]? output_size = None)
  composite: out = max_unpool2d(input, indices, shared.get_unpooled_size(input, 2, kernel_size, stride, padding, output_size))

- helper: F_max_unpool3d
  args: (Tensor input, Tensor indices, int[] kernel_size, int[]? stride = None, int[] padding = [0], int[]? output_size = None)
  composite: out = max_unpool3d(input, indices, shared.get_unpooled_size(input, 3, kernel_size, stride, padding, output_size), [1, 1, 1], [0, 0, 0])

# `scales` is empty if the kernel should compute them from `size`.
- helper: shared_resize
  args: (Tensor input, int[] size, float[] scales, str mode, bool align_corners, bool antialias)
  composite: |
    rank = len(size)
    first = scales[0] if len(scales) > 0 else None
    second = scales[1] if len(scales) > 1 else None
    third = scales[2] if len(scales) > 2 else None
    if mode == "nearest":
        out = upsample_nearest1d(input, size, first) if rank == 1 else upsample_nearest2d(input, size, first, second) if rank == 2 else upsample_nearest3d(input, size, first, second, third)
    elif mode == "nearest-exact":
        out = _upsample_nearest_exact1d(input, size, first) if rank == 1 else _upsample_nearest_exact2d(input, size, first, second) if rank == 2 else _upsample_nearest_exact3d(input, size, first, second, third)
    elif mode == "area":
        out = torch.adaptive_avg_pool1d(input, size) if rank == 1 else adaptive_avg_pool2d(input, size) if rank == 2 else _adaptive_avg_pool3d(input, size)
    elif mode == "linear":
        out = upsample_linear1d(input, size, align_corners, first)
    elif mode == "bilinear":
        out = _upsample_bilinear2d_aa(input, size, align_corners, first, second) if antialias else upsample_bilinear2d(input, size, align_corners, first, second)
    elif mode == "bicubic":
        out = _upsample_bicubic2d_aa(input, size, align_corners, first, second) if antialias else upsample_bicubic2d(input, size, align_corners, first, second)
    elif mode == "trilinear":
        out = upsample_trilinear3d(input, size, align_corners, first, second, third)
    elif mode == "lanczos" and antialias:
        out = _upsample_lanczos2d_aa(input, size, align_corners, first, second)
    else:
        unsupported("pass mode 'nearest', 'nearest-exact', 'area', 'linear', 'bilinear', 'bicubic', 'trilinear', or 'lanczos' with antialias=True")

- helper: F_interpolate
  args: (Tensor input, int[]? size = None, float[]? scale_factor = None, str mode = "nearest", bool? align_corners = None, bool? recompute_scale_factor = None, bool antialias = False)
  composite: |
    if size is not None and scale_factor is None:
        out = shared.resize(input, expand_to_rank(size, input.ndim - 2), [], mode, align_corners == True, antialias)
    elif scale_factor is not None and size is None:
        scaled_size = [floor(length * scale) for length, scale in zip(input.shape[2:], scale_factor)]
        out = shared.resize(input, scaled_size, scale_factor[:0] if recompute_scale_factor == True else scale_factor, mode, align_corners == True, antialias)
    else:
        unsupported("pass exactly one of size and scale_factor")

- helper: F_interpolate
  args: (Tensor input, int[]? size = None, float? scale_factor = None, str mode = "nearest", bool? align_corners = None, bool? recompute_scale_factor = None, bool antialias = False)
  composite: |
    scales = None if scale_factor is None else [scale_factor] * (input.ndim - 2)
    out = F.interpolate(input, size, scales, mode, align_corners, recompute_scale_factor, antialias)

- helper: torch_grid_sampler
  args: (Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners)
  composite: out = grid_sampler_2d(input, grid, interpolation_mode, padding_mode, align_corners) if input.ndim == 4 else grid_sampler_3d(input, grid, interpolation_mode, padding_mode, align_corners)

- helper: F_grid_sample
  args: (Tensor input, Tensor grid, str mode = "bilinear", str padding_mode = "zeros", bool? align_corners = None)
  composite: |
    if mode not in ["bilinear", "nearest", "bicubic"]:
        unsupported("pass mode 'bilinear', 'nearest' or 'bicubic'")
    if padding_mode not in ["zeros", "border", "reflection"]:
        unsupported("pass padding_mode 'zeros', 'border' or 'reflection'")
    mode_code = 0 if mode == "bilinear" else 1 if mode == "nearest" else 2
    padding_code = 0 if padding_mode == "zeros" else 1 if padding_mode == "border" else 2
    out = torch.grid_sampler(input, grid, mode_code, padding_code, align_corners == True)

- helper: F_affine_grid
  args: (Tensor theta, int[] size, bool? align_corners = None)
  composite: out = affine_grid_generator(theta, size, align_corners == True)

- helper: shared_fill_output_size
  args: (Tensor input, int?[] output_size)
  output: int[](out)
  composite: out = [length if size is None else size for size, length in zip(output_size, input.shape[-len(output_size) :])]

- helper: F_adaptive_avg_pool2d
  args: (Tensor input, int?[] output_size)
  composite: out = adaptive_avg_pool2d(input, shared.fill_output_size(input, output_size))

- helper: F_adaptive_avg_pool3d
  args: (Tensor input, int?[] output_size)
  composite: out = _adaptive_avg_pool3d(input, shared.fill_output_size(input, output_size))

- helper: F_adaptive_max_pool2d
  args: (Tensor input, int?[] output_size, bool return_indices = False)
  composite: out = shared.require_no_indices(adaptive_max_pool2d(input, shared.fill_output_size(input, output_size))[0], return_indices)

- helper: F_upsample
  args: (Tensor input, int[]? size = None, float? scale_factor = None, str mode = "nearest", bool? align_corners = None)
  composite: out = F.interpolate(input, size, scale_factor, mode, align_corners)

- helper: F_upsample_nearest
  args: (Tensor input, int[]? size = None, float? scale_factor = None)
  composite: out = F.interpolate(input, size, scale_factor)

- helper: F_upsample_bilinear
  args: (Tensor input, int[]? size = None, float? scale_factor = None)
  composite: out = F.interpolate(input, size, scale_factor, "bilinear", True)

- helper: shared_pool_fractionally
  args: (Tensor input, int rank, int[] kernel_size, int[]? output_size, float[]? output_ratio, Tensor? random_samples)
  output: Tensor(out), Tensor(indices)
  composite: |
    if output_size is not None:
        size = expand_to_rank(output_size, rank)
    elif output_ratio is not None:
        size = [int(length * ratio) for length, ratio in zip(input.shape[-rank:], output_ratio)]
    else:
        unsupported("pass output_size or output_ratio")
    sample_shape = [1 if input.ndim == rank + 1 else input.shape[0], input.shape[-rank - 1], rank]
    samples = rand(sample_shape, dtype=input.dtype, device=input.device) if random_samples is None else detach(random_samples)
    if rank == 2:
        out, indices = fractional_max_pool2d(input, expand_to_rank(kernel_size, 2), size, samples)
    else:
        out, indices = fractional_max_pool3d(input, expand_to_rank(kernel_size, 3), size, samples)

- helper: F_fractional_max_pool2d_with_indices
  args: (Tensor input, int[] kernel_size, int[]? output_size = None, float[]? output_ratio = None, bool return_indices = False, Tensor? _random_samples = None)
  output: Tensor(out), Tensor(indices)
  composite: out, indices = shared.pool_fractionally(input, 2, kernel_size, output_size, output_ratio, _random_samples)

- helper: F_fractional_max_pool3d_with_indices
  args: (Tensor input, int[] kernel_size, int[]? output_size = None, float[]? output_ratio = None, bool return_indices = False, Tensor? _random_samples = None)
  output: Tensor(out), Tensor(indices)
  composite: out, indices = shared.pool_fractionally(input, 3, kernel_size, output_size, output_ratio, _random_samples)

- helper: F_fractional_max_pool2d
  args: (Tensor input, int[] kernel_size, int[]? output_size = None, float[]? output_ratio = None, bool return_indices = False, Tensor? _random_samples = None)
  composite: |
    # This test comes first, so that a call which selects the other overload draws only once.
    if return_indices:
        unsupported("pass a constant as return_indices")
    else:
        out = shared.pool_fractionally(input, 2, kernel_size, output_size, output_ratio, _random_samples)[0]

- helper: F_fractional_max_pool3d
  args: (Tensor input, int[] kernel_size, int[]? output_size = None, float[]? output_ratio = None, bool return_indices = False, Tensor? _random_samples = None)
  composite: |
    # This test comes first, so that a call which selects the other overload draws only once.
    if return_indices:
        unsupported("pass a constant as return_indices")
    else:
        out = shared.pool_fractionally(input, 3, kernel_size, output_size, output_ratio, _random_samples)[0]
