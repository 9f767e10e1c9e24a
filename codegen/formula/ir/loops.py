"""The `LOOP` node: its fields, its dependence analysis and its simplification."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from gradsmith.codegen.formula.ir import builder
from gradsmith.codegen.formula.ir.node import Node, intern, walk
from gradsmith.codegen.formula.ir.ops import OpKind
from gradsmith.codegen.spec import types

type GetOperands = Callable[[Node], Sequence[Node]]


@dataclass(frozen=True)
class LoopHeader:
    """The attribute of a `LOOP` node. Iterating gives the variables that it binds."""

    index: Node
    states: tuple[Node, ...]
    is_reversed: bool

    def __iter__(self) -> Iterator[Node]:
        return iter((self.index, *self.states))


@dataclass(frozen=True)
class Loop:
    """The fields of a `LOOP` node.

    `index` takes each value in `range(count)`, in descending order if `is_reversed`.
    The node's value is a tuple: the final value of each state, and then a list for each
    of `outputs`. Those lists are in ascending index order in both directions.
    """

    index: Node
    #: The trip count, which is never negative.
    count: Node
    states: tuple[Node, ...] = ()
    initial_values: tuple[Node, ...] = ()
    next_values: tuple[Node, ...] = ()
    outputs: tuple[Node, ...] = ()
    is_reversed: bool = False

    @staticmethod
    def from_node(node: Node) -> Loop:
        header, results = node.attr, node.args[0].args
        state_count = len(header.states)
        return Loop(
            header.index,
            node.args[1],
            header.states,
            node.args[2:],
            results[:state_count],
            results[state_count:],
            header.is_reversed,
        )

    def to_node(self) -> Node:
        results = (*self.next_values, *self.outputs)
        body_type = types.make_tuple(*(result.type for result in results))
        result_type = types.make_tuple(
            *(state.type for state in self.states),
            *(types.make_list(output.type) for output in self.outputs),
        )
        return intern(
            OpKind.LOOP,
            result_type,
            (
                intern(OpKind.TUPLE, body_type, results),
                self.count,
                *self.initial_values,
            ),
            LoopHeader(self.index, self.states, self.is_reversed),
        )

    def collect(self, output: Node) -> Node:
        """Return the list of the value of `output` in each step, in index order.

        `prune_loops` merges the loops that this creates from one `Loop`.
        """
        loop = replace(self, outputs=(output,)).to_node()
        return builder.make_item(loop, len(self.states))

    def is_invariant(self, node: Node) -> bool:
        """Return whether `node` is independent of this loop's variables."""
        variables = node.free_variables
        return self.index not in variables and variables.isdisjoint(self.states)


def is_loop_result(node: Node) -> bool:
    return node.kind is OpKind.ITEM and node.args[0].kind is OpKind.LOOP


def substitute(
    roots: Iterable[Node], replacements: Mapping[Node, Node], names: dict[Node, str]
) -> list[Node]:
    """Return `roots` with each key of `replacements` replaced by its value.

    The keys must depend on loop variables. A loop that binds those variables is left
    unchanged, and shape annotations that mention them are dropped.
    """
    variables = frozenset[Node]().union(*(key.free_variables for key in replacements))

    def replace_node(old: Node, new: Node) -> Node | None:
        if old in replacements:
            return replacements[old]
        is_annotation = new.kind is OpKind.IDENTITY and isinstance(new.attr, Node)
        if is_annotation and not new.attr.free_variables.isdisjoint(variables):
            return new.args[0]
        return None

    return builder.rewrite(roots, replace_node, names, _IndependentNodes(variables))


@dataclass(frozen=True)
class _IndependentNodes:
    """The container of the nodes in which none of `variables` is free."""

    variables: frozenset[Node]

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and self.variables.isdisjoint(node.free_variables)


def split_linear_terms(node: Node) -> dict[Node | None, int]:
    """Return the integer `node` as a coefficient for each term. None is the constant."""
    if node.kind is OpKind.CONST:
        return {None: int(node.attr)} if node.attr else {}
    if node.kind is OpKind.ADD:
        factors = [(node.args[0], 1), (node.args[1], 1)]
    elif node.kind is OpKind.SUB:
        factors = [(node.args[0], 1), (node.args[1], -1)]
    elif node.kind is OpKind.NEG:
        factors = [(node.args[0], -1)]
    elif node.kind is OpKind.MUL and node.args[1].kind is OpKind.CONST:
        factors = [(node.args[0], node.args[1].attr)]
    else:
        return {node: 1}
    terms: dict[Node | None, int] = defaultdict(int)
    for operand, factor in factors:
        for term, coefficient in split_linear_terms(operand).items():
            terms[term] += coefficient * factor
    return {term: coefficient for term, coefficient in terms.items() if coefficient}


