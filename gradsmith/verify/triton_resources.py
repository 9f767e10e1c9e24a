"""Compiles Triton kernels for a named GPU, and reads their use of registers."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsmith.errors import GradsmithError
from gradsmith.gpu.executors import KernelCall, compile_call
from gradsmith.gpu.selection import is_triton_installed
from gradsmith.verify.triton_samples import (
    Sample,
    TritonOp,
    cast_call,
    load_triton_ops,
)

#: The widest rows that every kernel holds in registers.
DEFAULT_WIDTH = 8192


class ResourceUsage(NamedTuple):
    """What one thread of a compiled kernel uses."""

    target: str
    kernel: str
    thread_count: int
    register_count: int
    spilled_bytes: int

    def format_summary(self) -> str:
        return (
            f"{self.target}  {self.kernel}: {self.thread_count} threads, "
            f"{self.register_count} registers, {self.spilled_bytes} bytes spilled"
        )


def measure_resources(
    package_directory: Path,
    target_names: Sequence[str],
    width: int = DEFAULT_WIDTH,
    dtype: torch.dtype = torch.bfloat16,
) -> Iterator[ResourceUsage]:
    """Compile each kernel of a package for rows of `width`, if its op accepts them."""
    if not is_triton_installed():
        raise GradsmithError("--target needs Triton, which is not installed.")
    targets = {name: parse_target(name) for name in target_names}
    for op in load_triton_ops(package_directory):
        calls: dict[str, KernelCall] = {}
        for sample in op.find_samples().values():
            resized_sample = _resize_sample(op, sample, width, dtype)
            for forces_wide_kernels in (False, True):
                for variant in (resized_sample, sample):
                    for call in op.record_launches(variant, forces_wide_kernels):
                        calls.setdefault(call.kernel.__name__, call)
        for name, target in targets.items():
            for kernel_name, call in calls.items():
                usage = read_usage(compile_call(call, target))
                yield ResourceUsage(name, kernel_name, call.thread_count, *usage)


def parse_target(name: str) -> Any:
    """Return the `GPUTarget` for a name such as "cuda:90" or "hip:gfx942"."""
    from triton.backends.compiler import GPUTarget

    if match := re.fullmatch(r"cuda:(\d{2,3})", name):
        return GPUTarget("cuda", int(match[1]), 32)
    if match := re.fullmatch(r"hip:(gfx[0-9a-f]{3,4})", name):
        return GPUTarget("hip", match[1], 64 if match[1].startswith("gfx9") else 32)
    raise GradsmithError(
        f"--target {name}: expected a name such as cuda:90, cuda:80 or hip:gfx942."
    )


def read_usage(compiled: Any) -> tuple[int, int]:
    """Return the registers and the spilled bytes of one thread of a compiled kernel."""
    if compiled.metadata.target.backend == "hip":
        text = compiled.asm["amdgcn"]
        spill_count = _find_number(r"\.vgpr_spill_count:\s*(\d+)", text)
        return _find_number(r"\.vgpr_count:\s*(\d+)", text), 4 * spill_count
    from triton.backends.nvidia.compiler import get_ptxas

    ptx = compiled.asm["ptx"]
    architecture = re.findall(r"\.target (\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(ptx)
        command = [
            get_ptxas(compiled.metadata.target.arch).path,
            "-v",
            f"--gpu-name={architecture}",
        ]
        text = subprocess.run(
            [*command, "kernel.ptx"],
            cwd=directory,
            capture_output=True,
            text=True,
            check=True,
        ).stderr
    spilled_bytes = _find_number(r"(\d+) bytes spill stores", text)
    return _find_number(r"Used (\d+) registers", text), spilled_bytes


def _find_number(pattern: str, text: str) -> int:
    return max(map(int, re.findall(pattern, text)))


def _resize_sample(
    op: TritonOp, sample: Sample, width: int, dtype: torch.dtype
) -> Sample:
    """Repeat the columns of the tensors that have the rows of the first one."""
    last_size = sample.call.tensors[0].shape[-1:]

    def resize_tensor(tensor: Tensor) -> Tensor:
        is_data = tensor.is_floating_point() or tensor.dtype == torch.bool
        if not (is_data and last_size and tensor.shape[-1:] == last_size):
            return tensor
        return tensor[..., torch.arange(width) % last_size[0]].contiguous()

    call = cast_call(sample.call.map_tensors(resize_tensor), dtype)
    return sample._replace(call=call) if op.input_generator.accepts(call) else sample
