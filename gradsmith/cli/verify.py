"""`gradsmith verify`: tests the gradients of a generated package."""

import argparse
import importlib
import sys
from collections import Counter
from pathlib import Path

from gradsmith.errors import GradsmithError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", type=Path, metavar="DIR", help="a generated package")
    parser.add_argument(
        "--op",
        action="append",
        default=[],
        metavar="NAME",
        help="only this op, or those that match a pattern such as 'conv*'; repeatable",
    )
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="modules",
        metavar="MODULE",
        help="first import this module, which registers kernels or rules; repeatable",
    )
    parser.add_argument(
        "--samples", type=int, metavar="N", help="stop after N inputs of each op"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="the seed of the random inputs"
    )
    parser.add_argument(
        "--device", default="cpu", help="run the checks on this device, such as cuda"
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="list each op's checks and inputs"
    )


def run(arguments: argparse.Namespace) -> int:
    """Print the result of each op. Return 1 if any failed or was not tested, else 0."""
    from gradsmith.verify import Status, Verification

    if arguments.samples is not None and arguments.samples < 1:
        raise GradsmithError(f"--samples must be at least 1, got {arguments.samples}")
    sys.path += [str(Path.cwd()), str(arguments.package.resolve().parent)]
    for module in arguments.modules:
        try:
            importlib.import_module(module.removesuffix(".py"))
        except ImportError as error:
            raise GradsmithError(f"--import {module}: {error}") from None
    verification = Verification(
        arguments.package,
        arguments.op,
        arguments.samples,
        arguments.seed,
        arguments.device,
        isolate=True,
    )
    status_counts: Counter[Status] = Counter()
    has_failure = False
    for metadata in verification.ops:
        # Print the name first, so that it is visible if a wrapped kernel crashes.
        print(f"{metadata['name']}: ", end="", flush=True)
        result = verification.verify_op(metadata)
        print(result.format_summary(arguments.verbose))
        status_counts[result.status] += 1
        has_failure |= result.is_failure
    totals = [
        f"{status.value}: {status_counts[status]}"
        for status in Status
        if status_counts[status]
    ]
    print("", *verification.notes, sep="\n")
    print(", ".join([f"ops: {status_counts.total()}", *totals]))
    return int(has_failure)
