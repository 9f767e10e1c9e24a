"""Stores object files and precompiled headers under digests of their inputs.

All packages share the cache. It only saves time, so failures to write it are ignored.
"""

import contextlib
import os
from pathlib import Path

import filelock

from gradsmith.filesystem import get_cache_directory, remove_temporary_files
from gradsmith.native import checksums

#: A precompiled header takes 300 MB, and the object file of an op 0.2 MB.
MAX_CACHE_BYTES = 2 << 30
_ENTRY_PATTERNS = ("*.o", "*.h", "*.gch")


def get_object_directory() -> Path:
    return get_cache_directory("objects").absolute()


def find_entry(name: str) -> Path | None:
    """Return the entry `name` and mark it as used, or None if it is absent or corrupt."""
    path = get_object_directory() / name
    if not checksums.is_intact(path):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return path


def store_entries(paths: list[Path]) -> None:
    """Copy `paths` to the cache, and evict the least recently used entries."""
    directory = get_object_directory()
    with contextlib.suppress(OSError), filelock.FileLock(directory / "lock"):
        remove_temporary_files(directory)
        for path in paths:
            # A concurrent build may have stored the entry, and may be reading it.
            if not checksums.is_intact(directory / path.name):
                checksums.install_file(path, directory / path.name)
        _evict_entries(directory)


def _evict_entries(directory: Path) -> None:
    statuses = {
        path: path.stat()
        for pattern in _ENTRY_PATTERNS
        for path in directory.glob(pattern)
    }
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink()
            checksums.get_checksum_path(path).unlink(missing_ok=True)
