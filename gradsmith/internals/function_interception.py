"""Intercepts every call of a `torch.autograd.Function` during capture."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.function import _SingleLevelFunction

from gradsmith.internals.patching import replace_attribute


def apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the C++ `apply` of `function`, bypassing `intercept_functions`."""
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)


@contextmanager
def intercept_functions(apply: Callable[..., Any]) -> Iterator[None]:
    """Redirect each call of a Function to `apply`, with default arguments filled in."""
    with ExitStack() as stack:
        stack.enter_context(
            replace_attribute(_SingleLevelFunction, "apply", classmethod(apply))
        )
        # `Function.apply` is implemented in C++ and does not call `super().apply`.
        for patch in _make_native_apply_patches(apply):
            stack.enter_context(patch)
        yield


def _make_native_apply_patches(apply: Callable[..., Any]) -> list[Any]:
    """Return the patches that redirect `Function.apply` to `apply`."""
    thread = threading.get_ident()
    grad_modes: dict[Any, bool] = {}

    def apply_with_defaults(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if has_setup_context(function):
            bound = inspect.signature(function.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return apply(function, *args, **kwargs)

    def intercept_attribute(function: Any, name: str) -> Any:
        """Intercept calls of an `apply` that was bound earlier, as in `mish = Mish.apply`.

        Attribute lookups on the class are the only Python code that such a call runs.
        """
        if name in ("_backward_cls", "forward") and threading.get_ident() == thread:
            # A call looks up both names during one bytecode instruction of the caller,
            # and disables grad mode before it looks up `forward`.
            caller = sys._getframe(1)
            call_site = function, id(caller), caller.f_lasti
            if name == "forward" and call_site in grad_modes:
                grad_mode = grad_modes.pop(call_site)
                return functools.partial(_apply_as_forward, apply, function, grad_mode)
            if name == "_backward_cls" and not is_autograd_kernel(function):
                grad_modes[call_site] = torch.is_grad_enabled()
        return type.__getattribute__(function, name)

    return [
        replace_attribute(
            torch.autograd.Function, "apply", classmethod(apply_with_defaults)
        ),
        replace_attribute(
            type(torch.autograd.Function), "__getattribute__", intercept_attribute
        ),
    ]


def _apply_as_forward(
    apply: Callable[..., Any],
    function: Any,
    grad_mode: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run `apply` as the `forward` that PyTorch's C++ `apply` is about to call."""
    ctx, args = (None, args) if has_setup_context(function) else (args[0], args[1:])
    with torch.set_grad_enabled(grad_mode):
        result = apply(function, *args, **kwargs)
    if ctx is not None:  # otherwise `setup_context` marks the results
        results = result if isinstance(result, tuple) else (result,)
        tensors = [tensor for tensor in results if isinstance(tensor, torch.Tensor)]
        ctx.mark_non_differentiable(
            *[tensor for tensor in tensors if not tensor.requires_grad]
        )
        ctx.mark_dirty(
            *[
                tensor
                for tensor in tensors
                if grad_mode
                and tensor.requires_grad
                and any(tensor is argument for argument in args)
            ]
        )
    return result


def is_autograd_kernel(function: type) -> bool:
    """Return whether `function` is an operator's Autograd kernel, not a user's Function."""
    return not issubclass(
        function, torch.autograd.Function
    ) or function.__name__.startswith("GeneratedBackwardFor_")


def has_setup_context(function: Any) -> bool:
    return bool(function.setup_context != _SingleLevelFunction.setup_context)


def get_dynamo_saved_tensors(function: Any) -> list[torch.Tensor] | None:
    """Return the saved tensors of a Function that Dynamo generated, or None for others."""
    if function.__qualname__ != "AutogradFunctionApply.__call__.<locals>.ApplyTemplate":
        return None
    variables = inspect.getclosurevars(function.forward).nonlocals
    return [
        item
        for index, item in enumerate(variables["saved_values"])
        if index in variables["saved_for_backward_idx"]
        and isinstance(item, torch.Tensor)
    ]


class RegisteredFormula(NamedTuple):
    """The arguments of `torch.library.register_autograd`."""

    backward: Callable[..., Any]
    setup_context: Callable[..., Any] | None


def get_registered_formula(node: Any) -> RegisteredFormula | None:
    """Return the formula of the custom operator whose `grad_fn` is `node`, if it has one."""
    function = getattr(node, "_forward_cls", None)
    if function is None or not function.__name__.startswith("GeneratedBackwardFor_"):
        return None
    variables = inspect.getclosurevars(function.backward).nonlocals
    if "orig_backward" in variables:  # the wrapper for lists of tensors
        variables = inspect.getclosurevars(variables["orig_backward"]).nonlocals
    info = variables["info"]
    return info._backward_fn and RegisteredFormula(
        info._backward_fn, info._setup_context_fn
    )
