"""Compares a step of `module(compiler="inductor")` with eager mode and `torch.compile`.

Each argument is MODEL:SIZE. With a cold cache, a model takes minutes to compile.
"""

import sys
from functools import partial
from statistics import geometric_mean

import torch

from benchmarks.support.models import make_model
from benchmarks.support.results import record_speedup
from benchmarks.support.timing import measure_interleaved
from gradsmith import build_backward

DEFAULT_CASES = "llama:small", "bert:small", "resnet:small", "llama:realistic"


def compare_model(name: str, size: str) -> tuple[float, float]:
    """Print one row, and return the speedups over eager and over `torch.compile`."""
    # Otherwise the sizes of an earlier case make `torch.compile` use dynamic shapes.
    torch.compiler.reset()
    model, inputs = make_model(name, size)
    graphs = build_backward(model, (), inputs, strict=True)

    def run_step(forward: torch.nn.Module) -> None:
        for parameter in parameters:
            parameter.grad = None
        forward(**inputs).loss.backward()

    parameters = list(model.parameters())
    forwards = (
        model,
        torch.compile(model),
        graphs.module(),
        graphs.module(compiler="inductor"),
    )
    step_seconds = measure_interleaved([partial(run_step, x) for x in forwards], 1.0)
    speedups = step_seconds[0] / step_seconds[3], step_seconds[1] / step_seconds[3]
    print(
        f"{name + ':' + size:18}{''.join(f'{1e3 * x:10.1f}' for x in step_seconds)}"
        f"{speedups[0]:11.2f}x{speedups[1]:13.2f}x"
    )
    return speedups


def main() -> None:
    print(
        f"{'ms':18}     eager   compile    module  inductor  over eager  over compile"
    )
    cases = [case.split(":") for case in sys.argv[1:] or DEFAULT_CASES]
    speedups = [(size, compare_model(name, size)) for name, size in cases]
    if small := [pair for size, pair in speedups if size == "small"]:
        over_eager, over_compile = map(geometric_mean, zip(*small, strict=True))
        print(
            f"small, geometric mean: {over_eager:.2f}x eager, {over_compile:.2f}x compile"
        )
        if not sys.argv[1:]:
            record_speedup(
                "A small step with Inductor", "`torch.compile`", over_compile
            )


if __name__ == "__main__":
    main()
