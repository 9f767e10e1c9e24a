"""An operator that calls the model's Python code, a backward or a hook, at run time."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gradsmith import internals
from gradsmith.errors import GradsmithError
from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import CustomGradient, Gradients, Value
from gradsmith.graph.ir.operators import get_operator
from gradsmith.graph.ir.traversal import get_storage_owner
from gradsmith.graph.tracing.tracer import Tracer
from gradsmith.makers.runtime import fit

#: Takes the arguments as a list, and returns a tensor or None for each result.
type CallbackFunction = Callable[[list[Any]], Sequence[Tensor | None]]


class _Callback:
    """A Python function with the metadata that `CALL` needs in order to run it."""

    def __init__(
        self,
        function: CallbackFunction,
        arguments: Gradients,
        layouts: Sequence[Layout],
    ) -> None:
        self.function, self.layouts = function, layouts
        self.is_number = [bool(value and not value.layout) for value in arguments]
        #: Other nodes may read an intermediate, so `function` gets a copy, which it may
        #: mutate.
        self.is_intermediate = [
            bool(value and value.layout and get_storage_owner(value).node)
            for value in arguments
        ]
        self.is_active = [bool(value and value.active) for value in arguments]
        #: For each argument that may be an undefined gradient, its `Tracer.optional_grads`.
        self.argument_sources: dict[int, frozenset[tuple[_Callback, int]]] = {}
        #: `last_call.is_none` tells which results of this thread's last call were None.
        self.last_call = threading.local()

    def is_argument_undefined(self, index: int) -> bool:
        """Return whether eager would pass None for argument `index` in this backward."""
        sources = self.argument_sources.get(index)
        return sources is not None and all(
            callback.last_call.is_none[result_index]
            for callback, result_index in sources
        )


class _AutogradRecord(NamedTuple):
    """The autograd graph of one call of a callback, for higher-order derivatives."""

    arguments: list[Any]
    results: Sequence[Tensor | None]


class _ThreadState(threading.local):
    #: The (callback key, result index) of each None that a callback returned.
    absent: set[tuple[int, int]] | None = None


_callbacks: WeakValueDictionary[int, _Callback] = WeakValueDictionary()
_keys = itertools.count()
_thread_state = _ThreadState()


@contextmanager
def collect_absent_results() -> Iterator[set[tuple[int, int]]]:
    """Collect the (callback key, result index) of each None returned in this context.

    The operator itself returns zeros for those results.
    """
    outer, _thread_state.absent = _thread_state.absent, set()
    try:
        yield _thread_state.absent
    finally:
        _thread_state.absent = outer


def record_callback(
    tracer: Tracer,
    function: CallbackFunction,
    arguments: Gradients,
    layouts: Sequence[Layout],
) -> list[Value]:
    """Record a call of `function` on the run-time values of `arguments`.

    Returns one value for each of `layouts`. The tape keeps `function` alive.
    """
    tape, key = tracer.tape, next(_keys)
    _callbacks[key] = callback = _Callback(function, arguments, layouts)
    tape.annotations.callbacks.append(callback)
    callback.argument_sources = {
        index: tracer.optional_grads[value]
        for index, value in enumerate(arguments)
        if value in tracer.optional_grads
    }
    tensors = [value if value and value.layout else None for value in arguments]
    numbers = [value for value in arguments if value and not value.layout]
    sizes = [size for layout in layouts for size in layout.shape]
    active = [value for value in tensors if value and value.active]
    create_graph = tape.keeps_history and bool(active)
    node = tape.record(CALL, (key, tensors, numbers, sizes, create_graph), {})
    *results, token = node.outputs
    if create_graph:
        layouts = [value.layout for value in active]
        backward, name = (
            partial(_record_derivative, layouts),
            tape.provenance.fallback or "",
        )
        step = CustomGradient(active, results, tape.provenance, backward, [token], name)
        results = tape.redirect_gradients(step)
    for index, result in enumerate(results):
        tracer.optional_grads[result] = frozenset([(callback, index)])
    return results


def _record_derivative(
    layouts: list[Layout], tracer: Tracer, saved: list[Value], grads: Gradients
) -> Gradients:
    arguments = [*saved, *grads]
    return record_callback(tracer, _differentiate_callback, arguments, layouts)


def _differentiate_callback(arguments: list[Any]) -> Sequence[Tensor | None]:
    """Return the gradients of a callback's arguments, from its token and result gradients."""
    token, *grads = arguments
    recording = getattr(token, "recording", None)
    if recording is None or torch.is_grad_enabled():
        raise GradsmithError(
            "A backward or hook that is not traced can be differentiated only "
            "once, and not under saved-tensor hooks."
        )
    pairs = [
        (result, grad)
        for result, grad in zip(recording.results, grads, strict=True)
        if result is not None and result.requires_grad and grad is not None
    ]
    if not pairs:
        return [None] * len(recording.arguments)
    results, cotangents = zip(*pairs, strict=True)
    gradients: Sequence[Tensor | None] = torch.autograd.grad(
        results, recording.arguments, cotangents, retain_graph=True, allow_unused=True
    )
    return gradients


