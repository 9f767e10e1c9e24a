"""Hashes a capture, so that captures with equal hashes can share graphs."""

from collections.abc import Container, Sequence
from typing import Any

from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.ir.control_flow import Body
from gradsmith.graph.ir.layout import SYMBOLIC_TYPES, Layout
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.python_state.introspection import ATOMIC_TYPES
from gradsmith.graph.tracing.tape import DETACH
from gradsmith.graph.tracing.traced_tensor import TracedTensor


def compute_fingerprint(
    captured: CaptureResult,
    input_groups: Sequence[int] = (),
    has_gradients: bool = True,
) -> int:
    """Hash the operators that compute the results of `captured`.

    Inputs with equal entries in `input_groups` count as one tensor, and checkpoint
    regions, which change no result, are then ignored too. Without
    `has_gradients`, only the values of the results count.
    """
    program = captured.program
    hasher = _ValueHasher(captured.reads.snapshot.objects)
    for index, graph_argument in enumerate(program.inputs):
        group = input_groups[index] if input_groups else index
        is_active = has_gradients and graph_argument.value.active
        hasher.hashes[graph_argument.value] = hasher.hash(
            group, graph_argument.value.layout, is_active
        )
    effects = hasher.add_steps(program.tape.steps, has_gradients)
    annotations = vars(program.tape.annotations) | {"callbacks": None}
    if input_groups:
        del annotations["checkpoints"]
    results = [graph_argument.value for graph_argument in program.results]
    return hasher.hash(
        (annotations, list(map(results.index, results))) if has_gradients else None,
        [
            graph_argument.value
            for graph_argument in (*program.inputs, *program.results)
        ],
        program.wrt if has_gradients else None,
        captured.mutations,
        effects,
    )


class _ValueHasher:
    def __init__(self, existing_ids: Container[int]) -> None:
        self._existing_ids = existing_ids
        self.hashes: dict[Value, int] = {}

    def add_steps(self, steps: Sequence[Any], has_gradients: bool) -> list[int]:
        """Hash every value, and return the hashes of the nodes that have an effect."""
        effects: list[int] = []
        for step in steps:
            if not isinstance(step, Node):
                if has_gradients:
                    state = [
                        getattr(step.backward, name, None)
                        for name in ("function", "state")
                    ]
                    step_hash = self.hash(step.name, step.inputs, state)
                    for value in step.outputs:
                        self.hashes[value] = self.hash(step_hash, value)
            elif step.op is DETACH and not has_gradients:
                self.hashes[step.result] = self._describe(step.inputs[0])
            else:
                step_hash = self.hash(step.op.name, step.args, step.kwargs)
                for body in step.op.bodies:
                    step_hash = hash((step_hash, self._hash_body(body, has_gradients)))
                if step.has_effect:
                    step_hash = hash((step_hash, len(effects)))
                    effects.append(step_hash)
                for value in step.outputs:
                    is_active = has_gradients and value.active
                    self.hashes[value] = hash((step_hash, value.path, is_active))
        return effects

    def _hash_body(self, body: Body, has_gradients: bool) -> int:
        for index, value in enumerate(body.inputs):
            self.hashes[value] = self.hash("operand", index)
        effects = self.add_steps(body.steps, has_gradients)
        return self.hash(effects, body.outputs)

    def hash(self, *values: Any) -> int:
        return hash(repr(self._describe(values)))

    def _describe(self, value: Any) -> Any:
        value_type = type(value)
        if value_type is Value:
            if value not in self.hashes:
                literal = value.literal
                contents = (
                    None if literal is None or literal.is_meta else literal.tolist()
                )
                self.hashes[value] = hash(repr((value.layout, value.number, contents)))
            return self.hashes[value]
        if (
            value_type in ATOMIC_TYPES
            or value_type is Layout
            or value_type in SYMBOLIC_TYPES
        ):
            return repr(value)
        if isinstance(value, TracedTensor):  # a step lists these among its saved values
            return "tensor"
        if id(value) in self._existing_ids and not isinstance(value, tuple):
            return id(value)
        if isinstance(value, set):
            return sorted(repr(self._describe(member)) for member in value)
        if isinstance(value, (tuple, list)):
            return list(map(self._describe, value))
        if isinstance(value, dict):
            return self._describe(list(value.items()))
        # The capture that owns the graphs keeps its objects alive, so ids stay unique.
        return id(value)
