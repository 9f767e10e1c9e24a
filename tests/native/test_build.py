"""Builds and loads a package's C++ through the command line."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from benchmarks.support.packages import import_package, write_package
from gradsmith.cli import main
from gradsmith.native import library
from tests.support.backends import needs_compiler
from tests.support.corruption import corrupt_file

SPECS = """
- op: scale
  args: (Tensor x)
  composite: out = x * {factor}
"""
ROOT = Path(__file__).parents[2]


def test_python_backend_works_without_a_compiler(tmp_path, monkeypatch, capsys):
    path = write_package(tmp_path, "uncompiled", SPECS.format(factor=3))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["build", str(path)]) == 1
    assert "no C++ compiler `no-such-compiler`" in capsys.readouterr().err
    package = import_package(path)
    assert (package.backend, package.scale(torch.ones(())).item()) == ("python", 3)


@needs_compiler
def test_damaged_library_is_replaced(tmp_path):
    directory = tmp_path / "a directory with $ and spaces"
    directory.mkdir()
    path = write_package(directory, "rebuilt", SPECS.format(factor=4))
    assert main(["build", str(path)]) == 0
    corrupt_file(library.find_library(path), "truncated")
    with pytest.warns(RuntimeWarning, match="is damaged.*`gradsmith build"):
        package = import_package(path)
    assert (package.backend, package.scale(torch.ones(())).item()) == ("python", 4)
    assert main(["build", str(path)]) == 0
    package = import_package(path)
    assert (package.backend, package.scale(torch.ones(())).item()) == ("cpp", 4)


@needs_compiler
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.slow
def test_the_libtorch_example_runs_without_python(tmp_path):
    variables = [f"TORCH={Path(torch.__file__).parent}", f"OUT={tmp_path / 'example'}"]
    environment = {"PATH": os.environ["PATH"]}
    result = subprocess.run(
        ["make", "-C", ROOT / "examples/libtorch", *variables],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert "matches the closed form: yes" in result.stdout, result.stderr
