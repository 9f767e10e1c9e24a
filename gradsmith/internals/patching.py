"""Temporary replacement of attributes of PyTorch's objects."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradsmith.internals.compatibility import make_incompatibility_error

_INHERITED = object()


@contextmanager
def replace_attribute(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set `owner.name` to `replacement` for the duration of the context.

    Raises `IncompatibleTorchError` if the attribute does not exist, because the patch
    would have no effect.
    """
    if not hasattr(owner, name):
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise make_incompatibility_error([f"{owner_name}.{name} does not exist"])
    original = vars(owner).get(name, _INHERITED)
    try:
        setattr(owner, name, replacement)
        yield
    finally:
        if original is not _INHERITED:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)
