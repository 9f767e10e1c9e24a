"""Finds and loads a package's library.

The library's name contains a digest of its sources, so a stale library is never loaded.
"""

import ctypes
import functools
import shlex
import warnings
from importlib import resources
from pathlib import Path

from gradsmith.errors import BuildError
from gradsmith.filesystem import compute_digest, get_cache_directory
from gradsmith.native import toolchain
from gradsmith.native.build_record import BuildRecord
from gradsmith.native.checksums import is_intact

BUILD_DIRECTORY_NAME = "_build"


def is_built_in(package: Path) -> bool:
    """Return whether `package` is one of the packages in `gradsmith.generated`."""
    root = Path(str(resources.files("gradsmith.generated")))
    return package.resolve().parent == root.resolve()


def get_build_directory(package: Path) -> Path:
    """Return the directory in which `package` is built.

    Built-in packages use the cache, because the installation may be read-only.
    """
    package = package.resolve()
    if is_built_in(package):
        return (
            get_cache_directory("builds")
            / f"{package.name}-{compute_digest(str(package))}"
        )
    return package / BUILD_DIRECTORY_NAME


def get_library_paths(package: Path, unit: str | None = None) -> list[Path]:
    """Return the library's path for each supported instruction set, fastest first.

    With `unit`, the library contains only the makers of that translation unit.
    """
    record, directory = BuildRecord.create(package), get_build_directory(package)
    return [
        directory / record.get_library_name(name, unit)
        for name in toolchain.get_instruction_sets()
    ]


def _format_build_command(package: Path) -> str:
    is_built_in_ops = is_built_in(package) and package.name == "fused"
    argument = "--built-in" if is_built_in_ops else shlex.quote(str(package))
    return f"`gradsmith build {argument}`"


def warn_if_library_is_stale(package: Path) -> None:
    """Warn with the cause if `package` has libraries, and none matches this process."""
    directory = get_build_directory(package)
    if not any(directory.glob("lib*.so")) or any(
        map(Path.is_file, get_library_paths(package))
    ):
        return
    if record := BuildRecord.read(directory):
        cause = record.describe_difference(BuildRecord.create(package)) or (
            "it needs a wider instruction set than "
            f"{toolchain.get_instruction_sets()[0]}, which torch uses on this CPU"
        )
    else:
        cause = "another version of gradsmith built it"
    warnings.warn(
        f"the C++ library of {package} was not loaded: {cause}. Its ops run on the "
        f"slower Python backend until you run {_format_build_command(package)}.",
        RuntimeWarning,
        stacklevel=2,
    )


def find_library(package: Path, unit: str | None = None) -> Path | None:
    """Return the fastest library that is safe to load, and warn of damaged ones."""
    if not get_build_directory(package).is_dir():
        return None
    for path in filter(Path.is_file, get_library_paths(package, unit)):
        status = path.stat()
        if _is_library_intact(path, status.st_size, status.st_ctime_ns):
            return path
        warnings.warn(
            f"{path} is damaged (it does not match its checksum) and was not loaded. "
            f"{_format_build_command(package)} repairs it.",
            RuntimeWarning,
            stacklevel=2,
        )
    return None


@functools.cache
def _is_library_intact(path: Path, _size: int, _change_time: int) -> bool:
    """Cache the checksum test by size and change time: every maker module repeats it."""
    return is_intact(path)


@functools.cache
def load_library(path: Path) -> ctypes.CDLL:
    """Load the library at `path` once. Raise `BuildError` if that fails."""
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"cannot load {error}. Delete it and build again.") from None
