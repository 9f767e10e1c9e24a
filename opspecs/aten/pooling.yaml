# Pooling. The backward kernels accumulate in the dtype of their inputs, so the rules widen them.

- op: max_pool2d_with_indices
  args: (Tensor x, int[] kernel_size, int[] stride = [], int[] padding = [0, 0], int[] dilation = [1, 1], bool ceil_mode = False)
  output: Tensor(out), Tensor(indices)
  kernel: {func: aten.max_pool2d_with_indices}
  non_differentiable: indices
  backward: max_pool2d_with_indices_grad

- backward_op: max_pool2d_with_indices_grad
  invoke: |
    grad, kernel_input = widen_if_windows_overlap(out_grad, x, kernel_size, stride)
    x_grad = max_pool2d_with_indices_backward(grad, kernel_input, kernel_size, stride, padding, dilation, ceil_mode, indices)

- op: max_pool2d_with_indices_backward
  args: (Tensor grad_output, Tensor x, int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode, Tensor indices)
  output: Tensor(out)
  kernel: {func: aten.max_pool2d_with_indices_backward}
  non_differentiable: indices
  composite: out = scatter_to_argmax(grad_output, x, indices, 2)

- op: avg_pool2d
  args: (Tensor x, int[] kernel_size, int[] stride = [], int[] padding = [0, 0], bool ceil_mode = False, bool count_include_pad = True, int? divisor_override = None)
  output: Tensor(out)
  kernel: {func: aten.avg_pool2d}
  backward: avg_pool2d_grad

- backward_op: avg_pool2d_grad
  invoke: |
    grad, kernel_input = widen_if_windows_overlap(out_grad, x, kernel_size, stride)
    x_grad = avg_pool2d_backward(grad, kernel_input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)

- op: avg_pool2d_backward
  args: (Tensor grad_output, Tensor x, int[] kernel_size, int[] stride, int[] padding, bool ceil_mode, bool count_include_pad, int? divisor_override)
  output: Tensor(out)
  kernel: {func: aten.avg_pool2d_backward}
  composite: out = compute_avg_pool_grad(grad_output, x, kernel_size, stride, padding, count_include_pad, divisor_override, 2)

- op: _adaptive_avg_pool2d
  args: (Tensor x, int[] output_size)
  output: Tensor(out)
  kernel: {func: aten._adaptive_avg_pool2d}
  backward: _adaptive_avg_pool2d_grad

- backward_op: _adaptive_avg_pool2d_grad
  invoke: aten._adaptive_avg_pool2d_backward(widen(out_grad), widen(x))

- op: _adaptive_avg_pool2d_backward
  args: (Tensor grad_output, Tensor x)
  output: Tensor(out)
  kernel: {func: aten._adaptive_avg_pool2d_backward}
  composite: out = compute_adaptive_avg_pool_grad(compute_adaptive_avg_pool_grad(widen(grad_output), x, -1), x, -2).to(x.dtype)

- op: max_pool3d_with_indices
  args: (Tensor x, int[] kernel_size, int[] stride = [], int[] padding = [0, 0, 0], int[] dilation = [1, 1, 1], bool ceil_mode = False)
  output: Tensor(out), Tensor(indices)
  kernel: {func: aten.max_pool3d_with_indices}
  non_differentiable: indices
  backward: max_pool3d_with_indices_grad

- backward_op: max_pool3d_with_indices_grad
  invoke: |
    grad, kernel_input = widen_if_windows_overlap(out_grad, x, kernel_size, stride)
    x_grad = max_pool3d_with_indices_backward(grad, kernel_input, kernel_size, stride, padding, dilation, ceil_mode, indices)

- op: max_pool3d_with_indices_backward
  args: (Tensor grad_output, Tensor x, int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode, Tensor indices)
  output: Tensor(out)
  kernel: {func: aten.max_pool3d_with_indices_backward}
  non_differentiable: indices
  composite: out = scatter_to_argmax(grad_output, x, indices, 3)

- op: adaptive_max_pool2d
  args: (Tensor x, int[] output_size)
  output: Tensor(out), Tensor(indices)
  kernel: {func: aten.adaptive_max_pool2d}
  non_differentiable: indices
  composite: |
    rows, columns = compute_adaptive_windows(x, -2, output_size[0])[0], compute_adaptive_windows(x, -1, output_size[1])[0]
    out, indices = compute_window_maxima(x, combine_windows(rows, columns, x.shape[-1]), output_size)
  backward: adaptive_max_pool2d_grad

- backward_op: adaptive_max_pool2d_grad
  invoke: aten.adaptive_max_pool2d_backward(widen(out_grad), widen(x), indices)

