"""Renders a diagram as annotated Python source."""

import re
from collections.abc import Iterator

from gradsmith.view import diagram
from gradsmith.view.diagram import Graph, Node, Result, escape_unprintable
from gradsmith.view.value_formatting import format_attribute_access, is_identifier


def render_text(graph: Graph) -> str:
    """Return Python source with one function for `graph` and one for each subgraph."""
    functions = [
        "\n".join(lines) for lines in map(_emit_function, graph.collect_graphs())
    ]
    return "\n\n\n".join(functions) + "\n"


def _emit_function(graph: Graph) -> Iterator[str]:
    yield from _emit_header_comment(graph)
    name = re.sub(r"\W", "_", graph.name, flags=re.ASCII)
    yield f"def {name if is_identifier(name) else '_' + name}("
    yield "    self,"
    inputs = [node for node in graph.nodes if node.opcode == "placeholder"]
    for node in inputs:
        yield f"    {_format_declaration(node)},{_format_node_comment(node)}"
    yield "):"
    for node in inputs:
        yield from _emit_getitems(node)
    yield from _emit_body(graph)
    yield "    return ("
    for node in graph.nodes:
        if node.opcode == "output":
            yield f"        {node.arguments[0].code},{_format_node_comment(node)}"
    yield "    )"


def _emit_header_comment(graph: Graph) -> Iterator[str]:
    """Yield the graph's name, its notes, and the saved bytes of each module."""
    yield f"# {escape_unprintable(graph.name)}"
    for title, note in graph.notes.items():
        yield f"# {escape_unprintable(title)}:"
        yield from (f"#     {escape_unprintable(line)}" for line in note.splitlines())
    saved_bytes_by_group = diagram.sum_saved_bytes_by_group(graph.nodes)
    if saved_bytes_by_group:
        yield f"# Saved for backward: {diagram.format_bytes(saved_bytes_by_group[()])}"
    for group_path, saved_bytes in saved_bytes_by_group.items():
        if module_name := escape_unprintable(".".join(group_path[1:])):
            yield f"# {diagram.format_bytes(saved_bytes):>11}  {module_name}"


def _emit_body(graph: Graph) -> Iterator[str]:
    """Yield the assignments, with a heading comment wherever the provenance changes."""
    previous_heading = ""
    for node in graph.nodes:
        if node.opcode in ("placeholder", "output"):
            continue
        heading_fields = [
            " ".join(filter(None, (node.phase, ".".join(node.module_path)))),
            node.source_location and "{}:{}".format(*node.source_location),
            node.forward_relation,
            node.rule and f"rule {node.rule}",
        ]
        if (heading := " | ".join(filter(None, heading_fields))) != previous_heading:
            if previous_heading:
                yield ""
            previous_heading = heading
            yield f"    # {escape_unprintable(heading or 'top level')}"
        assignment = f"{_format_declaration(node)} = {_format_expression(node)}"
        yield f"    {assignment}{_format_node_comment(node)}"
        yield from _emit_getitems(node)


def _emit_getitems(node: Node) -> Iterator[str]:
    """Yield an assignment for each `getitem` that was merged into `node`."""
    results_by_path = {result.index_path: result for result in node.results}
    for name, index_path in node.getitems:
        result = results_by_path.get(index_path, Result())
        subscript = node.name + "".join(f"[{index}]" for index in index_path)
        comment = _format_comment(_format_label_if_saved(result))
        yield f"    {_format_annotated_name(name, result)} = {subscript}{comment}"


def _format_annotated_name(name: str, result: Result) -> str:
    return f"{name}: {result.type_name!r}" if result.type_name else name


def _format_declaration(node: Node) -> str:
    """Return the node's name, with a type annotation unless it returns a sequence."""
    first_result = node.results[0]
    if first_result.index_path:
        return node.name
    return _format_annotated_name(node.name, first_result)


def _format_label_if_saved(result: Result) -> str | None:
    return diagram.format_saved_label(result) if result.is_saved else None


def _format_comment(*fields: str | None) -> str:
    """Return a trailing comment with the non-empty `fields`, or "" if there are none."""
    text = "; ".join(filter(None, fields))
    return f"  # {escape_unprintable(text)}" if text else ""


def _format_node_comment(node: Node) -> str:
    if node.results[0].index_path:
        detail: str | None = ", ".join(
            result.type_name or "?" for result in node.results
        )
    else:
        detail = _format_label_if_saved(node.results[0])
    return _format_comment(
        f"{node.kind} {node.target}".rstrip() if node.kind != "op" else None,
        detail,
        node.fallback and f"FALLBACK to the backward of {node.fallback}",
    )


def _format_expression(node: Node) -> str:
    if node.opcode == "get_attr":
        return node.code
    arguments = []
    for name, code, is_keyword, _ in node.arguments:
        if is_keyword:
            code = (
                f"{name}={code}" if is_identifier(name) else f"**{{{name!r}: {code}}}"
            )
        arguments.append(code)
    callee = node.code
    if node.opcode == "call_method":
        callee = format_attribute_access(arguments.pop(0), [node.target])
    return f"{callee}({', '.join(arguments)})"
