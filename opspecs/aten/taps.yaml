# Helpers for linear maps along one axis, where `dim` is negative. The filter taps are a table of
# source indices and a table of weights, with one row for each output element.

- helper: accumulate_along
  args: (Tensor values, int dim, int length, Tensor indices)
  output: Tensor(out)
  composite: |
    shape = values.shape[:dim] + [length] + values.shape[values.ndim + dim + 1 :]
    index = expand(reshape(indices, [values.shape[dim]] + [1] * (-1 - dim)), values.shape)
    out = scatter_add(zeros(shape, dtype=values.dtype, device=values.device), dim, index, values)

- helper: gather_taps
  args: (Tensor x, int dim, Tensor indices, Tensor weights)
  output: Tensor(out)
  composite: |
    rows = transpose(x, dim, -1)
    values = reshape(index_select(rows, -1, flatten_last_dims(indices, 2)), rows.shape[:-1] + indices.shape)
    out = transpose(sum(values * weights, [-1]), dim, -1)

- helper: scatter_taps
  args: (Tensor grad, int dim, int input_length, Tensor indices, Tensor weights)
  output: Tensor(out)
  composite: |
    tap_grads = flatten_last_dims(transpose(grad, dim, -1)[..., None] * weights, 2)
    out = transpose(accumulate_along(tap_grads, -1, input_length, flatten_last_dims(indices, 2)), dim, -1)

- helper: resize_axis
  args: (Tensor x, int dim, int output_length, bool align_corners, float? scale, str mode)
  output: Tensor(out)
  composite: |
    indices, weights = compute_resize_taps(x, x.shape[dim], output_length, align_corners, scale, mode)
    out = gather_taps(x, dim, indices, weights)

- helper: compute_resize_axis_grad
  args: (Tensor grad, int dim, int input_length, bool align_corners, float? scale, str mode)
  output: Tensor(out)
  composite: |
    indices, weights = compute_resize_taps(grad, input_length, grad.shape[dim], align_corners, scale, mode)
    out = scatter_taps(grad, dim, input_length, indices, weights)

- helper: compute_resize_taps
  args: (Tensor reference, int input_length, int output_length, bool align_corners, float? scale, str mode)
  output: Tensor(indices), Tensor(weights)
  composite: |
    # An axis whose size is unchanged is copied, even if its scale differs slightly from 1.
    explicit_scale = 0.0 if mode != "cubic" and get_scale_or_zero(scale) > 1 and input_length == output_length else get_scale_or_zero(scale)
    source_scale = compute_source_scale(input_length, output_length, align_corners, explicit_scale, reference.dtype, reference.device)
    output_indices = arange(output_length, dtype=reference.dtype, device=reference.device)[:, None]
    if mode == "linear" or mode == "cubic":
        coordinates = output_indices * source_scale if align_corners else (output_indices + 0.5) * source_scale - 0.5
        radius = 1 if mode == "linear" else 2
        taps = floor(coordinates) + arange(1 - radius, 1 + radius, device=reference.device)
        weights = 1 - abs(taps - coordinates) if mode == "linear" else compute_cubic_weights(abs(taps - coordinates), -0.75)
    else:
        # Downsampling widens the filter, so that it covers every source element.
        radius = 1 if mode == "linear-aa" else 2 if mode == "cubic-aa" else 3
        coordinates, filter_scale = (output_indices + 0.5) * source_scale, clamp_min(source_scale, 1)
        max_filter_scale = max(ceil(1 / explicit_scale) if explicit_scale > 0 else 0, input_length // max(output_length - 1, 1) + 1)
        taps = clamp_min(floor(coordinates - radius * filter_scale + 0.5), 0) + arange(2 * radius * max_filter_scale + 1, device=reference.device)
        distances = abs(taps - coordinates + 0.5) / filter_scale
        filter_values = 1 - distances if mode == "linear-aa" else compute_cubic_weights(distances, -0.5) if mode == "cubic-aa" else compute_lanczos_weights(distances)
        raw_weights = where((distances < radius) & (taps < input_length), filter_values, 0)
        weight_sum = sum(raw_weights, [1], True)
        weights = raw_weights / where(weight_sum == 0, 1, weight_sum)
    indices = clamp(taps.long(), 0, input_length - 1)

- helper: compute_cubic_weights
  args: (Tensor distances, float coefficient)
  output: Tensor(out)
  composite: |
    inner_weights = ((coefficient + 2) * distances - (coefficient + 3)) * distances * distances + 1
    out = where(distances <= 1, inner_weights, (((distances - 5) * distances + 8) * distances - 4) * coefficient)

- helper: compute_lanczos_weights
  args: (Tensor distances)
  output: Tensor(out)
  composite: |
    angles = distances * pi
    out = where(distances == 0, 1, 3 * sin(angles) * sin(angles / 3) / (angles * angles))

# Encodes an absent `scale` as 0.
- helper: get_scale_or_zero
  args: (float? scale)
  output: float(value)
  composite: value = 0.0 if scale is None else scale

# The distance between the source coordinates of adjacent outputs. The division is done in `dtype`,
# as in the kernels.
- helper: compute_source_scale
  args: (int input_length, int output_length, bool align_corners, float scale, ScalarType dtype, Device device)
  output: Tensor(out)
  composite: |
    span = (input_length - 1) * min(output_length - 1, 1) if align_corners else input_length
    interval_count = max(output_length - 1, 1) if align_corners else output_length
    is_scaled = all([not align_corners, scale > 0])
    out = full([], 1 / scale, dtype=dtype, device=device) if is_scaled else full([], span, dtype=dtype, device=device) / interval_count
