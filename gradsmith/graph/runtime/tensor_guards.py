"""Guards on what a trace may have read about tensors, and on PyTorch's modes."""

from collections.abc import Iterator

from gradsmith.errors import GuardError
from gradsmith.graph.capture.result import CaptureResult
from gradsmith.graph.capture.tensor_state import TensorRecord
from gradsmith.graph.ir.pytree import format_brief
from gradsmith.graph.ir.signature import Kind
from gradsmith.graph.python_state.guard_set import Guard, GuardSet, Lookup, make_error
from gradsmith.graph.python_state.guards import iterate_state_guards
from gradsmith.graph.tracing.session import get_autocast_state


def build_guard_set(
    captured: CaptureResult, is_exact: bool
) -> tuple[GuardSet, list[int]]:
    """Return the guards of `captured`, and each input's index among their tensors.

    Without `is_exact`, `requires_grad` is guarded only if the model's code reads it.
    """
    reads = captured.reads
    snapshot = reads.snapshot
    written_keys = {write.accessor: write.contents for write in captured.effects.writes}
    guards = [
        *_iterate_mode_guards(captured),
        *iterate_state_guards(snapshot, dict(written_keys)),
    ]
    records = list(reads.state_tensors.values())
    lookups = []
    for index, record in enumerate(records):
        locations = snapshot.tensors.get(id(record.tensor), (None, ()))[1]
        own_lookups = [
            Lookup(location[0].lookup, (location[0].target, location[1]))
            for location in locations
            if not isinstance(location, str)
        ]
        if record.is_pinned or len(own_lookups) < len(locations) or not own_lookups:
            lookups.append(Lookup("{0}", (record.tensor,)))
        else:
            lookups.append(own_lookups.pop(0))
        explain = make_error(
            f"`{record.name}` is no longer the same tensor", "tied tensors"
        )
        guards += [
            Guard(f"{template} is t[{{2}}]", (*operands, index), explain)
            for template, operands in own_lookups
        ]
    indices = {identity: index for index, identity in enumerate(reads.state_tensors)}
    input_indices = [
        indices[id(source.real)]
        for source in captured.sources
        if source.graph_argument.kind != Kind.INPUT
    ]
    input_indices += range(len(records), len(records) + len(reads.arguments))
    all_records: list[TensorRecord | None] = [*records, *reads.arguments]
    names = snapshot.loaded_names | snapshot.stored_names
    guards_requires_grad = is_exact or reads.reads_grad_mode
    for index, tensor_record in enumerate(all_records):
        if tensor_record is not None:
            guards += _iterate_tensor_guards(
                index, tensor_record, names, guards_requires_grad
            )
    guards += _iterate_identity_guards(all_records, len(records))
    return GuardSet(lookups, guards), input_indices


def _iterate_mode_guards(captured: CaptureResult) -> Iterator[Guard]:
    reads = captured.reads
    autocast = reads.autocast
    yield Guard(
        "{0}() == {1}",
        (get_autocast_state, autocast),
        lambda tensors: GuardError(
            f"autocast is {get_autocast_state() or 'off'}",
            f"autocast {autocast or 'off'}",
        ),
        is_strict=True,
    )
    for getter, value in reads.settings.items():
        explain = make_error(f"{getter.__name__}() has changed", repr(value))
        yield Guard("{0}() == {1}", (getter, value), explain)


def _iterate_tensor_guards(
    index: int, record: TensorRecord, names: set[str], guards_requires_grad: bool
) -> Iterator[Guard]:
    name = record.name
    yield Guard(
        "type(t[{0}]) is {1}",
        (index, record.kind),
        lambda tensors: GuardError(
            f"`{name}` is {format_brief(tensors[index])}", f"a {record.kind.__name__}"
        ),
    )
    template = "has_same_attributes(t[{0}].__dict__, {1}, {2})"
    if names.isdisjoint(record.attributes):
        template = "{2}.isdisjoint(t[{0}].__dict__)"
    explain = make_error(f"the attributes of `{name}` were changed", "the earlier ones")
    yield Guard(template, (index, record.attributes, names), explain)
    if guards_requires_grad:
        states = "does not require grad", "requires grad"
        explain = make_error(
            f"`{name}` {states[not record.requires_grad]}",
            f"one that {states[record.requires_grad]}",
        )
        yield Guard(
            "t[{0}].requires_grad is {1}", (index, record.requires_grad), explain
        )
    if not names.isdisjoint(("is_leaf", "grad_fn")):
        explain = make_error(f"`{name}` has another grad_fn", "the earlier one")
        yield Guard("t[{0}].is_leaf is {1}", (index, record.is_leaf), explain)
    if record.layout is not None:
        yield Guard(
            "{1}(t[{0}]) == {2}",
            (index, record.read_layout, record.layout),
            make_error(
                f"`{name}` has another shape, dtype or device", "the earlier ones"
            ),
        )
    if record.value is not None:
        explain = make_error(f"`{name}` has another value", repr(record.value))
        yield Guard("is_same(t[{0}].item(), {1})", (index, record.value), explain)


def _iterate_identity_guards(
    records: list[TensorRecord | None], state_count: int
) -> Iterator[Guard]:
    """The same tensors must be identical as in the trace, and all others distinct."""
    first_indices: dict[int, int] = {}
    for index, record in enumerate(records):
        if record is None:
            continue
        first_index = first_indices.setdefault(record.identity, index)
        explain = make_error(f"`{record.name}` is another tensor", "the earlier one")
        if first_index != index:
            yield Guard("t[{0}] is t[{1}]", (index, first_index), explain)
        elif record.is_pinned and index >= state_count:
            yield Guard("t[{0}] is {1}", (index, record.tensor), explain)
    if len(first_indices) > 1:
        tensors = "t" if None not in records else "map(t.__getitem__, {1})"
        yield Guard(
            f"len(set(map(id, {tensors}))) == {{0}}",
            (len(first_indices), list(first_indices.values())),
            make_error("two inputs are the same tensor", "distinct tensors"),
        )
