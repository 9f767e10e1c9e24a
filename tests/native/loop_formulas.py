"""Loops that fuse, each as a PyTorch function and with the shapes of its inputs."""

import inspect
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F


class LoopFormula(NamedTuple):
    function: Callable
    #: The dimensions of each input: batch, length, width, state size, or 1.
    input_dims: list[str]
    output_count: int

    @property
    def spec(self):
        """The YAML entry whose formula is the body of `function`."""
        body = inspect.getsource(self.function).split("):\n", 1)[1]
        parameters = inspect.signature(self.function).parameters
        outputs = ", ".join(f"Tensor(result{i})" for i in range(self.output_count))
        return (
            f"- op: {self.function.__name__}\n"
            f"  args: ({', '.join(f'Tensor {name}' for name in parameters)})\n"
            f"  output: {outputs}\n"
            f"  composite: |\n{textwrap.indent(textwrap.dedent(body), '    ')}"
        )


FORMULAS = {}


def register(input_dims, output_count=1):
    def add_formula(function):
        formula = LoopFormula(function, input_dims.split(), output_count)
        FORMULAS[function.__name__] = formula
        return function

    return add_formula


@register("blw blw")
def min_gru(x, gate):
    state = torch.zeros_like(x[:, 0])
    states = []
    for t in range(x.shape[1]):
        z = torch.sigmoid(gate[:, t])
        state = (1 - z) * state + z * x[:, t]
        states.append(state)
    return torch.stack(states, dim=1)


@register("bwl w w", 2)
def oscillate(x, frequency, initial_position):
    position, velocity = initial_position + 0 * x[..., 0], torch.zeros_like(x[..., 0])
    positions = []
    for force in x.unbind(-1):
        velocity = 0.9 * velocity + 0.1 * torch.tanh(force - frequency * position)
        position = 0.9 * position + 0.1 * velocity
        positions.append(position)
    return torch.stack(positions, dim=-1), velocity


@register("lw lw l1")
def discount_returns(rewards, values, discounts):
    returns = []
    future = values[-1]
    for t in reversed(range(len(rewards))):
        future = rewards[t] + torch.sigmoid(discounts[t]) * (values[t] + future) / 2
        returns.append(future)
    return torch.stack(returns[::-1])


@register("lbw w")
def normalize_states(x, weight):
    state = torch.zeros_like(x[0])
    out = torch.empty_like(x)
    for t in range(len(x)):
        state = F.silu(0.5 * state + x[t])
        state = state * torch.rsqrt(state.pow(2).mean(-1, keepdim=True) + 1)
        out[t] = state * weight
    return out


@register("lbw lbw", 2)
def pool_with_attention(keys, values):
    total = torch.zeros_like(values[0])
    normalizer = torch.zeros_like(values[0, :, 0])
    for key, value in zip(keys, values, strict=True):
        score = torch.sigmoid((key * value).sum(-1))
        normalizer = 0.9 * normalizer + score
        total = 0.9 * total + score.unsqueeze(-1) * value
    return total, normalizer


@register("blw w")
def difference_steps(x, scale):
    previous = torch.zeros_like(x[:, 0])
    out = torch.zeros_like(x)
    for t in range(1, x.shape[1]):
        previous = torch.where(x[:, t] > 0, x[:, t - 1] * scale, previous * 0.5)
        out[:, t] = previous * x[:, t]
    return out


@register("lw")
def delay_root(x):
    previous = torch.zeros_like(x[0])
    outputs = []
    for step in x:
        outputs.append(previous + step)
        previous = torch.sqrt(step.abs()) + 0.5 * previous
    return torch.stack(outputs)


@register("blw blw wn bln w")
def scan_with_positive_dims(u, delta, A, B, D):
    state = u.new_zeros(u.shape[0], u.shape[2], A.shape[1])
    outputs = []
    for t in range(u.shape[1]):
        step = F.softplus(delta[:, t])
        decay = torch.sigmoid(step[:, :, None] * A)
        state = decay * state + (step * u[:, t])[..., None] * B[:, t, None, :]
        outputs.append(state.mean(dim=2) + D * u[:, t])
    return torch.stack(outputs, 1)


@register("blw w")
def smooth_from_first_step(x, rate):
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(x[:, t] * rate + 0.5 * states[-1])
    return torch.stack(states, 1)


@register("blw w")
def sum_squared_states(x, weight):
    state = total = 0.0
    for step in x.unbind(1):
        state = torch.tanh(weight * state + step)
        total = total + state * state
    return total


def linear_recurrence(decay, update, initial_state=None):
    state = torch.zeros_like(update.sum(1))
    state = state if initial_state is None else state + initial_state
    states = [update[:, :0]]
    for step_decay, step_update in zip(decay.unbind(1), update.unbind(1), strict=True):
        state = step_decay * state + step_update
        states.append(state.unsqueeze(1))
    return torch.cat(states, 1), state


def selective_scan(u, delta, A, B, C, D=None):
    decay = torch.exp(torch.einsum("bdl,dn->bldn", delta, A))
    states, last_state = linear_recurrence(
        decay, torch.einsum("bdl,bnl,bdl->bldn", delta, B, u)
    )
    y = torch.einsum("bldn,bnl->bdl", states, C)
    return y if D is None else y + u * D[:, None], last_state
