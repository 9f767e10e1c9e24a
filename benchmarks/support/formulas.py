"""Eager PyTorch references for the benchmarked ops, each named after its op."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.support.packages import make_package
from gradsmith.codegen.spec.source_files import LIBRARY_DIRECTORY


class Formula(NamedTuple):
    #: One letter per input: x is a matrix, v a row vector, m a boolean mask,
    #: l class labels, and t a matrix that does not require grad.
    inputs: str
    #: The op as a composition of PyTorch ops.
    plain: Callable[..., Any]
    #: PyTorch's own implementation of the op, if it has one.
    native: Callable[..., Any] | None = None


def make_inputs(
    input_kinds: str, row_count: int, width: int, dtype: torch.dtype
) -> list[torch.Tensor]:
    factories = {
        "x": lambda: torch.randn(row_count, width).to(dtype).requires_grad_(),
        "v": lambda: torch.randn(width).to(dtype).requires_grad_(),
        "m": lambda: torch.rand(row_count, width) < 0.25,
        "l": lambda: torch.randint(width, (row_count,)),
        "t": lambda: torch.randn(row_count, width).to(dtype),
    }
    return [factories[kind]() for kind in input_kinds]


def rms_norm(x, weight):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight


def add_rms_norm(x, residual, weight):
    total = x + residual
    return rms_norm(total, weight), total


def layer_norm(x, weight, bias):
    centered = x - x.mean(-1, keepdim=True)
    return (
        centered
        * torch.rsqrt((centered * centered).mean(-1, keepdim=True) + 1e-5)
        * weight
        + bias
    )


def round_ste(x):
    clipped = torch.where(x.abs() <= 1, x, 0)
    return x.detach().round() + (clipped - clipped.detach())


def rotary_embedding(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def scaled_masked_softmax(x, mask):
    scores = torch.where(mask, -torch.inf, x * 1.0)
    row_max = scores.detach().amax(-1, keepdim=True)
    weights = torch.exp(scores - torch.where(row_max == -torch.inf, 0, row_max))
    total = weights.sum(-1, keepdim=True)
    return weights * torch.where(total == 0, 1, total).reciprocal()


def cross_entropy(logits, target):
    row_max = logits.detach().amax(-1, keepdim=True)
    log_total = torch.exp(logits - row_max).sum(-1, keepdim=True).log() + row_max
    label = target[..., None]
    target_logit = torch.where(torch.arange(logits.shape[-1]) == label, logits, 0).sum(
        -1, keepdim=True
    )
    return torch.where(label == -100, 0, log_total - target_logit)[..., 0]


BUILT_IN = {
    "rms_norm": Formula("xv", rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
    "add_rms_norm": Formula("xxv", add_rms_norm),
    "layer_norm": Formula(
        "xvv", layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b)
    ),
    "swiglu": Formula("xx", lambda gate, up: F.silu(gate) * up),
    "geglu": Formula("xx", lambda gate, up: F.gelu(gate) * up),
    "bias_gelu": Formula("xv", lambda x, bias: F.gelu(x + bias)),
    "softcap": Formula("x", lambda x: torch.tanh(x / 30.0) * 30.0),
    "round_ste": Formula("x", round_ste),
    "rotary_embedding": Formula("xtt", rotary_embedding),
    "scaled_masked_softmax": Formula(
        "xm",
        scaled_masked_softmax,
        lambda x, m: x.masked_fill(m, -torch.inf).softmax(-1),
    ),
    "cross_entropy": Formula(
        "xl", cross_entropy, lambda x, t: F.cross_entropy(x, t, reduction="none")
    ),
}


def snake(x, alpha):
    sine = torch.sin(alpha * x)
    return x + sine * sine / (alpha * alpha + 0.1)


def cosine(a, b):
    return (a * b).sum(-1) * torch.rsqrt((a * a).sum(-1) * (b * b).sum(-1) + 1e-8)


def gated_blend(gate, state, candidate):
    update_gate = torch.sigmoid(gate)
    return update_gate * state + (1 - update_gate) * torch.tanh(candidate)


def divergence(student, teacher):
    target = F.log_softmax(teacher / 2, -1)
    return (target.exp() * (target - F.log_softmax(student / 2, -1))).sum(-1)


def lstm_cell(input_gate, forget_gate, candidate, state):
    cell = torch.sigmoid(forget_gate) * state + torch.sigmoid(input_gate) * torch.tanh(
        candidate
    )
    return torch.tanh(cell), cell


def modulated_norm(x, scale, shift, gate):
    centered = x - x.mean(-1, keepdim=True)
    normalized = centered / torch.sqrt((centered**2).mean(-1, keepdim=True) + 1e-6)
    return x + torch.tanh(gate) * (normalized * (1 + scale) + shift)


def gaussian_nll(center, raw_variance, target):
    variance = F.softplus(raw_variance) + 1e-3
    return 0.5 * (variance.log() + (target - center) ** 2 / variance).mean(-1)


def entropy(logits):
    log_probability = logits - logits.logsumexp(-1, keepdim=True)
    return -(log_probability.exp() * log_probability).sum(-1)


#: The ops of tuning_ops.yaml.
TUNED_ON = {
    "snake": Formula("xv", snake),
    "dynamic_tanh": Formula(
        "xvvv", lambda x, alpha, w, b: torch.tanh(alpha * x) * w + b
    ),
    "cosine": Formula("xx", cosine),
    "gated_blend": Formula("xxx", gated_blend),
    "divergence": Formula("xx", divergence),
    "lstm_cell": Formula("xxxx", lstm_cell),
    "modulated_norm": Formula("xvvv", modulated_norm),
    "gaussian_nll": Formula("xxt", gaussian_nll),
    "star_relu": Formula("xvv", lambda x, scale, bias: scale * x.relu() ** 2 + bias),
    "entropy": Formula("x", entropy),
}


def token_shift(x, previous, mix, decay):
    mix_weight = torch.sigmoid(mix)
    return (x * mix_weight + previous * (1 - mix_weight)) * torch.exp(-decay.exp())


def gated_norm(x, gate, weight):
    y = x * F.silu(gate)
    return y * torch.rsqrt((y * y).mean(-1, keepdim=True) + 1e-5) * weight


def soft_dice(logits, target):
    prediction, label = torch.sigmoid(logits), target.abs()
    return 1 - (2 * (prediction * label).sum(-1) + 1) / (
        (prediction + label).sum(-1) + 1
    )


def clipped_policy(log_probability, old_log_probability, advantage):
    ratio = torch.exp(log_probability - old_log_probability)
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def capped_softmax(scores, bias):
    return (torch.tanh(scores / 50) * 50 + bias).softmax(-1)


#: The ops of unseen_ops.yaml.
UNSEEN = {
    "token_shift": Formula("xxvv", token_shift),
    "gated_norm": Formula("xxv", gated_norm),
    "soft_dice": Formula("xt", soft_dice),
    "clipped_policy": Formula("xtt", clipped_policy),
    "capped_softmax": Formula("xv", capped_softmax),
}


def make_benchmark_package(backend: str) -> Any:
    """Return a package of all benchmarked ops. It is cached in build/benchmarks."""
    spec_paths = [
        *sorted((LIBRARY_DIRECTORY / "fused").glob("*.yaml")),
        *sorted(Path(__file__).parent.glob("*_ops.yaml")),
    ]
    output_directory = Path(__file__).parents[2] / "build" / "benchmarks"
    output_directory.mkdir(parents=True, exist_ok=True)
    return make_package(
        output_directory,
        f"timed_{backend}",
        "\n".join(map(Path.read_text, spec_paths)),
        backend,
    )
