"""Renders a diagram as a Model Explorer graph collection."""

import json
import re
from collections import defaultdict
from collections.abc import Container
from functools import lru_cache
from typing import Any

from gradsmith.view import diagram
from gradsmith.view.diagram import (
    Graph,
    GroupPath,
    IndexPath,
    Node,
    Result,
    escape_unprintable,
)

FORMAT_VERSION = 1

_MAX_SUMMARY_RESULTS = 4
_SAVED_STYLE = {
    "backgroundColor": diagram.SAVED_FILL,
    "borderColor": diagram.SAVED_COLOR,
}
_FALLBACK_STYLE = {
    "backgroundColor": diagram.FALLBACK_FILL,
    "borderColor": diagram.FALLBACK_COLOR,
}
_INTERFACE_STYLE = {"backgroundColor": diagram.INTERFACE_FILL}
_encode_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":")
).encode


def render_json(graph: Graph) -> str:
    """Return the JSON of a collection that contains `graph` and its subgraphs."""
    encoded_graphs = ",".join(map(_encode_graph, graph.collect_graphs()))
    header = {
        "label": escape_unprintable(graph.name),
        "gradsmithFormat": FORMAT_VERSION,
    }
    return _encode_object_with_array(header, "graphs", encoded_graphs) + "\n"


def build_saved_bytes_overlay(graph: Graph) -> dict[str, Any]:
    """Return each node's saved bytes as node data, or {} if no node is saved.

    Model Explorer sums the values for each group.
    """
    results = {
        node.name: {"value": node.saved_bytes} for node in graph.nodes if node.is_saved
    }
    color_gradient = [
        {"stop": 0, "bgColor": diagram.SAVED_FILL},
        {"stop": 1, "bgColor": "#ffab2e"},
    ]
    overlay = {"results": results, "gradient": color_gradient}
    return {escape_unprintable(graph.name): overlay} if results else {}


def _encode_object_with_array(
    fields: dict[str, Any], key: str, encoded_elements: str
) -> str:
    """Encode the non-empty `fields`, plus an array of `encoded_elements` under `key`."""
    return f'{_encode_json(fields)[:-1]},"{key}":[\n{encoded_elements}\n]}}'


def _encode_graph(graph: Graph) -> str:
    saved_bytes_by_group = diagram.sum_saved_bytes_by_group(graph.nodes)
    group_attributes = {
        _format_namespace(group_path): {"saved": diagram.format_bytes(saved_bytes)}
        for group_path, saved_bytes in saved_bytes_by_group.items()
    }
    group_attributes.setdefault("", {}).update(graph.notes)
    fields = {
        "id": escape_unprintable(graph.name),
        "groupNodeAttributes": group_attributes,
        "groupNodeConfigs": _build_group_configs(graph, saved_bytes_by_group),
    }
    node_names = {node.name for node in graph.nodes}
    # Encoding one node at a time bounds the number of live objects, so that the cost of
    # garbage collection stays linear in the node count.
    encoded_nodes = ",\n".join(
        [_encode_json(_build_node_fields(node, node_names)) for node in graph.nodes]
    )
    return _encode_object_with_array(fields, "nodes", encoded_nodes)


def _build_group_configs(
    graph: Graph, saved_bytes_by_group: dict[GroupPath, int]
) -> list[dict[str, str]]:
    """Return the background colors of the groups of a training graph.

    A module that contains a fallback is red. Any other module is shaded by its saved
    bytes, relative to its siblings.
    """
    if not any(node.phase for node in graph.nodes):
        return []
    colors: dict[GroupPath, str] = {
        (phase,): fill for phase, fill in diagram.PHASE_FILLS.items()
    }
    max_child_bytes: dict[GroupPath, int] = defaultdict(int)
    for group_path, saved_bytes in saved_bytes_by_group.items():
        parent_path = group_path[:-1]
        max_child_bytes[parent_path] = max(max_child_bytes[parent_path], saved_bytes)
    for group_path, saved_bytes in saved_bytes_by_group.items():
        if len(group_path) > 1:
            # Doubling the maximum selects from the lighter half of the color scale.
            scale_maximum = 2 * max_child_bytes[group_path[:-1]]
            colors[group_path] = diagram.select_saved_fill(saved_bytes, scale_maximum)
    for node in graph.nodes:
        if node.fallback:
            for length in range(2, len(node.group_path) + 1):
                colors[node.group_path[:length]] = diagram.FALLBACK_FILL
    patterns_by_color = defaultdict(list)
    for group_path, color in colors.items():
        patterns_by_color[color].append(re.escape(_format_namespace(group_path)))
    return [
        {"namespaceRegex": f"^(?:{'|'.join(patterns)})$", "backgroundColor": color}
        for color, patterns in patterns_by_color.items()
    ]


