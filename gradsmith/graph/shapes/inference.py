"""Infers the layouts of an operator's results, without computing their values."""

import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

import gradsmith.graph.shapes.layer_rules
import gradsmith.graph.shapes.view_rules  # noqa: F401  (both register their rules)
from gradsmith import internals
from gradsmith.graph.ir.layout import SYMBOLIC_TYPES, Layout
from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.operators import Operator, parse_op_names
from gradsmith.graph.ir.traversal import collect_leaves, map_leaves
from gradsmith.graph.shapes import rules as shape_rules
from gradsmith.graph.shapes.fake_kernels import FAKE_KERNELS

CPU = torch.device("cpu")
MAX_CACHE_SIZE = 50_000
#: The maximum number of input elements for inferring layouts by running the kernel.
MAX_RUN_NUMEL = 1 << 15
# Like the core operators, these accept zeros and return the same layout for any values.
_RUNNABLE_OPS = parse_op_names("""
    _adaptive_avg_pool2d_backward _weight_norm_interface _weight_norm_interface_backward
    all binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits dot fill hardsigmoid_backward
    huber_loss huber_loss_backward index_add linalg_vector_norm
    log_sigmoid_backward log_sigmoid_forward logsumexp max min mse_loss
    mse_loss_backward mv native_group_norm_backward roll smooth_l1_loss
    smooth_l1_loss_backward softplus_backward stack std sum tril triu
    """)
_STATIC_SIZE_ERROR_PATTERN = re.compile(
    r"INTERNAL ASSERT|symbolic sizes|concrete integers"
)
_shape_cache: dict[Any, Any] = {}


class DataDependentError(Exception):
    """The sizes of the result, or the result itself, depend on tensor values."""


class StaticSizesRequiredError(Exception):
    """PyTorch's shape function for the operator does not support symbolic sizes."""


class ShapeInferenceError(Exception):
    """The operator has no shape function, or returns a tensor that is not strided."""


def clear_shape_cache() -> None:
    """Clear the cache of inferred layouts, so that the next build starts cold."""
    _shape_cache.clear()


def infer_static(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], key: Any
) -> Any:
    """Return the result of `op` with Layouts in place of tensors, cached under `key`."""
    result = _shape_cache.get(key, _shape_cache)
    if result is _shape_cache:
        if len(_shape_cache) >= MAX_CACHE_SIZE:
            _shape_cache.clear()
        result = infer_by_rule(op, args, kwargs, may_run=True)
        if result is None:
            result = infer_with_fakes(
                internals.fake_tensors.make_fake_mode(), op, args, kwargs
            )
        _shape_cache[key] = result
    return result


def infer_by_rule(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], may_run: bool = False
) -> Any:
    """Return the result layouts, or None if inference requires fake tensors.

    With `may_run`, a kernel that has no shape rule may be run on small zero tensors.
    """
    if not op.is_aten:
        return None
    input_layouts: list[Layout] = []

    def collect_layout(value: Value) -> Layout:
        input_layouts.append(value.layout)
        return value.layout

    layout_args = map_leaves(Value, collect_layout, args)
    layout_kwargs = kwargs and map_leaves(Value, collect_layout, kwargs)
    if op.shares_memory:
        result = shape_rules.apply_rule(op, layout_args, layout_kwargs)
        return result or _run_view_on_meta(op, layout_args, layout_kwargs)
    for operand in input_layouts:
        if operand.device != CPU:
            return None
        # In eval mode, a batch norm saves empty statistics.
        if 0 in operand.shape and op.short_name != "native_batch_norm_backward":
            return None
    if kwargs.get("device") not in (None, CPU):
        return None
    with internals.dispatch.bypass_modes(), internals.dispatch.disable_autocast():
        result = shape_rules.apply_rule(op, layout_args, layout_kwargs)
        if result is None and may_run and _is_cheap_to_run(op, input_layouts, args):
            result = _run_on_zeros(op, args, kwargs)
        return result


