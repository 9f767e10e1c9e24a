"""Counts what the fused code of a built package does, so that no fallback goes unnoticed."""

import contextlib
import ctypes
import functools
from dataclasses import dataclass
from pathlib import Path

from gradsmith.native.library import find_library, load_library


@dataclass
class KernelCounts:
    launches: int = 0
    declines: int = 0
    errors: int = 0

    @property
    def is_fused(self):
        """Whether a kernel ran, and no call fell back to its composite."""
        return self.launches > 0 and self.declines == self.errors == 0


@functools.cache
def _load_package_library(package):
    return load_library(find_library(Path(package.__file__).parent))


def _read_counters(package):
    counters = (ctypes.c_int64 * 3)()
    _load_package_library(package).gradsmith_read_kernel_counters(counters)
    return counters


@contextlib.contextmanager
def count_kernels(package):
    """Yield counts that cover the `with` block once it has ended."""
    counts, before = KernelCounts(), _read_counters(package)
    yield counts
    counts.launches, counts.declines, counts.errors = (
        end - start for start, end in zip(before, _read_counters(package), strict=True)
    )
