"""`gradsmith build`"""

import argparse
import os
import sys
from contextlib import AbstractContextManager
from importlib import resources
from pathlib import Path

from gradsmith.cli.signals import exit_on_sigterm
from gradsmith.codegen.driver.output_directory import read_manifest
from gradsmith.errors import BuildError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection = parser.add_mutually_exclusive_group(required=True)
    selection.add_argument(
        "package", nargs="?", type=Path, metavar="DIR", help="a generated package"
    )
    selection.add_argument(
        "--built-in", action="store_true", help="build the ops of gradsmith.ops"
    )
    parser.add_argument(
        "--target",
        action="append",
        metavar="GPU",
        help="only compile the Triton kernels for a GPU such as cuda:90, cuda:80 or "
        "hip:gfx942, and report their registers and spills; this needs no GPU",
    )


@exit_on_sigterm()
def run(arguments: argparse.Namespace) -> int:
    package = arguments.package or Path(
        str(resources.files("gradsmith.generated")), "fused"
    )
    read_manifest(package)  # Reject an invalid directory before importing torch.

    if arguments.target:
        return _report_resources(package, arguments.target)

    from gradsmith.native.build import build_library

    # The Triton kernels come first, because they do not need the C++.
    has_gpu = _can_run_triton(package)
    failure_count = _check_triton_kernels(package) if has_gpu else 0
    try:
        print(f"{build_library(package, show_progress=True)} is up to date")
    except BuildError as error:
        if not has_gpu:
            raise
        message = f"CPU tensors run unfused, because the C++ was not built: {error}"
        print(f"warning: {message}", file=sys.stderr)
    return int(failure_count > 0)


def _can_run_triton(package: Path) -> bool:
    import torch

    from gradsmith.gpu.selection import is_triton_installed

    has_kernels = (package / "triton/__init__.py").is_file()
    return has_kernels and torch.cuda.is_available() and is_triton_installed()


def _use_python_backend() -> AbstractContextManager[object]:
    """The package must load without a build, and its kernels must be compiled."""
    from unittest import mock

    return mock.patch.dict(os.environ, GRADSMITH_BACKEND="python", TRITON_INTERPRET="0")


def _check_triton_kernels(package: Path) -> int:
    """Enable the kernels that match their composites. Return the number of failed ops."""
    from gradsmith.verify.triton_check import enable_checked_kernels

    with _use_python_backend():
        results = enable_checked_kernels(package, "cuda")
    for result in results:
        print(result.format_summary())
    return sum(result.failure is not None for result in results)


def _report_resources(package: Path, target_names: list[str]) -> int:
    from gradsmith.verify.triton_resources import measure_resources

    with _use_python_backend():
        for usage in measure_resources(package, target_names):
            print(usage.format_summary(), flush=True)
    return 0
