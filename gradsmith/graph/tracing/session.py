"""Sets and restores the process-wide and thread-local state that tracing needs."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from gradsmith import internals
from gradsmith.gc_control import pause_gc
from gradsmith.graph.tracing.tracer import Tracer

_build_lock = threading.RLock()
_thread_state = threading.local()


def is_capturing() -> bool:
    """Return whether a tracer is active in this thread."""
    return getattr(_thread_state, "depth", 0) > 0


@contextmanager
def acquire_build_lock() -> Iterator[None]:
    """Serialize builds, defer SIGINT and pause the garbage collector.

    A build frees few objects, so collections would only cost time.
    """
    with _defer_interrupts(), _build_lock, pause_gc():
        yield


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Defer SIGINT, which could otherwise arrive between a patch and its removal.

    `raise_pending_interrupt` delivers it earlier, and a second SIGINT does so at once.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or hasattr(_thread_state, "pending_interrupts"):
        yield
        return
    handler = signal.getsignal(signal.SIGINT)
    pending_interrupts: list[Callable[[], Any]] = []

    def defer_interrupt(*arguments: Any) -> None:
        assert callable(handler)
        if pending_interrupts:
            pending_interrupts.pop()()
        else:
            pending_interrupts.append(partial(handler, *arguments))

    try:
        if callable(handler):
            signal.signal(signal.SIGINT, defer_interrupt)
        _thread_state.pending_interrupts = pending_interrupts
        yield
    finally:
        vars(_thread_state).pop("pending_interrupts", None)
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
        if pending_interrupts:
            pending_interrupts.pop()()


def raise_pending_interrupt() -> None:
    """Run the SIGINT handler if a signal was deferred. Call this where unwinding is safe."""
    if pending_interrupts := getattr(_thread_state, "pending_interrupts", None):
        pending_interrupts.pop()()


def get_autocast_state() -> dict[str, torch.dtype]:
    """Return the autocast dtype of each device type for which autocast is enabled."""
    if not internals.dispatch.is_any_autocast_enabled():
        return {}
    device_types = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
    return {
        device_type: torch.get_autocast_dtype(device_type)
        for device_type in device_types
    }


@contextmanager
def activate_tracer(tracer: Tracer, autocast: bool) -> Iterator[None]:
    """Make `tracer` the only dispatch mode, with grad mode on and inference mode off.

    The caller's autocast state applies only if `autocast` is true.
    """
    with ExitStack() as stack:
        stack.enter_context(acquire_build_lock())
        stack.enter_context(internals.dispatch.disable_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        if not autocast:
            stack.enter_context(internals.dispatch.disable_autocast())
        # The cache would leak real tensors into the graph, and traced ones into eager.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        depth = getattr(_thread_state, "depth", 0)
        stack.callback(setattr, _thread_state, "depth", depth)
        _thread_state.depth = depth + 1
        stack.enter_context(tracer)
        yield


def restrict_to_current_thread(
    replacement: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a function that calls `replacement` in this thread and `original` in others."""
    thread = threading.get_ident()

    def dispatch_by_thread(*args: Any, **kwargs: Any) -> Any:
        function = replacement if threading.get_ident() == thread else original
        return function(*args, **kwargs)

    return dispatch_by_thread
