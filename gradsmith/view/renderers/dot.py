"""Renders a folded diagram as Graphviz DOT source, and as an image by running `dot`."""

import html
import os
import shutil
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gradsmith.errors import GradsmithError
from gradsmith.view import diagram
from gradsmith.view.diagram import Graph, GroupPath, Node, format_bytes, format_count
from gradsmith.view.renderers.folding import Box
from gradsmith.view.renderers.phase_order import move_forward_to_left

#: With more boxes, `dot` takes minutes and the image is unreadable.
MAX_BOX_COUNT = 1000
TIMEOUT_SECONDS = 120

_SIZE_HINT = "Reduce depth, set focus to one module, or use Model Explorer."
_FONT = 'fontname="Helvetica"'
_MAX_SUMMARY_LENGTH = 44
_MAX_LINE_LENGTH = 160
_MAX_RESULT_ROWS = 6


def render_dot(
    graph: Graph, boxes: Sequence[Box], allow_flat_edges: bool = False
) -> str:
    """Return DOT source that draws `boxes`, with the notes and saved bytes of `graph`.

    If `allow_flat_edges` is true, a forward-to-backward edge may stay within one rank.
    """
    lines = [
        "digraph {",
        f'graph [{_FONT}, fontsize=12, fontcolor="{diagram.TEXT_COLOR}", newrank=true, '
        "nodesep=0.25, ranksep=0.3, pad=0.15, labeljust=l, labelloc=t];",
        f'node [{_FONT}, fontsize=11, fontcolor="{diagram.TEXT_COLOR}", shape=box, '
        'height=0.3, margin="0.1,0.04"];',
        f'edge [{_FONT}, fontsize=9, color="{diagram.SECONDARY_COLOR}", arrowsize=0.6];',
        *_emit_boxes(graph, boxes),
        *_emit_edges(boxes, allow_flat_edges),
    ]
    if graph.notes:
        lines.append(f"label={_format_notes(graph.notes)};")
    return "\n".join(lines) + "\n}\n"


def render_image(graph: Graph, boxes: Sequence[Box], image_format: str) -> bytes:
    """Run Graphviz on `boxes`, and return the image in `image_format`, "svg" or "png".

    Raises `GradsmithError` if there are more than `MAX_BOX_COUNT` boxes, or if Graphviz
    is not installed, fails or times out.
    """
    executable = shutil.which("dot")
    if executable is None:
        raise GradsmithError(
            f"Rendering .{image_format} requires Graphviz: `sudo apt-get install graphviz`, "
            "or `brew install graphviz` on macOS. The .json, .txt and .dot formats do not."
        )
    if len(boxes) > MAX_BOX_COUNT:
        raise GradsmithError(
            f"The image would have {len(boxes):,} boxes, which exceeds the limit of "
            f"{MAX_BOX_COUNT:,}. {_SIZE_HINT}"
        )
    # Flat edges are more readable, but Graphviz fails to route some between clusters.
    for allow_flat_edges in (True, False):
        source = render_dot(graph, boxes, allow_flat_edges)
        process = _run_graphviz([executable, "-Tdot"], source)
        if process.returncode == 0:
            layout = move_forward_to_left(process.stdout.decode())
            # With `-n2`, neato keeps the given positions of nodes and edges.
            command = [executable, "-Kneato", "-n2", f"-T{image_format}"]
            if (process := _run_graphviz(command, layout)).returncode == 0:
                return process.stdout
    stderr = process.stderr.decode(errors="replace").strip()
    raise GradsmithError(f"Graphviz failed: {stderr}\n{_SIZE_HINT}")


def _run_graphviz(
    command: list[str], source: str
) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            command, input=source.encode(), capture_output=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise GradsmithError(
            f"Graphviz timed out after {TIMEOUT_SECONDS} s. {_SIZE_HINT}"
        ) from None


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _escape_label(text: str) -> str:
    """Return `text` as one non-empty line that is safe inside an HTML-like label."""
    text = _truncate_text(diagram.escape_unprintable(text), _MAX_LINE_LENGTH)
    # Graphviz expands escapes such as \N even in HTML labels, and fails to parse "]]>".
    return html.escape(text).replace("\\", "\\\\").replace("]", "&#93;") or " "


def _format_bold(text: str) -> str:
    return f"<b>{_escape_label(text)}</b>"


def _format_small(text: str, color: str = diagram.SECONDARY_COLOR) -> str:
    return f'<font point-size="9" color="{color}">{_escape_label(text)}</font>'


def _format_saved_total(saved_bytes: int) -> str:
    return _format_small(f"saves {format_bytes(saved_bytes)}", diagram.SAVED_COLOR)


