"""Compares each Triton kernel with its composite, and enables those that match."""

import copy
import itertools
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from gradsmith.gpu.counters import kernel_counters
from gradsmith.gpu.executors import get_executor
from gradsmith.gpu.program import override_executor
from gradsmith.gpu.selection import write_checked_kernels
from gradsmith.verify.comparison import LabeledResults, compare_results
from gradsmith.verify.report import MismatchError, summarize_exception
from gradsmith.verify.triton_samples import Sample, TritonOp, load_triton_ops


@dataclass
class KernelCheck:
    """The outcome for one op. If one kernel fails, none is enabled."""

    operator: str
    kernel_count: int
    enabled_names: list[str] = field(default_factory=list)
    failure: str | None = None

    def format_summary(self) -> str:
        if self.failure:
            return f"{self.operator}: FAILED, so it runs its composite: {self.failure}"
        enabled_count = len(self.enabled_names)
        summary = f"{self.operator}: enabled {enabled_count} of {self.kernel_count} Triton kernels"
        if enabled_count < self.kernel_count:
            summary += "; no generated input reaches the others, so add `verify` hints"
        return summary


def enable_checked_kernels(package_directory: Path, device: str) -> list[KernelCheck]:
    """Check the kernels of a package on `device`, and record those that may run."""
    indexed_device = torch.empty(0, device=device).device
    samples = {op: op.find_samples() for op in load_triton_ops(package_directory)}
    # This fills the cache of compiled kernels. The checks repeat any call that raises.
    create_launcher = get_executor(indexed_device).create_launcher
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for op, op_samples in samples.items():
            for sample, is_wide in itertools.product(
                op_samples.values(), (False, True)
            ):
                for call in op.record_launches(sample, is_wide):
                    pool.submit(create_launcher, call)
    checks = [_check_op(op, samples[op], indexed_device) for op in samples]
    enabled_names = {check.operator: check.enabled_names for check in checks}
    write_checked_kernels(package_directory, enabled_names)
    return checks


def _check_op(
    op: TritonOp, samples: Mapping[str, Sample], device: torch.device
) -> KernelCheck:
    check = KernelCheck(op.op.metadata["operator"], len(op.kernel_names))
    for name, sample in samples.items():
        try:
            _check_sample(op, sample._replace(call=sample.call.move_to(device)), device)
        except Exception as error:  # Triton's compiler raises errors of many types.
            check.failure = f"{name}: {summarize_exception(error)}"
            return check
    check.enabled_names = list(samples)
    return check


def _check_sample(op: TritonOp, sample: Sample, device: torch.device) -> None:
    expected = op.run_sample(sample, uses_kernels=False)
    labels = [f"result {index}" for index in range(len(expected))]
    for forces_wide_kernels in (False, True):
        executor, before = copy.copy(get_executor(device)), copy.copy(kernel_counters)
        executor.forces_wide_kernels = forces_wide_kernels
        with override_executor(executor):
            actual = op.run_sample(sample, uses_kernels=True)
        if kernel_counters.launches == before.launches:
            raise MismatchError("the kernel did not run")
        compare_results(
            LabeledResults("Triton", actual),
            LabeledResults("composite", expected),
            labels,
        )
