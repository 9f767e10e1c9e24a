"""Finds calls of an op that together launch each of its Triton kernels."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, override

import torch
from torch import Tensor

from gradsmith.codegen.driver.output_directory import read_op_metadata
from gradsmith.eager.registration import get_operator
from gradsmith.eager.triton_kernels import (
    TritonKernels,
    find_triton_kernels,
    list_programs,
)
from gradsmith.eager.utils import collect_tensors, drop_undefined_lists
from gradsmith.gpu.executors import Executor, KernelCall, Launcher
from gradsmith.gpu.program import override_executor
from gradsmith.verify.input_generator import InputGenerator
from gradsmith.verify.op_call import (
    OpCall,
    OptionalTensors,
    TensorMask,
    flatten_like,
    make_one_hot_mask,
    sample_normal_like,
    substitute_tensors,
    unflatten_like,
)
from gradsmith.verify.op_under_test import OpUnderTest
from gradsmith.verify.runner import import_package

_MAX_SEARCH_ATTEMPTS = 2000


class Sample(NamedTuple):
    call: OpCall
    #: The outputs that have a gradient. None selects the forward.
    cotangent_mask: TensorMask | None


class RecordingExecutor(Executor):
    """Records the launches of CPU tensors, and fills their outputs with zeros."""

    def __init__(self, forces_wide_kernels: bool = False) -> None:
        self.forces_wide_kernels = forces_wide_kernels
        self.calls: list[KernelCall] = []

    @override
    def create_launcher(self, call: KernelCall) -> Launcher:
        self.calls.append(call)

        def fill_outputs(tensors: Sequence[Tensor]) -> None:
            for pointer in call.pointers:
                if pointer and pointer.is_output:
                    tensors[pointer.slot].zero_()

        return fill_outputs


class TritonOp:
    """An op with Triton code, which runs here whether or not a build enabled it."""

    def __init__(self, op: OpUnderTest, kernels: TritonKernels) -> None:
        self.op, self.kernels = op, kernels
        self.kernel_names = [program.name for program in list_programs(kernels.module)]
        generator = torch.Generator().manual_seed(0)
        self.input_generator = InputGenerator(op, generator, _MAX_SEARCH_ATTEMPTS)

    def find_samples(self) -> dict[str, Sample]:
        """Return a float32 sample on the CPU for each kernel that some call launches."""
        samples: dict[str, Sample] = {}
        for call in self.input_generator.generate_calls():
            if len(samples) == len(self.kernel_names) or call.is_extreme:
                break
            for sample in self._list_samples(cast_call(call, torch.float32)):
                for launch in self.record_launches(sample):
                    if launch.kernel.__name__ in self.kernel_names:
                        samples.setdefault(launch.kernel.__name__, sample)
        return samples

    def _list_samples(self, call: OpCall) -> Iterator[Sample]:
        if not self.input_generator.accepts(call):
            return
        yield Sample(call, None)
        if self.kernels.fused_backward:
            mask = self.op.get_differentiable_output_mask(self.op.run_forward(call))
            yield Sample(call, mask)
            for index in itertools.compress(itertools.count(), mask):
                yield Sample(call, make_one_hot_mask(index, len(mask)))
                yield Sample(call, [flag and i != index for i, flag in enumerate(mask)])

    def record_launches(
        self, sample: Sample, forces_wide_kernels: bool = False
    ) -> list[KernelCall]:
        executor = RecordingExecutor(forces_wide_kernels)
        # An op that follows a launch may reject the zeros that stand for its outputs.
        with override_executor(executor), contextlib.suppress(RuntimeError, IndexError):
            self.run_sample(sample, uses_kernels=True)
        return executor.calls

    def run_sample(self, sample: Sample, uses_kernels: bool) -> OptionalTensors:
        """Return the outputs or the input gradients, from the kernels or the composite."""
        op, call = self.op, sample.call
        if sample.cotangent_mask is None:
            if not uses_kernels:
                return collect_tensors(op.run_composite(call))
            torch.manual_seed(0)  # as `run_composite` does
            return collect_tensors(self.kernels.compute_results(call.arguments))
        results, generator = op.run_forward(call), torch.Generator().manual_seed(0)
        cotangents = [
            sample_normal_like(output, generator) if has_cotangent else None
            for output, has_cotangent in zip(
                collect_tensors(results), sample.cotangent_mask, strict=True
            )
        ]
        assert self.kernels.operator.node is not None
        maker = self.kernels.operator.node.maker(
            call.arguments,
            results,
            drop_undefined_lists(substitute_tensors(results, cotangents)),
            tuple(
                flags if isinstance(flags, bool) else tuple(flags)
                for flags in unflatten_like(
                    call.arguments, op.get_differentiable_input_mask(call), False
                )
            ),
        )
        return flatten_like(call.arguments, maker.run(composite=not uses_kernels))


def cast_call(call: OpCall, dtype: torch.dtype) -> OpCall:
    return call.map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x)


def load_triton_ops(package_directory: Path) -> Iterator[TritonOp]:
    """Import a package, and yield each of its ops that has Triton code."""
    import_package(package_directory.resolve())
    for metadata in read_op_metadata(package_directory)["ops"]:
        if metadata["is_new"]:
            kernels = find_triton_kernels(get_operator(metadata["operator"]))
            if kernels:
                yield TritonOp(OpUnderTest(metadata), kernels)
