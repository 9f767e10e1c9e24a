"""The tables and hooks of `nn.Module`, and pytree containers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.utils import _pytree

from gradsmith.internals.patching import replace_attribute


def get_tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts that hold the parameters and the buffers of `module` itself."""
    return module._parameters, module._buffers


#: The suffix of the name of each attribute that holds hooks.
HOOK_TABLE_SUFFIX = "_hooks"
#: The attribute that `Module.compile` assigns.
CALL_ATTRIBUTES = ("_compiled_call_impl",)
#: The methods that act on a module's state, which a subclass or a hook may customize.
STATE_METHODS = (
    "train",
    "apply",
    "_apply",
    "state_dict",
    "load_state_dict",
    "_load_from_state_dict",
    "register_buffer",
    "register_parameter",
    "add_module",
    "extra_repr",
)
_HOOK_TABLES = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)
#: The dicts that every call of a module may read.
MODULE_TABLES = frozenset(("_parameters", "_buffers", "_modules", *_HOOK_TABLES))
#: The globals of `call_module` that hold the hooks of all modules.
GLOBAL_HOOK_TABLES = frozenset(f"_global{name}" for name in _HOOK_TABLES)
#: The attributes in which a recurrent module caches its parameters. It rebuilds them
#: when a parameter changes.
WEIGHT_LISTS = "_flat_weights", "_flat_weight_refs"


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


call_module: Callable[..., Any] = nn.Module._call_impl


def intercept_modules(replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace the method that runs the hooks and the `forward` of every module."""
    return replace_attribute(nn.Module, "_call_impl", replacement)


def find_pytree_node_type(item: Any) -> Any:
    """Return the pytree flatten and unflatten functions of `item`, or None for a leaf."""
    return _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(item))


def get_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def share_state(module: nn.Module, owner: nn.Module) -> None:
    """Make `module` use the same parameter, buffer and submodule dicts as `owner`."""
    names = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"
    vars(module).update({name: vars(owner)[name] for name in names})


def has_own_call_logic(module: nn.Module) -> bool:
    """Return whether `module` has hooks of its own or was compiled in place."""
    is_compiled = module._compiled_call_impl is not None
    return is_compiled or has_forward_hooks(module) or has_backward_hooks(module)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


#: Returns the leaves of nested containers, and their `TreeSpec`.
flatten_tree: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
