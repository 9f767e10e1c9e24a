"""The launch of a fused region, as generated code calls it. Mirrors fusion/launch.h."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsmith.gpu.counters import KernelPreconditionError, check_precondition
from gradsmith.gpu.executors import ALIGNMENT, Executor, get_executor
from gradsmith.gpu.geometry import IterationSpace, Layout, OutputRequest
from gradsmith.gpu.plan import KernelSet, Plan, PlanBuilder
from gradsmith.makers.runtime import SEQUENCE_TYPES, TensorMeta

_MAX_CACHE_SIZE = 1024
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
#: float32 represents every integer of a smaller magnitude.
_MAX_EXACT_INTEGER = 2**24


class LaunchRecord(NamedTuple):
    plan: Plan
    inputs: Sequence[Any]
    results: Sequence[Tensor | None]


#: If it is set, each launch appends its record.
launch_log: ContextVar[list[LaunchRecord] | None] = ContextVar("log", default=None)
_executor_override: ContextVar[Executor | None] = ContextVar("executor", default=None)
get_executor_override = _executor_override.get


@contextmanager
def override_executor(executor: Executor) -> Iterator[None]:
    """Run the launches of this thread on `executor`, whatever their tensors' device."""
    token = _executor_override.set(executor)
    try:
        yield
    finally:
        _executor_override.reset(token)


class PlanCache[T](dict[Hashable, T]):
    def insert(self, key: Hashable, value: T) -> None:
        if len(self) >= _MAX_CACHE_SIZE:
            self.clear()
        self[key] = value


def make_cache_key(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """Return all that a plan assumes of `values`.

    Raise KernelPreconditionError for a tensor whose memory a kernel cannot read.
    """
    key: list[Hashable] = []
    for value in values:
        value_type = type(value)
        if value_type in _PLAIN_TYPES:
            address = value.data_ptr()
            if not address or value.is_neg():
                raise KernelPreconditionError
            shape, strides, device = value.shape, value.stride(), value.get_device()
            key.append((shape, strides, value.dtype, device, address % ALIGNMENT))
        elif value is None:
            key.append(None)
        elif value_type is TensorMeta:
            key.append((value.shape, value.strides, value.dtype, value.device))
        elif isinstance(value, SEQUENCE_TYPES):
            key.append(("list", make_cache_key(value)))
        else:
            check_precondition(not isinstance(value, Tensor))
            key.append(repr(value))  # 0, 0.0, -0.0 and False are all equal
    return tuple(key)


class BaseProgram:
    """The kernels of one fused region."""

    def __init__(self, kernel: Any, layout: Layout) -> None:
        self.name: str = kernel.__name__
        self.layout = layout
        #: False if the build did not check the kernels.
        self.is_enabled = True

    @contextmanager
    def prepare_executor(
        self, inputs: Sequence[Any], scalars: Sequence[float]
    ) -> Iterator[Executor]:
        """Yield the executor for `inputs`. Decline if a kernel exceeds its resources."""
        from triton import knobs
        from triton.runtime.errors import OutOfResources

        tensors = [tensor for tensor in inputs if isinstance(tensor, Tensor)]
        check_precondition(tensors)
        device, executor = tensors[0].device, get_executor_override()
        check_precondition(all(tensor.device == device for tensor in tensors))
        check_precondition(device.type == "cuda" or executor or knobs.runtime.interpret)
        # A comparison of an integer with a scalar is exact only for a small scalar.
        if any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors):
            check_precondition(
                not any(_MAX_EXACT_INTEGER <= abs(s) < math.inf for s in scalars)
            )
        try:
            yield executor or get_executor(device)
        except OutOfResources as error:
            message = f"{self.name} runs as its composite: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            raise KernelPreconditionError from error


class Program(BaseProgram):
    """An elementwise or row kernel. `options` are the fields of `KernelSet`."""

    def __init__(self, kernel: Any, layout: Layout, **options: Any) -> None:
        super().__init__(kernel, layout)
        self.kernels = KernelSet(kernel, **options)
        self._plans = PlanCache[Plan]()

    def launch(
        self,
        inputs: Sequence[Any],
        scalars: Sequence[float],
        outputs: Sequence[tuple[Any, ...]],
        row_widths: Sequence[int] = (),
        compute_dtypes: Sequence[torch.dtype] = (),
        shape_conditions: Sequence[bool] = (),
    ) -> list[Tensor | None]:
        """Return one tensor for each `OutputRequest` in `outputs`; None if it is disabled.

        Raise KernelPreconditionError if the kernels do not support the arguments. Each
        non-negative entry of `row_widths` must equal the width of the launch, each of
        `compute_dtypes` its compute dtype, and each of `shape_conditions` must be true.
        """
        check_precondition(self.is_enabled and all(shape_conditions))
        attributes = repr((scalars, outputs, row_widths, compute_dtypes))
        key = make_cache_key(inputs), attributes, get_executor_override()
        if (plan := self._plans.get(key)) is None:
            requests = [OutputRequest(*output) for output in outputs]
            space = IterationSpace(
                self.layout,
                list(zip(inputs, self.kernels.inputs, strict=True)),
                list(zip(requests, self.kernels.outputs, strict=True)),
                row_widths,
                compute_dtypes,
            )
            with self.prepare_executor(inputs, scalars) as executor:
                plan = PlanBuilder(self.kernels, space, executor).build_plan(
                    inputs, scalars
                )
            self._plans.insert(key, plan)
        results = plan.run(inputs)
        if (log := launch_log.get()) is not None:
            log.append(LaunchRecord(plan, inputs, results))
        return results
