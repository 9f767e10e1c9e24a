"""Finds and reads spec files."""

from collections.abc import Iterable
from pathlib import Path

from gradsmith import opspecs
from gradsmith.codegen.spec.diagnostics import (
    DiagnosticEngine,
    Location,
    Source,
    make_error,
)
from gradsmith.errors import GradsmithError

MAX_FILE_BYTES = 16 * 2**20
LIBRARY_DIRECTORY = Path(opspecs.__file__).parent
#: The built-in spec sets, in resolution order: operator namespace -> subdirectory.
LIBRARY_SETS = {"gradsmith": "fused", "gradsmith_aten": "aten"}
FUSED_SET, ATEN_SET = LIBRARY_SETS
#: Helpers that define PyTorch's Python functions. No package is generated from them.
TORCH_SET = "torch"
_SET_DIRECTORIES = {**LIBRARY_SETS, TORCH_SET: "torch"}
_SPEC_SUFFIXES = (".yaml", ".yml")


def get_fallback_namespaces(namespace: str) -> list[str]:
    """Return the built-in sets that specs in `namespace` may call, in lookup order."""
    names = [FUSED_SET, TORCH_SET, ATEN_SET]
    return names[names.index(namespace) + 1 :] if namespace in names else names


def read_library(namespace: str) -> list[Source]:
    return read_sources([LIBRARY_DIRECTORY / _SET_DIRECTORIES[namespace]])


def read_sources(paths: Iterable[str | Path]) -> list[Source]:
    """Read each spec file in or under `paths` once, and return them sorted by name.

    Raise `GradsmithError` for a missing path, and `SpecError` for unreadable files.
    """
    files_by_resolved_path: dict[Path, tuple[str, Path]] = {}
    for root in map(Path, paths):
        for name, path in _find_spec_files(root):
            files_by_resolved_path.setdefault(path.resolve(), (name, path))
    diagnostics, sources = DiagnosticEngine(), []
    for name, path in sorted(files_by_resolved_path.values()):
        with diagnostics.collect_errors():
            sources.append(_read_source(path, name))
    diagnostics.raise_errors()
    return sources


def _find_spec_files(root: Path) -> list[tuple[str, Path]]:
    """Return the relative name and the path of each spec file that is not hidden."""
    if root.is_file():
        return [(root.name, root)]
    if not root.is_dir():
        raise GradsmithError(f"{root}: no such file or directory")
    files = [
        (path.relative_to(root).as_posix(), path)
        for path in root.rglob("*")
        if path.suffix.lower() in _SPEC_SUFFIXES
        and path.is_file()
        and not any(segment.startswith(".") for segment in path.relative_to(root).parts)
    ]
    if not files:
        raise GradsmithError(f"{root}: this directory contains no .yaml or .yml file")
    return files


def _read_source(path: Path, name: str) -> Source:
    empty_source = Source(str(path), name, "")
    if path.stat().st_size > MAX_FILE_BYTES:
        message = f"the file is larger than {MAX_FILE_BYTES >> 20} MiB"
        raise make_error(Location(empty_source), message, "split it into several files")
    try:
        return Source(str(path), name, path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise make_error(
            Location(empty_source, line), "the file is not UTF-8", "save it as UTF-8"
        ) from None
