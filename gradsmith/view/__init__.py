"""Visualizes training graphs, exported programs and FX graphs.

`readers` convert a source to the format-independent graph of `diagram`, and `renderers`
convert that graph to an output format.
"""

import os
from functools import partial
from pathlib import Path

from torch import fx
from torch.export import ExportedProgram

from gradsmith.display import MimeBundle
from gradsmith.errors import GradsmithError
from gradsmith.view.readers.dispatch import read_diagram, read_graph_module
from gradsmith.view.renderers.formats import render_diagram, show_diagram

__all__ = ["render_mime_bundle", "visualize", "visualize_graph"]


def visualize(
    graphs: object,
    output: str | os.PathLike[str] | None = None,
    *,
    depth: int | None = None,
    focus: str | None = None,
    port: int = 0,
) -> Path | None:
    """Write a diagram of `graphs` to a file, or serve it in Model Explorer.

    Args:
        graphs: A `TrainingGraphs`, an `ExportedProgram` or an `fx.GraphModule`.
        output: The file to write. Its suffix selects the format: .json, .dot, .svg,
            .png or .txt. If None, serve Model Explorer until interrupted.
        depth: For .dot, .svg and .png, collapse the modules at this nesting depth.
            If None, select the depth from the size of the graph.
        focus: For .dot, .svg and .png, the path of the only module to draw, or the
            name of a node to draw with its neighbors.
        port: The loopback port of Model Explorer. 0 selects a free port.

    Returns:
        The path of the written file, or None if `output` is None.

    Raises:
        GradsmithError: An argument is invalid, Graphviz or Model Explorer is required
            but unavailable, or `output` cannot be written.
    """
    return show_diagram(partial(read_diagram, graphs), output, depth, focus, port)


def visualize_graph(
    graph_module: fx.GraphModule,
    exported_program: ExportedProgram | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    depth: int | None = None,
    focus: str | None = None,
    port: int = 0,
) -> Path | None:
    """Visualize the current graph of `graph_module`, which may call any Python function.

    `exported_program` is the program that the module was derived from. It supplies the
    names of parameters, inputs and outputs. See `visualize` for the other parameters,
    the return value and the errors.
    """
    if not isinstance(graph_module, fx.GraphModule):
        raise GradsmithError(
            f"graph_module must be an fx.GraphModule, got {type(graph_module).__name__}."
        )
    if not isinstance(exported_program, ExportedProgram | None):
        raise GradsmithError(
            "exported_program must be an ExportedProgram or None, got "
            f"{type(exported_program).__name__}. To pass a file name, use output=."
        )
    read_graph = partial(read_graph_module, graph_module, exported_program)
    return show_diagram(read_graph, output, depth, focus, port)


def render_mime_bundle(graphs: object) -> MimeBundle:
    """Return a folded SVG of `graphs` for a notebook, or the error text on failure."""
    try:
        return {"image/svg+xml": render_diagram(read_diagram(graphs), ".svg").decode()}
    except GradsmithError as error:
        return {"text/plain": f"{graphs!r}\n{error}"}
