"""Gradient edge cases from the shared directory match eager. Skipped if it is absent."""

import os
import runpy
from pathlib import Path

import pytest

from tests.support.compare import assert_matches_eager

SHARED_DIRECTORY = Path(
    os.environ.get("GRADSMITH_SHARED", Path(__file__).parents[3] / "shared")
)
CASES_PATH = SHARED_DIRECTORY / "gradient_cases.py"
CASES = runpy.run_path(str(CASES_PATH))["CASES"] if CASES_PATH.exists() else []


@pytest.mark.parametrize("primitives", [False, True])
@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case_matches_eager(case, primitives):
    assert_matches_eager(case["fn"], case["inputs"](), primitives=primitives)
