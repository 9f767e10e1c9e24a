"""Draws formulas and their inputs from a seed, and runs the formulas in eager PyTorch."""

import textwrap

import torch

INPUT_NAMES = ("a", "b", "c")
_GAIN = 0.7
#: In a template, {x} and {y} are tensors, {dim} is a dimension of {x}, and {dims} a list of them.
_UNARY = (
    *("tanh({x})", "sigmoid({x})", "silu({x})", "erf({x})", "sin({x})", "gelu({x})"),
    *("-{x}", "abs({x})", "relu({x})", "clamp({x}, -0.75, 1.25)", "1 - {x}"),
    *("exp(-abs({x}))", "rsqrt({x} ** 2 + 1)", "log1p({x} ** 2)"),
    *("{x} * gain", "sigmoid({x}) ** gain", "{x} * detach({x})"),
    *("asinh({x})", "nan_to_num(where({x} > 1, inf, {x}), 0.0, 2.0)"),
    *("tanh({x}) if gain > 0.5 else {x}", "{x} * 2 if gain == 1 else sin({x})"),
)
_BINARY = (
    *("{x} + {y}", "{x} - {y}", "{x} * {y}") * 3,
    *("{x} / (2 + {y} ** 2)", "maximum({x}, {y})", "where(b > 0, {x}, {y})"),
    "where({y} > 0.1, tanh({x}), 0)",
    "{x} * sum({y} > 0.1, [-1], True)",
    "{x} * full({y}.shape, 1.5, dtype=a.dtype)",
)
_REDUCTIONS = (
    *("sum({x}, {dims}, {keepdim})", "mean({x}, {dims}, {keepdim})") * 3,
    *("sum({x})", "mean({x})", "mean({x}, {dims}, {keepdim})[..., None]"),
    *("amax({x}, {dims}, {keepdim})", "amin({x}, {dims}, {keepdim})"),
    "var({x}, {dims}, correction=0, keepdim={keepdim})",
    "logsumexp({x}, {dims}, {keepdim})",
    "norm(1 + {x} ** 2, 2, {dims}, {keepdim})",
    *("softmax({x}, {dim})", "log_softmax({x}, {dim})"),
    *("max({x}, {dim}, {keepdim})[0]", "min({x}, {dim}, {keepdim})[0]"),
    "gather({x}, {dim}, argmax(-{x}, {dim}, True))",
    "gather(log_softmax({x}, -1), -1, (amax({x}, [-1], True) > 0).long() * 0)",
    "{x} - mean({x}, {dims}, True) if gain < 2 else {x}",
)
_REARRANGEMENTS = (
    *("{x}[..., :1]", "{x}[..., 1:]", "{x}[..., 0]", "{x}[..., None]"),
    *("cat([{x}[..., 1:], -{x}[..., :1]], -1)", "cat([{x}, {y}], -1)"),
    *("cumsum({x}, {dim})", "transpose({x}, {dim}, -1)"),
)


def _compute_variance(x, dims, **options):
    """For `dims=[]`, PyTorch's gradient is `x.numel()` times too large. None means the same."""
    return torch.var(x, dims or None, **options)


_NAMESPACE = {**vars(torch.nn.functional), **vars(torch)}
_NAMESPACE |= {"gain": _GAIN, "var": _compute_variance}


def run_eager(formula, *inputs):
    """Run the text of `formula` as Python, and return its outputs as a tuple."""
    variables = dict(zip(INPUT_NAMES, inputs, strict=True))
    exec(formula, _NAMESPACE, variables)
    return tuple(variables[name] for name in ("out", "extra") if name in variables)


def format_spec(name, formula):
    outputs = "Tensor(out), Tensor(extra)" if "extra =" in formula else "Tensor(out)"
    return (
        f"- op: {name}\n  args: (Tensor a, Tensor b, Tensor c, double gain = {_GAIN})\n"
        f"  output: {outputs}\n  composite: |\n{textwrap.indent(formula, '    ')}\n"
    )


