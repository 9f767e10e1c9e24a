"""Compares `build_train_step` with the eager loop, and `save` with PyTorch's tools."""

import argparse
import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from torch import nn

import gradsmith
from benchmarks.build_graphs import (
    build_with_aot_autograd,
    make_loss_model,
    measure_cpu_seconds,
)
from benchmarks.support.results import record_speedup
from benchmarks.support.timing import measure_interleaved
from benchmarks.training_memory import measure_peak_bytes
from gradsmith.graph.shapes.inference import clear_shape_cache

MODEL_NAMES = ("bert", "gpt2", "llama", "vit", "resnet")


class _MeanSquare(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.square().mean()


def make_steps(
    model: nn.Module, inputs: Any, **options: Any
) -> list[Callable[[], Any]]:
    """Return an eager step and a built step of AdamW, each on its own copy of `model`."""
    eager_model, built_model = copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.AdamW(eager_model.parameters())

    def run_eager_step() -> None:
        eager_model(inputs).backward()
        optimizer.step()
        optimizer.zero_grad()

    built_optimizer = torch.optim.AdamW(built_model.parameters())
    step = gradsmith.build_train_step(
        built_model, built_optimizer, (inputs,), **options
    )
    return [run_eager_step, partial(step, inputs)]


def compare_speed(**options: Any) -> None:
    print(f"{'small models':14} eager ms   step ms   speed  {options or ''}")
    speedups = []
    for name in MODEL_NAMES:
        steps = make_steps(*make_loss_model(name), **options)
        eager_seconds, step_seconds = measure_interleaved(steps, 1.5, rounds=15)
        speedups.append(eager_seconds / step_seconds)
        print(
            f"{name:14}{1e3 * eager_seconds:9.1f}{1e3 * step_seconds:10.1f}{speedups[-1]:7.2f}x"
        )
    print(f"geometric mean: {geometric_mean(speedups):.2f}x")
    job = "A small step with its optimizer" + (" and Inductor" if options else "")
    record_speedup(job, "eager", geometric_mean(speedups))


def compare_peak_memory() -> None:
    """The model is mostly weights: 8 square layers, on a batch of 8 rows."""
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)), _MeanSquare())
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())
    eager_peak, step_peak = map(
        measure_peak_bytes, make_steps(model, torch.randn(8, 1024))
    )
    print(
        f"peak above the state: eager {eager_peak / 2**20:.0f} MiB, step {step_peak / 2**20:.0f} MiB, "
        f"lower by {(eager_peak - step_peak) / gradient_bytes:.0%} of the gradients"
    )


def compare_saving(directory: Path) -> None:
    def save_with_gradsmith(model: nn.Module, inputs: Any) -> None:
        clear_shape_cache()
        gradsmith.build_backward(model, (inputs,), strict=True).save(
            directory / "ours.pt2"
        )

    def save_with_torch(model: nn.Module, inputs: Any) -> None:
        """The file holds only the forward, since torch cannot save AOTAutograd's graphs."""
        torch.export.save(
            build_with_aot_autograd(model, inputs), directory / "torch.pt2"
        )

    print(f"{'module to file':14} gradsmith     torch   ratio")
    speedups = []
    for name in MODEL_NAMES:
        own_seconds, torch_seconds = (
            measure_cpu_seconds(partial(save, *make_loss_model(name)), 2)
            for save in (save_with_gradsmith, save_with_torch)
        )
        speedups.append(torch_seconds / own_seconds)
        print(
            f"{name:14}{own_seconds:8.2f} s{torch_seconds:8.2f} s{speedups[-1]:7.1f}x"
        )
    print(f"geometric mean: {geometric_mean(speedups):.1f}x")
    peer = "export + AOTAutograd + save"
    record_speedup("From a module to a saved file", peer, geometric_mean(speedups))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inductor", action="store_true", help="takes several minutes")
    if parser.parse_args().inductor:
        compare_speed(compiler="inductor")
        return
    compare_speed()
    compare_peak_memory()
    with tempfile.TemporaryDirectory() as directory:
        compare_saving(Path(directory))


if __name__ == "__main__":
    main()
