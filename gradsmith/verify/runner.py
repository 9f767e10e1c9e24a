"""Selects the ops of a generated package, and runs the checks on each."""

import contextlib
import fnmatch
import importlib
import importlib.util
import itertools
import random
import re
import sys
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType

import torch

from gradsmith import generated, internals
from gradsmith.codegen.driver.output_directory import read_op_metadata
from gradsmith.eager.utils import collect_tensors
from gradsmith.errors import GradsmithError
from gradsmith.filesystem import compute_digest
from gradsmith.native.library import find_library, is_built_in
from gradsmith.verify.checks import (
    DISCRETE_OUTPUTS_NOTE,
    FORWARD_VALUES_CHECK,
    CallChecker,
    CheckFailure,
)
from gradsmith.verify.input_generator import InputGenerator
from gradsmith.verify.isolation import run_isolated
from gradsmith.verify.op_call import OpCall
from gradsmith.verify.op_under_test import OpMetadata, OpUnderTest
from gradsmith.verify.opinfo_samples import RecordedCall, record_opinfo_calls
from gradsmith.verify.report import (
    FIRST_ORDER_CHECK,
    Status,
    VerificationResult,
    format_call,
)

_MAX_RECORDED_CALLS = 24
_MAX_SEARCH_ATTEMPTS = 2000
#: Internal kernels that do not validate their arguments. A random call may read out of
#: bounds, so they run only on recorded or hinted calls.
_UNCHECKED_KERNEL_PATTERN = re.compile(
    r"unsafe|mkldnn|nnpack|batch_norm|conv|_ctc_|embedding|attention|pool|strided|alias"
    r"|_fft_|grouped|quantize|trilinear|_forward|_impl"
)


