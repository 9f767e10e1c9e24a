# Recurrent layers. PyTorch decomposes the other variants into primitive ops.

# oneDNN's LSTM. The layout is time-major, and the weights are the input weight, the hidden weight
# and their biases. The backward kernel needs a workspace that the forward fills only in grad mode,
# so the composite recomputes the gates.
- op: mkldnn_rnn_layer
  args: (Tensor input, Tensor weight0, Tensor weight1, Tensor weight2, Tensor weight3, Tensor hx_, Tensor cx_, bool reverse, int[] batch_sizes, int mode, int hidden_size, int num_layers, bool has_biases, bool bidirectional, bool batch_first, bool train)
  output: Tensor(out), Tensor(hy), Tensor(cy), Tensor(workspace)
  kernel: {func: aten.mkldnn_rnn_layer}
  non_differentiable: workspace
  composite: |
    biases = widen(weight2) + widen(weight3) if has_biases else None
    input_projection = unbind(linear(order_time_steps(input, reverse), widen(weight0), biases))
    initial_state = cat([widen(hx_), widen(cx_)], -1).reshape([input.shape[1], 2 * hidden_size])
    states = stack(scan(lambda state, gates: run_lstm_step(state, gates, widen(weight1)), initial_state, input_projection))
    out = contiguous(order_time_steps(states[1:, :, :hidden_size], reverse)).to(input.dtype)
    hy = reshape(contiguous(states[-1, :, :hidden_size]), hx_.shape).to(hx_.dtype)
    cy = reshape(contiguous(states[-1, :, hidden_size:]), cx_.shape).to(cx_.dtype)
    workspace = zeros([0], dtype=uint8, device=input.device)
  backward: mkldnn_rnn_layer_grad

- backward_op: mkldnn_rnn_layer_grad
  invoke: |
    input_grad, weight0_grad, weight1_grad, bias_grad, _, hx__grad, cx__grad = mkldnn_rnn_layer_backward(
        input, weight0, weight1, weight2, weight3, hx_, cx_, out, hy, cy, out_grad, hy_grad, cy_grad,
        reverse, mode, hidden_size, num_layers, has_biases, train, bidirectional, batch_sizes, batch_first, workspace)
    weight2_grad = weight3_grad = bias_grad if has_biases else None
  composite: |
    state_shape = [input.shape[1], hidden_size]
    inputs = order_time_steps(input, reverse)
    hidden = cat([reshape(widen(hx_), [1] + state_shape), order_time_steps(out, reverse)[:-1]])
    biases = widen(weight2) + widen(weight3) if has_biases else None
    gates = activate_lstm_gates(linear(inputs, widen(weight0), biases) + linear(hidden, widen(weight1)))
    input_gate, forget_gate, candidate, output_gate = split_evenly(gates, 4)
    forget_gates, cell_inputs, steps = unbind(forget_gate), unbind(input_gate * candidate), range(input.shape[0])
    cells = stack(scan(lambda cell, t: forget_gates[t] * cell + cell_inputs[t], reshape(widen(cx_), state_shape), steps))
    gate_derivatives, cell_derivative = compute_lstm_derivatives(gates, cells[:-1], cells[1:])
    step_gate_derivatives, step_cell_derivatives, step_grads = unbind(gate_derivatives), unbind(cell_derivative), unbind(order_time_steps(out_grad, reverse))
    final_grad_state = cat([zeros_like(gates[0]), reshape(widen(hy_grad), state_shape), reshape(widen(cy_grad), state_shape)], 1)
    states = scan(
        lambda state, t: run_lstm_backward_step(state, step_grads[t], step_gate_derivatives[t], step_cell_derivatives[t], forget_gates[t], widen(weight1)),
        final_grad_state, reversed(steps))
    gates_grads = stack(reversed(states[1:]))[..., : 4 * hidden_size]
    flat_gates_grad = flatten(gates_grads, 0, 1)
    input_grad = order_time_steps(gates_grads @ widen(weight0), reverse)
    weight0_grad = t(flat_gates_grad) @ flatten(inputs, 0, 1)
    weight1_grad = t(flat_gates_grad) @ flatten(hidden, 0, 1)
    weight2_grad = weight3_grad = sum(flat_gates_grad, [0]) if has_biases else None
    hx__grad = reshape(states[-1][:, 4 * hidden_size : 5 * hidden_size], hx_.shape)
    cx__grad = reshape(states[-1][:, 5 * hidden_size :], cx_.shape)

- op: mkldnn_rnn_layer_backward
  args: (Tensor input, Tensor weight1, Tensor weight2, Tensor weight3, Tensor weight4, Tensor hx_, Tensor cx_tmp, Tensor output, Tensor hy_, Tensor cy_, Tensor? grad_output, Tensor? grad_hy, Tensor? grad_cy, bool reverse, int mode, int hidden_size, int num_layers, bool has_biases, bool train, bool bidirectional, int[] batch_sizes, bool batch_first, Tensor workspace)
  output: Tensor(grad_input), Tensor(grad_weight1), Tensor(grad_weight2), Tensor(grad_weight3), Tensor(grad_weight4), Tensor(grad_hx), Tensor(grad_cx)
  kernel: {func: aten.mkldnn_rnn_layer_backward}

