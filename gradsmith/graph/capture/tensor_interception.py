"""Intercepts the tensor attributes and contexts that would bypass the tracer."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import graph

from gradsmith import internals
from gradsmith.graph.tracing.session import restrict_to_current_thread
from gradsmith.graph.tracing.source_location import is_gradsmith_code
from gradsmith.graph.tracing.traced_tensor import TracedTensor
from gradsmith.graph.tracing.tracer import Tracer

#: For a real tensor that the model reaches through a closure or a global, these are
#: forwarded to its traced tensor.
_FORWARDED_ATTRIBUTES = (
    *("data", "detach_", "requires_grad_", "register_hook", "retain_grad"),
    *("register_post_accumulate_grad_hook", "apply_", "map_", "map2_"),
)
_CONTENT_READERS = ("tolist", "numpy")
#: The contexts of these modules change no value.
_TRANSPARENT_MODULES = ("torch.utils.checkpoint",)


def make_patches(tracer: Tracer) -> Iterator[AbstractContextManager[None]]:
    replace_attribute = internals.patching.replace_attribute
    for name in _FORWARDED_ATTRIBUTES:
        yield replace_attribute(Tensor, name, _ForwardedAttribute(tracer, name))
    original = torch.Tensor.requires_grad
    setter = partial(_set_requires_grad, tracer)
    yield replace_attribute(Tensor, "requires_grad", property(original.__get__, setter))  # type: ignore[attr-defined]
    yield from _make_view_patches(tracer)
    for name in _CONTENT_READERS:
        yield replace_attribute(
            Tensor, name, _make_content_reader(tracer, getattr(Tensor, name))
        )
    for owner, name in internals.tensors.get_detach_entry_points():
        yield replace_attribute(owner, name, lambda input: input.detach_())
    for (owner, name), replacement in (
        (internals.tensors.DATA_GETTER, _get_data),
        (internals.tensors.TENSOR_CHECK, _record_check),
    ):
        patch = restrict_to_current_thread(
            partial(replacement, tracer), getattr(owner, name)
        )
        yield replace_attribute(owner, name, patch)
    for context, description in (
        (graph.saved_tensors_hooks, "saved-tensor hooks"),
        (graph.node_creation_hook, "node_creation_hook"),
        (internals.dispatch.DispatchMode, "a dispatch mode"),
    ):
        yield replace_attribute(
            context, "__enter__", _make_enter_method(tracer, context, description)
        )


def _make_view_patches(tracer: Tracer) -> Iterator[AbstractContextManager[None]]:
    """Patch the attributes that would miss that a traced input represents a view."""
    tensors = internals.tensors
    get_base = getattr(Tensor, tensors.BASE_ATTRIBUTE).__get__
    is_view = getattr(Tensor, tensors.IS_VIEW_METHOD)

    def has_external_base(tensor: Tensor) -> bool:
        base = get_base(tensor)
        real = tracer.real_tensors.get(id(tensor if base is None else base))
        return real is not None and is_view(real)

    def get_checked_base(tensor: Tensor) -> Any:
        if _is_called_by_model(tracer) and has_external_base(tensor):
            tracer.raise_unsupported(
                f"`{tensors.BASE_ATTRIBUTE}` of an input that is a view is not an input "
                "of the graph; pass the base as an argument"
            )
        return get_base(tensor)

    def is_any_view(tensor: Tensor) -> Any:
        return is_view(tensor) or (
            _is_called_by_model(tracer) and has_external_base(tensor)
        )

    replace_attribute = internals.patching.replace_attribute
    yield replace_attribute(Tensor, tensors.BASE_ATTRIBUTE, property(get_checked_base))
    yield replace_attribute(Tensor, tensors.IS_VIEW_METHOD, is_any_view)


def _is_called_by_model(tracer: Tracer) -> bool:
    """Return whether the caller's caller is model code in the capturing thread."""
    is_recording = internals.dispatch.get_active_mode() is tracer
    return is_recording and not is_gradsmith_code(sys._getframe(2).f_code)


def _get_traced_tensor(tracer: Tracer, tensor: Tensor) -> Any:
    return tensor if isinstance(tensor, TracedTensor) else tracer.lift_tensor(tensor)


def _get_data(tracer: Tracer, tensor: Tensor) -> Any:
    return _get_traced_tensor(tracer, tensor).data


def _record_check(
    tracer: Tracer, error_type: type, condition: Tensor, message: Any = None
) -> None:
    text = message() if callable(message) else message
    error_message = (
        f"{tracer.update_provenance()}: {text or 'the input failed a check.'}"
    )
    internals.tensors.assert_async(condition.all(), error_message)


def _is_traceable(tensor: Tensor) -> bool:
    """Return False for the wrappers of `torch.func`, which have no traced tensors."""
    return (
        isinstance(tensor, TracedTensor)
        or not internals.autograd.is_in_function_transform()
    )


class _ForwardedAttribute:
    def __init__(self, tracer: Tracer, name: str) -> None:
        self._tracer, self._name = tracer, name
        self._original = getattr(Tensor, name)

    def __get__(self, tensor: Tensor | None, owner_class: type) -> Any:
        if not _is_called_by_model(self._tracer):
            return self._original.__get__(tensor, owner_class)
        if tensor is None:  # as in `Tensor.detach_(x)`
            return lambda tensor, *args, **kwargs: getattr(tensor, self._name)(
                *args, **kwargs
            )
        if not _is_traceable(tensor):
            return self._original.__get__(tensor, owner_class)
        traced = _get_traced_tensor(self._tracer, tensor)
        return vars(TracedTensor)[self._name].__get__(traced)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        if _is_called_by_model(self._tracer) and _is_traceable(tensor):
            setattr(_get_traced_tensor(self._tracer, tensor), self._name, value)
        else:
            self._original.__set__(tensor, value)


def _set_requires_grad(tracer: Tracer, tensor: Tensor, requires_grad: bool) -> None:
    if _is_called_by_model(tracer) and _is_traceable(tensor):
        _get_traced_tensor(tracer, tensor).requires_grad_(requires_grad)
    else:
        internals.tensors.set_requires_grad(tensor, requires_grad)


def _make_content_reader(tracer: Tracer, original: Callable[..., Any]) -> Any:
    """Wrap `original` so that the values it reads become guarded constants."""

    def read(tensor: Tensor, **options: Any) -> Any:
        if not _is_called_by_model(tracer):
            return original(tensor, **options)
        if tracer.read_value(tensor).node is not None:
            tracer.raise_unsupported(
                f"{original.__name__}() needs values that the model computes"
            )
        with internals.dispatch.disable_modes():
            tracer.read_contents.append((tensor, tensor.detach().clone()))
            result = original(tensor, **options)
        if not isinstance(result, (list, int, float, complex)):
            result.flags.writeable = False  # the tracer would miss a write
        return result

    return read


def _make_enter_method(tracer: Tracer, context: Any, description: str) -> Any:
    """Return an `__enter__` for `context` that raises if model code calls it."""
    original = context.__enter__

    def enter(self: Any) -> Any:
        is_transparent = (
            self is tracer
            or type(self).__module__ in _TRANSPARENT_MODULES
            or type(self) is graph.save_on_cpu
        )
        if not is_transparent and _is_called_by_model(tracer):
            tracer.raise_unsupported(
                f"{description} ({type(self).__name__}) cannot be active inside the model"
            )
        return original(self)

    return enter
