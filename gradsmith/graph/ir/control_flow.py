"""The operators that call subgraphs: `torch.cond` and `scan`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.node import Step, Value
from gradsmith.graph.ir.operators import Operator


class Body(NamedTuple):
    """A branch, or one iteration of a scan. Its steps read no value of another graph."""

    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]
    #: The `Tape.sizes` of the enclosing graph.
    sizes: Any


class ControlFlowOperator(Operator):
    """The operator of one call site. Its results are row-major and have new storage."""

    def __init__(self, short_name: str, bodies: Sequence[Body]) -> None:
        super().__init__(_reject_replay)
        self.is_python = False
        self.name, self.short_name = f"higher_order::{short_name}", short_name
        self.bodies = bodies


class CondOperator(ControlFlowOperator):
    """Takes a predicate, then the inputs of both `bodies`: the true and false branches."""

    def __init__(self, bodies: Sequence[Body]) -> None:
        super().__init__("cond", bodies)


class ScanOperator(ControlFlowOperator):
    """Takes carries, sequences and invariants; returns carries and stacked outputs.

    If the node is differentiable, its last outputs are the carries that each iteration
    received.
    """

    def __init__(self, body: Body, carry_count: int, sequence_count: int) -> None:
        super().__init__("scan", [body])
        self.carry_count, self.sequence_count = carry_count, sequence_count

    def split_inputs[T](self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Return the carries, the sequences and the invariants among `items`."""
        start, end = self.carry_count, self.carry_count + self.sequence_count
        return list(items[:start]), list(items[start:end]), list(items[end:])


def _reject_replay(*args: Any) -> NoReturn:
    raise UnsupportedError(
        "torch.cond and scan do not support a second build of graphs.joint, or a write "
        "through .data to one of their operands."
    )
