"""Ops with conditions, run-time dimensions and indices, written as PyTorch functions."""

import inspect
import re
import textwrap

import torch
import torch.nn.functional as F

#: For each op: its function, its arguments and its outputs.
CASES = {}


def register(args, outputs="out"):
    def add_case(function):
        CASES[function.__name__] = (function, args, outputs)
        return function

    return add_case


def format_spec(name):
    """Return the spec whose composite is the body of the function `name`."""
    function, args, outputs = CASES[name]
    body = textwrap.dedent(inspect.getsource(function).split("):\n", 1)[1])
    body = re.sub("^return ", f"{outputs} = ", body, flags=re.MULTILINE)
    output = ", ".join(f"Tensor({output})" for output in outputs.split(", "))
    return (
        f"- op: {name}\n  args: {args}\n  output: {output}\n"
        f"  composite: |\n{textwrap.indent(body, '    ')}\n"
    )


@register(
    "(Tensor logits, Tensor target, float smoothing, float z_scale, float? cap, str reduction)",
    "loss, z_loss",
)
def full_cross_entropy(logits, target, smoothing, z_scale, cap, reduction):
    if cap is not None:
        logits = torch.tanh(logits / cap) * cap
    is_counted = target != -100
    log_total = logits.logsumexp(-1)
    rows = torch.arange(logits.shape[0], device=logits.device)
    loss = log_total - logits[rows, target.clamp(min=0)]
    if smoothing > 0:
        loss = loss * (1 - smoothing) + (log_total - logits.mean(-1)) * smoothing
    z_loss = torch.where(is_counted, z_scale * log_total**2, 0.0)
    loss = loss * is_counted + z_loss
    if reduction == "mean":
        count = is_counted.sum().clamp(min=1)
        loss, z_loss = loss.sum() / count, z_loss.sum() / count
    elif reduction == "sum":
        loss, z_loss = loss.sum(), z_loss.sum()
    return loss, z_loss


@register("(Tensor logits, Tensor target, float smoothing, str reduction)")
def functional_cross_entropy(logits, target, smoothing, reduction):
    return F.cross_entropy(
        logits, target, reduction=reduction, label_smoothing=smoothing
    )


@register(
    "(Tensor x, Tensor h, Tensor c, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh)",
    "next_h, next_c",
)
def lstm_cell(x, h, c, w_ih, w_hh, b_ih, b_hh):
    gates = F.linear(x, w_ih, b_ih) + F.linear(h, w_hh, b_hh)
    i, f, g, o = gates.chunk(4, 1)
    cell = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(cell), cell


@register(
    "(Tensor x, Tensor? weight, float? cap, bool centers, bool gates, bool squares, float slope)"
)
def many_flags(x, weight, cap, centers, gates, squares, slope):
    if cap is not None:
        x = cap * torch.tanh(x / cap)
    if centers:
        x = x - x.mean(-1, keepdim=True)
    if gates:
        x = x * torch.sigmoid(x)
    if squares:
        x = x * x
    if slope != 0:
        x = x + slope * x.abs().sum(-1, keepdim=True)
    return x if weight is None else x * weight


@register("(Tensor x, Tensor y, int dim)")
def runtime_dim(x, y, dim):
    weights = torch.softmax(x * 2, dim)
    return weights * (y - y.mean(dim, keepdim=True))


@register("(Tensor x, Tensor weight, int[] dims)")
def runtime_dims(x, weight, dims):
    return weight * x * torch.rsqrt(x.var(dims, keepdim=True) + 1e-5)


@register("(Tensor x, int[] shape, Tensor? weight, Tensor? bias)")
def shaped_layer_norm(x, shape, weight, bias):
    return F.layer_norm(x, shape, weight, bias)


@register("(Tensor x, Tensor gain)")
def instance_norm(x, gain):
    centered = x - x.mean((2, 3), keepdim=True)
    return centered / centered.norm(dim=(2, 3), keepdim=True) * gain[:, None, None]


@register("(Tensor x)", "largest, smallest, index")
def extrema(x):
    largest, index = torch.max(x * 2, -1)
    return largest, x.min(-1, keepdim=True).values, index


@register("(Tensor x, Tensor index)")
def gathered_log_softmax(x, index):
    return x.log_softmax(-1).gather(-1, index)


@register("(Tensor x, float? bound)", "finite, out")
def special_values(x, bound):
    return torch.nan_to_num(x, 0.5, bound), torch.asinh(x)


@register("(Tensor x, Tensor weight, Tensor target, int size)")
def chunked_loss(x, weight, target, size):
    loss = 0.0
    for rows, labels in zip(x.split(size), target.split(size)):  # noqa: B905
        loss += F.cross_entropy(rows @ weight.T, labels, reduction="sum")
    return loss
