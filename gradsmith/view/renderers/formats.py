"""Selects the renderer from the suffix of the output file, and writes the file."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from gradsmith.errors import GradsmithError
from gradsmith.graph.tracing.session import acquire_build_lock
from gradsmith.view.diagram import Graph
from gradsmith.view.renderers.dot import render_dot, render_image
from gradsmith.view.renderers.explorer_json import render_json
from gradsmith.view.renderers.explorer_server import open_in_browser
from gradsmith.view.renderers.folding import fold_graph
from gradsmith.view.renderers.text import render_text

type OutputPath = str | os.PathLike[str] | None

_IMAGE_SUFFIXES = (".svg", ".png", ".dot")
#: The formats that always contain every node, by suffix.
_UNFOLDED_RENDERERS = {".json": render_json, ".txt": render_text}
_SUFFIXES = (*_IMAGE_SUFFIXES, *_UNFOLDED_RENDERERS)


def _validate_options(output: OutputPath, depth: int | None, focus: str | None) -> None:
    """Raise `GradsmithError` for an unknown suffix or an invalid `depth` or `focus`."""
    suffix = None if output is None else Path(output).suffix.lower()
    if suffix not in (None, *_SUFFIXES):
        raise GradsmithError(
            f"Cannot infer the format of output {str(output)!r}. "
            f"Its suffix must be one of {', '.join(_SUFFIXES)}."
        )
    if (depth, focus) != (None, None) and suffix not in _IMAGE_SUFFIXES:
        raise GradsmithError(
            f"depth and focus apply to images only ({', '.join(_IMAGE_SUFFIXES)}). "
            "The other formats always contain the whole graph."
        )
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise GradsmithError(f"depth must be a non-negative integer, got {depth!r}.")


def render_diagram(
    graph: Graph, suffix: str, depth: int | None = None, focus: str | None = None
) -> bytes:
    """Return the content of a `suffix` file. See `fold_graph` for `depth` and `focus`."""
    if suffix in _UNFOLDED_RENDERERS:
        return _UNFOLDED_RENDERERS[suffix](graph).encode()
    boxes = fold_graph(graph, depth, focus)
    if suffix == ".dot":
        return render_dot(graph, boxes).encode()
    return render_image(graph, boxes, suffix.removeprefix("."))


def show_diagram(
    read_graph: Callable[[], Graph],
    output: OutputPath,
    depth: int | None,
    focus: str | None,
    port: int,
) -> Path | None:
    """Write the diagram to `output` and return its path, or serve it if `output` is None.

    `read_graph` may be slow, so it is called only after the options are validated.
    """
    _validate_options(output, depth, focus)
    if output is None:
        open_in_browser(read_graph(), port)
        return None
    path = Path(output).expanduser()
    suffix = path.suffix.lower()
    # The build lock pauses the garbage collector, which keeps the cost linear in the
    # node count. Image formats do not hold it, because Graphviz would block other builds.
    with acquire_build_lock() if suffix in _UNFOLDED_RENDERERS else nullcontext():
        content = render_diagram(read_graph(), suffix, depth, focus)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise GradsmithError(f"Cannot write {path}: {error.strerror}.") from None
    return path