- op: _thnn_fused_lstm_cell
  args: (Tensor input_gates, Tensor hidden_gates, Tensor cx, Tensor? input_bias = None, Tensor? hidden_bias = None)
  output: Tensor(hy), Tensor(cy), Tensor(workspace)
  kernel: {func: aten._thnn_fused_lstm_cell}
  traits: cuda_only
  intermediate: workspace
  composite: |
    gates = activate_lstm_gates(apply_affine(apply_affine(widen(input_gates) + hidden_gates, None, input_bias), None, hidden_bias))
    hidden, cell = update_lstm_cell(gates, widen(cx))
    hy, cy, workspace = hidden.to(cx.dtype), cell.to(cx.dtype), gates.to(cx.dtype)
  backward: _thnn_fused_lstm_cell_grad

- backward_op: _thnn_fused_lstm_cell_grad
  invoke: |
    gates_grad, cell_grad, bias_grad = _thnn_fused_lstm_cell_backward_impl(hy_grad, cy_grad, cx, cy, workspace, input_bias is not None)
    input_gates_grad = hidden_gates_grad = gates_grad
    input_bias_grad = hidden_bias_grad = bias_grad
    cx_grad = cell_grad

- op: _thnn_fused_lstm_cell_backward_impl
  args: (Tensor? grad_hy, Tensor? grad_cy, Tensor cx, Tensor cy, Tensor workspace, bool has_bias)
  output: Tensor(grad_gates), Tensor(grad_cx), Tensor(grad_bias)
  kernel: {func: aten._thnn_fused_lstm_cell_backward_impl}
  traits: cuda_only
  composite: |
    gate_derivatives, cell_derivative = compute_lstm_derivatives(widen(workspace), widen(cx), widen(cy))
    hidden_grad = zeros_like(cell_derivative) if grad_hy is None else widen(grad_hy)
    cell_grad = apply_affine(hidden_grad, cell_derivative, grad_cy)
    gates_grad = cat([cell_grad, cell_grad, cell_grad, hidden_grad], 1) * gate_derivatives
    grad_gates, grad_bias = gates_grad.to(cx.dtype), sum(gates_grad, [0]).to(cx.dtype)
    grad_cx = (cell_grad * split_evenly(workspace, 4)[1]).to(cx.dtype)

- op: _thnn_fused_gru_cell
  args: (Tensor input_gates, Tensor hidden_gates, Tensor hx, Tensor? input_bias = None, Tensor? hidden_bias = None)
  output: Tensor(hy), Tensor(workspace)
  kernel: {func: aten._thnn_fused_gru_cell}
  traits: cuda_only
  intermediate: workspace
  composite: |
    input_projection, hidden_projection = apply_affine(widen(input_gates), None, input_bias), apply_affine(widen(hidden_gates), None, hidden_bias)
    size = hx.shape[1]
    gates = sigmoid(input_projection[:, : 2 * size] + hidden_projection[:, : 2 * size])
    candidate = tanh(input_projection[:, 2 * size :] + gates[:, :size] * hidden_projection[:, 2 * size :])
    hy = (candidate + gates[:, size:] * (hx - candidate)).to(hx.dtype)
    workspace = cat([gates, candidate, widen(hx), hidden_projection[:, 2 * size :]], 1).to(hx.dtype)
  backward: _thnn_fused_gru_cell_grad

- backward_op: _thnn_fused_gru_cell_grad
  invoke: aten._thnn_fused_gru_cell_backward(hy_grad, workspace, input_bias is not None)

- op: _thnn_fused_gru_cell_backward
  args: (Tensor grad_hy, Tensor workspace, bool has_bias)
  output: Tensor(grad_input_gates), Tensor(grad_hidden_gates), Tensor(grad_hx), Tensor(grad_input_bias), Tensor(grad_hidden_bias)
  kernel: {func: aten._thnn_fused_gru_cell_backward}
  traits: cuda_only
  composite: |
    reset_gate, update_gate, candidate, hidden, hidden_projection = split_evenly(widen(workspace), 5)
    candidate_grad = grad_hy * (1 - update_gate) * (1 - candidate * candidate)
    gate_grads = [candidate_grad * hidden_projection * reset_gate * (1 - reset_gate), grad_hy * (hidden - candidate) * update_gate * (1 - update_gate)]
    grad_input_gates = cat(gate_grads + [candidate_grad], 1).to(workspace.dtype)
    grad_hidden_gates = cat(gate_grads + [candidate_grad * reset_gate], 1).to(workspace.dtype)
    grad_hx = (grad_hy * update_gate).to(workspace.dtype)
    grad_input_bias, grad_hidden_bias = sum(grad_input_gates, [0]), sum(grad_hidden_gates, [0])

