"""Compiles the translation units that the object cache lacks, and links them."""

import os
import shlex
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import ninja

from gradsmith.errors import BuildError
from gradsmith.native import object_cache, toolchain
from gradsmith.native.translation_units import TranslationUnit

#: Precompiling takes as long as it saves on this many translation units.
_MIN_UNITS_TO_PRECOMPILE = 4


class NinjaBuild:
    """One run of ninja in `work_directory`, which must be empty.

    Args:
        libraries: The translation units of each library, by its file name.
        link_flags: Flags for the linker, in addition to torch's libraries.
        always_precompile: Precompile the headers even for one translation unit,
            because further builds are expected.
    """

    def __init__(
        self,
        work_directory: Path,
        libraries: Mapping[str, Sequence[TranslationUnit]],
        link_flags: Sequence[str] = (),
        always_precompile: bool = False,
    ) -> None:
        self._directory = work_directory
        self._statements = [
            "rule run\n  command = $arguments\n  description = $summary",
        ]
        #: The keys of the translation units, and the files that each adds to the cache.
        self._keys: dict[TranslationUnit, str] = {}
        self._new_entries: dict[TranslationUnit, list[str]] = {}

        units = dict.fromkeys(unit for group in libraries.values() for unit in group)
        objects = {
            unit: object_cache.find_entry(f"{self._get_key(unit)}.o") for unit in units
        }
        missing_units = [unit for unit, path in objects.items() if path is None]
        use_counts = Counter(unit.precompiled_header for unit in missing_units)
        min_use_count = 1 if always_precompile else _MIN_UNITS_TO_PRECOMPILE
        headers = {
            header: self._add_header(header, use_count >= min_use_count)
            for header, use_count in use_counts.items()
            if header
        }
        for unit in missing_units:
            header = unit.precompiled_header
            objects[unit] = self._add_object(unit, headers[header] if header else None)
        for name, group in libraries.items():
            inputs = [str(objects[unit]) for unit in group]
            flags = [*toolchain.get_shared_link_flags(), *link_flags]
            self._add_statement(name, inputs, [*inputs, *flags], "linking")

    def _get_key(self, unit: TranslationUnit) -> str:
        if unit not in self._keys:
            self._keys[unit] = unit.compute_key()
        return self._keys[unit]

    def _add_header(self, header: TranslationUnit, may_compile: bool) -> Path | None:
        """Return the path for `-include`, or None to compile without the header."""
        name = f"{self._get_key(header)}.h"
        if object_cache.find_entry(f"{name}.gch") and (
            path := object_cache.find_entry(name)
        ):
            return path
        if not may_compile:
            return None
        shutil.copyfile(header.sources[0], self._directory / name)
        arguments = [*header.flags, "-x", "c++-header", "-c", str(header.sources[0])]
        self._add_statement(f"{name}.gch", [], arguments, "precompiling headers")
        self._new_entries[header] = [f"{name}.gch", name]
        return Path(name)

    def _add_object(self, unit: TranslationUnit, header: Path | None) -> Path:
        name = f"{self._get_key(unit)}.o"
        *preceding_sources, last_source = map(str, unit.sources)
        includes = [*([str(header)] if header else []), *preceding_sources]
        arguments = [
            *unit.flags,
            *(argument for path in includes for argument in ("-include", path)),
            *("-c", last_source),
        ]
        summary = f"compiling {' '.join(path.name for path in unit.sources)}"
        inputs = [f"{header}.gch"] if header else []
        self._add_statement(name, inputs, arguments, summary)
        self._new_entries[unit] = [name]
        return Path(name)

    def _add_statement(
        self, output: str, inputs: Sequence[str], arguments: Sequence[str], summary: str
    ) -> None:
        command = [*toolchain.get_compiler_command(), *arguments, "-o", output]
        self._statements.append(
            f"build {_escape(output)}: run {' '.join(map(_escape, inputs))}\n"
            f"  arguments = {shlex.join(command).replace('$', '$$')}\n"
            f"  summary = {_escape(summary)}"
        )

    def run(self, show_progress: bool, lock_descriptors: Sequence[int] = ()) -> None:
        """Write the libraries to the work directory. Raise `BuildError` on failure."""
        script = "\n".join(self._statements) + "\n"
        (self._directory / "build.ninja").write_bytes(os.fsencode(script))
        job_count = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        with subprocess.Popen(
            [Path(ninja.BIN_DIR, "ninja"), "-j", job_count],
            cwd=self._directory,
            stdout=None if show_progress else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # If this process is killed, the next build waits for the orphaned compilers.
            pass_fds=lock_descriptors,
        ) as process:
            try:
                output = process.communicate()[0] or ""
            except BaseException:
                process.terminate()  # ninja stops its compilers.
                process.communicate()
                raise
            finally:
                self._store_outputs()
        if process.returncode:
            raise BuildError(f"the C++ build failed.\n{output[-8000:]}".strip())

    def _store_outputs(self) -> None:
        """Cache the outputs that ninja has completed, even if a later one failed."""
        log_path = self._directory / ".ninja_log"
        log_fields = log_path.read_text().split() if log_path.is_file() else []
        paths = []
        for unit, names in self._new_entries.items():
            # The key differs if a source was edited during the build.
            if names[0] in log_fields and unit.compute_key() == self._keys[unit]:
                paths += [self._directory / name for name in names]
        object_cache.store_entries(paths)


def _escape(text: str) -> str:
    return text.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
