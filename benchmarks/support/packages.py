"""Generates, builds and imports op packages, for benchmarks and tests."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from gradsmith.codegen.driver.generate import generate_package
from gradsmith.native.build import build_library


def write_package(output_directory: Path, name: str, specs: str) -> Path:
    """Generate package `name` from the YAML text `specs`, and return its path."""
    (output_directory / f"{name}.yaml").write_text(specs, encoding="utf-8")
    generate_package([output_directory / f"{name}.yaml"], output_directory / name)
    return output_directory / name


def import_package(path: Path) -> ModuleType:
    """Import the package at `path`, replacing any loaded package of the same name."""
    for module_name in list(sys.modules):
        if module_name.split(".")[0] == path.name:
            del sys.modules[module_name]
    sys.path.insert(0, str(path.parent))
    try:
        importlib.invalidate_caches()
        return importlib.import_module(path.name)
    finally:
        sys.path.remove(str(path.parent))


def make_package(
    output_directory: Path, name: str, specs: str, backend: str = "python"
) -> ModuleType:
    """Generate and import a package. For the "cpp" `backend`, compile it first."""
    path = write_package(output_directory, name, specs)
    if backend == "cpp":
        build_library(path, unity=True)
    package = import_package(path)
    assert package.backend == backend
    return package
