"""Expands source arguments into a list of sources with unique, relative names."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gradsmith.errors import GradsmithError
from gradsmith.extract.format.sample_files import (
    MARKER_FILE,
    MODEL_FILE,
    WEIGHT_META_FILE,
)

EXPORTED_PROGRAM_SUFFIX = ".pt2"
_FUNCTION_LOCATION = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d]\w*)")


class Source(NamedTuple):
    #: The sample's relative path in the data set.
    name: str
    #: An absolute path, or `MODULE:FUNCTION`.
    location: str


def parse_function_location(location: str) -> tuple[str, str] | None:
    """Split `MODULE:FUNCTION` or `FILE.py:FUNCTION`.

    Return None for any other location.
    """
    match = _FUNCTION_LOCATION.fullmatch(location)
    return (match[1], match[2]) if match and not os.path.exists(location) else None


def is_sample_directory(directory: Path) -> bool:
    return (directory / MARKER_FILE).exists() or all(
        (directory / name).exists() for name in (MODEL_FILE, WEIGHT_META_FILE)
    )


def find_sources(
    arguments: Iterable[str], output_directory: Path, use_flat_names: bool
) -> list[Source]:
    """Return the sources that `arguments` specify, one for each distinct location.

    A name is the path relative to its argument, or only the last segment if
    `use_flat_names` is set. Raise `GradsmithError` if an argument is invalid or has no
    sample.
    """
    sources_by_location: dict[str, Source] = {}
    for argument in arguments:
        sources = list(_expand_argument(argument, output_directory.resolve()))
        if not sources:
            raise GradsmithError(
                f"{argument} contains no sample and no {EXPORTED_PROGRAM_SUFFIX} file"
            )
        for name, location in sources:
            segments = _split_safe_segments(name)[-1 if use_flat_names else 0 :]
            sources_by_location.setdefault(
                location, Source("/".join(segments), location)
            )
    return _disambiguate_names(
        list(sources_by_location.values()), "_" if use_flat_names else "/"
    )


def _split_safe_segments(name: str) -> list[str]:
    """Return the segments of the path `name`, without the root, `.` and `..`."""
    segments = [segment for segment in PurePosixPath(name).parts if segment.strip("/.")]
    return segments or ["sample"]


def _expand_argument(argument: str, output_directory: Path) -> Iterator[Source]:
    if function_location := parse_function_location(argument):
        module, name = function_location
        if module.endswith(".py"):
            if not os.path.isfile(module):
                raise GradsmithError(f"{module} does not exist")
            module = os.path.abspath(module)
        yield Source(name, f"{module}:{name}")
        return
    path = Path(os.path.abspath(argument))
    if not path.exists():
        raise GradsmithError(f"{argument} does not exist")
    if path.suffix == ".py" and not path.is_dir():
        raise GradsmithError(
            f"{argument} is a Python file. Pass a sample directory, or a function that "
            f"returns a model and its arguments, as in {argument}:build"
        )
    if path.is_dir() or path.suffix == EXPORTED_PROGRAM_SUFFIX:
        yield from _walk_directory(path, "", output_directory, set())
    else:
        yield from _read_list_file(path, output_directory)


def _walk_directory(
    path: Path, name: str, output_directory: Path, ancestors: set[Path]
) -> Iterator[Source]:
    """Yield the sources under `path`. Skip hidden entries and link cycles."""
    resolved_path = path.resolve()
    if not path.is_dir():
        if path.suffix == EXPORTED_PROGRAM_SUFFIX:
            yield Source(
                (name or path.name).removesuffix(EXPORTED_PROGRAM_SUFFIX), str(path)
            )
    elif is_sample_directory(path):
        if output_directory.is_relative_to(resolved_path):
            raise GradsmithError(
                f"the output directory must not be inside the sample {path}"
            )
        yield Source(name or path.name, str(path))
    elif resolved_path == output_directory and not ancestors:
        raise GradsmithError(f"{path} cannot be both a source and the output directory")
    elif resolved_path != output_directory and resolved_path not in ancestors:
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk_directory(
                    child,
                    f"{name}/{child.name}",
                    output_directory,
                    ancestors | {resolved_path},
                )


def _read_list_file(path: Path, output_directory: Path) -> Iterator[Source]:
    """Yield the sources in a file that has one path per line.

    A path without a sample is yielded too, so that it is reported as a failure.
    """
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise GradsmithError(f"{path} is not a list of paths in UTF-8") from None
    for line in map(str.strip, lines):
        if not line or line.startswith("#"):
            continue
        candidate_paths = [base / line for base in (*path.parents, Path.cwd())]
        entry_path = Path(
            os.path.abspath(
                next(filter(os.path.exists, candidate_paths), candidate_paths[0])
            )
        )
        name = entry_path.name if os.path.isabs(line) else line
        sources = (
            list(_walk_directory(entry_path, name, output_directory, set()))
            if os.path.exists(entry_path)
            else []
        )
        yield from sources or [Source(name, str(entry_path))]


def _disambiguate_names(sources: list[Source], separator: str) -> list[Source]:
    """Prefix duplicate names with parent directories until all names are unique."""
    max_depth = max((source.location.count("/") for source in sources), default=0)
    for depth in range(2, max_depth + 3):
        name_counts = Counter(source.name for source in sources)
        if len(name_counts) == len(sources):
            break
        for index, (name, location) in enumerate(sources):
            if name_counts[name] > 1:
                path = re.sub(r"(\.py)?:(?=\w+$)", "/", location).removesuffix(
                    EXPORTED_PROGRAM_SUFFIX
                )
                segments = _split_safe_segments(path)[-depth:]
                sources[index] = Source(separator.join(segments), location)
    return sources
