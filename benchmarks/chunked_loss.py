"""Compares chunked linear cross entropy with the same loop under `torch.utils.checkpoint`."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from benchmarks.support.packages import make_package
from benchmarks.support.timing import measure_interleaved
from gradsmith import ops

TOKEN_COUNT, CLASS_COUNT, WIDTH = 2048, 16384, 256
CHUNK_SIZES = (256, 1024)
#: The loop as a user writes it. Its gradient is derived.
SPEC = """\
- op: summed_loss
  args: (Tensor x, Tensor weight, Tensor target, int chunk_size)
  composite: |
    loss = 0.0
    for rows, labels in zip(x.split(chunk_size), target.split(chunk_size)):
        loss += F.cross_entropy(F.linear(rows, weight), labels, reduction="sum")
    return loss / target.numel()
"""

type Loss = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def compute_checkpointed_loss(
    x: Tensor, weight: Tensor, target: Tensor, chunk_size: int
) -> Tensor:
    def compute_chunk_loss(rows: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(rows, weight), labels, reduction="sum")

    chunks = zip(x.split(chunk_size), target.split(chunk_size), strict=True)
    losses = [checkpoint(compute_chunk_loss, *c, use_reentrant=False) for c in chunks]
    return torch.stack(losses).sum() / target.numel()


def compute_built_in_loss(
    x: Tensor, weight: Tensor, target: Tensor, chunk_size: int
) -> Tensor:
    return ops.linear_cross_entropy(x, weight, target, chunk_size=chunk_size).mean()


def run_step(
    loss: Loss, x: Tensor, weight: Tensor, target: Tensor, chunk_size: int
) -> None:
    torch.autograd.grad(loss(x, weight, target, chunk_size), [x, weight])


def measure_peak_bytes(step: Callable[[], None], trace_path: Path) -> int:
    """Return the peak of the tensor memory that `step` allocates."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    profiler.export_chrome_trace(str(trace_path))
    events = json.loads(trace_path.read_text(encoding="utf-8"))["traceEvents"]
    totals = [e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]"]
    return int(max(totals))


def main() -> None:
    torch.manual_seed(0)
    x = torch.randn(TOKEN_COUNT, WIDTH, requires_grad=True)
    weight = (torch.randn(CLASS_COUNT, WIDTH) * WIDTH**-0.5).requires_grad_()
    target = torch.randint(CLASS_COUNT, (TOKEN_COUNT,))
    print(f"{TOKEN_COUNT} tokens, {CLASS_COUNT} classes, width {WIDTH}")
    print(f"{'chunk':>6} {'form':<22}{'peak MiB':>9}{'ratio':>7}{'ms':>8}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as directory:
        losses: dict[str, Loss] = {
            "checkpoint": compute_checkpointed_loss,
            "derived loop": make_package(Path(directory), "chunked", SPEC).summed_loss,
            "linear_cross_entropy": compute_built_in_loss,
        }
        for chunk_size in CHUNK_SIZES:
            steps = [
                partial(run_step, loss, x, weight, target, chunk_size)
                for loss in losses.values()
            ]
            trace_path = Path(directory) / "trace.json"
            peaks = [measure_peak_bytes(step, trace_path) for step in steps]
            times = measure_interleaved(steps)
            for name, peak, seconds in zip(losses, peaks, times, strict=True):
                print(
                    f"{chunk_size:>6} {name:<22}{peak / 2**20:>9.1f}{peak / peaks[0]:>7.2f}"
                    f"{seconds * 1e3:>8.0f}{seconds / times[0]:>7.2f}"
                )


if __name__ == "__main__":
    main()
