"""Dynamo's native checks of dicts and tensors, which need no import of Dynamo itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

#: Returns a number that changes whenever an entry is added, replaced or removed, except
#: when `update` fills an empty dict.
get_dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version


def make_tensor_check(examples: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a function that tests whether its arguments have the metadata of `examples`.

    It compares type, dispatch keys, dtype, device, `requires_grad`, sizes and strides.
    """
    sizes: Any = [list(tensor.shape) for tensor in examples]
    strides: Any = [list(tensor.stride()) for tensor in examples]
    return torch._C._dynamo.guards.TensorGuards(
        *examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check
