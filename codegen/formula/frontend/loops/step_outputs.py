"""Turns the states that a loop only appends to, or only writes to, into step outputs.

As a state, such a list or tensor would be copied in each step. A read of what an earlier
step stored, such as `xs[-1]` or `out[:, t - 1]`, becomes a state of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gradsmith.codegen.formula.frontend.calls import LoweringContext
from gradsmith.codegen.formula.frontend.loops.iterables import mirror_index
from gradsmith.codegen.formula.ir import builder, loops, regions
from gradsmith.codegen.formula.ir.builder import make_int, make_node
from gradsmith.codegen.formula.ir.loops import Loop, find_index_offset, make_sum
from gradsmith.codegen.formula.ir.node import Node, intern, make_variable, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types
from gradsmith.codegen.spec.types import BOOL, TENSOR, TENSORS

#: The largest number of steps by which a read of a list may follow its `append`.
_MAX_LIST_LAG = 8
#: With a larger lag, a negative index could wrap around to a step that is written.
_MAX_TENSOR_LAG = 2


@dataclass(frozen=True)
class _Conversion:
    """How one state is computed from step outputs."""

    outputs: Sequence[Node]
    #: Takes the final loop and the final form of `outputs`. Returns the state's value.
    make_result: Callable[[Loop, Sequence[Node]], Node]
    #: The new value of each expression that reads the state.
    reads: dict[Node, Node]
    #: The new states, each as (variable, initial value, next value).
    delays: Sequence[tuple[Node, Node, Node]] = ()


def build_loop(context: LoweringContext, loop: Loop) -> tuple[list[Node], list[Node]]:
    """Return the final value of each state of `loop`, and the list of each output."""
    states, output_count = loop.states, len(loop.outputs)
    conversions: dict[Node, tuple[_Conversion, int]] = {}
    for state in states:
        convert_state = _convert_list if state.type.is_list else _convert_tensor
        conversion = convert_state(context, loop, loop.states.index(state))
        if conversion and (converted := _apply(context, loop, state, conversion)):
            conversions[state] = conversion, len(loop.outputs)
            loop = converted
    node, results = replace(loop, outputs=()).to_node(), []
    for state in states:
        if state in conversions:
            conversion, start = conversions[state]
            outputs = loop.outputs[start : start + len(conversion.outputs)]
            results.append(conversion.make_result(loop, outputs))
        else:
            results.append(builder.make_item(node, loop.states.index(state)))
    return results, [loop.collect(output) for output in loop.outputs[:output_count]]


def _apply(
    context: LoweringContext, loop: Loop, state: Node, conversion: _Conversion
) -> Loop | None:
    """Return `loop` without `state`, or None if something else still reads it."""
    rows = zip(loop.states, loop.initial_values, loop.next_values, strict=True)
    kept = [*(row for row in rows if row[0] is not state), *conversion.delays]
    results = [*(row[2] for row in kept), *loop.outputs, *conversion.outputs]
    # The replacement of a read may itself contain reads.
    for _ in range(2):
        results = loops.substitute(results, conversion.reads, context.names)
    if any(state in result.free_variables for result in results):
        return None
    return replace(
        loop,
        states=tuple(row[0] for row in kept),
        initial_values=tuple(row[1] for row in kept),
        next_values=tuple(results[: len(kept)]),
        outputs=tuple(results[len(kept) :]),
    )


def _find_users(loop: Loop, *values: Node) -> list[Node]:
    nodes = walk(
        [*loop.next_values, *loop.outputs],
        lambda node: () if loop.is_invariant(node) else node.args,
    )
    return [node for node in nodes if any(value in node.args for value in values)]


def _make_empty_list(list_type: types.Type) -> Node:
    return intern(OpKind.LIST, list_type, ())


def _concatenate(first: Node, second: Node) -> Node:
    return make_node(OpKind.CONCAT, first.type, first, second)


def _collect_elements(loop: Loop, elements: Node, is_descending: bool) -> Node:
    """Concatenate the list `elements` of each step, in the given order of the index."""

    def order(node: Node) -> Node:
        return make_node(OpKind.REVERSED, node.type, node) if is_descending else node

    if elements.kind is OpKind.LIST and len(elements.args) == 1:
        return order(loop.collect(elements.args[0]))
    lists = loop.collect(order(elements))
    return order(make_node(OpKind.FLATTEN, elements.type, lists))


def _find_added_elements(node: Node, state: Node, is_prefix: bool) -> Node | None:
    """Return the list that `node` adds to one end of `state`, or None."""
    if node is state:
        return _make_empty_list(state.type)
    if node.kind is OpKind.IF:
        then, otherwise = (
            _find_added_elements(branch, state, is_prefix) for branch in node.args[1:]
        )
        return then and otherwise and builder.make_if(node.args[0], then, otherwise)
    if node.kind is not OpKind.CONCAT:
        return None
    first, second = node.args
    inner = _find_added_elements(second if is_prefix else first, state, is_prefix)
    return inner and (
        _concatenate(first, inner) if is_prefix else _concatenate(inner, second)
    )


def _convert_list(
    context: LoweringContext, loop: Loop, index: int
) -> _Conversion | None:
    state, initial = loop.states[index], loop.initial_values[index]
    suffix = _find_added_elements(loop.next_values[index], state, False)
    elements = suffix or _find_added_elements(loop.next_values[index], state, True)
    if elements is None:
        return None

    def make_result(final_loop: Loop, outputs: Sequence[Node]) -> Node:
        is_descending = loop.is_reversed == (suffix is not None)
        added = _collect_elements(final_loop, outputs[0], is_descending)
        return _concatenate(initial, added) if suffix else _concatenate(added, initial)

    if elements.kind is not OpKind.LIST or len(elements.args) != 1:
        return _Conversion([elements], make_result, {})
    step = mirror_index(loop.index, loop.count) if loop.is_reversed else loop.index
    initial_length = builder.make_length(initial)
    length = make_sum((step, 1), (initial_length, 1))
    reads, lags = {builder.make_length(state): length}, {}
    for user in _find_users(loop, state):
        if user.kind is OpKind.INDEX:
            (position,) = loops.substitute(user.args[1:], reads, context.names)
            offset = find_index_offset(position, make_int(0))
            if suffix is None:
                lag = None if offset is None else offset + 1
            else:
                offset = find_index_offset(position, length) or offset
                lag = None if offset is None else -offset
            if lag is not None and 0 < lag <= _MAX_LIST_LAG:
                lags[user] = lag
    delays, value = [], elements.args[0]
    for lag in range(1, max(lags.values(), default=0) + 1):
        first = builder.make_index(initial, make_int(-lag if suffix else lag - 1))
        exists = make_node(OpKind.GE, BOOL, initial_length, make_int(lag))
        if exists is not builder.TRUE:
            first, value = builder.make_optional_if(exists, first), builder.make_some(
                value
            )
        delays.append((make_variable(first.type), first, value))
        value = delays[-1][0]
        context.names[value] = "previous"
    for user, lag in lags.items():
        variable = delays[lag - 1][0]
        reads[user] = variable if user.type.is_optional else builder.unwrap(variable)
    return _Conversion([elements], make_result, reads, delays)


def _find_writes(node: Node, state: Node) -> tuple[Node, Node] | None:
    """Return the values and the regions that `node` writes to `state`, or None."""
    if node is state:
        return _make_empty_list(TENSORS), _make_empty_list(regions.REGIONS)
    if node.kind is OpKind.WRITE_REGIONS and node.args[1].type == TENSORS:
        inner = _find_writes(node.args[0], state)
        return inner and (
            _concatenate(inner[0], node.args[1]),
            _concatenate(inner[1], node.args[2]),
        )
    if node.kind is not OpKind.IF:
        return None
    condition = node.args[0]
    then, otherwise = (_find_writes(branch, state) for branch in node.args[1:])
    if then is None or otherwise is None:
        return None
    return _select_list(condition, then[0], otherwise[0]), _select_list(
        condition, then[1], otherwise[1]
    )


def _select_list(condition: Node, then: Node, otherwise: Node) -> Node:
    """Return the `IF` of two lists, as one list if their lengths are equal constants."""
    is_constant = then.kind is otherwise.kind is OpKind.LIST
    if not is_constant or len(then.args) != len(otherwise.args):
        return builder.make_if(condition, then, otherwise)
    pairs = zip(then.args, otherwise.args, strict=True)
    elements = tuple(builder.make_if(condition, *pair) for pair in pairs)
    return intern(OpKind.LIST, then.type, elements)


def _convert_tensor(
    context: LoweringContext, loop: Loop, index: int
) -> _Conversion | None:
    state, initial = loop.states[index], loop.initial_values[index]
    next_value = loop.next_values[index]
    writes = _find_writes(next_value, state) if state.type == TENSOR else None
    if writes is None or next_value is state:
        return None
    reads = {
        user: make_node(
            user.kind,
            user.type,
            *(initial if arg is state else arg for arg in user.args),
            attr=user.attr,
        )
        for user in _find_users(loop, state)
        if user.kind.info.reads_only_metadata
        or user.is_call_to("new_zeros", "new_ones", "new_full", "new_empty")
    }
    values, targets = writes
    region = targets.args[0] if len(targets.args) == 1 else regions.NO_REGION
    start = None
    if regions.is_single_step(region) and loop.is_invariant(region.args[1]):
        start = find_index_offset(region.args[2], loop.index)
    if start is None or start < 0:

        def write_regions(final_loop: Loop, outputs: Sequence[Node]) -> Node:
            lists = (
                _collect_elements(final_loop, o, loop.is_reversed) for o in outputs
            )
            return regions.make_write(initial, *lists)

        return _Conversion(writes, write_regions, reads)
    mode, dim, position = region.args[:3]

    def write_steps(final_loop: Loop, outputs: Sequence[Node]) -> Node:
        steps = regions.make_step_regions(mode, dim, make_int(start), loop.count)
        return regions.make_write(initial, final_loop.collect(outputs[0]), steps)

    old_step = context.call_aten("select", initial, dim, position)
    new_step = make_node(OpKind.FIT, TENSOR, values.args[0], old_step)
    if mode is regions.ADD:
        new_step = context.call_aten("add", old_step, values.args[0])
    delays: list[tuple[Node, Node, Node]] = []
    for user in _find_users(loop, state, next_value):
        is_step = user.is_call_to("select") and user.args[1] is dim
        offset = find_index_offset(user.args[2], position) if is_step else None
        if offset is None:
            continue
        lag = offset if loop.is_reversed else -offset
        original = context.call_aten("select", initial, *user.args[1:])
        if user.args[0] is next_value:
            reads |= {} if offset else {user: new_step}
        elif lag <= 0 <= start + offset:
            reads[user] = original
        elif 0 < lag <= _MAX_TENSOR_LAG:
            while len(delays) < lag:
                value = delays[-1][0] if delays else builder.make_some(new_step)
                delays.append((make_variable(value.type), builder.NO_TENSOR, value))
                context.names[delays[-1][0]] = "previous"
            previous = delays[lag - 1][0]
            reads[user] = builder.make_if(
                builder.make_is_none(previous), original, builder.unwrap(previous)
            )
    return _Conversion(values.args, write_steps, reads, delays)
