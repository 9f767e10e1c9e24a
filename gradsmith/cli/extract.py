"""`gradsmith extract`: write the training graphs of models as a data set."""

import argparse

from gradsmith.extract.driver.runner import (
    DEFAULT_SUBGRAPH_SIZES,
    DEFAULT_TIME_LIMIT,
    extract,
)
from gradsmith.extract.driver.store import LAYOUTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a GraphNet sample, a tree or list file of them, a .pt2 file, or "
        "FILE.py:FUNCTION. Loading a source executes its code",
    )
    add_argument(
        "-o", "--output", required=True, metavar="DIR", help="the output directory"
    )
    add_argument(
        "--layout", choices=LAYOUTS, default=LAYOUTS[0], help="default: %(default)s"
    )
    add_argument(
        "--subgraphs",
        type=lambda text: text.replace(",", " ").split(),
        default=[],
        metavar="typical,fusible",
        help="also write these kinds of subgraph",
    )
    add_argument(
        "--subgraph-sizes",
        type=int,
        nargs=2,
        default=DEFAULT_SUBGRAPH_SIZES,
        metavar=("MIN", "MAX"),
        help="the number of ops in a typical subgraph (default: {} {})".format(
            *DEFAULT_SUBGRAPH_SIZES
        ),
    )
    for flag, help_text in (
        ("verify", "also run on sampled inputs, and compare with eager autograd"),
        ("training", "switch dropout and batch norm to training behaviour"),
        ("primitives", "write graphs of primitive ops only"),
        ("strict", "fail a sample that has an op with no rule"),
        ("redo", "do not resume: replace the output of previous runs"),
    ):
        add_argument(f"--{flag}", action="store_true", help=help_text)
    add_argument(
        "-j",
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="worker processes (default: 1)",
    )
    add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    add_argument(
        "--time-limit",
        type=float,
        default=DEFAULT_TIME_LIMIT,
        metavar="SECONDS",
        help="the timeout for each sample (default: %(default)g)",
    )


def run(arguments: argparse.Namespace) -> int:
    options = {name: value for name, value in vars(arguments).items() if name != "run"}
    report = extract(**options)
    print(report.table())
    return 1 if report.failures else 0
