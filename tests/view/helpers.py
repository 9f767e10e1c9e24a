"""Builds graphs to visualize, and parses the output of the renderers."""

import json
import operator
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from torch import fx

from gradsmith.view.readers.dispatch import read_diagram
from gradsmith.view.renderers.formats import render_diagram

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def render_to_string(graphs, suffix, **options):
    return render_diagram(read_diagram(graphs), suffix, **options).decode()


def index_nodes_by_id(collection):
    """Return the nodes of the top-level graph of a Model Explorer collection."""
    return {node["id"]: node for node in collection["graphs"][0]["nodes"]}


def render_json_nodes(graphs):
    return index_nodes_by_id(json.loads(render_to_string(graphs, ".json")))


def get_attributes(node_or_output):
    return {pair["key"]: pair["value"] for pair in node_or_output["attrs"]}


def get_input_edges(node):
    """Return the source node ID and the result index of each incoming edge."""
    return [
        (edge["sourceNodeId"], int(edge["sourceNodeOutputId"]))
        for edge in node["incomingEdges"]
    ]


def get_result_types(node):
    """Return the dtype and the shape of each result, with None for an unknown one."""
    return [
        (attributes.get("dtype"), attributes.get("shape"))
        for attributes in map(get_attributes, node["outputsMetadata"])
    ]


def extract_svg_texts(svg):
    texts = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return [(text.text or "").replace("\N{NO-BREAK SPACE}", " ") for text in texts]


def compile_listing(listing):
    """Execute a .txt listing, and return the first function that it defines."""
    scope = {"torch": torch, "operator": operator}
    predefined = {*scope, "__builtins__"}
    exec(listing, scope)
    return next(value for name, value in scope.items() if name not in predefined)


def make_module_with_name(name):
    """Return a one-call graph module with `name` in every user-controlled string."""

    def forward_input(x, **options):
        return x

    graph = fx.Graph()
    call = graph.call_function(forward_input, (graph.placeholder("x"),))
    graph.output({name: call})
    module = fx.GraphModule({}, graph)
    forward_input.__name__ = call.name = name
    call.kwargs = {name: name}
    call.meta["val"] = torch.empty(2, device="meta")
    call.meta["gradsmith"] = SimpleNamespace(
        phase="backward",
        module=f"{name}.inner",
        source=(name, 3),
        forward=name,
        rule=name,
        fallback=name,
        saved=True,
    )
    return module
