# Fake quantization, with the straight-through estimator as the gradient of rounding.

- op: fake_quantize_per_tensor_affine_cachemask
  args: (Tensor x, float scale, int zero_point, int quant_min, int quant_max)
  output: Tensor(output), Tensor(mask)
  kernel: {func: aten.fake_quantize_per_tensor_affine_cachemask}
  verify: {scale: {values: [0.1]}, zero_point: {values: [0]}, quant_min: {values: [-8]}, quant_max: {values: [7]}}
  non_differentiable: mask
  backward: fake_quantize_per_tensor_affine_cachemask_grad

- backward_op: fake_quantize_per_tensor_affine_cachemask_grad
  surrogate: true
  composite: x_grad = output_grad * mask

- op: _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
  args: (Tensor x, Tensor scale, Tensor zero_point, Tensor fake_quant_enabled, int quant_min, int quant_max)
  output: Tensor(output), Tensor(mask)
  kernel: {func: aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams}
  non_differentiable: scale, zero_point, fake_quant_enabled, mask
  backward: fake_quantize_per_tensor_affine_cachemask_grad

- op: fake_quantize_per_channel_affine_cachemask
  args: (Tensor x, Tensor scale, Tensor zero_point, int axis, int quant_min, int quant_max)
  output: Tensor(output), Tensor(mask)
  kernel: {func: aten.fake_quantize_per_channel_affine_cachemask}
  non_differentiable: scale, zero_point, mask
  backward: fake_quantize_per_tensor_affine_cachemask_grad