- op: adaptive_max_pool2d_backward
  args: (Tensor grad_output, Tensor x, Tensor indices)
  output: Tensor(out)
  kernel: {func: aten.adaptive_max_pool2d_backward}
  non_differentiable: indices
  composite: out = scatter_to_argmax(grad_output, x, indices, 2)

- op: adaptive_max_pool3d
  args: (Tensor x, int[] output_size)
  output: Tensor(out), Tensor(indices)
  kernel: {func: aten.adaptive_max_pool3d}
  non_differentiable: indices
  composite: |
    planes, rows = compute_adaptive_windows(x, -3, output_size[0])[0], compute_adaptive_windows(x, -2, output_size[1])[0]
    depth_height_windows, columns = combine_windows(planes, rows, x.shape[-2]), compute_adaptive_windows(x, -1, output_size[2])[0]
    out, indices = compute_window_maxima(x, combine_windows(depth_height_windows, columns, x.shape[-1]), output_size)
  backward: adaptive_max_pool3d_grad

- backward_op: adaptive_max_pool3d_grad
  invoke: aten.adaptive_max_pool3d_backward(widen(out_grad), widen(x), indices)

- op: adaptive_max_pool3d_backward
  args: (Tensor grad_output, Tensor x, Tensor indices)
  output: Tensor(out)
  kernel: {func: aten.adaptive_max_pool3d_backward}
  non_differentiable: indices
  composite: out = scatter_to_argmax(grad_output, x, indices, 3)

- op: fractional_max_pool2d
  args: (Tensor x, int[] kernel_size, int[] output_size, Tensor random_samples)
  output: Tensor(out), Tensor(indices)
  kernel: {func: aten.fractional_max_pool2d}
  non_differentiable: random_samples, indices
  composite: |
    samples = random_samples[: x.shape[0]] if x.ndim == 4 else random_samples[0]
    rows = compute_fractional_windows(samples[..., 1], x.shape[-2], kernel_size[0], output_size[0])
    columns = compute_fractional_windows(samples[..., 0], x.shape[-1], kernel_size[1], output_size[1])
    out, indices = compute_window_maxima(x, combine_windows(rows, columns, x.shape[-1]), output_size)
  backward: fractional_max_pool2d_grad

- backward_op: fractional_max_pool2d_grad
  invoke: aten.fractional_max_pool2d_backward(widen(out_grad), widen(x), kernel_size, output_size, indices)

- op: fractional_max_pool2d_backward
  args: (Tensor grad_output, Tensor x, int[] kernel_size, int[] output_size, Tensor indices)
  output: Tensor(out)
  kernel: {func: aten.fractional_max_pool2d_backward}
  non_differentiable: indices
  composite: out = scatter_to_argmax(grad_output, x, indices, 2)

- op: fractional_max_pool3d
  args: (Tensor x, int[] kernel_size, int[] output_size, Tensor random_samples)
  output: Tensor(out), Tensor(indices)
  kernel: {func: aten.fractional_max_pool3d}
  non_differentiable: random_samples, indices
  composite: |
    samples = random_samples[: x.shape[0]] if x.ndim == 5 else random_samples[0]
    planes = compute_fractional_windows(samples[..., 0], x.shape[-3], kernel_size[0], output_size[0])
    rows = compute_fractional_windows(samples[..., 1], x.shape[-2], kernel_size[1], output_size[1])
    columns = compute_fractional_windows(samples[..., 2], x.shape[-1], kernel_size[2], output_size[2])
    depth_height_windows = combine_windows(planes, rows, x.shape[-2])
    out, indices = compute_window_maxima(x, combine_windows(depth_height_windows, columns, x.shape[-1]), output_size)
  backward: fractional_max_pool3d_grad

- backward_op: fractional_max_pool3d_grad
  invoke: aten.fractional_max_pool3d_backward(widen(out_grad), widen(x), kernel_size, output_size, indices)

- op: fractional_max_pool3d_backward
  args: (Tensor grad_output, Tensor x, int[] kernel_size, int[] output_size, Tensor indices)
  output: Tensor(out)
  kernel: {func: aten.fractional_max_pool3d_backward}
  non_differentiable: indices
  composite: out = scatter_to_argmax(grad_output, x, indices, 3)

- op: max_unpool2d
  args: (Tensor x, Tensor indices, int[] output_size)
  output: Tensor(out)
  kernel: {func: aten.max_unpool2d}
  verify: {x: {shape: [1, 2, 2]}, indices: {shape: [1, 2, 2], dtype: int64}, output_size: {values: [[3, 3]]}}
  non_differentiable: indices
  composite: out = apply_max_unpool(x, indices, output_size)
  backward: max_unpool2d_grad

