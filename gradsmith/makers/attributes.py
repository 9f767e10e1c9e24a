"""Converts `Scalar` and `IntArray` attributes that callers pass as tensors."""

from typing import Any

import torch
from torch import Tensor

from gradsmith.errors import GradsmithError, UnsupportedError


def scalar(value: Any, name: str) -> Any:
    """Return the attribute `name` as a number, from a number or a one-element tensor."""
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise GradsmithError(
            f"`{name}` is one number, but its tensor has shape {list(value.shape)}."
        )
    _reject_requires_grad(value, name)
    return value.item()


def scalars(values: Any, name: str) -> Any:
    """Return the attribute `name` as a list of numbers, from a tensor or a list."""
    if isinstance(values, Tensor):
        if values.ndim > 1:
            raise GradsmithError(
                f"`{name}` is a flat list, but its tensor has shape {list(values.shape)}."
            )
        _reject_requires_grad(values, name)
        return values.tolist() if values.ndim else [values.item()]
    if isinstance(values, (list, tuple)):
        return [scalar(value, name) for value in values]
    return values


def integers(values: Any, name: str) -> Any:
    """Convert like `scalars`, and raise GradsmithError if an element is a float."""
    values = scalars(values, name)
    if isinstance(values, list) and any(isinstance(value, float) for value in values):
        raise GradsmithError(
            f"`{name}` is a list of integers, but its value is {values}."
        )
    return values


def _reject_requires_grad(tensor: Tensor, name: str) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"`{name}` is an attribute and gets no gradient. Pass `{name}.detach()`, or "
            "declare it as a Tensor."
        )
