"""Backend selection, the build's check of the kernels, and compilation without a GPU."""

import sys

import pytest
import torch

from benchmarks.support.packages import import_package, write_package
from gradsmith.cli import main
from gradsmith.errors import GradsmithError
from gradsmith.gpu import selection
from tests.support.specs import SQUARE

needs_triton = pytest.mark.skipif(
    not selection.is_triton_installed(), reason="Triton is not installed"
)


@pytest.fixture
def package_path(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADSMITH_BACKEND", "")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    return write_package(tmp_path, "selected_ops", SQUARE)


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("cpp", r"no up-to-date C\+\+ build"),
        pytest.param("triton", "no checked Triton kernels", marks=needs_triton),
        ("cuda", "must be one of python, cpp, triton"),
    ],
)
def test_unavailable_backend_is_an_error(package_path, monkeypatch, backend, message):
    monkeypatch.setenv("GRADSMITH_BACKEND", backend)
    with pytest.raises(GradsmithError, match=message):
        import_package(package_path)


@needs_triton
def test_kernels_are_enabled_until_their_code_changes(package_path, monkeypatch):
    assert import_package(package_path).backend == "python"
    names = {"selected_ops::square": ["square_forward_kernel"]}
    selection.write_checked_kernels(package_path, names)
    package = import_package(package_path)
    assert package.backend == "triton"
    assert package.square(torch.tensor([3.0])).item() == 9
    assert "selected_ops.triton.square" not in sys.modules
    monkeypatch.setenv("GRADSMITH_BACKEND", "python")
    assert import_package(package_path).backend == "python"
    monkeypatch.setenv("GRADSMITH_BACKEND", "")
    with open(package_path / "triton/square.py", "a") as module:
        module.write("# edited\n")
    with pytest.warns(RuntimeWarning, match="changed since they were checked"):
        assert import_package(package_path).backend == "python"


@needs_triton
def test_build_reports_registers_without_a_gpu(package_path, capsys):
    assert main(["build", str(package_path), "--target", "cuda:90"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines] == [
        "square_forward_kernel:",
        "square_backward_kernel:",
    ]
    assert all(line.endswith("registers, 0 bytes spilled") for line in lines)
    assert main(["build", str(package_path), "--target", "h100"]) == 1
    assert "expected a name such as cuda:90" in capsys.readouterr().err
