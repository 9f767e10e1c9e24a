"""Compares fused forward plus backward with eager mode and `torch.compile`.

The eager peer is PyTorch's own op if it has one, and otherwise the formula. The large cases
run a second time with an allocator that caches freed memory, as ours does for its outputs.

Every case needs one Inductor compilation, so by default each op runs once per shape, cycling
through the dtypes and thread counts. `--grid` runs all combinations.
"""

import argparse
import ctypes
import itertools
from collections import defaultdict
from statistics import geometric_mean

import torch

from benchmarks.support.formulas import (
    BUILT_IN,
    TUNED_ON,
    UNSEEN,
    make_benchmark_package,
    make_inputs,
)
from benchmarks.support.results import record_speedup
from benchmarks.support.timing import measure_interleaved

SMALL_SHAPES, LARGE_SHAPES = [(4, 64), (131, 250)], [(1000, 1030), (2048, 4099)]
FORMULA_GROUPS = {"built in": BUILT_IN, "tuned on": TUNED_ON, "unseen": UNSEEN}
FORMULAS = BUILT_IN | TUNED_ON | UNSEEN
DTYPES_AND_THREAD_COUNTS = [
    (torch.float32, 1),
    (torch.bfloat16, 2),
    (torch.float32, 2),
    (torch.bfloat16, 1),
]


def compute_outputs(op, inputs):
    result = op(*inputs)
    return result if isinstance(result, tuple) else (result,)


def make_training_step(op, inputs):
    cotangents = [torch.randn_like(output) for output in compute_outputs(op, inputs)]
    differentiable_inputs = [tensor for tensor in inputs if tensor.requires_grad]
    return lambda: torch.autograd.grad(
        compute_outputs(op, inputs), differentiable_inputs, cotangents
    )


def collect_saved_tensors(op, inputs):
    """Return the tensors that `op` saves for backward, keyed by storage address."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        op(*inputs)
    return saved


def count_storage_bytes(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def compute_minimum_traffic(op, inputs):
    """Return the bytes that one forward and one backward pass must read and write."""
    gradients = [tensor for tensor in inputs if tensor.requires_grad]
    saved = collect_saved_tensors(op, inputs).values()
    return count_storage_bytes(
        [*inputs, *compute_outputs(op, inputs) * 2, *saved, *gradients]
    )


def measure_bandwidth():
    """Return the bytes per second read and written by a copy that exceeds the CPU caches."""
    source, target = torch.ones(2**26), torch.ones(2**26)
    return 2 * source.nbytes / measure_interleaved([lambda: target.copy_(source)])[0]


def measure_case(name, fused_op, formula, shape, dtype, peak_bandwidth):
    """Print one row, and return the speedups over eager and `torch.compile`."""
    inputs = make_inputs(formula.inputs, *shape, dtype)
    torch.compiler.reset()
    ops = [
        fused_op,
        formula.native or formula.plain,
        torch.compile(formula.plain, dynamic=False),
    ]
    steps = [make_training_step(op, inputs) for op in ops]
    fused_seconds, *baseline_seconds = measure_interleaved(
        steps, 0.2, rounds=21 if shape in SMALL_SHAPES else 7
    )
    speedups = [seconds / fused_seconds for seconds in baseline_seconds]
    bandwidth_column = (
        f"{compute_minimum_traffic(fused_op, inputs) / fused_seconds / peak_bandwidth:.0%}"
        if shape in LARGE_SHAPES
        else ""
    )
    print(
        f"{name:22}{shape[0]:5}x{shape[1]:<5}{str(dtype)[6:]:>9}{torch.get_num_threads():4}"
        f"{fused_seconds * 1e6:10.0f}{speedups[0]:7.2f}{speedups[1]:8.2f}{bandwidth_column:>10}",
        flush=True,
    )
    return speedups


def report_saved_bytes(ops):
    print(f"\n{'saved bytes, of eager':22}{'all':>7}{'besides the inputs':>20}")
    byte_ratios = []
    for name, (fused_op, formula) in ops.items():
        inputs = make_inputs(formula.inputs, *LARGE_SHAPES[0], torch.float32)
        input_addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        saved = [collect_saved_tensors(op, inputs) for op in (fused_op, formula.plain)]
        byte_ratios.append(
            count_storage_bytes(saved[0].values())
            / count_storage_bytes(saved[1].values())
        )
        non_input_bytes = [
            count_storage_bytes(
                tensor
                for address, tensor in tensors.items()
                if address not in input_addresses
            )
            for tensors in saved
        ]
        print(
            f"{name:22}{byte_ratios[-1]:7.2f}{non_input_bytes[0] / 1e6:10.2f} of {non_input_bytes[1] / 1e6:5.2f} MB"
        )
    print(f"geometric mean of all: {geometric_mean(byte_ratios):.2f}")


def enable_caching_allocator() -> None:
    """Make glibc's `malloc` keep freed memory, instead of returning it to the system."""
    trim_threshold_option, mmap_max_option = -1, -4
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(trim_threshold_option, 2**31 - 1)
    libc.mallopt(mmap_max_option, 0)


def measure_cases(ops, shapes, runs_grid, peak_bandwidths):
    """Print a table, and return the mean speedups over eager and `torch.compile`."""
    print(f"{'times faster than':42} thr        us  eager compile bandwidth")
    speedups = defaultdict(list)
    for name, shape in itertools.product(ops, shapes):
        index = list(FORMULAS).index(name) + (SMALL_SHAPES + LARGE_SHAPES).index(shape)
        for dtype, thread_count in (
            DTYPES_AND_THREAD_COUNTS
            if runs_grid
            else [DTYPES_AND_THREAD_COUNTS[index % 4]]
        ):
            torch.set_num_threads(thread_count)
            case_speedups = measure_case(
                name, *ops[name], shape, dtype, peak_bandwidths[thread_count]
            )
            size_class = "small" if shape in SMALL_SHAPES else "large"
            group_name = next(
                label for label, group in FORMULA_GROUPS.items() if name in group
            )
            for label in ("all", size_class, group_name):
                speedups[label].append(case_speedups)
    for label, group in sorted(speedups.items()):
        eager, compiled = zip(*group, strict=True)
        print(
            f"{label}: {geometric_mean(eager):.2f}x eager (worst {min(eager):.2f}), "
            f"{geometric_mean(compiled):.2f}x torch.compile (worst {min(compiled):.2f})"
        )
    return list(map(geometric_mean, zip(*speedups["all"], strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", action="store_true")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    package = make_benchmark_package("cpp")
    ops = {
        name: (getattr(package, name), FORMULAS[name])
        for name in options.names or FORMULAS
    }
    peak_bandwidths = {}
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        peak_bandwidths[thread_count] = measure_bandwidth()
        print(
            f"memory bandwidth with {thread_count} threads: {peak_bandwidths[thread_count] / 1e9:.1f} GB/s"
        )

    def compare_on_shapes(job, shapes):
        print(f"\n{job}")
        speedups = measure_cases(ops, shapes, options.grid, peak_bandwidths)
        if not options.names:
            record_speedup(job, "eager", speedups[0])
            record_speedup(job, "`torch.compile`", speedups[1])

    compare_on_shapes("Fused ops", SMALL_SHAPES + LARGE_SHAPES)
    enable_caching_allocator()
    compare_on_shapes("Large fused ops under a caching allocator", LARGE_SHAPES)
    report_saved_bytes(ops)


if __name__ == "__main__":
    main()
