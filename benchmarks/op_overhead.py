"""Times forward plus backward on tiny tensors, relative to `torch.library.custom_op`."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.support.formulas import BUILT_IN, make_benchmark_package, make_inputs
from benchmarks.support.results import record_speedup
from benchmarks.support.timing import measure_interleaved

INPUT_SHAPE = (4, 16)


def compute_swiglu_grads(grad: Tensor, gate: Tensor, up: Tensor) -> Any:
    return torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)


def compute_softcap_grad(grad: Tensor, x: Tensor) -> Any:
    return torch.ops.aten.tanh_backward(grad * 30.0, torch.tanh(x / 30.0)) / 30.0


def compute_rms_norm_grads(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
    scale = torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)
    y, y_grad = x * scale, grad * weight
    return scale * (y_grad - y * (y_grad * y).mean(-1, keepdim=True)), (grad * y).sum(0)


BACKWARD_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "swiglu": compute_swiglu_grads,
    "softcap": compute_softcap_grad,
    "rms_norm": compute_rms_norm_grads,
}


def define_baseline_op(name: str) -> Any:
    """Define the op `name` with `custom_op` and a hand-written backward."""
    formula = BUILT_IN[name]
    parameters = ", ".join(f"Tensor a{index}" for index in range(len(formula.inputs)))
    op = torch.library.custom_op(
        f"baseline::{name}",
        formula.plain,
        mutates_args=(),
        schema=f"({parameters}) -> Tensor",
    )
    op.register_autograd(
        lambda ctx, grad: BACKWARD_FUNCTIONS[name](grad, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


def run_step(op: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> None:
    torch.autograd.grad(op(*inputs), inputs, grad)


def main() -> None:
    torch.set_num_threads(1)
    packages = [make_benchmark_package(backend) for backend in ("python", "cpp")]
    print(
        f"{'microseconds':14}{'custom_op':>10}{'Python':>9}{'ratio':>6}"
        f"{'C++':>9}{'ratio':>6}"
    )
    ratios = []
    for name in BACKWARD_FUNCTIONS:
        inputs = make_inputs(BUILT_IN[name].inputs, *INPUT_SHAPE, torch.float32)
        out_grad = torch.randn(INPUT_SHAPE)
        ops = [
            define_baseline_op(name),
            *(getattr(package, name) for package in packages),
        ]
        steps = [partial(run_step, op, inputs, out_grad) for op in ops]
        baseline_time, python_time, cpp_time = measure_interleaved(
            steps, budget_seconds=1, rounds=21
        )
        python_ratio, cpp_ratio = python_time / baseline_time, cpp_time / baseline_time
        ratios.append((python_ratio, cpp_ratio))
        print(
            f"{name:14}{baseline_time * 1e6:10.1f}{python_time * 1e6:9.1f}"
            f"{python_ratio:6.2f}{cpp_time * 1e6:9.1f}{cpp_ratio:6.2f}"
        )
    python_mean, cpp_mean = map(geometric_mean, zip(*ratios, strict=True))
    print(f"geometric mean of the ratios: Python {python_mean:.2f}, C++ {cpp_mean:.2f}")
    record_speedup("A tiny op in Python", "`custom_op`", 1 / python_mean)
    record_speedup("A tiny op in C++", "`custom_op`", 1 / cpp_mean)


if __name__ == "__main__":
    main()
