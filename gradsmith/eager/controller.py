"""Selects composites or kernels for gradients, and reports grad and autocast state."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from gradsmith import internals

# The mode is stored in PyTorch's thread-local state, which the autograd engine propagates
# to its worker threads. eager/controller.h reads the same keys.
_COMPOSITE_KEY = "gradsmith"
#: The key of the whole skip list. Followed by an op's name, it is the key of one entry.
_SKIP_LIST_KEY = "gradsmith:"

_name_counter = itertools.count()


class Controller:
    """Thread-local settings of eager execution."""

    @staticmethod
    @contextmanager
    def composite(enabled: bool = True, skip: Iterable[object] = ()) -> Iterator[None]:
        """Run gradients as composites, except those of the ops in `skip`.

        An op is named as "convolution", "aten::convolution" or by its `torch.ops` object.
        """
        skip = [skip] if isinstance(skip, str) else skip
        was_enabled = internals.dispatch.has_thread_value(_COMPOSITE_KEY)
        previous_skip_list = _get_skip_list()
        _set_mode(enabled, frozenset(_get_base_name(str(op)) for op in skip))
        try:
            yield
        finally:
            _set_mode(was_enabled, previous_skip_list)

    @staticmethod
    def unique_name(stem: str = "tensor") -> str:
        """Return `stem` with a numeric suffix that is unique in this process."""
        return f"{stem}_{next(_name_counter)}"

    @staticmethod
    def has_grad() -> bool:
        """Return whether grad mode is enabled."""
        return torch.is_grad_enabled()

    @staticmethod
    def autocast_dtype(device_type: str = "cpu") -> torch.dtype | None:
        """Return the autocast dtype of `device_type`, or None if autocast is disabled."""
        is_enabled = torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if is_enabled else None


def is_on_skip_list(op: str) -> bool:
    """Return whether the innermost `Controller.composite` has `op` in its `skip`."""
    skip_list = _get_skip_list()
    return bool(skip_list) and _get_base_name(op) in skip_list


def should_use_composite(op: str) -> bool:
    """Return whether `Controller.composite` is enabled and does not skip `op`."""
    is_enabled = internals.dispatch.has_thread_value(_COMPOSITE_KEY)
    return is_enabled and not is_on_skip_list(op)


def _get_base_name(op: str) -> str:
    """Strip the namespace and overload: "aten::sum.dim" and "aten.sum.dim" give "sum"."""
    return op.replace("::", ".").split(".")[:2][-1]


def _get_skip_list() -> frozenset[str]:
    if not internals.dispatch.has_thread_value(_SKIP_LIST_KEY):
        return frozenset()
    return frozenset(internals.dispatch.get_thread_value(_SKIP_LIST_KEY))


def _get_mode_keys(enabled: bool, skip_list: frozenset[str]) -> list[str]:
    """Return the thread-local keys whose presence encodes this mode."""
    keys = [_COMPOSITE_KEY] if enabled else []
    if skip_list:
        keys += [_SKIP_LIST_KEY, *(_SKIP_LIST_KEY + name for name in skip_list)]
    return keys


def _set_mode(enabled: bool, skip_list: frozenset[str]) -> None:
    for key in _get_mode_keys(True, _get_skip_list()):
        if internals.dispatch.has_thread_value(key):
            internals.dispatch.remove_thread_value(key)
    for key in _get_mode_keys(enabled, skip_list):
        internals.dispatch.set_thread_value(key, skip_list)
