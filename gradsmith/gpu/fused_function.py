"""Calls the fused forward or backward of an op, and caches the launch that it makes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from gradsmith.gpu.counters import (
    KernelPreconditionError,
    check_precondition,
    kernel_counters,
)
from gradsmith.gpu.plan import Plan
from gradsmith.gpu.program import (
    LaunchRecord,
    PlanCache,
    get_executor_override,
    launch_log,
    make_cache_key,
)

#: What fused code raises if it reads the last size of a 0-d tensor, or the values of an
#: input that was not saved. The composite then raises if the arguments are invalid.
_ARGUMENT_ERRORS = (AttributeError, IndexError, RuntimeError, TypeError)


class Replay(NamedTuple):
    plan: Plan
    #: The index of each input of `plan` among the values of a call.
    input_indices: list[int]

    def run(self, values: Sequence[Any]) -> list[Any]:
        return self.plan.run([values[index] for index in self.input_indices])


class FusedFunction:
    """The cache of one fused forward or backward.

    Most such functions compute shapes and make one launch. The next call with the same
    shapes, strides, dtypes, alignments and attributes repeats only that launch.

    Args:
        is_replayable: Whether the function calls no ops other than views.
        unalias_results: Takes the results and the values of a call that is not replayed,
            and returns results that share no memory. If it is None, they may share it.
    """

    def __init__(
        self,
        is_replayable: bool,
        unalias_results: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]] | None,
    ) -> None:
        self.is_replayable, self.unalias_results = is_replayable, unalias_results
        self._replays = PlanCache[Replay]()

    def find_replay(self, key: Hashable) -> Replay | None:
        """Return the cached launch for the values whose `make_cache_key` is `key`."""
        return self._replays.get((key, None, None))

    def find_replay_of(self, values: Sequence[Any], extra_key: Any) -> Replay | None:
        """Return the launch that `try_call` cached for these arguments."""
        try:
            return self._replays.get((make_cache_key(values), extra_key, None))
        except KernelPreconditionError:
            return None

    def try_call(
        self,
        function: Callable[[Any], Sequence[Any]],
        argument: Any,
        values: Sequence[Any],
        extra_key: Any = None,
    ) -> Sequence[Any] | None:
        """Return `function(argument)`, or None if the composite must run instead.

        The result must depend only on `values` and on the hashable `extra_key`.
        """
        try:
            key = make_cache_key(values), extra_key, get_executor_override()
            if replay := self._replays.get(key):
                return replay.run(values)
            # The fused code may take the device of one tensor for that of another.
            devices = {value.device for value in values if isinstance(value, Tensor)}
            check_precondition(len(devices) <= 1)
            log: list[LaunchRecord] = []
            token = launch_log.set(log)
            try:
                results = function(argument)
            finally:
                launch_log.reset(token)
        except KernelPreconditionError:
            kernel_counters.declines += 1
            return None
        except _ARGUMENT_ERRORS:
            kernel_counters.errors += 1
            return None
        has_one_launch = self.is_replayable and len(log) == 1
        if has_one_launch and (replay := self._create_replay(log[0], values, results)):
            self._replays.insert(key, replay)
        return (
            self.unalias_results(results, values) if self.unalias_results else results
        )

    def _create_replay(
        self, record: LaunchRecord, values: Sequence[Any], results: Sequence[Any]
    ) -> Replay | None:
        """Return None unless the launch reads only `values` and writes all `results`."""
        input_indices = []
        for tensor in record.inputs:
            # The plan ignores an absent input, so any index is valid for it.
            is_present = isinstance(tensor, Tensor)
            indices = _find_same_address(tensor, values) if is_present else [0]
            if len(indices) != 1:  # In a later call, equal addresses may differ.
                return None
            # A view of one value may start at the address of another by coincidence.
            is_view = is_present and tensor is not values[indices[0]]
            if is_view and _count_same_storage(tensor, values) > 1:
                return None
            input_indices += indices
        plan = record.plan
        allocations, result_slots = list(plan.allocations), []
        for result in results:
            slot = None
            if result is not None:
                if not (indices := _find_same_address(result, record.results)):
                    return None
                slot, output = plan.result_slots[indices[0]], record.results[indices[0]]
                assert slot is not None and output is not None
                if result.numel() != output.numel() or not result.is_contiguous():
                    return None
                allocation = allocations[slot]._replace(shape=tuple(result.shape))
                if slot in result_slots and (
                    self.unalias_results or allocation != allocations[slot]
                ):
                    return None
                allocations[slot] = allocation
            result_slots.append(slot)
        plan = replace(plan, allocations=allocations, result_slots=result_slots)
        return Replay(plan, input_indices)


def _find_same_address(tensor: Any, candidates: Sequence[Any]) -> list[int]:
    """Return the indices of the `candidates` that start at the address of `tensor`."""
    return [
        index
        for index, candidate in enumerate(candidates)
        if isinstance(tensor, Tensor)
        and isinstance(candidate, Tensor)
        and candidate.data_ptr() == tensor.data_ptr()
    ]


def _count_same_storage(tensor: Tensor, candidates: Sequence[Any]) -> int:
    address = tensor.untyped_storage().data_ptr()
    return sum(
        isinstance(other, Tensor) and other.untyped_storage().data_ptr() == address
        for other in candidates
    )
