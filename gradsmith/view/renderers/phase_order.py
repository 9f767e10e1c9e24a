"""Puts the forward to the left of the backward, in a layout that Graphviz computed.

Graphviz has no constraint for the order of clusters, so the layout is mirrored instead.
"""

import re

# Labels escape their quotes, so user text cannot match these patterns.
_COORDINATE_ATTRIBUTE = re.compile(r'\b(bb|lp|xlp|pos)="([^"]*)"')
_POINT = re.compile(r"(-?[\d.]+(?:e[-+]?\d+)?),(-?[\d.]+(?:e[-+]?\d+)?)")


def move_forward_to_left(layout: str) -> str:
    """Return the output of `dot -Tdot`, mirrored if its backward is on the left."""
    forward, backward = (
        _find_horizontal_range(layout, rf"^\s*subgraph cluster_{phase} ")
        for phase in ("forward", "backward")
    )
    whole = _find_horizontal_range(layout, "^digraph")
    if not (forward and backward and whole) or sum(forward) <= sum(backward):
        return layout
    return _flip_layout(layout, sum(whole))


def _find_horizontal_range(layout: str, header: str) -> tuple[float, float] | None:
    """Return the left and right edge of the graph that starts at the pattern `header`."""
    match = re.search(rf'{header}.*?\bbb="([^"]*)"', layout, re.DOTALL | re.MULTILINE)
    if match is None:
        return None
    left, _, right, _ = map(float, match[1].split(","))
    return left, right


def _flip_layout(layout: str, width: float) -> str:
    """Map each x to `width - x`, except that cluster labels stay left-aligned."""
    cluster_shift = 0.0

    def flip_attribute(match: re.Match[str]) -> str:
        nonlocal cluster_shift
        name, value = match[1], re.sub(r"\\\r?\n", "", match[2])
        if name == "bb":
            left, bottom, right, top = map(float, value.split(","))
            cluster_shift = width - right - left
            return f'bb="{width - right:.2f},{bottom},{width - left:.2f},{top}"'

        def move_point(point: re.Match[str]) -> str:
            x = float(point[1])
            return f"{x + cluster_shift if name == 'lp' else width - x:.2f},{point[2]}"

        return f'{name}="{_POINT.sub(move_point, value)}"'

    return _COORDINATE_ATTRIBUTE.sub(flip_attribute, layout)
