"""Tests reading training graphs: phases, provenance, saved values and fallbacks."""

import json

import pytest
import torch
from torch import nn

import gradsmith
from benchmarks.view_export import build_transformer_graphs
from gradsmith.view import diagram
from gradsmith.view.readers.dispatch import read_diagram
from gradsmith.view.renderers.explorer_json import build_saved_bytes_overlay
from gradsmith.view.renderers.folding import fold_graph
from tests.view.helpers import (
    compile_listing,
    get_attributes,
    get_input_edges,
    get_result_types,
    render_json_nodes,
    render_to_string,
)


class SmallModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 8)
        self.tail = nn.Sequential(nn.LayerNorm(8), nn.Tanh())

    def forward(self, x):
        return self.tail(self.first(x))


@pytest.fixture(scope="module")
def model():
    return SmallModel()


@pytest.fixture(scope="module")
def graphs(model):
    return gradsmith.build_backward(model, (torch.ones(5, 3, requires_grad=True),))


def find_node_by_label(nodes, label):
    (node,) = (node for node in nodes.values() if node["label"] == label)
    return node


def test_backward_node_has_forward_node_source_line_and_rule(graphs):
    nodes = render_json_nodes(graphs)
    forward, backward = find_node_by_label(nodes, "aten.tanh"), find_node_by_label(
        nodes, "aten.tanh_backward"
    )
    assert forward["namespace"] == "forward/tail/1"
    assert backward["namespace"] == "backward/tail/1"
    assert get_attributes(backward)["forward node"]["nodeIds"] == [forward["id"]]
    assert get_attributes(backward)["rule"].endswith(".yaml: tanh_grad")
    line = SmallModel.forward.__code__.co_firstlineno + 1
    assert get_attributes(backward)["source"] == f"{__file__}:{line}"
    assert get_result_types(backward) == [("float32", "[5, 8]")]


def test_saved_results_have_edges_to_backward_nodes(graphs):
    nodes = render_json_nodes(graphs)
    norm = find_node_by_label(nodes, "aten.native_layer_norm")
    input_edges = get_input_edges(
        find_node_by_label(nodes, "aten.native_layer_norm_backward")
    )
    assert input_edges[2:4] == [(norm["id"], 1), (norm["id"], 2)]
    saved_labels = [
        get_attributes(output).get("for backward") for output in norm["outputsMetadata"]
    ]
    assert saved_labels == [None, "saved, 20 B", "saved, 20 B"]
    assert norm["style"]["backgroundColor"] == diagram.SAVED_FILL


def test_gradient_is_grouped_with_its_parameter(graphs):
    gradients = {
        get_attributes(node)["gradient"]: (
            node["namespace"],
            get_result_types(node)[0][1],
        )
        for node in render_json_nodes(graphs).values()
        if "gradient" in get_attributes(node)
    }
    assert gradients == {
        "first.weight": ("backward/first", "[8, 3]"),
        "first.bias": ("backward/first", "[8]"),
        "tail.0.weight": ("backward/tail/0", "[8]"),
        "tail.0.bias": ("backward/tail/0", "[8]"),
        "x": ("backward", "[5, 3]"),
    }


def test_saved_bytes_are_summed_by_module_excluding_parameters(graphs):
    groups = json.loads(render_to_string(graphs, ".json"))["graphs"][0][
        "groupNodeAttributes"
    ]
    assert {group: attributes["saved"] for group, attributes in groups.items()} == {
        "": "420 B",
        "forward": "420 B",  # x is 60 bytes
        "forward/first": "160 B",
        "forward/tail": "200 B",
        "forward/tail/0": "40 B",
        "forward/tail/1": "160 B",
    }
    (overlay,) = build_saved_bytes_overlay(read_diagram(graphs)).values()
    assert sum(result["value"] for result in overlay["results"].values()) == 420


def test_saved_views_count_whole_base_tensor_once():
    def use_split_views(x):
        left, right, _ = (2 * x).split(10)
        return left.sin(), right.cos()

    graphs = gradsmith.build_backward(
        use_split_views, (torch.ones(30, requires_grad=True),)
    )
    assert "Saved for backward: 120 B" in render_to_string(graphs, ".txt")


