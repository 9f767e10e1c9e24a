"""Tests the selection of the output format, and the errors for invalid options."""

import json

import pytest
from torch import fx, nn

import gradsmith
from gradsmith.errors import GradsmithError
from gradsmith.view.renderers import explorer_server
from tests.view.helpers import needs_graphviz

MODULE = fx.symbolic_trace(lambda x: x.sin())


@pytest.mark.parametrize(
    ("file_name", "expected_prefix"),
    [
        ("graph.json", b"{"),
        ("new directory/graph.TXT", b"#"),
        ("graph.dot", b"digraph"),
        pytest.param("graph.svg", b"<?xml", marks=needs_graphviz),
        pytest.param("graph.png", b"\x89PNG", marks=needs_graphviz),
    ],
)
def test_suffix_selects_format(tmp_path, file_name, expected_prefix):
    path = gradsmith.visualize(MODULE, str(tmp_path / file_name))
    assert path.read_bytes().startswith(expected_prefix)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [
        tmp_path / file_name
    ]


def test_json_is_one_versioned_collection(tmp_path):
    collection = json.loads(
        gradsmith.visualize(MODULE, tmp_path / "a.json").read_text()
    )
    assert collection.keys() == {"label", "graphs", "gradsmithFormat"}


@pytest.mark.parametrize(
    ("graphs", "file_name", "options", "message"),
    [
        (MODULE, "graph.pdf", {}, r"\.svg, \.png, \.dot, \.json, \.txt"),
        (MODULE, "graph.json", {"depth": 1}, "images only"),
        (MODULE, "graph.dot", {"depth": -1}, "non-negative integer"),
        (MODULE, "graph.dot", {"focus": "absent"}, "No module or node"),
        (nn.ReLU(), "graph.json", {}, "Cannot visualize a ReLU.*build_backward"),
    ],
)
def test_invalid_argument_raises_and_preserves_existing_file(
    tmp_path, graphs, file_name, options, message
):
    (tmp_path / file_name).write_text("original")
    with pytest.raises(GradsmithError, match=message):
        gradsmith.visualize(graphs, tmp_path / file_name, **options)
    assert (tmp_path / file_name).read_text() == "original"


def test_file_name_passed_as_exported_program_raises():
    with pytest.raises(GradsmithError, match="use output="):
        gradsmith.visualize_graph(MODULE, "graph.svg")


def test_unwritable_output_error_names_path(tmp_path):
    (tmp_path / "graph.txt").mkdir()
    with pytest.raises(GradsmithError, match="Cannot write .*graph.txt"):
        gradsmith.visualize(MODULE, tmp_path / "graph.txt")


def test_missing_dependency_error_includes_install_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(explorer_server, "find_web_app", lambda: None)
    with pytest.raises(GradsmithError, match="apt-get install graphviz"):
        gradsmith.visualize(MODULE, tmp_path / "graph.svg")
    with pytest.raises(GradsmithError, match="pip install .*ai-edge-model-explorer"):
        gradsmith.visualize(MODULE)
