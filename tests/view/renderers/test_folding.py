"""Tests that folding bounds the box count and preserves every node."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsmith.errors import GradsmithError
from gradsmith.view.diagram import Edge, Graph, Node, Result
from gradsmith.view.renderers import dot, folding
from gradsmith.view.renderers.formats import render_diagram
from tests.view.helpers import extract_svg_texts, needs_graphviz


def make_chain_graph(paths):
    """Return a linear graph with one op for each dotted module path in `paths`."""
    nodes = []
    for path in paths:
        node = Node(f"n_{len(nodes)}", "op", "call_function", "op", "op")
        node.module_path = tuple(filter(None, path.split(".")))
        node.results = [Result()]
        node.input_edges = [Edge(previous, 0, "x") for previous in nodes[-1:]]
        nodes.append(node)
    return Graph("chain", nodes)


def make_layered_graph(layer_count):
    submodules = ["attention.query"] * 20 + ["attention"] * 20 + ["mlp"] * 20 + [""]
    return make_chain_graph(
        ["embed"] * 3
        + [
            f"layers.{layer}.{submodule}"
            for layer in range(layer_count)
            for submodule in submodules
        ]
        + ["head"] * 3
    )


def get_collapsed_names(boxes):
    return [".".join(module) for box in boxes for module in box.collapsed_modules]


def test_depth_collapses_modules_at_that_depth():
    graph = make_layered_graph(2)
    assert get_collapsed_names(folding.fold_graph(graph, 0, None)) == [""]
    assert get_collapsed_names(folding.fold_graph(graph, 1, None)) == [
        "embed",
        "layers",
        "head",
    ]
    assert get_collapsed_names(folding.fold_graph(graph, 2, None)) == [
        "layers.0",
        "layers.1",
    ]
    assert len(folding.fold_graph(graph, 9, None)) == len(graph.nodes)


def test_default_depth_expands_small_graph_and_collapses_layers_of_large_graph():
    assert not get_collapsed_names(
        folding.fold_graph(make_layered_graph(2), None, None)
    )
    assert "layers.23" in get_collapsed_names(
        folding.fold_graph(make_layered_graph(24), None, None)
    )
    boxes = folding.fold_graph(make_layered_graph(100), None, None)
    assert (
        "layers.99" in get_collapsed_names(boxes)
        and len(boxes) <= folding.TARGET_BOX_COUNT
    )


def test_module_called_twice_gets_two_boxes():
    graph = make_chain_graph(["relu", "relu", "conv", "relu"])
    assert get_collapsed_names(folding.fold_graph(graph, 1, None)) == [
        "relu",
        "conv",
        "relu",
    ]


def test_module_focus_adds_context_boxes_for_adjacent_modules():
    boxes = folding.fold_graph(make_layered_graph(12), 1, "layers.1")
    assert get_collapsed_names(box for box in boxes if box.is_context) == [
        "layers.0",
        "layers.2",
    ]
    assert get_collapsed_names(box for box in boxes if not box.is_context) == [
        "layers.1.attention",
        "layers.1.mlp",
    ]


def test_node_focus_selects_nearest_neighbors():
    boxes = folding.fold_graph(make_chain_graph([""] * 1000), None, "n_500")
    names = {box.nodes[0].name for box in boxes if not box.is_context}
    assert {"n_490", "n_500", "n_510"} <= names and len(names) < 50


def test_unknown_focus_suggests_module_name():
    with pytest.raises(GradsmithError, match="Try 'layers.1.mlp'"):
        folding.fold_graph(make_layered_graph(2), None, "layer.1.mlp")


@needs_graphviz
def test_box_limit_rejects_explicit_depth_but_not_default_folding():
    graph = make_chain_graph([""] * (dot.MAX_BOX_COUNT + 1))
    with pytest.raises(GradsmithError, match="1,001 boxes"):
        render_diagram(graph, ".svg", depth=1)
    assert "16 ops: n_0 … n_15" in extract_svg_texts(render_diagram(graph, ".svg"))


MODULE_PATHS = st.lists(st.sampled_from("abcdefgh"), max_size=4).map(".".join)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(MODULE_PATHS, st.integers(1, 40)), max_size=200))
def test_each_node_is_in_exactly_one_box_and_box_count_is_bounded(runs):
    graph = make_chain_graph([path for path, length in runs for _ in range(length)])
    boxes = folding.fold_graph(graph, None, None)
    names = [node.name for box in boxes for node in box.nodes]
    assert sorted(names) == sorted(node.name for node in graph.nodes)
    assert len(boxes) <= folding.MAX_UNFOLDED_NODES


@pytest.mark.parametrize("kind", ["constant", "op"])
def test_source_of_a_collapsed_module_is_not_merged_with_its_users(kind):
    graph = make_chain_graph([""] * 100 + ["body"] * 100 + [""] * 100)
    source = Node("source", kind, "placeholder", "source", "source")
    source.results = [Result()]
    graph.nodes[190].input_edges.append(Edge(source, 0, "y"))
    graph.nodes.insert(0, source)
    boxes = folding.fold_graph(graph, None, None)
    indices = {node: index for index, box in enumerate(boxes) for node in box.nodes}
    assert get_collapsed_names(boxes) == ["body"]
    for node in graph.nodes:
        assert all(indices[edge.source] <= indices[node] for edge in node.input_edges)


@pytest.mark.parametrize("is_recomputation", [False, True])
def test_edge_of_a_recomputed_value_is_dotted(is_recomputation):
    graph = make_chain_graph(["first", "first", "second"])
    graph.nodes[1].is_recomputation = is_recomputation
    assert (b"dotted" in render_diagram(graph, ".dot", depth=1)) == is_recomputation
