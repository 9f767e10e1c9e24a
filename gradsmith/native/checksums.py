"""Detects corrupt build artifacts by a checksum file next to each.

ninja trusts modification times, and `dlopen` of a truncated library raises SIGBUS.
"""

import hashlib
from pathlib import Path

from gradsmith.filesystem import write_atomically


def get_checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _compute_checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def is_intact(path: Path) -> bool:
    """Return whether `path` exists and matches its recorded checksum."""
    try:
        return get_checksum_path(path).read_bytes() == _compute_checksum(path)
    except OSError:
        return False


def record_checksum(path: Path) -> None:
    write_atomically(get_checksum_path(path), _compute_checksum(path))


def install_file(source: Path, destination: Path) -> None:
    """Copy `source` with a checksum. `destination` never exists without one."""
    destination.unlink(missing_ok=True)
    write_atomically(get_checksum_path(destination), _compute_checksum(source))
    write_atomically(destination, source.read_bytes())
