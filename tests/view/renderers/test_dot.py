"""Tests rendering images with Graphviz."""

import gradsmith
from benchmarks.support.models import make_model
from tests.view.helpers import extract_svg_texts, needs_graphviz, render_to_string


@needs_graphviz
def test_image_is_rendered_if_graphviz_cannot_route_flat_edges():
    model, inputs = make_model("t5")
    graphs = gradsmith.build_backward(model, kwargs=inputs)
    assert "lm_head" in extract_svg_texts(render_to_string(graphs, ".svg", depth=3))
