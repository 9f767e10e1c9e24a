"""Computes the widths in a kernel with slices. None is the width of an absent tensor."""

import itertools

from gradsmith.gpu.counters import check_precondition

type Width = int | None


def resolve_slice(width: Width, start: float, stop: float) -> tuple[Width, Width]:
    """Return the first column and the width of the non-empty slice `start:stop`."""
    if width is None:
        return None, None
    columns = range(int(width))[int(start) : int(stop)]
    check_precondition(columns)
    return columns.start, len(columns)


def match_widths(*widths: Width) -> Width:
    """Return the common value of `widths`. They do not broadcast."""
    if None in widths:
        return None
    check_precondition(len(set(widths)) == 1)
    return widths[0]


def concatenate_widths(*widths: Width) -> list[Width]:
    """Return the end column of each operand of a concatenation."""
    present_widths = [int(width) for width in widths if width is not None]
    if len(present_widths) < len(widths):
        return [None] * len(widths)
    return list(itertools.accumulate(present_widths))


def check_output_width(width: Width, *sources: Width) -> None:
    """Check an enabled output: `sources[0]` must equal `width`, and none may be absent."""
    if width is not None:
        check_precondition(sources[0] == width and None not in sources)
