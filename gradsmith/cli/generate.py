"""`gradsmith generate`"""

import argparse
import atexit
import gc
import sys

from gradsmith.cli.signals import exit_on_sigterm
from gradsmith.codegen.driver.generate import generate_package


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "specs", nargs="+", metavar="SPEC", help="a YAML file or directory"
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="the package to write"
    )
    parser.add_argument(
        "--namespace", help="the NAME of torch.ops.NAME (default: the name of DIR)"
    )
    parser.add_argument(
        "--check", action="store_true", help="write nothing; show any drift and exit 1"
    )
    parser.add_argument(
        "--skip-invalid",
        action="store_true",
        help="skip, and list, the entries that have errors",
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="overwrite or delete generated files that were edited",
    )


@exit_on_sigterm()
def run(arguments: argparse.Namespace) -> int:
    # The garbage collection at exit would add about 10% to the run time.
    atexit.register(gc.freeze)
    output = arguments.output
    changes = generate_package(
        arguments.specs,
        output,
        arguments.namespace,
        arguments.check,
        arguments.skip_invalid,
        arguments.force,
    )
    diagnostics, skipped_entries, external_op_count = changes.summary
    for diagnostic in diagnostics:
        print(diagnostic, file=sys.stderr)
    if skipped_entries:
        print(f"left out: {', '.join(skipped_entries)}")
    if external_op_count:
        print(
            f"ops whose kernel is not PyTorch's, with makers only: {external_op_count}"
        )
    if not changes.differing:
        print(f"{output} is up to date")
    elif arguments.check:
        sys.stdout.writelines(changes.format_diff())
        for name in changes.edited:
            print(f"edited, and needs --force: {name}")
        print(f"{output} is out of date: run the same command without --check")
        return 1
    else:
        removed_count = sum(new is None for _, new in changes.differing.values())
        written_count = len(changes.differing) - removed_count
        print(f"{output}: files written: {written_count}, removed: {removed_count}")
    if changes.backup_directory:
        print(
            f"warning: {output} had no digests to check these files for edits: "
            f"{', '.join(changes.unverified)}. Their previous contents are in "
            f"{changes.backup_directory}; delete it if you had not edited them.",
            file=sys.stderr,
        )
    return 0
