"""Serves each call of a model from a cached trace whose guards pass, or from a new one."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from gradsmith import internals
from gradsmith.errors import (
    GradsmithError,
    GuardError,
    SharedMemory,
    SpecialSize,
    UnsupportedError,
)
from gradsmith.graph.capture.arguments import Arguments
from gradsmith.graph.capture.fingerprint import compute_fingerprint
from gradsmith.graph.capture.model_capture import capture_model
from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.passes.partition import Partition
from gradsmith.graph.python_state.guard_set import GuardSet
from gradsmith.graph.runtime import sharding
from gradsmith.graph.runtime.input_guards import InputGuards
from gradsmith.graph.runtime.invocation import Invocation
from gradsmith.graph.runtime.runner import Runner
from gradsmith.graph.runtime.tensor_guards import build_guard_set
from gradsmith.graph.tracing.session import acquire_build_lock, is_capturing

MAX_CACHED_TRACES = 64
MAX_CACHED_GRAPHS = 64
#: The limit for traces that write Python state and have served only their own call. A
#: model with a counter makes one on each call, and each retains the state that it read.
_MAX_UNPROVEN_TRACES = 4

type Args = Sequence[Any]
type Kwargs = Mapping[str, Any]
#: A program's inputs as the caller has them, and in the layouts of its graphs.
type Inputs = tuple[list[Any], list[Any]]


class _Trace:
    """One capture: its guards, the graphs that compute it, and its side effects."""

    def __init__(self, captured: CaptureResult, runner: Runner, is_exact: bool) -> None:
        self.captured, self.runner, self._is_exact = captured, runner, is_exact
        self.input_guards = InputGuards(captured, runner, is_exact)
        self.is_unproven = bool(captured.effects.writes)
        #: Whether the model itself enables grad mode in a call under `no_grad`.
        self._enables_grad = not captured.initial_grad_mode and _has_gradients(captured)

    @cached_property
    def _invocation(self) -> Invocation:
        return Invocation(self.captured, self.runner)

    @cached_property
    def _state_guards(self) -> tuple[GuardSet, list[int]]:
        return build_guard_set(self.captured, self._is_exact)

    def match(self, args: Args, kwargs: Kwargs) -> Inputs | None:
        """Return the inputs of the call, or None if a guard fails."""
        arguments = self.captured.arguments
        if self._is_exact and (len(args), list(kwargs)) != arguments.calling_convention:
            return None
        guard_set, input_indices = self._state_guards
        try:
            tensors = guard_set.check(arguments.match(args, kwargs))
            if tensors is None:
                return None
            caller_inputs = [tensors[index] for index in input_indices]
            return caller_inputs, self.input_guards.conform_inputs(caller_inputs)
        except SharedMemory:
            raise
        except GuardError:
            return None

    def explain_mismatch(self, args: Args, kwargs: Kwargs) -> GuardError:
        """Return why `match` failed, or raise it if no other trace could use the graphs."""
        guard_set, input_indices = self._state_guards
        leaves = self.captured.arguments.match(args, kwargs, ignores_objects=True)
        tensors = guard_set.fetch_tensors(leaves)
        failures = list(guard_set.find_failures(tensors))
        for guard in failures:
            if guard.is_strict:
                raise guard.explain(tensors)
        caller_inputs = [tensors[index] for index in input_indices]
        if all(isinstance(value, (torch.Tensor, int)) for value in caller_inputs):
            self.input_guards.conform_inputs(caller_inputs)
        if failures:
            return failures[0].explain(tensors)
        causes = ", ".join(self.captured.reads.unguarded) or "its arguments"
        return GuardError(f"the model's operators depend on {causes}", "other ones")

    def run(self, inputs: Inputs, args: Args, kwargs: Kwargs) -> Any:
        captured, caller_inputs = self.captured, inputs[0]
        if not self._enables_grad:
            outputs, _ = self._invocation.run(*inputs)
        else:
            with torch.enable_grad():
                outputs, _ = self._invocation.run(*inputs)
        effects = captured.effects
        containers = (
            captured.arguments.list_containers(args, kwargs)
            if effects.uses_argument_containers
            else []
        )
        result = effects.replay(caller_inputs, outputs, containers)
        if captured.final_grad_mode != captured.initial_grad_mode:
            torch.set_grad_enabled(captured.final_grad_mode)
        return result


class Call:
    """Calls a model through its graphs."""

    def __init__(
        self,
        captured: CaptureResult,
        runner: Runner,
        can_rebuild: Callable[[], bool],
        fallbacks: list[str],
    ) -> None:
        """`runner` computes `captured`. Rebuilt graphs add their fallbacks to the list."""
        self.captured, self.runner = captured, runner
        self._can_rebuild, self._fallbacks = can_rebuild, fallbacks
        self._first_traces = {
            is_exact: _Trace(captured, runner, is_exact) for is_exact in (False, True)
        }
        #: By the value of `can_rebuild`, the most recently used first.
        self._traces = {
            is_exact: [] if captured.reads.unguarded else [trace]
            for is_exact, trace in self._first_traces.items()
        }
        self._runners: OrderedDict[int, Runner] = OrderedDict()
        self._reads_grad_mode = captured.reads.reads_grad_mode
        self._sharded_units = sharding.find_sharded_units(captured.model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return self.captured.model(*args, **kwargs)
        if (
            internals.autograd.is_in_function_transform()
            or internals.autograd.is_in_forward_mode()
        ):
            raise UnsupportedError(
                "Built graphs cannot run under torch.func or forward-mode AD. Put the "
                "transform inside the function that you build."
            )
        if self._sharded_units:
            return sharding.call_with_hooks(
                self.captured.model,
                self._sharded_units,
                self._dispatch_call,
                args,
                kwargs,
            )
        return self._dispatch_call(args, kwargs)

    def _dispatch_call(self, args: Args, kwargs: Kwargs) -> Any:
        can_rebuild = self._can_rebuild()
        traces = self._traces[can_rebuild]
        for trace in traces:
            if (inputs := trace.match(args, kwargs)) is not None:
                trace.is_unproven = False
                if trace is not traces[0]:
                    self._store_trace(trace, can_rebuild)
                with suppress(GuardError):  # raised before the call has any effect
                    return trace.run(inputs, args, kwargs)
        if not self._sharded_units:
            self._sharded_units = sharding.find_sharded_units(self.captured.model)
            if self._sharded_units:  # the model was sharded after the build
                return self(*args, **kwargs)
        with (
            sharding.expose_unsharded_parameters(self._sharded_units),
            acquire_build_lock(),
        ):
            retrace = self._rebuild if can_rebuild else self._verify_graphs
            captured, runner = retrace(args, kwargs)
            trace = _Trace(captured, runner, can_rebuild)
            caller_inputs = [source.real for source in captured.sources]
            captured.release_arguments()
            if not captured.reads.unguarded:
                self._store_trace(trace, can_rebuild)
        inputs = caller_inputs, trace.input_guards.conform_inputs(caller_inputs)
        return trace.run(inputs, args, kwargs)

    def match_cached_trace(self, args: Args, kwargs: Kwargs) -> bool:
        """Evaluate the guards of a call without running it."""
        traces = self._traces[self._can_rebuild()]
        return any(trace.match(args, kwargs) is not None for trace in traces)

    def _store_trace(self, trace: _Trace, can_rebuild: bool) -> None:
        """Replace the list, over which another thread may be iterating."""
        traces = [trace, *(x for x in self._traces[can_rebuild] if x is not trace)]
        stale_traces = [x for x in traces if x.is_unproven][_MAX_UNPROVEN_TRACES:]
        traces = [x for x in traces if x not in stale_traces]
        self._traces[can_rebuild] = traces[:MAX_CACHED_TRACES]

    def _rebuild(self, args: Args, kwargs: Kwargs) -> tuple[CaptureResult, Runner]:
        captured = self._capture_call(args, kwargs)
        fingerprint = compute_fingerprint(captured)
        is_first = fingerprint == self._fingerprint
        runner = self.runner if is_first else self._runners.get(fingerprint)
        if runner is None or not _accepts_sizes(runner, captured):
            runner = self.runner.create_for_partition(Partition(captured.program))
            new_fallbacks = runner.partition.derivative.fallbacks
            self._fallbacks += [x for x in new_fallbacks if x not in self._fallbacks]
        self._runners[fingerprint] = runner
        self._runners.move_to_end(fingerprint)
        if len(self._runners) > MAX_CACHED_GRAPHS:
            self._runners.popitem(last=False)
        return captured, runner

    @cached_property
    def _fingerprint(self) -> int:
        return compute_fingerprint(self.captured)

    def _verify_graphs(
        self, args: Args, kwargs: Kwargs
    ) -> tuple[CaptureResult, Runner]:
        """Trace the call, and accept it only if the built graphs compute the same."""
        try:
            error = self._first_traces[False].explain_mismatch(args, kwargs)
        except SpecialSize as special_size:
            try:
                return self._rebuild(args, kwargs)
            except (RuntimeError, ValueError, IndexError) as cause:
                raise special_size from cause  # the model itself rejects these sizes
        try:
            captured = self._capture_call(args, kwargs)
        except GradsmithError as cause:
            raise error from cause
        identities = [id(source.real) for source in captured.sources]
        groups = list(map(identities.index, identities))
        has_gradients = captured.initial_grad_mode or _has_gradients(captured)
        if len(groups) != len(self.captured.sources) or compute_fingerprint(
            captured, groups, has_gradients
        ) != compute_fingerprint(self.captured, groups, has_gradients):
            raise error
        if captured.mutations and len(set(groups)) < len(groups):
            raise error
        if not has_gradients:
            captured.initial_grad_mode = captured.final_grad_mode = True
        return captured, self.runner

    def _capture_call(self, args: Args, kwargs: Kwargs) -> CaptureResult:
        first = self.captured
        arguments = Arguments(first.model, args, kwargs)
        arguments.is_real_call = True
        if first.arguments.dynamic:
            with suppress(GuardError):
                self._check_dynamic_sizes(arguments)
                arguments.set_dynamic_dims(first.arguments.dynamic)
        # Unless the model reads grad mode, one trace serves both modes.
        grad_mode = torch.is_grad_enabled() or not self._reads_grad_mode
        captured = capture_model(
            first.model, arguments, first.wrt, first.program.options, grad_mode
        )
        if captured.reads.reads_grad_mode and not self._reads_grad_mode:
            self._reads_grad_mode = True
            if not torch.is_grad_enabled():
                return self._capture_call(args, kwargs)
        return captured.extended or captured

    def _check_dynamic_sizes(self, arguments: Arguments) -> None:
        """Raise GuardError unless the declared dynamic sizes cover `arguments`."""
        first = self.captured
        leaves = arguments.select_leaves(first.arguments)
        state = [x.real for x in first.sources if x.graph_argument.kind != Kind.INPUT]
        self._first_traces[False].input_guards.check_shapes([*state, *leaves])


def _has_gradients(captured: CaptureResult) -> bool:
    """Whether autograd recorded an operator that leads to a result."""
    return any(
        result.value.active and result.value.node for result in captured.program.results
    )


def _accepts_sizes(runner: Runner, captured: CaptureResult) -> bool:
    """Differentiation may have added conditions on the dynamic sizes of `runner`."""
    if (sizes := runner.program.tape.sizes) is not None:
        try:
            sizes.resolve_layouts(
                runner.program.inputs, [x.real for x in captured.sources]
            )
        except GuardError:
            return False
    return True
