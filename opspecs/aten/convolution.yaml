# Convolution.

- op: convolution
  args: (Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups)
  output: Tensor(out)
  kernel: {func: aten.convolution}
  backward: convolution_grad

- backward_op: convolution_grad
  invoke: |
    output_mask = [needs(input), needs(weight), needs(bias)]
    input_grad, weight_grad, bias_grad = convolution_backward(
        widen_on_cpu(out_grad), widen_on_cpu(input), widen_on_cpu(weight), None if bias is None else bias.shape,
        stride, padding, dilation, transposed, output_padding, groups, output_mask)

# Unless oneDNN supports the dtype on this CPU, the kernel sums the weight gradient over the batch in that dtype.
- helper: widen_on_cpu
  args: (Tensor x)
  output: Tensor(out)
  composite: out = widen(x) if x.device == cpu else x

- op: convolution_backward
  args: (Tensor grad_output, Tensor input, Tensor weight, int[]? bias_sizes, int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, bool[] output_mask)
  output: Tensor(grad_input), Tensor(grad_weight), Tensor(grad_bias)
  kernel: {func: aten.convolution_backward}
  composite: |
    rank = input.ndim - 2
    strides, paddings, dilations = expand_to_rank(stride, rank), expand_to_rank(padding, rank), expand_to_rank(dilation, rank)
    if input.numel() == 0 or grad_output.numel() == 0:
        grad_input, grad_weight = zeros_like(input), zeros_like(weight)
    elif transposed:
        uncropped = convolution(grad_output, weight, None, strides, paddings, dilations, False, [0] * rank, groups)
        grad_input = crop_to(uncropped, input.shape)
        grad_weight = compute_filter_grad(grad_output, input, weight.shape, strides, paddings, dilations, groups)
    else:
        # The number of trailing input elements that no window reads, for each spatial dimension.
        unread_sizes = [
            input.shape[2 + d] + 2 * paddings[d] - 1
            - (grad_output.shape[2 + d] - 1) * strides[d] - (weight.shape[2 + d] - 1) * dilations[d]
            for d in range(rank)]
        grad_input = convolution(grad_output, weight, None, strides, paddings, dilations, True, unread_sizes, groups)
        grad_weight = compute_filter_grad(input, grad_output, weight.shape, strides, paddings, dilations, groups)
    grad_bias = sum(grad_output, [0] + range(2, input.ndim))

# Correlates `image` with the output gradient `grad`, with the batch and channel dimensions swapped.
- helper: compute_filter_grad
  args: (Tensor image, Tensor grad, int[] shape, int[] stride, int[] padding, int[] dilation, int groups)
  output: Tensor(out)
  composite: |
    batch_size, channels, spatial_shape = image.shape[0], shape[1], image.shape[2:]
    grouped = transpose(reshape(image, [batch_size, groups, channels] + spatial_shape), 0, 2)
    swapped = reshape(grouped, [channels, groups * batch_size] + spatial_shape)
    correlation = convolution(swapped, transpose(grad, 0, 1), None, dilation, padding, stride, False, [0] * len(spatial_shape), groups)
    out = crop_to(transpose(correlation, 0, 1), shape)

- helper: crop_to
  args: (Tensor x, int[] shape)
  output: Tensor(out)
  composite: |
    cropped_1d = x[..., : shape[-1]]
    cropped_2d = cropped_1d[..., : shape[-2], :] if x.ndim > 3 else cropped_1d
    out = cropped_2d[:, :, : shape[2]] if x.ndim > 4 else cropped_2d

# Repeats a single value `rank` times.
- helper: expand_to_rank
  args: (int[] values, int rank)
  output: int[](out)
  composite: out = values * rank if len(values) == 1 else values

# Backend-specific entry points. Each decomposes into `convolution` and uses its gradient.
- op: _convolution
  args: (Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, bool benchmark, bool deterministic, bool cudnn_enabled, bool allow_tf32)
  output: Tensor(out)
  kernel: {func: aten._convolution}
  verify: {input: {shape: [2, 2, 5]}, weight: {shape: [2, 2, 3]}, bias: {shape: [2]}, stride: {values: [[2]]}, padding: {values: [[1]]}, dilation: {values: [[1]]}, output_padding: {values: [[0]]}, groups: {values: [1]}}
  composite: out = convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)

