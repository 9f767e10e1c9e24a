"""The `nn.Module` that `TrainingGraphs.module()` returns."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import nn

from gradsmith import internals
from gradsmith.errors import GradsmithError
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.runtime.dispatcher import Call

#: Attributes that belong to the wrapper. Mixed-precision libraries replace `forward`.
_OWN_ATTRIBUTES = frozenset(("forward", "_original_forward", "__class__"))


class TrainingModule(nn.Module):
    """Called like the model, whose parameters, buffers and children it shares."""

    _call: Call
    _build_copy: Callable[[Any], nn.Module]

    def __init__(self, call: Call, build_copy: Callable[[Any], nn.Module]) -> None:
        """`build_copy` builds the module of a copy of the model."""
        super().__init__()
        vars(self).update(_call=call, _build_copy=build_copy)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace the dispatcher
            return torch.compiler.disable(self._call.__call__)(*args, **kwargs)
        return self._call(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Skip the global module hooks, which the graphs already contain."""
        if internals.modules.has_own_call_logic(self):
            return super().__call__(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def __reduce__(self) -> NoReturn:
        raise GradsmithError(
            "Built graphs cannot be pickled. Save the state_dict() instead."
        )


class _FunctionWrapper(TrainingModule):
    """Holds the modules and parameters that a plain function uses."""

    def __init__(self, call: Call, build_copy: Callable[[Any], nn.Module]) -> None:
        super().__init__(call, build_copy)
        internals.modules.get_children(self).update(call.captured.roots)
        parameters, _ = internals.modules.get_tensor_tables(self)
        for source in call.captured.sources:
            is_unregistered = (
                source.graph_argument.kind != Kind.INPUT and not source.state_slots
            )
            if is_unregistered and isinstance(source.real, nn.Parameter):
                parameters[str(source.graph_argument.target)] = source.real

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise GradsmithError(
            "The graphs of a plain function cannot be copied; build them from a module."
        )


class _ModuleWrapper(TrainingModule):
    """Forwards attribute access to the model, which is its `__wrapped__`."""

    __wrapped__: nn.Module

    def __init__(self, call: Call, build_copy: Callable[[Any], nn.Module]) -> None:
        super().__init__(call, build_copy)
        model = _get_root_module(call.captured.model)
        assert model is not None
        internals.modules.share_state(self, model)
        del vars(self)["training"]
        vars(self)["__wrapped__"] = model

    def __getattr__(self, name: str) -> Any:
        if "__wrapped__" not in vars(self):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own_attribute(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own_attribute(name):
            object.__delattr__(self, name)
        else:
            delattr(self.__wrapped__, name)

    def _is_own_attribute(self, name: str) -> bool:
        return (
            name in _OWN_ATTRIBUTES
            or name in vars(self)
            or name in internals.modules.CALL_ATTRIBUTES
        )

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self.__wrapped__)})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Return the module of a copy of the model, with graphs of its own."""
        return self._build_copy(copy.deepcopy(self._call.captured.model, memo))


def make_training_module(
    call: Call, build_copy: Callable[[Any], nn.Module]
) -> nn.Module:
    """Return a wrapper whose class has the model's name and its `forward` signature.

    Libraries inspect the class to find the arguments that hold labels.
    """
    model = call.captured.model
    root_module = _get_root_module(model)

    def forward(self: TrainingModule, /, *args: Any, **kwargs: Any) -> Any:
        return TrainingModule.forward(self, *args, **kwargs)

    with suppress(ValueError):  # a built-in function has no signature
        signature = inspect.signature(
            root_module.forward
            if root_module is not None and model is root_module
            else model
        )
        name = "_self" if "self" in signature.parameters else "self"
        receiver = inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
        parameters = [receiver, *signature.parameters.values()]
        vars(forward)["__signature__"] = signature.replace(parameters=parameters)
    members: dict[str, Any] = {"forward": forward, "__module__": __name__}
    base: type[TrainingModule] = _FunctionWrapper
    name = TrainingModule.__name__
    if root_module is not None:
        base, name = _ModuleWrapper, type(root_module).__name__
        for method in (*internals.modules.STATE_METHODS, *_CONTAINER_METHODS):
            if hasattr(type(root_module), method):
                members[method] = _make_delegate(method)
    module: nn.Module = type(name, (base,), members)(call, build_copy)
    return module


_CONTAINER_METHODS = (
    "__len__",
    "__iter__",
    "__contains__",
    "__getitem__",
    "__setitem__",
    "__delitem__",
)


def _make_delegate(name: str) -> Callable[..., Any]:
    def call_model_method(self: _ModuleWrapper, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.__wrapped__, name)(*args, **kwargs)
        return self if result is self.__wrapped__ else result

    return call_model_method


def _get_root_module(model: Any) -> nn.Module | None:
    """Return `model`, or the module that it is a method of."""
    root_module = model.__self__ if inspect.ismethod(model) else model
    return root_module if isinstance(root_module, nn.Module) else None
