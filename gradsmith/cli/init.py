"""`gradsmith init`"""

import argparse
from pathlib import Path

from gradsmith.project.scaffold import create_project, find_source_url


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        type=Path,
        metavar="NAME",
        help="the project's directory, which also names its package",
    )
    parser.add_argument(
        "--source",
        metavar="URL",
        help="where pip finds gradsmith (default: where this copy was installed from)",
    )


def run(arguments: argparse.Namespace) -> int:
    source_url = arguments.source or find_source_url()
    package = create_project(arguments.directory, source_url)
    print(f"wrote {arguments.directory}, with the package {package.name}")
    print("Edit opspecs/ops.yaml, then run `make test` or `pip install .` there.")
    if "file:" in source_url.partition("//")[0]:
        print(
            f"pyproject.toml requires gradsmith at {source_url}. Replace that with a "
            "URL that CI and your users can reach."
        )
    return 0
