"""Holds the detached values of a formula constant, so that finite differences apply.

The gradient of a formula that calls `detach` is the derivative of another function: the
one in which each detached value is a constant.
"""

from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradsmith.verify.op_call import OpCall

type Forward = Callable[[OpCall], Sequence[Any]]


class _DetachMode(TorchFunctionMode):
    """Calls `replacement` in place of each `aten.detach`."""

    def __init__(self, replacement: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.replacement = replacement

    @override
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:
            return self.replacement(*args)
        return func(*args, **kwargs or {})


def freeze_detached_values(composite: Forward, call: OpCall) -> Forward | None:
    """Return `composite` with the detached values that it has for `call`, if it has any."""
    values: list[Tensor] = []

    def record_value(tensor: Tensor) -> Tensor:
        values.append(tensor.detach())
        return values[-1]

    with _DetachMode(record_value):
        composite(call)

    def run_frozen(perturbed_call: OpCall) -> Sequence[Any]:
        remaining_values = iter(values)
        with _DetachMode(lambda _: next(remaining_values)):
            return composite(perturbed_call)

    return run_frozen if values else None
