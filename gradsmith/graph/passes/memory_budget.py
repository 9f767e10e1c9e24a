"""Selects the values to recompute so that a training step fits `memory_budget`.

The forward is split into blocks at narrow points, and no recomputation crosses a block
boundary. While the backward of a block runs, memory then holds the saved values of the
earlier blocks and that block's working set. This makes the peak linear in the choice of
saved values, so an integer program can minimize the recomputation.
"""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from gradsmith.errors import MemoryBudgetError
from gradsmith.graph.ir.node import Node, Value
from gradsmith.graph.ir.traversal import get_storage_owner
from gradsmith.graph.passes.cost_model import count_storage_bytes, estimate_cost
from gradsmith.graph.passes.memory_model import Simulation
from gradsmith.graph.passes.rematerialization import (
    Selection,
    get_rematerialization_inputs,
)

#: Each candidate block size is this fraction of the previous one.
_BLOCK_SIZE_RATIO = 0.7
#: The number of block sizes for which the integer program is solved.
_SOLVED_LAYOUT_COUNT = 3
#: A plan must leave this much of the budget for workspaces that the prediction omits.
_MARGIN_FRACTION, _MARGIN_BYTES = 1 / 64, 16 << 10
_MAX_REFINEMENTS = 8
_SOLVER_OPTIONS = {"mip_rel_gap": 0.02, "node_limit": 50, "time_limit": 30}


class _Candidate(NamedTuple):
    selection: Selection
    simulation: Simulation
    #: The index of the first forward node of each block; empty for other candidates.
    block_starts: Sequence[int] = ()


