"""Parses and formats the tensor metadata files of a sample, without executing them."""

import ast
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from gradsmith.errors import GradsmithError

#: The metadata of a tensor with fewer elements than this includes its values.
LITERAL_NUMEL_LIMIT = 64
_NUMBER_CONSTRUCTORS = {"float": float, "complex": complex}
_OPTIONAL_REAL_TYPES = {int, float, bool, type(None)}
_CLASS_HEADER = re.compile(
    r'\nclass \w+:\n    name = (?:\(\n +)?"(\w+)"(?:\n    \))?(?=\n    \w)'
)
_FIELD_SEPARATOR = re.compile(r"\n    (?=\w)")


class TensorMeta(NamedTuple):
    """The metadata of one tensor: GraphNet's fields, and `stride`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    stride: tuple[int, ...] | None = None
    mean: float | None = None
    std: float | None = None
    min_val: float | None = None
    max_val: float | None = None
    data: list[Any] | None = None
    original_name: str | None = None

    @property
    def shape_and_dtype(self) -> tuple[tuple[int, ...], str]:
        return self.shape, self.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def scalar_value(self) -> Any:
        """The recorded value of a one-element tensor, or None if there is none."""
        if self.numel != 1:
            return None
        return self.data[0] if self.data else self.mean if self.std == 0 else None

    @property
    def is_integer(self) -> bool:
        return "int" in self.dtype

    @property
    def is_differentiable(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype


def parse_metas(content: bytes, path: str) -> list[TensorMeta]:
    """Return one `TensorMeta` for each class in the Python source `content`.

    Raise `GradsmithError`, located in `path`, if `content` is invalid.
    """
    try:
        with suppress(SyntaxError, ValueError, TypeError):
            return list(map(_validate_fields, _parse_canonical_classes(content)))
        statements = ast.parse(content, path).body
        return [
            _parse_class(node, path)
            for node in statements
            if type(node) is ast.ClassDef
        ]
    except SyntaxError as error:
        raise GradsmithError(f"{path}:{error.lineno or 1}: {error.msg}") from None
    except ValueError as error:
        raise GradsmithError(f"{path}: {error}") from None
    except (RecursionError, MemoryError):
        raise GradsmithError(f"{path}: an expression is nested too deeply") from None


def _parse_canonical_classes(content: bytes) -> Iterator[dict[str, Any]]:
    """Yield the fields of each class of a file in the canonical layout.

    This fast path parses each distinct field once. It raises `SyntaxError`,
    `ValueError` or `TypeError` for any other input, and the caller then parses the
    whole file.
    """
    preamble, *segments = _CLASS_HEADER.split("\n" + content.decode("ascii"))
    if preamble.strip():
        raise ValueError(preamble)
    for name, body in zip(segments[::2], segments[1::2], strict=True):
        yield dict(
            [("name", name), *map(_parse_field, _FIELD_SEPARATOR.split(body)[1:])]
        )


@lru_cache(maxsize=20_000)
def _parse_field(text: str) -> tuple[str, Any]:
    (statement,) = ast.parse(text).body
    if type(statement) is not ast.Assign:
        raise ValueError(text)
    return ast.unparse(statement.targets[0]), _evaluate_literal(statement.value)


def _parse_class(definition: ast.ClassDef, path: str) -> TensorMeta:
    fields = {}
    for statement in definition.body:
        field = (
            ast.unparse(statement.targets[0]) if type(statement) is ast.Assign else ""
        )
        if type(statement) is ast.Assign and field in TensorMeta._fields:
            try:
                fields[field] = _evaluate_literal(statement.value)
            except (ValueError, TypeError):
                raise GradsmithError(
                    f"{path}:{statement.lineno}: `{field}` is not a literal"
                ) from None
    try:
        return _validate_fields(fields)
    except ValueError as error:
        raise GradsmithError(f"{path}:{definition.lineno}: {error}") from None


def _evaluate_literal(node: ast.expr) -> Any:
    """Extend `ast.literal_eval` with calls of `float` and `complex`.

    Tuples become lists.
    """
    if type(node) is ast.Constant:
        return node.value
    if isinstance(node, ast.List | ast.Tuple):
        return [_evaluate_literal(element) for element in node.elts]
    if type(node) is ast.UnaryOp and type(node.op) is ast.USub:
        return -_evaluate_literal(node.operand)
    if type(node) is ast.Call and getattr(node.func, "id", "") in _NUMBER_CONSTRUCTORS:
        return _NUMBER_CONSTRUCTORS[ast.unparse(node.func)](
            *map(_evaluate_literal, node.args)
        )
    return ast.literal_eval(node)


def _validate_fields(fields: dict[str, Any]) -> TensorMeta:
    """Build a `TensorMeta` from `fields`. Raise `ValueError` if a field is invalid."""
    get_field = fields.get
    name, dtype, data = (
        get_field("name"),
        get_field("dtype", "torch.float32"),
        get_field("data"),
    )
    if type(name) is not str or type(dtype) is not str:
        raise ValueError("`name` and `dtype` must be strings")
    shape, stride = _validate_sizes("shape", get_field("shape", [])), get_field(
        "stride"
    )
    statistics = (
        get_field("mean"),
        get_field("std"),
        get_field("min_val"),
        get_field("max_val"),
    )
    if not _OPTIONAL_REAL_TYPES.issuperset(map(type, statistics)):
        raise ValueError("`mean`, `std`, `min_val` and `max_val` must be numbers")
    if data is not None:
        data = _flatten_data(data)
        is_numeric = {int, float, bool, complex}.issuperset(map(type, data))
        if len(data) != math.prod(shape) or not is_numeric:
            raise ValueError(f"`data` must contain {math.prod(shape)} numbers")
    stride = stride if stride is None else _validate_sizes("stride", stride)
    return TensorMeta(
        name, shape, dtype, stride, *statistics, data, get_field("original_name")
    )


def _flatten_data(data: Any) -> list[Any]:
    return (
        [number for element in data for number in _flatten_data(element)]
        if type(data) is list
        else [data]
    )


def _validate_sizes(field: str, sizes: Any) -> tuple[int, ...]:
    if type(sizes) is not list or not all(
        type(size) is int and size >= 0 for size in sizes
    ):
        raise ValueError(f"`{field}` must be a list of non-negative integers")
    return tuple(sizes)


def format_metas(metas: Iterable[TensorMeta]) -> str:
    return "\n\n".join(map(_format_class, metas))


def _format_class(meta: TensorMeta) -> str:
    text = f'class Program_weight_tensor_meta_{meta.name}:\n    name = "{meta.name}"\n'
    if meta.original_name not in (None, meta.name):
        text += f"    original_name = {meta.original_name!r}\n"
    text += f"    shape = {list(meta.shape)}\n"
    if meta.stride is not None:
        text += f"    stride = {list(meta.stride)}\n"
    text += (
        f'    dtype = {json.dumps(meta.dtype)}\n    device = "cpu"\n'
        f"    mean = {format_number(meta.mean)}\n    std = {format_number(meta.std)}\n"
    )
    data = meta.data if meta.data is None else ", ".join(map(format_number, meta.data))
    text += "    data = None\n" if data is None else f"    data = [{data}]\n"
    if meta.min_val is not None:
        text += f"    min_val = {format_number(meta.min_val)}\n"
    if meta.max_val is not None:
        text += f"    max_val = {format_number(meta.max_val)}\n"
    return text


def format_number(number: Any) -> str:
    """Return a Python expression that evaluates exactly to `number` without imports."""
    if isinstance(number, float) and not math.isfinite(number):
        return f'float("{number}")'
    if isinstance(number, complex):
        return f"complex({format_number(number.real)}, {format_number(number.imag)})"
    return repr(number)
