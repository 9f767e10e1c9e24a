"""Compares the `torch.compile` backend with aot_eager on compilation plus the first step."""

import gc
import time
from statistics import geometric_mean
from typing import Any

import torch

from benchmarks.support.models import MODELS, Loss, make_model
from benchmarks.support.results import record_speedup
from gradsmith.graph.backend import backend
from gradsmith.graph.shapes.inference import clear_shape_cache


def measure_first_step(name: str, size: str, compiler: Any) -> float:
    """Return the CPU seconds of `compiler` and of the first forward and backward pass.

    The time that Dynamo takes to trace the model is excluded.
    """
    model, inputs = make_model(name, size)
    compile_durations, call_start_times = [], []

    def compile_with_timer(graph: Any, example_inputs: Any) -> Any:
        start = time.process_time()
        compiled = compiler(graph, example_inputs)
        compile_durations.append(time.process_time() - start)

        def run_compiled(*args: Any) -> Any:
            call_start_times.append(time.process_time())
            return compiled(*args)

        return run_compiled

    torch.compiler.reset()
    clear_shape_cache()
    gc.collect()
    torch.compile(Loss(model), backend=compile_with_timer, fullgraph=True)(
        inputs
    ).backward()
    return sum(compile_durations) + time.process_time() - call_start_times[0]


def main() -> None:
    compilers = backend, torch._dynamo.lookup_backend("aot_eager")
    for compiler in compilers:  # Warm up, to exclude import time.
        measure_first_step("vit", "tiny", compiler)
    print("model           gradsmith   aot_eager   ratio")
    speedups = []
    for name in MODELS:
        gradsmith_seconds, baseline_seconds = (
            measure_first_step(name, "small", compiler) for compiler in compilers
        )
        speedups.append(baseline_seconds / gradsmith_seconds)
        print(
            f"{name:13}{1e3 * gradsmith_seconds:9.0f} ms{1e3 * baseline_seconds:9.0f} ms{speedups[-1]:7.1f}x"
        )
    print(f"geometric mean: {geometric_mean(speedups):.1f}x")
    record_speedup(
        "The `torch.compile` backend", "`aot_eager`", geometric_mean(speedups)
    )


if __name__ == "__main__":
    main()
