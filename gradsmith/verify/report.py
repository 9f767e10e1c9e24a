"""The result of verifying one op, and the formatting of its messages."""

import enum
import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradsmith.verify.op_call import OpCall

FIRST_ORDER_CHECK = "first order"
SECOND_ORDER_CHECK = "second order"
_MAX_PRINTED_ELEMENTS = 48


class Status(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    #: The op has a gradient that no check covered. This fails the run.
    NOT_TESTED = "not tested"
    #: The op is a backward kernel, and a rule that calls it passed.
    INDIRECT = "checked through a rule"
    NOT_RUN = "not run"
    NOTHING_TO_TEST = "no gradient to test"


class MismatchError(Exception):
    """Values that should be equal differ. Each is a pair of its source and itself."""

    def __init__(self, message: str, *labeled_values: tuple[str, Any]) -> None:
        lines = [f"  {label}: {format_value(value)}" for label, value in labeled_values]
        super().__init__("\n".join([message, *lines]))
        self.is_finite = all(
            math.isfinite(value) for _, value in labeled_values if type(value) is float
        )


class SkipCheck(Exception):
    """The current check does not apply to this call."""


@dataclass
class VerificationResult:
    op: str
    status: Status = Status.PASSED
    detail: str = ""
    call_count: int = 0
    #: The number of times that each check passed.
    check_counts: Counter[str] = field(default_factory=Counter)
    #: The `OpCall.kind` of each call that passed.
    input_kinds: set[str] = field(default_factory=set)
    #: The reasons why checks were skipped.
    notes: set[str] = field(default_factory=set)

    @property
    def is_failure(self) -> bool:
        return self.status in (Status.FAILED, Status.NOT_TESTED)

    def format_summary(self, verbose: bool = False) -> str:
        """Return the report of this op. `verbose` adds input kinds and check counts."""
        if self.is_failure:
            return f"{self.status.value.upper()}\n{textwrap.indent(self.detail, '  ')}"
        if self.status != Status.PASSED:
            return f"{self.status.value}: {self.detail}".removesuffix(": ")
        check_counts = self.check_counts
        lines = [f"passed {check_counts.total()} checks on {self.call_count} inputs"]
        if verbose:
            lines.append(f"inputs: {', '.join(sorted(self.input_kinds))}")
            lines += [
                f"{name}: {count}" for name, count in sorted(check_counts.items())
            ]
        return "\n  ".join([*lines, *sorted(self.notes)])


def format_value(value: Any) -> str:
    """Format a number, string, list or tensor. Large tensors are truncated."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, float | complex):
        return f"{value:.9g}"
    if not isinstance(value, Tensor):
        return value if isinstance(value, str) else repr(value)
    elements = format_value(value.detach().flatten()[:_MAX_PRINTED_ELEMENTS].tolist())
    if value.numel() > _MAX_PRINTED_ELEMENTS:
        elements = f"{elements[:-1]}, ...]"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} {elements}"


def format_call(call: OpCall, argument_names: Sequence[str]) -> str:
    lines = [f"input ({call.kind}):"]
    for name, value in zip(argument_names, call.arguments, strict=True):
        text = f"{name} = {format_value(value)}"
        lines.append(
            textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    ")
        )
    return "\n".join(lines)


def format_element(label: str, tensor: Tensor, flat_index: int) -> str:
    """Return the name of the element of `tensor` at `flat_index`, such as "x[1, 2]"."""
    if not tensor.ndim:
        return label
    indices = torch.unravel_index(torch.tensor(flat_index), tensor.shape)
    return f"{label}{[int(index) for index in indices]}"


def summarize_exception(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def is_unimplemented_in_torch(error: Exception) -> bool:
    """Return whether `error` says that PyTorch lacks a kernel or a derivative."""
    phrases = "not implemented", "not differentiable", "not supported"
    return isinstance(error, RuntimeError) and any(
        phrase in str(error) for phrase in phrases
    )


def select_advice(check_name: str, error: MismatchError, is_derived: bool) -> str:
    """Return how to fix a derived or written rule that failed `check_name`, or ""."""
    if check_name not in (FIRST_ORDER_CHECK, SECOND_ORDER_CHECK):
        return ""
    if not error.is_finite:
        return (
            "The derivative is finite, but an operation in the gradient overflows or "
            "divides by zero. Write a gradient that avoids it, or exclude such inputs "
            "with a `range` under `verify`."
        )
    if is_derived:
        return "The chain rule fails at this input. Give the op a written gradient."
    if check_name == FIRST_ORDER_CHECK:
        return "If this is intended, mark the rule `surrogate: true`."
    return "The rule is correct at first order only. Fix it, or set `max_order: 1`."
