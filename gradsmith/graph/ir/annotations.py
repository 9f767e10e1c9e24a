"""The facts that a tape records about tensors, in addition to its nodes."""

from dataclasses import dataclass, field
from typing import Any

from gradsmith.graph.ir.node import CustomGradient, Value


@dataclass
class Annotations:
    """Autograd and mutation metadata, shared by a tape and its forks."""

    #: The earlier value of the same tensor, for a write that autograd did not record.
    predecessors: dict[Value, Value] = field(default_factory=dict)
    #: What eager's backward reads in place of a saved argument, or a saved result,
    #: after a write that left the version counter unchanged.
    overwritten_arguments: dict[Value, Value] = field(default_factory=dict)
    overwritten_results: dict[Value, Value] = field(default_factory=dict)
    #: The overwritten arguments whose contents are unchanged; they only get a reference.
    unchanged: set[Value] = field(default_factory=set)
    #: The input that each reference node refers to.
    references: dict[Value, Value] = field(default_factory=dict)
    #: The value of each input tensor after the call, if it was mutated.
    final_values: dict[Value, Value] = field(default_factory=dict)
    #: The leaves that the model created with `requires_grad=True`.
    leaves: set[Value] = field(default_factory=set)
    #: The values of the tensors on which the model called `retain_grad()`.
    retained: set[Value] = field(default_factory=set)
    #: The values with a hook, or with `retain_grad()`.
    observed: set[Value] = field(default_factory=set)
    #: A step for each tensor hook. Those of inputs and leaves are not on the tape.
    hooks: list[CustomGradient] = field(default_factory=list)
    #: For each checkpoint region: its range of steps, then the steps that its policy saves.
    checkpoints: list[tuple[int, ...]] = field(default_factory=list)
    #: Whether a node calls `torch.cond` or `scan`.
    has_control_flow: bool = False
    #: Keeps alive the Python callbacks that nodes refer to by key.
    callbacks: list[Any] = field(default_factory=list)

    def get_first_value(self, value: Value) -> Value:
        """Return the earliest value of the tensor that shares the autograd node of `value`."""
        while value in self.predecessors:
            value = self.predecessors[value]
        return value
