"""PyTorch's private names stay in gradsmith/internals/."""

import ast
import re

from tests.internals.torch_api import ROOT

PRIVATE_NAME = re.compile(r"^torch(?!\.ops\.)(\.\w+)*\._[A-Za-z]")


def iterate_dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_private_names_of_torch_are_only_in_internals():
    paths = set(ROOT.glob("gradsmith/**/*.py")) - set(ROOT.glob("*/internals/*.py"))
    assert paths
    assert not {
        f"{path.relative_to(ROOT)}: {name}"
        for path in paths
        for name in iterate_dotted_names(path)
        if PRIVATE_NAME.match(name)
    }
