"""The runtime functions of `assert` and `raise`. checks.h is the C++ counterpart."""

from typing import Any

import torch
from torch import Tensor

_SEQUENCE_STYLES = {"list": list, "tuple": tuple}


def format_value(value: Any, style: str) -> str:
    """Return `value` as text.

    `style` is "repr", the name of a sequence class, or a format specification.
    """
    if value is None or style == "repr":
        return repr(value)
    if style == "torch.Size":
        return f"torch.Size({list(value)})"
    if style in _SEQUENCE_STYLES:
        return str(_SEQUENCE_STYLES[style](value))
    return format(value, style)


def get_truth_value(tensor: Tensor, default: bool) -> bool:
    """Return `bool(tensor)`, or `default` if a trace or a CUDA graph cannot read it."""
    if type(tensor) is not Tensor or tensor.is_meta:
        return default
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return default
    return bool(tensor)
