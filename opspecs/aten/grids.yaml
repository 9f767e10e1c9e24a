# Sampling on a grid. `interpolation_mode`: 0 linear, 1 nearest, 2 cubic. `padding_mode`: 0 zeros, 1 border, 2 reflection.

- op: grid_sampler_2d
  args: (Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners)
  output: Tensor(out)
  kernel: {func: aten.grid_sampler_2d}
  verify: {input: {shape: [2, 2, 3, 4]}, grid: {shape: [2, 3, 2, 2], range: [-1.2, 1.2]}, interpolation_mode: {values: [0, 2]}, padding_mode: {values: [0, 1, 2]}}
  backward: grid_sampler_2d_grad

- backward_op: grid_sampler_2d_grad
  invoke: |
    input_grad, grid_grad = grid_sampler_2d_backward(
        widen(out_grad), widen(input), widen(grid), interpolation_mode, padding_mode, align_corners, [needs(input), needs(grid)])

- op: grid_sampler_2d_backward
  args: (Tensor grad_output, Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners, bool[] output_mask)
  output: Tensor(grad_input), Tensor(grad_grid)
  kernel: {func: aten.grid_sampler_2d_backward}
  composite: |
    x_indices, x_weights, x_derivatives = compute_grid_taps(grid, 0, input, interpolation_mode, padding_mode, align_corners)
    y_indices, y_weights, y_derivatives = compute_grid_taps(grid, 1, input, interpolation_mode, padding_mode, align_corners)
    indices = combine_tap_indices(y_indices, x_indices, input.shape[-1])
    grad_input = scatter_grid_taps(grad_output, input, indices, combine_tap_weights(y_weights, x_weights))
    weight_grads = sum(gather_grid_taps(input, indices) * flatten_last_dims(widen(grad_output), 2)[..., None], [1])
    derivatives = [combine_tap_weights(y_weights, x_derivatives), combine_tap_weights(y_derivatives, x_weights)]
    grad_grid = reshape(stack([sum(weight_grads * derivative, [-1]) for derivative in derivatives], -1), grid.shape).to(grid.dtype)

- op: grid_sampler_3d
  args: (Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners)
  output: Tensor(out)
  kernel: {func: aten.grid_sampler_3d}
  verify: {input: {shape: [2, 2, 3, 2, 4]}, grid: {shape: [2, 1, 2, 2, 3], range: [-1.2, 1.2]}, interpolation_mode: {values: [0]}, padding_mode: {values: [0, 1, 2]}}
  composite: |
    x_indices, x_weights, _ = compute_grid_taps(grid, 0, input, interpolation_mode, padding_mode, align_corners)
    y_indices, y_weights, _ = compute_grid_taps(grid, 1, input, interpolation_mode, padding_mode, align_corners)
    z_indices, z_weights, _ = compute_grid_taps(grid, 2, input, interpolation_mode, padding_mode, align_corners)
    indices = combine_tap_indices(combine_tap_indices(z_indices, y_indices, input.shape[-2]), x_indices, input.shape[-1])
    weights = combine_tap_weights(combine_tap_weights(z_weights, y_weights), x_weights)
    samples = sum(gather_grid_taps(input, indices) * weights[:, None], [-1])
    out = reshape(samples, input.shape[:2] + grid.shape[1:-1]).to(input.dtype)
  backward: grid_sampler_3d_grad

- backward_op: grid_sampler_3d_grad
  invoke: |
    input_grad, grid_grad = grid_sampler_3d_backward(
        widen(out_grad), widen(input), widen(grid), interpolation_mode, padding_mode, align_corners, [needs(input), needs(grid)])

