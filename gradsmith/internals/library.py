"""Operator registration and lookup."""

from collections.abc import Callable
from typing import Any

import torch


def get_operator(name: str) -> Any:
    """Return the overload with a dispatcher name such as "aten::sum.dim_IntList"."""
    namespace, op, overload, *_ = *name.replace("::", ".").split("."), "default"
    return getattr(getattr(getattr(torch.ops, namespace), op), overload)


def has_operator(name: str) -> bool:
    return bool(torch._C._dispatch_has_kernel(name))


def destroy_library(library: Any) -> None:
    library._destroy()


def register_fake(library: Any, name: str, kernel: Callable[..., Any]) -> None:
    """Like `torch.library.register_fake`, without its slow inspection of the caller."""
    entry = torch._library.simple_registry.singleton.find(name)
    library._registration_handles.append(
        entry.fake_impl.register(kernel, "gradsmith", library)
    )