# `reserve` is opaque, so only cuDNN's kernel can compute this gradient, and only at first order.
- op: _cudnn_rnn
  args: (Tensor input, Tensor[] weight, int weight_stride0, Tensor? weight_buf, Tensor hx, Tensor? cx, int mode, int hidden_size, int proj_size, int num_layers, bool batch_first, float dropout, bool train, bool bidirectional, int[] batch_sizes, Tensor? dropout_state)
  output: Tensor(out), Tensor(hy), Tensor(cy), Tensor(reserve), Tensor(flat_weight)
  kernel: {func: aten._cudnn_rnn}
  traits: cuda_only
  non_differentiable: weight_buf, dropout_state, reserve, flat_weight
  backward: _cudnn_rnn_grad

- backward_op: _cudnn_rnn_grad
  max_order: 1
  invoke: |
    if not train:
        unsupported("the gradient of a cuDNN recurrent layer requires train=True")
    # The kernel overwrites `reserve`. `reserve + 0` copies it, since graph simplification would
    # remove a clone.
    input_grad, hx_grad, cx_grad, weight_grad = _cudnn_rnn_backward(
        input, weight, weight_stride0, flat_weight, hx, cx, out, out_grad, hy_grad, None if cx is None else cy_grad,
        mode, hidden_size, proj_size, num_layers, batch_first, dropout, train, bidirectional, batch_sizes,
        dropout_state, reserve + 0, [needs(input), needs(hx), needs(cx), needs(weight)])

- op: _cudnn_rnn_backward
  args: (Tensor input, Tensor[] weight, int weight_stride0, Tensor weight_buf, Tensor hx, Tensor? cx, Tensor output, Tensor? grad_output, Tensor? grad_hy, Tensor? grad_cy, int mode, int hidden_size, int proj_size, int num_layers, bool batch_first, float dropout, bool train, bool bidirectional, int[] batch_sizes, Tensor? dropout_state, Tensor reserve, bool[] output_mask)
  output: Tensor(grad_input), Tensor(grad_hx), Tensor(grad_cx), Tensor[](grad_weight)
  kernel: {func: aten._cudnn_rnn_backward}
  traits: cuda_only

- helper: order_time_steps
  args: (Tensor x, bool reverse)
  output: Tensor(out)
  composite: out = flip(widen(x), [0]) if reverse else widen(x)

- helper: split_evenly
  args: (Tensor x, int count)
  output: Tensor[](chunks)
  composite: chunks = split_with_sizes(x, [x.shape[-1] // count] * count, -1)

- helper: activate_lstm_gates
  args: (Tensor preactivations)
  output: Tensor(out)
  composite: |
    input_gate, forget_gate, candidate, output_gate = split_evenly(preactivations, 4)
    out = cat([sigmoid(input_gate), sigmoid(forget_gate), tanh(candidate), sigmoid(output_gate)], -1)

- helper: update_lstm_cell
  args: (Tensor gates, Tensor previous_cell)
  output: Tensor(hidden), Tensor(cell)
  composite: |
    input_gate, forget_gate, candidate, output_gate = split_evenly(gates, 4)
    cell = forget_gate * previous_cell + input_gate * candidate
    hidden = output_gate * tanh(cell)

# `state` is the concatenation of the hidden state and the cell state.
- helper: run_lstm_step
  args: (Tensor state, Tensor input_projection, Tensor weight)
  output: Tensor(out)
  composite: |
    previous_hidden, previous_cell = split_evenly(state, 2)
    hidden, cell = update_lstm_cell(activate_lstm_gates(addmm(input_projection, previous_hidden, t(weight))), previous_cell)
    out = cat([hidden, cell], 1)

# The derivatives of the cell state with respect to the first three preactivations, and those of the
# hidden state with respect to the fourth preactivation and the cell state.
- helper: compute_lstm_derivatives
  args: (Tensor gates, Tensor previous_cell, Tensor cell)
  output: Tensor(gate_derivatives), Tensor(cell_derivative)
  composite: |
    input_gate, forget_gate, candidate, output_gate = split_evenly(gates, 4)
    tanh_cell = tanh(cell)
    gate_derivatives = cat([
        candidate * input_gate * (1 - input_gate), previous_cell * forget_gate * (1 - forget_gate),
        input_gate * (1 - candidate * candidate), tanh_cell * output_gate * (1 - output_gate)], -1)
    cell_derivative = output_gate * (1 - tanh_cell * tanh_cell)

# `state` concatenates the gradients of a step's four preactivations and of its incoming hidden and
# cell states.
- helper: run_lstm_backward_step
  args: (Tensor state, Tensor grad, Tensor gate_derivatives, Tensor cell_derivative, Tensor forget_gate, Tensor weight)
  output: Tensor(out)
  composite: |
    hidden_size = grad.shape[1]
    grad_hidden = state[:, 4 * hidden_size : 5 * hidden_size] + grad
    grad_cell = state[:, 5 * hidden_size :] + grad_hidden * cell_derivative
    grad_gates = cat([grad_cell, grad_cell, grad_cell, grad_hidden], 1) * gate_derivatives
    out = cat([grad_gates, mm(grad_gates, weight), grad_cell * forget_gate], 1)
