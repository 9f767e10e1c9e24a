"""Lets an optimizer's code run with tensors for its learning rate and step count."""

from collections.abc import Collection
from typing import Any, override

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: The result of each comparison of a positive number with zero.
_COMPARISONS_WITH_ZERO = {"ne": True, "gt": True, "ge": True}
_COMPARISONS_WITH_ZERO |= {"eq": False, "le": False, "lt": False}


class TensorScalarMode(TorchFunctionMode):
    """Keeps numbers in the graph as 0-D tensors, where the code would read their values.

    Args:
        positive_ids: The ids of the hyperparameter tensors that are known to be positive.
    """

    def __init__(self, positive_ids: Collection[int]) -> None:
        super().__init__()
        self.positive_ids = positive_ids

    @override
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "item":
            return args[0].to(torch.float64, copy=True)
        if (
            (result := _COMPARISONS_WITH_ZERO.get(name.strip("_"))) is not None
            and id(args[0]) in self.positive_ids
            and isinstance(args[1], (int, float))
            and args[1] == 0
        ):
            return result
        # These keywords multiply the second operand, and take only Python numbers.
        keyword = "value" if name.startswith(("addcmul", "addcdiv")) else "alpha"
        if isinstance(factor := kwargs.get(keyword), Tensor):
            del kwargs[keyword]
            factor = _match_precision(factor, args[0])
            if name in ("add", "add_") and factor.device == args[0].device:
                return getattr(Tensor, name.replace("add", "addcmul"))(*args, factor)
            args = args[0], args[1] * factor, *args[2:]
        elif name.rstrip("_") in ("mul", "div") and isinstance(args[1], Tensor):
            args = args[0], _match_precision(args[1], args[0]), *args[2:]
        return func(*args, **kwargs)


def _match_precision(number: Tensor, operand: Tensor) -> Tensor:
    """Round `number` once for all float32 operands, where each kernel would do it again."""
    is_number = number.ndim == 0 and number.dtype == torch.float64
    needs_float32 = is_number and operand.ndim and operand.dtype == torch.float32
    return number.float() if needs_float32 else number
