"""Records stored graphs on a tape: the forward as nodes, the backward as their gradient."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.node import CustomGradient, Gradients, NodeProvenance, Value
from gradsmith.graph.ir.operators import aten
from gradsmith.graph.ir.traversal import collect_leaves, map_leaves
from gradsmith.graph.loading.archive_reader import Reference, StoredCall, StoredGraphs
from gradsmith.graph.tracing.tape import Tape
from gradsmith.graph.tracing.tracer import Tracer


class Replay:
    """One call of stored graphs in a program that is being traced."""

    def __init__(self, stored: StoredGraphs) -> None:
        self.stored, self.manifest = stored, stored.manifest
        #: The Value or number of each name in the forward.
        self.values: dict[str, Any] = {}
        self._backward_calls = [x for x in stored.calls if x.info.phase == "backward"]
        tangent_start = len(stored.input_names) - len(self.manifest["tangents"])
        self._tangent_names = stored.input_names[tangent_start:]
        gradient_start = len(stored.outputs) - len(self.manifest["gradients"])
        self._results = stored.outputs[:gradient_start]
        self._gradients = stored.outputs[gradient_start:]
        self._saved_names: list[str] = []
        self._tangent_layouts: list[Any] = []

    def record_forward(self, tape: Tape, inputs: dict[int, Any]) -> list[Any]:
        """Return the mutations and outputs for `inputs`, which are keyed by index."""
        values, provenance = self.values, tape.provenance
        values.update(
            {self.stored.input_names[index]: x for index, x in inputs.items()}
        )
        for call in self.stored.calls:
            if call.info.phase == "forward":
                self._record_call(tape, call, values, {})
        tape.provenance = provenance
        results = _resolve_references(self._results, values)
        read_by_backward = [(call.args, call.kwargs) for call in self._backward_calls]
        self._saved_names = [
            name
            for name in dict.fromkeys(_find_names([read_by_backward, self._gradients]))
            if isinstance(values.get(name), Value)
        ]
        step = CustomGradient(
            [inputs[index] for index in self.manifest["gradients"]],
            [results[index] for index in self.manifest["tangents"]],
            provenance,
            self._record_backward,
            [values[name] for name in self._saved_names],
            is_fallback=False,
        )
        if step.outputs:
            self._tangent_layouts = [
                value.layout.contiguous() for value in step.outputs
            ]
            aliases = tape.redirect_gradients(step)
            for index, alias in zip(self.manifest["tangents"], aliases, strict=True):
                results[index] = alias
        return list(results)

    def _record_backward(
        self, tracer: Tracer, saved: list[Value], tangents: Gradients
    ) -> Gradients:
        """Return the gradients. Those that derive only from absent tangents are None."""
        tape = tracer.tape
        if tape.keeps_history:
            raise UnsupportedError(
                "Loaded graphs have only a first derivative, so create_graph=True needs "
                "the model. A saved `build_backward(graphs.joint, ...)` has the second."
            )
        values = self.values | dict(zip(self._saved_names, saved, strict=True))
        absent, present = set[str](), set[str]()
        entries = zip(self._tangent_names, tangents, self._tangent_layouts, strict=True)
        for name, tangent, layout in entries:
            (absent if tangent is None else present).add(name)
            values[name] = tape.restride(
                tangent or _record_zeros(tape, layout), layout, False
            )
        for call in self._backward_calls:
            operands = _find_names((call.args, call.kwargs))
            reads_present = not present.isdisjoint(operands)
            # What derives from an absent tangent is zero, but would be computed as NaN
            # where a derivative is infinite.
            zeros = {
                name: _record_zeros(tape, values[name].layout)
                for name in (absent.intersection(operands) if reads_present else ())
            }
            self._record_call(tape, call, values, zeros)
            if not call.op.reads_only_layout and (
                reads_present or absent.intersection(operands)
            ):
                (present if reads_present else absent).update(
                    name
                    for name in _find_names(call.result)
                    if isinstance(values[name], Value) and values[name].layout
                )
        return [None if x.name in absent else values[x.name] for x in self._gradients]

    def _record_call(
        self,
        tape: Tape,
        call: StoredCall,
        values: dict[str, Any],
        zeros: dict[str, Any],
    ) -> None:
        """Add the results of `call` to `values`. `zeros` overrides some of its operands."""
        info, forward = call.info, self.values.get(call.info.forward or "")
        forward = forward if isinstance(forward, Value) else None
        tape.provenance = NodeProvenance(
            info.module, info.source, forward, info.rule, info.fallback
        )
        operands = ChainMap(zeros, values) if zeros else values
        result = tape.replay(
            call.op, *_resolve_references((call.args, call.kwargs), operands)
        )
        for value in collect_leaves(Value, result):
            value.active = False  # The stored backward replaces the rules.
        _bind_results(call.result, result, values)
        if call.name not in values:
            values[call.name] = next(iter(collect_leaves(Value, result)), None)


def _find_names(tree: Any) -> list[str]:
    return [reference.name for reference in collect_leaves(Reference, tree)]


def _resolve_references(tree: Any, values: Mapping[str, Any]) -> Any:
    return map_leaves(Reference, lambda reference: values[reference.name], tree)


def _bind_results(references: Any, result: Any, values: dict[str, Any]) -> None:
    if isinstance(references, Reference):
        is_number = isinstance(result, Value) and result.layout is None
        values[references.name] = result.number if is_number else result
    elif isinstance(references, list):
        for reference, element in zip(references, result, strict=True):
            _bind_results(reference, element, values)


def _record_zeros(tape: Tape, layout: Any) -> Value:
    options = {"dtype": layout.dtype, "device": layout.device}
    zeros: Value = tape.call(aten.full.default, list(layout.shape), 0, **options)
    return zeros if layout.is_expanded() else tape.restride(zeros, layout, False)
