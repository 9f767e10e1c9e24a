"""Tests that every format escapes user-controlled names."""

import ast
import re

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gradsmith
from gradsmith.view.diagram import escape_unprintable
from tests.view.helpers import (
    extract_svg_texts,
    get_attributes,
    make_module_with_name,
    needs_graphviz,
    render_json_nodes,
    render_to_string,
)

SPECIAL_NAMES = [
    'say "hi" it\'s',
    "a/b",
    "back\\slash\\",
    "\\N\\G\\l",
    "<script>alert(1)</script>",
    "&amp; &#60; ]]> <!--",
    "a;b|{c}",
    "层_слой_طبقة_🙂",
    "two\nlines\r\x00\ud800\u202e",
    "\"\"\"'''#",
]
SPECIAL_TOKENS = st.sampled_from([*"\"'/\\<>&;]{}|#%\n\tNé层", "&lt;", "<b>"])
NAMES = st.lists(SPECIAL_TOKENS, min_size=1, max_size=8).map("".join)


def parametrize_special_names(test):
    """Run `test` on each of `SPECIAL_NAMES`, and on randomly generated names."""
    for name in SPECIAL_NAMES:
        test = example(name)(test)
    return settings(max_examples=15, deadline=None, derandomize=True)(
        given(NAMES)(test)
    )


@parametrize_special_names
def test_json_escapes_name_as_one_namespace_segment(name):
    _, node, _ = render_json_nodes(make_module_with_name(name)).values()
    assert node["label"] == get_attributes(node)["rule"] == escape_unprintable(name)
    assert get_attributes(node)["module"] == escape_unprintable(name) + ".inner"
    # Model Explorer splits at unescaped slashes, and drops any text before a ";".
    phase, segment, inner = re.split(r"(?<!\\)/", node["namespace"])
    assert (phase, inner) == ("backward", "inner") and ";" not in segment
    unescaped = segment.replace("\\/", "/").replace("\N{GREEK QUESTION MARK}", ";")
    assert unescaped.strip() == escape_unprintable(name)


@parametrize_special_names
def test_listing_with_special_name_parses_as_one_function_of_two_statements(name):
    listing = render_to_string(make_module_with_name(name), ".txt")
    (function,) = ast.parse(listing).body
    assignment, _ = function.body
    assert name in [getattr(node, "value", None) for node in ast.walk(assignment)]
    assert f"rule {escape_unprintable(name)}\n" in listing


@needs_graphviz
@parametrize_special_names
def test_svg_displays_name_literally(name):
    svg = render_to_string(make_module_with_name(name), ".svg")
    texts = extract_svg_texts(svg)
    assert texts.count(escape_unprintable(name)) == 2  # the op and the rule
    assert f"{escape_unprintable(name)}.inner" in texts
    assert "<script" not in svg


@pytest.mark.parametrize(
    ("name", "expected"), [("层 <a>", "层 <a>"), ("a\nb\x00", "a\\nb\\x00")]
)
def test_only_unprintable_characters_are_escaped(name, expected):
    assert escape_unprintable(name) == expected


def test_overload_named_after_keyword_is_listed_with_getattr(tmp_path):
    module = torch.fx.symbolic_trace(lambda x: torch.add(x, 5))
    (call,) = module.graph.find_nodes(op="call_function", target=torch.add)
    call.target = getattr(torch.ops.aten.random, "from")
    listing = gradsmith.visualize(module, tmp_path / "op.txt").read_text()
    assert "getattr(torch.ops.aten.random, 'from')(x, 5)" in listing
