"""Tests that the forward is drawn on the left."""

import subprocess
from xml.etree import ElementTree

import pytest

from gradsmith.view.renderers.phase_order import move_forward_to_left
from tests.view.helpers import needs_graphviz


def run_graphviz(source, *options):
    return subprocess.check_output(["dot", *options], input=source, text=True)


@needs_graphviz
@pytest.mark.parametrize("phases", [("forward", "backward"), ("backward", "forward")])
def test_forward_is_left_of_backward(phases):
    clusters = "".join(
        f"subgraph cluster_{phase} {{ label={phase}_title; {phase}_a -> {phase}_b }}\n"
        for phase in phases
    )
    layout = run_graphviz(f"digraph {{ labeljust=l; {clusters} }}", "-Tdot")
    svg = run_graphviz(move_forward_to_left(layout), "-Kneato", "-n2", "-Tsvg")
    texts = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    ordered = sorted(texts, key=lambda text: float(text.get("x")))
    names = [text.text.partition("_")[0] for text in ordered]
    assert names == ["forward"] * 3 + ["backward"] * 3
