"""Reads `GRADSMITH_BACKEND`, and records which Triton kernels of a package may run."""

import contextlib
import importlib.util
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path

from gradsmith.errors import GradsmithError
from gradsmith.filesystem import compute_digest, write_atomically
from gradsmith.native.library import get_build_directory

_BACKENDS = ("python", "cpp", "triton")
_RECORD_NAME = "triton.json"


def get_requested_backend() -> str | None:
    """Return the value of `GRADSMITH_BACKEND`, or None if it is unset or empty."""
    backend = os.environ.get("GRADSMITH_BACKEND") or None
    if backend not in (None, *_BACKENDS):
        raise GradsmithError(
            f"GRADSMITH_BACKEND is {backend!r}. It must be one of {', '.join(_BACKENDS)}."
        )
    return backend


def is_triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def is_interpreter_requested() -> bool:
    """Return whether every op runs its Triton kernels in the interpreter."""
    value = os.environ.get("TRITON_INTERPRET", "").lower()
    is_interpreted = value in ("1", "true", "on", "yes", "y")  # as Triton parses it
    return is_interpreted and get_requested_backend() == "triton"


def check_backend(package: Path | str, backend: str) -> None:
    """Raise GradsmithError if `GRADSMITH_BACKEND` requests another than `backend`."""
    requested = get_requested_backend()
    if requested in (None, backend):
        return
    if requested == "cpp":
        reason = "has no up-to-date C++ build. Run `gradsmith build` on it"
    elif not is_triton_installed():
        reason = "needs Triton, which is not installed"
    else:
        reason = (
            "has no checked Triton kernels. Run `gradsmith generate` and "
            "`gradsmith build` on a machine with a GPU, or set TRITON_INTERPRET=1"
        )
    raise GradsmithError(f"GRADSMITH_BACKEND is {requested}, but {package} {reason}.")


def get_record_path(package: Path) -> Path:
    return get_build_directory(package) / _RECORD_NAME


def write_checked_kernels(package: Path, kernels: Mapping[str, list[str]]) -> None:
    """Enable the named `kernels` of each operator, until the code of any changes."""
    record = {"digest": _compute_source_digest(package), "kernels": kernels}
    write_atomically(get_record_path(package), json.dumps(record))


def read_checked_kernels(package: Path) -> dict[str, list[str]] | None:
    """Return what `write_checked_kernels` wrote. Warn if it is stale, and return None."""
    path = get_record_path(package)
    if not path.is_file():
        return None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        record = json.loads(path.read_bytes())
        if record["digest"] == _compute_source_digest(package):
            return dict(record["kernels"])
    warnings.warn(
        f"the Triton kernels of {package} or their runtime changed since they were "
        "checked. CUDA tensors run unfused until you run `gradsmith build` with a GPU.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _compute_source_digest(package: Path) -> str:
    paths = [*package.glob("triton/*.py"), *Path(__file__).parent.rglob("*.py")]
    return compute_digest(*sorted(path.read_text("utf-8") for path in paths))
