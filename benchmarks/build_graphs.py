"""Compares the build time of forward and backward graphs with torch.export + AOTAutograd."""

import contextlib
import gc
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from functorch.compile import aot_function, default_partition, nop
from torch._subclasses import FakeTensorMode
from torch.export import Dim

from benchmarks.support.models import MODELS, SIZES, Loss, make_model
from benchmarks.support.results import record_speedup
from gradsmith import build_backward
from gradsmith.graph.shapes.inference import clear_shape_cache

LARGE_MODEL_SCRIPT = """
import time, torch, transformers, gradsmith
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False))
ids, build = torch.zeros(1, 2048, dtype=torch.long), gradsmith.build_backward
start = time.perf_counter()
graphs = build(model, (), {"input_ids": ids, "labels": ids}, strict=True)
graphs.forward.code, graphs.backward.code
seconds = time.perf_counter() - start
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(f"Llama with {model.num_parameters() / 1e9:.1f} billion meta weights: "
      f"{seconds:.2f} s, {int(peak) / 1024:.0f} MB at peak for the whole process")
"""
FIRST_BUILD_SCRIPT = """
import time, torch
start = time.perf_counter()
import gradsmith
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
graphs = gradsmith.build_backward(model, (torch.randn(2, 4),))
graphs.forward.code, graphs.backward.code
print(f"import gradsmith and a first tiny build: {time.perf_counter() - start:.2f} s "
      "on top of import torch")
"""


class PartitioningFinished(Exception):
    """Stops AOTAutograd after partitioning, before it executes the graphs."""


def build_with_gradsmith(model: Any, inputs: Any, **options: Any) -> Any:
    clear_shape_cache()
    graphs = build_backward(model, (inputs,), strict=True, **options)
    # Ours compile their source on the first call, and the peer's do so at once.
    return [
        compile(module.code, "<graph>", "exec")
        for module in (graphs.forward, graphs.backward)
    ]


def build_with_aot_autograd(
    model: Any, inputs: Any, dynamic_shapes: Any = None
) -> torch.export.ExportedProgram:
    def partition_and_stop(*args: Any, **kwargs: Any) -> None:
        raise PartitioningFinished(
            [graph.code for graph in default_partition(*args, **kwargs)]
        )

    FakeTensorMode.cache_clear()
    exported = torch.export.export(model, (inputs,), dynamic_shapes=dynamic_shapes)
    module = exported.module(check_guards=False)
    state = dict(module.named_parameters()) | dict(module.named_buffers())

    def call_module(state: Any, inputs: Any) -> Any:
        return torch.func.functional_call(module, state, (inputs,))

    dynamic = dynamic_shapes is not None
    with contextlib.suppress(PartitioningFinished):
        aot_function(
            call_module, nop, partition_fn=partition_and_stop, dynamic=dynamic
        )(state, inputs)
    return exported


def measure_cpu_seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    """Return the minimum CPU time of `repeats` calls, including garbage collection."""
    min_seconds = float("inf")
    for _ in range(repeats):
        gc.collect(1)
        start = time.process_time()
        function()
        gc.collect(0)
        min_seconds = min(min_seconds, time.process_time() - start)
    return min_seconds


def make_loss_model(name: str, size: Any = "small") -> tuple[Any, Any]:
    model, inputs = make_model(name, size)
    return Loss(model), inputs


def compare_static_shapes() -> None:
    print("first build, empty cache   gradsmith  primitives   export+AOT   ratio")
    speedups = []
    for name in MODELS:
        arguments = make_loss_model(name)
        builds = [
            partial(build_with_gradsmith, *arguments),
            partial(build_with_gradsmith, *arguments, primitives=True),
            partial(build_with_aot_autograd, *arguments),
        ]
        # Interleaved, so that system noise affects both sides.
        timings = [list(map(measure_cpu_seconds, builds)) for _ in range(3)]
        gradsmith_seconds, primitives_seconds, baseline_seconds = map(
            min, zip(*timings, strict=True)
        )
        speedups.append(baseline_seconds / gradsmith_seconds)
        columns = "".join(
            f"{1e3 * duration:9.0f} ms"
            for duration in (gradsmith_seconds, primitives_seconds, baseline_seconds)
        )
        print(f"{name:24}{columns}{speedups[-1]:8.1f}x")
    print(f"geometric mean: {geometric_mean(speedups):.1f}x")
    record_speedup("Building graphs", "export + AOTAutograd", geometric_mean(speedups))


def compare_dynamic_shapes() -> None:
    for name in ("bert", "llama"):
        model, inputs = make_loss_model(name)
        shapes = ({key: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for key in inputs},)
        gradsmith_seconds = measure_cpu_seconds(
            partial(build_with_gradsmith, model, inputs, dynamic_shapes=shapes), 2
        )
        baseline_seconds = measure_cpu_seconds(
            partial(build_with_aot_autograd, model, inputs, shapes), 2
        )
        print(
            f"{name}, dynamic batch and length: {1e3 * gradsmith_seconds:.0f} ms, "
            f"export+AOT {1e3 * baseline_seconds:.0f} ms, {baseline_seconds / gradsmith_seconds:.1f}x"
        )


def compare_makers() -> None:
    arguments = make_loss_model("llama")
    build_with_gradsmith(
        *arguments, makers="cpp"
    )  # Compiles the C++ makers, unless cached.
    python_seconds, cpp_seconds = (
        measure_cpu_seconds(
            partial(build_with_gradsmith, *arguments, makers=backend), 3
        )
        for backend in ("python", "cpp")
    )
    print(
        f"llama, Python makers {1e3 * python_seconds:.0f} ms, C++ makers {1e3 * cpp_seconds:.0f} ms"
    )


def compare_depths() -> None:
    sizes = [replace(SIZES["small"], layers=layers) for layers in (8, 80)]
    builds = [
        partial(build_with_gradsmith, *make_loss_model("llama", size)) for size in sizes
    ]
    timings = []
    for _ in range(3):  # Interleaved, so that system noise affects both depths.
        gc.collect()  # Keeps a full collection of earlier garbage out of the timing.
        timings.append([measure_cpu_seconds(build) for build in builds])
    shallow_seconds, deep_seconds = map(min, zip(*timings, strict=True))
    print(f"Llama, 80 layers against 8: {deep_seconds / shallow_seconds:.1f}x the time")


def main() -> None:
    warm_up_arguments = make_loss_model(
        "vit", "tiny"
    )  # Excludes import time from both.
    build_with_gradsmith(*warm_up_arguments), build_with_aot_autograd(
        *warm_up_arguments
    )
    compare_static_shapes()
    compare_dynamic_shapes()
    compare_makers()
    compare_depths()
    for script in (LARGE_MODEL_SCRIPT, FIRST_BUILD_SCRIPT):
        sys.stdout.flush()
        subprocess.run([sys.executable, "-c", script], check=True)


if __name__ == "__main__":
    main()
