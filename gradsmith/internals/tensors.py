"""Wrapper tensors, storage identity and version counters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
#: The attributes of `Tensor` that give its base, and whether it has one.
BASE_ATTRIBUTE, IS_VIEW_METHOD = "_base", "_is_view"


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def get_storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def mark_as_parameter(tensor: Any) -> None:
    tensor._is_param = True


def set_wrapper_layout(tensor: torch.Tensor, reference_tensor: torch.Tensor) -> None:
    """Copy the layout of `reference_tensor` to the wrapper `tensor`, bypassing autograd."""
    keys = torch._C.DispatchKey
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._IncludeDispatchKeyGuard(keys.Meta),
    ):
        torch.ops.aten.set_.source_Storage_storage_offset(
            tensor,
            torch.Tensor.untyped_storage(reference_tensor),
            reference_tensor.storage_offset(),
            reference_tensor.shape,
            reference_tensor.stride(),
        )


def get_versions(items: Sequence[Any]) -> list[int]:
    """Return the version counter of each item, or 0 for a number or an inference tensor."""
    try:
        return list(map(_get_version, items))
    except (TypeError, RuntimeError):
        return [
            (
                _get_version(item)
                if isinstance(item, torch.Tensor) and not item.is_inference()
                else 0
            )
            for item in items
        ]


#: Whether a subclass, a dispatch mode or a function transform intercepts ops on a tensor.
is_subclass_like: Callable[[torch.Tensor], bool] = (
    torch._C._dispatch_isTensorSubclassLike
)
is_alias_of: Callable[[torch.Tensor, torch.Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


# The base implementations, which bypass overrides on `Tensor` and its subclasses.
_TENSOR_BASE: Any = torch._C.TensorBase
_get_version: Callable[[torch.Tensor], int] = _TENSOR_BASE._version.__get__
get_grad_fn: Callable[[torch.Tensor], Any] = _TENSOR_BASE.grad_fn.__get__
get_requires_grad: Callable[[torch.Tensor], bool] = _TENSOR_BASE.requires_grad.__get__
set_requires_grad: Callable[[torch.Tensor, bool], None] = (
    _TENSOR_BASE.requires_grad.__set__
)
detach_in_place: Callable[[torch.Tensor], Any] = _TENSOR_BASE.detach_


def overrides_dispatch(tensor_class: type[torch.Tensor]) -> bool:
    return tensor_class.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def get_detach_entry_points() -> list[tuple[Any, str]]:
    """Return each (owner, attribute) besides the method through which `detach_` is called."""
    packet = torch.ops.aten.detach_
    return [(torch, "detach_"), (packet, "_op"), (packet.default, "_op")]


#: The function through which Dynamo's graphs read `tensor.data`.
DATA_GETTER = torch._C._autograd, "_get_data_attr"
#: The function behind `torch._check_tensor_all`. It takes an error type, a tensor and a message.
TENSOR_CHECK = torch, "_check_tensor_all_with"
assert_async: Callable[[torch.Tensor, str], None] = torch._assert_async