def _allocate_results(key: int, sizes: Sequence[int]) -> list[Tensor]:
    """Return uninitialized results, followed by the token for an `_AutogradRecord`."""
    if key not in _callbacks:
        raise GradsmithError(
            "This graph calls a Python backward or hook of a TrainingGraphs object that "
            "no longer exists. Keep a reference to that object."
        )
    remaining = iter(sizes)
    results = [
        torch.empty([next(remaining) for _ in shape], dtype=dtype, device=device)
        for shape, _, dtype, device, _ in _callbacks[key].layouts
    ]
    return [*results, torch.empty(0)]


def _run_callback(
    key: int,
    tensors: list[Any],
    numbers: list[int],
    sizes: list[int],
    create_graph: bool,
) -> list[Tensor]:
    """The kernel of `CALL`: run the callback `key`, and copy its results to new tensors."""
    *outputs, token = _allocate_results(key, sizes)
    callback, remaining = _callbacks[key], iter(numbers)
    arguments, leaves = [], []
    with (
        internals.dispatch.enable_autograd_keys(),
        torch.set_grad_enabled(create_graph),
    ):
        for index, item in enumerate(tensors):
            if callback.is_number[index]:
                item = next(remaining)
            elif create_graph and callback.is_active[index]:
                leaves.append(item.detach().requires_grad_())
                item = leaves[-1].clone()
            elif callback.is_intermediate[index] and math.prod(item.shape):
                item = item.detach().clone()
            arguments.append(None if callback.is_argument_undefined(index) else item)
        results = [
            None if result is None else fit(result, output)
            for result, output in zip(
                callback.function(arguments), outputs, strict=True
            )
        ]
    callback.last_call.is_none = [result is None for result in results]
    for index, (result, output) in enumerate(zip(results, outputs, strict=True)):
        if result is not None:
            output.copy_(result.detach())
            continue
        output.zero_()
        if _thread_state.absent is not None:
            _thread_state.absent.add((key, index))
    if create_graph:
        vars(token)["recording"] = _AutogradRecord(leaves, results)
    return [*outputs, token]


_library = torch.library.Library("gradsmith_python", "DEF")
_library.define(
    "call(int key, Tensor?[] tensors, SymInt[] numbers, SymInt[] sizes, "
    "bool create_graph) -> Tensor[]"
)
_library.impl("call", _run_callback, "CompositeExplicitAutograd")
internals.library.register_fake(
    _library,
    "gradsmith_python::call",
    lambda key, tensors, numbers, sizes, create_graph: _allocate_results(key, sizes),
)
CALL = get_operator(torch.ops.gradsmith_python.call.default)
CALL.has_effect = True
