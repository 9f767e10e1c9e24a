"""The types of arguments and of formula values."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple


class Type(NamedTuple):
    """A primitive type, or a "list", "optional" or "tuple" of `element_types`."""

    kind: str
    element_types: tuple[Type, ...] = ()

    @property
    def is_list(self) -> bool:
        return self.kind == "list"

    @property
    def is_optional(self) -> bool:
        return self.kind == "optional"

    @property
    def inner(self) -> Type:
        """The element type of a list or an optional."""
        return self.element_types[0]

    @property
    def required(self) -> Type:
        """This type without its outer optional."""
        return self.element_types[0] if self.kind == "optional" else self

    @property
    def contains_tensors(self) -> bool:
        if not self.element_types:
            return self.kind == "Tensor"
        return any(element.contains_tensors for element in self.element_types)

    def __str__(self) -> str:
        if self.is_list:
            return "[]" if self.inner == NEVER else f"{self.inner}[]"
        if self.is_optional:
            return "None" if self.inner == NEVER else f"{self.inner}?"
        return (
            f"({', '.join(map(str, self.element_types))})"
            if self.element_types
            else self.kind
        )


@cache
def make_list(element: Type) -> Type:
    return Type("list", (element,))


@cache
def make_optional(inner: Type) -> Type:
    return inner if inner.is_optional else Type("optional", (inner,))


def make_tuple(*element_types: Type) -> Type:
    return Type("tuple", element_types)


TENSOR = Type("Tensor")
INT = Type("int")
FLOAT = Type("float")
BOOL = Type("bool")
SCALAR = Type("Scalar")
STR = Type("str")
DTYPE = Type("ScalarType")
DEVICE = Type("Device")
LAYOUT = Type("Layout")
MEMORY_FORMAT = Type("MemoryFormat")
GENERATOR = Type("Generator")
#: The bottom type: that of `unsupported(...)`, and the element type of `None` and `[]`.
NEVER = Type("never")
NONE = make_optional(NEVER)
INTS = make_list(INT)
TENSORS = make_list(TENSOR)
#: In promotion order: each type converts implicitly to those after it.
NUMBERS = (BOOL, INT, FLOAT, SCALAR)


def get_gradient_type(primal_type: Type) -> Type:
    """Return `Tensor?`, or `Tensor?[]?` if `primal_type` is a list."""
    element = make_optional(TENSOR)
    return (
        make_optional(make_list(element)) if primal_type.required.is_list else element
    )


#: The type names of Paddle and of PyTorch.
TYPES_BY_NAME = {
    "Tensor": TENSOR,
    "int": INT,
    "int64_t": INT,
    "SymInt": INT,
    "IntArray": INTS,
    "float": FLOAT,
    "double": FLOAT,
    "bool": BOOL,
    "Scalar": SCALAR,
    "str": STR,
    "DataLayout": STR,
    "ScalarType": DTYPE,
    "DataType": DTYPE,
    "Device": DEVICE,
    "Place": DEVICE,
    "Layout": LAYOUT,
    "MemoryFormat": MEMORY_FORMAT,
    "Generator": GENERATOR,
}

INTEGRAL_DTYPES = ("uint8", "int8", "int16", "int32", "int64", "bool")
#: The named constants of each enumerated type.
SYMBOLS = {
    DTYPE: (
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *INTEGRAL_DTYPES,
    ),
    MEMORY_FORMAT: (
        *("contiguous_format", "preserve_format"),
        *("channels_last", "channels_last_3d"),
    ),
    LAYOUT: ("strided",),
    DEVICE: ("cpu",),
}
