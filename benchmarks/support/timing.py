"""Interleaved timing of several implementations of one workload."""

import time
from collections.abc import Callable, Sequence
from statistics import median


def measure_interleaved(
    functions: Sequence[Callable[[], object]],
    budget_seconds: float = 0.15,
    rounds: int = 5,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Return the median seconds per call of each of `functions`.

    Each runs for about `budget_seconds` in total. The `rounds` are interleaved, so that
    system noise affects all functions equally.
    """

    def measure_mean_seconds(function: Callable[[], object], call_count: int) -> float:
        start = clock()
        for _ in range(call_count):
            function()
        return (clock() - start) / call_count

    for function in functions:
        measure_mean_seconds(function, 2)
    call_counts = [
        max(1, int(budget_seconds / rounds / measure_mean_seconds(function, 1)))
        for function in functions
    ]
    round_seconds = [
        list(map(measure_mean_seconds, functions, call_counts, strict=False))
        for _ in range(rounds)
    ]
    return [median(samples) for samples in zip(*round_seconds, strict=True)]
