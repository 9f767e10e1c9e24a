"""Runs the kernel tests in a process of their own: Triton reads its mode when imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gradsmith.gpu.selection import is_triton_installed


@pytest.mark.skipif(not is_triton_installed(), reason="Triton is not installed")
def test_kernels_match_eager_in_the_interpreter():
    environment = {**os.environ, "GRADSMITH_BACKEND": "triton", "TRITON_INTERPRET": "1"}
    names = "kernel_tests.py", "native_node_tests.py"
    paths = map(Path(__file__).with_name, names)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
