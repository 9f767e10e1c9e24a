"""Digests, atomic writes and cache entries, for the generator and the native build."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of `GRADSMITH_CACHE`, or of the user's cache."""
    root = os.environ.get("GRADSMITH_CACHE") or platformdirs.user_cache_dir("gradsmith")
    return Path(root) / name


def compute_digest(*values: str | bytes) -> str:
    """Return a short hexadecimal digest of the sequence `values`."""
    hasher = hashlib.sha256()
    for value in values:
        data = (
            value.encode(errors="backslashreplace") if isinstance(value, str) else value
        )
        hasher.update(len(data).to_bytes(8) + data)
    return hasher.hexdigest()[:20]


def get_temporary_path(path: Path) -> Path:
    """Return the file that is written first and then renamed to `path`."""
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = get_temporary_path(path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write `content` so that `path` is never truncated, even if the process is killed."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(
            content.encode() if isinstance(content, str) else content
        )


def remove_temporary_files(directory: Path) -> None:
    """Remove what a killed `write_atomically` left. The caller must lock `directory`."""
    for path in directory.glob(get_temporary_path(Path("*")).name):
        path.unlink()


def write_cache_entry(path: Path, content: bytes) -> None:
    """Store `content` after a checksum. Do nothing if `path` is not writable."""
    with contextlib.suppress(OSError):
        write_atomically(
            path, compute_digest(path.name, content).encode() + b"\n" + content
        )


def read_cache_entry(path: Path) -> bytes | None:
    """Return what `write_cache_entry` stored, or None if it is missing or corrupt."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return content if checksum == compute_digest(path.name, content).encode() else None
