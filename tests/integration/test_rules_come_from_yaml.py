"""Gradients come from the YAML rules, not from PyTorch's autograd formulas."""

import subprocess
import sys

from benchmarks.support.packages import write_package
from gradsmith.codegen.spec.source_files import LIBRARY_DIRECTORY

SCRIPT = """
import torch, gradsmith

def compute_gradient():
    x = torch.zeros((), requires_grad=True)
    return torch.autograd.grad(gradsmith.build_backward(torch.sin, (x,), strict=True).module()(x), x)[0]

original_gradient = compute_gradient()
import edited
print(original_gradient.item(), compute_gradient().item())
"""


def test_edited_rule_changes_built_gradient(tmp_path):
    specs = (LIBRARY_DIRECTORY / "aten/elementary.yaml").read_text()
    rule = "x_grad = out_grad * conj(cos(x))"
    assert rule in specs
    write_package(tmp_path, "edited", specs.replace(rule, f"{rule} * 3"))
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.split() == ["1.0", "3.0"], result.stderr
