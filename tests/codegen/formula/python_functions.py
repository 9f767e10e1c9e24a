"""PyTorch functions whose bodies are formulas too. Each is the oracle of its own op."""

import ast
import inspect
import math
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.support.compare import make_sample


class Case(NamedTuple):
    function: Callable
    spec: str
    #: The arguments of each call. A tuple stands for a float tensor of that shape.
    calls: tuple[list, ...]


CASES = {}


def register_case(args, *calls, output_count=1, cases=CASES):
    def register(function):
        body = ast.parse(inspect.getsource(function)).body[0].body
        formula = textwrap.indent("\n".join(map(ast.unparse, body)), "    ")
        outputs = ", ".join(f"Tensor(out{index})" for index in range(output_count))
        spec = (
            f"- op: {function.__name__}\n  args: {args}\n  output: {outputs}\n"
            f"  composite: |\n{formula}\n"
        )
        cases[function.__name__] = Case(function, spec, calls)
        return function

    return register


def make_arguments(call):
    return [
        (
            make_sample(*value, phase=index + 1).detach().requires_grad_()
            if isinstance(value, tuple)
            else value
        )
        for index, value in enumerate(call)
    ]


@register_case(
    "(Tensor x, float probability, bool training)",
    [(6, 3, 2), 0.4, True],
    [(6, 3), 0.4, False],
)
def drop_path(x, probability, training):
    """An early return, tuple arithmetic, and a draw under a condition."""
    if probability == 0.0 or not training:
        return x
    shape = (x.shape[0],) + (1,) * (x.ndim - 1)
    return x.square() * x.new_empty(shape).bernoulli_(1 - probability).div_(
        1 - probability
    )


@register_case(
    "(Tensor mean, Tensor scale, float p)", *([(3, 4), (3, 4), p] for p in (0.0, 0.3))
)
def sample_latent(mean, scale, p):
    """The last draw is read first, and one is never read."""
    gate = torch.rand_like(mean)
    _ = torch.rand(5)
    noise = torch.randn_like(scale)
    return F.dropout(noise * scale + mean, p) ** 2 * gate


@register_case(
    "(Tensor x, Tensor? weight, float? scale)",
    [(3, 4), (4,), None],
    [(3, 4), None, 0.0],
    [(4,), None, 2.0],
)
def call_closures(x, weight, scale):
    offset = 1.0

    def normalize(t: torch.Tensor, eps=1e-3, *, centered: bool = False):
        if centered:
            t = t - t.mean(axis=-1, keepdims=True)
            if t.ndim == 1:
                return t, None
        return t * (t.square().mean(-1, True) + eps).rsqrt() + offset, None

    def apply_all(value, *functions):
        first, second = functions
        return second(first(value))

    offset = 2.0
    scale = scale or x.size(-1) ** -0.5
    y, _ = normalize(x, centered=True)
    y = apply_all(y, lambda t: t * weight, F.silu) if weight is not None else y
    low, high = map(lambda t: t * scale, y.chunk(2, -1))  # noqa: C417
    return low * high + normalize(high, 0.1)[0]


@register_case("(Tensor x, str name)", [(2, 3), "gelu"], [(2, 3), "square"])
def select_by_name(x, name):
    def scale(t):  # noqa: RET503
        if name == "gelu":
            return t * 2
        if name == "square":
            return t * 3

    activation = {"gelu": F.gelu, "square": lambda t: t * t}[name]
    if name == "gelu":
        gain = 2.0
    elif name == "square":
        gain = 0.5
    options = {"dtype": x.dtype, "device": x.device}
    terms = {"a": scale(activation(x)), "b": torch.ones(1, *x.shape[-2:], **options)}
    weights = {"a": gain, "b": 3}
    return sum(weights[key] * value for key, value in terms.items())


