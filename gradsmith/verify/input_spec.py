"""Specifications of the arguments of a call, from which random values are sampled."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradsmith.verify.op_under_test import IndexUniqueness, OpUnderTest

#: Sizes, names of sizes and BATCH_DIMS, as in a `shape` hint.
type SymbolicShape = tuple[int | str, ...]
#: A half-open range of values. Either end may be the name of a size.
type Bounds = tuple[float | str, float | str]

DEFAULT_BOUNDS: Bounds = (-2, 2)
#: One range inside the domain of each common function: log, logit, acosh and so on.
CANDIDATE_BOUNDS: Sequence[Bounds] = (
    DEFAULT_BOUNDS,
    (0.5, 2),
    (0.1, 0.9),
    (1.2, 3),
    (-2, -0.5),
)
INDEX_BOUNDS: Bounds = (0, 2)
BATCH_DIMS = "..."

_DIMENSION_NAME_PATTERN = re.compile(r"dim|axis|axes")
#: The usual value is first. Some kernels divide by a stride or a count without a check.
_INTEGER_VALUES_BY_NAME = {
    "reduction": [1, 0, 2],
    "output_padding": [0, 1],
    **dict.fromkeys(("stride", "dilation", "groups"), [1, 2, 3]),
}
_ENUM_TYPE_NAMES = ("ScalarType", "MemoryFormat", "Layout")


@dataclass(frozen=True)
class TensorSpec:
    shape: SymbolicShape
    dtype: torch.dtype = torch.float64
    bounds: Bounds = DEFAULT_BOUNDS
    #: As in a hint: "positive_definite" or "lower_triangular".
    matrix: str | None = None
    index_uniqueness: IndexUniqueness | None = None
    is_present: bool = True
    #: The number of tensors of a list argument, or None for a single tensor.
    list_length: int | None = None


@dataclass(frozen=True)
class InputSpec:
    """All arguments of a call. `tensors` and `attributes` are keyed by argument index."""

    tensors: Mapping[int, TensorSpec]
    attributes: Mapping[int, Any]
    named_sizes: Mapping[str, int] = field(default_factory=dict)
    batch_shape: tuple[int, ...] = (2,)

    def replace_tensors(self, indices: Sequence[int], **changes: Any) -> InputSpec:
        """Return a copy with `changes` applied to the TensorSpec at each of `indices`."""
        updates = {index: replace(self.tensors[index], **changes) for index in indices}
        return replace(self, tensors={**self.tensors, **updates})

    def replace_attribute(self, index: int, value: Any) -> InputSpec:
        return replace(self, attributes={**self.attributes, index: value})

    def resolve_shape(self, shape: SymbolicShape) -> tuple[int, ...]:
        sizes: list[int] = []
        for size in shape:
            if size == BATCH_DIMS:
                sizes += self.batch_shape
            else:
                sizes.append(int(self._resolve_size(size)))
        return tuple(sizes)

    def sample_arguments(self, generator: torch.Generator) -> list[Any]:
        """Return the arguments in schema order, with random tensors."""
        arguments = dict(self.attributes)
        for index, spec in self.tensors.items():
            tensor_count = 1 if spec.list_length is None else spec.list_length
            tensors = [
                self._sample_tensor(spec, generator) for _ in range(tensor_count)
            ]
            value = tensors[0] if spec.list_length is None else tensors
            arguments[index] = value if spec.is_present else None
        return [arguments[index] for index in sorted(arguments)]

    def _resolve_size(self, size: float | str) -> float:
        return self.named_sizes[size] if isinstance(size, str) else size

    def _sample_tensor(self, spec: TensorSpec, generator: torch.Generator) -> Tensor:
        shape = self.resolve_shape(spec.shape)
        low, high = map(self._resolve_size, spec.bounds)
        uniform = torch.rand(shape, dtype=torch.float64, generator=generator)
        if spec.dtype == torch.bool:
            return uniform < 0.5
        if spec.index_uniqueness == "per_dimension":
            return _make_latin_square(shape).to(spec.dtype)
        if spec.index_uniqueness == "global":
            return torch.arange(uniform.numel(), dtype=spec.dtype).view(shape)
        values = low + (high - low) * uniform
        if spec.matrix and len(shape) >= 2:
            values = values @ values.mT / shape[-1] + torch.eye(shape[-2])
            values = values.tril() if spec.matrix == "lower_triangular" else values
        if spec.dtype.is_complex:
            return (values * torch.exp(7j * uniform)).to(spec.dtype)
        values = values if spec.dtype.is_floating_point else values.floor()
        return values.to(spec.dtype)


def _make_latin_square(shape: tuple[int, ...]) -> Tensor:
    """Return indices that do not repeat along any dimension of `shape`."""
    index_sum = torch.zeros((), dtype=torch.int64)
    for size in shape:
        index_sum = index_sum[..., None] + torch.arange(size)
    return index_sum % max((1, *shape))


class Parameter:
    """One parameter of an op's schema, with its `verify` hint."""

    def __init__(self, op: OpUnderTest, index: int) -> None:
        argument = op.schema.arguments[index]
        self.index, self.name = index, op.argument_names[index]
        self.hint: Mapping[str, Any] = op.hints.get(self.name, {})
        self.has_gradient = op.has_gradient(index)
        schema_type = argument.real_type
        self.is_optional = isinstance(schema_type, torch.OptionalType)
        schema_type = schema_type.getElementType() if self.is_optional else schema_type
        self.is_list = isinstance(schema_type, torch.ListType)
        #: The type without its optional and list wrappers.
        self.type_name = str(
            schema_type.getElementType() if self.is_list else schema_type
        )
        self.is_tensor = "Tensor" in self.type_name
        if not self.is_tensor:
            hinted_values = list(map(self._convert_hint, self.hint.get("values", ())))
            self.candidate_values = hinted_values or self._infer_values(op, argument)

    def _convert_hint(self, value: Any) -> Any:
        if isinstance(value, str) and self.type_name in _ENUM_TYPE_NAMES:
            return getattr(torch, value)
        return torch.device(value) if value and self.type_name == "Device" else value

    def _infer_values(self, op: OpUnderTest, argument: Any) -> list[Any]:
        """Return the default value, then others: a default of 1.0 hides a lost factor."""
        values: list[Any] = []
        match self.type_name:
            case "int" | "SymInt":
                is_dimension = _DIMENSION_NAME_PATTERN.search(self.name)
                values = [-1, 0, 1] if is_dimension else [2, 1, 3, 0]
                values = list(_INTEGER_VALUES_BY_NAME.get(self.name, values))
            case "float" | "number":
                values = [0.7, 1.6, 0.3, 2.0]
            case "bool":
                values = [False, True]
            case "str":
                formulas = map(op.metadata.get, ("formula", "gradient_formula"))
                source = " ".join(filter(None, formulas))
                values = re.findall(r"""["']([\w.-]*)["']""", source)
            case "ScalarType":
                values = [torch.float64]
        if self.is_list:
            lengths = [argument.N] if argument.N else [1, 2, 3, 4]
            values = [[value] * length for length in lengths for value in values]
            if self.type_name in ("int", "SymInt") and not argument.N:
                values += [[0, 1], [1, 0], [4], [3, 4], [4, 4], [4, 4, 4]]
        if argument.has_default_value():
            values.insert(0, argument.default_value)
        if self.is_optional:
            values.append(None)
        if not values:
            values = [torch.device("cpu") if self.type_name == "Device" else ""]
        return [
            value for index, value in enumerate(values) if value not in values[:index]
        ]
