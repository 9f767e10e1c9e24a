"""A sequence of steps, and the inputs and outputs that delimit it."""

from typing import Any, NamedTuple

from gradsmith.graph.ir.node import Node, NodeProvenance, Step, Value
from gradsmith.graph.ir.signature import Kind


class GraphArgument(NamedTuple):
    """An input or an output of a graph."""

    kind: Kind
    target: str | int | None
    value: Value
    #: For an input: whether callers may pass strides other than those of `value`.
    any_strides: bool = False


class Subgraph(NamedTuple):
    """One straight-line graph."""

    inputs: list[GraphArgument]
    nodes: list[Node]
    outputs: list[GraphArgument]
    is_symbolic: bool = False


class Graph:
    """The steps of a functional program, in execution order."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        #: The provenance that each new node gets.
        self.provenance = NodeProvenance()
        #: The Value that holds each symbolic expression.
        self.numbers: dict[Any, Value] = {}
