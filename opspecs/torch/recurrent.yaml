# The cells of recurrent layers.

- helper: torch_rnn_tanh_cell
  args: (Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih = None, Tensor? b_hh = None)
  composite: out = tanh(linear(input, w_ih, b_ih) + linear(hx, w_hh, b_hh))

- helper: torch_rnn_relu_cell
  args: (Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih = None, Tensor? b_hh = None)
  composite: out = relu(linear(input, w_ih, b_ih) + linear(hx, w_hh, b_hh))

- helper: torch_gru_cell
  args: (Tensor input, Tensor hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih = None, Tensor? b_hh = None)
  composite: |
    input_reset, input_update, input_new = chunk(linear(input, w_ih, b_ih), 3, -1)
    hidden_reset, hidden_update, hidden_new = chunk(linear(hx, w_hh, b_hh), 3, -1)
    candidate = tanh(input_new + sigmoid(input_reset + hidden_reset) * hidden_new)
    out = candidate + sigmoid(input_update + hidden_update) * (hx - candidate)

- helper: torch_lstm_cell
  args: (Tensor input, Tensor[] hx, Tensor w_ih, Tensor w_hh, Tensor? b_ih = None, Tensor? b_hh = None)
  output: Tensor(hidden), Tensor(cell)
  composite: |
    input_gate, forget_gate, candidate, output_gate = chunk(linear(input, w_ih, b_ih) + linear(hx[0], w_hh, b_hh), 4, -1)
    cell = sigmoid(forget_gate) * hx[1] + sigmoid(input_gate) * tanh(candidate)
    hidden = sigmoid(output_gate) * tanh(cell)