def _format_table(rows: Sequence[str], align: str = "center") -> str:
    cells = "".join(f'<tr><td align="{align}">{row}</td></tr>' for row in rows)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'


def _format_notes(notes: dict[str, str]) -> str:
    rows = []
    for title, note in notes.items():
        rows.append(_format_bold(title))
        for line in map(_escape_label, note.splitlines()):
            rows.append(f'<font face="Courier" point-size="11">{line}</font>')
        rows.append(" ")
    return _format_table(rows, "left")


def _format_module_name(path: GroupPath) -> str:
    """Return the last segment of `path`, or the last two if the last is a list index."""
    return ".".join(path[-2:] if path and path[-1].isdigit() else path[-1:])


def _format_name_range(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} … {names[-1]}"


def _build_node_rows(node: Node) -> list[str]:
    """Return the label rows of a box that contains only `node`."""
    rows = [_format_bold(node.label)]
    if node.kind == "op":
        if not node.label.endswith(node.name):
            rows[0] += " " + _format_small(node.name)
        literals = ", ".join(
            f"{argument.name}={argument.code}"
            for argument in node.arguments
            if argument.is_literal
        )
        if literals:
            rows.append(_format_small(_truncate_text(literals, _MAX_SUMMARY_LENGTH)))
    for index, result in enumerate(node.results[:_MAX_RESULT_ROWS]):
        text = result.type_name
        if result.index_path:
            text = f"{index}: {text or '?'}"
        row = _format_small(text, diagram.TEXT_COLOR) if text else ""
        if result.is_saved:
            saved_label = diagram.format_saved_label(result)
            row += " " + _format_small(saved_label, diagram.SAVED_COLOR)
        if row:
            rows.append(row)
    if len(node.results) > _MAX_RESULT_ROWS:
        rows.append(_format_small(f"and {len(node.results) - _MAX_RESULT_ROWS} more"))
    if node.kind == "op":
        provenance = [node.forward_relation, node.rule]
        if node.source_location:
            file, line = node.source_location
            provenance.append(f"{os.path.basename(file)}:{line}")
        rows += [_format_small(text) for text in provenance if text]
    return rows


def _build_summary_rows(box: Box) -> list[str]:
    """Return the label rows of a context box, a collapsed module or a merged run."""
    if box.is_context:
        names = [node.name if node.kind == "op" else node.label for node in box.nodes]
        preview = ", ".join(names[:2]) + (", …" if len(names) > 2 else "")
        title = ".".join(box.collapsed_modules[0]) or "top level"
        return [_escape_label(title), _format_small(preview)]
    ops = [node for node in box.nodes if node.kind == "op"]
    count_label = format_count(len(ops or box.nodes), "op" if ops else "value")
    if box.collapsed_modules:
        names = [
            _format_module_name(path) or box.phase or "graph"
            for path in box.collapsed_modules
        ]
        rows = [
            f"{_format_bold(_format_name_range(names))} {_format_small(count_label)}"
        ]
    else:
        title_nodes = [op for op in ops if not op.is_view] or ops or box.nodes
        label_counts = Counter(node.label.removeprefix("aten.") for node in title_nodes)
        labels = [label for label, _ in label_counts.most_common(3)]
        if len(label_counts) > len(labels):
            labels.append("…")
        title = _truncate_text(", ".join(labels), _MAX_SUMMARY_LENGTH)
        name_range = _format_name_range([node.name for node in ops or box.nodes])
        rows = [_escape_label(title), _format_small(f"{count_label}: {name_range}")]
    if saved_bytes := _sum_saved_bytes(box):
        rows.append(_format_saved_total(saved_bytes))
    return rows


def _sum_saved_bytes(box: Box) -> int:
    return sum(node.saved_bytes for node in box.nodes)


def _is_single_node(box: Box) -> bool:
    return len(box.nodes) == 1 and not box.collapsed_modules


def _format_box_attributes(box: Box, max_saved_bytes: int) -> str:
    """Return the DOT attributes of `box`. `max_saved_bytes` gets the darkest fill."""
    style, fill, border = "rounded,filled", "white", diagram.SECONDARY_COLOR
    first_node, is_single_node = box.nodes[0], _is_single_node(box)
    rows = _build_node_rows(first_node) if is_single_node else _build_summary_rows(box)
    if box.is_context:
        return f'label={_format_table(rows)}, style="rounded,dashed", color="{border}"'
    if not is_single_node:
        style = "filled,bold" if box.collapsed_modules else "filled"
        if saved_bytes := _sum_saved_bytes(box):
            fill = diagram.select_saved_fill(saved_bytes, max_saved_bytes)
    elif first_node.is_saved:
        fill, border = diagram.SAVED_FILL, diagram.SAVED_COLOR
    elif first_node.kind != "op":
        fill = diagram.INTERFACE_FILL
    if fallbacks := sorted({node.fallback for node in box.nodes if node.fallback}):
        fill, border = diagram.FALLBACK_FILL, diagram.FALLBACK_COLOR
        rows.append(_format_small(f"fallback: {', '.join(fallbacks)}", border))
    label = _format_table(rows)
    return f'label={label}, style="{style}", fillcolor="{fill}", color="{border}"'


