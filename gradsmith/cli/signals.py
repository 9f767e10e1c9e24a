"""Signal handling for the commands that write files."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, so that cleanup runs as it does after Ctrl-C."""
    previous_handler = signal.signal(
        signal.SIGTERM, lambda number, _frame: sys.exit(128 + number)
    )
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
