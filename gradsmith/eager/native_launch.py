"""Lets the C++ node launch Triton kernels. eager/triton_launcher.h is the other side.

C++ calls `run_triton` for a layout that it has not seen. The reply holds the results and,
if the call consisted of launches alone, their description for the driver.
"""

import ctypes
import re
from collections.abc import Sequence
from typing import Any

import torch

from gradsmith.eager.triton_kernels import TritonKernels
from gradsmith.gpu.executors import get_executor
from gradsmith.gpu.fused_function import Replay
from gradsmith.makers.runtime import TensorMeta

#: C++ passes tensor lists in another form, and enumerations as plain integers.
_UNSUPPORTED_TYPES = re.compile(r"Tensor\??\[|ScalarType|Layout|MemoryFormat|Generator")
#: The values of `c10::DeviceType`.
_DEVICE_TYPES = {"cpu": 0, "cuda": 1}
_NO_REPLAY: tuple[Any, ...] = None, [], [], []

_kernels_by_operator: dict[str, TritonKernels] = {}
_library = torch.library.Library("gradsmith_eager", "FRAGMENT")


def try_connect_node(
    native_library: ctypes.CDLL, kernels: TritonKernels, device_type: str = "cuda"
) -> bool:
    """Make the op's C++ kernels run `kernels`. Return False if its schema prevents it."""
    operator = kernels.operator
    if _UNSUPPORTED_TYPES.search(operator.schema):
        return False
    _kernels_by_operator[operator.name] = kernels
    enable_triton = native_library.gradsmith_enable_triton
    enable_triton.restype = ctypes.c_bool
    return bool(enable_triton(operator.name.encode(), _DEVICE_TYPES[device_type]))


def _run_triton(
    op: str, values: list[Any], metadata_indices: list[int], needs: list[bool]
) -> tuple[Any, ...]:
    kernels, needs_input_grad = _kernels_by_operator[op], tuple(needs) or None
    for index in metadata_indices:
        values[index] = TensorMeta.create(values[index])
    if needs_input_grad is None:
        results, fused = kernels.compute_results(values), kernels.fused_forward
    else:
        assert kernels.operator.node is not None
        maker = kernels.operator.node.maker
        input_count, output_count = len(maker.inputs), len(maker.outputs)
        results = maker(
            values[:input_count],
            values[input_count:-output_count],
            values[-output_count:],
            needs_input_grad,
        ).run()
        fused = kernels.fused_backward
    replay = fused and fused.find_replay_of(values, needs_input_grad)
    return results, *(_describe_replay(replay) if replay else _NO_REPLAY)


def _describe_replay(replay: Replay) -> Sequence[Any]:
    plan = replay.plan
    launches = list(map(get_executor(plan.device).describe_launch, plan.calls))
    if plan.final_sums or None in launches:
        return _NO_REPLAY
    allocation_count = len(plan.allocations)
    slots = [
        *range(allocation_count),
        *(allocation_count + index for index in replay.input_indices),
    ]
    return (
        plan.device,
        [
            torch.empty(shape, dtype=dtype, device="meta")
            for shape, dtype in plan.allocations
        ],
        [
            [header, [slots[slot] for slot in pointer_slots], scalar_bits]
            for *header, pointer_slots, scalar_bits in filter(None, launches)
        ],
        [-1 if slot is None else slot for slot in plan.result_slots],
    )


_library.define(
    "run_triton(str op, Any[] values, int[] metadata_indices, bool[] needs) -> ("
    "Tensor?[] results, Device? device, Tensor[] allocations, int[][][] launches, "
    "int[] result_slots)"
)
_library.impl("run_triton", _run_triton, "CPU")
