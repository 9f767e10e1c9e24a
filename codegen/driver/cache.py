"""Caches the results of previous runs, so that a run recompiles only the affected ops.

The cache is in the user's cache directory, and never affects the output.
"""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from gradsmith import codegen, templates
from gradsmith.codegen.driver.output_directory import Changes, GenerationSummary
from gradsmith.codegen.spec.diagnostics import Source
from gradsmith.codegen.spec.source_files import get_fallback_namespaces, read_library
from gradsmith.filesystem import (
    compute_digest,
    get_cache_directory,
    get_temporary_path,
    read_cache_entry,
    remove_temporary_files,
    write_cache_entry,
)


class Cache:
    """The cache entries of one output directory."""

    def __init__(
        self,
        output_directory: Path,
        namespace: str,
        sources: Sequence[Source],
        skip_invalid: bool,
    ) -> None:
        self._output_directory = output_directory
        directory_name = compute_digest(str(output_directory.resolve()))
        self._directory = get_cache_directory("codegen") / directory_name
        generator_digest = compute_digest(namespace, *_read_generator_sources())
        source_sets = [sources, *map(read_library, get_fallback_namespaces(namespace))]
        #: Covers the generator and the specs. It is the same on every machine.
        self.input_digest = compute_digest(
            generator_digest, *map(_compute_sources_digest, source_sets)
        )
        self._fragments_key = compute_digest(generator_digest, sys.version)
        # The cached diagnostics contain paths and the messages of Python's parser.
        paths = (source.path for source_set in source_sets for source in source_set)
        self._run_key = compute_digest(
            self.input_digest, sys.version, f"{skip_invalid=}", *paths
        )
        #: The serialized fragments that this run compiled or reused, by their key.
        self.fragments: dict[str, Any] = {}

    def find_unchanged_run(self) -> GenerationSummary | None:
        """Return the previous run's summary if its inputs and outputs are unchanged."""
        previous_run = self._load_entry("run", self._run_key)
        with contextlib.suppress(OSError):
            if previous_run and all(
                compute_digest((self._output_directory / name).read_bytes()) == expected
                and not get_temporary_path(self._output_directory / name).exists()
                for name, expected in previous_run["files"].items()
            ):
                return GenerationSummary(*previous_run["summary"])
        return None

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Serialize the runs that write to the same output directory."""
        import filelock

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(self._directory / "lock"))
                remove_temporary_files(self._directory)
            yield

    @cached_property
    def previous_fragments(self) -> dict[str, Any]:
        """The `fragments` of the previous run of the same generator."""
        return self._load_entry("fragments", self._fragments_key)

    def save_run(self, changes: Changes) -> None:
        """Store `fragments`, and the summary and file digests of `changes`."""
        if self.fragments != self.previous_fragments:
            self._store_entry("fragments", self._fragments_key, self.fragments)
        digests = {name: compute_digest(text) for name, text in changes.files.items()}
        run = {"files": digests, "summary": changes.summary}
        self._store_entry("run", self._run_key, run)

    def _load_entry(self, name: str, key: str) -> dict[str, Any]:
        content = read_cache_entry(self._directory / f"{name}.cache")
        return dict(json.loads(content).get(key, {})) if content else {}

    def _store_entry(self, name: str, key: str, content: Mapping[str, Any]) -> None:
        serialized = json.dumps({key: content}).encode()
        write_cache_entry(self._directory / f"{name}.cache", serialized)


def _compute_sources_digest(sources: Sequence[Source]) -> str:
    return compute_digest(
        *(field for source in sources for field in (source.name, source.text))
    )


def _read_generator_sources() -> Iterator[str]:
    """Yield the relative path and the text of each module and template, sorted."""
    for package, pattern in ((codegen, "[!.]*.py"), (templates, "[!.]*.j2")):
        root = Path(package.__path__[0])
        names = (path.relative_to(root).as_posix() for path in root.rglob(pattern))
        for name in sorted(names):
            yield from (name, (root / name).read_text("utf-8"))