@lru_cache(maxsize=4096)
def _format_namespace(group_path: GroupPath) -> str:
    """Join the segments of `group_path` with slashes, escaped for Model Explorer.

    It has no escape for `;` or a trailing backslash, so the first is replaced with a
    homoglyph and the second is followed by a space.
    """
    segments = (
        escape_unprintable(name)
        .replace("/", "\\/")
        .replace(";", "\N{GREEK QUESTION MARK}")
        for name in group_path
    )
    return "/".join(
        segment + " " if segment.endswith("\\") else segment for segment in segments
    )


def _build_attribute_list(attributes: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert `attributes` to Model Explorer's key-value list, omitting falsy values."""
    return [
        {
            "key": key,
            "value": escape_unprintable(value) if isinstance(value, str) else value,
        }
        for key, value in attributes.items()
        if value
    ]


def _build_node_fields(node: Node, node_names: Container[str]) -> dict[str, Any]:
    """Return the JSON object of `node`. `node_names` has every node of its graph."""
    getitem_names = {index_path: name for name, index_path in node.getitems}
    fields: dict[str, Any] = {
        "id": node.name,
        "label": escape_unprintable(node.label),
        "namespace": _format_namespace(node.group_path),
        "attrs": _build_node_attributes(node, node_names),
        "incomingEdges": [
            {
                "sourceNodeId": edge.source.name,
                "sourceNodeOutputId": str(edge.result_index),
                "targetNodeInputId": str(index),
            }
            for index, edge in enumerate(node.input_edges)
        ],
        "inputsMetadata": [
            {
                "id": str(index),
                "attrs": _build_attribute_list({"__tensor_tag": edge.argument_name}),
            }
            for index, edge in enumerate(node.input_edges)
        ],
        "outputsMetadata": [
            {"id": str(index), "attrs": _build_result_attributes(result, getitem_names)}
            for index, result in enumerate(node.results)
        ],
    }
    if node.fallback:
        fields["style"] = _FALLBACK_STYLE
    elif node.is_saved:
        fields["style"] = _SAVED_STYLE
    elif node.kind != "op":
        fields["style"] = _INTERFACE_STYLE
    subgraphs = [node.subgraph]
    subgraphs += [
        edge.source.subgraph for edge in node.input_edges if edge.source.kind == "graph"
    ]
    if any(subgraphs):
        fields["subgraphIds"] = [
            escape_unprintable(subgraph.name) for subgraph in subgraphs if subgraph
        ]
    return fields


def _build_node_attributes(
    node: Node, node_names: Container[str]
) -> list[dict[str, Any]]:
    result_types = ", ".join(
        result.type_name
        for result in node.results[:_MAX_SUMMARY_RESULTS]
        if result.type_name
    )
    if len(node.results) > _MAX_SUMMARY_RESULTS:
        result_types += ", ..."
    forward_name = node.forward_node_name
    attributes: dict[str, Any] = {
        node.kind: node.target,
        "gives": result_types,
        "saved": node.is_saved and diagram.format_bytes(node.saved_bytes),
        "module": ".".join(node.module_path),
        "source": node.source_location and "{}:{}".format(*node.source_location),
        "forward node": forward_name,
        "recomputed": node.is_recomputation and "instead of saved",
        "rule": node.rule,
        "fallback": node.fallback,
    }
    if forward_name is not None and forward_name in node_names:
        attributes["forward node"] = {"type": "node_ids", "nodeIds": [forward_name]}
    for argument in node.arguments:
        if argument.is_literal:
            name = escape_unprintable(argument.name)
            key = f"argument {name}" if name in attributes else name
            attributes[key] = argument.code
    return _build_attribute_list(attributes)


def _build_result_attributes(
    result: Result, getitem_names: dict[IndexPath, str]
) -> list[dict[str, Any]]:
    attributes = {
        "__tensor_tag": getitem_names.get(result.index_path),
        "shape": result.shape is not None and f"[{', '.join(result.shape)}]",
        "dtype": result.dtype,
        "for backward": result.is_saved and diagram.format_saved_label(result),
    }
    return _build_attribute_list(attributes)
