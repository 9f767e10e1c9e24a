"""Compares forward plus backward of fused loops with the best forms in plain PyTorch."""

import tempfile
from pathlib import Path
from statistics import geometric_mean

import torch
import torch.nn.functional as F

from benchmarks.fused_kernels import make_training_step
from benchmarks.support.packages import make_package
from benchmarks.support.results import record_speedup
from benchmarks.support.timing import measure_interleaved
from gradsmith.codegen.spec.source_files import LIBRARY_DIRECTORY

LENGTHS = (64, 256, 1024, 4096)
BATCH_SIZE, WIDTH, STATE_SIZE = 4, 256, 16
MIN_GRU_SPEC = """
- op: min_gru
  args: (Tensor x, Tensor gate)
  composite: |
    state = torch.zeros_like(x[:, 0])
    states = []
    for t in range(x.shape[1]):
        z = torch.sigmoid(gate[:, t])
        state = (1 - z) * state + z * x[:, t]
        states.append(state)
    return torch.stack(states, dim=1)
"""


def run_min_gru_loop(x, gate):
    state, states = torch.zeros_like(x[:, 0]), []
    for step_x, step_gate in zip(x.unbind(1), gate.unbind(1), strict=True):
        z = torch.sigmoid(step_gate)
        state = (1 - z) * state + z * step_x
        states.append(state)
    return torch.stack(states, dim=1)


def run_min_gru_hoisted(x, gate):
    """The loop with one op in each step: the gates are computed before it."""
    z = torch.sigmoid(gate)
    state, states = torch.zeros_like(x[:, 0]), []
    for decay, update in zip((1 - z).unbind(1), (z * x).unbind(1), strict=True):
        state = torch.addcmul(update, decay, state)
        states.append(state)
    return torch.stack(states, dim=1)


def run_min_gru_parallel(x, gate):
    """The form of the minGRU paper, which needs a positive `x`."""
    log_decay = F.logsigmoid(-gate).cumsum(1)
    log_update = F.logsigmoid(gate) + x.log()
    return torch.exp(log_decay + torch.logcumsumexp(log_update - log_decay, 1))


def run_selective_scan_loop(u, delta, A, B, C):
    state, outputs = u.new_zeros(*u.shape[:2], A.shape[1]), []
    sequences = (delta[:, :, None], (delta * u)[:, :, None], B[:, None], C[:, None])
    for step_size, step_u, step_b, step_c in zip(
        *(sequence.unbind(-1) for sequence in sequences), strict=True
    ):
        state = torch.exp(step_size * A) * state + step_u * step_b
        outputs.append((state * step_c).sum(-1))
    return torch.stack(outputs, dim=2)


def measure_speedups(length, functions, inputs):
    """Print one row, and return the speedup of the first function over each other."""
    inputs = [tensor.requires_grad_() for tensor in inputs]
    steps = [make_training_step(function, inputs) for function in functions]
    fused_seconds, *baseline_seconds = measure_interleaved(steps, 0.3, rounds=3)
    speedups = [seconds / fused_seconds for seconds in baseline_seconds]
    columns = "".join(f"{speedup:10.1f}" for speedup in speedups)
    print(f"{length:8}{fused_seconds * 1e3:10.2f}{columns}", flush=True)
    return speedups


def report_min_gru(op):
    print(f"min_gru, ({BATCH_SIZE}, length, {WIDTH}); times faster than")
    print(f"{'length':>8}{'ms':>10}{'loop':>10}{'hoisted':>10}{'parallel':>10}")
    functions = [op, run_min_gru_loop, run_min_gru_hoisted, run_min_gru_parallel]
    best_loop_speedups = []
    for length in LENGTHS:
        shape = (BATCH_SIZE, length, WIDTH)
        inputs = [torch.rand(shape) + 0.1, torch.randn(shape)]
        best_loop_speedups.append(min(measure_speedups(length, functions, inputs)[:2]))
    speedup = geometric_mean(best_loop_speedups)
    print(f"geometric mean: {speedup:.1f}x the best loop")
    if torch.get_num_threads() == 1:
        record_speedup("A fused recurrence", "the best eager loop", speedup)


def report_selective_scan(op):
    print(f"selective_scan, (1, {WIDTH}, length), state size {STATE_SIZE}")
    print(f"{'length':>8}{'ms':>10}{'loop':>10}")
    functions = [lambda *inputs: op(*inputs)[0], run_selective_scan_loop]
    for length in LENGTHS:
        u, delta = torch.rand(2, 1, WIDTH, length)
        B, C = torch.randn(2, 1, STATE_SIZE, length)
        inputs = [u, delta, -torch.rand(WIDTH, STATE_SIZE), B, C]
        measure_speedups(length, functions, inputs)


def main() -> None:
    specs = (
        LIBRARY_DIRECTORY / "fused" / "recurrences.yaml"
    ).read_text() + MIN_GRU_SPEC
    with tempfile.TemporaryDirectory() as directory:
        package = make_package(Path(directory), "recurrence_ops", specs, "cpp")
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            print(f"\n{thread_count} threads")
            report_min_gru(package.min_gru)
            report_selective_scan(package.selective_scan)


if __name__ == "__main__":
    main()
