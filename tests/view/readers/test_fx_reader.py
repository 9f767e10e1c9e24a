"""Tests reading FX graphs from each tracer, and graphs that a pass has modified."""

import copy
import functools
import json
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.shape_prop import ShapeProp

import gradsmith
from tests.view.helpers import (
    compile_listing,
    extract_svg_texts,
    get_attributes,
    get_input_edges,
    get_result_types,
    index_nodes_by_id,
    needs_graphviz,
    render_json_nodes,
    render_to_string,
)

aten = torch.ops.aten
#: A value that is easy to search for in the output.
SENTINEL_WEIGHT = 0.7654321


class BranchingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(4, 6)])
        self.register_buffer("offset", torch.zeros(6))
        nn.init.constant_(self.blocks[0].weight, SENTINEL_WEIGHT)

    def forward(self, x, count):
        left, right = (self.blocks[0](x) + self.offset).split([2, 4], dim=1)
        max_values, max_indices = right.max(dim=1)
        branch_output = torch.cond(left.sum() > 0, torch.sin, torch.cos, (max_values,))
        return branch_output * count, max_indices


@pytest.fixture(scope="module")
def program():
    return torch.export.export(
        BranchingModel(),
        (torch.randn(3, 4), 5),
        dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, torch.export.Dim.DYNAMIC),
    )


def visualize_json_nodes(tmp_path, module, program=None):
    path = gradsmith.visualize_graph(module, program, tmp_path / "graph.json")
    return index_nodes_by_id(json.loads(path.read_text()))


def test_edges_start_at_result_that_getitem_selects(program):
    nodes = render_json_nodes(program)
    assert not any(name.startswith("getitem") for name in nodes)
    assert get_input_edges(nodes["max_1"]) == [("split_with_sizes", 1)]
    assert get_input_edges(nodes["sum_1"]) == [("split_with_sizes", 0)]
    assert get_input_edges(nodes["cond"])[-1] == ("max_1", 0)
    assert get_input_edges(nodes["output_1"]) == [("max_1", 1)]


def test_dynamic_sizes_and_integer_inputs_are_symbolic(program):
    nodes = render_json_nodes(program)
    x, count = program.graph.find_nodes(op="placeholder")[-2:]
    batch_size = x.meta["val"].shape[0]
    assert get_result_types(nodes["max_1"]) == [
        ("float32", f"[{batch_size}]"),
        ("int64", f"[{batch_size}]"),
    ]
    assert get_result_types(nodes["count"]) == [(f"int {count.meta['val']}", None)]
    assert ("count", 0) in get_input_edges(
        nodes[get_input_edges(nodes["output_0"])[0][0]]
    )


def test_exported_program_supplies_state_names_modules_and_source_lines(program):
    nodes = render_json_nodes(program)
    weight, linear = nodes["p_blocks_0_weight"], nodes["linear"]
    assert get_attributes(weight)["parameter"] == "blocks.0.weight"
    assert weight["namespace"] == linear["namespace"] == "blocks/0"
    assert get_attributes(nodes["b_offset"])["buffer"] == "offset"
    line = BranchingModel.forward.__code__.co_firstlineno + 1
    assert get_attributes(linear)["source"] == f"{__file__}:{line}"
    assert get_attributes(nodes["max_1"])["dim"] == "1"


def test_cond_branches_are_subgraphs(program):
    collection = json.loads(render_to_string(program, ".json"))
    labels = {
        graph["id"]: [node["label"] for node in graph["nodes"]]
        for graph in collection["graphs"]
    }
    true_graph, false_graph = index_nodes_by_id(collection)["cond"]["subgraphIds"]
    assert "aten.sin" in labels[true_graph] and "aten.cos" in labels[false_graph]
    assert "def true_graph_0(" in render_to_string(program, ".txt")


@needs_graphviz
def test_svg_includes_both_cond_branches(program):
    texts = extract_svg_texts(render_to_string(program, ".svg"))
    assert {"aten.sin", "aten.cos", "true_graph_0", "false_graph_0"} <= set(texts)


def test_visualizing_does_not_modify_program_or_add_guards(program, tmp_path):
    size = program.graph.find_nodes(op="placeholder")[-2].meta["val"].shape[0]

    def snapshot_state():
        meta_keys = [set(node.meta) for node in program.graph.nodes]
        return str(program), meta_keys, len(size.node.shape_env.guards)

    initial_state = snapshot_state()
    for suffix in (".json", ".txt", ".dot"):
        gradsmith.visualize_graph(
            program.graph_module, program, tmp_path / f"graph{suffix}"
        )
    assert snapshot_state() == initial_state


class Scaler:
    def __init__(self):
        self.scale = torch.full((2,), SENTINEL_WEIGHT)

    def __repr__(self):
        return f"Scaler({self.scale})"

    def __call__(self, x):
        raise AssertionError("visualizing a graph must not execute it")


def make_module_without_metadata():
    graph = fx.Graph()
    x = graph.placeholder("x")
    root = nn.Module()
    root.weight = nn.Parameter(torch.full((2,), SENTINEL_WEIGHT))
    doubled = graph.call_function(lambda x: 2 * x, (x,))
    row = graph.call_function(operator.getitem, (doubled, 1))
    pair = graph.call_function(aten.max.dim, (row, 0))
    max_indices = graph.call_function(operator.getitem, (pair, 1))
    scaled = graph.call_function(torch.mul, (max_indices, graph.get_attr("weight")))
    flat = graph.call_method("flatten", (scaled,))
    graph.output({"flat": flat})
    module = fx.GraphModule(root, graph)
    # Simulate a pass that edits the graph and does not recompile.
    scaled.target = Scaler()
    flat.args += (root.weight, functools.partial(torch.add, root.weight))
    return module


