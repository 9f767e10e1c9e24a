"""Forward plus backward of the built-in ops on a GPU, in bfloat16, beside their peers.

The arguments select ops by name. Liger-Kernel is measured if it is installed.
"""

import importlib
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

#: (rows, width) for the normalizations and activations, and for the loss.
SHAPES = ((512, 2048), (2048, 4096), (8192, 4096), (16384, 8192))
LOSS_SHAPES = ((32, 32768), (256, 32768), (1024, 32768), (1024, 131072))
#: Up to this many elements, the cost of a call matters more than memory bandwidth.
MAX_SMALL_SIZE = 2**23
PEERS = ("eager", "PyTorch's op", "torch.compile", "Liger")

type Function = Callable[..., Any]


class Workload(NamedTuple):
    #: A letter for each argument. x: activation, w: weight, p: positions, t: classes.
    argument_kinds: str
    #: The least number of times that a tensor of the size of `x` is read or written.
    pass_count: int
    formula: Function
    builtin: Function | None = None
    #: It takes `liger_kernel.transformers.functional` first.
    liger: Function | None = None
    attributes: tuple[Any, ...] = ()


def normalize_rms(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
    return (wide * scale).to(x.dtype) * weight


def normalize_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centered = x.float() - x.float().mean(-1, keepdim=True)
    scale = torch.rsqrt(centered.square().mean(-1, keepdim=True) + 1e-5)
    return (centered * scale).to(x.dtype) * weight + bias


def rotate_half(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


WORKLOADS = {
    "rms_norm": Workload(
        "xw",
        5,
        normalize_rms,
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
        lambda liger, x, w: liger.liger_rms_norm(x, w, 1e-6),
    ),
    "add_rms_norm": Workload(
        "xxw",
        8,
        lambda x, y, w: (normalize_rms(total := x + y, w), total),
        lambda x, y, w: (F.rms_norm(total := x + y, w.shape, w, 1e-6), total),
        lambda liger, x, y, w: liger.liger_fused_add_rms_norm(x, y, w, 1e-6),
    ),
    "layer_norm": Workload(
        "xww",
        5,
        normalize_layer,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        lambda liger, x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
    ),
    "swiglu": Workload(
        "xx",
        8,
        lambda gate, up: F.silu(gate) * up,
        liger=lambda liger, gate, up: liger.liger_swiglu(gate, up),
    ),
    "geglu": Workload(
        "xx",
        8,
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        liger=lambda liger, gate, up: liger.liger_geglu(gate, up),
        attributes=("tanh",),
    ),
    "bias_gelu": Workload("xw", 5, lambda x, bias: F.gelu(x + bias)),
    "rotary_embedding": Workload("xpp", 4, rotate_half),
    "scaled_masked_softmax": Workload(
        "x",
        5,
        lambda x: (shifted := (x.float() - x.detach().amax(-1, True)).exp())
        .div(shifted.sum(-1, True))
        .to(x.dtype),
        lambda x: x.softmax(-1),
        lambda liger, x: liger.liger_softmax(x),
    ),
    "cross_entropy": Workload(
        "xt",
        3,
        lambda x, t: F.cross_entropy(x.float(), t, reduction="none"),
        lambda x, t: F.cross_entropy(x, t, reduction="none"),
        lambda liger, x, t: liger.liger_cross_entropy(x, t, reduction="none"),
    ),
}


def make_arguments(kinds: str, row_count: int, width: int) -> list[Tensor]:
    shape = (row_count, width)
    if "p" in kinds:  # (heads, positions, head size)
        shape = (32, row_count * width // (32 * 128), 128)

    def make_argument(kind: str) -> Tensor:
        if kind == "t":
            return torch.randint(width, (row_count,), device="cuda")
        size = {"x": shape, "w": shape[-1:], "p": shape[1:]}[kind]
        tensor = torch.randn(size, dtype=torch.bfloat16, device="cuda")
        return tensor.requires_grad_(kind != "p")

    return list(map(make_argument, kinds))


def make_step(function: Function, arguments: Sequence[Tensor]) -> Function:
    """Return the forward and backward of `function`, on arguments of its own.

    Liger overwrites its inputs and output gradients, so no two steps share them.
    """
    arguments = [x.detach().clone().requires_grad_(x.requires_grad) for x in arguments]
    leaves = [tensor for tensor in arguments if tensor.requires_grad]
    outputs = function(*arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    cotangents = [torch.randn_like(output) for output in outputs]
    return lambda: torch.autograd.grad(function(*arguments), leaves, cotangents)


def measure_microseconds(steps: dict[str, Function]) -> dict[str, float]:
    """Return the median wall time of each step, over interleaved rounds of 20 calls."""
    samples = defaultdict(list)
    for _ in range(8):
        for name, step in steps.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(20):
                step()
            torch.cuda.synchronize()
            samples[name].append((time.perf_counter() - start) / 20 * 1e6)
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def capture_graph(step: Function) -> Function:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def measure_copy_bandwidth() -> float:
    """Return the bytes that a copy of 1 GiB reads and writes in a microsecond."""
    source = torch.randn(2**28, device="cuda")
    destination = torch.empty_like(source)
    times = measure_microseconds({"copy": lambda: destination.copy_(source)})
    return 2 * source.nbytes / times["copy"]


def measure_workload(name: str, shape: tuple[int, int]) -> dict[str, float]:
    workload, arguments = WORKLOADS[name], make_arguments(WORKLOADS[name][0], *shape)
    op = getattr(importlib.import_module("gradsmith.ops"), name)
    torch.compiler.reset()
    functions = {
        "gradsmith": lambda *tensors: op(*tensors, *workload.attributes),
        "eager": workload.formula,
        "PyTorch's op": workload.builtin,
        "torch.compile": torch.compile(workload.formula, dynamic=False),
    }
    if (run_liger := workload.liger) and importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
        functions["Liger"] = lambda *tensors: run_liger(liger, *tensors)
    steps = {key: make_step(f, arguments) for key, f in functions.items() if f}
    steps["CUDA graph"] = capture_graph(steps["gradsmith"])
    return measure_microseconds(steps)


def main() -> None:
    if not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    check_command = [sys.executable, "-c", "import gradsmith.ops"]
    environment = {**os.environ, "GRADSMITH_BACKEND": "triton"}
    if subprocess.run(check_command, env=environment, capture_output=True).returncode:
        build_command = [sys.executable, "-m", "gradsmith", "build", "--built-in"]
        subprocess.run(build_command, check=True)
    bandwidth = measure_copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"A copy moves {bandwidth / 1e6:.2f} TB/s. Times are in microseconds.")
    columns = ("gradsmith", *PEERS, "CUDA graph")
    print(f"{'':36}{''.join(f'{c:>14}' for c in columns)}  of copy (in a graph)")
    speedups, fractions = defaultdict(list), defaultdict(list)
    for name in sys.argv[1:] or WORKLOADS:
        for shape in LOSS_SHAPES if name == "cross_entropy" else SHAPES:
            times, size = measure_workload(name, shape), shape[0] * shape[1]
            copy_time = WORKLOADS[name].pass_count * size * 2 / bandwidth
            cells = (f"{times[c]:14.0f}" if c in times else " " * 14 for c in columns)
            line = f"{name:22}{shape[0]:>6}x{shape[1]:<7}{''.join(cells)}"
            if size > MAX_SMALL_SIZE:
                for key in ("gradsmith", "CUDA graph"):
                    fractions[key].append(copy_time / times[key])
                line += f"  {fractions['gradsmith'][-1]:.0%} ({fractions['CUDA graph'][-1]:.0%})"
            for peer in times.keys() & PEERS:
                speedup = times[peer] / times["gradsmith"]
                speedups[peer, size <= MAX_SMALL_SIZE].append(speedup)
            print(line, flush=True)
    print("Geometric means:")
    for (peer, is_small), values in sorted(speedups.items()):
        sizes = "up to" if is_small else "above"
        mean = statistics.geometric_mean(values)
        print(f"  {mean:.2f}x {peer}, {sizes} 8 Mi elements")
    for key, values in fractions.items():
        mean = statistics.geometric_mean(values)
        print(f"  {mean:.0%} of copy bandwidth above 8 Mi elements: {key}")


if __name__ == "__main__":
    main()
