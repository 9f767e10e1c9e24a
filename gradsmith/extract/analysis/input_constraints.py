"""Constrains input metadata so that randomly sampled inputs are valid for a program."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gradsmith.extract.analysis.value_ranges import (
    COPY_OPS,
    NONNEGATIVE,
    UNBOUNDED,
    Interval,
    get_value_range,
    propagate_ranges,
)
from gradsmith.extract.format.program import VIEW, Call, Program
from gradsmith.extract.format.tensor_meta import TensorMeta

#: GraphNet's loader clamps sampled floats to this magnitude.
_MAX_FLOAT = 100.0
_MAX_INTEGER = 2**31 - 2
_ALL_TRUE: Interval = (1, 1)
_NONNEGATIVE_ARGUMENT_INDICES = {
    "sqrt": 0,
    "rsqrt": 0,
    "log": 0,
    "native_batch_norm": 4,
    "_native_batch_norm_legit_functional": 4,
    "native_batch_norm_backward": 4,
}
_INDEXED_ALONG_DIM = frozenset(
    [
        "gather",
        "index_select",
        "index_add",
        "index_copy",
        "index_fill",
        "scatter",
        "scatter_add",
        "scatter_reduce",
    ]
)


def annotate_value_ranges(program: Program) -> Program:
    """Return a copy of `program` with inferred bounds for each result."""
    ranges, values = propagate_ranges(program), dict(program.values)
    for call in program.calls:
        mean = std = None
        if call.kind == VIEW:
            source = values[call.inputs[0]]
            mean, std = source.mean, source.std
        for name in filter(None, call.results):
            low, high = (
                bound if math.isfinite(bound) else None for bound in ranges[name]
            )
            values[name] = values[name]._replace(
                mean=mean, std=std, min_val=low, max_val=high
            )
    return replace(program, values=values)


def constrain_inputs(program: Program, has_inferred_bounds: bool) -> list[TensorMeta]:
    """Return the input metadata, with bounds narrowed to what the calls accept.

    Set `has_inferred_bounds` if the bounds come from interval analysis. That analysis
    ignores correlations between inputs, so an index computed from several inputs may be
    out of range. Such inputs are then fixed at their value nearest to zero.
    """
    constraints = _propagate_constraints(program)
    metas = {
        name: _constrain_meta(program.values[name], constraints.get(name, UNBOUNDED))
        for name in program.inputs
    }
    if has_inferred_bounds and program.dynamic_values:
        # A mask-dependent size is recorded at its maximum: an all-true mask.
        for name, meta in metas.items():
            if meta.dtype == "torch.bool" and constraints.get(name) == _ALL_TRUE:
                metas[name] = meta._replace(data=[True] * meta.numel)
    computed_indices = [
        name
        for call in program.calls
        if call.kind != VIEW and call.op not in COPY_OPS
        for name in call.results
        if name in constraints and program.values[name].is_integer
    ]
    if has_inferred_bounds and computed_indices:
        ranges = propagate_ranges(replace(program, values=program.values | metas))
        unsafe_indices = [
            name
            for name in computed_indices
            if _apply_constraint(ranges[name], constraints[name]) != ranges[name]
        ]
        dependencies = {
            name for call in program.prune(unsafe_indices).calls for name in call.inputs
        }
        for name in dependencies.intersection(metas):
            if metas[name].is_integer:
                low, high = get_value_range(metas[name])
                nearest_zero = min(max(0, low), high)
                metas[name] = _constrain_meta(metas[name], (nearest_zero, nearest_zero))
    return list(metas.values())


def _propagate_constraints(program: Program) -> dict[str, Interval]:
    """Return the range that the uses of each value require, transitively."""
    constraints: dict[str, Interval] = {}
    for call in reversed(program.calls):
        operand_constraints = list(_iter_operand_constraints(call, program.values))
        for constraint in [
            constraints[name] for name in call.results if name in constraints
        ]:
            if call.kind == VIEW or call.op in COPY_OPS:
                operand_constraints.append((call.args[0], constraint))
            elif call.op == "cat":
                operand_constraints += [
                    (element, constraint) for element in call.args[0]
                ]
            elif (
                call.op == "add" and constraint == NONNEGATIVE and len(call.inputs) == 1
            ):
                operand_constraints.append(
                    (call.inputs[0], constraint)
                )  # variance + epsilon
        for name, constraint in operand_constraints:
            constraints[name] = _apply_constraint(
                constraints.get(name, UNBOUNDED), constraint
            )
    return constraints


def _iter_operand_constraints(
    call: Call, values: dict[str, TensorMeta]
) -> Iterator[tuple[str, Interval]]:
    """Yield the name and the valid range of each constrained operand of `call`."""
    op, args = call.op, call.args
    if op in _NONNEGATIVE_ARGUMENT_INDICES:
        if args[_NONNEGATIVE_ARGUMENT_INDICES[op]] in values:
            yield args[_NONNEGATIVE_ARGUMENT_INDICES[op]], NONNEGATIVE
    elif op == "pow" and type(args[1]) is float and not args[1].is_integer():
        yield args[0], NONNEGATIVE
    elif op == "embedding":
        yield args[1], (0, values[args[0]].shape[0] - 1)
    elif op == "embedding_dense_backward" and type(args[2]) is int:
        yield args[1], (0, args[2] - 1)
    elif op in _INDEXED_ALONG_DIM:
        yield args[2], (0, (values[args[0]].shape or (1,))[args[1]] - 1)
    elif op in ("index", "index_put", "_unsafe_index", "_unsafe_index_put"):
        for index, size in zip(args[1], values[args[0]].shape, strict=False):
            if index is not None:
                yield index, (
                    (-size, size - 1) if values[index].is_integer else _ALL_TRUE
                )
    elif op in ("masked_select", "masked_scatter", "nonzero"):
        if values[mask := args[op != "nonzero"]].dtype == "torch.bool":
            yield mask, _ALL_TRUE
    elif op in ("nll_loss_forward", "nll_loss_backward"):
        log_probabilities, target = args[op == "nll_loss_backward" :][:2]
        yield target, (0, values[log_probabilities].shape[-1] - 1)


def _apply_constraint(interval: Interval, constraint: Interval) -> Interval:
    """Intersect `interval` with `constraint`.

    Return `constraint` if they are disjoint.
    """
    low, high = max(interval[0], constraint[0]), min(interval[1], constraint[1])
    return (low, high) if low <= high else constraint


def _constrain_meta(meta: TensorMeta, constraint: Interval) -> TensorMeta:
    """Return `meta` adjusted so that the loader samples within `constraint`."""
    if meta.data is not None or meta.dtype == "torch.bool":
        return meta
    if "complex" in meta.dtype:
        return meta._replace(mean=0.0, std=1.0, min_val=None, max_val=None)
    low, high = _apply_constraint(get_value_range(meta), constraint)
    if meta.is_integer:
        low = math.ceil(low) if low >= -_MAX_INTEGER else int(min(high, 0))
        high = max(low, math.floor(high) if high <= _MAX_INTEGER else 0)
        if "uint" in meta.dtype:  # The loader preserves this dtype only if std is 0.
            return meta._replace(
                mean=max(low, min(high, 1)), std=0, min_val=None, max_val=None
            )
        return meta._replace(mean=None, std=None, min_val=low, max_val=high)
    low, high = (min(max(bound, -_MAX_FLOAT), _MAX_FLOAT) for bound in (low, high))
    mean, std = meta.mean, meta.std
    if mean is None or not low <= mean <= high:
        start = max(low, min(high - 2, -1))
        std = (min(high, start + 2) - start) / 2
        mean = start + std
    if std is None or not math.isfinite(std):
        std = 0.1
    min_val, max_val = (
        None if abs(bound) == _MAX_FLOAT else bound for bound in (low, high)
    )
    return meta._replace(mean=mean, std=std, min_val=min_val, max_val=max_val)
