"""Source locations, and the errors and warnings that refer to them."""

from __future__ import annotations

import bisect
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from gradsmith.errors import GradsmithError

MAX_DIAGNOSTICS = 1000
_MAX_EXCERPT_LENGTH = 160
_MAX_LISTED_NAMES = 30
#: How many names `find_closest_name` compares on each side of a misspelled name.
_CANDIDATE_COUNT = 60


@dataclass(frozen=True)
class Source:
    """A spec file. `name` is its path relative to the directory that was searched."""

    path: str
    name: str
    text: str = field(repr=False, compare=False)

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def get_line(self, line_number: int) -> str:
        """Return the line with this 1-based number, or "" past the end of the file."""
        return self.lines[line_number - 1] if line_number <= len(self.lines) else ""


class Location(NamedTuple):
    """A 1-based line and column in a spec file."""

    source: Source
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.source.path}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Text:
    """A YAML scalar, with the location of its first character."""

    value: str
    location: Location
    #: The number of source lines that the scalar spans.
    line_count: int = 1
    #: Whether YAML's line folding joined some of those lines.
    is_folded: bool = False

    def __hash__(self) -> int:
        return hash((self.value, self.location.line))

    def get_location(self, line: int, column: int) -> Location:
        """Map a 1-based `line` and 0-based `column` of `value` to a file location."""
        start = self.location
        if not self.is_folded:
            return Location(start.source, start.line + line - 1, start.column + column)
        # Folding changes only whitespace, so count the other characters.
        *previous_lines, current_line = self.value.split("\n")[:line]
        prefix = "".join([*previous_lines, current_line[:column]])
        remaining_count = len("".join(prefix.split()))
        for line_number, offset, line_text in self._iter_source_lines():
            for word in re.finditer(r"\S+", line_text):
                if remaining_count < len(word[0]):
                    index = offset + word.start() + remaining_count
                    return Location(start.source, line_number, index + 1)
                remaining_count -= len(word[0])
        return start

    def find(self, word: str) -> Location:
        """Return the location of the first whole-word match, or else `location`."""
        pattern = re.compile(rf"(?<!\w){re.escape(word[:200])}(?!\w)")
        for line_number, offset, line_text in self._iter_source_lines() if word else ():
            if match := pattern.search(line_text):
                column = offset + match.start() + 1
                return Location(self.location.source, line_number, column)
        return self.location

    def _iter_source_lines(self) -> Iterator[tuple[int, int, str]]:
        """Yield the number, start offset and text of each line of the scalar."""
        start = self.location
        for line_number in range(start.line, start.line + self.line_count):
            offset = start.column - 1 if line_number == start.line else 0
            yield line_number, offset, start.source.get_line(line_number)[offset:]


