"""Moves steps from a tape into bodies, and records the nodes that call the bodies."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from gradsmith.errors import UnsupportedError
from gradsmith.graph.ir.control_flow import Body, CondOperator, ScanOperator
from gradsmith.graph.ir.layout import Layout
from gradsmith.graph.ir.node import CustomGradient, Node, Step, Value
from gradsmith.graph.ir.operators import Operator
from gradsmith.graph.ir.traversal import substitute_arguments
from gradsmith.graph.tracing.tape import Tape


class OpenBody(NamedTuple):
    """A body whose steps may also read free values, which the enclosing graph defines."""

    placeholders: list[Value]
    steps: list[Step]
    outputs: list[Value]


def make_placeholder(value: Value, layout: Layout | None = None) -> Value:
    """Return a body input like `value`, with `layout` if one is given."""
    placeholder = Value(layout or value.layout)
    placeholder.number, placeholder.active = value.number, value.active
    return placeholder


def make_slice_placeholder(sequence: Value) -> Value:
    """Return a body input for one row-major slice of `sequence` along dimension 0."""
    layout = sequence.layout
    return make_placeholder(
        sequence, layout._replace(shape=layout.shape[1:]).contiguous()
    )


def extract_body(
    tape: Tape, start: int, placeholders: list[Value], outputs: list[Value]
) -> OpenBody:
    """Remove the steps from index `start` from `tape`, and return them as a body.

    Pure steps that depend on no placeholder also stay on `tape`, because its caches of
    sizes and views may refer to them. They are dead unless a later step reads them.
    """
    steps = tape.steps[start:]
    del tape.steps[start:]
    local_values = set(placeholders)
    for step in steps:
        if type(step) is Node:
            _check_node(step)
            is_shared = not step.has_effect and local_values.isdisjoint(step.inputs)
        else:
            is_shared = local_values.isdisjoint([*step.inputs, *step.outputs])
        if is_shared:
            tape.steps.append(step)
        else:
            local_values.update(step.outputs)
    return OpenBody(placeholders, steps, outputs)


def _check_node(node: Node) -> None:
    op = node.op
    if node.defines_symbols:
        problem = "gives a size or a number that depends on tensor values"
    elif node.has_effect and op.is_random:
        problem = "draws random numbers"
    elif node.has_effect and not (op.is_aten or op.bodies):
        problem = "has a side effect or runs Python code"
    else:
        return
    raise UnsupportedError(
        f"{node.provenance}: {op.name} {problem}, which is not supported inside "
        "torch.cond or scan. Compute it outside, and pass the result as an operand."
    )


def copy_steps(tape: Tape, steps: Sequence[Step], values: dict[Value, Any]) -> None:
    """Append copies of `steps` whose inputs are mapped by `values`; add their outputs."""

    def map_values(originals: Sequence[Value]) -> list[Value]:
        return [values.get(value, value) for value in originals]

    outer_provenance = tape.provenance
    for step in steps:
        if isinstance(step, CustomGradient):
            inputs, outputs, saved = map(
                map_values, (step.inputs, step.outputs, step.saved)
            )
            tape.steps.append(
                step._replace(inputs=inputs, outputs=outputs, saved=saved)
            )
        else:
            tape.provenance = step.provenance
            node = tape.copy(step, *substitute_arguments(step, values))
            values.update(zip(step.outputs, node.outputs, strict=True))
    tape.provenance = outer_provenance


def _close_bodies(
    outer_tape: Tape, bodies: Sequence[OpenBody]
) -> tuple[list[Body], list[Value]]:
    """Return bodies that take the free values of all `bodies` last, and those values."""
    free_values: dict[Value, None] = {}
    step_lists = [_collect_free_values(body, free_values) for body in bodies]
    closed_bodies = []
    for body, steps in zip(bodies, step_lists, strict=True):
        inputs = [*body.placeholders, *free_values]
        placeholders = list(map(make_placeholder, inputs))
        values, tape = dict(zip(inputs, placeholders, strict=True)), Tape()
        copy_steps(tape, steps, values)
        outputs = [values[value] for value in body.outputs]
        closed_bodies.append(Body(placeholders, tape.steps, outputs, outer_tape.sizes))
    return closed_bodies, list(free_values)


def _collect_free_values(body: OpenBody, free_values: dict[Value, None]) -> list[Step]:
    """Add the free values of `body` to `free_values`, and return its steps.

    Arithmetic on sizes is repeated in the body, as only integers can be operands.
    """
    defined_values = {value for step in body.steps for value in step.outputs}
    defined_values.update(body.placeholders)
    size_nodes: list[Step] = []

    def visit_value(value: Value) -> None:
        if value in defined_values:
            return
        defined_values.add(value)
        if value.node is not None and value.node.op.is_python:
            for operand in value.node.inputs:
                visit_value(operand)
            size_nodes.append(value.node)
        else:
            free_values[value] = None

    for value in _list_reads(body):
        visit_value(value)
    return size_nodes + body.steps


def _list_reads(body: OpenBody) -> list[Value]:
    return [
        value
        for step in body.steps
        for value in (*step.inputs, *getattr(step, "saved", ()))
    ] + body.outputs


def drop_unused_operands(
    branches: Sequence[OpenBody], operands: Sequence[Value]
) -> tuple[list[OpenBody], list[Value]]:
    """Remove the `operands` that no branch reads, since eager gives them no gradient."""
    used_values = {value for branch in branches for value in _list_reads(branch)}
    columns = zip(*[branch.placeholders for branch in branches], strict=True)
    is_used = [not used_values.isdisjoint(column) for column in columns]
    return [
        branch._replace(placeholders=list(compress(branch.placeholders, is_used)))
        for branch in branches
    ], list(compress(operands, is_used))


def record_cond(
    tape: Tape,
    predicate: Value,
    branches: Sequence[OpenBody],
    operands: Sequence[Value],
    is_differentiable: bool,
) -> list[Value]:
    """Record a call of the true or the false branch on `operands`; return its results."""
    bodies, free_values = _close_bodies(tape, branches)
    inputs = [predicate, *operands, *free_values]
    is_active = is_differentiable and any(value.active for value in inputs[1:])
    layouts = [value.layout for value in bodies[0].outputs]
    return _record_call(tape, CondOperator(bodies), inputs, layouts, is_active)


def record_scan(
    tape: Tape,
    open_body: OpenBody,
    carries: Sequence[Value],
    sequences: Sequence[Value],
    invariants: Sequence[Value],
    is_differentiable: bool,
) -> list[Value]:
    """Record a scan along dimension 0, and return the final carries and the outputs."""
    (body,), free_values = _close_bodies(tape, [open_body])
    inputs = [
        tape.restride(value, value.layout.contiguous(), False)
        for value in (*carries, *sequences)
    ]
    inputs += [*invariants, *free_values]
    is_active = is_differentiable and any(value.active for value in inputs)
    carry_count, output_count = len(carries), len(body.outputs)
    if is_active:
        body.outputs.extend(body.inputs[:carry_count])
    length = sequences[0].layout.shape[0]
    layouts = [value.layout for value in carries] + [
        value.layout._replace(shape=(length, *value.layout.shape))
        for value in body.outputs[carry_count:]
    ]
    op = ScanOperator(body, carry_count, len(sequences))
    return _record_call(tape, op, inputs, layouts, is_active)[:output_count]


def _record_call(
    tape: Tape,
    op: Operator,
    inputs: list[Value],
    layouts: Sequence[Layout],
    is_active: bool,
) -> list[Value]:
    node = Node(op, inputs, {}, inputs, tape.provenance)
    node.has_effect = any(
        type(step) is Node and step.has_effect
        for body in op.bodies
        for step in body.steps
    )
    for index, layout in enumerate(layouts):
        value = Value(layout.contiguous(), node, (index,))
        value.active = is_active and layout.is_differentiable
        node.outputs.append(value)
    node.result = list(node.outputs)
    tape.steps.append(node)
    tape.annotations.has_control_flow = True
    return node.outputs
