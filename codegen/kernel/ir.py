"""The kernel IR: typed SSA that computes one row of each output.

A row is the last dimension of a tensor. The IR does not depend on the formula IR or on
a target, and it has no loops: each target schedules `Kernel.body` for its own hardware.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, IntEnum, StrEnum, auto
from functools import cached_property
from typing import Self

#: The message of a `FAIL` node that makes fused code fall back to the composite.
DECLINE_MESSAGE = "the fused kernels do not support these arguments"


class Category(Enum):
    """The class of instructions to which an `Opcode` belongs."""

    SOURCE = auto()
    #: It changes the type or the extent of its operand, without arithmetic.
    CONVERSION = auto()
    ARITHMETIC = auto()
    #: Elementwise arithmetic that takes many machine instructions.
    TRANSCENDENTAL = auto()
    #: It maps numbers to a mask.
    COMPARISON = auto()
    #: It maps masks to a mask.
    LOGIC = auto()
    REDUCTION = auto()
    #: It moves values to other columns, so its width differs from its operands'.
    SLICING = auto()


class Opcode(StrEnum):
    """The operation of an instruction. Where ATen has the op, the value is its name."""

    category: Category

    def __new__(cls, value: str, category: Category = Category.ARITHMETIC) -> Self:
        member = str.__new__(cls, value)
        member._value_, member.category = value, category
        return member

    #: Reads `Kernel.inputs[immediate]`.
    LOAD = "load", Category.SOURCE
    #: Reads the scalar argument with the index `immediate`.
    SCALAR = "scalar", Category.SOURCE
    #: The number `immediate`.
    LITERAL = "literal", Category.SOURCE
    #: The index of each column, as a number. It requires `Layout.ROWS`.
    COLUMN_INDEX = "column_index", Category.SOURCE
    #: A tensor that is filled with its scalar operand.
    CONSTANT = "constant", Category.CONVERSION
    #: Extends a per-row value to every column.
    BROADCAST = "broadcast", Category.CONVERSION
    #: Converts a mask to zeros and ones, and leaves a number unchanged.
    TO_NUMBER = "number", Category.CONVERSION
    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    NEG = "neg"
    ABS = "abs"
    SIGN = "sign"
    RELU = "relu"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"
    FLOOR = "floor"
    CEIL = "ceil"
    ROUND = "round"
    TRUNC = "trunc"
    #: (mask, then, otherwise). With a scalar mask, the other branch may be invalid.
    WHERE = "where"
    EXP = "exp", Category.TRANSCENDENTAL
    EXPM1 = "expm1", Category.TRANSCENDENTAL
    LOG = "log", Category.TRANSCENDENTAL
    LOG1P = "log1p", Category.TRANSCENDENTAL
    LOG2 = "log2", Category.TRANSCENDENTAL
    LOG10 = "log10", Category.TRANSCENDENTAL
    SQRT = "sqrt", Category.TRANSCENDENTAL
    RSQRT = "rsqrt", Category.TRANSCENDENTAL
    RECIPROCAL = "reciprocal", Category.TRANSCENDENTAL
    POW = "pow", Category.TRANSCENDENTAL
    ERF = "erf", Category.TRANSCENDENTAL
    ERFC = "erfc", Category.TRANSCENDENTAL
    SIGMOID = "sigmoid", Category.TRANSCENDENTAL
    SIN = "sin", Category.TRANSCENDENTAL
    COS = "cos", Category.TRANSCENDENTAL
    TAN = "tan", Category.TRANSCENDENTAL
    ASIN = "asin", Category.TRANSCENDENTAL
    ACOS = "acos", Category.TRANSCENDENTAL
    ATAN = "atan", Category.TRANSCENDENTAL
    ATAN2 = "atan2", Category.TRANSCENDENTAL
    SINH = "sinh", Category.TRANSCENDENTAL
    COSH = "cosh", Category.TRANSCENDENTAL
    TANH = "tanh", Category.TRANSCENDENTAL
    EQ = "eq", Category.COMPARISON
    NE = "ne", Category.COMPARISON
    LT = "lt", Category.COMPARISON
    LE = "le", Category.COMPARISON
    GT = "gt", Category.COMPARISON
    GE = "ge", Category.COMPARISON
    ISNAN = "isnan", Category.COMPARISON
    ISINF = "isinf", Category.COMPARISON
    AND = "and", Category.LOGIC
    OR = "or", Category.LOGIC
    XOR = "xor", Category.LOGIC
    NOT = "not", Category.LOGIC
    SUM = "sum", Category.REDUCTION
    MEAN = "mean", Category.REDUCTION
    AMAX = "amax", Category.REDUCTION
    AMIN = "amin", Category.REDUCTION
    #: (tensor, start, stop)
    SLICE = "slice", Category.SLICING
    #: (tensor, replacement, start, stop)
    SLICE_SCATTER = "slice_scatter", Category.SLICING
    CONCAT = "cat", Category.SLICING


def select_opcodes(*categories: Category) -> frozenset[Opcode]:
    return frozenset(opcode for opcode in Opcode if opcode.category in categories)


REDUCTIONS = select_opcodes(Category.REDUCTION)
SLICING = select_opcodes(Category.SLICING)


class Extent(IntEnum):
    """How a value varies along a row. Broadcasting gives the largest extent."""

    #: The row has one column.
    ROW = 0
    #: Every column has the same value.
    UNIFORM = 1
    COLUMNS = 2


class Layout(Enum):
    """What a kernel requires of the way in which a launch divides tensors into rows."""

    #: Any division is valid.
    ELEMENTWISE = auto()
    #: Rows are the last dimension, and have one width.
    ROWS = auto()
    #: Rows are the last dimension, and their widths may differ between tensors.
    SLICES = auto()


@dataclass(frozen=True, eq=False)
class Value:
    """An instruction, and the SSA value that it defines.

    An operand is converted implicitly between mask and number where `opcode` needs it.
    """

    opcode: Opcode
    operands: tuple[Value, ...] = ()
    extent: Extent = Extent.ROW
    name_hint: str = "value"
    immediate: int | float = 0
    #: The scalar width of a tensor operand, by operand index. It is given for a mean,
    #: and for each operand of a reduction or a slicing op that is not `Extent.COLUMNS`.
    operand_widths: dict[int, Value] = field(default_factory=dict)

    @property
    def is_mask(self) -> bool:
        return self.opcode.category in (Category.COMPARISON, Category.LOGIC)

    @property
    def is_scalar(self) -> bool:
        return self.opcode in (Opcode.SCALAR, Opcode.LITERAL)

    @cached_property
    def tensor_operands(self) -> list[Value]:
        return [operand for operand in self.operands if not operand.is_scalar]

    def is_literal(self, number: float) -> bool:
        return self.opcode is Opcode.LITERAL and self.immediate == number


class InputType(Enum):
    """The dtypes for which a kernel computes the same result as the formula."""

    FLOAT = auto()
    MASK = auto()
    ANY = auto()


@dataclass(frozen=True)
class KernelInput:
    value: Value
    type: InputType
    #: It depends on an output gradient.
    is_gradient: bool = False


@dataclass(frozen=True)
class Store:
    """Writes `value` to one output."""

    value: Value
    name: str
    #: The caller decides at run time whether the output is computed.
    is_predicated: bool = False
    #: The values are summed across rows and columns to the shape of the output.
    is_summed: bool = False


@dataclass(frozen=True, eq=False)
class Kernel:
    """A row program. `body` holds every tensor value, each after its operands."""

    inputs: tuple[KernelInput, ...]
    scalars: tuple[Value, ...]
    outputs: tuple[Store, ...]
    body: tuple[Value, ...]
    layout: Layout

    @cached_property
    def dependent_outputs(self) -> dict[Value, set[int]]:
        """For each value of `body`, the indices of the outputs that depend on it."""
        outputs: dict[Value, set[int]] = {value: set() for value in self.body}
        for index, store in enumerate(self.outputs):
            outputs[store.value].add(index)
        for value in reversed(self.body):
            for operand in value.tensor_operands:
                outputs[operand] |= outputs[value]
        return outputs

    def find_duplicate_output(self, index: int) -> int | None:
        """Return the first earlier output that sums the same value as output `index`."""
        store = self.outputs[index]
        for other_index, other in enumerate(self.outputs[:index]):
            if store.is_summed and other.is_summed and other.value is store.value:
                return other_index
        return None


def format_kernel(kernel: Kernel) -> str:
    """Return `kernel` as text, with one line for each instruction and each store."""
    names = {value: f"%{index}" for index, value in enumerate(kernel.body)}

    def format_operand(value: Value) -> str:
        prefix = "$" if value.opcode is Opcode.SCALAR else ""
        return names.get(value, f"{prefix}{value.immediate}")

    lines = []
    for value in kernel.body:
        operands = [
            *map(format_operand, value.operands),
            *(f"width={format_operand(w)}" for w in value.operand_widths.values()),
        ]
        if value.opcode is Opcode.LOAD:
            operands = [value.name_hint]
        value_type = (
            f"{'mask' if value.is_mask else 'number'}[{value.extent.name.lower()}]"
        )
        lines.append(
            f"{names[value]}: {value_type} = {value.opcode} {', '.join(operands)}"
        )
    for store in kernel.outputs:
        flags = " summed" * store.is_summed + " predicated" * store.is_predicated
        lines.append(f"store {store.name}, {names[store.value]}{flags}")
    return "\n".join(lines)