def _run_view_on_meta(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result layouts of a view, given arguments that hold Layouts."""
    device = collect_leaves(Layout, (args, kwargs))[0].device
    with internals.dispatch.bypass_modes(), internals.dispatch.disable_autocast():
        args, kwargs = map_leaves(Layout, make_meta_tensor, (args, kwargs))
        return map_leaves(
            torch.Tensor,
            lambda view: Layout.from_tensor(view)._replace(device=device),
            op.target(*args, **kwargs),
        )


def _is_cheap_to_run(op: Operator, input_layouts: Sequence[Layout], args: Any) -> bool:
    if op.is_random or op.reads_values or not input_layouts:
        return False
    if not (op.is_core or op.is_pointwise or op.short_name in _RUNNABLE_OPS):
        return False
    element_counts = sorted(
        operand.get_storage_size() + math.prod(operand.shape)
        for operand in input_layouts
    )
    # Broadcasting or a size among the arguments can make a result far larger.
    sizes = [abs(number) + 1 for number in collect_leaves(int, args)]
    max_result_numel = math.prod(
        element_counts[-2:]
        if op.is_pointwise
        else [element_counts[-1], *sorted(sizes)[-3:]]
    )
    has_one_shape = len({operand.shape for operand in input_layouts}) == 1 and not sizes
    return sum(element_counts) <= 2 * MAX_RUN_NUMEL and (
        has_one_shape or max_result_numel <= MAX_RUN_NUMEL << 10
    )


def _run_on_zeros(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run `op` on zeros, which for small tensors is faster than its shape function."""

    def make_zeros(value: Value) -> torch.Tensor:
        shape, stride, dtype, device, offset = value.layout
        storage = torch.zeros(
            value.layout.get_storage_size(), dtype=dtype, device=device
        )
        return storage.as_strided(shape, stride, offset)

    args, kwargs = map_leaves(Value, make_zeros, (args, kwargs))
    try:
        return map_leaves(torch.Tensor, Layout.from_tensor, op.target(*args, **kwargs))
    except (RuntimeError, IndexError):
        return None  # zeros may be invalid input for this operator


def make_meta_tensor(layout: Layout) -> torch.Tensor:
    """Return a meta tensor with `layout`. Meta storage needs no room for the offset."""
    shape, stride, dtype, _, offset = layout
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
    if isinstance(offset, int) and offset == 0:
        return tensor
    return tensor.as_strided(shape, stride, offset)


def make_fake_value(mode: Any, value: Value) -> Any:
    """Return the fake tensor in `mode`, or the symbolic number, that represents `value`."""
    if value.layout is None:
        return value.number
    return internals.fake_tensors.make_fake_tensor(
        mode, make_meta_tensor(value.layout), value.layout.device
    )


def infer_with_fakes(
    mode: Any, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Return the result layouts, by running `op` on fake tensors in `mode`.

    Raise DataDependentError, StaticSizesRequiredError or ShapeInferenceError if that is
    not possible.
    """
    is_symbolic = mode.shape_env is not None
    with (
        internals.dispatch.disable_modes(),
        internals.fake_tensors.disable_fake_logging(),
        internals.dispatch.disable_autocast(),
        internals.dispatch.enable_python_dispatcher() if is_symbolic else nullcontext(),
    ):
        args, kwargs = map_leaves(
            Value, lambda value: make_fake_value(mode, value), (args, kwargs)
        )
        try:
            with mode:
                if op.is_aten and op.short_name in FAKE_KERNELS:
                    result = FAKE_KERNELS[op.short_name](*op.bind(args, kwargs))
                else:
                    result = op.target(*args, **kwargs)
        except internals.fake_tensors.get_data_dependent_errors() as error:
            raise DataDependentError from error
        except RuntimeError as error:
            if is_symbolic and _STATIC_SIZE_ERROR_PATTERN.search(str(error)):
                raise StaticSizesRequiredError(
                    "its shape function takes only integers"
                ) from error
            if op.is_aten or "fake impl" not in str(error):
                raise
            advice = "Give it one with torch.library.register_fake."
            raise ShapeInferenceError(
                f"{op.name} has no fake kernel. {advice}"
            ) from error
    if any(
        operand.layout != torch.strided
        for operand in collect_leaves(torch.Tensor, result)
    ):
        raise ShapeInferenceError(f"{op.name} gives a sparse tensor.")
    return map_leaves(torch.Tensor, Layout.from_tensor, result)


def make_symbolic_key(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return nested `items` with each symbolic number replaced by its SymPy expression."""
    key = []
    for item in items:
        if type(item) is not int:
            if isinstance(item, tuple):
                item = make_symbolic_key(item)
            elif isinstance(item, SYMBOLIC_TYPES):
                item = item.node.expr
        key.append(item)
    return tuple(key)
