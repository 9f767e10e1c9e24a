"""A PyTorch that differs from the tested one gives one error that names the difference."""

import ast
import json
import subprocess
import sys

import pytest
import torch

import gradsmith
from benchmarks.support.packages import make_package
from gradsmith.cli import main
from gradsmith.errors import IncompatibleTorchError
from gradsmith.graph.ir.operators import Operator
from gradsmith.internals import compatibility
from gradsmith.internals.patching import replace_attribute
from tests.internals import torch_api

RECORDED = json.loads(torch_api.API_PATH.read_bytes())


def test_recorded_api_is_up_to_date():
    actual = torch_api.describe_api()
    if actual["tested_version"] != RECORDED["tested_version"]:
        pytest.skip("the installed torch is not the recorded version")
    assert actual == RECORDED, "run `make torch-api`"


def test_every_private_attribute_in_internals_is_checked():
    checked = {segment for name in RECORDED["names"] for segment in name.split(".")}
    used = {
        node.attr
        for tree in torch_api.parse_internals()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and torch_api.is_private(node.attr)
        and ast.unparse(node.value) not in ("self", "sys")
    }
    assert used - checked == torch_api.UNCHECKED_ATTRIBUTES


def test_first_use_reports_all_missing_names_in_one_error():
    program = (
        "import torch, gradsmith\n"
        "del torch._C._DisableAutocast, torch.compiler._compile_session_context\n"
        "try: gradsmith.build_backward\n"
        "except gradsmith.GradsmithError as error: print(error)"
    )
    message = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "torch._C._DisableAutocast does not exist" in message
    assert "torch.compiler._compile_session_context does not exist" in message
    assert f"tested with torch {RECORDED['tested_version']}" in message


def test_changed_parameters_are_reported(monkeypatch):
    monkeypatch.setattr(torch.compiler, "_compile_session_context", lambda flag: None)
    with pytest.raises(IncompatibleTorchError, match=r"takes \(flag\), expected \(\)"):
        compatibility.check_names()
    monkeypatch.setattr(torch.compiler, "_compile_session_context", lambda flag=1: None)
    compatibility.check_names()


def test_removed_operator_is_reported(monkeypatch):
    monkeypatch.setitem(compatibility._EXPECTED["schemas"], "aten::removed", "")
    with pytest.raises(IncompatibleTorchError, match="aten::removed does not exist"):
        compatibility.check_names()


def test_changed_schema_stops_only_the_code_that_calls_it(monkeypatch, tmp_path):
    schemas = compatibility._EXPECTED["schemas"]
    monkeypatch.setitem(
        schemas, "aten::sinh", "aten::sinh(Tensor self, int n) -> Tensor"
    )
    Operator(torch.ops.aten.cosh.default)
    with pytest.raises(IncompatibleTorchError, match=r"aten::sinh\(Tensor self\)"):
        Operator(torch.ops.aten.sinh.default)
    specs = "- op: f\n  args: (Tensor x)\n  composite: out = sinh(x)\n"
    with pytest.raises(IncompatibleTorchError, match=r"aten::sinh\(Tensor self\)"):
        make_package(tmp_path, "changed_schema_ops", specs)


def test_patch_of_absent_attribute_raises():
    with (
        pytest.raises(IncompatibleTorchError, match="torch.compiler._absent"),
        replace_attribute(torch.compiler, "_absent", True),
    ):
        pass
    assert not hasattr(torch.compiler, "_absent")


def test_version_option_prints_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"gradsmith {gradsmith.__version__}\n"
