"""The output directory: its layouts, and a record of the files of each sample.

A record lists the digest of every file written for its sample. A directory is replaced
or removed only if its record lists every file in it.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from gradsmith.errors import GradsmithError
from gradsmith.extract.format.jobs import BACKWARD, FORWARD, ORIGINAL
from gradsmith.extract.format.program import Program
from gradsmith.extract.format.sample_files import (
    MARKER_FILE,
    SampleFiles,
    compute_digest,
)

LAYOUTS = ("modes", "suffix")
METADATA_DIRECTORY = ".gradsmith"
RECORD_VERSION = 1
type Record = dict[str, Any]


class SampleError(Exception):
    """An error that fails one sample without ending the run."""


def get_output_directories(layout: str, section: str, name: str) -> dict[str, str]:
    """Return the relative directory of each role.

    `section` is a subgraph kind, or empty for a model.
    """
    base_name = name.rpartition("/")[2]
    if layout == "suffix":
        paths = [name, f"{name}_forward", f"{name}_backward"]
    else:
        paths = [f"{ORIGINAL}/{name}"]
        paths += [f"{role}/{name}/{base_name}_{role}" for role in (FORWARD, BACKWARD)]
    paths = [f"{section}/{path}".lstrip("/") for path in paths]
    return dict(zip((ORIGINAL, FORWARD, BACKWARD), paths, strict=True))


@contextmanager
def open_store(root: Path) -> Iterator[Store]:
    """Lock the output directory `root`, creating it if needed, and yield its store.

    Raise `GradsmithError` if another run holds the lock or the disk becomes full.
    """
    store = Store(root.resolve())
    try:
        if store.metadata_directory.is_symlink():
            raise GradsmithError(
                f"{store.metadata_directory} is a symbolic link; it must be a directory"
            )
        store.metadata_directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(store.metadata_directory / "lock", timeout=0):
            shutil.rmtree(store.staging_directory, ignore_errors=True)
            store.staging_directory.mkdir()
            store.records_directory.mkdir(exist_ok=True)
            try:
                yield store
            finally:
                shutil.rmtree(store.staging_directory, ignore_errors=True)
    except filelock.Timeout:
        raise GradsmithError(f"another run is writing to {root}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise GradsmithError(
            f"no space left for {root}. The samples written so far are complete; "
            "free disk space and run the same command to resume"
        ) from None


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.metadata_directory = root / METADATA_DIRECTORY
        self.staging_directory = self.metadata_directory / "staging"
        self.records_directory = self.metadata_directory / "records"

    def _get_record_path(self, section: str, name: str, suffix: str = "json") -> Path:
        return (
            self.records_directory
            / f"{section or 'model'}-{compute_digest(os.fsencode(name))[:32]}.{suffix}"
        )

    def read_record(self, section: str, name: str) -> Record | None:
        return _read_record(self._get_record_path(section, name))

    def iter_records(self, section: str) -> Iterator[Record]:
        paths = self.records_directory.glob(f"{section or 'model'}-*.json")
        return filter(None, map(_read_record, sorted(paths)))

    def get_trace_path(self, name: str) -> Path:
        return self._get_record_path("", name, "trace")

    def has_trace(self, record: Record) -> bool:
        """Return whether the trace of `record` exists and is not corrupt."""
        try:
            content = self.get_trace_path(record["name"]).read_bytes()
            if "trace_digest" in record:
                return bool(record["trace_digest"] == compute_digest(content))
            Program.from_json(content)
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return False
        return True

    def is_complete(self, record: Record) -> bool:
        """Return whether `record` was committed and its file sizes still match."""
        try:
            return "sizes" in record and all(
                os.stat(f"{self.root}/{directory}/{name}").st_size == size
                for directory, sizes in record["sizes"].items()
                for name, size in sizes.items()
            )
        except (FileNotFoundError, NotADirectoryError):
            return False

    def write_atomically(self, path: Path, content: bytes) -> None:
        temporary_path = self.staging_directory / "file"
        temporary_path.write_bytes(content)
        temporary_path.replace(path)

    def commit(
        self,
        record: Record,
        files_by_directory: dict[str, SampleFiles],
        trace: bytes | None = None,
    ) -> None:
        """Replace the directories of the sample of `record`, all or none.

        Raise `SampleError` if that would overwrite files that the record does not list.
        """
        record_path = self._get_record_path(record["section"], record["name"])
        previous_record = _read_record(record_path) or {"owned": {}}
        previous_digests: dict[str, list[str]] = previous_record["owned"]
        new_digests = {
            directory: sorted(set(map(compute_digest, files.values())))
            for directory, files in files_by_directory.items()
            if self._should_write(directory, files, previous_digests)
        }
        stale_directories = [
            directory
            for directory in previous_digests
            if directory not in files_by_directory
            and self._contains_only(directory, previous_digests[directory])
        ]
        record = {"version": RECORD_VERSION, **record}
        if trace is not None:
            record["trace_digest"] = compute_digest(trace)
        sizes = {
            directory: {name: len(content) for name, content in files.items()}
            for directory, files in files_by_directory.items()
        }
        temporary_directory = f"{self.staging_directory}/sample"
        os.mkdir(temporary_directory)
        try:
            staged_paths = {
                directory: f"{temporary_directory}/{index}"
                for index, directory in enumerate(new_digests)
            }
            for directory, staged_path in staged_paths.items():
                _write_directory(staged_path, files_by_directory[directory])
            committed_record = record | {"owned": new_digests, "sizes": sizes}
            _write_file(
                f"{temporary_directory}/record", _serialize_record(committed_record)
            )
            # Record ownership first, so a run killed between the renames can resume.
            combined_digests = {
                directory: previous_digests.get(directory, [])
                + new_digests.get(directory, [])
                for directory in previous_digests | new_digests
            }
            self.write_atomically(
                record_path, _serialize_record(record | {"owned": combined_digests})
            )
            if trace is not None:
                self.write_atomically(self.get_trace_path(record["name"]), trace)
            elif not record["section"]:
                self.get_trace_path(record["name"]).unlink(missing_ok=True)
            self._swap_directories(staged_paths, stale_directories, temporary_directory)
            os.replace(f"{temporary_directory}/record", record_path)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def remove(self, record: Record) -> None:
        self.commit({key: record[key] for key in ("section", "name")}, {})
        self._get_record_path(record["section"], record["name"]).unlink()

    def _swap_directories(
        self,
        staged_paths: dict[str, str],
        stale_directories: list[str],
        temporary_directory: str,
    ) -> None:
        """Rename the staged directories into the data set.

        Roll back on an exception.
        """
        absolute_paths = {
            directory: f"{self.root}/{directory}"
            for directory in (*staged_paths, *stale_directories)
        }
        existing_paths = filter(os.path.exists, absolute_paths.values())
        moves = [
            (path, f"{temporary_directory}/old-{index}")
            for index, path in enumerate(existing_paths)
        ]
        moves += [
            (path, absolute_paths[directory])
            for directory, path in staged_paths.items()
        ]
        completed_moves = []
        try:
            for source, destination in moves:
                os.makedirs(os.path.dirname(destination), exist_ok=True)
                os.rename(source, destination)
                completed_moves.append((source, destination))
        except BaseException:
            for source, destination in reversed(completed_moves):
                os.rename(destination, source)
            stale_directories = list(absolute_paths)
            raise
        finally:
            for directory in stale_directories:
                with suppress(OSError):  # Stops at the first non-empty parent.
                    os.removedirs(os.path.dirname(absolute_paths[directory]))

    def _should_write(
        self, directory: str, files: SampleFiles, owned_digests: dict[str, list[str]]
    ) -> bool:
        """Return False if an unowned directory already contains exactly `files`.

        Raise `SampleError` if writing to `directory` is unsafe.
        """
        absolute_path = f"{self.root}/{directory}"
        if os.path.realpath(absolute_path) != absolute_path:
            raise SampleError(
                f"{absolute_path} traverses a symbolic link, which is not followed"
            )
        parent = os.path.dirname(directory)
        while parent:
            if os.path.exists(f"{self.root}/{parent}/{MARKER_FILE}"):
                raise SampleError(f"{absolute_path} would be inside another sample")
            parent = os.path.dirname(parent)
        if not os.path.exists(absolute_path) or self._contains_only(
            directory, owned_digests.get(directory, [])
        ):
            return True
        if _compute_file_digests(absolute_path) == {
            name: compute_digest(content) for name, content in files.items()
        }:
            return False
        raise SampleError(
            f"{absolute_path} contains files that gradsmith did not write; "
            "move or delete them"
        )

    def _contains_only(self, directory: str, owned_digests: list[str]) -> bool:
        absolute_path = os.path.normpath(f"{self.root}/{directory}")
        is_inside = Path(os.path.realpath(absolute_path)).is_relative_to(self.root)
        return (
            is_inside
            and os.path.isdir(absolute_path)
            and set(_compute_file_digests(absolute_path).values()) <= set(owned_digests)
        )


def _compute_file_digests(directory: str) -> dict[str, str]:
    """Return the digest of each file in `directory`. That of a link is empty."""
    digests = {}
    for path in Path(directory).rglob("*"):
        relative_path = path.relative_to(directory)
        if "__pycache__" not in relative_path.parts and (
            path.is_symlink() or not path.is_dir()
        ):
            is_regular_file = path.is_file() and not path.is_symlink()
            digests[relative_path.as_posix()] = (
                compute_digest(path.read_bytes()) if is_regular_file else ""
            )
    return digests


def _compute_record_checksum(record: Record) -> str:
    return compute_digest(json.dumps(record).encode())


def _serialize_record(record: Record) -> bytes:
    return json.dumps(record | {"checksum": _compute_record_checksum(record)}).encode()


def _read_record(path: Path) -> Record | None:
    """Return the record at `path`, or None if it is missing or corrupt.

    The checksum is optional. Raise `GradsmithError` if the version is unsupported.
    """
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(record, dict) or "version" not in record:
        return None
    if record.pop("checksum", None) not in (None, _compute_record_checksum(record)):
        return None
    if record["version"] != RECORD_VERSION:
        raise GradsmithError(
            f"{path} has record version {record['version']}, expected {RECORD_VERSION}"
        )
    return record if record.keys() >= {"section", "name", "owned"} else None


def _write_directory(directory: str, files: SampleFiles) -> None:
    os.mkdir(directory)
    for name, content in files.items():
        if "/" in name:
            os.makedirs(os.path.dirname(f"{directory}/{name}"), exist_ok=True)
        _write_file(f"{directory}/{name}", content)


def _write_file(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