class Verification:
    """Imports a generated package, and verifies its ops.

    Args:
        package_directory: The directory that `gradsmith generate` wrote.
        patterns: Glob patterns of op names. The default selects all ops.
        samples: Stop after this many calls of an op, once its gradient was tested.
        seed: With the op's name, this determines the inputs.
        device: The device on which the checks run.
        isolate: Run each op that the package defines in a process of its own.

    Raises:
        GradsmithError: The directory is not a package, a pattern matches no op, or the
            device is not available.
    """

    def __init__(
        self,
        package_directory: Path,
        patterns: Sequence[str] = (),
        samples: int | None = None,
        seed: int = 0,
        device: str = "cpu",
        isolate: bool = False,
    ) -> None:
        self.samples, self.seed, self.isolate = samples, seed, isolate
        self.device = _parse_device(device)
        all_ops = read_op_metadata(package_directory)["ops"]
        self.ops = _select_ops(all_ops, patterns)
        self._ops_by_operator = {op["operator"]: op for op in all_ops}
        self._results: dict[str, VerificationResult] = {}
        self.is_built_in = is_built_in(package_directory)
        self.backend: str = import_package(package_directory.resolve()).backend
        self.has_build = find_library(package_directory) is not None
        #: Messages about checks that were skipped for all ops.
        self.notes: list[str] = []
        if not self.has_build:
            self.notes.append(
                "C++ was not tested, since no build matches the package. Run "
                f"`gradsmith build {package_directory}` first."
            )
        #: Maps each backward kernel to an op that calls it and has passed.
        self._verified_callers: dict[str, str] = {}

    def verify_ops(self) -> Iterator[VerificationResult]:
        return map(self.verify_op, self.ops)

    def verify_op(self, metadata: OpMetadata) -> VerificationResult:
        """Verify the op that `metadata`, an element of `ops`, describes."""
        if (name := metadata["name"]) not in self._results:
            self._results[name] = self._compute_result(metadata)
        return self._results[name]

    def _find_failed_callee(self, metadata: OpMetadata) -> str | None:
        """Return an op of the package that fails, and that the op's formula calls."""
        for operator in metadata.get("calls", ()):
            callee = self._ops_by_operator.get(operator)
            if callee and self.verify_op(callee).status == Status.FAILED:
                return str(callee["name"])
        return None

    def _run_checks_with_clean_state(self, metadata: OpMetadata) -> VerificationResult:
        with contextlib.ExitStack() as stack:
            if self.device.type != "cpu":
                stack.enter_context(torch.accelerator.device_index(self.device.index))
            indices = [] if self.device.type == "cpu" else [self.device.index or 0]
            stack.enter_context(torch.random.fork_rng(indices))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            op = OpUnderTest(metadata, self.backend, self.has_build, str(self.device))
            return self._run_checks(op)

    def _compute_result(self, metadata: OpMetadata) -> VerificationResult:
        name = metadata["name"]
        if skip_status := self._find_skip_status(metadata):
            return VerificationResult(name, *skip_status)
        run = partial(self._run_checks_with_clean_state, metadata)
        is_isolated = self.isolate and metadata["is_new"]
        result = run_isolated(name, run) if is_isolated else run()
        if result.status == Status.FAILED and (
            callee := self._find_failed_callee(metadata)
        ):
            result.detail = (
                f"it calls `{callee}`, which fails by itself. Fix that op first; "
                f"`--op {callee}` shows its failure."
            )
        if result.status == Status.PASSED:
            backward_kernels = metadata.get("backward_kernels", ())
            self._verified_callers |= dict.fromkeys(backward_kernels, name)
        elif result.status == Status.NOT_TESTED and self.is_built_in:
            result.status = Status.NOT_TESTED if metadata["is_new"] else Status.NOT_RUN
            result.detail = result.detail.partition("\n")[0]
        return result

    def _find_skip_status(self, metadata: OpMetadata) -> tuple[Status, str] | None:
        """Return the status and detail of an op on which no check can run, else None."""
        traits = metadata.get("traits", ())
        if metadata["is_cuda_only"] and self.device.type != "cuda":
            return Status.NOT_RUN, "it runs only on CUDA"
        if metadata.get("kernel") == "external":
            return Status.NOT_RUN, "its kernel is not PyTorch's"
        if not internals.library.has_operator(metadata["operator"]):
            return Status.NOT_RUN, "this version of PyTorch lacks it"
        if _is_backward_kernel(metadata) and "pointwise" not in traits:
            if caller := self._verified_callers.get(metadata["name"]):
                return Status.INDIRECT, caller
            return Status.NOT_RUN, "no rule that passed calls this kernel"
        can_compare_values = metadata["has_composite"] and "random" not in traits
        if "max_order" not in metadata and not can_compare_values:
            return Status.NOTHING_TO_TEST, metadata["gradient"]
        return None

    def _run_checks(self, op: OpUnderTest) -> VerificationResult:
        seed = zlib.crc32(f"{self.seed} {op.name}".encode())
        generator = torch.Generator().manual_seed(seed)
        max_attempts = _MAX_SEARCH_ATTEMPTS // (1 if op.is_new else 10)
        input_generator = InputGenerator(op, generator, max_attempts)
        result, present_indices = VerificationResult(op.name), set()
        for call in self._generate_calls(op, input_generator):
            try:
                CallChecker(op, call.move_to(op.device), result, generator).run()
            except CheckFailure as failure:
                detail = f"{failure}\n{format_call(call, op.argument_names)}"
                return replace(result, status=Status.FAILED, detail=detail)
            result.call_count += 1
            result.input_kinds.add(call.kind)
            present_indices |= {
                index
                for index, value in enumerate(call.arguments)
                if collect_tensors([value])
            }
            is_at_limit = self.samples is not None and result.call_count >= self.samples
            if is_at_limit and _find_coverage_gap(op, result, present_indices) is None:
                break
        if (gap := _find_coverage_gap(op, result, present_indices)) is None:
            return result
        if not result.call_count and input_generator.rejection_reason:
            gap += f": {input_generator.rejection_reason}"
        lines = [gap, *sorted(result.notes), _format_hint_advice(op)]
        return replace(result, status=Status.NOT_TESTED, detail="\n".join(lines))

    def _generate_calls(
        self, op: OpUnderTest, input_generator: InputGenerator
    ) -> Iterator[OpCall]:
        """Yield generated calls; for PyTorch's ops, alternate with recorded calls."""
        if op.is_new or "pointwise" in op.traits:
            yield from input_generator.generate_calls()
            return
        recordings = self._opinfo_calls.get(op.metadata["operator"], [])
        if "unpool" in op.name:
            recordings = []  # The samples have duplicate indices.
        calls = [
            OpCall("recorded", op.overload.normalize_arguments(args, kwargs))
            for args, kwargs in recordings
        ]
        calls = [
            _ensure_hermitian(op, call)
            for call in calls
            if _matches_bool_hints(op, call)
        ]
        random.Random(input_generator.generator.initial_seed()).shuffle(calls)
        calls.sort(key=lambda call: any(tensor.numel() < 2 for tensor in call.tensors))
        valid_calls = filter(input_generator.accepts, calls)
        recorded_calls = (
            replace(call, is_exhaustive=index % 6 == 0)
            for index, call in enumerate(
                itertools.islice(valid_calls, _MAX_RECORDED_CALLS)
            )
        )
        is_search_safe = op.hints or not _UNCHECKED_KERNEL_PATTERN.search(op.name)
        generated_calls = input_generator.generate_calls() if is_search_safe else ()
        # With samples=1, no search runs.
        yield from itertools.islice(recorded_calls, 1)
        for pair in itertools.zip_longest(generated_calls, recorded_calls):
            yield from filter(None, pair)

    @cached_property
    def _opinfo_calls(self) -> Mapping[str, list[RecordedCall]]:
        operators = [op["operator"] for op in self.ops if not op["is_new"]]
        try:
            return record_opinfo_calls(operators, self.samples or _MAX_RECORDED_CALLS)
        except ImportError as error:
            self.notes.append(
                f"PyTorch's sample calls were not used ({error}). Install numpy and "
                "expecttest to test more of its ops."
            )
            return {}