def test_module_without_metadata_may_call_any_target():
    nodes = render_json_nodes(make_module_without_metadata())
    assert [node["label"] for node in nodes.values()] == [
        "input x",
        "<lambda>",
        "getitem",  # tensor indexing is an op, unlike tuple indexing
        "aten.max",
        "parameter weight",
        "Scaler",
        ".flatten",
        "output flat",
    ]
    assert get_input_edges(nodes["mul"]) == [("max_dim", 1), ("weight", 0)]
    assert get_result_types(nodes["weight"]) == [("float32", "[2]")]


@pytest.mark.parametrize("suffix", [".json", ".txt", ".dot"])
def test_output_contains_no_tensor_values(program, suffix):
    for graphs in (program, program.module(), make_module_without_metadata()):
        assert "765" not in render_to_string(graphs, suffix)


@pytest.fixture(scope="module")
def small_program():
    return torch.export.export(nn.Sequential(nn.Linear(3, 2)), (torch.ones(5, 3),))


def test_names_and_shapes_are_recovered_after_pass_clears_metadata(
    small_program, tmp_path
):
    module = copy.deepcopy(small_program.graph_module)
    for node in module.graph.nodes:
        node.meta.clear()
    (output,) = module.graph.find_nodes(op="output")
    with module.graph.inserting_before(output):
        randn_node = module.graph.call_function(aten.randn_like.default, output.args[0])
        invalid_node = module.graph.call_function(
            aten.mm.default, (randn_node, randn_node)
        )
        output.args = ((module.graph.call_function(print, (invalid_node,)),),)
    rng_state = torch.get_rng_state()
    nodes = visualize_json_nodes(tmp_path, module, small_program)
    assert get_attributes(nodes["p_0_weight"])["parameter"] == "0.weight"
    assert get_result_types(nodes[randn_node.name]) == [("float32", "[5, 2]")]
    assert get_result_types(nodes[invalid_node.name]) == [(None, None)]
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not any(node.meta for node in module.graph.nodes)


def test_retraced_module_matches_inputs_by_position(small_program, tmp_path):
    inputs = torch.ones(2, 3), torch.ones(2), torch.ones(5, 3)
    module = make_fx(lambda *args: small_program.graph_module(*args))(*inputs)
    labels = [
        node["label"]
        for node in visualize_json_nodes(tmp_path, module, small_program).values()
    ]
    assert labels[:3] == ["parameter weight", "parameter bias", "input input"]


def test_use_before_definition_is_labeled_undefined():
    module = fx.symbolic_trace(lambda x: x.sin().cos())
    _, sin, cos, _ = module.graph.nodes
    cos.append(sin)
    nodes = render_json_nodes(module)
    assert nodes[get_input_edges(nodes["cos"])[0][0]]["label"] == "undefined sin"


def test_shape_prop_metadata_and_call_module_nodes_are_read():
    module = fx.symbolic_trace(nn.Sequential(nn.Sequential(nn.Linear(3, 2))))
    ShapeProp(module).propagate(torch.ones(5, 3))
    node = render_json_nodes(module)["_0_0"]
    assert (node["label"], node["namespace"]) == ("Linear", "0/0")
    assert get_result_types(node) == [("float32", "[5, 2]")]


def test_dynamo_graph_is_grouped_by_module():
    captured_modules = []

    def capture_module(module, inputs):
        captured_modules.append(module)
        return module

    model = nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(3, 2))})
    torch.compile(lambda model, x: model["blocks"](x), backend=capture_module)(
        model, torch.ones(5, 3)
    )
    (linear,) = (
        node
        for node in render_json_nodes(captured_modules[0]).values()
        if node["label"] == "linear"
    )
    assert linear["namespace"].endswith("blocks/0")
    assert get_result_types(linear) == [("float32", "[5, 2]")]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(0, 99)] * 3), min_size=1, max_size=8))
def test_json_edges_and_listing_compute_same_result_as_graph(operations):
    graph = fx.Graph()
    x = graph.placeholder("x")
    x.meta["val"] = torch.empty(4, device="meta")
    value_nodes = [x]
    for left_index, right_index, result_index in operations:
        operands = (
            value_nodes[left_index % len(value_nodes)],
            value_nodes[right_index % len(value_nodes)],
        )
        frexp_node = graph.call_function(
            aten.frexp.Tensor, (graph.call_function(aten.hypot.default, operands),)
        )
        value_nodes.append(
            graph.call_function(operator.getitem, (frexp_node, result_index % 4 - 2))
        )
        value_nodes[-1] = graph.call_function(aten.add.Tensor, (value_nodes[-1], x))
    graph.output(tuple(value_nodes))
    module = fx.GraphModule({}, graph)
    value = torch.tensor([0.3, -7.0, 19.0, 2.5])

    results_by_id, outputs = {"x": [value]}, []
    for name, node in list(render_json_nodes(module).items())[1:]:
        operands = [
            results_by_id[source][index] for source, index in get_input_edges(node)
        ]
        if "op" in get_attributes(node):
            result = operator.attrgetter(get_attributes(node)["op"])(torch.ops)(
                *operands
            )
            results_by_id[name] = result if isinstance(result, tuple) else [result]
        else:
            outputs += operands
    torch.testing.assert_close(outputs, module(value))
    listing_function = compile_listing(render_to_string(module, ".txt"))
    torch.testing.assert_close(listing_function(module, value), module(value))
