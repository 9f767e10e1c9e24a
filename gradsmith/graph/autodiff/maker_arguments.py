"""Builds the arguments that a grad maker takes besides the operator's own."""

from collections.abc import Sequence
from typing import Any

from gradsmith.graph.ir.node import Value


def get_needs_input_grad(argument: Any, active_values: set[Value]) -> bool | list[bool]:
    """Return whether `argument` needs a gradient, or a list of flags for a tensor list."""
    if type(argument) is Value:
        return argument in active_values
    if type(argument) in (list, tuple):
        for element in argument:
            if type(element) is Value and element.layout:
                return [element in active_values for element in argument]
    return False


def get_output_grads(results: Sequence[Any], incoming: dict[Value, Value]) -> list[Any]:
    """Return the gradient in `incoming` of each of `results`, or None, nested alike."""
    return [
        (
            get_output_grads(item, incoming)
            if type(item) in (list, tuple)
            else incoming.get(item)
        )
        for item in results
    ]
