# Recurrences over a sequence. Each loop runs as one kernel, and its gradient is derived.

- op: linear_recurrence
  description: |
    Computes `state = decay[:, t] * state + update[:, t]` for each step `t`, from
    `initial_state` or zeros. Returns every state, and the last one. `update` has the shape
    `(batch, length, ...)`, and `decay` broadcasts to it in all but the length.
  args: (Tensor decay, Tensor update, Tensor? initial_state = None)
  output: Tensor(out), Tensor(last_state)
  verify:
    decay: {shape: [batch, length, width], range: [0, 1]}
    update: {shape: [batch, length, width]}
    initial_state: {shape: [batch, width]}
  composite: |
    assert decay.shape[1] == update.shape[1], "decay and update must have the same length"
    state = update.new_zeros(update.shape[:1] + update.shape[2:])
    if initial_state is not None:
        state = state + initial_state
    out = torch.zeros_like(update)
    for t in range(update.shape[1]):
        state = decay[:, t] * state + update[:, t]
        out[:, t] = state
    last_state = state

- op: selective_scan
  description: |
    The state space recurrence of Mamba. `u` and `delta` have the shape
    `(batch, dim, length)`, `A` has `(dim, state_size)`, `B` and `C` have
    `(batch, state_size, length)`, and `D` has `(dim,)`. Returns the output, in the shape of
    `u`, and the last state.
  args: (Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D = None)
  output: Tensor(out), Tensor(last_state)
  verify:
    u: {shape: [batch, dim, length]}
    delta: {shape: [batch, dim, length], range: [0, 1]}
    A: {shape: [dim, state_size], range: [-2, 0]}
    B: {shape: [batch, state_size, length]}
    C: {shape: [batch, state_size, length]}
    D: {shape: [dim]}
  composite: |
    batch, dim, length = u.shape
    assert delta.shape == u.shape, "delta must have the shape of u"
    assert B.shape[-1] == length and C.shape[-1] == length, "B and C must have the length of u"
    state = u.new_zeros((batch, dim, A.shape[-1]))
    y = torch.zeros_like(u)
    for t in range(length):
        step_size = delta[:, :, t].unsqueeze(-1)
        update = step_size * u[:, :, t].unsqueeze(-1) * B[:, :, t].unsqueeze(1)
        state = exp(step_size * A) * state + update
        y[:, :, t] = (state * C[:, :, t].unsqueeze(1)).sum(-1)
    out = y if D is None else y + u * D.unsqueeze(-1)
    last_state = state
