# Reflection and replication padding, and pixel and channel shuffles.

- helper: pad_axis
  args: (Tensor x, int[] padding, int dim, bool reflects)
  output: Tensor(out)
  composite: out = index_select(x, dim, compute_pad_source_indices(x, padding, dim, reflects))

- helper: compute_pad_axis_grad
  args: (Tensor grad, Tensor x, int[] padding, int dim, bool reflects)
  output: Tensor(out)
  composite: out = accumulate_along(widen(grad), dim, x.shape[dim], compute_pad_source_indices(x, padding, dim, reflects))

# The index into `x` of each padded element along dimension `dim`, which is negative.
- helper: compute_pad_source_indices
  args: (Tensor x, int[] padding, int dim, bool reflects)
  output: Tensor(out)
  composite: |
    last_index = x.shape[dim] - 1
    indices = arange(-padding[-2 * dim - 2], last_index + 1 + padding[-2 * dim - 1], device=x.device)
    out = last_index - abs(last_index - abs(indices)) if reflects else clamp(indices, 0, last_index)

- op: reflection_pad1d
  args: (Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.reflection_pad1d}
  backward: reflection_pad1d_grad

- backward_op: reflection_pad1d_grad
  complex: true
  invoke: aten.reflection_pad1d_backward(widen(out_grad), widen(x), padding)

- op: reflection_pad1d_backward
  args: (Tensor grad_output, Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.reflection_pad1d_backward}
  composite: out = compute_pad_axis_grad(grad_output, x, padding, -1, True).to(x.dtype)

- op: reflection_pad2d
  args: (Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.reflection_pad2d}
  backward: reflection_pad2d_grad

- backward_op: reflection_pad2d_grad
  complex: true
  invoke: aten.reflection_pad2d_backward(widen(out_grad), widen(x), padding)

- op: reflection_pad2d_backward
  args: (Tensor grad_output, Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.reflection_pad2d_backward}
  composite: |
    grad = compute_pad_axis_grad(grad_output, x, padding, -1, True)
    out = compute_pad_axis_grad(grad, x, padding, -2, True).to(x.dtype)

- op: reflection_pad3d
  args: (Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.reflection_pad3d}
  backward: reflection_pad3d_grad

- backward_op: reflection_pad3d_grad
  complex: true
  invoke: aten.reflection_pad3d_backward(widen(out_grad), widen(x), padding)

- op: reflection_pad3d_backward
  args: (Tensor grad_output, Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.reflection_pad3d_backward}
  composite: |
    grad = compute_pad_axis_grad(grad_output, x, padding, -1, True)
    grad = compute_pad_axis_grad(grad, x, padding, -2, True)
    out = compute_pad_axis_grad(grad, x, padding, -3, True).to(x.dtype)

- op: replication_pad1d
  args: (Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.replication_pad1d}
  composite: out = pad_axis(x, padding, -1, False)
  backward: replication_pad1d_grad

- backward_op: replication_pad1d_grad
  complex: true
  invoke: aten.replication_pad1d_backward(widen(out_grad), widen(x), padding)

- op: replication_pad1d_backward
  args: (Tensor grad_output, Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.replication_pad1d_backward}
  composite: out = compute_pad_axis_grad(grad_output, x, padding, -1, False).to(x.dtype)

- op: replication_pad2d
  args: (Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.replication_pad2d}
  backward: replication_pad2d_grad

- backward_op: replication_pad2d_grad
  complex: true
  invoke: aten.replication_pad2d_backward(widen(out_grad), widen(x), padding)

- op: replication_pad2d_backward
  args: (Tensor grad_output, Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.replication_pad2d_backward}
  composite: |
    grad = compute_pad_axis_grad(grad_output, x, padding, -1, False)
    out = compute_pad_axis_grad(grad, x, padding, -2, False).to(x.dtype)

- op: replication_pad3d
  args: (Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.replication_pad3d}
  backward: replication_pad3d_grad

- backward_op: replication_pad3d_grad
  complex: true
  invoke: aten.replication_pad3d_backward(widen(out_grad), widen(x), padding)

- op: replication_pad3d_backward
  args: (Tensor grad_output, Tensor x, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.replication_pad3d_backward}
  composite: |
    grad = compute_pad_axis_grad(grad_output, x, padding, -1, False)
    grad = compute_pad_axis_grad(grad, x, padding, -2, False)
    out = compute_pad_axis_grad(grad, x, padding, -3, False).to(x.dtype)

- op: pixel_shuffle
  args: (Tensor x, int upscale_factor)
  output: Tensor(out)
  kernel: {func: aten.pixel_shuffle}
  verify: {x: {shape: [2, 4, 3, 2]}, upscale_factor: {values: [2]}}
  composite: |
    factor = upscale_factor
    channels, height, width = x.shape[-3:]
    blocks = reshape(x, [prod(x.shape[:-3]) * channels // factor**2, factor, factor, height, width])
    shape = x.shape[:-3] + [channels // factor**2, height * factor, width * factor]
    out = reshape(contiguous(permute(blocks, [0, 3, 1, 4, 2])), shape)
  backward: pixel_shuffle_grad

- backward_op: pixel_shuffle_grad
  complex: true
  composite: x_grad = pixel_unshuffle(out_grad, upscale_factor)

- op: pixel_unshuffle
  args: (Tensor x, int downscale_factor)
  output: Tensor(out)
  kernel: {func: aten.pixel_unshuffle}
  verify: {x: {shape: [2, 1, 4, 6]}, downscale_factor: {values: [2]}}
  composite: |
    factor = downscale_factor
    channels, height, width = x.shape[-3:]
    blocks = reshape(x, [prod(x.shape[:-2]), height // factor, factor, width // factor, factor])
    shape = x.shape[:-3] + [channels * factor**2, height // factor, width // factor]
    out = reshape(contiguous(permute(blocks, [0, 2, 4, 1, 3])), shape)
  backward: pixel_unshuffle_grad

- backward_op: pixel_unshuffle_grad
  complex: true
  composite: x_grad = pixel_shuffle(out_grad, downscale_factor)

- op: channel_shuffle
  args: (Tensor x, int groups)
  output: Tensor(out)
  kernel: {func: aten.channel_shuffle}
  verify: {x: {shape: [2, 6, 2]}, groups: {values: [2, 3]}}
  composite: |
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups] + x.shape[2:])
    out = reshape(contiguous(transpose(grouped, 1, 2)), x.shape)
  backward: channel_shuffle_grad

- backward_op: channel_shuffle_grad
  complex: true
  composite: x_grad = channel_shuffle(out_grad, x.shape[1] // groups)

- helper: pad
  args: (Tensor input, int[] pad, str mode = "constant", Scalar value = 0)
  output: Tensor(out)
  composite: |
    if mode == "constant":
        out = constant_pad_nd(input, pad, value)
    elif mode == "reflect":
        out = reflection_pad1d(input, pad) if len(pad) == 2 else reflection_pad2d(input, pad) if len(pad) == 4 else reflection_pad3d(input, pad)
    elif mode == "replicate":
        out = replication_pad1d(input, pad) if len(pad) == 2 else replication_pad2d(input, pad) if len(pad) == 4 else replication_pad3d(input, pad)
    else:
        unsupported("pad supports only the modes 'constant', 'reflect' and 'replicate'")
