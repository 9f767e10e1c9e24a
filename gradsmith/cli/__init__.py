"""The `gradsmith` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`.
Only the selected subcommand is imported.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from gradsmith.errors import GradsmithError
from gradsmith.version import __version__

COMMANDS = {
    "init": "write a project that builds a wheel of your ops",
    "check": "report every error in spec files",
    "generate": "write the package for spec files",
    "verify": "test every op's gradient numerically",
    "schema": "print the JSON Schema of spec files, for editors",
    "build": "compile the C++ of a generated package",
    "ops": "list the supported ops and their gradient rules",
    "extract": "write the training graphs of models as a data set",
    "export": "write the training graphs of a model as a .pt2 or ONNX file",
    "view": "show a model, a sample, an extracted pair or an op's gradient",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (default: `sys.argv`), and return its exit status."""
    command_line = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="gradsmith", description="Write an op and its gradient once, in YAML."
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {__version__}"
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if command_line[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(command_line)
    try:
        return int(arguments.run(arguments))
    except BrokenPipeError:
        sys.stdout = None  # The reader closed the pipe, so skip the final flush.
        return 1
    except (GradsmithError, OSError) as error:
        has_location = hasattr(error, "diagnostics")
        print(error if has_location else f"gradsmith: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
