"""Tracks writes that leave a version counter unchanged, such as those through `.data`.

Eager's backward does not detect them, and reads the new contents of its saved tensors.
"""

from collections.abc import Iterator

from gradsmith.graph.ir.node import Value
from gradsmith.graph.ir.operators import Operator
from gradsmith.graph.tracing.aliasing import Alias
from gradsmith.graph.tracing.context import TraceContext
from gradsmith.graph.tracing.tape import CHECKED_REFERENCE


def annotate_overwrites(tracer: TraceContext) -> None:
    """Fill the tape's `overwritten_arguments` and `overwritten_results`."""
    annotations = tracer.tape.annotations
    arguments, results = (
        annotations.overwritten_arguments,
        annotations.overwritten_results,
    )
    for table in (arguments, results, annotations.unchanged):
        table.clear()
    for owner in dict.fromkeys(alias.owner or alias for alias in tracer.data_aliases):
        # The next call writes to such an input again, possibly before this call's
        # backward.
        is_shared = owner in tracer.source_values and None not in owner.write_counters
        for alias, value, version in _get_unchecked_values(owner):
            if version < owner.version:
                arguments[value] = results[value] = _read_final_value(
                    tracer, alias, is_shared
                )
            elif is_shared and owner.write_counters:
                arguments[value] = _read_final_value(tracer, alias, is_shared)
                annotations.unchanged.add(value)
    # Autograd saves an argument as the tensor itself, so it follows `tensor.data = new`.
    for tensor, old_alias in tracer.rebound_tensors:
        new_alias = tensor.alias
        if new_alias.version_counter in (new_alias.owner or new_alias).write_counters:
            continue
        history = _get_unchecked_values(old_alias.owner or old_alias)
        earlier_values = [
            old_alias.value,
            *[value for alias, value, _ in history if alias is old_alias],
        ]
        final_value = _read_final_value(
            tracer, new_alias, new_alias in tracer.source_values
        )
        arguments.update(dict.fromkeys([*earlier_values, new_alias.value], final_value))
        annotations.unchanged.difference_update(earlier_values)
        annotations.unchanged.add(new_alias.value)


def _read_final_value(tracer: TraceContext, alias: Alias, by_reference: bool) -> Value:
    if by_reference:
        return read_reference(tracer, alias, CHECKED_REFERENCE)
    return alias.read(tracer.tape)


def read_reference(tracer: TraceContext, alias: Alias, op: Operator) -> Value:
    """Return the current value of `alias`.

    After the forward, a graph input or a view of one is read through the marker `op`.
    """
    tape, base, views = tracer.tape, alias, []
    while base.parent is not None and base not in tracer.source_values:
        views.append(base)
        base = base.parent
    if base not in tracer.source_values or tracer.is_inside_forward:
        return alias.read(tape)
    node = tape.record(op, (base.read(tape),), {})
    tape.activate(node)
    value: Value = node.result
    tape.annotations.references[value] = tracer.source_values[base]
    for view in reversed(views):
        value = view.replay(tape, value)
    return value


def _get_unchecked_values(owner: Alias) -> Iterator[tuple[Alias, Value, int]]:
    """Yield the entries of `owner.history` that would pass autograd's version check."""
    for alias, value, version in [*owner.history, (owner, owner.value, owner.version)]:
        if alias.version_counter not in owner.write_counters[version:]:
            yield alias, value, version
