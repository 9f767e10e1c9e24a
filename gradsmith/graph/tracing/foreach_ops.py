"""Records a `_foreach_` operator as one call for each tensor, so that existing rules apply."""

from collections.abc import Sequence
from typing import Any

from gradsmith.graph.ir.operators import Operator, aten, parse_op_names
from gradsmith.graph.tracing.context import TraceContext

#: The operators whose `_foreach_` variant has the same arguments and derivative.
_UNROLLED_OPS = parse_op_names("""
    abs acos add asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp
    expm1 floor frac lerp lgamma log log10 log1p log2 mm mul neg pow reciprocal round
    rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero addcmul addcdiv max
    maximum minimum norm
    """)


def unroll_foreach(
    tracer: TraceContext, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    name = op.short_name.removeprefix("_foreach_")
    base_name = name.removesuffix("_")
    is_out = any(parameter.is_out for parameter in op.parameters)
    if is_out or (base_name.startswith("addc") and op.name.endswith(".Tensor")):
        return NotImplemented
    tensor_count = next(len(item) for item in args if isinstance(item, (list, tuple)))
    columns = [
        item if isinstance(item, (list, tuple)) else [item] * tensor_count
        for item in args
    ]
    with tracer:
        results = [
            _call_single_tensor_op(name, list(row), kwargs)
            for row in zip(*columns, strict=True)
        ]
    return results if op.returns else None


def _call_single_tensor_op(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if name == "norm":
        dtype = args[2] if len(args) > 2 else None
        return aten.linalg_vector_norm(*args[:2], dtype=dtype)
    if name.startswith("addc") and len(args) > 3:
        kwargs = {"value": args.pop()}
    if name.startswith(("maximum", "minimum")):
        if isinstance(args[1], (int, float)):
            args[1] = aten.full_like(args[0], args[1])
        result = getattr(aten, name.removesuffix("_"))(*args)
        return aten.copy_(args[0], result) if name.endswith("_") else result
    return getattr(aten, name)(*args, **kwargs)


HANDLERS = {
    f"_foreach_{base_name}{suffix}": unroll_foreach
    for base_name in _UNROLLED_OPS
    for suffix in ("", "_")
}
