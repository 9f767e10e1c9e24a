"""Intercepts `torch.cond` and `scan`, and flattens their operands as they do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch._higher_order_ops import utils as _operator_utils
from torch._higher_order_ops.cond import CondOp, cond_op
from torch._higher_order_ops.scan import ScanOp, scan_op
from torch.utils import _pytree

from gradsmith.internals.patching import replace_attribute

type Function = Callable[..., Any]

COND: Function = cond_op
SCAN: Function = scan_op
flatten_tree: Function = _pytree.tree_flatten
unflatten_tree: Function = _pytree.tree_unflatten


@contextmanager
def intercept_control_flow(
    trace_cond: Function,
    trace_scan: Function,
    restrict: Callable[[Function, Function], Function],
) -> Iterator[None]:
    """Replace the two operators, and keep their public functions from starting Dynamo.

    `restrict(replacement, original)` returns the function to install for each.
    """
    compile_and_call = _operator_utils._hop_compile_and_call

    def call_uncompiled(function: Function, args: Any, kwargs: Any = None) -> Any:
        if function.__name__ in ("_cond_op_wrapper", "run_flattened_scan"):
            return function(*args, **(kwargs or {}))
        return compile_and_call(function, args, kwargs)  # type: ignore[no-untyped-call]

    def replace_call(operator_class: Any, trace: Function) -> Any:
        call = restrict(
            lambda _, *args, **kw: trace(*args, **kw), operator_class.__call__
        )
        return replace_attribute(operator_class, "__call__", call)

    with (
        replace_attribute(
            _operator_utils,
            "_hop_compile_and_call",
            restrict(call_uncompiled, compile_and_call),
        ),
        replace_call(CondOp, trace_cond),
        replace_call(ScanOp, trace_scan),
    ):
        yield


def has_carry_structure(combine_fn: Function, result: Any) -> bool:
    """Return whether the carry in `result` is nested like the `init` of `scan`.

    The body of a scan that Dynamo or `torch.export` traced is flat, and always matches.
    """
    structure = getattr(combine_fn, "keywords", {}).get("spec_init")
    return structure is None or _pytree.tree_structure(result[0]) == structure