@register_case("(Tensor x, int bits)", [(2, 3, 8), 4], [(8,), 9], output_count=2)
def quantize_groups(x, bits):
    low, high = -(2 ** (bits - 1)), (1 << (bits - 1)) - 1
    *leading, width = x.shape
    groups = x.view(*leading, width // 2 ** (bits % 3), -1)
    with torch.no_grad():
        same = groups
        peak = groups.abs().max(dim=-1, keepdim=True)
        scale = peak.values.clamp(min=torch.finfo(x.dtype).eps) / high
    codes = (same / scale).round().to(torch.int32).clamp(low, high)
    return (same * scale * codes).flatten(-2), codes


@register_case("(Tensor x)", [(3, 4)])
def recompute_under_no_grad(x):
    def square(t):
        return t * t

    values = [x.exp(), torch.sin(x), x * x, -x, x[0], x.T, x.max(-1)[0], x + 1]
    scale = torch.ones_like(x)
    with torch.no_grad():
        scale.mul_(2)
        scale[0].add_(x[0])
        peak, _ = x.max(-1)
        shifted = x * 1
        shifted += 1
        function = torch.sin
        copies = [x.exp(), function(x), square(x), -x, x[0], x.T, peak, shifted]
        aliases = list(values[1:])
        first = values[0]
    return scale * sum(
        (value * copy.cos() * alias.sin()).sum()
        for value, copy, alias in zip(values, copies, [first, *aliases], strict=True)
    )


@register_case("(Tensor x, bool flag)", [(3, 4), True], [(2, 4), False])
def select_under_no_grad(x, flag):
    rows = x.unbind(0)
    selected = x.tanh() if flag else x.exp()
    mapped = [row.exp() for row in rows]
    with torch.no_grad():
        selected_copy = x.tanh() if flag else x.exp()
        mapped_copy = [row.exp() for row in rows]
        aliases = rows[1:]
    products = [a * b.sin() for a, b in zip(mapped, mapped_copy, strict=True)]
    return selected * selected_copy.sin() * torch.stack(products) * aliases[0]


@register_case("(Tensor x)", [(2, 8)], [(3, 1)])
def transform_hadamard(x):
    shape, size = x.shape, x.shape[-1]
    for level in range(int(math.log2(size))):
        pairs = x.reshape(-1, size // 2 ** (level + 1), 2, 2**level)
        a, b = pairs[:, :, 0], pairs[:, :, 1]
        x = torch.stack((a + b, a - b), dim=2)
    return x.reshape(shape).sin()


@register_case("(Tensor x, float m, int n)", [(3,), 2.5, 7], [(3,), -3.5, 2])
def compute_with_numbers(x, m, n):
    quotient, remainder = divmod(n, 3)
    numbers = [m // 2, m % -2, round(m), math.cos(m), math.log(n, 2), math.atan2(m, n)]
    numbers = [*numbers, max(m, n, 3), quotient, remainder, 2**-n, math.e, 2**10]
    kernel = torch.tensor([[1, 0, -1], [2, 0, n]]).to(x)
    kernel = (
        kernel + torch.tensor([[i * k for i in range(len(x))] for k in range(n)])[-1]
    )
    kernel = kernel / sum(m * k for k in range(n))
    return (x * kernel).sin().sum() * x.new_tensor(numbers)


@register_case("(Tensor x, int count)", [(2, 3), 3])
def encode_positions(x, count):
    frequencies = 2.0 ** torch.arange(count, dtype=x.dtype)
    return torch.cat(
        [f(x * band) for band in frequencies for f in (torch.sin, torch.cos)]
    )


@register_case("(Tensor angles, Tensor labels)", [(3, 2), torch.tensor([1, 0])])
def write_in_place(angles, labels):
    def project(axis, angle):
        if axis == "X":
            return angle.cos()
        if axis == "Y":
            return angle.sin()
        raise ValueError(f"unknown axis {axis}")

    y = torch.stack([project(a, b) for a, b in zip("XY", angles, strict=False)]) * 2
    with torch.no_grad():
        target = torch.zeros_like(y).fill_(0.1)
        target.scatter_(1, labels[:, None], 0.9)
    y.add_(target).masked_fill_(target > 0.5, 1.0)
    y[0].mul_(3)
    gram = y @ y.T
    gram.diagonal().mul_(2)
    outer = y * y
    outer.fill_diagonal_(-1.0)
    shape = list(outer.shape)
    shape[1:] = [1, -1]
    for function in (torch.sin, lambda t: t * torch.Tensor([2, 3])):
        gram = function(gram)
    return (gram * outer).view(shape)


@register_case(
    "(Tensor x, int n, float rate, str? mode)",
    [(2, 3), 3, 0.5, None],
    [(2, 3), 3, 1.0, "sum"],
)
def check_arguments(x, n, rate, mode):
    def check_rank(tensor, rank):
        assert tensor.ndim == rank, f"expected {rank} dimensions, got {tensor.shape}"

    check_rank(x, 2)
    assert 0 < rate <= 1, f"""rate={rate:.2f}, or {rate}; \\ " */ {{}} é"""
    if x.shape[1] != n:
        raise IndexError(f"{tuple(x.shape)} {list(x.shape[1:])} {x.dtype} {n > 0}")
    if mode not in (None, "sum"):
        raise ValueError(f"unknown mode {mode!r}")
    if x.max().item() >= 100 or not (x == x).all():
        raise ValueError("x must be less than 100")
    return (x * rate).tanh() * x
