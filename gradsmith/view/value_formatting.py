"""Formats the types of values and the arguments of calls. Never reads tensor data."""

import keyword
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata

from gradsmith import internals
from gradsmith.graph.fx.node_meta import LazyNodeMeta
from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.operators import get_operator
from gradsmith.graph.ir.printer import format_function_name
from gradsmith.view.diagram import IndexPath, Result

_SYMBOLIC_TYPE_NAMES = {
    torch.SymInt: "int",
    torch.SymFloat: "float",
    torch.SymBool: "bool",
}
_TORCH_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
_TENSOR_TYPES = (Layout, torch.Tensor, TensorMetadata)


class CallableNames(NamedTuple):
    """The names of a call's target. `code` is a Python expression for it."""

    label: str
    qualified_name: str
    code: str


def is_sequence(value: object) -> bool:
    """Return whether `value` is a list or tuple, excluding tensor metadata tuples."""
    return isinstance(value, tuple | list) and not isinstance(value, _TENSOR_TYPES)


def get_recorded_value(node: fx.Node) -> Any:
    """Return the example value or tensor metadata in `node.meta`, or None."""
    if isinstance(node.meta, LazyNodeMeta):
        return node.meta.peek_value()
    # The keys that torch.export, Dynamo and ShapeProp write, respectively.
    for key in ("val", "example_value", "tensor_meta"):
        if (value := node.meta.get(key)) is not None:
            return value
    return None


def build_results(value: Any, index_path: IndexPath = ()) -> list[Result]:
    """Return one `Result` for each leaf of `value`, which is located at `index_path`."""
    if isinstance(value, _TENSOR_TYPES):
        dtype = str(value.dtype).removeprefix("torch.")
        if getattr(value, "is_nested", False):
            return [Result(index_path, f"nested {dtype}")]
        shape = value.shape
        size_in_bytes = value.dtype.itemsize * math.prod(
            internals.fake_tensors.get_size_hint(size, 0) for size in shape
        )
        return [Result(index_path, dtype, tuple(map(str, shape)), size_in_bytes)]
    if is_sequence(value) and value:
        return [
            result
            for index, element in enumerate(value)
            for result in build_results(element, (*index_path, index))
        ]
    if value is None:
        return [Result(index_path)]
    if type(value) in _SYMBOLIC_TYPE_NAMES:
        return [Result(index_path, f"{_SYMBOLIC_TYPE_NAMES[type(value)]} {value}")]
    return [Result(index_path, type(value).__name__)]


def infer_value(node: fx.Node, node_values: Mapping[fx.Node, Any]) -> Any:
    """Run `node` on fake tensors with the layouts in `node_values`, and return the result.

    Returns None if `node` is not an ATen call, if an input has no static shape, or if
    the call raises.
    """
    input_values = [node_values.get(operand) for operand in node.all_input_nodes]
    if getattr(node.target, "namespace", None) != "aten":
        return None
    if not all(map(_has_static_shape, input_values)):
        return None
    assert callable(node.target)
    try:
        with (
            internals.fake_tensors.make_fake_mode(),
            internals.fake_tensors.disable_fake_logging(),
        ):
            args, kwargs = fx.node.map_arg(
                (node.args, node.kwargs),
                lambda operand: _make_empty_tensor(node_values[operand]),
            )
            return node.target(*args, **kwargs)
    except Exception:  # An invalid graph must still be displayed, for debugging.
        return None


def _has_static_shape(value: object) -> bool:
    return isinstance(value, Layout | torch.Tensor) and all(
        isinstance(size, int) for size in value.shape
    )


def _make_empty_tensor(reference: Layout | torch.Tensor) -> torch.Tensor:
    shape, stride, dtype, device, _ = (
        reference if isinstance(reference, Layout) else Layout.from_tensor(reference)
    )
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def format_argument(value: Any, format_node: Callable[[fx.Node], str]) -> str:
    """Return a Python expression for `value`, calling `format_node` on each FX node.

    A tensor or any other object that may hold data is formatted as `opaque(...)`.
    """
    if isinstance(value, fx.Node):
        return format_node(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, int | float | complex | str):
        return repr(value)
    if isinstance(value, list | tuple):
        elements = ", ".join([format_argument(item, format_node) for item in value])
        if isinstance(value, list):
            return f"[{elements}]"
        return f"({elements},)" if len(value) == 1 else f"({elements})"
    if isinstance(value, dict):
        entries = (
            f"{format_argument(key, format_node)}: {format_argument(item, format_node)}"
            for key, item in value.items()
        )
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, slice):
        bounds = value.start, value.stop, value.step
        return "slice" + format_argument(bounds, format_node)
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    if value is ... or isinstance(
        value, (*_TORCH_CONSTANT_TYPES, *_SYMBOLIC_TYPE_NAMES)
    ):
        return str(value)
    if isinstance(value, torch.Tensor):
        return format_opaque(build_results(value)[0].type_name)
    if callable(value):
        return get_callable_names(value).code
    return format_opaque(type(value).__name__)


def format_opaque(description: str) -> str:
    """Return the placeholder expression for a value that has no literal."""
    return f"opaque({description!r})"


def is_identifier(name: str) -> bool:
    """Return whether `name` is a Python identifier and not a keyword."""
    return name.isidentifier() and not keyword.iskeyword(name)


def format_attribute_access(code: str, attribute_names: Sequence[str]) -> str:
    """Return an expression that reads the chain `attribute_names` from `code`."""
    for name in attribute_names:
        code = f"{code}.{name}" if is_identifier(name) else f"getattr({code}, {name!r})"
    return code


def get_callable_names(target: Any) -> CallableNames:
    """Return the names of `target`, an op overload or any Python callable."""
    if internals.dispatch.get_schema(target) is not None:
        code = format_function_name(get_operator(target))
        return CallableNames(str(target.overloadpacket), str(target), code)
    # Avoid repr(target), which may print the tensors that the callable holds.
    definition = target if hasattr(target, "__name__") else type(target)
    name = str(definition.__name__)
    module_name = getattr(definition, "__module__", None) or "builtins"
    module_name = module_name.replace("._ops.", ".ops.").removeprefix("_")
    segments = [*module_name.split("."), name]
    qualified_name = ".".join(segments)
    is_expression = all(map(is_identifier, segments))
    code = qualified_name if is_expression else format_opaque(qualified_name)
    return CallableNames(name, qualified_name, code)