- op: grid_sampler_3d_backward
  args: (Tensor grad_output, Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners, bool[] output_mask)
  output: Tensor(grad_input), Tensor(grad_grid)
  kernel: {func: aten.grid_sampler_3d_backward}
  composite: |
    x_indices, x_weights, x_derivatives = compute_grid_taps(grid, 0, input, interpolation_mode, padding_mode, align_corners)
    y_indices, y_weights, y_derivatives = compute_grid_taps(grid, 1, input, interpolation_mode, padding_mode, align_corners)
    z_indices, z_weights, z_derivatives = compute_grid_taps(grid, 2, input, interpolation_mode, padding_mode, align_corners)
    indices = combine_tap_indices(combine_tap_indices(z_indices, y_indices, input.shape[-2]), x_indices, input.shape[-1])
    zy_weights = combine_tap_weights(z_weights, y_weights)
    grad_input = scatter_grid_taps(grad_output, input, indices, combine_tap_weights(zy_weights, x_weights))
    weight_grads = sum(gather_grid_taps(input, indices) * flatten_last_dims(widen(grad_output), 3)[..., None], [1])
    derivatives = [
        combine_tap_weights(zy_weights, x_derivatives),
        combine_tap_weights(combine_tap_weights(z_weights, y_derivatives), x_weights),
        combine_tap_weights(combine_tap_weights(z_derivatives, y_weights), x_weights)]
    grad_grid = reshape(stack([sum(weight_grads * derivative, [-1]) for derivative in derivatives], -1), grid.shape).to(grid.dtype)

- op: _grid_sampler_2d_cpu_fallback
  args: (Tensor input, Tensor grid, int interpolation_mode, int padding_mode, bool align_corners)
  output: Tensor(out)
  kernel: {func: aten._grid_sampler_2d_cpu_fallback}
  verify: {input: {shape: [2, 2, 3, 4], dtype: float32}, grid: {shape: [2, 1, 2, 2], dtype: float32, range: [-1, 1]}, interpolation_mode: {values: [0]}, padding_mode: {values: [0, 1]}}
  composite: out = grid_sampler_2d(input, grid, interpolation_mode, padding_mode, align_corners)

- op: cudnn_grid_sampler
  args: (Tensor x, Tensor grid)
  output: Tensor(out)
  kernel: {func: aten.cudnn_grid_sampler}
  traits: cuda_only
  composite: out = grid_sampler_2d(x, grid, 0, 0, True)

- op: affine_grid_generator
  args: (Tensor theta, int[] size, bool align_corners)
  output: Tensor(out)
  kernel: {func: aten.affine_grid_generator}
  verify: {theta: {shape: [2, 2, 3]}, size: {values: [[2, 1, 3, 4]]}}
  composite: |
    spatial_shape = size[2:]
    axes = [expand(make_grid_axis(theta, spatial_shape, d, align_corners), spatial_shape) for d in range(-1, -len(spatial_shape) - 1, -1)]
    homogeneous_grid = stack(axes + [ones(spatial_shape, dtype=theta.dtype, device=theta.device)], -1)
    points = reshape(homogeneous_grid, [prod(spatial_shape), len(spatial_shape) + 1]) @ theta.mT
    out = reshape(points, [theta.shape[0]] + spatial_shape + [len(spatial_shape)])

- op: cudnn_affine_grid_generator
  args: (Tensor theta, int N, int C, int H, int W)
  output: Tensor(out)
  kernel: {func: aten.cudnn_affine_grid_generator}
  traits: cuda_only
  composite: out = affine_grid_generator(theta, [N, C, H, W], True)

# Evenly spaced coordinates in [-1, 1] along dimension `dim`, which is negative.
- helper: make_grid_axis
  args: (Tensor reference, int[] spatial_shape, int dim, bool align_corners)
  output: Tensor(out)
  composite: |
    count = spatial_shape[dim]
    offsets = 2 * arange(count, dtype=widen(reference.dtype), device=reference.device) - (count - 1)
    out = reshape(offsets / (max(count - 1, 1) if align_corners else count), [count] + [1] * (-1 - dim)).to(reference.dtype)

