"""The programs of ../shared/capture_cases give eager's results, where they are present."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from gradsmith import GradsmithError

DIRECTORY = Path(__file__).parents[3] / "shared" / "capture_cases"
#: This one makes 1,500 builds. The directory's run.py runs it.
SLOW_CASES = {"keyboard_interrupt_during_build"}

if not DIRECTORY.is_dir():
    pytest.skip(f"{DIRECTORY} is absent", allow_module_level=True)

with pytest.MonkeyPatch.context() as patch:
    patch.setattr(sys, "dont_write_bytecode", True)
    patch.syspath_prepend(DIRECTORY)
    import harness

    for path in sorted(DIRECTORY.glob("cases_*.py")):
        runpy.run_path(str(path))

RUNS = [
    (name, mode)
    for name, case in harness.CASES.items()
    if name not in SLOW_CASES
    for mode in case.modes
]


@pytest.mark.parametrize(("name", "mode"), RUNS)
def test_case_matches_eager(name, mode):
    case = harness.CASES[name]
    if mode == "compile":
        torch.compiler.reset()
    expected = harness.run_case(case.function, "eager")
    try:
        actual = harness.run_case(case.function, mode)
    except GradsmithError:
        if case.must_run:
            raise
    else:
        harness.assert_same_result(actual, expected)
