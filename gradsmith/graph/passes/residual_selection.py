"""Selects the forward values that the backward recomputes instead of saving."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.operators import parse_op_names
from gradsmith.graph.ir.traversal import get_storage_owner
from gradsmith.graph.passes.cost_model import (
    CALL_COST,
    MATMUL_OPS,
    count_elements,
    estimate_cost,
    estimate_passes,
)
from gradsmith.graph.passes.rematerialization import (
    get_rematerialization_inputs,
    has_batch_statistics,
)

# Costs are counted in elements of one pass over memory.
#: The fraction of a training step's estimated cost that recomputation may add.
COST_BUDGET = 0.12
#: Smaller values are always saved: the call overhead outweighs the memory.
MIN_BYTES = 8192
#: The same limit under Inductor, whose calls are cheap and which cannot fuse a matrix product.
MIN_COMPILED_BYTES = 256 << 10
#: Limits on recomputing one value, regardless of the remaining budget.
_MAX_CALLS, _MAX_PASSES = 6, 20
#: Values that take more passes, such as a product with an inner size of 256, may add
#: only this fraction of the step's cost, and must have `_MIN_EXPENSIVE_BYTES`.
_CHEAP_PASSES, _EXPENSIVE_COST_BUDGET = 12, 0.02
_MIN_EXPENSIVE_BYTES = 256 << 10
#: The other operators that may be recomputed, and their passes over memory.
_RECOMPUTE_PASSES = {
    name: passes
    for passes, names in (
        (1, "add sub mul div neg relu hardtanh clamp clone _to_copy masked_fill"),
        (2, "embedding rsub where leaky_relu constant_pad_nd cat pow"),
        (3, "native_layer_norm native_group_norm _softmax _safe_softmax"),
        (3, "silu sigmoid gelu hardswish tanh"),
    )
    for name in parse_op_names(names)
}


class _Plan(NamedTuple):
    bytes_per_cost: float
    cost: int
    values: list[Value]
    is_expensive: bool


def select_rematerialized_values(
    backward_inputs: Iterable[Value],
    all_nodes: Sequence[Node],
    parameters: Collection[Value],
    excluded_values: Iterable[Value],
    is_compiled: bool = False,
) -> set[Value]:
    """Return the values to recompute, within `COST_BUDGET` of the cost of `all_nodes`.

    `excluded_values` are neither recomputed nor added to the saved values. With
    `is_compiled`, neither small values nor matrix products are recomputed.
    """
    residuals = dict.fromkeys(
        get_storage_owner(value) for value in backward_inputs if value.layout
    )
    excluded_storages = {get_storage_owner(value) for value in excluded_values}
    plans = [
        plan
        for value in residuals
        if value.node is not None
        and value not in excluded_storages
        and _count_bytes(value) >= (MIN_COMPILED_BYTES if is_compiled else MIN_BYTES)
        and (
            plan := _plan_rematerialization(
                value, residuals, parameters, excluded_storages
            )
        )
        and not (is_compiled and any(map(_is_matmul_result, plan.values)))
    ]
    if not plans:
        return set()
    # Among equal plans, those that the backward reads last free memory for the longest.
    plans.reverse()
    plans.sort(key=lambda plan: -plan.bytes_per_cost)
    step_cost = sum(map(estimate_cost, all_nodes))
    budget, expensive_budget = (
        COST_BUDGET * step_cost,
        _EXPENSIVE_COST_BUDGET * step_cost,
    )
    selected_values: set[Value] = set()
    for plan in plans:
        expensive_cost = plan.cost * plan.is_expensive
        if plan.cost <= budget and expensive_cost <= expensive_budget:
            budget -= plan.cost
            expensive_budget -= expensive_cost
            selected_values.update(plan.values)
    return selected_values


def _plan_rematerialization(
    target: Value,
    residuals: Collection[Value],
    parameters: Collection[Value],
    excluded_storages: set[Value],
) -> _Plan | None:
    """Plan to recompute `target` from saved or small values; return None if too costly."""
    target_bytes = saved_bytes = _count_bytes(target)
    values: list[Value] = []
    work, stack = 0, [target]
    while stack:
        value = stack.pop()
        passes = _get_recompute_passes(value)
        if passes is None or len(values) == _MAX_CALLS:
            return None
        values.append(value)
        work += passes * count_elements(value)
        owners = (
            get_storage_owner(operand)
            for operand in get_rematerialization_inputs(value)
            if operand.layout
        )
        for owner in dict.fromkeys(owners):
            if owner in residuals or owner in parameters or owner in values + stack:
                continue
            if owner in excluded_storages or (
                owner.node is None and owner.literal is None
            ):
                return None
            if 2 * _count_bytes(owner) <= target_bytes:
                saved_bytes -= _count_bytes(owner)
            else:
                stack.append(owner)
    if 2 * saved_bytes < target_bytes or work > _MAX_PASSES * count_elements(target):
        return None
    cost = work + CALL_COST * len(values)
    is_expensive = work > _CHEAP_PASSES * count_elements(target)
    if is_expensive and target_bytes < _MIN_EXPENSIVE_BYTES:
        return None
    return _Plan(saved_bytes / cost, cost, values, is_expensive)


def _get_recompute_passes(value: Value) -> int | None:
    """Return the passes over memory to recompute `value`, or None if it is not eligible."""
    node = value.node
    if node is None or not node.op.is_aten or value is not node.outputs[0]:
        return None
    name = node.op.short_name
    if has_batch_statistics(node) or (name == "native_batch_norm" and not node.args[5]):
        return 1
    return estimate_passes(node) if name in MATMUL_OPS else _RECOMPUTE_PASSES.get(name)


def _is_matmul_result(value: Value) -> bool:
    return value.node is not None and value.node.op.short_name in MATMUL_OPS


def _count_bytes(value: Value) -> int:
    return count_elements(value) * value.layout.dtype.itemsize
