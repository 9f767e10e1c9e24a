"""`gradsmith check`"""

import argparse
import sys

from gradsmith.codegen.driver.check import check_specs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "specs", nargs="+", metavar="SPEC", help="a YAML file or directory"
    )


def run(arguments: argparse.Namespace) -> int:
    catalog = check_specs(arguments.specs)
    diagnostics, errors = catalog.diagnostics.get_all(), catalog.diagnostics.errors
    for diagnostic in diagnostics:
        print(diagnostic, file=sys.stderr)
    entry_count = len(list(catalog.iter_entries())) + len(catalog.invalid_entries)
    warning_count = len(diagnostics) - len(errors)
    print(f"entries: {entry_count}, errors: {len(errors)}, warnings: {warning_count}")
    return 1 if errors else 0
