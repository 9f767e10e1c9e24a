"""Replaces the PyTorch functions that would bypass the tracer."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.graph.capture.rng import RngInterceptor
from gradsmith.graph.control_flow.interception import intercept_control_flow
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.ir.traversal import collect_leaves
from gradsmith.graph.tracing.session import restrict_to_current_thread
from gradsmith.graph.tracing.traced_tensor import TracedTensor
from gradsmith.graph.tracing.tracer import Tracer

_RESAMPLERS = (
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
    *("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)


def make_function_patches(
    tracer: Tracer, is_dynamic: bool
) -> Iterator[AbstractContextManager[None]]:
    """Yield a context manager for each patch. `is_dynamic` adds the resamplers."""
    yield intercept_control_flow(tracer)
    rng_interceptor = RngInterceptor(tracer)
    for name in ("manual_seed", "get_rng_state", "set_rng_state"):
        yield _patch(torch, name, getattr(rng_interceptor, name))
        yield _patch(torch.random, name, getattr(rng_interceptor, name))
    if torch.cuda.is_initialized():
        for name, op in (("manual_seed", "seed_gpu"), ("manual_seed_all", "seed_gpus")):
            yield _patch(torch.cuda, name, partial(rng_interceptor.record_seed, op))
        for name in ("set_rng_state", "set_rng_state_all"):
            yield _patch(torch.cuda, name, rng_interceptor.set_gpu_state)
    yield _patch(torch, "ctc_loss", _call_ctc_loss)
    for name in ("tensor", "as_tensor"):
        yield _patch(torch, name, partial(_make_tensor, getattr(torch, name)))
    for owner, name in internals.dispatch.get_recurrent_entry_points():
        yield _patch(owner, name, partial(_call_without_cudnn, getattr(owner, name)))
    # Otherwise `RNNBase.flatten_parameters` reads the addresses of CUDA weights.
    yield _patch(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    for name in _RESAMPLERS if is_dynamic else ():
        packet = getattr(aten, name)
        for owner, attribute in internals.dispatch.get_entry_points(packet.vec, name):
            resample = partial(
                _call_resampler, packet.default, getattr(owner, attribute)
            )
            yield _patch(owner, attribute, resample)


def _patch(
    owner: Any, name: str, replacement: Callable[..., Any]
) -> AbstractContextManager[None]:
    return internals.patching.replace_attribute(
        owner, name, _PatchedFunction(replacement, getattr(owner, name))
    )


class _PatchedFunction:
    """Compares equal to the original, since PyTorch uses functions as keys of tables."""

    def __init__(self, replacement: Callable[..., Any], original: Any) -> None:
        self._call, self._original = (
            restrict_to_current_thread(replacement, original),
            original,
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._original == other)


def _call_ctc_loss(log_probs: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Convert lists of lengths to tensors, which PyTorch would do by writing to memory."""

    def convert_list(item: Any) -> Any:
        is_list = isinstance(item, (list, tuple))
        return torch.tensor(item, device=log_probs.device) if is_list else item

    options = {name: convert_list(item) for name, item in kwargs.items()}
    return aten.ctc_loss.Tensor(log_probs, *map(convert_list, args), **options)


def _call_without_cudnn(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `layer` without cuDNN, which reads weight addresses and has global RNG state."""
    with internals.dispatch.disable_cudnn():
        return layer(*args, **kwargs)


def _make_tensor(original: Any, data: Any, *args: Any, **options: Any) -> Any:
    """Stack the traced tensors in `data`, whose values `torch.tensor` would read."""
    if not isinstance(data, (list, tuple)) or not collect_leaves(TracedTensor, data):
        return original(data, *args, **options)

    def stack_elements(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return torch.stack([stack_elements(element) for element in item])
        if isinstance(item, Tensor):
            return item.detach().reshape([]).to(options.get("device") or "cpu")
        return original(item, *args, **options).detach()

    requires_grad = options.pop("requires_grad", False)
    result = torch.as_tensor(stack_elements(data), *args, **options)
    return result.requires_grad_(requires_grad)


def _call_resampler(
    target: Any, original: Any, x: Tensor, size: Any, *other_args: Any
) -> Any:
    """Call `target` directly, since the binding `original` specializes symbolic sizes."""
    factors = other_args[-1] if other_args else None
    if size is not None and other_args and factors is None:
        return target(x, size, *other_args[:-1])
    if size is not None or not isinstance(factors, (list, tuple)):
        return original(x, size, *other_args)
    size = [
        (
            length * int(factor)
            if factor == int(factor)
            else torch.sym_int(length * factor)
        )
        for length, factor in zip(x.shape[2:], factors, strict=True)
    ]
    return target(x, size, *other_args[:-1], *factors)
