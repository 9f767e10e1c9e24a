"""The graph examples run, and their results match eager."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from examples import demo, second_order
from examples.export import export_step
from tests.support.backends import needs_compiler

EXPORT_DIRECTORY = Path(export_step.__file__).parent


def test_demo():
    assert demo.main() < 1e-6


def test_second_derivatives_follow_eager():
    actual, eager = second_order.main(steps=60)
    assert_close(actual, eager)
    assert actual[-1] < actual[0] / 10


def assert_losses_follow_the_step(command):
    """Run `command`, whose last 20 lines are losses."""
    lines = subprocess.check_output(command, text=True).split()
    step = export_step.build_step()
    expected = [step(export_step.make_tokens()).item() for _ in range(20)]
    assert_close(list(map(float, lines[-20:])), expected, rtol=1e-3, atol=1e-4)
    assert expected[-1] < expected[0] / 10


def test_onnx_runtime_trains_without_torch(tmp_path):
    for package in ("onnxruntime", "onnxscript"):
        pytest.importorskip(package)
    export_step.main(tmp_path / "step.onnx")
    script = EXPORT_DIRECTORY / "train_onnx.py"
    assert_losses_follow_the_step([sys.executable, script, tmp_path / "step.onnx"])


@needs_compiler
@pytest.mark.slow
def test_aot_inductor_trains_without_python(tmp_path):
    export_step.main(tmp_path / "step.pt2")
    variables = [f"TORCH={Path(torch.__file__).parent}", f"OUT={tmp_path / 'train'}"]
    assert_losses_follow_the_step(
        ["make", "-sC", EXPORT_DIRECTORY, f"STEP={tmp_path / 'step.pt2'}", *variables]
    )
