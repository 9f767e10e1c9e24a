"""Compares the peak memory of a step in `module()` with eager mode and with its prediction.

A peak is the most bytes that PyTorch's CPU allocator holds above the parameters and their
gradients, so it does not depend on the machine's load.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.support.models import SIZES, Size, make_model
from benchmarks.support.timing import measure_interleaved
from gradsmith import build_backward
from gradsmith.errors import MemoryBudgetError

MODEL_NAMES = "llama", "bert", "resnet"
#: Mostly activations, and mostly weights.
ACTIVATION_SIZE = Size(
    width=256, layers=6, heads=4, batch=4, length=128, vocabulary=2000, image=112
)
WEIGHT_SIZE = replace(SIZES["realistic"], batch=1, length=16, vocabulary=2000, image=32)
MIB = 1 << 20


def measure_peak_bytes(run_step: Callable[[], object]) -> int:
    """Return the peak of the bytes that `run_step` allocates, once its gradients exist."""
    run_step()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run_step()
    events = [x for x in profile.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))


def make_step(
    forward: Callable[..., Any], inputs: dict[str, Any]
) -> Callable[[], None]:
    return lambda: forward(**inputs).loss.backward()


def enable_checkpointing(model: Any) -> None:
    """Checkpoint each layer of a transformer or a ResNet."""
    if model.supports_gradient_checkpointing:
        model.activation_checkpointing_enable()
        return
    for stage in model.resnet.encoder.stages:
        for layer in stage.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def compare_peaks(
    name: str, case: str, model: nn.Module, inputs: dict[str, Any]
) -> None:
    graphs = build_backward(model, (), inputs, strict=True)
    eager_bytes = measure_peak_bytes(make_step(model, inputs))
    module_bytes = measure_peak_bytes(make_step(graphs.module(), inputs))
    predicted_bytes = graphs.memory_report().peak_bytes
    print(
        f"{name:8}{case:15}{eager_bytes / MIB:8.1f}{module_bytes / MIB:9.1f}"
        f"{module_bytes / eager_bytes:7.2f}{predicted_bytes / MIB:11.1f}"
        f"{predicted_bytes / module_bytes - 1:+8.1%}"
    )


def compare_budgets(name: str) -> None:
    """Print a row for the peak of checkpointing every layer, and one for half of it."""
    reference, inputs = make_model(name, ACTIVATION_SIZE)
    enable_checkpointing(reference)
    checkpointed_step = make_step(reference, inputs)
    checkpointed_bytes = measure_peak_bytes(checkpointed_step)
    model, _ = make_model(name, ACTIVATION_SIZE)
    for budget in (checkpointed_bytes, checkpointed_bytes // 2):
        note = ""
        try:
            graphs = build_backward(model, (), inputs, memory_budget=budget)
        except MemoryBudgetError as error:
            note = f"  refused; at the least budget, {error.minimum_bytes / MIB:.1f}"
            graphs = build_backward(
                model, (), inputs, memory_budget=error.minimum_bytes
            )
        step = make_step(graphs.module(), inputs)
        peak_bytes = measure_peak_bytes(step)
        eager_seconds, module_seconds = measure_interleaved(
            [checkpointed_step, step], rounds=3
        )
        print(
            f"{name:8}{budget / MIB:8.1f}{peak_bytes / MIB:8.1f}"
            f"{eager_seconds / module_seconds:7.2f}x{note}"
        )


def print_peaks() -> None:
    print(f"{'MiB':23}   eager   module  ratio  predicted   error")
    for name in MODEL_NAMES:
        model, inputs = make_model(name, ACTIVATION_SIZE)
        compare_peaks(name, "plain", model, inputs)
        enable_checkpointing(model)
        compare_peaks(name, "checkpointing", model, inputs)
        compare_peaks(name, "mostly weights", *make_model(name, WEIGHT_SIZE))


def main() -> None:
    print_peaks()
    print("MiB       budget    peak   speed over checkpointing")
    for name in MODEL_NAMES:
        compare_budgets(name)


if __name__ == "__main__":
    main()
