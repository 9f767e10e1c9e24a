"""The outcomes of fused code. operator.h has the C++ counterparts."""

from dataclasses import dataclass
from typing import NoReturn


class KernelPreconditionError(Exception):
    """Fused code does not support its arguments, so the caller runs the composite."""


def decline() -> NoReturn:
    raise KernelPreconditionError


def check_precondition(condition: object) -> None:
    if not condition:
        raise KernelPreconditionError


@dataclass(slots=True)
class KernelCounters:
    launches: int = 0
    #: The calls that ran their composite because a precondition failed.
    declines: int = 0
    #: The calls that ran their composite because the fused code raised.
    errors: int = 0


#: The totals of this process.
kernel_counters = KernelCounters()
