"""Turns a Triton kernel and its fixed arguments into a function of its pointers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, override

import torch
from torch import Tensor

from gradsmith.gpu import driver_launch
from gradsmith.gpu.driver_launch import DriverLaunch

#: Launches a kernel. It takes the tensors of a plan, which `KernelCall.slots` indexes.
type Launcher = Callable[[Sequence[Tensor]], None]

#: The arguments that vary with the batch size, and must not cause a compilation.
_UNSPECIALIZED_ARGUMENTS = (
    "sizes",
    "row_count",
    "split_count",
    "partition_count",
    "step_count",
)
_TYPE_NAMES = {
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
#: The alignment in bytes that permits the widest loads.
ALIGNMENT = 16


@dataclass(frozen=True)
class Pointer:
    #: The index of the tensor in the list that a launcher takes.
    slot: int
    dtype: torch.dtype
    is_aligned: bool = True
    is_output: bool = False


@dataclass(frozen=True)
class KernelCall:
    """One launch. The kernel takes `pointers`, followed by `fixed_arguments`."""

    kernel: Any
    pointers: Sequence[Pointer | None]
    fixed_arguments: Sequence[Any]
    #: The type of the floating-point arguments.
    dtype: torch.dtype
    program_count: int
    thread_count: int

    @property
    def slots(self) -> list[int | None]:
        return [pointer.slot if pointer else None for pointer in self.pointers]


class Executor:
    #: It is small by default, so that small tensors exercise the loops over rows.
    processor_count = 1
    #: Checks set it, so that rows of any width run the kernels that loop over columns.
    forces_wide_kernels = False

    def create_launcher(self, call: KernelCall) -> Launcher:
        raise NotImplementedError

    def describe_launch(self, call: KernelCall) -> DriverLaunch | None:
        """Return the launch as the driver takes it, or None if only Python can make it."""
        return None


class GpuExecutor(Executor):
    """Launches compiled kernels directly, without Triton's specialization on each call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        properties = torch.cuda.get_device_properties(device)
        self.processor_count = properties.multi_processor_count
        self._compiled_kernels: dict[tuple[Any, str], tuple[Any, Any]] = {}

    def _load_kernel(self, call: KernelCall) -> tuple[Any, Any]:
        """Return the compiled kernel of `call`, and Triton's launcher for it."""
        from triton.runtime import driver

        source = _Specialization(call)
        key = call.kernel, repr(source)
        if key not in self._compiled_kernels:
            with torch.cuda.device(self.device):
                compiled = source.compile_kernel(driver.active.get_current_target())
                # Reading `run` loads the binary, and sets `function`.
                self._compiled_kernels[key] = compiled, compiled.run
        return self._compiled_kernels[key]

    @override
    def describe_launch(self, call: KernelCall) -> DriverLaunch | None:
        compiled, _ = self._load_kernel(call)
        if (scalar_bits := pack_call_scalars(call, compiled)) is None:
            return None
        return DriverLaunch(
            driver_launch.get_launch_kernel_address(),
            compiled.function,
            call.program_count,
            call.thread_count,
            compiled.metadata.shared,
            [pointer.slot for pointer in call.pointers if pointer],
            scalar_bits,
        )

    @override
    def create_launcher(self, call: KernelCall) -> Launcher:
        from triton.runtime import driver

        compiled, run = self._load_kernel(call)
        get_stream, device_index = driver.active.get_current_stream, self.device.index
        header = compiled.function, compiled.packed_metadata, None, None, None
        program_count, slots = call.program_count, call.slots
        fixed_arguments = tuple(call.fixed_arguments)

        def launch(tensors: Sequence[Tensor]) -> None:
            pointers = [None if s is None else tensors[s].data_ptr() for s in slots]
            stream = get_stream(device_index)
            run(program_count, 1, 1, stream, *header, *pointers, *fixed_arguments)

        def launch_on_device(tensors: Sequence[Tensor]) -> None:
            with torch.cuda.device(device_index):
                launch(tensors)

        return launch if torch.cuda.device_count() == 1 else launch_on_device


class InterpreterExecutor(Executor):
    """Runs kernels in Triton's interpreter."""

    @override
    def create_launcher(self, call: KernelCall) -> Launcher:
        import numpy

        def launch(tensors: Sequence[Tensor]) -> None:
            pointers = [None if s is None else tensors[s].detach() for s in call.slots]
            with numpy.errstate(all="ignore"):
                call.kernel[(call.program_count,)](*pointers, *call.fixed_arguments)

        return launch


@functools.cache
def get_executor(device: torch.device) -> Executor:
    from triton import knobs

    return InterpreterExecutor() if knobs.runtime.interpret else GpuExecutor(device)


def compile_call(call: KernelCall, target: Any) -> Any:
    """Compile the kernel of `call` for the `GPUTarget` `target`. This needs no GPU."""
    return _Specialization(call).compile_kernel(target)


def pack_call_scalars(call: KernelCall, compiled: Any) -> list[int] | None:
    """Return `DriverLaunch.scalar_bits`, or None if `compiled` does not take them."""
    types = list(compiled.src.signature.values())[len(call.pointers) :]
    scalars = list(driver_launch.iterate_scalars(types, call.fixed_arguments))
    return driver_launch.pack_scalars(compiled, sum(map(bool, call.pointers)), scalars)


class _Specialization:
    """The properties of the arguments of a call on which its compiled kernel depends."""

    def __init__(self, call: KernelCall) -> None:
        self.call = call
        self.constants: dict[tuple[int, ...], Any] = {}
        self.attributes: dict[tuple[int, ...], Any] = {}
        arguments = [*call.pointers, *call.fixed_arguments]
        self.signature = {
            parameter.name: self._specialize(parameter, (parameter.num,), value)
            for parameter, value in zip(call.kernel.params, arguments, strict=True)
        }

    def __repr__(self) -> str:
        properties = (
            self.signature,
            self.constants,
            self.attributes,
            self.call.thread_count,
        )
        return repr(properties)

    def _specialize(self, parameter: Any, path: tuple[int, ...], value: Any) -> Any:
        """Record what is assumed of `value`, and return its type."""
        if isinstance(value, Pointer):
            if value.is_aligned:
                self.attributes[path] = [["tt.divisibility", ALIGNMENT]]
            return f"*{_TYPE_NAMES[value.dtype]}"
        if isinstance(value, tuple):
            return tuple(
                self._specialize(parameter, (*path, index), element)
                for index, element in enumerate(value)
            )
        if isinstance(value, float):
            return _TYPE_NAMES[self.call.dtype]
        is_specialized = parameter.name not in _UNSPECIALIZED_ARGUMENTS
        is_unit_stride = parameter.name.endswith("_strides") and value in (0, 1)
        if parameter.is_constexpr or value is None or is_unit_stride:
            self.constants[path] = value
            return "constexpr"
        if is_specialized and (divisor := math.gcd(value, ALIGNMENT)) >= 4:
            self.attributes[path] = [["tt.divisibility", divisor]]
        return "i32" if abs(value) < 2**31 else "i64"

    def compile_kernel(self, target: Any) -> Any:
        import triton
        from triton.compiler import ASTSource

        source = ASTSource(
            self.call.kernel, self.signature, self.constants, self.attributes
        )
        options = {
            "num_warps": self.call.thread_count // target.warp_size,
            "enable_fp_fusion": True,
            "enable_reflect_ftz": False,  # Eager PyTorch keeps subnormal numbers.
        }
        return triton.compile(source, target=target, options=options)
