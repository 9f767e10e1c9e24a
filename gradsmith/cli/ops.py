"""`gradsmith ops`: lists the ops of generated packages."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from gradsmith import generated
from gradsmith.codegen.driver.output_directory import read_op_metadata
from gradsmith.codegen.spec.source_files import LIBRARY_SETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "packages",
        nargs="*",
        type=Path,
        metavar="DIR",
        help="a generated package (default: the built-in ones)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Print a table with one row for each op, followed by its fusion status."""
    built_in_directories = [
        Path(generated.__path__[0], name) for name in LIBRARY_SETS.values()
    ]
    directories = arguments.packages or built_in_directories[::-1]
    ops = [op for directory in directories for op in read_op_metadata(directory)["ops"]]
    rows = [("op", "gradient", "through", "order", "spec"), *map(_format_row, ops)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    fusions = [{}, *map(_collect_fusion_statuses, ops)]
    for row, fusion in zip(rows, fusions, strict=True):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
        for phase, status in fusion.items():
            print(f"    {phase}: {status}")
    kind_counts = Counter(op["gradient"] for op in ops).most_common()
    totals = ", ".join(f"{count} {kind}" for kind, count in kind_counts)
    print(f"\n{len(ops)} ops: {totals}")
    return 0


def _collect_fusion_statuses(op: dict[str, Any]) -> dict[str, str]:
    statuses: dict[str, str] = op.get("fusion", {})
    return statuses | {
        f"{phase} on a GPU": f"not fused: {reason}"
        for phase, reason in op.get("without_triton", {}).items()
    }


def _format_row(op: dict[str, Any]) -> tuple[str, ...]:
    forms = [form for form in ("kernel", "composite") if op.get(f"gradient_{form}")]
    gradient = op["gradient"] + (", surrogate" if op.get("surrogate") else "")
    order = str(op["max_order"] or "any") if "max_order" in op else ""
    return op["operator"], gradient, ", ".join(forms), order, op["source"]
