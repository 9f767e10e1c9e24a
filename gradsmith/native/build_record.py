"""Records what a package's libraries were built from, to explain why they are stale."""

from __future__ import annotations

import functools
import json
import platform
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from gradsmith.filesystem import compute_digest, write_atomically
from gradsmith.native import toolchain
from gradsmith.version import __version__

_FILE_NAME = "build.json"


@dataclass(frozen=True)
class BuildRecord:
    """A library is loaded only if all of these are unchanged since it was built."""

    gradsmith_version: str
    torch_version: str
    platform: str
    runtime_digest: str
    source_digest: str

    @classmethod
    def create(cls, package: Path) -> BuildRecord:
        """Return the record of a build of `package` in this process."""
        return cls(
            __version__,
            toolchain.get_torch_version(),
            f"{platform.system()} {platform.machine()}",
            _compute_runtime_digest(),
            compute_digest(*_read_cpp_sources(package / "cpp")),
        )

    @classmethod
    def read(cls, build_directory: Path) -> BuildRecord | None:
        """Return the record in `build_directory`, or None if it has no valid one."""
        try:
            return cls(**json.loads((build_directory / _FILE_NAME).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, build_directory: Path) -> None:
        text = json.dumps(asdict(self), indent=2) + "\n"
        write_atomically(build_directory / _FILE_NAME, text)

    @property
    def library_prefix(self) -> str:
        return f"lib{compute_digest(*astuple(self))}-"

    def get_library_name(self, instruction_set: str, unit: str | None = None) -> str:
        suffix = f".{unit}.so" if unit else ".so"
        return self.library_prefix + instruction_set.lower() + suffix

    def describe_difference(self, current: BuildRecord) -> str | None:
        """Return why a library with this record is stale, or None if it is not."""
        if self.platform != current.platform:
            return f"it was built for {self.platform}, and this is {current.platform}"
        for name, built_version, current_version in (
            ("torch", self.torch_version, current.torch_version),
            ("gradsmith", self.gradsmith_version, current.gradsmith_version),
        ):
            if built_version != current_version:
                return (
                    f"it was built with {name} {built_version}, and {current_version} "
                    "is installed"
                )
        if self.runtime_digest != current.runtime_digest:
            return "gradsmith's C++ runtime has changed since it was built"
        if self.source_digest != current.source_digest:
            return "the package's C++ sources have changed since it was built"
        return None


def _read_cpp_sources(directory: Path) -> Iterator[str]:
    """Yield the relative path and the text of each C++ file in `directory`."""
    for path in sorted(directory.rglob("*")):
        if path.suffix in (".h", ".cpp"):
            yield from (path.relative_to(directory).as_posix(), path.read_text("utf-8"))


@functools.cache
def _compute_runtime_digest() -> str:
    return compute_digest(*_read_cpp_sources(toolchain.INCLUDE_DIRECTORY))
