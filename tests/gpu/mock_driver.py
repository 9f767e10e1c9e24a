"""A `cuLaunchKernel` that decodes its parameters and runs Triton's interpreter."""

import ctypes
from dataclasses import replace

import torch

from gradsmith.gpu.driver_launch import DriverLaunch
from gradsmith.gpu.executors import InterpreterExecutor

_LAUNCH_KERNEL_TYPE = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    *[ctypes.c_uint] * 7,
    ctypes.c_void_p,
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.c_void_p,
)


class MockDriver:
    def __init__(self):
        self.calls = []
        #: The result of the next launches. They run only if it is 0.
        self.status = 0
        self._callback = _LAUNCH_KERNEL_TYPE(self._launch_kernel)

    def describe_launch(self, call):
        """The only scalar is a check value. compilation_tests.py covers the real ones."""
        self.calls.append(call)
        return DriverLaunch(
            ctypes.cast(self._callback, ctypes.c_void_p).value,
            len(self.calls),
            call.program_count,
            call.thread_count,
            0,
            [pointer.slot for pointer in call.pointers if pointer],
            [-len(self.calls)],
        )

    def _launch_kernel(self, function, program_count, *arguments):
        call, parameters = self.calls[function - 1], arguments[-2]
        pointers = list(filter(None, call.pointers))
        check_value = ctypes.c_int32.from_address(parameters[len(pointers)]).value
        dimensions = 1, 1, call.thread_count, 1, 1, 0
        if self.status or check_value != -function or arguments[:6] != dimensions:
            return 1
        tensors = {}
        for pointer, parameter in zip(pointers, parameters, strict=False):
            # The interpreter reads only the address and the dtype of a tensor.
            address = ctypes.c_void_p.from_address(parameter).value
            memory = (ctypes.c_char * pointer.dtype.itemsize).from_address(address)
            tensors[pointer.slot] = torch.frombuffer(memory, dtype=pointer.dtype)
        call = replace(call, program_count=program_count)
        InterpreterExecutor().create_launcher(call)(tensors)
        return 0
