"""Traversal of nested arguments, and autocast control. See also eager/utils.h."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from gradsmith import internals
from gradsmith.makers.runtime import SEQUENCE_TYPES


def collect_tensors(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors in `values` and in its nested lists and tuples, in order."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, SEQUENCE_TYPES):
            tensors += collect_tensors(value)
    return tensors


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in the nested `value`. Tuples become lists."""
    if isinstance(value, SEQUENCE_TYPES):
        return [map_tensors(function, element) for element in value]
    return function(value) if isinstance(value, Tensor) else value


def drop_undefined_lists(grads: Iterable[Any]) -> list[Any]:
    """Replace each list in `grads` that contains no tensor with None."""
    return [grad if collect_tensors([grad]) else None for grad in grads]


def flatten_lists(
    values: Sequence[Any], primals: Sequence[Any], list_indices: Sequence[int]
) -> Sequence[Any]:
    """Replace the lists at `list_indices` with None, and append their elements.

    The autograd engine does not traverse lists. A list that is None contributes one None
    for each element of the corresponding list in `primals`.
    """
    if not list_indices:
        return values
    elements = [
        element
        for index in list_indices
        for element in values[index] or [None] * len(primals[index] or ())
    ]
    return (
        *(
            None if index in list_indices else value
            for index, value in enumerate(values)
        ),
        *elements,
    )


def unflatten_lists(
    flat_values: Sequence[Any], primals: Sequence[Any], list_indices: Sequence[int]
) -> Sequence[Any]:
    """Invert `flatten_lists`, taking the length of each list from `primals`."""
    if not list_indices:
        return flat_values
    values, start = list(flat_values[: len(primals)]), len(primals)
    for index in list_indices:
        if primals[index] is not None:
            end = start + len(primals[index])
            values[index], start = list(flat_values[start:end]), end
    return values


def call_without_autocast(
    function: Callable[..., Any], arguments: Sequence[Any]
) -> Any:
    """Return `function(*arguments)` with autocast disabled: formulas set their dtypes."""
    if not internals.dispatch.is_any_autocast_enabled():
        return function(*arguments)
    with internals.dispatch.disable_autocast():
        return function(*arguments)
