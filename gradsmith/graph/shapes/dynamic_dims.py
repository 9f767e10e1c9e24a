"""Reads the dynamic dimensions from `dynamic_shapes` or from symbolic example inputs."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import SymInt, Tensor
from torch.export import Dim

from gradsmith.errors import GradsmithError
from gradsmith.graph.ir.pytree import flatten_container, join_path


class DynamicDim(NamedTuple):
    """A size equal to `scale * name + shift`, where `low <= name <= high`."""

    name: str
    low: int = 0
    high: int | None = None
    scale: int = 1
    shift: int = 0
    #: Whether specializing this size to a constant is an error.
    required: bool = True


#: Keyed by argument path, then by dimension. An integer argument uses dimension 0.
DynamicDims = dict[str, dict[int, DynamicDim]]


def parse_dynamic_shapes(
    spec: Any, item: Any, path: str = ""
) -> Iterator[tuple[str, dict[int, DynamicDim]]]:
    """Yield the path and the dynamic dimensions of each argument that `spec` covers.

    Raise GradsmithError if `spec` does not mirror the structure of `item`.
    """
    if spec is None:
        return
    if isinstance(item, Tensor):
        if not isinstance(spec, (dict, list, tuple)):
            raise _make_spec_error(
                path, "must be None, a tuple or a dict of dimensions"
            )
        dims = {}
        for dim, entry in spec.items() if isinstance(spec, dict) else enumerate(spec):
            if not isinstance(dim, int) or not -item.ndim <= dim < item.ndim:
                raise _make_spec_error(
                    path, f"names dimension {dim!r} of a {item.ndim}-D tensor"
                )
            if dynamic_dim := _parse_dim(entry, f"{path}.shape[{dim}]"):
                dims[dim % item.ndim] = dynamic_dim
        yield path, dims
    elif type(item) is int:
        if dynamic_dim := _parse_dim(spec, path):
            yield path, {0: dynamic_dim}
    else:
        flattened = flatten_container(item)
        if flattened is None:
            raise _make_spec_error(
                path, "must be None, since that argument holds no tensor"
            )
        elements = flattened[0]
        if isinstance(spec, (list, tuple)) and len(spec) == len(elements):
            spec = dict(zip(elements, spec, strict=True))
        if not isinstance(spec, Mapping) or not spec.keys() <= elements.keys():
            raise _make_spec_error(
                path, f"must have its entries among {list(elements)}"
            )
        for key, entry in spec.items():
            yield from parse_dynamic_shapes(entry, elements[key], join_path(path, key))


def _parse_dim(entry: Any, path: str) -> DynamicDim | None:
    """Convert one entry of `dynamic_shapes`. Return None for a static dimension."""
    if entry is None or isinstance(entry, int) or entry == Dim.STATIC:
        return None
    if isinstance(entry, type(Dim.AUTO)):
        required = entry.type == Dim.DYNAMIC.type
        return DynamicDim(
            path, entry.min or 0, _normalize_upper_bound(entry.max), required=required
        )
    if not isinstance(entry, Dim):
        raise _make_spec_error(path, f"must be a torch.export.Dim, not {entry!r}")
    if entry.min == entry.max:
        return None
    root = getattr(entry, "root", entry)
    affine_function = getattr(entry, "fn", lambda size: size)
    return DynamicDim(
        root.__name__,
        root.min,
        _normalize_upper_bound(root.max),
        affine_function(1) - affine_function(0),
        affine_function(0),
    )


def _normalize_upper_bound(limit: Any) -> int | None:
    """Return None for an unbounded `limit`, which PyTorch writes as infinite or huge."""
    return int(limit) if limit is not None and limit < 1 << 62 else None


def _make_spec_error(path: str, reason: str) -> GradsmithError:
    location = f" for `{path}`" if path else ""
    return GradsmithError(f"dynamic_shapes{location} {reason}.")


def infer_dynamic_dims(
    example: Any, ranges: Mapping[Any, Any]
) -> dict[int, DynamicDim]:
    """Return the dynamic dimensions of a fake tensor or SymInt from another tracer."""
    sizes = example.shape if isinstance(example, Tensor) else [example]
    dims = {}
    for dim, size in enumerate(sizes):
        if isinstance(size, SymInt) and size.node.expr.free_symbols:
            root, scale, shift = match_affine(size.node.expr) or (size.node.expr, 1, 0)
            value_range = ranges.get(root)
            low, high = (
                (max(value_range.lower, 0), _normalize_upper_bound(value_range.upper))
                if value_range
                else (0, None)
            )
            # Exporters assume sizes of at least 2, so a lower bound of 2 means unbounded.
            low = 0 if low == 2 else int(low)
            dims[dim] = DynamicDim(str(root), low, high, scale, shift, False)
    return dims


def match_affine(expr: Any) -> tuple[Any, int, int] | None:
    """Return `(symbol, scale, shift)` if `expr` is `scale * symbol + shift`, else None."""
    if expr.is_Relational or expr.is_Boolean or len(expr.free_symbols) != 1:
        return None
    (symbol,) = expr.free_symbols
    shift = expr.subs(symbol, 0)
    scale = expr.subs(symbol, 1) - shift
    return (symbol, int(scale), int(shift)) if expr == scale * symbol + shift else None