def _draw_dims(random, rank):
    """The last dimensions, which fuse, or any subset, written with either sign."""
    if random.random() < 0.4:
        return [-1]
    if rank > 1 and random.random() < 0.4:
        return random.choice([[-2, -1], [-1, -2], [rank - 1], [rank - 2, -1]])
    dims = [dim for dim in range(rank) if random.random() < 0.5]
    return [random.choice([dim, dim - rank]) for dim in dims]


def _draw_expression(random, variables, unused_names):
    templates = random.choices(
        [_UNARY, _BINARY, _REDUCTIONS, _REARRANGEMENTS], weights=[2, 5, 4, 1]
    )[0]
    operands = [random.choice([*variables, *unused_names * 4]) for _ in range(2)]
    rank = variables[operands[0]].dim()
    template = random.choice(templates)
    expression = template.format(
        x=operands[0],
        y=operands[1],
        dim=random.choice([-1, random.randint(-rank, max(rank - 1, 0))]),
        dims=_draw_dims(random, rank),
        keepdim=random.random() < 0.65,
    )
    return expression, operands[: 1 + ("{y}" in template)]


def draw_formula(random):
    """Return statements that assign `out`, and sometimes a second output `extra`.

    They are valid at least for three inputs of the shape (3, 3, 3).
    """
    shape = random.choice([(2, 3), (2, 3, 4), (3, 3), (3, 3, 3)])
    variables = {name: torch.ones(shape) for name in INPUT_NAMES}
    statements, unused_names, statement_count = [], [], random.randint(3, 8)
    while len(statements) < statement_count:
        expression, operands = _draw_expression(random, variables, unused_names)
        name = f"v{len(statements)}"
        try:
            variables[name] = eval(expression, _NAMESPACE, variables)
        except (RuntimeError, IndexError):
            continue
        statements.append(f"{name} = {expression}")
        unused_names = [n for n in unused_names if n not in operands] + [name]
    if random.random() < 0.3:
        statements.append(f"extra = {random.choice(list(variables)[3:])} * gain")
    terms = [*unused_names, *random.sample(INPUT_NAMES, random.randint(0, 1))]
    statements.append(f"out = {random.choice([' * ', ' + ']).join(terms)}")
    formula = "\n".join(statements)
    try:
        run_eager(formula, *[torch.ones(3, 3, 3)] * 3)
    except (RuntimeError, IndexError):
        return draw_formula(random)
    return formula


def draw_shape(random):
    """A shape of rank 0 to 4. Some are square, which lets more formulas broadcast."""
    rank = random.choice([0, 1, 2, 2, 2, 3, 3, 3, 4])
    if random.random() < 0.3:
        return [random.choice([1, 2, 3, 5])] * rank
    leading_sizes = random.choices([0, 1, 2, 3, 7], [1, 3, 4, 4, 2], k=rank)[1:]
    width = random.choice([0, 1, 1, 2, 3, 7, 16, 17, 33, 100, 1030])
    return [*leading_sizes, width][:rank]


def draw_tensor(random, shape, broadcast_rate):
    """A float64 tensor that broadcasts to `shape`, with gaps, an offset or permuted strides."""
    if random.random() < broadcast_rate:
        shape = [random.choice([1, size]) for size in shape]
        shape = shape[random.choice([0, random.randint(0, len(shape))]) :]
    layouts = ["dense", "dense", "gaps", "offset", "permuted"]
    match random.choice(layouts) if shape else "dense":
        case "gaps":
            return _draw_normal([*shape[:-1], shape[-1] * 2])[..., ::2]
        case "offset":
            return _draw_normal([*shape[:-1], shape[-1] + 3])[..., 3:]
        case "permuted":
            return _draw_normal(shape[::-1]).permute(*reversed(range(len(shape))))
    return _draw_normal(shape)


def _draw_normal(shape):
    return torch.randn(shape, dtype=torch.float64)


def draw_inputs(random):
    """Three tensors that broadcast together, of which some require grad."""
    shape, broadcast_rate = draw_shape(random), random.choice([0, 0.4, 0.7])
    inputs = [draw_tensor(random, shape, broadcast_rate) for _ in INPUT_NAMES]
    for tensor in random.sample(inputs, random.randint(1, len(inputs))):
        tensor.requires_grad_()
    return inputs
