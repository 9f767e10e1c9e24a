"""The autograd engine, grad modes, forward mode and `torch.func` levels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from gradsmith.internals.patching import replace_attribute


def is_node_scheduled(node: Any) -> bool:
    """Return whether the running backward pass will execute `node`."""
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        # PyTorch raises for a leaf that is an input of `torch.autograd.grad`.
        return True


def is_graph_retained() -> bool:
    """Return whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def intercept_engine(replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace the function through which `grad` and `backward` start the engine."""
    return replace_attribute(torch.autograd, "_engine_run_backward", replacement)


def run_engine(*args: Any, **kwargs: Any) -> Any:
    """Call the autograd engine, bypassing `intercept_engine`."""
    return torch.autograd.graph._engine_run_backward(*args, **kwargs)


#: Returns whether a `torch.func` transform, such as `grad` or `vmap`, is active.
is_in_function_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
has_input_requiring_grad: Callable[..., bool] = torch._C._any_requires_grad


class SingleLevelFunction(_SingleLevelFunction):
    """A Function that each level of `torch.func` transforms records separately."""

    _compiled_autograd_key = staticmethod(
        torch.autograd.Function._compiled_autograd_key
    )


def get_grad_modes() -> tuple[bool, bool]:
    """Return whether reverse mode and forward mode are enabled."""
    return torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()


@contextmanager
def set_grad_modes(reverse: bool, forward: bool) -> Iterator[None]:
    """Apply the result of `get_grad_modes` for the duration of the context."""
    with torch.set_grad_enabled(reverse), set_forward_mode_enabled(forward):
        yield


def set_forward_mode_enabled(enabled: bool = True) -> Any:
    return forward_ad._set_fwd_grad_enabled(enabled)


def may_differentiate() -> bool:
    """Return whether reverse mode, forward mode or a `torch.func` transform is active."""
    return torch.is_grad_enabled() or is_in_forward_mode() or is_in_function_transform()


def unpack_dual(tensor: torch.Tensor) -> Any:
    """Return the primal and the tangent of `tensor`. The tangent may be None."""
    return torch._unpack_dual(tensor, 0)


def get_unchecked_saved_tensors(ctx: Any) -> list[Any]:
    """Return the saved tensors of `ctx` without checking their version counters."""
    return [saved.data for saved in ctx._raw_saved_tensors]


def apply_node(node: Any, *arguments: Any) -> Any:
    """Call `node.apply`, recording it only at the current `torch.func` level."""
    if not is_in_function_transform():
        return node.apply(*arguments)
    with enable_single_level_autograd_function():
        return node.apply(*arguments)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@contextmanager
def disable_saved_tensors_hooks() -> Iterator[None]:
    """Make autograd ignore all saved-tensor hooks, including those pushed later."""
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)
