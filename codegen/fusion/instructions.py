"""The role of a formula node in a kernel, before it is lowered to the kernel IR."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from gradsmith.codegen.formula.ir.node import Node
from gradsmith.codegen.kernel.ir import Category, Extent, Opcode, select_opcodes
from gradsmith.codegen.spec.types import TENSOR


class PseudoOpcode(StrEnum):
    """An operation that lowering to the kernel IR removes."""

    IDENTITY = "identity"
    #: A sum of a gradient that is deferred to the outputs of the kernel.
    DEFERRED_SUM = "deferred_sum"
    RSUB = "rsub"
    CLAMP = "clamp"
    CLAMP_MIN = "clamp_min"
    CLAMP_MAX = "clamp_max"


type AnyOpcode = Opcode | PseudoOpcode

#: The opcode that applies each bound of a clamp.
CLAMP_BOUNDS: dict[AnyOpcode, tuple[Opcode, ...]] = {
    PseudoOpcode.CLAMP: (Opcode.MAXIMUM, Opcode.MINIMUM),
    PseudoOpcode.CLAMP_MIN: (Opcode.MAXIMUM,),
    PseudoOpcode.CLAMP_MAX: (Opcode.MINIMUM,),
}
#: The opcodes that need no arithmetic.
FREE_OPCODES = (
    PseudoOpcode.IDENTITY,
    PseudoOpcode.DEFERRED_SUM,
    *select_opcodes(Category.CONVERSION),
)


@dataclass(frozen=True)
class Instruction:
    """The role of one formula node in a kernel. `operands` are tensors and scalars.

    A node with `Opcode.LOAD` is computed outside the kernel.
    """

    opcode: AnyOpcode
    operands: tuple[Node, ...] = ()
    extent: Extent = Extent.COLUMNS
    is_mask: bool = False
    is_float: bool = True
    #: Whether it depends on an output gradient.
    is_gradient: bool = False
    #: Whether it represents a sum over rows, which is deferred to the outputs.
    may_sum_rows: bool = False
    #: Whether a constant may give it dimensions that no input of the kernel has.
    has_constant_dims: bool = False
    #: A dtype that must equal the kernel's compute dtype.
    assumed_dtype: Node | None = None
    #: For a select, the run-time condition under which it takes its first tensor.
    condition: Node | None = None

    @property
    def tensors(self) -> list[Node]:
        return [operand for operand in self.operands if operand.type == TENSOR]


def find_source(
    instructions: Mapping[Node, Instruction],
    node: Node,
    transparent_opcodes: Sequence[AnyOpcode] = (PseudoOpcode.IDENTITY,),
) -> Node:
    """Follow first operands from `node` past the `transparent_opcodes`."""
    while instructions[node].opcode in transparent_opcodes:
        node = instructions[node].operands[0]
    return node