- op: conv_tbc
  args: (Tensor x, Tensor weight, Tensor bias, int pad = 0)
  output: Tensor(out)
  kernel: {func: aten.conv_tbc}
  verify: {x: {shape: [5, 2, 3]}, weight: {shape: [2, 3, 4]}, bias: {shape: [4]}}
  composite: |
    result = convolution(permute(x, [1, 2, 0]), permute(weight, [2, 1, 0]), bias, [1], [pad], [1], False, [0], 1)
    out = contiguous(permute(result, [2, 0, 1]))

- op: _slow_conv2d_forward
  args: (Tensor x, Tensor weight, int[] kernel_size, Tensor? bias, int[] stride, int[] padding)
  output: Tensor(out)
  kernel: {func: aten._slow_conv2d_forward}
  verify: {x: {shape: [2, 2, 3, 3]}, weight: {shape: [2, 2, 2, 2]}, bias: {shape: [2]}, kernel_size: {values: [[2, 2]]}, stride: {values: [[2, 2]]}, padding: {values: [[1, 1]]}}
  composite: out = convolution(x, weight, bias, stride, padding, [1], False, [0], x.shape[1] // weight.shape[1])

- op: slow_conv3d_forward
  args: (Tensor x, Tensor weight, int[] kernel_size, Tensor? bias, int[] stride, int[] padding)
  output: Tensor(out)
  kernel: {func: aten.slow_conv3d_forward}
  verify: {x: {shape: [2, 2, 3, 3, 3]}, weight: {shape: [2, 2, 2, 2, 2]}, bias: {shape: [2]}, kernel_size: {values: [[2, 2, 2]]}, stride: {values: [[2, 2, 2]]}, padding: {values: [[1, 1, 1]]}}
  composite: out = convolution(x, weight, bias, stride, padding, [1], False, [0], x.shape[1] // weight.shape[1])

- op: slow_conv_dilated2d
  args: (Tensor x, Tensor weight, int[] kernel_size, Tensor? bias = None, int[] stride = [1, 1], int[] padding = [0, 0], int[] dilation = [1, 1])
  output: Tensor(out)
  kernel: {func: aten.slow_conv_dilated2d}
  verify: {x: {shape: [2, 2, 3, 3]}, weight: {shape: [2, 2, 2, 2]}, bias: {shape: [2]}, kernel_size: {values: [[2, 2]]}, stride: {values: [[2, 2]]}, padding: {values: [[1, 1]]}, dilation: {values: [[1, 1]]}}
  composite: out = convolve_with_optional_batch(x, weight, bias, stride, padding, dilation, False, [0], 1)

- op: slow_conv_dilated3d
  args: (Tensor x, Tensor weight, int[] kernel_size, Tensor? bias = None, int[] stride = [1, 1, 1], int[] padding = [0, 0, 0], int[] dilation = [1, 1, 1])
  output: Tensor(out)
  kernel: {func: aten.slow_conv_dilated3d}
  verify: {x: {shape: [2, 2, 3, 3, 3]}, weight: {shape: [2, 2, 2, 2, 2]}, bias: {shape: [2]}, kernel_size: {values: [[2, 2, 2]]}, stride: {values: [[2, 2, 2]]}, padding: {values: [[1, 1, 1]]}, dilation: {values: [[1, 1, 1]]}}
  composite: out = convolve_with_optional_batch(x, weight, bias, stride, padding, dilation, False, [0], 1)

- op: slow_conv_transpose2d
  args: (Tensor x, Tensor weight, int[] kernel_size, Tensor? bias = None, int[] stride = [1, 1], int[] padding = [0, 0], int[] output_padding = [0, 0], int[] dilation = [1, 1])
  output: Tensor(out)
  kernel: {func: aten.slow_conv_transpose2d}
  verify: {x: {shape: [2, 2, 3, 3]}, weight: {shape: [2, 2, 2, 2]}, bias: {shape: [2]}, kernel_size: {values: [[2, 2]]}, stride: {values: [[2, 2]]}, padding: {values: [[1, 1]]}, output_padding: {values: [[1, 1]]}, dilation: {values: [[1, 1]]}}
  composite: out = convolve_with_optional_batch(x, weight, bias, stride, padding, dilation, True, output_padding, 1)

- op: slow_conv_transpose3d
  args: (Tensor x, Tensor weight, int[] kernel_size, Tensor? bias = None, int[] stride = [1, 1, 1], int[] padding = [0, 0, 0], int[] output_padding = [0, 0, 0], int[] dilation = [1, 1, 1])
  output: Tensor(out)
  kernel: {func: aten.slow_conv_transpose3d}
  verify: {x: {shape: [2, 2, 3, 3, 3]}, weight: {shape: [2, 2, 2, 2, 2]}, bias: {shape: [2]}, kernel_size: {values: [[2, 2, 2]]}, stride: {values: [[2, 2, 2]]}, padding: {values: [[1, 1, 1]]}, output_padding: {values: [[1, 1, 1]]}, dilation: {values: [[1, 1, 1]]}}
  composite: out = convolve_with_optional_batch(x, weight, bias, stride, padding, dilation, True, output_padding, 1)

- op: mkldnn_convolution
  args: (Tensor x, Tensor weight, Tensor? bias, int[] padding, int[] stride, int[] dilation, int groups)
  output: Tensor(out)
  kernel: {func: aten.mkldnn_convolution}
  composite: out = convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)

- op: _nnpack_spatial_convolution
  args: (Tensor input, Tensor weight, Tensor? bias, int[] padding, int[] stride = [1, 1])
  output: Tensor(out)
  kernel: {func: aten._nnpack_spatial_convolution}
  composite: out = convolution(input, weight, bias, stride, padding, [1], False, [0], 1)

- op: _conv_depthwise2d
  args: (Tensor x, Tensor weight, int[] kernel_size, Tensor? bias, int[] stride, int[] padding, int[] dilation)
  output: Tensor(out)
  kernel: {func: aten._conv_depthwise2d}
  traits: cuda_only
  composite: out = convolution(x, weight, bias, stride, padding, dilation, False, [0], x.shape[1])

- op: conv_depthwise3d
  args: (Tensor x, Tensor weight, int[] kernel_size, Tensor? bias, int[] stride, int[] padding, int[] dilation)
  output: Tensor(out)
  kernel: {func: aten.conv_depthwise3d}
  traits: cuda_only
  composite: out = convolution(x, weight, bias, stride, padding, dilation, False, [0], x.shape[1])

- op: cudnn_convolution
  args: (Tensor x, Tensor weight, int[] padding, int[] stride, int[] dilation, int groups, bool benchmark, bool deterministic, bool allow_tf32)
  output: Tensor(out)
  kernel: {func: aten.cudnn_convolution}
  traits: cuda_only
  composite: out = convolution(x, weight, None, stride, padding, dilation, False, [0], groups)

- op: cudnn_convolution_transpose
  args: (Tensor x, Tensor weight, int[] padding, int[] output_padding, int[] stride, int[] dilation, int groups, bool benchmark, bool deterministic, bool allow_tf32)
  output: Tensor(out)
  kernel: {func: aten.cudnn_convolution_transpose}
  traits: cuda_only
  composite: out = convolution(x, weight, None, stride, padding, dilation, True, output_padding, groups)

# A convolution whose input may lack the batch dimension.
- helper: convolve_with_optional_batch
  args: (Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups)
  output: Tensor(out)
  composite: |
    is_batched = x.ndim == weight.ndim
    result = convolution(x if is_batched else x[None], weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    out = result if is_batched else result[0]

- helper: conv1d
  args: (Tensor input, Tensor weight, Tensor? bias = None, int[] stride = [1], int[] padding = [0], int[] dilation = [1], int groups = 1)
  output: Tensor(out)
  composite: out = convolve_with_optional_batch(input, weight, bias, stride, padding, dilation, False, [0], groups)

- helper: conv2d
  args: (Tensor input, Tensor weight, Tensor? bias = None, int[] stride = [1], int[] padding = [0], int[] dilation = [1], int groups = 1)
  output: Tensor(out)
  composite: out = conv1d(input, weight, bias, stride, padding, dilation, groups)

- helper: conv3d
  args: (Tensor input, Tensor weight, Tensor? bias = None, int[] stride = [1], int[] padding = [0], int[] dilation = [1], int groups = 1)
  output: Tensor(out)
  composite: out = conv1d(input, weight, bias, stride, padding, dilation, groups)

- op: im2col
  args: (Tensor x, int[] kernel_size, int[] dilation, int[] padding, int[] stride)
  output: Tensor(out)
  kernel: {func: aten.im2col}
  backward: im2col_grad

- backward_op: im2col_grad
  complex: true
  composite: x_grad = col2im(widen(out_grad), x.shape[-2:], kernel_size, dilation, padding, stride)

- op: col2im
  args: (Tensor x, int[] output_size, int[] kernel_size, int[] dilation, int[] padding, int[] stride)
  output: Tensor(out)
  kernel: {func: aten.col2im}
  backward: col2im_grad

- backward_op: col2im_grad
  complex: true
  composite: x_grad = im2col(out_grad, kernel_size, dilation, padding, stride)
