"""`gradsmith schema`"""

import argparse
import json

from gradsmith.codegen.spec.json_schema import build_json_schema


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Save the schema to a file, and set it as your editor's YAML schema."
    )


def run(arguments: argparse.Namespace) -> int:
    print(json.dumps(build_json_schema(), indent=2))
    return 0
