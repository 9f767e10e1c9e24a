"""Describes a launch in the terms of the CUDA driver, so that C++ can repeat it."""

import ctypes
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

#: Triton appends two pointers to scratch memory, which our kernels do not use.
_SCRATCH_POINTER_COUNT = 2
_SCALAR_TYPES: dict[str, Any] = {
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}


class DriverLaunch(NamedTuple):
    #: The address of `cuLaunchKernel`.
    launch_kernel: int
    #: The handle of the loaded kernel.
    function: int
    program_count: int
    thread_count: int
    shared_bytes: int
    #: The tensor of each pointer parameter. The other parameters follow those.
    pointer_slots: Sequence[int]
    #: The bytes of each other parameter, as a little-endian integer.
    scalar_bits: Sequence[int]


def iterate_scalars(types: Sequence[Any], values: Sequence[Any]) -> Iterator[Any]:
    """Yield a ctypes value for each of `values` that is not a constant.

    `types` are Triton's names of their types. Both may contain tuples.
    """
    for type_name, value in zip(types, values, strict=True):
        if isinstance(type_name, tuple):
            yield from iterate_scalars(type_name, value)
        elif type_name != "constexpr":
            yield _SCALAR_TYPES[type_name](value)


def pack_scalars(
    compiled: Any, pointer_count: int, scalars: Sequence[Any]
) -> list[int] | None:
    """Return `DriverLaunch.scalar_bits` for the ctypes values `scalars`.

    Triton does not document its calling convention. Return None unless the PTX of
    `compiled` declares exactly these parameters, and it needs no other launch options.
    """
    metadata = compiled.metadata
    if metadata.target.backend != "cuda" or (
        metadata.global_scratch_size
        or metadata.profile_scratch_size
        or metadata.num_ctas != 1
    ):
        return None
    scalars = [*scalars, *[ctypes.c_void_p()] * _SCRATCH_POINTER_COUNT]
    sizes = [8] * pointer_count + list(map(ctypes.sizeof, scalars))
    if sizes != _read_parameter_sizes(compiled):
        return None
    return [int.from_bytes(scalar, "little", signed=True) for scalar in scalars]


@functools.cache
def _read_parameter_sizes(compiled: Any) -> list[int]:
    parameters = compiled.asm["ptx"].partition(".entry ")[2].partition(")")[0]
    return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", parameters)]


@functools.cache
def get_launch_kernel_address() -> int:
    function = ctypes.CDLL("libcuda.so.1").cuLaunchKernel
    return ctypes.cast(function, ctypes.c_void_p).value or 0
