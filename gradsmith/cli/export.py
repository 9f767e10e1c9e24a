"""`gradsmith export`: writes the training graphs of a source as `.pt2` or ONNX."""

import argparse
from pathlib import Path

from gradsmith.errors import GradsmithError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a .pt2 file, a sample directory or the name of an op. A sample's model.py "
        "is executed",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        required=True,
        help="a .pt2 or .onnx file",
    )
    parser.add_argument(
        "--primitives",
        action="store_true",
        help="lower to the primitive set, as an .onnx file always is",
    )


def run(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    if output.suffix.lower() not in (".pt2", ".onnx"):
        raise GradsmithError(f"{output}: the output must end in .pt2 or .onnx")
    # This module imports torch, which `--help` does not need.
    from gradsmith.view.readers.cli_sources import build_source_graphs

    graphs = build_source_graphs(arguments.source, arguments.primitives)
    if output.suffix.lower() == ".pt2":
        graphs.save(output)
    else:
        graphs.export_onnx(output)
    print(f"wrote {output}")
    return 0