class BudgetPlanner:
    def __init__(
        self,
        forward_nodes: Sequence[Node],
        residuals: Iterable[Value],
        is_recomputable: Callable[[Value], bool],
        get_forward_node: Callable[[Node], Node | None],
        simulate: Callable[[Selection], Simulation],
    ) -> None:
        """`residuals` are the forward values that the backward reads.

        `get_forward_node` maps a backward node to the node that it differentiates.
        """
        self._nodes, self._simulate = forward_nodes, simulate
        self._get_forward_node = get_forward_node
        self._indices = {node: index for index, node in enumerate(forward_nodes)}
        self._residuals = set(_get_allocated_owners(residuals))
        #: For each storage that may be needed: the storages to recompute it from, if any.
        self._operands: dict[Value, list[Value] | None] = {}
        #: The index of the last forward node that needs each storage to be recomputed.
        self._last_uses: dict[Value, int] = {}
        for index, node in reversed(list(enumerate(forward_nodes))):
            for value in node.outputs:
                if value in self._residuals or value in self._last_uses:
                    self._operands[value] = None
                    if is_recomputable(value):
                        inputs = get_rematerialization_inputs(value)
                        operands = self._operands[value] = _get_allocated_owners(inputs)
                        for operand in operands:
                            self._last_uses.setdefault(operand, index)
        self._sizes = {value: count_storage_bytes(value) for value in self._operands}

    def select_values(
        self, total_budget: int, defaults: Sequence[Selection]
    ) -> Selection:
        """Return the cheapest selection found whose peak fits `total_budget` bytes.

        `defaults` are other candidates. The first is returned whenever it fits.
        """
        budget = (total_budget - _MARGIN_BYTES) / (1 + _MARGIN_FRACTION)
        candidates = [_Candidate(x, self._simulate(x)) for x in defaults]
        if candidates[0].simulation.peak_bytes <= budget:
            return defaults[0]
        block_candidates = sorted(
            map(self._recompute_blocks, self._list_block_layouts()),
            key=lambda candidate: candidate.simulation.peak_bytes,
        )
        candidates += block_candidates
        minimum_bytes = min(x.simulation.peak_bytes for x in candidates)
        if minimum_bytes > budget:
            minimum_budget = (
                math.ceil(minimum_bytes * (1 + _MARGIN_FRACTION)) + _MARGIN_BYTES
            )
            raise MemoryBudgetError(total_budget, minimum_budget)
        for candidate in block_candidates[:_SOLVED_LAYOUT_COUNT]:
            if candidate.simulation.peak_bytes <= budget:
                candidates.append(self._minimize_cost(candidate, budget))
        return min(
            (x for x in candidates if x.simulation.peak_bytes <= budget),
            key=lambda candidate: candidate.simulation.cost,
        ).selection

    def _get_index(self, value: Value) -> int:
        assert value.node is not None
        return self._indices[value.node]

    def _list_block_layouts(self) -> list[tuple[int, ...]]:
        """Return the block starts for a geometric series of block sizes."""
        node_count = len(self._nodes)
        residual_bytes, width_changes = [0] * (node_count + 1), [0] * (node_count + 2)
        for value, size in self._sizes.items():
            index = self._get_index(value)
            if value in self._residuals:
                residual_bytes[index + 1] += size
            width_changes[index + 1] += size
            width_changes[self._last_uses.get(value, index) + 1] -= size
        offsets, widths = list(accumulate(residual_bytes)), list(
            accumulate(width_changes)
        )
        layouts, block_bytes = [], float(offsets[-1])
        while block_bytes >= max(*residual_bytes, 1) * _BLOCK_SIZE_RATIO:
            layouts.append(_split_into_blocks(offsets, widths, block_bytes))
            block_bytes *= _BLOCK_SIZE_RATIO
        return list(dict.fromkeys(layouts))

    def _find_block_local_values(self, starts: Sequence[int]) -> list[Value]:
        """Return the recomputable storages that no later block needs, last first."""
        return [
            value
            for value, operands in self._operands.items()
            if operands is not None
            and bisect_right(starts, index := self._get_index(value))
            == bisect_right(starts, self._last_uses.get(value, index))
        ]

    def _find_required_values(self, recomputed_values: Collection[Value]) -> set[Value]:
        """Return the storages that the backward saves or recomputes."""
        required_values = set(self._residuals)
        for value, operands in self._operands.items():
            if value in required_values and value in recomputed_values:
                required_values.update(operands or ())
        return required_values

    def _make_candidate(
        self, recomputed_values: set[Value], starts: Sequence[int]
    ) -> _Candidate:
        values = recomputed_values & self._find_required_values(recomputed_values)
        selection: Selection = dict.fromkeys(values, ())
        return _Candidate(selection, self._simulate(selection), starts)

    def _recompute_blocks(self, starts: Sequence[int]) -> _Candidate:
        """Return the candidate that saves only the values that cross block boundaries."""
        return self._make_candidate(set(self._find_block_local_values(starts)), starts)

    def _minimize_cost(self, initial: _Candidate, budget: float) -> _Candidate:
        """Return a cheaper candidate with the blocks of `initial`, or else `initial`.

        Working sets depend on the solution, so they are updated until it fits.
        """
        starts = initial.block_starts
        working_bytes = self._measure_working_sets(initial)
        for _ in range(_MAX_REFINEMENTS):
            limits = [budget - byte_count for byte_count in working_bytes]
            if (values := self._solve_program(starts, limits, budget)) is None:
                break
            candidate = self._make_candidate(values, starts)
            if candidate.simulation.peak_bytes <= budget:
                return candidate
            pairs = zip(
                working_bytes, self._measure_working_sets(candidate), strict=True
            )
            working_bytes = [max(pair) for pair in pairs]
        return initial

    def _measure_working_sets(self, candidate: _Candidate) -> list[int]:
        """Return each block's peak, less the bytes that the earlier blocks save."""
        selection, simulation, starts = candidate
        saved_bytes = [0] * (len(starts) + 1)
        for value in self._find_required_values(selection) - selection.keys():
            saved_bytes[bisect_right(starts, self._get_index(value))] += self._sizes[
                value
            ]
        peaks, block_index = [0] * len(starts), 0
        for node, byte_count in simulation.live_bytes:
            source = node if node in self._indices else self._get_forward_node(node)
            if source in self._indices:
                block_index = bisect_right(starts, self._indices[source]) - 1
            peaks[block_index] = max(peaks[block_index], byte_count)
        earlier_bytes = accumulate(saved_bytes)
        return [peak - next(earlier_bytes) for peak in peaks]

    def _solve_program(
        self, starts: Sequence[int], limits: Sequence[float], budget: float
    ) -> set[Value] | None:
        """Return the cheapest values to recompute, or None if no solution is found.

        The blocks before block `i` may save at most `limits[i]` bytes together.
        """
        from scipy import optimize, sparse

        # The binary variables come first, then the bytes saved up to each block's end.
        saves = {value: index for index, value in enumerate(self._operands)}
        recomputes = {
            value: index
            for index, value in enumerate(
                self._find_block_local_values(starts), len(saves)
            )
        }
        binary_count = len(saves) + len(recomputes)
        rows: list[tuple[dict[int, float], int]] = []  # coefficients and lower bound

        def get_availability_terms(value: Value) -> dict[int, float]:
            return {table[value]: 1 for table in (saves, recomputes) if value in table}

        rows += [(get_availability_terms(x), 1) for x in saves if x in self._residuals]
        for value, variable in recomputes.items():
            for operand in self._operands[value] or ():
                rows.append((get_availability_terms(operand) | {variable: -1}, 0))
        block_terms: dict[int, dict[int, float]] = defaultdict(dict)
        for value, variable in saves.items():
            block_index = bisect_right(starts, self._get_index(value)) - 1
            block_terms[block_index][variable] = -self._sizes[value] / budget
        for block_index in range(len(starts)):
            total = binary_count + block_index
            previous = {total - 1: -1} if block_index else {}
            rows.append((block_terms[block_index] | previous | {total: 1}, 0))
        matrix = sparse.dok_array((len(rows), binary_count + len(starts)))
        for row_index, (terms, _) in enumerate(rows):
            for variable, coefficient in terms.items():
                matrix[row_index, variable] = coefficient
        costs = [estimate_cost(self._nodes[self._get_index(x)]) for x in recomputes]
        cost_unit = max(costs, default=1) / 1000
        # The last block's own saved values are part of its working set.
        total_limits = [max(limit, 0) / budget for limit in (*limits[1:], budget)]
        result = optimize.milp(
            [0] * len(saves) + [cost / cost_unit for cost in costs] + [0] * len(starts),
            integrality=[1] * binary_count + [0] * len(starts),
            bounds=optimize.Bounds(0, [1] * binary_count + total_limits),
            constraints=optimize.LinearConstraint(matrix, [bound for _, bound in rows]),
            options=dict(_SOLVER_OPTIONS),
        )
        if result.x is None:
            return None
        return {x for x, variable in recomputes.items() if result.x[variable] > 0.5}


def _get_allocated_owners(values: Iterable[Value]) -> list[Value]:
    """Return the distinct storages of `values` that forward nodes allocate."""
    owners = dict.fromkeys(map(get_storage_owner, values))
    return [owner for owner in owners if owner.node is not None and owner.layout]


def _split_into_blocks(
    offsets: Sequence[int], widths: Sequence[int], block_bytes: float
) -> tuple[int, ...]:
    """Return the block starts with the least total width and at most `block_bytes` each.

    `offsets[i]` is the residual bytes of the nodes before node `i`, and `widths[i]` the
    bytes that a block starting at node `i` needs from earlier blocks.
    """
    total_widths, previous_starts = [0], [0]
    window = deque([0])  # the possible starts of a block, by increasing total width
    for end in range(1, len(offsets)):
        while len(window) > 1 and offsets[end] - offsets[window[0]] > block_bytes:
            window.popleft()
        previous_starts.append(window[0])
        total_widths.append(total_widths[window[0]] + widths[end] + 1)
        while window and total_widths[window[-1]] >= total_widths[end]:
            window.pop()
        window.append(end)
    starts = [previous_starts[-1]]
    while starts[-1]:
        starts.append(previous_starts[starts[-1]])
    return tuple(reversed(starts))
