"""Builds the libraries of a generated package."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from gradsmith.errors import BuildError
from gradsmith.filesystem import remove_temporary_files, write_atomically
from gradsmith.native import checksums, toolchain
from gradsmith.native.build_record import BuildRecord
from gradsmith.native.library import get_build_directory, is_built_in
from gradsmith.native.ninja_build import NinjaBuild
from gradsmith.native.translation_units import plan_translation_units

#: The intermediates that earlier versions kept in the build directory.
_OBSOLETE_PATTERNS = ("*.o", "*.o.*", "ops.h*", "rules.h*", ".ninja_*", "build.ninja")


def build_library(
    package: Path,
    show_progress: bool = False,
    unit: str | None = None,
    unity: bool = False,
) -> Path:
    """Build the library of `package` for this CPU if needed, and return its path.

    With `unit`, link only that translation unit of makers for PyTorch's ops. With
    `unity`, compile several ops at a time, which makes a full build faster and a rebuild
    slower. Raise `BuildError` if there is no compiler or compilation fails.
    """
    toolchain.get_compiler_command()
    directory = get_build_directory(package)
    directory.mkdir(parents=True, exist_ok=True)
    instruction_set = toolchain.get_instruction_sets()[0]
    lock_descriptors: list[int] = []
    with filelock.FileLock(directory / "lock", on_acquired=lock_descriptors.append):
        remove_temporary_files(directory)
        record = BuildRecord.create(package)
        library = directory / record.get_library_name(instruction_set, unit)
        if not checksums.is_intact(library):
            write_atomically(directory / ".gitignore", "*\n")
            unity = unity or is_built_in(package)
            units = plan_translation_units(package, instruction_set, unit, unity)
            with _make_work_directory(directory) as work_directory:
                # A model that has needed two units usually needs several more.
                is_further_unit = bool(unit) and any(
                    directory.glob(f"{record.library_prefix}*.*.so")
                )
                libraries = {library.name: units}
                build = NinjaBuild(work_directory, libraries, (), is_further_unit)
                build.run(show_progress, lock_descriptors)
                _install_libraries(package, record, [library.name], work_directory)
        _remove_stale_files(directory, record)
    return library


def build_portable_libraries(package: Path, output_directory: Path) -> None:
    """Write stripped libraries for the common CPUs of this architecture, for a wheel."""
    record = BuildRecord.create(package)
    libraries = {
        record.get_library_name(name): plan_translation_units(package, name, None, True)
        for name in toolchain.get_portable_instruction_sets()
    }
    with _make_work_directory(output_directory) as work_directory:
        NinjaBuild(work_directory, libraries, ["-s"]).run(show_progress=True)
        _install_libraries(package, record, list(libraries), work_directory)


@contextlib.contextmanager
def _make_work_directory(parent: Path) -> Iterator[Path]:
    directory = parent / "objects"
    shutil.rmtree(directory, ignore_errors=True)  # A killed build leaves it.
    directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _install_libraries(
    package: Path, record: BuildRecord, names: Sequence[str], work_directory: Path
) -> None:
    """Copy the libraries `names` from `work_directory` to its parent."""
    if BuildRecord.create(package) != record:
        raise BuildError(f"{package} changed while it was being built. Build again.")
    record.write(work_directory.parent)
    for name in names:
        checksums.install_file(work_directory / name, work_directory.parent / name)


def _remove_stale_files(directory: Path, record: BuildRecord) -> None:
    for pattern in ("lib*.so*", *_OBSOLETE_PATTERNS):
        for path in directory.glob(pattern):
            if not path.name.startswith(record.library_prefix):
                path.unlink()
