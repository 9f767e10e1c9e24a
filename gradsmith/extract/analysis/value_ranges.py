"""Interval analysis: computes bounds on the elements of each value of a program."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from gradsmith.extract.format.program import VIEW, Call, Program
from gradsmith.extract.format.tensor_meta import TensorMeta

type Interval = tuple[float, float]
UNBOUNDED: Interval = (-math.inf, math.inf)
NONNEGATIVE: Interval = (0, math.inf)
_UNIT_INTERVAL: Interval = (0, 1)

#: Ops whose first result consists of elements of the first argument.
COPY_OPS = frozenset(
    [
        "clone",
        "_to_copy",
        "index",
        "gather",
        "index_select",
        "embedding",
        "repeat",
        "roll",
        "flip",
    ]
)
#: Ops whose first result lies within the range of the first argument.
_RANGE_PRESERVING_OPS = frozenset(
    [
        "mean",
        "amax",
        "amin",
        "max",
        "min",
        "sort",
        "topk",
        "_adaptive_avg_pool2d",
        "upsample_nearest2d",
        "upsample_bilinear2d",
        "max_pool2d_with_indices",
        "max_pool3d_with_indices",
        "adaptive_max_pool2d",
        "adaptive_max_pool3d",
    ]
)
_CONSTANT_RANGE_GROUPS: list[tuple[str, list[Interval]]] = [
    ("sigmoid hardsigmoid _softmax _safe_softmax bernoulli rand eye", [_UNIT_INTERVAL]),
    ("tanh sin cos erf sign", [(-1, 1)]),
    ("_log_softmax", [(-math.inf, 0)]),
    ("zeros zeros_like new_zeros", [(0, 0)]),
    ("ones ones_like new_ones", [(1, 1)]),
    ("abs exp sqrt rsqrt relu softplus nonzero", [NONNEGATIVE]),
    ("var std var_mean std_mean norm linalg_vector_norm", [NONNEGATIVE]),
    ("_fused_rms_norm _weight_norm_interface", [UNBOUNDED, NONNEGATIVE]),
    (
        "native_layer_norm native_group_norm native_batch_norm",
        [UNBOUNDED, UNBOUNDED, NONNEGATIVE],
    ),
    ("_native_batch_norm_legit", [UNBOUNDED, UNBOUNDED, NONNEGATIVE]),
    (
        "_native_batch_norm_legit_functional",
        [UNBOUNDED, UNBOUNDED, NONNEGATIVE, UNBOUNDED, NONNEGATIVE],
    ),
]
_CONSTANT_RANGES = {
    op: ranges for ops, ranges in _CONSTANT_RANGE_GROUPS for op in ops.split()
}
#: For ops that return indices: the position and the default of the `dim` argument.
_INDEX_DIM_ARGUMENTS = {
    "argmax": (1, None),
    "argmin": (1, None),
    "max": (1, None),
    "min": (1, None),
    "sort": (1, -1),
    "topk": (2, -1),
}


def get_value_range(meta: TensorMeta) -> Interval:
    if meta.dtype == "torch.bool":
        return _UNIT_INTERVAL
    if meta.data and "complex" not in meta.dtype:
        return min(meta.data), max(meta.data)
    return (
        -math.inf if meta.min_val is None else meta.min_val,
        math.inf if meta.max_val is None else meta.max_val,
    )


def propagate_ranges(program: Program) -> dict[str, Interval]:
    """Return the range of every value of `program`, given those of its inputs."""
    values = program.values
    ranges = {name: get_value_range(values[name]) for name in program.inputs}

    def get_range(argument: Any) -> Interval:
        if type(argument) is str:
            return ranges.get(argument, UNBOUNDED)
        return (argument, argument) if isinstance(argument, int | float) else UNBOUNDED

    for call in program.calls:
        result_ranges = _infer_result_ranges(call, get_range, values)
        for index, name in enumerate(call.results):
            if name is not None:
                low, high = (
                    result_ranges[index] if index < len(result_ranges) else UNBOUNDED
                )
                if values[name].dtype == "torch.bool":
                    low, high = _UNIT_INTERVAL
                # The comparison is false for a NaN bound, such as inf - inf.
                ranges[name] = (low, high) if low <= high else UNBOUNDED
    return ranges


def _infer_result_ranges(
    call: Call, get_range: Callable[[Any], Interval], values: dict[str, TensorMeta]
) -> list[Interval]:
    """Return the ranges of the leading results of `call`. The others are unbounded."""
    op, args = call.op, call.args
    if call.kind == VIEW or op in COPY_OPS:
        return [get_range(args[0])] * len(call.results)
    if op in _CONSTANT_RANGES:
        return _CONSTANT_RANGES[op]
    if op in _RANGE_PRESERVING_OPS or op in _INDEX_DIM_ARGUMENTS:
        index_range = (0, _count_indices(call, values[args[0]].shape) - 1)
        return (
            [get_range(args[0]), index_range]
            if op in _RANGE_PRESERVING_OPS
            else [index_range]
        )
    if op in ("cat", "stack"):
        return [_join_intervals(map(get_range, args[0]))]
    if op in ("sum", "cumsum"):
        return [_multiply_intervals(get_range(args[0]), (0, values[args[0]].numel))]
    if op == "arange":
        start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        low, high = _join_intervals([get_range(start), get_range(end)])
        return [
            (low, high - 1) if step == 1 and type(high - low) is int else (low, high)
        ]
    if op in ("clamp", "clamp_min"):
        operand, minimum, maximum = (*args, None, None)[:3]
        minimum = -math.inf if minimum is None else minimum
        maximum = math.inf if maximum is None else maximum
        return [
            _clamp_interval(get_range(operand), get_range(minimum), get_range(maximum))
        ]
    if op in _TRANSFER_FUNCTIONS and call.kwargs.get("alpha", 1) == 1:
        if op == "mul" and args[0] == args[1]:
            return [NONNEGATIVE]
        return [_TRANSFER_FUNCTIONS[op](*map(get_range, args))]
    return []


def _count_indices(call: Call, shape: tuple[int, ...]) -> int:
    """Return the exclusive upper bound of the indices that `call` returns."""
    if "max_pool" in call.op:
        return math.prod(shape[-3:] if "3d" in call.op else shape[-2:])
    position, default = _INDEX_DIM_ARGUMENTS.get(call.op, (len(call.args), None))
    dim = call.kwargs.get(
        "dim", call.args[position] if position < len(call.args) else default
    )
    return shape[dim] if type(dim) is int and shape else math.prod(shape)


def _join_intervals(ranges: Iterable[Interval]) -> Interval:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def _subtract_intervals(left: Interval, right: Interval) -> Interval:
    return left[0] - right[1], left[1] - right[0]


def _multiply_intervals(left: Interval, right: Interval) -> Interval:
    corners = [a * b if a and b else 0 for a in left for b in right]
    return min(corners), max(corners)


def _compute_reciprocal(interval: Interval) -> Interval:
    if interval[0] < 0 or interval[1] == 0:
        return UNBOUNDED
    return 1 / interval[1], 1 / interval[0] if interval[0] else math.inf


def _compute_power(base: Interval, exponent: Interval) -> Interval:
    is_even = exponent[0] == exponent[1] and exponent[0] % 2 == 0
    return NONNEGATIVE if is_even or base[0] >= 0 else UNBOUNDED


def _clamp_interval(interval: Interval, low: Interval, high: Interval) -> Interval:
    return min(max(interval[0], low[0]), high[0]), min(
        max(interval[1], low[1]), high[1]
    )


_TRANSFER_FUNCTIONS: dict[str, Callable[..., Interval]] = {
    "add": lambda x, y, *alpha: UNBOUNDED if alpha else (x[0] + y[0], x[1] + y[1]),
    "sub": lambda x, y, *alpha: UNBOUNDED if alpha else _subtract_intervals(x, y),
    "rsub": lambda x, y, *alpha: UNBOUNDED if alpha else _subtract_intervals(y, x),
    "neg": lambda x: (-x[1], -x[0]),
    "mul": _multiply_intervals,
    "div": lambda x, y: _join_intervals(
        [(0, 0), _multiply_intervals(x, _compute_reciprocal(y))]
    ),
    "reciprocal": _compute_reciprocal,
    "pow": _compute_power,
    "hardtanh": lambda x, low=(-1, -1), high=(1, 1): _clamp_interval(x, low, high),
    "maximum": lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "minimum": lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
    "where": lambda condition, x, y: _join_intervals([x, y]),
    "masked_fill": lambda x, mask, value: _join_intervals([x, value]),
    "full": lambda shape, value: value,
    "full_like": lambda reference_tensor, value: value,
    "scalar_tensor": lambda value: value,
}
