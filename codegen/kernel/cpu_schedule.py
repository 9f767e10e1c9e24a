"""Schedules a kernel for a CPU, in as few loops over the columns as reductions allow.

It decides the loops, their predicates, the scratch buffers and the memoized values.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from gradsmith.codegen.kernel.ir import (
    REDUCTIONS,
    SLICING,
    Category,
    Extent,
    Kernel,
    Layout,
    Opcode,
    Value,
)

#: A value that costs this many additions is cheaper to store than to recompute.
MATERIALIZATION_THRESHOLD = 8
#: With more transcendental ops than this, inlining them makes compilation too slow.
_MAX_INLINED_FUNCTIONS = 12
_CATEGORY_COSTS = {
    Category.CONVERSION: 0,
    Category.TRANSCENDENTAL: MATERIALIZATION_THRESHOLD,
}

#: Output indices, of which at least one must be requested. Empty means always true.
type Predicate = tuple[int, ...]
#: The index of a stage, and the key of a loop within it.
type _LoopKey = tuple[int, Hashable]


@dataclass(frozen=True)
class Write:
    """Writes `value` to an output (an index), to a reduction, or to its own buffer."""

    value: Value
    destination: int | Value


@dataclass
class Block:
    """The part of a loop body that runs under one predicate."""

    predicate: Predicate
    values: list[Value]
    writes: list[Write]


@dataclass
class Loop:
    """One pass over the columns of a row."""

    outputs: list[int] = field(default_factory=list)
    reductions: list[Value] = field(default_factory=list)
    #: The values that it writes to scratch buffers for later loops.
    materialized_values: list[Value] = field(default_factory=list)
    predicate: Predicate = ()
    #: The values that it reads from memory.
    loaded_values: list[Value] = field(default_factory=list)
    #: The values that are cached across rows, each with the input that it depends on.
    memoized_values: dict[Value, Value] = field(default_factory=dict)
    #: The values that are used several times, and so need a variable.
    shared_values: set[Value] = field(default_factory=set)
    blocks: list[Block] = field(default_factory=list)


@dataclass
class ReductionStage:
    """The values and loops that read only the reductions and slices of earlier stages."""

    #: The values that get a variable before the loops: inputs, slices, per-row values.
    values: list[Value] = field(default_factory=list)
    loops: dict[Hashable, Loop] = field(default_factory=dict)


@dataclass
class Schedule:
    kernel: Kernel
    #: The scalars that are used in arithmetic, and not only as widths or bounds.
    scalar_operands: list[Value]
    #: The scalars that select between two values.
    flags: list[Value]
    stages: list[ReductionStage]
    inlines_functions: bool


def schedule_kernel(kernel: Kernel) -> Schedule:
    operands = {
        operand
        for value in kernel.body
        if value.opcode not in SLICING
        for operand in value.operands
    }
    masks = {value.operands[0] for value in kernel.body if value.opcode is Opcode.WHERE}
    categories = Counter(value.opcode.category for value in kernel.body)
    return Schedule(
        kernel,
        [scalar for scalar in kernel.scalars if scalar in operands - masks],
        [scalar for scalar in kernel.scalars if scalar in masks],
        _Scheduler(kernel).schedule_stages(),
        categories[Category.TRANSCENDENTAL] <= _MAX_INLINED_FUNCTIONS,
    )


def make_predicate(kernel: Kernel, outputs: Collection[int]) -> Predicate:
    """Return the predicate that at least one of `outputs` is requested."""
    is_always_true = len(outputs) == len(kernel.outputs) or not all(
        kernel.outputs[index].is_predicated for index in outputs
    )
    return () if is_always_true else tuple(sorted(outputs))


def strip_broadcast(value: Value) -> Value:
    """Return the value that holds the same vector: a per-row value fills every lane."""
    return value.operands[0] if value.opcode is Opcode.BROADCAST else value


def find_memoizable_values(kernel: Kernel) -> dict[Value, Value]:
    """Map each expensive elementwise function of a single input to that input.

    If the input is broadcast across rows at run time, the function is computed once.
    """
    inputs = [
        input.value
        for input in kernel.inputs
        if input.value.extent == Extent.COLUMNS and not input.is_gradient
    ]
    if len(inputs) < 2:
        return {}
    sources = {value: value for value in inputs}
    for value in kernel.body:
        operand_sources = {sources.get(operand) for operand in value.tensor_operands}
        is_elementwise = value.opcode not in REDUCTIONS | SLICING
        source = operand_sources.pop() if len(operand_sources) == 1 else None
        if is_elementwise and source:
            sources[value] = source
    return {
        value: source
        for value, source in sources.items()
        if _estimate_cost(value) >= MATERIALIZATION_THRESHOLD
    }


def _estimate_cost(value: Value) -> int:
    """Return the cost of the instruction `value`, in additions."""
    if value.opcode is Opcode.POW and value.operands[1].is_literal(2):
        return 1
    if value.opcode is Opcode.DIV:
        return 4
    return _CATEGORY_COSTS.get(value.opcode.category, 1)


def _is_computed_in_loop(value: Value) -> bool:
    is_in_memory = value.opcode is Opcode.LOAD or value.opcode in SLICING
    return value.extent == Extent.COLUMNS and not is_in_memory


def _list_sources(value: Value) -> list[Value]:
    return [strip_broadcast(operand) for operand in value.tensor_operands]


def _find_shared_values(
    users: Iterable[Value], results: Iterable[Value] = ()
) -> set[Value]:
    """Return the values that `users` and `results` refer to more than once."""
    use_counts = Counter(map(strip_broadcast, results))
    for user in users:
        if user.opcode is not Opcode.BROADCAST:
            # A small power is expanded into a product, which repeats the base.
            use_counts.update(_list_sources(user) * (1 + (user.opcode is Opcode.POW)))
    return {value for value, count in use_counts.items() if count > 1}


class _Scheduler:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.stage_indices: dict[Value, int] = {}
        for value in kernel.body:
            indices = [self.stage_indices[operand] for operand in value.tensor_operands]
            starts_stage = value.opcode in REDUCTIONS or value.opcode in SLICING
            self.stage_indices[value] = max(indices, default=0) + starts_stage
        # With slices, two results need not have the same width.
        self.shares_loops = kernel.layout is not Layout.SLICES
        self.memoizable_values = find_memoizable_values(kernel)
        #: The values that are in a buffer when the current loop starts.
        self.buffered_values = {v for v in kernel.body if not _is_computed_in_loop(v)}

    def schedule_stages(self) -> list[ReductionStage]:
        stages = [ReductionStage() for _ in range(max(self.stage_indices.values()) + 1)]

        def get_loop(key: _LoopKey) -> Loop:
            return stages[key[0]].loops.setdefault(key[1], Loop())

        materialized_values = self.select_materialized_values()
        hoisted_values = self.select_hoisted_values()
        for value in self.kernel.body:
            if value in materialized_values:
                get_loop(materialized_values[value]).materialized_values.append(value)
            elif value in hoisted_values:
                stages[self.stage_indices[value]].values.append(value)
            if value.opcode in REDUCTIONS:
                key = self.get_loop_key(value.operands[0], value)
                get_loop(key).reductions.append(value)
        for index, store in enumerate(self.kernel.outputs):
            if store.value.extent != Extent.ROW:
                get_loop(self.get_loop_key(store.value, index)).outputs.append(index)
        for stage in stages:
            for loop in stage.loops.values():
                self.schedule_loop_body(loop)
                self.buffered_values.update(loop.materialized_values)
        return stages

    def get_loop_key(self, value: Value, destination: Hashable) -> _LoopKey:
        """Return the loop that computes `value` for `destination`."""
        return self.stage_indices[value], None if self.shares_loops else destination

    def select_hoisted_values(self) -> set[Value]:
        """Return the values that get a variable outside the loops."""
        body = self.kernel.body
        values = _find_shared_values(body)
        for value in body:
            if value.extent == Extent.COLUMNS or value.opcode in REDUCTIONS:
                values.update(_list_sources(value))
            if value.opcode is Opcode.LOAD or value.opcode in REDUCTIONS | SLICING:
                values.add(value)
        values.update(
            strip_broadcast(store.value)
            for store in self.kernel.outputs
            if store.value.extent == Extent.UNIFORM
        )
        return {
            value
            for value in values
            if not _is_computed_in_loop(value) and value.opcode is not Opcode.CONSTANT
        }

    def select_materialized_values(self) -> dict[Value, _LoopKey]:
        """Map each value that needs a scratch buffer to the loop that writes it.

        These are the operands of slicing ops, and the values that cost at least
        `MATERIALIZATION_THRESHOLD` and that several loops use.
        """
        body = self.kernel.body
        sliced_values = {
            source
            for value in body
            if value.opcode in SLICING
            for source in _list_sources(value)
        }
        user_loops: dict[Value, set[_LoopKey]] = {value: set() for value in body}
        for index, store in enumerate(self.kernel.outputs):
            user_loops[store.value].add(self.get_loop_key(store.value, index))
        costs = self.estimate_total_costs(())
        candidates = {}
        for value in reversed(body):
            loops = user_loops[value]
            is_expensive = (
                costs[value] >= MATERIALIZATION_THRESHOLD
                and value.opcode.category is not Category.CONVERSION
            )
            if value.opcode in REDUCTIONS:
                loops = {self.get_loop_key(value.operands[0], value)}
            elif not _is_computed_in_loop(value):
                continue
            elif value in sliced_values or (is_expensive and len(loops) > 1):
                candidates[value] = (
                    min(loops) if self.shares_loops else self.get_loop_key(value, value)
                )
                loops = {candidates[value]}
            for operand in value.tensor_operands:
                user_loops[operand] |= loops
        # A candidate becomes cheap if its expensive operands are materialized.
        costs = self.estimate_total_costs(candidates)
        return {
            value: key
            for value, key in candidates.items()
            if value in sliced_values or costs[value] >= MATERIALIZATION_THRESHOLD
        }

    def estimate_total_costs(self, candidates: Collection[Value]) -> dict[Value, int]:
        """Return the cost of each value, if the expensive `candidates` are buffered."""
        costs = dict.fromkeys(self.kernel.body, 0)
        for value in filter(_is_computed_in_loop, self.kernel.body):
            costs[value] = _estimate_cost(value) + sum(
                costs[operand]
                for operand in set(value.tensor_operands)
                if operand not in candidates
                or costs[operand] < MATERIALIZATION_THRESHOLD
            )
        return costs

    def schedule_loop_body(self, loop: Loop) -> None:
        """Fill in `loop`. Work that only some outputs need gets their predicate."""
        kernel = self.kernel
        writes = [
            *(Write(kernel.outputs[index].value, index) for index in loop.outputs),
            *(Write(value.operands[0], value) for value in loop.reductions),
            *(Write(value, value) for value in loop.materialized_values),
        ]
        outputs = [self.get_dependent_outputs(write) for write in writes]
        loop.predicate = make_predicate(kernel, set().union(*outputs))
        groups: dict[Predicate, list[Write]] = {(): []}
        for write, indices in zip(writes, outputs, strict=True):
            predicate = make_predicate(kernel, indices)
            key = () if predicate == loop.predicate else predicate
            groups.setdefault(key, []).append(write)
        loop.blocks = [
            Block(predicate, self.list_loop_values([w.value for w in group]), group)
            for predicate, group in groups.items()
        ]
        results = [write.value for write in writes]
        values = self.list_loop_values(results)
        block_counts = Counter(value for block in loop.blocks for value in block.values)
        common = loop.blocks[0]
        common.values = [v for v in values if block_counts[v] > 1 or v in common.values]
        loop.shared_values = _find_shared_values(
            (value for value in values if value not in self.buffered_values), results
        )
        for value in self.list_loop_values([*loop.materialized_values, *results]):
            if value in self.buffered_values:
                loop.loaded_values.append(value)
            elif value in self.memoizable_values:
                loop.memoized_values[value] = self.memoizable_values[value]

    def get_dependent_outputs(self, write: Write) -> set[int]:
        if isinstance(write.destination, int):
            return {write.destination}
        return self.kernel.dependent_outputs[write.destination]

    def list_loop_values(self, results: Sequence[Value]) -> list[Value]:
        """Return the values that a loop loads or computes for `results`, in postorder."""
        order: dict[Value, None] = {}

        def visit(value: Value) -> None:
            if value.extent == Extent.COLUMNS and value not in order:
                if value not in self.buffered_values:
                    for operand in value.tensor_operands:
                        visit(operand)
                order[value] = None

        for result in results:
            visit(result)
        return list(order)
