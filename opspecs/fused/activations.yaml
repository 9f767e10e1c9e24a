# Activations and gates.

- op: swiglu
  description: The gate of a Llama feed-forward block.
  args: (Tensor gate, Tensor up)
  output: Tensor(out)
  composite: out = silu(gate) * up

- op: geglu
  description: A GELU gate. `approximate` is "none" or "tanh".
  args: (Tensor gate, Tensor up, str approximate = "none")
  output: Tensor(out)
  verify: {approximate: {values: [none, tanh]}}
  composite: out = gelu(gate, approximate=approximate) * up

- op: bias_gelu
  description: Adds a bias, then applies GELU. `approximate` is "none" or "tanh".
  args: (Tensor x, Tensor bias, str approximate = "none")
  output: Tensor(out)
  verify: {approximate: {values: [none, tanh]}}
  composite: out = gelu(x + bias, approximate=approximate)

- op: softcap
  description: Bounds `x` smoothly to (-cap, cap), as `tanh(x / cap) * cap`.
  args: (Tensor x, double cap = 30.0)
  output: Tensor(out)
  composite: out = tanh(x / cap) * cap

- op: round_ste
  description: Rounds, and passes the gradient straight through where `abs(x) <= limit`.
  args: (Tensor x, double limit = 1.0)
  output: Tensor(out)
  composite: out = round(x)
  backward: round_ste_grad

- backward_op: round_ste_grad
  surrogate: true
  composite: x_grad = where(abs(x) <= limit, out_grad, 0)