def _parse_device(name: str) -> torch.device:
    """Return the device `name`. This must not initialize it, or no process could fork."""
    try:
        device = torch.device(name)
        device_count = torch.get_device_module(device).device_count()
    except RuntimeError as error:
        raise GradsmithError(f"device {name!r}: {error}") from None
    if (device.index or 0) >= device_count:
        raise GradsmithError(
            f"device {name!r} is not available: PyTorch finds {device_count} of its type"
        )
    return device


def _matches_bool_hints(op: OpUnderTest, call: OpCall) -> bool:
    """Return whether each bool argument of `call` has a value that its hint allows."""
    return all(
        name not in op.hints or value in op.hints[name].get("values", ())
        for name, value in zip(op.argument_names, call.arguments, strict=True)
        if isinstance(value, bool)
    )


def _ensure_hermitian(op: OpUnderTest, call: OpCall) -> OpCall:
    """Symmetrize a matrix that `call` declares Hermitian; some OpInfo samples are not."""
    arguments = dict(zip(op.argument_names, call.arguments, strict=True))
    if not (arguments.get("hermitian") or "UPLO" in arguments):
        return call
    matrix, *other_tensors = call.tensors
    return call.replace_tensors([matrix + matrix.mH, *other_tensors])


def _find_coverage_gap(
    op: OpUnderTest, result: VerificationResult, present_indices: set[int]
) -> str | None:
    """Return why `op` does not count as tested, or None if it does.

    `present_indices` has the arguments that held a tensor in at least one call.
    """
    if not result.call_count:
        return "no input was found that the forward accepts"
    if op.maker is None or not op.maker.gradients:
        is_tested = result.check_counts or op.is_new
        return None if is_tested else "no check applied to any input"
    for index, name in enumerate(op.argument_names):
        if op.is_new and op.has_gradient(index) and index not in present_indices:
            return f"no input was found in which `{name}` is present"
    if FIRST_ORDER_CHECK in result.check_counts:
        result.notes.discard(DISCRETE_OUTPUTS_NOTE)  # It held for some inputs only.
        return None
    if any(note.startswith("no finite differences") for note in result.notes):
        return None
    if set(result.check_counts) <= {FORWARD_VALUES_CHECK}:
        return "the gradient ran on no input"
    return "finite differences were not reliable on any input"


def _format_hint_advice(op: OpUnderTest) -> str:
    tensor_names = (
        name
        for name, argument in zip(op.argument_names, op.schema.arguments, strict=True)
        if "Tensor" in str(argument.type)
    )
    advice = (
        f"Describe valid inputs in {op.metadata['source']}, as in "
        f"`verify: {{{next(tensor_names, 'x')}: {{shape: [rows, 8], range: [0.1, 2]}}}}`."
    )
    if "kernel" in op.metadata:
        advice += " If a module registers its kernel, pass that module to --import."
    return advice


def _is_backward_kernel(metadata: OpMetadata) -> bool:
    name = metadata["name"]
    return ("_backward" in name or name.endswith("_grad")) and not metadata["is_new"]


def _select_ops(ops: list[OpMetadata], patterns: Sequence[str]) -> list[OpMetadata]:
    """Return the ops that match `patterns`, with backward kernels after their callers."""

    def matches_pattern(op: OpMetadata, pattern: str) -> bool:
        names = op["name"], op["operator"], op["operator"].split("::")[-1]
        return any(fnmatch.fnmatchcase(name, pattern) for name in names)

    for pattern in patterns:
        if not any(matches_pattern(op, pattern) for op in ops):
            raise GradsmithError(
                f"the package has no op `{pattern}`. `gradsmith ops DIR` lists its ops."
            )
    selected_ops = [
        op
        for op in ops
        if any(matches_pattern(op, pattern) for pattern in patterns or ["*"])
    ]
    return sorted(selected_ops, key=_is_backward_kernel)


def import_package(directory: Path) -> ModuleType:
    """Import the package in `directory`, under a unique name if its own is unavailable."""
    if is_built_in(directory):
        return importlib.import_module(f"{generated.__name__}.{directory.name}")
    init_path = directory / "__init__.py"
    for name in (directory.name, f"verified_{compute_digest(str(directory))}"):
        loaded_path = getattr(sys.modules.get(name), "__file__", None)
        if loaded_path and Path(loaded_path).resolve() == init_path:
            return sys.modules[name]
        if name.isidentifier() and name not in sys.modules:
            break
    spec = importlib.util.spec_from_file_location(name, init_path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