def _emit_boxes(graph: Graph, boxes: Sequence[Box]) -> Iterator[str]:
    """Yield a node statement for each box, nested in clusters by phase and module."""
    statements: dict[tuple[str, GroupPath], list[str]] = defaultdict(list)
    children: dict[tuple[str, GroupPath], dict[GroupPath, None]] = defaultdict(dict)
    max_saved_bytes = max(map(_sum_saved_bytes, boxes), default=0)
    for index, box in enumerate(boxes):
        path = box.parent_path
        attributes = _format_box_attributes(box, max_saved_bytes)
        statements[box.phase, path].append(f"n{index} [{attributes}];")
        for length in range(len(path)):
            children[box.phase, path[:length]][path[: length + 1]] = None
    saved_bytes_by_group = diagram.sum_saved_bytes_by_group(graph.nodes)
    cluster_ids: dict[tuple[str, GroupPath], int] = {}

    def emit_cluster(phase: str, path: GroupPath, title: str) -> Iterator[str]:
        # A module that contains only one submodule shares a cluster with it.
        while path and not statements[phase, path] and len(children[phase, path]) == 1:
            (path,) = children[phase, path]
            title += f".{path[-1]}"
        label = _format_bold(title)
        if saved_bytes := saved_bytes_by_group[(phase, *path)]:
            label += " " + _format_saved_total(saved_bytes)
        fill = "#ffffff80" if path else diagram.PHASE_FILLS.get(phase, "white")
        cluster_id = cluster_ids.setdefault((phase, path), len(cluster_ids))
        is_phase = not path and phase in diagram.PHASE_FILLS
        yield f"subgraph cluster_{phase if is_phase else cluster_id} {{"
        yield f'label=<{label}>; style="rounded,filled"; fillcolor="{fill}"; color="#b4bcc6";'
        yield from emit_members(phase, path)
        yield "}"

    def emit_members(phase: str, path: GroupPath) -> Iterator[str]:
        yield from statements[phase, path]
        for child_path in children[phase, path]:
            yield from emit_cluster(phase, child_path, _format_module_name(child_path))

    for phase in sorted({box.phase for box in boxes}, reverse=True):
        yield from emit_cluster(phase, (), phase) if phase else emit_members(phase, ())


def _emit_edges(boxes: Sequence[Box], allow_flat_edges: bool) -> Iterator[str]:
    """Yield an edge statement for each pair of connected boxes.

    Backward edges point upward, so that each backward module is beside its forward.
    """
    box_indices = {node: index for index, box in enumerate(boxes) for node in box.nodes}
    edge_values: dict[tuple[int, int], dict[tuple[Node, int], None]] = defaultdict(dict)
    for node, head in box_indices.items():
        for source, result_index, _ in node.input_edges:
            tail = box_indices.get(source, head)
            if tail != head and not (boxes[tail].is_context and boxes[head].is_context):
                edge_values[tail, head][source, result_index] = None
    has_forward = any(box.phase == "forward" for box in boxes)
    for (tail, head), values in edge_values.items():
        tail_box = boxes[tail]
        phases = tail_box.phase, boxes[head].phase
        attributes = []
        if _is_single_node(tail_box) and tail_box.nodes[0].results[0].index_path:
            result_indices = ",".join(str(index) for _, index in values)
            attributes.append(f'xlabel="{result_indices}"')
        # Such an edge can oppose the gradients between two modules, which is no cycle.
        if not _is_single_node(tail_box) and all(n.is_recomputation for n, _ in values):
            attributes.append('style=dotted, color="#d08a1f"')
        if phases == ("forward", "backward"):
            min_length = 0 if allow_flat_edges else 1
            attributes.append(f'style=dashed, color="#d08a1f", minlen={min_length}')
        # Rank by box order: a module that is called twice would otherwise form a cycle.
        elif (tail > head) != (has_forward and phases == ("backward", "backward")):
            tail, head = head, tail
            attributes.append("dir=back")
        yield f"n{tail} -> n{head} [{', '.join(attributes)}];"