@dataclass(frozen=True)
class Diagnostic:
    """An error or a warning. `entry` is the name of the entry that it concerns."""

    location: Location
    message: str
    fix: str
    entry: str = ""
    severity: str = "error"

    def __str__(self) -> str:
        entry_prefix = f"in `{self.entry}`: " if self.entry else ""
        lines = [f"{self.location}: {self.severity}: {entry_prefix}{self.message}"]
        source_line = self.location.source.get_line(self.location.line).rstrip()
        if source_line:
            start = max(0, self.location.column - _MAX_EXCERPT_LENGTH // 2)
            lines.append("    " + source_line[start : start + _MAX_EXCERPT_LENGTH])
            lines.append("    " + " " * (self.location.column - 1 - start) + "^")
        lines.append(f"    fix: {self.fix}")
        return "\n".join(map(_replace_control_characters, lines))


def _replace_control_characters(line: str) -> str:
    """Keep terminal escape sequences in a spec from reaching the terminal."""
    return "".join(
        character if character.isprintable() else " " if character.isspace() else "?"
        for character in line
    )


class SpecError(GradsmithError):
    """Errors in specs. `diagnostics` is empty if the cause is already recorded."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def make_error(location: Location, message: str, fix: str) -> SpecError:
    return SpecError(Diagnostic(location, message, fix))


def make_warning(location: Location, message: str, fix: str) -> Diagnostic:
    return Diagnostic(location, message, fix, severity="warning")


def find_closest_name(name: str, valid_names: Collection[str]) -> str | None:
    """Return the valid name that `name` most likely misspells, or None."""
    import difflib  # Imported lazily, since valid specs never need it.

    names = sorted(valid_names)
    case_matches = [other for other in names if other.lower() == name.lower()]
    # difflib is slow, so compare only adjacent names and those with the same suffix.
    index, suffix = bisect.bisect(names, name), name[2:]
    candidates = names[max(index - _CANDIDATE_COUNT, 0) : index + _CANDIDATE_COUNT]
    candidates += [other for other in names if other.endswith(suffix)][
        :_CANDIDATE_COUNT
    ]
    matches = case_matches or difflib.get_close_matches(name[:80], candidates, n=1)
    return matches[0] if matches else None


def suggest_name(name: str, valid_names: Collection[str], fallback: str) -> str:
    """Return a fix that proposes the closest valid name, or else `fallback`."""
    closest_name = find_closest_name(name, valid_names)
    return f"did you mean `{closest_name}`?" if closest_name else fallback


def suggest_choice(name: str, valid_names: Collection[str]) -> str:
    """Return a fix that proposes the closest valid name, or else lists them all."""
    fallback = f"choose from {format_name_list(valid_names)}"
    return suggest_name(name, valid_names, fallback)


def format_name_list(names: Iterable[str]) -> str:
    """Quote and join `names`. A long list is truncated with `...`."""
    quoted = [f"`{name}`" for name in names]
    ellipsis = ["..."] if len(quoted) > _MAX_LISTED_NAMES else []
    return ", ".join(quoted[:_MAX_LISTED_NAMES] + ellipsis)


class DiagnosticEngine:
    """Collects diagnostics, so that one run reports every error."""

    def __init__(self) -> None:
        self._diagnostics: dict[tuple[Location, str], Diagnostic] = {}

    def add(self, diagnostic: Diagnostic) -> None:
        """Record `diagnostic` once. Raise `GradsmithError` past `MAX_DIAGNOSTICS`."""
        key = (diagnostic.location, diagnostic.message)
        self._diagnostics.setdefault(key, diagnostic)
        if len(self._diagnostics) > MAX_DIAGNOSTICS:
            details = SpecError(*self.get_all())
            raise GradsmithError(
                f"stopped after {MAX_DIAGNOSTICS} diagnostics:\n{details}"
            )

    def collect_errors(self, entry_name: str = "") -> _ErrorCollector:
        """Return a context manager that records and suppresses `SpecError`."""
        return _ErrorCollector(self, entry_name)

    def get_all(self) -> list[Diagnostic]:
        """Return the errors and warnings, sorted by location."""
        return sorted(self._diagnostics.values(), key=_get_sort_key)

    @property
    def errors(self) -> list[Diagnostic]:
        return [
            diagnostic
            for diagnostic in self.get_all()
            if diagnostic.severity == "error"
        ]

    def raise_errors(self) -> None:
        """Raise a `SpecError` with all diagnostics, if any of them is an error."""
        if self.errors:
            raise SpecError(*self.get_all())


def _get_sort_key(diagnostic: Diagnostic) -> tuple[str, int, int]:
    source, line, column = diagnostic.location
    return source.path, line, column


class _ErrorCollector:
    def __init__(self, engine: DiagnosticEngine, entry_name: str) -> None:
        self.engine, self.entry_name = engine, entry_name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: object, _traceback: object) -> bool:
        if not isinstance(error, SpecError):
            return False
        for diagnostic in error.diagnostics:
            entry_name = diagnostic.entry or self.entry_name
            self.engine.add(replace(diagnostic, entry=entry_name))
        return True
