"""Pytest marks and parameters for the two backends of a generated package."""

import shutil

import pytest

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
BACKENDS = ["python", pytest.param("cpp", marks=needs_compiler)]
