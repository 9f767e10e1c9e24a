"""Dispatch modes, dispatch keys, operator overloads and thread-local state."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, override

import torch
from torch._decomp import decomposition_table
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
disable_modes: Any = _python_dispatch._disable_current_modes
disable_autocast: Any = torch._C._DisableAutocast
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
copy_tensors: Any = torch._foreach_copy_


class BareDispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode whose `__torch_dispatch__` has no Dynamo wrapper."""

    @classmethod
    @override
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo and wrap every call


def get_schema(target: Any) -> Any:
    """Return the schema of an overload, or None if `target` is a Python function."""
    return getattr(target, "_schema", None)


def is_dispatched(target: Any) -> bool:
    """Return whether the dispatcher has `target`, which is false if only TorchScript does."""
    return bool(torch._C._dispatch_has_kernel(target.name()))


def is_composite_implicit(target: Any) -> bool:
    """Return whether `target` has a CompositeImplicitAutograd kernel and no device kernel."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return is_dispatched(target) and [
        has_kernel(target.name(), key)
        for key in (
            "CompositeImplicitAutograd",
            "CompositeExplicitAutograd",
            "CPU",
            "CUDA",
        )
    ] == [True, False, False, False]


def enable_python_dispatcher() -> Any:
    return torch._C._EnablePythonDispatcher()


def bypass_modes() -> Any:
    """Skip Python dispatch. It is cheaper than `disable_modes`, and needs plain tensors."""
    return torch._C._DisableTorchDispatch()


def expand_composite(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the C++ composite kernel of `target`, as eager does, even if Python has one."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return target._op_dk(key, *args, **kwargs)


def unwrap_operator(target: Any) -> Callable[..., Any]:
    """Return the C++ callable of `target`, which skips the Python wrapper."""
    call: Callable[..., Any] = getattr(target, "_op", target)
    return call


def has_autograd_kernel(target: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    keys = "Autograd", "AutogradCPU", "AutogradCUDA"
    return any(has_kernel(target.name(), key) for key in keys)


# Thread-local values, which PyTorch propagates to the threads of the autograd engine.
has_thread_value: Callable[[str], bool] = torch._C._is_key_in_tls
get_thread_value: Callable[[str], Any] = torch._C._get_obj_in_tls
set_thread_value: Callable[[str, Any], None] = torch._C._stash_obj_in_tls
remove_thread_value: Callable[[str], None]
if hasattr(torch._C, "_remove_obj_from_tls"):
    remove_thread_value = torch._C._remove_obj_from_tls
else:  # torch 2.11 cannot remove a key, so the value None stands for its absence

    def has_thread_value(key: str) -> bool:
        return torch._C._is_key_in_tls(key) and get_thread_value(key) is not None

    def set_thread_value(key: str, value: Any) -> None:
        # That version releases a reference to `value` that it never acquired.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        torch._C._stash_obj_in_tls(key, value)

    def remove_thread_value(key: str) -> None:
        set_thread_value(key, None)


def get_decomposition(target: Any) -> Callable[..., Any] | None:
    """Return PyTorch's decomposition of `target` into simpler operators, if it has one."""
    aten_implementation = getattr(target, "impl_aten", None)  # `prims` only
    return aten_implementation or decomposition_table.get(target)


def get_binding(name: str) -> Callable[..., Any]:
    """Return the C++ binding of the operator `name`, which has no Python wrapper."""
    namespaces = torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase
    bindings: list[Callable[..., Any]] = [
        getattr(namespace, name) for namespace in namespaces if hasattr(namespace, name)
    ]
    return bindings[0]


AFTER_AUTOGRAD: Any = torch._C._after_autograd_keyset
dispatch_below_autograd: Any = torch._C._AutoDispatchBelowADInplaceOrView
_is_device_kernel_next_cache: dict[int, bool] = {}
_DEVICE_KEYS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def is_device_kernel_next(keys: Any) -> bool:
    """Return whether a redispatch of `keys` below autograd reaches a CPU or CUDA kernel."""
    if (bits := keys.raw_repr()) not in _is_device_kernel_next_cache:
        _is_device_kernel_next_cache[bits] = (
            keys & AFTER_AUTOGRAD
        ).highestPriorityTypeId() in _DEVICE_KEYS
    return _is_device_kernel_next_cache[bits]


def get_entry_points(target: Any, name: str) -> list[tuple[Any, str]]:
    """Return each (owner, attribute) through which Python calls a `torch.nn` operator."""
    return [(target, "_op"), (torch._C._nn, name)]


def get_recurrent_entry_points() -> Iterator[tuple[Any, str]]:
    """Yield each (owner, attribute) through which Python calls a recurrent layer."""
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        yield from [(torch, name), (torch._VF, name)]
        yield getattr(torch.ops.aten, name).input, "_op"


@contextmanager
def disable_cudnn() -> Iterator[None]:
    """Disable cuDNN. Unlike `torch.backends.cudnn.flags`, this resets no other flag."""
    was_enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(was_enabled)


def call_onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


@contextmanager
def enable_autograd_keys() -> Iterator[None]:
    """Undo `dispatch_below_autograd`, for Python code that a kernel calls."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradOther, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
    ):
        yield


def format_schema_type(schema_type: Any) -> str:
    """Return `schema_type` in the syntax of an operator schema."""
    if isinstance(schema_type, torch.OptionalType):
        return format_schema_type(schema_type.getElementType()) + "?"
    if isinstance(schema_type, torch.ListType):
        return format_schema_type(schema_type.getElementType()) + "[]"
    return "Scalar" if str(schema_type) == "number" else str(schema_type)


def get_active_mode() -> Any:
    """Return the dispatch mode that will receive the next operator call, or None."""
    is_disabled = torch._C._dispatch_tls_is_dispatch_key_excluded(
        torch._C.DispatchKey.Python
    )
    return None if is_disabled else _python_dispatch._get_current_dispatch_mode()


count_function_modes: Callable[[], int] = torch._C._len_torch_function_stack
get_function_modes: Callable[[], list[Any]] = (
    torch.overrides._get_current_function_mode_stack
)
disable_torch_function: Any = torch._C.DisableTorchFunction
