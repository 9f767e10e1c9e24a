"""The kernel IR of a loop: a row kernel for one step, and the roles of its operands.

Rows are independent, so a target runs all steps of one row before the next row.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from gradsmith.codegen.kernel.ir import Kernel, Layout


class Role(Enum):
    """How an input or an output of the step kernel relates to the steps."""

    #: An input that is equal in every step, or an output that is summed over the steps.
    INVARIANT = auto()
    #: Each step reads or writes its own slice of a tensor.
    SEQUENCE = auto()
    #: An output is the value of an input in the next step.
    STATE = auto()
    #: An input that is a state of `LoopKernel.replay`, before its step of this index.
    HISTORY = auto()


@dataclass(frozen=True)
class Binding:
    """The role of one input of the step kernel."""

    role: Role
    #: For a state or a history, the index of the output that computes it.
    state_index: int = 0


@dataclass(frozen=True, eq=False)
class LoopKernel:
    """A loop over `step`. A `LOOP_LAUNCH` node holds its run-time operands."""

    step: Kernel
    input_bindings: tuple[Binding, ...]
    #: The states come first, and are never predicated.
    output_roles: tuple[Role, ...]
    is_reversed: bool
    #: A loop in the opposite direction, with only states as outputs.
    replay: LoopKernel | None = None
    #: Zeros replace an absent gradient in a product, so a NaN result may be `0 * inf`.
    declines_on_nan: bool = False

    @property
    def loops(self) -> list[LoopKernel]:
        """This loop and its replay, in the order of the operands of the launch."""
        return [self, self.replay] if self.replay else [self]

    @property
    def layout(self) -> Layout:
        has_rows = any(loop.step.layout is Layout.ROWS for loop in self.loops)
        return Layout.ROWS if has_rows else Layout.ELEMENTWISE
