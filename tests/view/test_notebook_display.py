"""Tests the MIME bundle that a notebook requests from training graphs."""

import shutil

import torch
from torch import nn

import gradsmith
from benchmarks.view_export import build_transformer_graphs
from tests.view.helpers import extract_svg_texts, needs_graphviz


@needs_graphviz
def test_svg_shows_each_layer_of_large_model_in_both_phases():
    bundle = build_transformer_graphs(layer_count=12)._repr_mimebundle_()
    texts = extract_svg_texts(bundle["image/svg+xml"])
    assert [texts.count(f"layers.{layer}") for layer in range(12)] == [2] * 12


def test_text_includes_install_command_if_graphviz_is_missing(monkeypatch):
    graphs = gradsmith.build_backward(nn.Linear(3, 8), (torch.ones(5, 3),))
    monkeypatch.setattr(shutil, "which", lambda name: None)
    bundle = graphs._repr_mimebundle_(include=None, exclude=None)
    assert repr(graphs) in bundle["text/plain"]
    assert "install graphviz" in bundle["text/plain"]
