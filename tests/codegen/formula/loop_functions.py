"""PyTorch functions with loops and in-place writes. Each is the oracle of its own op."""

import functools

import torch
import torch.nn.functional as F

from tests.codegen.formula import python_functions

CASES = {}
register_case = functools.partial(python_functions.register_case, cases=CASES)


@register_case(
    "(Tensor x, Tensor decay, Tensor? start)",
    [(2, 4, 3), (3,), None],
    [(2, 4, 3), (3,), (5, 1, 1)],
    [(2, 0, 3), (3,), None],
    output_count=2,
)
def decay_state(x, decay, start):
    """The state grows by broadcasting, and the loop may have no steps."""
    state = decay.cos() if start is None else start
    out = torch.zeros_like(x)
    for t in range(x.shape[1]):
        state = decay.sigmoid() * state + x[:, t]
        out[:, t] = state.mean(0)
    return out, state * 2


@register_case("(Tensor rewards, Tensor values, float gamma)", [(5, 2), (5, 2), 0.9])
def estimate_advantages(rewards, values, gamma):
    """Numbers stand for tensors, and one read would be out of range."""
    advantages, last = [], 0.3
    for t in range(len(rewards) - 1, -1, -1):
        next_value = values[t + 1] if t + 1 < len(rewards) else 0.0
        last = rewards[t] * next_value - values[t] + gamma * last
        advantages.insert(0, last)
    return torch.stack(advantages)


@register_case("(Tensor x, int degree)", [(2, 3), 4], [(3,), 1])
def expand_chebyshev(x, degree):
    polynomials = [torch.ones_like(x), x]
    for n in range(2, degree + 1):
        polynomials.append(2 * x * polynomials[n - 1] - polynomials[-2])
    return torch.cat(polynomials, dim=-1)


@register_case("(Tensor x, Tensor taps)", [(2, 5), (2,)])
def filter_recursively(x, taps):
    """Each step reads what two earlier steps wrote."""
    y = x.sin()
    for n in range(x.shape[-1]):
        total = x[..., n] + taps[0] * y[..., n - 1].clone()
        if n >= 2:
            total = total - taps[1] * y[..., n - 2].clone()
        y[..., n] = total
    y[y > 1] = 0.5
    return y


@register_case(
    "(Tensor q, Tensor k, int size)", [(5, 3), (5, 3), 2], [(5, 3), (5, 3), 8]
)
def attend_blockwise(q, k, size):
    out = torch.empty_like(q)
    for i in range(0, len(q), size):
        total, weighted = None, 0
        for j in range(0, len(k), size):
            if j > i:
                break
            weights = (q[i : i + size] @ k[j : j + size].T).exp()
            row_sums = weights.sum(-1, keepdim=True)
            total = row_sums if total is None else total + row_sums
            weighted = weighted + weights @ k[j : j + size]
        out[i : i + size] = weighted / total
    return out


@register_case("(Tensor frames, int hop)", [(3, 4), 2])
def overlap_frames(frames, hop):
    """Later writes hide parts of earlier ones."""
    width = frames.shape[1]
    out = frames.new_ones(len(frames) * hop + width)
    for index, frame in enumerate(frames):
        out[index * hop : index * hop + width] += frame**2
        if index == 1:
            continue
        out[index + 1 : index + 3] = frame[0]
    return out


@register_case("(Tensor x)", [(3, 4)])
def orthogonalize_rows(x):
    """The list is a state, because an inner loop reads all of it."""
    basis = []
    for row in x + torch.eye(3, 4, dtype=x.dtype):
        for vector in basis:
            row = row - (row @ vector) * vector
        basis.append(row / row.norm())
    return torch.stack(basis)


@register_case(
    "(Tensor x, Tensor weight, int size)", [(5, 3), (4, 3), 2], output_count=2
)
def sum_chunk_losses(x, weight, size):
    loss, offset, state = 0.0, 0, (weight[0], weight[1])
    for chunk in x.split(size):
        offset += len(chunk)
        loss += offset * F.linear(chunk, weight).logsumexp(-1).sum()
        state = state[1] * chunk[0], state[0]
    return loss / len(x), state[0] + chunk[-1]


@register_case(
    "(Tensor x, Tensor label)",
    [(4, 3), torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)],
    [(4, 3), torch.tensor([1, 2, 3])],
)
def truncate_to_integers(x, label):
    """A cast or a write to an integer dtype has no gradient."""
    counts = torch.zeros(len(x), 3, dtype=torch.long)
    for t, row in enumerate(x):
        counts[t] = 3 * row
    return x * (3 * x).type_as(label) + counts * x