def test_listing_computes_gradients(model, graphs):
    x, tangent = torch.randn(5, 3, requires_grad=True), torch.randn(5, 8)
    inputs = *model.parameters(), x
    output = model(x)
    expected = output, *torch.autograd.grad(output, inputs, tangent)
    with torch.no_grad():
        actual = compile_listing(render_to_string(graphs, ".txt"))(
            None, *inputs, tangent
        )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("graph_name", ["forward", "backward", "joint"])
def test_single_graph_module_is_read_with_saved_values(graphs, graph_name):
    nodes = render_json_nodes(getattr(graphs, graph_name))
    source_ids = {
        source for node in nodes.values() for source, _ in get_input_edges(node)
    }
    assert source_ids <= set(nodes)
    assert get_attributes(nodes["tanh"])["saved"] == "160 B"


def test_edits_to_backward_graph_are_read(model):
    graphs = gradsmith.build_backward(model, (torch.ones(5, 3),))
    graph = graphs.backward.graph
    (node,) = graph.find_nodes(
        op="call_function", target=torch.ops.aten.tanh_backward.default
    )
    node.target = torch.ops.aten.mul.Tensor
    node.meta["val"] = torch.empty(5, 8, dtype=torch.half)
    with graph.inserting_after(node):
        inserted_node = graph.call_function(torch.ops.aten.t.default, node.args[1:])
    nodes = render_json_nodes(graphs)
    assert nodes[node.name]["label"] == "aten.mul"
    assert get_result_types(nodes[node.name]) == [("float16", "[5, 8]")]
    assert get_result_types(nodes[inserted_node.name]) == [("float32", "[8, 5]")]


def test_dynamic_size_is_symbolic_and_saved_bytes_use_example_size(model):
    dynamic_shapes = {"x": {0: torch.export.Dim("batch")}}
    graphs = gradsmith.build_backward(
        model, (torch.ones(5, 3),), dynamic_shapes=dynamic_shapes
    )
    tanh = render_json_nodes(graphs)["tanh"]
    size = graphs.forward.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]
    assert get_result_types(tanh) == [("float32", f"[{size}, 8]")]
    assert get_attributes(tanh)["saved"] == "160 B"


def test_recomputation_is_distinguished_from_gradient():
    listing = render_to_string(build_transformer_graphs(layer_count=1), ".txt")
    assert "| recomputes gelu\n" in listing
    assert "| gradient of gelu | rule " in listing


class DoubleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def test_fallback_is_highlighted_in_every_format():
    graphs = gradsmith.build_backward(
        DoubleGradient.apply, (torch.ones(2, requires_grad=True),)
    )
    (name,) = graphs.fallbacks
    node = find_node_by_label(render_json_nodes(graphs), "aten.mul")
    assert get_attributes(node)["fallback"] == name
    assert node["style"]["backgroundColor"] == diagram.FALLBACK_FILL
    assert f"FALLBACK to the backward of {name}" in render_to_string(graphs, ".txt")
    assert diagram.FALLBACK_FILL in render_to_string(graphs, ".dot", depth=0)


def test_outputs_and_tangents_are_labelled_by_their_paths():
    def run_model(x):
        return {"cache": None, "loss": x.sum(), "states": [x.sin(), x.cos()]}

    graphs = gradsmith.build_backward(run_model, (torch.ones(2, requires_grad=True),))
    nodes = read_diagram(graphs).nodes
    for kind in ("output", "tangent"):
        labels = [node.label for node in nodes if node.kind == kind]
        assert labels == [f"{kind} {path}" for path in ("loss", "states.0", "states.1")]


def test_branches_are_drawn_in_the_phase_and_module_of_their_caller():
    class Router(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.expert = torch.nn.Linear(2, 2)

        def forward(self, x):
            return torch.cond(x.sum() > 0, self.expert, torch.sin, (x,))

    graphs = gradsmith.build_backward(Router(), (torch.ones(3, 2),))
    nodes = [box.nodes[0] for box in fold_graph(read_diagram(graphs), None, None)]
    paths = {(node.label, *node.group_path) for node in nodes}
    assert {
        ("cond", "forward"),
        ("aten.addmm", "forward", "cond_true", "expert"),
        ("aten.sin", "forward", "cond_false"),
        ("aten.mm", "backward", "cond_1_true", "expert"),
    } <= paths
    assert ("input expert_weight", "forward", "cond_false") not in paths
