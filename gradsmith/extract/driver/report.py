"""The outcome of each sample of a run, and its JSON and table formats."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradsmith.errors import GradsmithError
from gradsmith.extract.format.jobs import OUTCOMES, SUCCESSFUL_OUTCOMES
from gradsmith.extract.format.sample_files import encode_json

REPORT_FILE = "extract_report.json"
REPORT_VERSION = 1
MODELS_SECTION = "models"
_FORMAT_NAME = "gradsmith extract report"
_MAX_LISTED_FAILURES = 20
type ReportEntry = dict[str, Any]


@dataclass
class ExtractionReport:
    settings: dict[str, Any]
    #: The entries of the samples, keyed by "models" or by the subgraph kind.
    sections: dict[str, list[ReportEntry]] = field(default_factory=dict)
    #: The number of samples that a previous run completed.
    resumed: int = 0

    @property
    def failures(self) -> list[ReportEntry]:
        return [
            entry
            for entries in self.sections.values()
            for entry in entries
            if entry["outcome"] not in SUCCESSFUL_OUTCOMES
        ]

    def add(self, section: str, entries: list[ReportEntry]) -> None:
        """Store the sorted `entries` as `section`, and mark the duplicates."""
        entries.sort(key=lambda entry: (entry["name"], entry["source"]))
        names_by_structure: dict[str, str] = {}
        for entry in entries:
            if "structure" in entry:
                first_name = names_by_structure.setdefault(
                    entry["structure"], entry["name"]
                )
                if first_name != entry["name"]:
                    entry["duplicate_of"] = first_name
        self.sections[section] = entries

    def counts(self) -> dict[str, dict[str, int]]:
        """Return the number of samples for each section and outcome."""
        return {
            section: {outcome: counts[outcome] for outcome in OUTCOMES}
            for section, entries in self.sections.items()
            for counts in [Counter(entry["outcome"] for entry in entries)]
        }

    def to_json(self) -> bytes:
        header = {"format": _FORMAT_NAME, "version": REPORT_VERSION}
        summary = {"settings": self.settings, "counts": self.counts()}
        return encode_json(header | summary | self.sections)

    def table(self) -> str:
        """Return the counts and the failures as text, escaping control characters."""
        rows: list[list[Any]] = [["", *OUTCOMES]]
        rows += [
            [section, *counts.values()] for section, counts in self.counts().items()
        ]
        lines = [
            f"{name:<8}" + "".join(f"{cell:>13}" for cell in row) for name, *row in rows
        ]
        if self.resumed:
            lines.append(f"{self.resumed} of these were completed by a previous run.")
        failures = self.failures
        for entry in failures[:_MAX_LISTED_FAILURES]:
            lines.append(f"{entry['outcome']}: {entry['name']}: {entry['message']}")
        if len(failures) > _MAX_LISTED_FAILURES:
            lines.append(
                f"... and {len(failures) - _MAX_LISTED_FAILURES} more in {REPORT_FILE}"
            )
        text = "\n".join(lines)
        return "".join(
            char if char.isprintable() or char == "\n" else ascii(char)[1:-1]
            for char in text
        )


def check_report_replaceable(path: Path) -> None:
    """Raise `GradsmithError` if `path` exists and is not an extraction report."""
    if path.exists() or path.is_symlink():
        try:
            is_report = json.loads(path.read_bytes())["format"] == _FORMAT_NAME
        except (OSError, ValueError, KeyError, TypeError):
            is_report = False
        if not is_report:
            raise GradsmithError(
                f"{path} is not an extraction report; move or delete it"
            )