# Each result has the shape [batch, points, taps]. `derivatives` is the derivative of `weights` with
# respect to `grid`.
- helper: compute_grid_taps
  args: (Tensor grid, int axis, Tensor input, int mode, int padding_mode, bool align_corners)
  output: Tensor(indices), Tensor(weights), Tensor(derivatives)
  composite: |
    size = input.shape[-1 - axis]
    normalized = reshape(widen(grid[..., axis]), [grid.shape[0], prod(grid.shape[1:-1]), 1])
    extent = size - 1 if align_corners else size
    coordinates = (normalized + 1) * extent / 2 if align_corners else ((normalized + 1) * extent - 1) / 2
    if mode == 2:
        neighbors = floor(detach(coordinates)) + arange(-1, 3, device=grid.device)
        taps = apply_grid_padding(neighbors, size, padding_mode, align_corners)[0]
        # The sign of each tap's distance is a constant, so that higher orders are also correct at
        # pixel centers.
        signs = where(arange(4, device=grid.device) < 2, 1, -1)
        distances = (coordinates - neighbors) * signs
        tap_weights = compute_cubic_weights(distances, -0.75)
        tap_derivatives = where(distances <= 1, (3.75 * distances - 4.5) * distances, (7.5 - 2.25 * distances) * distances - 6) * signs
    else:
        padded, padding_derivative = apply_grid_padding(coordinates, size, padding_mode, align_corners)
        if mode == 1:
            taps = round(detach(padded))
            tap_weights, tap_derivatives = ones_like(taps), zeros_like(taps)
        else:
            taps = floor(detach(padded)) + arange(2, device=grid.device)
            signs = 2 * arange(2, device=grid.device) - 1
            tap_weights, tap_derivatives = 1 + (padded - taps) * signs, padding_derivative * signs
    is_inside = (taps >= 0) & (taps < size)
    indices = where(is_inside, taps, 0).long()
    weights, derivatives = where(is_inside, tap_weights, 0), where(is_inside, tap_derivatives * extent / 2, 0)

# Applies `padding_mode` to each coordinate. Also returns the derivative of that map: 1, -1 or 0.
- helper: apply_grid_padding
  args: (Tensor x, int size, int padding_mode, bool align_corners)
  output: Tensor(out), Tensor(padding_derivative)
  composite: |
    out, padding_derivative = x, ones_like(x)
    span = size - 1 if align_corners else size
    if padding_mode == 2 and span > 0:
        lower_bound = 0.0 if align_corners else -0.5
        reflection_count = floor(abs(detach(x) - lower_bound) / span)
        is_even = reflection_count % 2 == 0
        offset_sign = where(x < lower_bound, -padding_derivative, padding_derivative)
        remainder_distance = (x - lower_bound) * offset_sign - reflection_count * span
        out, padding_derivative = where(is_even, remainder_distance, span - remainder_distance) + lower_bound, where(is_even, offset_sign, -offset_sign)
    if padding_mode != 0:
        is_interior = (out > 0) & (out < size - 1)
        out, padding_derivative = where(is_interior, out, clamp(detach(out), 0, size - 1)), where(is_interior, padding_derivative, 0)

- helper: combine_tap_indices
  args: (Tensor outer, Tensor inner, int inner_size)
  output: Tensor(out)
  composite: out = flatten_last_dims(outer[..., None] * inner_size + inner[..., None, :], 2)

- helper: combine_tap_weights
  args: (Tensor outer, Tensor inner)
  output: Tensor(out)
  composite: out = flatten_last_dims(outer[..., None] * inner[..., None, :], 2)

- helper: gather_grid_taps
  args: (Tensor input, Tensor indices)
  output: Tensor(out)
  composite: |
    index = expand(indices[:, None], input.shape[:2] + indices.shape[1:])
    out = reshape(gather(flatten_last_dims(widen(input), input.ndim - 2), 2, flatten_last_dims(index, 2)), index.shape)

- helper: scatter_grid_taps
  args: (Tensor grad, Tensor input, Tensor indices, Tensor weights)
  output: Tensor(out)
  composite: |
    tap_grads = flatten_last_dims(widen(grad), input.ndim - 2)[..., None] * weights[:, None]
    accumulator = zeros(input.shape[:2] + [prod(input.shape[2:])], dtype=tap_grads.dtype, device=grad.device)
    sums = scatter_add(accumulator, 2, flatten_last_dims(expand(indices[:, None], tap_grads.shape), 2), flatten_last_dims(tap_grads, 2))
    out = reshape(sums, input.shape).to(input.dtype)
