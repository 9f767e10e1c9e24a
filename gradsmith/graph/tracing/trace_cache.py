"""Traces a maker or composite once for each distinct call, and copies the nodes after that."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.traversal import map_leaves
from gradsmith.graph.shapes.inference import make_symbolic_key
from gradsmith.graph.tracing.tape import make_argument_key
from gradsmith.graph.tracing.tracer import Tracer


class TraceCache:
    """A memo of traces. Makers and composites read only layouts, so those are the key."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, tuple[list[Value], list[Node], Any]] = {}

    def trace_call(
        self,
        tracer: Tracer,
        function_key: Hashable,
        function: Callable[..., Any],
        args: Sequence[Any],
    ) -> Any:
        """Record `function(*args)`, where `args` and the result hold Values for tensors.

        `function_key` identifies `function`. `tracer` must be the current dispatch
        mode.
        """
        tape = tracer.tape
        inputs: list[Value] = []
        key: tuple[Any, ...] = function_key, make_argument_key(args, inputs)
        if len(set(inputs)) < len(inputs):
            key += (tuple(map(inputs.index, inputs)),)
        if tape.keeps_history:
            key += tuple([value.active for value in inputs])
        if tape.sizes is not None:
            key = make_symbolic_key(key)
        cached_trace = self._traces.get(key)
        if cached_trace is None:
            start = len(tape.steps)
            result = _trace_function(tracer, function, args)
            steps = tape.steps[start:]
            # A data-dependent size needs a new symbol in each call, so it is not
            # cached.
            if all(type(step) is Node and not step.defines_symbols for step in steps):
                self._traces[key] = inputs, cast(list[Node], steps), result
            return result
        traced_inputs, nodes, result = cached_trace
        values = dict(zip(traced_inputs, inputs, strict=True))
        tape.copy_nodes(nodes, values)
        return map_leaves(Value, lambda value: values.get(value, value), result)


def _trace_function(
    tracer: Tracer, function: Callable[..., Any], args: Sequence[Any]
) -> Any:
    """Call `function` on traced tensors for `args`, and return the Values of its result."""
    result = function(*map_leaves(Value, tracer.wrap_value, args))
    return tracer.read_values([result])[0]
