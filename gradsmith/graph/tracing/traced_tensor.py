"""The tensor subclass that a program sees during tracing: a layout without data."""

import sys
import types
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn, override

import torch
from torch.overrides import TorchFunctionMode

from gradsmith import internals
from gradsmith.errors import GradsmithError
from gradsmith.graph.tracing import autograd_control
from gradsmith.graph.tracing.aliasing import Alias
from gradsmith.graph.tracing.allowlist import block_unlisted_attributes, wrap_grad_fn
from gradsmith.graph.tracing.context import TraceContext
from gradsmith.graph.tracing.hook_handle import TensorHook
from gradsmith.graph.tracing.runtime_asserts import record_runtime_assert


class TracedTensor(torch.Tensor):
    """A tensor without data, whose `alias` holds its current value on the tape.

    Methods that would bypass the dispatcher are overridden, or raise
    `UnsupportedError`.
    """

    alias: Alias
    tracer: TraceContext

    __torch_function__ = internals.tensors.DISABLED_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> NoReturn:  # type: ignore[override]
        raise GradsmithError(
            f"{func} was called on a traced tensor that escaped from build_backward and has "
            "no values. The model probably stored it in a list or a global."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TracedTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        if not format_spec:
            return repr(self)
        return format(
            self._convert_constant("formatting a tensor", torch.Tensor.item),
            format_spec,
        )

    def __bool__(self) -> bool:
        asserted_value = record_runtime_assert(self.tracer, self, sys._getframe(1))
        if asserted_value is not None:
            return asserted_value
        return bool(self._convert_constant("a branch on a tensor", bool))

    def __float__(self) -> float:
        return float(self._convert_constant("float() of a tensor", float))

    @override
    def tolist(self) -> Any:
        return self._convert_constant("tolist()", torch.Tensor.tolist)

    def _convert_constant(
        self, operation: str, convert: Callable[[torch.Tensor], Any]
    ) -> Any:
        """Apply `convert` to the contents. Raise, naming `operation`, unless constant."""
        constant_value = self.tracer.read_constant(self, operation)
        with internals.dispatch.bypass_modes():
            return convert(constant_value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.tracer.raise_unsupported("pickling a tensor needs its values")

    @property
    def data(self) -> torch.Tensor:
        return autograd_control.get_data(self.tracer, self)

    @data.setter
    def data(self, new_tensor: torch.Tensor) -> None:
        autograd_control.set_data(self.tracer, self, new_tensor)

    @override
    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        if internals.autograd.is_in_function_transform():
            internals.tensors.set_requires_grad(self, requires_grad)
        else:
            autograd_control.set_requires_grad(self.tracer, self, requires_grad)
        return self

    requires_grad = property(internals.tensors.get_requires_grad, requires_grad_)  # type: ignore[arg-type]

    @override
    def detach_(self) -> torch.Tensor:
        autograd_control.detach_in_place(self.tracer, self)
        return self

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        return wrap_grad_fn(internals.tensors.get_grad_fn(self))

    @property
    def grad(self) -> torch.Tensor | None:
        """The assigned gradient, or that of the real tensor. None for an intermediate."""
        tracer = self.tracer
        if id(self) in tracer.assigned_grads:
            return tracer.assigned_grads[id(self)]
        real = tracer.real_tensors.get(id(self))
        if real is None:
            return None
        tracer.reads_real_grad = True
        return real.grad

    @grad.setter
    def grad(self, new_tensor: torch.Tensor | None) -> None:
        if id(self) in self.tracer.real_tensors:
            self.tracer.assigned_grads[id(self)] = new_tensor
        elif new_tensor is not None:
            self.tracer.raise_unsupported(
                "a graph cannot assign .grad of a tensor that it computes"
            )

    @override
    def as_subclass(self, cls: type[Any]) -> Any:
        with internals.dispatch.disable_torch_function():
            result = torch.ops.aten.alias.default(self)
        return _set_class(result, cls)

    @override
    def numpy(self, *, force: bool = False) -> NoReturn:
        self.tracer.raise_unsupported("numpy() needs the values of a tensor")

    @override
    def register_hook(self, hook: Any) -> Any:
        tracer = self.tracer
        value = autograd_control.get_node_value(tracer, self, "register_hook")
        tracer.hooks.append(TensorHook(hook, value, tracer.update_provenance()))
        return tracer.hooks[-1]

    @override
    def retain_grad(self) -> None:
        value = autograd_control.get_node_value(self.tracer, self, "retain_grad")
        self.tracer.tape.annotations.retained.add(value)

    @override
    def backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.tracer.raise_unsupported(
            "backward() cannot be part of a graph; use torch.autograd.grad"
        )


def _make_read_only(name: str) -> property:
    """Return a property for `Tensor.name` that raises if assigned a different value.

    Assigning the same value is allowed, because in-place operators reset hooks to None.
    """
    getter = getattr(torch.Tensor, name).__get__

    def check_assignment(tensor: TracedTensor, value: Any) -> None:
        if value is not getter(tensor):
            tensor.tracer.raise_unsupported(
                f"assigning Tensor.{name} cannot be part of a graph"
            )

    return property(getter, check_assignment)


for _name in internals.tensor_attributes.READ_ONLY:
    setattr(TracedTensor, _name, _make_read_only(_name))
block_unlisted_attributes(
    TracedTensor,
    torch.Tensor,
    internals.tensor_attributes.RECORDED | internals.tensor_attributes.METADATA,
    "Tensor",
)


class _TracedSubclass(TracedTensor):
    """The base that follows the user's subclass in the method resolution order."""

    real_class: type[torch.Tensor]

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        """Restore the default, which PyTorch disables if `__torch_dispatch__` is defined."""
        base: Any = super(TracedTensor, cls)
        return base.__torch_function__(*args, **kwargs)


@cache
def make_traced_class(tensor_class: type[torch.Tensor]) -> type[TracedTensor]:
    """Return the class of the traced tensors for instances of `tensor_class`."""
    if issubclass(tensor_class, TracedTensor):
        return tensor_class
    if tensor_class is torch.Tensor:
        return TracedTensor
    return types.new_class(
        tensor_class.__name__,
        (tensor_class, _TracedSubclass),
        exec_body=lambda body: body.update(real_class=tensor_class),
    )


def get_real_class(tensor: torch.Tensor) -> type[torch.Tensor]:
    """Return the class that `tensor` would have in eager."""
    if isinstance(tensor, _TracedSubclass):
        return tensor.real_class
    return torch.Tensor if isinstance(tensor, TracedTensor) else type(tensor)


def _set_class(tensor: TracedTensor, tensor_class: type[torch.Tensor]) -> TracedTensor:
    if internals.tensors.overrides_dispatch(tensor_class) and not issubclass(
        tensor_class, TracedTensor
    ):
        tensor.tracer.raise_unsupported(
            f"{tensor_class.__name__} defines __torch_dispatch__"
        )
    tensor.__class__ = make_traced_class(tensor_class)
    return tensor


class TensorIndexMode(TorchFunctionMode):
    """Converts `tensor[index]` with a traced 0-D integer index to `select`.

    PyTorch's indexing needs a concrete int, whereas `select` accepts a symbolic one. A
    `__getitem__` on TracedTensor would permanently make 0-D tensors look like
    sequences.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__:
            return _select_by_tensor_indices(*args)
        return func(*args, **(kwargs or {}))


def _select_by_tensor_indices(tensor: torch.Tensor, index: Any) -> Any:
    indices = index if type(index) is tuple else (index,)
    for dim, element in enumerate(indices):
        if (
            type(element) is TracedTensor
            and not element.ndim
            and element.dtype == torch.int64
        ):
            selected = torch.ops.aten.select.int(tensor, dim, element.item())
            return _select_by_tensor_indices(
                selected, indices[:dim] + indices[dim + 1 :]
            )
        if type(element) is not slice:
            break
    return tensor[index]
