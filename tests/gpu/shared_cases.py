"""Loads the formula cases of the directory ../shared, which is not part of the project."""

import functools
import importlib
import runpy
import sys
from pathlib import Path

import yaml

from gradsmith.codegen.driver.generate import generate_package

DIRECTORY = Path(__file__).parents[3] / "shared/formula_cases"


@functools.cache
def load_cases():
    """Return each case by name. There are none if the directory is absent."""
    if not DIRECTORY.is_dir():
        return {}
    sys.path.insert(0, str(DIRECTORY))
    try:
        for path in sorted(DIRECTORY.glob("cases_*.py")):
            runpy.run_path(str(path))
        return importlib.import_module("harness").CASES
    finally:
        sys.path.remove(str(DIRECTORY))


def write_case_package(output_directory):
    """Generate a package from the cases that are valid formulas, and return its path."""
    names = list(load_cases())
    entries = list(map(sys.modules["harness"].make_entry, names))
    spec_path = output_directory / "cases.yaml"
    spec_path.write_text(yaml.safe_dump(entries, sort_keys=False))
    generate_package([spec_path], output_directory / "case_ops", skip_invalid=True)
    return output_directory / "case_ops"
