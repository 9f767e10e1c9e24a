"""`gradsmith view`: visualizes a saved program, a sample, an extracted pair or an op."""

import argparse
from functools import partial
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a .pt2 file, a sample directory, either directory of an extracted pair, "
        "or the name of an op. A sample's model.py is executed",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="a .svg, .png, .dot, .json or .txt file (default: open Model Explorer)",
    )
    parser.add_argument(
        "--backward",
        action="store_true",
        help="build and show the training graphs of a .pt2 file or a sample",
    )
    parser.add_argument(
        "--primitives", action="store_true", help="lower to the primitive set"
    )
    parser.add_argument(
        "--depth",
        type=int,
        metavar="N",
        help="in an image, collapse the modules at depth N (default: chosen by graph size)",
    )
    parser.add_argument(
        "--focus",
        metavar="NAME",
        help="in an image, draw only this module, or this node and its neighbors",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=0,
        help="the port of Model Explorer on 127.0.0.1 (default: any free port)",
    )


def run(arguments: argparse.Namespace) -> int:
    # These modules import torch, which `--help` does not need.
    from gradsmith.view.readers.cli_sources import read_source
    from gradsmith.view.renderers.formats import show_diagram

    read_graph = partial(
        read_source, arguments.source, arguments.backward, arguments.primitives
    )
    if path := show_diagram(
        read_graph, arguments.output, arguments.depth, arguments.focus, arguments.port
    ):
        print(f"wrote {path}")
    return 0
