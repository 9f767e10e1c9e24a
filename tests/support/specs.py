"""Small specs, and helpers that run the generator on them."""

import textwrap

from gradsmith.codegen.driver.check import check_specs
from gradsmith.codegen.driver.generate import generate_package

SQUARE = """\
- op: square
  args: (Tensor x)
  composite: out = x * x
"""
CUBE = """\
- op: cube
  args: (Tensor x)
  composite: out = x * x * x
  backward: cube_grad

- backward_op: cube_grad
  composite: x_grad = out_grad * x * x * 3
"""


def format_op_spec(formula, args="(Tensor x)", name="f", extra=""):
    """Return an op entry whose `formula` starts at line 4, column 5."""
    body = textwrap.indent(formula, "    ")
    return f"- op: {name}\n  args: {args}\n  composite: |\n{body}\n{extra}"


def format_gradient_spec(formula, args="(Tensor x)", extra=""):
    """Return an op and a rule whose gradient `formula` starts at line 8, column 5."""
    rule = (
        f"- backward_op: f_grad\n  composite: |\n{textwrap.indent(formula, '    ')}\n"
    )
    return (
        format_op_spec("out = x * x", args, extra="  backward: f_grad\n") + rule + extra
    )


def write_file(directory, text, name="ops.yaml"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def collect_diagnostics(directory, text):
    return check_specs([write_file(directory, text)]).diagnostics.get_all()


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def generate_files(directory, text, **options):
    generate_package([write_file(directory, text)], directory / "pkg", **options)
    return read_files(directory / "pkg")
