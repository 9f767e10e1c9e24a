"""Compares a forward and backward pass through `graphs.module()` with eager mode."""

import time
from collections.abc import Callable
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import nn

from benchmarks.support.models import MODELS, make_model
from benchmarks.support.results import record_speedup
from gradsmith import build_backward

SECONDS_PER_MODEL = {"small": 2.0, "realistic": 8.0}


def measure_step(
    forward: Callable[..., Any], model: nn.Module, inputs: dict[str, Any]
) -> float:
    model.zero_grad()
    start = time.perf_counter()
    forward(**inputs).loss.backward()
    return time.perf_counter() - start


def measure_saved_bytes(
    forward: Callable[..., Any], model: nn.Module, inputs: dict[str, Any]
) -> int:
    """Return the storage bytes saved for backward, excluding parameters and buffers."""
    storages = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward(**inputs)
    for tensor in model.state_dict().values():
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def compare_model(name: str, size: str) -> tuple[float, float]:
    """Print one row, and return the speedup and the ratio of saved bytes to eager's."""
    model, inputs = make_model(name, size)
    module = build_backward(model, (), inputs, strict=True).module()
    implementations = model, module
    eager_bytes, module_bytes = (
        measure_saved_bytes(forward, model, inputs) for forward in implementations
    )
    warm_up_seconds = [
        measure_step(forward, model, inputs) for forward in implementations
    ]
    round_count = max(3, int(SECONDS_PER_MODEL[size] / (2 * warm_up_seconds[0])))
    # Interleave the two, so that system noise affects both equally.
    timings = [
        [measure_step(forward, model, inputs) for forward in implementations]
        for _ in range(round_count)
    ]
    eager_seconds, module_seconds = map(median, zip(*timings, strict=True))
    speedup = median(eager_time / module_time for eager_time, module_time in timings)
    print(
        f"{name:14}{1e3 * eager_seconds:9.1f}{1e3 * module_seconds:11.1f}{speedup:7.2f}x"
        f"{eager_bytes / 1e6:10.2f}{module_bytes / 1e6:11.2f}{module_bytes / eager_bytes:7.2f}"
    )
    return speedup, module_bytes / eager_bytes


def main() -> None:
    for size in SECONDS_PER_MODEL:
        print(f"{size:14} eager ms  module ms   speed  eager MB  module MB  bytes")
        speedups, byte_ratios = zip(
            *[compare_model(name, size) for name in MODELS], strict=True
        )
        print(
            f"geometric mean: {geometric_mean(speedups):.2f}x the speed (worst "
            f"{min(speedups):.2f}x), {geometric_mean(byte_ratios):.2f} of the saved bytes"
        )
        job = f"A {size} step through `module()`"
        record_speedup(job, "eager", geometric_mean(speedups))


if __name__ == "__main__":
    main()
