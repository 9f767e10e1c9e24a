"""The built-in ops as eager PyTorch computes them, and their typical arguments."""

import torch
import torch.nn.functional as F


def rotate_half(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def compute_cross_entropy(logits, target):
    losses = F.cross_entropy(logits.flatten(0, -2), target.flatten(), reduction="none")
    return losses.view(target.shape)


def round_straight_through(x):
    return (x.round() - x * (x.abs() <= 1)).detach() + x * (x.abs() <= 1)


def normalize_rms(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


#: For each op, its reference and a letter for each argument; see `make_arguments`.
CASES = {
    "swiglu": (lambda gate, up: F.silu(gate) * up, "xx"),
    "geglu": (lambda gate, up: F.gelu(gate) * up, "xx"),
    "bias_gelu": (lambda x, bias: F.gelu(x + bias), "xw"),
    "softcap": (lambda x: torch.tanh(x / 30) * 30, "x"),
    "round_ste": (round_straight_through, "x"),
    "rotary_embedding": (rotate_half, "xpp"),
    "scaled_masked_softmax": (
        lambda x, mask: x.masked_fill(mask, -torch.inf).softmax(-1),
        "xm",
    ),
    "cross_entropy": (compute_cross_entropy, "xt"),
    "rms_norm": (normalize_rms, "xw"),
    "add_rms_norm": (lambda x, y, w: (normalize_rms(x + y, w), x + y), "xxw"),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b), "xww"),
}


def make_arguments(name, shape, dtype, device):
    """x: an activation. w: a weight. p: a table of positions. m: a mask. t: classes."""

    def make_argument(letter):
        if letter == "m":
            mask = torch.rand(shape, device=device) < 0.3
            return mask.index_fill(-1, torch.tensor(0, device=device), False)
        if letter == "t":
            return torch.randint(shape[-1], shape[:-1], device=device)
        size = {"x": shape, "w": shape[-1:], "p": shape[-2:]}[letter]
        return torch.randn(
            size, dtype=dtype, device=device, requires_grad=letter != "p"
        )

    return list(map(make_argument, CASES[name][1]))