- backward_op: max_unpool2d_grad
  composite: x_grad = gather(flatten_last_dims(out_grad, 2), -1, flatten_last_dims(indices, 2)).reshape(x.shape)

- op: max_unpool3d
  args: (Tensor x, Tensor indices, int[] output_size, int[] stride, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.max_unpool3d}
  verify: {x: {shape: [1, 1, 2, 2]}, indices: {shape: [1, 1, 2, 2], dtype: int64}, output_size: {values: [[1, 3, 3]]}, stride: {values: [[1, 1, 1]]}, padding: {values: [[0, 0, 0]]}}
  non_differentiable: indices
  composite: out = apply_max_unpool(x, indices, output_size)
  backward: max_unpool3d_grad

- backward_op: max_unpool3d_grad
  composite: x_grad = gather(flatten_last_dims(out_grad, 3), -1, flatten_last_dims(indices, 3)).reshape(x.shape)

- op: avg_pool3d
  args: (Tensor x, int[] kernel_size, int[] stride = [], int[] padding = [0, 0, 0], bool ceil_mode = False, bool count_include_pad = True, int? divisor_override = None)
  output: Tensor(out)
  kernel: {func: aten.avg_pool3d}
  backward: avg_pool3d_grad

- backward_op: avg_pool3d_grad
  invoke: |
    grad, kernel_input = widen_if_windows_overlap(out_grad, x, kernel_size, stride)
    x_grad = avg_pool3d_backward(grad, kernel_input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)

- op: avg_pool3d_backward
  args: (Tensor grad_output, Tensor x, int[] kernel_size, int[] stride, int[] padding, bool ceil_mode, bool count_include_pad, int? divisor_override)
  output: Tensor(out)
  kernel: {func: aten.avg_pool3d_backward}
  composite: out = compute_avg_pool_grad(grad_output, x, kernel_size, stride, padding, count_include_pad, divisor_override, 3)

- op: _adaptive_avg_pool3d
  args: (Tensor x, int[] output_size)
  output: Tensor(out)
  kernel: {func: aten._adaptive_avg_pool3d}
  backward: _adaptive_avg_pool3d_grad

- backward_op: _adaptive_avg_pool3d_grad
  invoke: aten._adaptive_avg_pool3d_backward(widen(out_grad), widen(x))

- op: _adaptive_avg_pool3d_backward
  args: (Tensor grad_output, Tensor x)
  output: Tensor(out)
  kernel: {func: aten._adaptive_avg_pool3d_backward}
  composite: out = compute_adaptive_avg_pool_grad(compute_adaptive_avg_pool_grad(compute_adaptive_avg_pool_grad(widen(grad_output), x, -1), x, -2), x, -3).to(x.dtype)

# Flattens the last `rank` dimensions, which is the layout that pooling indices refer to.
- helper: flatten_last_dims
  args: (Tensor x, int rank)
  output: Tensor(out)
  composite: out = reshape(x, x.shape[:-rank] + [prod(x.shape[-rank:])])

- helper: scatter_to_argmax
  args: (Tensor grad, Tensor x, Tensor indices, int rank)
  output: Tensor(out)
  composite: |
    accumulator = zeros(x.shape[:-rank] + [prod(x.shape[-rank:])], dtype=widen(grad.dtype), device=grad.device)
    sums = scatter_add(accumulator, -1, flatten_last_dims(indices, rank), flatten_last_dims(widen(grad), rank))
    out = reshape(sums, x.shape).to(grad.dtype)

- helper: apply_max_unpool
  args: (Tensor x, Tensor indices, int[] size)
  output: Tensor(out)
  composite: |
    rank = len(size)
    accumulator = zeros(x.shape[:-rank] + [prod(size)], dtype=x.dtype, device=x.device)
    out = reshape(scatter(accumulator, -1, flatten_last_dims(indices, rank), flatten_last_dims(x, rank)), x.shape[:-rank] + size)

