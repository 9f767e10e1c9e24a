"""The messages between the driver and a worker. Only the driver writes files."""

from dataclasses import dataclass, field
from typing import Any

from gradsmith.extract.format.sample_files import SampleFiles

EXTRACTED, NO_GRADIENT = "extracted", "no gradient"
FAILED, TIMED_OUT, CRASHED = "failed", "timed out", "crashed"
SUCCESSFUL_OUTCOMES = (EXTRACTED, NO_GRADIENT)
OUTCOMES = (*SUCCESSFUL_OUTCOMES, FAILED, TIMED_OUT, CRASHED)
ORIGINAL, FORWARD, BACKWARD = "eval_forward", "train_forward", "train_backward"


@dataclass(frozen=True)
class ExtractionOptions:
    training: bool = False
    primitives: bool = False
    strict: bool = False
    verify: bool = False


@dataclass(frozen=True)
class Job:
    #: A sample directory, a `.pt2` file or `MODULE:FUNCTION`.
    location: str
    #: The content of `location` if it is a directory, so workers need no shared disk.
    files: SampleFiles | None
    options: ExtractionOptions
    returns_trace: bool = False
    checks_backward_fusion: bool = False


@dataclass
class JobResult:
    outcome: str
    message: str = ""
    #: The samples to write, keyed by `ORIGINAL`, `FORWARD` or `BACKWARD`.
    files_by_role: dict[str, SampleFiles] = field(default_factory=dict)
    #: Additional fields of the sample's report entry.
    report_fields: dict[str, Any] = field(default_factory=dict)
    #: The forward `Program` as JSON, which is the input of subgraph mining.
    trace: bytes | None = None
