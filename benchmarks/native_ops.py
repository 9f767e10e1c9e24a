"""Compares built-in ops with PyTorch's own, forward plus backward, from tiny to wide rows.

Nothing is compiled with Inductor, so every combination of dtype and thread count runs.
"""

import argparse
import itertools
import time

import torch

from benchmarks.fused_kernels import make_training_step
from benchmarks.support.formulas import BUILT_IN, make_benchmark_package, make_inputs
from benchmarks.support.timing import measure_interleaved

SHAPES = [
    *[(1, 8), (4, 64), (32, 10), (131, 250), (4, 4096)],
    *[(4096, 10), (65536, 16), (16384, 33), (8192, 128)],
    *[(1000, 1030), (2048, 4099), (64, 131072), (2, 4194304)],
]
DTYPES = (torch.float32, torch.bfloat16)


def measure_speedup(fused_op, formula, shape, dtype, clock):
    """Return the seconds of one step of `fused_op`, and its speedup over PyTorch's op."""
    inputs = make_inputs(formula.inputs, *shape, dtype)
    steps = [make_training_step(op, inputs) for op in (fused_op, formula.native)]
    rounds = 21 if shape[0] * shape[1] < 10**5 else 5
    fused_seconds, native_seconds = measure_interleaved(steps, 0.06, rounds, clock)
    return fused_seconds, native_seconds / fused_seconds


def compare_op(name, fused_op, thread_counts, shapes, clock):
    """Print a row for each shape, and then the range of the speedups."""
    configurations = list(itertools.product(DTYPES, thread_counts))
    titles = (f"{str(dtype)[6:]}, {count} thr" for dtype, count in configurations)
    print(f"\n{name:16}" + "".join(f"{title:>20}" for title in titles))
    speedups = []
    for shape in shapes:
        cells = []
        for dtype, thread_count in configurations:
            torch.set_num_threads(thread_count)
            seconds, speedup = measure_speedup(
                fused_op, BUILT_IN[name], shape, dtype, clock
            )
            speedups.append(speedup)
            cells.append(f"{seconds * 1e6:11.0f} us{speedup:5.2f}x")
        print(f"{shape[0]:7}x{shape[1]:<8}" + "".join(cells), flush=True)
    print(f"{name}: {min(speedups):.2f}x to {max(speedups):.2f}x PyTorch's own")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cpu-time", action="store_true", help="use one thread, and time its CPU use"
    )
    parser.add_argument("names", nargs="*", default=["layer_norm", "cross_entropy"])
    options = parser.parse_args()
    package = make_benchmark_package("cpp")
    thread_counts = (1,) if options.cpu_time else (1, 2)
    clock = time.process_time if options.cpu_time else time.perf_counter
    for name in options.names:
        compare_op(name, getattr(package, name), thread_counts, SHAPES, clock)


if __name__ == "__main__":
    main()