# Returns a table of indices with one row for each output element. A shorter window repeats its last
# index.
- helper: compute_adaptive_windows
  args: (Tensor x, int dim, int output_length)
  output: Tensor(indices), Tensor(is_inside)
  composite: |
    size = x.shape[dim]
    edges = arange(output_length, device=x.device)[:, None] * size
    starts, ends = edges // output_length, (edges + (size + output_length - 1)) // output_length
    unclamped = starts + arange(size // max(output_length, 1) + 2, device=x.device)
    indices, is_inside = minimum(unclamped, ends - 1), unclamped < ends

- helper: compute_fractional_windows
  args: (Tensor samples, int size, int width, int output_length)
  output: Tensor(out)
  composite: |
    output_indices, sample = arange(output_length, device=samples.device), samples[..., None]
    interval = full([], size - width, dtype=samples.dtype, device=samples.device) / max(output_length - 1, 1)
    starts = where(output_indices == output_length - 1, size - width, ((output_indices + sample) * interval).long() - (sample * interval).long())
    out = starts[..., None] + arange(width, device=samples.device)

- helper: combine_windows
  args: (Tensor outer, Tensor inner, int inner_size)
  output: Tensor(out)
  composite: |
    pairs = outer[..., :, None, :, None] * inner_size + inner[..., None, :, None, :]
    out = reshape(pairs, pairs.shape[:-4] + [prod(pairs.shape[-4:-2]), prod(pairs.shape[-2:])])

- helper: compute_window_maxima
  args: (Tensor x, Tensor windows, int[] size)
  output: Tensor(out), Tensor(indices)
  composite: |
    batch_shape = x.shape[: -len(size)]
    window_indices = expand(windows, batch_shape + windows.shape[-2:])
    values = gather(flatten_last_dims(x, len(size)), -1, flatten_last_dims(window_indices, 2))
    maxima, argmax_indices = max(reshape(values, window_indices.shape), -1, True)
    out, indices = reshape(maxima, batch_shape + size), reshape(gather(window_indices, -1, argmax_indices), batch_shape + size)

- helper: compute_adaptive_avg_pool_grad
  args: (Tensor grad, Tensor x, int dim)
  output: Tensor(out)
  composite: |
    indices, is_inside = compute_adaptive_windows(x, dim, grad.shape[dim])
    weights = is_inside.to(grad.dtype)
    out = scatter_taps(grad, dim, x.shape[dim], indices, weights / sum(weights, [1], True))

- helper: compute_avg_pool_grad
  args: (Tensor grad, Tensor x, int[] kernel_size, int[] stride, int[] padding, bool count_include_pad, int? divisor, int rank)
  output: Tensor(out)
  composite: |
    window_shape, paddings = expand_to_rank(kernel_size, rank), expand_to_rank(padding, rank)
    strides = expand_to_rank(stride, rank) if stride else window_shape
    if divisor is None:
        lengths = [compute_window_lengths(grad, x, d, window_shape[d], strides[d], paddings[d], count_include_pad) for d in range(-rank, 0)]
        scaled_grad = widen(grad) / (lengths[0] * lengths[1] * lengths[2] if rank == 3 else lengths[0] * lengths[1])
    else:
        scaled_grad = widen(grad) / divisor
    planes = reshape(scaled_grad, [prod(x.shape[:-rank]), 1] + grad.shape[-rank:])
    window = ones([1, 1] + window_shape, dtype=scaled_grad.dtype, device=grad.device)
    sums = convolution(planes, window, None, strides, [0] * rank, [1] * rank, True, [0] * rank, 1)
    pad_sizes = [n for d in range(-1, -rank - 1, -1) for n in [-paddings[d], x.shape[d] + paddings[d] - sums.shape[d]]]
    out = reshape(constant_pad_nd(sums, pad_sizes), x.shape).to(x.dtype)

# The number of elements that each window averages along dimension `dim`, which is negative.
- helper: compute_window_lengths
  args: (Tensor grad, Tensor x, int dim, int width, int stride, int pad, bool count_include_pad)
  output: Tensor(out)
  composite: |
    counted_padding = pad if count_include_pad else 0
    starts = arange(grad.shape[dim], device=grad.device) * stride - pad
    lengths = clamp_max(starts + width, x.shape[dim] + counted_padding) - clamp_min(starts, -counted_padding)
    out = reshape(lengths, [grad.shape[dim]] + [1] * (-1 - dim))

# Widens `grad` and `x` only if the windows overlap by more than half. Otherwise each element
# accumulates too few terms to lose precision.
- helper: widen_if_windows_overlap
  args: (Tensor grad, Tensor x, int[] kernel_size, int[] stride)
  output: Tensor(kernel_grad), Tensor(kernel_input)
  composite: |
    has_large_overlap = len(stride) > 0 and max(kernel_size) > 2 * min(stride)
    kernel_grad, kernel_input = widen(grad) if has_large_overlap else grad, widen(x) if has_large_overlap else x

- helper: max_pool2d
  args: (Tensor input, int[] kernel_size, int[] stride = [], int[] padding = [0], int[] dilation = [1], bool ceil_mode = False)
  output: Tensor(out)
  composite: out = max_pool2d_with_indices(input, kernel_size, stride, padding, dilation, ceil_mode)[0]

- helper: adaptive_avg_pool2d
  args: (Tensor input, int[] output_size)
  output: Tensor(out)
  composite: out = _adaptive_avg_pool2d(input, expand_to_rank(output_size, 2))