def make_sum(*products: tuple[Node, int], constant: int = 0) -> Node:
    """Return `constant` plus each integer times its coefficient, with like terms merged."""
    terms: dict[Node | None, int] = defaultdict(int)
    for operand, factor in products:
        for term, coefficient in split_linear_terms(operand).items():
            terms[term] += coefficient * factor
    constant += terms.pop(None, 0)
    total = None
    for term, coefficient in [*terms.items(), (None, constant)]:
        if not coefficient:
            continue
        value = builder.make_int(abs(coefficient) if total else coefficient)
        if term:
            value = builder.make_node(OpKind.MUL, types.INT, term, value)
        kind = OpKind.ADD if coefficient > 0 else OpKind.SUB
        total = builder.make_node(kind, types.INT, total, value) if total else value
    return total or builder.make_int(0)


def find_index_offset(node: Node, index: Node) -> int | None:
    """Return the constant `node - index`, or None if it is not provably constant."""
    terms = split_linear_terms(intern(OpKind.SUB, types.INT, (node, index)))
    return terms.get(None, 0) if terms.keys() <= {None} else None


@lru_cache(maxsize=1024)
def find_required_states(
    item: Node, get_operands: GetOperands
) -> tuple[tuple[int, ...], tuple[Node, ...]]:
    """Return the states on which the loop result `item` depends, and its operands.

    The states are indices. `get_operands` defines the dependence within one step.
    """
    loop = Loop.from_node(item.args[0])
    is_state = item.attr < len(loop.states)
    root = (*loop.states, *loop.outputs)[item.attr]
    next_values = dict(zip(loop.states, loop.next_values, strict=True))

    def get_step_operands(node: Node) -> Sequence[Node]:
        if node in next_values:
            return (next_values[node],)
        return () if loop.is_invariant(node) else get_operands(node)

    reached = set(walk([root], get_step_operands))
    indices = tuple(i for i, state in enumerate(loop.states) if state in reached)
    operands = (
        loop.count,
        *(() if is_state else (root,)),
        *(loop.initial_values[i] for i in indices),
        *(loop.next_values[i] for i in indices),
    )
    return indices, operands


def get_live_operands(node: Node) -> Sequence[Node]:
    """Return the operands of `node`. A loop result has only those that it depends on."""
    if is_loop_result(node):
        return find_required_states(node, get_live_operands)[1]
    return node.args


def prune_loops(roots: Iterable[Node], names: dict[Node, str]) -> list[Node]:
    """Drop unused states and outputs, and merge the loops that differ only in outputs."""
    roots = list(roots)
    groups: dict[Loop, list[Node]] = defaultdict(list)
    for item in filter(is_loop_result, walk(roots, get_live_operands)):
        groups[replace(Loop.from_node(item.args[0]), outputs=())].append(item)
    if not groups:
        return roots
    #: For each loop result, the pruned loop and the index of the result in it.
    targets: dict[Node, tuple[Node, int]] = {}
    for loop, items in groups.items():
        targets |= _merge_results(loop, items)
    rebuilt: dict[Node, Node] = {}

    def get_new_operands(node: Node) -> Sequence[Node]:
        return targets[node][:1] if node in targets else node.args

    for node in walk(roots, get_new_operands):
        operands = tuple(rebuilt[operand] for operand in get_new_operands(node))
        if node in targets:
            rebuilt[node] = builder.make_item(operands[0], targets[node][1])
        elif operands == node.args:
            rebuilt[node] = node
        else:
            rebuilt[node] = intern(node.kind, node.type, operands, node.attr)
        if node in names:
            names.setdefault(rebuilt[node], names[node])
    return [rebuilt[root] for root in roots]


def _merge_results(loop: Loop, items: Sequence[Node]) -> dict[Node, tuple[Node, int]]:
    """Map each of `items` to one loop that computes only them, and its index there.

    An output that reads another result of the same loop stays in a separate loop.
    """
    results = {item: item.args[0].args[0].args[item.attr] for item in items}
    state_count = len(loop.states)
    dependent = [
        item
        for item in items
        if item.attr >= state_count
        and not results.keys().isdisjoint(walk([results[item]], get_live_operands))
    ]
    items = [item for item in items if item not in dependent]
    kept = sorted(
        {i for item in items for i in find_required_states(item, get_live_operands)[0]}
    )
    outputs = [*dict.fromkeys(results[i] for i in items if i.attr >= state_count)]
    merged = replace(
        loop,
        states=tuple(loop.states[i] for i in kept),
        initial_values=tuple(loop.initial_values[i] for i in kept),
        next_values=tuple(loop.next_values[i] for i in kept),
        outputs=tuple(outputs),
    ).to_node()
    targets = {
        item: (
            merged,
            (
                kept.index(item.attr)
                if item.attr < state_count
                else len(kept) + outputs.index(results[item])
            ),
        )
        for item in items
    }
    return targets | (_merge_results(loop, dependent) if dependent else {})
